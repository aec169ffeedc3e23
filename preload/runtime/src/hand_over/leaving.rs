//! Giving the kernel what the program is about to use out of our sight.

use std::os::fd::RawFd;

use sidewire_control::{Reason, Unavailable};

use super::{marks, spawning};
use crate::runtime::Runtime;
use crate::socket::{Origin, Role, Socket};
use crate::start;
use crate::table::{self, SocketKey};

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
        self.hand_back_datagrams(key);
        self.give_up_leftovers(key);
        let has_left = self.leave_to_kernel(key, Reason::Feature(feature));
        if let Some(key) = table::socket(fd).filter(|_| has_left) {
            self.abandon_error_queue(key);
        }
        has_left
    }

    /// [`Runtime::leave_to_kernel`], for a socket that may be read without us.
    pub(crate) fn leave_to_other_readers(&mut self, key: SocketKey, reason: Reason) -> bool {
        self.hand_back_datagrams(key);
        self.return_leftovers(key);
        self.leave_to_kernel(key, reason)
    }

    /// Does nothing unless it is an accelerated UDP socket.
    pub(crate) fn hand_back_datagrams(&mut self, key: SocketKey) {
        if matches!(self.sockets[key].role, Role::Datagram(_)) {
            let _ = self.hand_back(&[key]);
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
        self.leave_to_other_readers(key, Reason::Feature("descriptor passing"))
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
            self.give_up_leftovers(key);
            self.leave_to_kernel(key, cause.clone().into());
        }
    }
}
