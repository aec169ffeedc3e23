//! `accept`. A listener is always at home.

use libc::{SOCK_CLOEXEC, SOCK_NONBLOCK, c_int};
use rustix::io::Errno;
use sidewire_engine::SocketKey;
use sidewire_sys::kernel;

use super::Section;
use super::wait::Interest;
use crate::outcome::{Outcome, Stop};
use crate::socket::{Accepted, State};

impl Section {
    pub(crate) fn accept(&mut self, key: SocketKey, flags: c_int) -> Outcome<Accepted> {
        match self.sockets[key].state() {
            _ if flags & !(SOCK_CLOEXEC | SOCK_NONBLOCK) != 0 => return Err(Stop::Kernel),
            State::Listener(_) => {}
            State::Shared => {
                return match self.process().manage(key).take_unaccepted(flags)? {
                    Some(accepted @ (Accepted::Ours(fd, _) | Accepted::Kernels(fd, _))) => {
                        self.process().detach(fd);
                        Ok(accepted)
                    }
                    None => Err(self.await_kernels_queue(key)),
                };
            }
            _ => return Err(Stop::Kernel),
        }
        let blocking = self.sockets[key].blocking_of_input(0);
        self.drive();
        let accept = |it: &mut Self, ask_kernel| {
            it.process_for_attempt(key)?
                .try_accept(key, flags, ask_kernel)
        };
        let accepted = self.block_on(key, blocking, Interest::Input, accept);
        self.engine.links.news();
        accepted?.ok_or(Errno::AGAIN.into())
    }

    /// A call that blocked in the kernel would keep a shared listener from being adopted, so it
    /// goes there only when a connection waits. If another process is quicker, it blocks after all.
    #[cold]
    fn await_kernels_queue(&mut self, key: SocketKey) -> Stop {
        let (blocking, fd) = (
            self.sockets[key].blocking_of_input(0),
            self.sockets[key].fd(),
        );
        if blocking.is_none() || kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == 0
        {
            return Stop::Kernel;
        }
        self.drive();
        let waited = self.block_on(key, blocking, Interest::Input, |section, ask_kernel| {
            let socket = &section.sockets[key];
            if !matches!(socket.state(), State::Shared) || socket.has_leftovers() {
                return Err(Stop::Restart);
            }
            let is_ready = ask_kernel && kernel::readiness(socket.fd(), libc::POLLIN) != 0;
            Ok(is_ready.then_some(Stop::Kernel))
        });
        waited.map_or_else(|stop| stop, |ready| ready.unwrap_or(Errno::AGAIN.into()))
    }
}
