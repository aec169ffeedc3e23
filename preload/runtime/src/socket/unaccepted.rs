//! Connections that waited in our listener's queue when the host got its first rules. Only a
//! handshake through loopback could put one in the kernel's queue, and the rules may drop that. So
//! each becomes a kernel socket of ours, which `accept` gives out first.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, IntoRawFd};

use libc::{SOCK_CLOEXEC, SOCK_NONBLOCK, c_int};
use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use sidewire_host::PrivateFd;

use super::{Accepted, Socket};
use crate::address::Name;
use crate::runtime::Runtime;
use crate::table::{Key, SocketKey};
use crate::{kernel, log};

pub(crate) struct Unaccepted {
    pub(crate) socket: PrivateFd,
    pub(crate) peer: SocketAddr,
}

impl Socket {
    /// In the child of a `fork`, where they are closed.
    pub(crate) fn forget_unaccepted(&mut self) {
        self.unaccepted.clear();
    }

    /// As when a listener closes.
    pub(super) fn reset_unaccepted(&mut self) {
        for connection in self.unaccepted.drain(..) {
            let _ = kernel::disconnect(connection.socket.as_raw_fd());
        }
    }

    /// For a listener that this process will serve no more.
    pub(crate) fn abandon_unaccepted(&mut self) {
        if !self.unaccepted.is_empty() {
            log::say(format_args!(
                "reset connections that descriptor {} had not accepted yet: they are older than the \
                 host's firewall, and only this program could have taken them",
                self.file.fd()
            ));
            self.reset_unaccepted();
        }
    }
}

impl Runtime {
    #[cold]
    pub(super) fn take_unaccepted(
        &mut self,
        key: SocketKey,
        flags: c_int,
    ) -> Result<Option<Accepted>, Errno> {
        let socket = &mut self.sockets[key];
        let Some(next) = socket.unaccepted.front() else {
            return Ok(None);
        };
        let name = Name::new(socket.family, next.peer);
        let copy = fcntl_dupfd_cloexec(&next.socket, 0)?;
        if flags & SOCK_CLOEXEC == 0 {
            fcntl_setfd(&copy, FdFlags::empty())?;
        }
        let fd = copy.into_raw_fd();
        kernel::set_nonblocking(fd, flags & SOCK_NONBLOCK != 0);
        socket.unaccepted.pop_front();
        self.detach(fd);
        self.replace_memberships(Key::Socket(key));
        Ok(Some(Accepted::Kernels(fd, name)))
    }
}
