//! Giving a socket to the kernel for good, as when the program is about to use it out of our sight.

use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::{Reason, Unavailable, log, settings};
use sidewire_engine::SocketKey;

use crate::holders::marks;
use crate::outcome::Stop;
use crate::process::Process;
use crate::sharing::Impossible;
use crate::socket::{Socket, State};
use crate::table::{self, Key};

impl Process {
    /// Gives the socket to the kernel for good, after which `key` is valid only if it is pinned.
    /// If a connection cannot go, this says why and returns false.
    #[cold]
    pub(crate) fn leave_to_kernel(&mut self, key: SocketKey, reason: Reason) -> bool {
        self.leave_rings(&[key], "the kernel got it");
        if self.sockets[key].is_on_ring() {
            return false;
        }
        let fd = self.sockets[key].fd();
        if matches!(self.sockets[key].state(), State::Shared) {
            self.sharing.note_change();
        }
        if self.sockets[key].is_ours()
            && let Err(errno) = self.hand_back(&[key])
        {
            log::say(format_args!(
                "descriptor {fd} cannot go on, since {reason}: {}",
                Impossible(errno)
            ));
            return false;
        }
        self.manage(key).become_kernels(reason);
        self.end_if_unused(Key::Socket(key));
        true
    }

    /// Ends an attempt to accelerate a socket, and says what becomes of the call.
    #[cold]
    pub(crate) fn decline(&mut self, key: SocketKey, reason: Reason) -> Stop {
        if let Reason::Unavailable(cause) = &reason {
            log::warn_unavailable(cause, settings::current().strict());
            if settings::current().strict() {
                self.manage(key).record_reason(reason);
                return Errno::NODEV.into();
            }
        }
        self.leave_to_kernel(key, reason);
        Stop::Kernel
    }

    /// [`Process::leave_to_kernel`], for a use that `/proc` does not show to other holders.
    pub(crate) fn leave_out_of_sight(&mut self, key: SocketKey, feature: &'static str) -> bool {
        self.leave_rings(&[key], "the kernel got it");
        marks::mark_kernel_only(self.sockets[key].fd());
        self.sockets[key].note_out_of_sight();
        self.leave_for_good(key, feature)
    }

    /// [`Process::leave_to_kernel`], for a socket whose `close` we may not see.
    pub(crate) fn leave_for_good(&mut self, key: SocketKey, feature: &'static str) -> bool {
        let fd = self.sockets[key].fd();
        self.manage(key).hand_back_datagrams();
        self.manage(key).give_up_leftovers();
        let has_left = self.leave_to_kernel(key, Reason::Feature(feature));
        if let Some(key) = table::socket(fd).filter(|_| has_left) {
            self.manage(key).abandon_error_queue();
            self.end_if_unused(Key::Socket(key));
        }
        has_left
    }

    /// [`Process::leave_to_kernel`], for a socket that may be read without us.
    pub(crate) fn leave_to_other_readers(&mut self, key: SocketKey, reason: Reason) -> bool {
        self.manage(key).hand_back_datagrams();
        self.manage(key).return_leftovers();
        self.leave_to_kernel(key, reason)
    }

    /// For a connection from a kernel listener that cannot be adopted.
    pub(crate) fn leave_accepted(&mut self, fd: RawFd, reason: Reason) {
        if let Some(socket) = Socket::of_kernel(fd) {
            let key = self.add_socket(fd, socket.accepted(None));
            if !self.follow_if_local(key) {
                self.leave_to_kernel(key, reason);
            }
        }
    }

    /// For a socket that is about to go into `SCM_RIGHTS`. A connection that only this process has
    /// ever held may be adopted by the one that gets it.
    pub(crate) fn leave_to_receiver(&mut self, key: SocketKey) -> bool {
        self.leave_rings(&[key], "it was passed on");
        self.manage(key).mark_as_passed();
        self.leave_to_other_readers(key, Reason::Feature("descriptor passing"))
    }

    /// Nothing in this process is accelerated from now on.
    #[cold]
    pub(crate) fn rule_out(&mut self, cause: Unavailable) {
        self.sharing.rule_out(cause.clone().into());
        self.claim_all(table::all_borrowed());
        self.bring_all_home();
        let mut keys = self.open_sockets();
        keys.retain(|&key| !matches!(self.sockets[key].state(), State::Fresh | State::Kernel));
        if self.has_rings() || keys.iter().any(|&key| self.sockets[key].is_ours()) {
            log::warn_unavailable(&cause, false);
            let _ = self.hand_back_at_once(&keys);
        }
        for key in keys {
            self.manage(key).give_up_leftovers();
            self.leave_to_kernel(key, cause.clone().into());
        }
    }

    /// Hands back each socket that has a descriptor which is `inherited`.
    pub(crate) fn share_with_program(&mut self, inherited: impl Fn(RawFd) -> bool) {
        self.claim_all(table::all_borrowed().filter(|&fd| inherited(fd)));
        self.share_sets_soon(&inherited);
        self.share_sockets_with_program(inherited);
    }

    /// The same for the sockets that are not borrowed, leaving epoll sets aside.
    pub(crate) fn share_sockets_with_program(&mut self, inherited: impl Fn(RawFd) -> bool) {
        self.bring_home_where(|away| away.descriptors().iter().any(|&fd| inherited(fd)));
        let sockets = self.sockets.iter();
        let keys: Vec<SocketKey> = sockets
            .filter(|(_, socket)| socket.file().descriptors().iter().any(|&fd| inherited(fd)))
            .map(|(key, _)| key)
            .collect();
        self.share_with_child(&keys);
        for &key in &keys {
            self.manage(key).return_leftovers();
        }
        if !keys.is_empty() {
            self.sharing.note_change();
        }
    }
}
