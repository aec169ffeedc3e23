//! `SO_TIMESTAMP`, `SO_TIMESTAMPNS` and `SO_TIMESTAMPING`: the options, and the times of arrival.

mod departures;
mod error_queue;
mod request;

use libc::{MSG_PEEK, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_drivers::Protocol;
use sidewire_stack::TcpState;
use sidewire_sys::kernel;

use super::Role;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{Key, SocketKey};

pub(crate) use departures::Departures;
pub(crate) use request::Request;
pub(crate) use request::is_option;
pub(super) use request::is_timestamping;

impl Runtime {
    /// Linux numbers a stream's bytes only on a socket that is connected, which a placeholder is
    /// not. So a connection's numbering is withheld from its kernel socket.
    pub(super) fn set_timestamps(
        &mut self,
        key: SocketKey,
        name: c_int,
        value: &[u8],
    ) -> Outcome<()> {
        self.drive();
        let socket = &self.sockets[key];
        let (fd, id, old) = (
            socket.file.fd(),
            socket.connection(),
            socket.options.timestamps,
        );
        let given = value.first_chunk().filter(|_| is_timestamping(name));
        let given = given.map(|flags| u32::from_ne_bytes(*flags));
        let asked = given.map_or(old, Request::from_bits_retain);
        let withheld = id.map_or(Request::empty(), |_| asked.numbering());
        let mut value = value.to_vec();
        if given.is_some() {
            value[..4].copy_from_slice(&(asked - withheld).bits().to_ne_bytes());
        }
        let is_foreign = given.is_some_and(|flags| !Request::can_serve(flags));
        if is_foreign && id.is_some() {
            return self.set_foreign_option(key, SOL_SOCKET, name, &value);
        }
        let starts_numbering = asked.contains(Request::ID) && !old.contains(Request::ID);
        if starts_numbering && id.is_some_and(|id| self.stack.state(id) == TcpState::Closed) {
            return Err(Errno::INVAL.into());
        }
        kernel::set_option(fd, SOL_SOCKET, name, &value)?;
        let socket = &mut self.sockets[key];
        socket.options.timestamps = Request::of_kernel(fd) | withheld;
        if socket.protocol == Protocol::Tcp && id.is_none() {
            socket.options.remember(SOL_SOCKET, name, &value);
            socket.note_new_options();
        }
        if starts_numbering {
            self.start_numbering(key);
        }
        if is_foreign && !matches!(self.sockets[key].role, Role::Kernel) {
            return self.set_foreign_option(key, SOL_SOCKET, name, &value);
        }
        self.start_stamping_for(key);
        Ok(())
    }

    fn start_stamping_for(&mut self, key: SocketKey) {
        let socket = &self.sockets[key];
        if socket.is_ours() && socket.options.timestamps.is_on() && self.network.start_stamping() {
            self.service.nudge();
        }
    }

    /// For a socket whose role has just changed from `old`.
    pub(super) fn move_timestamps(&mut self, key: SocketKey, old: &Role) {
        self.start_stamping_for(key);
        let socket = &mut self.sockets[key];
        let was_connection = matches!(old, Role::Connection(_));
        let (fd, request) = (socket.file.fd(), socket.options.timestamps);
        let has_left = was_connection || matches!(socket.role, Role::Shared | Role::Kernel);
        if let Some(departures) = socket.departures.as_mut().filter(|_| has_left) {
            departures
                .leave_to_kernel(socket.protocol == Protocol::Udp && request.contains(Request::ID));
        }
        if was_connection && request.contains(Request::ID) {
            socket.options.timestamps = request.give_to_kernel(fd);
        }
    }
}

impl Section {
    /// Reads from a TCP socket, and says when the last of the bytes arrived.
    #[inline(never)]
    pub(crate) fn receive_stamped_stream(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        if !self.sockets[key].is_connection() {
            self.sockets[key].take_error()?;
            return Err(Stop::Kernel);
        }
        let room = message.header.msg_controllen;
        self.pin(Key::Socket(key));
        let outcome = self.receive_stream(key, message, flags);
        let socket = &self.sockets[key];
        if let (Ok(length @ 1..), Some(id)) = (outcome, socket.connection()) {
            let peeked = if flags & MSG_PEEK != 0 { length } else { 0 };
            let (request, stamp) = (socket.options.timestamps, self.stack.arrival(id, peeked));
            message.header.msg_controllen = if stamp.software == 0 { 0 } else { room };
            message.set_control(0, |writer| {
                if stamp.software != 0 {
                    request.report_arrival(stamp, writer);
                }
            });
        }
        self.unpin(Key::Socket(key));
        outcome
    }
}
