//! The review, which adopts the shared sockets that this process has come to hold alone.

use std::collections::HashSet;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_engine::{SocketKey, clock, service};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::Process;
use crate::holders::marks;
use crate::sharing::Sharing;
use crate::socket::{Socket, State};
use crate::table;

impl Process {
    /// Follows a connection that has come by `channel`, if it can be ours once its sender closes it.
    pub(crate) fn add_received(&mut self, fd: RawFd, channel: RawFd) {
        if let Some((sender, accepted)) = marks::sender(fd, channel)
            && let Some(socket) = Socket::of_kernel(fd)
        {
            let key = self.add_socket(fd, socket.received(accepted));
            self.sharing.holders().add_partner(sender);
            self.manage(key).share_unknown();
        }
    }

    /// As [`Process::review_if_due`], without waiting for a child that may be about to `exec`.
    pub(super) fn review_now(&mut self) {
        if self.sharing.is_active() {
            self.sharing.hasten_full_review();
            self.review();
        }
    }

    /// May end any socket that is not pinned, so the caller must hold no other key.
    pub(crate) fn review_if_due(&mut self) {
        if self.is_review_due() {
            self.review();
        }
    }

    fn is_review_due(&self) -> bool {
        self.sharing.is_active() && clock::now() >= self.sharing.next_review()
    }

    /// When one of the program's calls has to make the next, for want of a service thread.
    pub(crate) fn next_review_in_a_call(&self) -> Instant {
        service::bell().map_or(self.sharing.next_review(), |_| clock::NEVER)
    }

    #[cold]
    fn review(&mut self) {
        if self.slowly_sharing(Sharing::is_full_review_needed) {
            self.review_in_full();
        }
        self.sharing.plan_review();
    }

    /// Reads `/proc` with the home shard lent.
    fn slowly_sharing<T: Default>(&mut self, work: impl FnOnce(&mut Sharing) -> T) -> T {
        let mut result = T::default();
        (self.home).lend_with_shared_sockets(|| result = work(&mut self.sharing));
        result
    }

    fn review_in_full(&mut self) {
        let mut keys = self.shared_sockets();
        keys.retain(|&key| !self.sharing.is_resting(key));
        if keys.is_empty() || self.leaves_review_to_service(&keys) {
            self.sharing.note_full_review();
            return;
        } else if !sidewire_network::is_permitted() {
            for key in keys {
                if !self.follow_if_local(key) {
                    self.leave_to_kernel(key, Reason::NotPermitted);
                }
            }
        } else if !self.sharing.is_spawning() {
            let alone = self.held_alone(keys);
            let alone = self.outside_shared_sets(alone);
            let home = &mut *self.home;
            let files = alone.iter().map(|&key| home.sockets[key].file());
            match home.sets.learn_fired_one_shots(files) {
                // During a loan, another of them could fire in the kernel.
                true => self.without_loans(|process| process.adopt_all(&alone)),
                false => self.adopt_all(&alone),
            }
        }
        self.shared_sockets();
        self.sharing.note_full_review();
    }

    fn adopt_all(&mut self, keys: &[SocketKey]) {
        for &key in keys {
            // The first scan for inline calls may find that it was closed.
            if self.sockets.contains_key(key) && !self.awaits_first_device(key) {
                self.adopt_shared(key);
            }
        }
    }

    fn adopt_shared(&mut self, key: SocketKey) {
        match self.try_adopting(key, |it| it.adopt()) {
            Err(Reason::PortInUse | Reason::System(_, Errno::AGAIN | Errno::NOMEM))
                if self.sharing.retry_later(key) => {}
            Err(reason) => self.refuse_adoption(key, reason),
            Ok(()) if self.sockets[key].protocol() == Protocol::Udp => {
                let _ = self.attempt(key, |it| it.follow_naming(true));
            }
            Ok(()) => {}
        }
    }

    pub(super) fn shared_sockets(&mut self) -> Vec<SocketKey> {
        let is_shared = |it: &Socket| matches!(it.state(), State::Shared) && it.fd() >= 0;
        (self.sharing).sockets_that(|key| self.home.sockets.get(key).is_some_and(is_shared))
    }

    /// Listeners come last: one can be adopted only when the kernel has none of its connections.
    pub(super) fn held_alone(&mut self, keys: Vec<SocketKey>) -> Vec<SocketKey> {
        self.review_sets();
        let idle: Vec<RawFd> = (keys.into_iter())
            .map(|key| &self.sockets[key])
            .filter(|socket| !self.sets.is_in_a_shared_set(socket.file()))
            .filter(|socket| socket.is_idle() && !socket.has_leftovers())
            .map(Socket::fd)
            .collect();
        let mut alone = self.slowly_sharing(|sharing| sharing.holders().alone(&idle));
        alone.sort_by_cached_key(|&fd| {
            kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN)
        });
        let alone = alone.into_iter().filter_map(table::socket);
        // A call may have gone to the kernel meanwhile.
        alone.filter(|&key| self.sockets[key].is_idle()).collect()
    }

    /// For the service thread, which has the descriptors that the child of a `vfork` has not.
    pub(crate) fn serve_child(&mut self) {
        let wanted: HashSet<u64> = self.sharing.wanted_by_child().iter().copied().collect();
        if !wanted.is_empty() {
            self.share_sockets_with_program(|fd| {
                kernel::socket_inode(fd).is_some_and(|it| wanted.contains(&it))
            });
            self.sharing.wanted_by_child().clear();
        }
    }
}
