//! Connections that waited in our listener's queue when the host got its first rules. Only a
//! handshake through loopback could put one in the kernel's queue, and where the rules may drop that,
//! each becomes a kernel socket of ours, which `accept` gives out first.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, IntoRawFd};

use libc::{SO_LINGER, SOCK_CLOEXEC, SOCK_NONBLOCK, SOL_SOCKET, c_int};
use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use sidewire_sys::address::Name;
use sidewire_sys::{PrivateFd, kernel};

use super::{Accepted, Manager};

/// However it comes to be closed, it resets its peer, as a closed listener's would.
pub(crate) struct Unaccepted {
    socket: PrivateFd,
    peer: SocketAddr,
    /// The `SO_LINGER` that it has from its listener.
    linger: [u8; 8],
}

impl Unaccepted {
    pub(crate) fn new(socket: PrivateFd, peer: SocketAddr) -> Self {
        let fd = socket.as_raw_fd();
        let linger = kernel::option_bytes(fd, SOL_SOCKET, SO_LINGER);
        let resetting = [1, 0].map(c_int::to_ne_bytes);
        let _ = kernel::set_option(fd, SOL_SOCKET, SO_LINGER, resetting.as_flattened());
        Self {
            socket,
            peer,
            linger,
        }
    }
}

impl Manager<'_> {
    pub(crate) fn reset_unaccepted(&mut self) {
        self.socket.unaccepted.clear();
        self.replace_memberships();
    }

    #[cold]
    pub(crate) fn take_unaccepted(&mut self, flags: c_int) -> Result<Option<Accepted>, Errno> {
        let Some(next) = self.socket.unaccepted.front() else {
            return Ok(None);
        };
        let name = Name::new(self.socket.family, next.peer);
        let copy = fcntl_dupfd_cloexec(&next.socket, 0)?;
        if flags & SOCK_CLOEXEC == 0 {
            fcntl_setfd(&copy, FdFlags::empty())?;
        }
        let fd = copy.into_raw_fd();
        kernel::set_nonblocking(fd, flags & SOCK_NONBLOCK != 0);
        let _ = kernel::set_option(fd, SOL_SOCKET, SO_LINGER, &next.linger);
        self.socket.unaccepted.pop_front();
        self.replace_memberships();
        Ok(Some(Accepted::Kernels(fd, name)))
    }
}
