//! Giving the kernel what the program is about to use out of our sight.

use std::os::fd::RawFd;

use sidewire_drivers::Protocol;

use super::{marks, spawning};
use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::socket::{Origin, Role, Socket};
use crate::table::{self, SocketKey};
use crate::{Unavailable, start};

impl Runtime {
    /// [`Runtime::leave_to_kernel`], for a use that `/proc` does not show to other holders.
    pub(crate) fn leave_out_of_sight(&mut self, key: SocketKey, feature: &'static str) -> bool {
        marks::mark_kernel_only(self.sockets[key].file.fd());
        self.sockets[key].standing.is_out_of_sight = true;
        self.leave_for_good(key, feature)
    }

    /// [`Runtime::leave_to_kernel`], for a socket whose `close` we may not see.
    pub(crate) fn leave_for_good(&mut self, key: SocketKey, feature: &'static str) -> bool {
        let fd = self.sockets[key].file.fd();
        let has_left = self.leave_to_kernel(key, Reason::Feature(feature));
        if let Some(key) = table::socket(fd).filter(|_| has_left) {
            self.abandon_error_queue(key);
        }
        has_left
    }

    /// [`Runtime::leave_to_kernel`], for a socket whose reads we go on seeing. It stays shared until
    /// the datagrams that only we can give it are read.
    pub(crate) fn leave_after_leftovers(&mut self, key: SocketKey, reason: Reason) {
        if matches!(self.sockets[key].role, Role::Datagram(_)) {
            let _ = self.hand_back(&[key]);
        }
        let socket = &mut self.sockets[key];
        if socket.protocol == Protocol::Udp && socket.has_leftovers() {
            socket.parting_reason = Some(Box::new(reason));
            self.sharing.note_change();
        } else {
            self.leave_to_kernel(key, reason);
        }
    }

    /// For a connection from a kernel listener that cannot be adopted.
    pub(crate) fn leave_accepted(&mut self, fd: RawFd, reason: Reason) {
        if let Some(mut socket) = Socket::of_kernel(fd) {
            socket.accepted = true;
            let key = self.add_socket(fd, socket);
            self.leave_to_kernel(key, reason);
        }
    }

    /// For a socket that is about to go into `SCM_RIGHTS`. A connection that only this process has
    /// ever held may be adopted by the one that gets it.
    pub(crate) fn leave_to_receiver(&mut self, key: SocketKey) -> bool {
        let socket = &mut self.sockets[key];
        let (fd, accepted) = (socket.file.fd(), socket.accepted);
        if socket.origin == Origin::Made(spawning::births()) && (accepted || socket.is_connection())
        {
            marks::mark_passed(fd, accepted);
            socket.standing.exempt();
        } else {
            marks::mark_kernel_only(fd);
        }
        self.leave_to_kernel(key, Reason::Feature("descriptor passing"))
    }

    /// Nothing in this process is accelerated from now on.
    #[cold]
    pub(crate) fn rule_out(&mut self, cause: Unavailable) {
        self.sharing.ruled_out.get_or_insert(cause.clone().into());
        let mut keys = self.open_sockets();
        keys.retain(|&key| {
            !matches!(
                self.sockets[key].role,
                Role::Fresh | Role::Kernel | Role::Stranded
            )
        });
        if keys.iter().any(|&key| self.sockets[key].is_ours()) {
            start::warn_unavailable(&cause, false);
            let _ = self.hand_back(&keys);
        }
        for key in keys {
            self.leave_to_kernel(key, cause.clone().into());
        }
    }
}
