//! Opening and ending a connection, where that may wait.

use std::net::Shutdown;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_engine::SocketKey;
use sidewire_stack::TcpState;
use sidewire_sys::address;

use super::Section;
use super::wait::Interest;
use crate::outcome::{Outcome, Stop};
use crate::socket::{Blocking, Connecting, State};

impl Section {
    /// For a TCP socket at home.
    pub(crate) fn connect_stream(&mut self, key: SocketKey, name: &[u8]) -> Outcome<()> {
        let process = self.process();
        if address::parse(name).is_some_and(|it| it.ip().is_loopback())
            && process.reduce_to_note(key)
        {
            return Err(Stop::Restart);
        }
        process.drive();
        let is_listener = matches!(process.sockets[key].state(), State::Listener(_));
        if is_listener && address::raw_family(name) == Some(libc::AF_UNSPEC) {
            return process.stop_listening(key);
        }
        if process.sockets[key].is_on_ring() && address::raw_family(name) == Some(libc::AF_UNSPEC) {
            process.leave_rings(&[key], "it was disconnected");
            return Err(Stop::Restart);
        }
        let opened = process.attempt(key, |it| it.connect(name));
        if process.sockets.get(key).is_some_and(|it| it.is_local()) {
            process.plan_first_meeting(key);
        }
        let Connecting::Unfinished(errno) = opened? else {
            return Ok(());
        };
        let (socket, engine) = self.socket(key);
        let blocking = socket.blocking_of_output(0);
        if blocking.is_none() && (errno == Errno::INPROGRESS || !socket.is_connection()) {
            return Err(errno.into());
        }
        engine.note_traffic(true);
        let attempt = |it: &mut Self, ask_kernel| it.finish_connecting(key, name, ask_kernel);
        let connected = self.block_on(key, blocking, Interest::Output, attempt);
        self.engine.links.news();
        connected?.ok_or(errno.into())
    }

    fn finish_connecting(
        &mut self,
        key: SocketKey,
        name: &[u8],
        ask_kernel: bool,
    ) -> Outcome<Option<()>> {
        let process = self.process_for_attempt(key)?;
        if matches!(process.sockets[key].state(), State::Pending(_)) {
            if !ask_kernel || !process.sockets[key].has_kernel_connected()? {
                return Ok(None);
            }
            process.reconsider(key);
            if !process.sockets[key].is_connection() {
                return match process.sockets[key].connect_in_kernel(name) {
                    Err(Errno::ALREADY) => Ok(None),
                    // Another thread's call has had the answer.
                    Ok(()) | Err(Errno::ISCONN) => Ok(Some(())),
                    Err(errno) => Err(errno.into()),
                };
            }
        }
        process.manage(key).finish_connecting()
    }

    pub(crate) fn shut_down(&mut self, key: SocketKey, how: Shutdown) -> Outcome<()> {
        self.drive();
        let (socket, engine) = self.socket(key);
        match (socket.state(), socket.protocol()) {
            (State::Connection(_), _) => socket.shut_down(engine, how),
            (State::Ring(_), _) => {
                self.process_for(key)?.leave_to_kernel(key, Reason::Closing);
                Err(Stop::Kernel)
            }
            (State::Listener(_), _) if how != Shutdown::Write => self.process().stop_listening(key),
            (State::Shared, Protocol::Tcp) if how != Shutdown::Write => {
                self.process().manage(key).reset_unaccepted();
                Err(Stop::Kernel)
            }
            (_, Protocol::Tcp) => Err(Stop::Kernel),
            (_, Protocol::Udp) => Err(self
                .process_for(key)?
                .decline(key, Reason::Feature("shutdown"))),
        }
    }

    /// `SO_LINGER`: waits until the peer has acknowledged everything. The socket is pinned, and has
    /// no descriptor left, so it stays at home.
    pub(crate) fn linger(&mut self, key: SocketKey, time: Duration) {
        self.drive();
        let (socket, engine) = self.socket(key);
        let Some(id) = socket
            .connection()
            .filter(|&id| engine.stack.unread(id) == 0)
        else {
            return;
        };
        let _ = engine.stack.shutdown(engine.now, id, Shutdown::Write);
        engine.transmit();
        let _ = self.block_on(
            key,
            Blocking::of_socket(Some(time)),
            Interest::Output,
            |section, _| {
                let state = section.engine.stack.state(id);
                Ok(matches!(state, TcpState::FinWait2 | TcpState::Closed).then_some(()))
            },
        );
    }
}
