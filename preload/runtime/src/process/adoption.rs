//! When to adopt a socket that the kernel has. How is in `socket/adoption.rs`.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use sidewire_control::{Reason, log};
use sidewire_drivers::Protocol;
use sidewire_engine::SocketKey;

use super::Process;
use crate::socket::{Manager, Socket, State};

impl Process {
    pub(super) fn try_adopting(
        &mut self,
        key: SocketKey,
        adopt: impl Fn(&mut Manager<'_>) -> Result<(), Reason>,
    ) -> Result<(), Reason> {
        let outcome = self.with_scan(key, adopt, |reason, _| Err(reason));
        if !self.sockets[key].is_connecting_in_kernel() {
            self.attend();
        }
        outcome
    }

    /// For a connection between `ends` that a kernel listener has just given out. Its options are
    /// `known` if they are those of a listener that we follow.
    pub(crate) fn adopt_accepted(
        &mut self,
        fd: RawFd,
        socket: Socket,
        ends: (SocketAddr, SocketAddr),
        known: bool,
    ) {
        let key = self.add_socket(fd, socket);
        if self.sharing.is_forking_port(ends.0.port()) {
            self.manage(key).await_first_call(known);
        } else if let Err(reason) = self.try_adopting(key, |it| it.adopt_accepted(ends, known)) {
            self.refuse_adoption(key, reason);
        }
    }

    /// Leaves the socket to the kernel: for as long as `reason` holds, if that may end.
    pub(super) fn refuse_adoption(&mut self, key: SocketKey, reason: Reason) {
        if !reason.may_end() && !reason.is_excused() && self.follow_if_local(key) {
            return;
        }
        if let Reason::Unavailable(cause) = &reason {
            log::warn_unavailable(cause, false);
        }
        match reason.may_end() && self.sockets[key].protocol() == Protocol::Tcp {
            true => self.manage(key).become_pending(reason),
            false => _ = self.leave_to_kernel(key, reason),
        }
    }

    /// Adopts a pending socket if it is time to try, and it can be. Otherwise it may go to the
    /// kernel for good, after which `key` is valid only if it is pinned.
    pub(crate) fn reconsider(&mut self, key: SocketKey) {
        if self.sockets[key].is_due_for_adoption()
            && !self.sharing.is_spawning()
            && let Err(reason) = self.try_adopting(key, |it| it.adopt_pending())
        {
            self.refuse_adoption(key, reason);
        }
    }

    /// For when what kept sockets with the kernel may have changed.
    pub(super) fn reconsider_afresh(&mut self, key: SocketKey) {
        let socket = &self.sockets[key];
        if matches!(socket.state(), State::Pending(_)) && !socket.is_newly_connecting() {
            self.manage(key).retry_at_next_call();
            self.reconsider(key);
        }
    }
}
