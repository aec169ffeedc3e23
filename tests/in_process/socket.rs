//! Accelerated sockets on the near host of one lab, called as the library's exports call them.

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use libc::c_int;
use rustix::net::addr::SocketAddrArg;
use sidewire_control::settings::{self, Setting, Settings};
use sidewire_lab::Lab;
use sidewire_runtime::{Outcome, Stop, calls};

/// The runtime serves one network namespace, so a process has one lab.
pub(crate) static LAB: LazyLock<Lab> = LazyLock::new(|| {
    let mut chosen = Settings::default();
    chosen.set(Setting::Stacks, "thread").unwrap();
    settings::install(chosen);
    // The library's constructor does this before a second thread can call.
    calls::start();
    Lab::new().unwrap()
});

pub(crate) struct Socket(pub(crate) c_int);

impl Socket {
    /// The calling thread must be on the near host.
    pub(crate) fn new(like: IpAddr, kind: c_int) -> Self {
        let family = [libc::AF_INET, libc::AF_INET6][usize::from(like.is_ipv6())];
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::socket(family, kind, 0) };
        assert!(fd >= 0);
        Self(calls::opened_socket(fd, family, kind, 0))
    }

    pub(crate) fn connected(peer: SocketAddr, kind: c_int) -> Self {
        let (socket, name) = (Self::new(peer.ip(), kind), peer.as_any());
        // SAFETY: the name has that length.
        let outcome = unsafe { calls::connect(socket.0, name.as_ptr().cast(), name.addr_len()) };
        assert_eq!(outcome, Ok(()));
        socket
    }

    /// `None` if the call fails or is the kernel's, which is then not made.
    pub(crate) fn call<T>(&self, mut call: impl FnMut(c_int) -> Outcome<T>) -> Option<T> {
        while calls::is_socket(self.0) {
            match call(self.0) {
                Err(Stop::Restart) => {}
                outcome => return outcome.map_err(calls::end_kernel_call).ok(),
            }
        }
        None
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if calls::close(self.0) == Err(Stop::Kernel) {
            // SAFETY: the descriptor is this value's.
            unsafe { libc::close(self.0) };
        }
    }
}
