//! Learning from the kernel what the program's inline calls did before they were redirected.

use std::collections::HashMap;
use std::os::fd::RawFd;

use sidewire_control::{Reason, Unavailable};
use sidewire_engine::SocketKey;
use sidewire_network::check_descriptors;
use sidewire_sites::Redirected;
use sidewire_sys::{kernel, private};

use crate::file::File;
use crate::file::epoll::Sets;
use crate::holders::{Holders, marks};
use crate::inline::{self, CLOSING, FORKING, RECEIVING, SENDING, strangers, waiters};
use crate::process::Process;
use crate::socket::{Origin, Socket, State};
use crate::table::{self, Key};
use crate::{identity, shard};

impl Process {
    /// Fails unless every call that the program makes on the socket will reach us.
    pub(super) fn scan_for(&mut self, key: SocketKey) -> Result<(), Reason> {
        // The child of a `fork` that we did not see.
        if !identity::is_owner() {
            return Err(Reason::Stranded);
        }
        self.check_room_to_scan(self.sockets[key].fd())?;
        // The scan may find that it was closed.
        self.sockets[key].file_mut().pin();
        let must_check = self.scan_once() && self.sockets[key].origin() != Origin::Received;
        let outcome = match self.sockets[key].check_not_parting() {
            Ok(()) if must_check => self.manage(key).check_unchanged(),
            outcome => outcome,
        };
        self.unpin(Key::Socket(key));
        outcome
    }

    /// A scan that fails for want of descriptors would keep the process with the kernel for good.
    fn check_room_to_scan(&self, fd: RawFd) -> Result<(), Unavailable> {
        match inline::has_scanned() || self.sharing.ruled_out().is_some() {
            true => Ok(()),
            false => check_descriptors(fd),
        }
    }

    /// Makes the first scan if it is due, and says whether the program may have made calls unseen.
    /// Nothing is accelerated yet, and no socket leaves the table unless it was closed unseen.
    #[cold]
    pub(crate) fn scan_once(&mut self) -> bool {
        if inline::has_scanned() || self.sharing.ruled_out().is_some() {
            return false;
        }
        let found = inline::scan_first(shard::is_home_wanted);
        // Other threads go on making notes during the scan.
        table::all_noted().for_each(|fd| self.expand_note(fd));
        let caught_up = match found {
            Ok(found) if found.sites().is_empty() => (strangers::expect_none(), Ok(false)).1,
            Ok(found) => self.catch_up(&found).map(|()| true),
            Err(cause) => Err(cause),
        };
        caught_up.unwrap_or_else(|cause| {
            self.sharing.rule_out(cause.into());
            false
        })
    }

    /// For a new socket that the program has yet to be given.
    pub(crate) fn scan_ahead_of(&mut self, fd: RawFd) {
        if self.check_room_to_scan(fd).is_ok() {
            self.scan_once();
        }
    }

    /// For a socket that was made inline.
    pub(crate) fn take_in(&mut self, fd: RawFd) {
        let Some(socket) = Socket::of_kernel(fd).filter(|_| self.check_room_to_scan(fd).is_ok())
        else {
            return;
        };
        self.scan_once();
        if !strangers::is_unexplained(fd) || table::is_tracked(fd) {
            return;
        }
        // It may have been passed to us unseen, or be in a ring, or in a call that we do not know of.
        let is_free = || {
            self.rings.descriptors().next().is_none()
                && !waiters::may_wait_on(fd)
                && Holders::of_anyone().alone(&[fd]) == [fd]
        };
        if self.sharing.ruled_out().is_some() || strangers::may_be_passed() || is_free() {
            let key = self.add_socket(fd, socket);
            if strangers::may_be_passed() {
                self.sockets[key].give_up_as_untraceable();
            }
            self.find_duplicates(&kernel::open_descriptors().unwrap_or_default());
            let sets: Vec<RawFd> = self.sets.files().map(File::fd).collect();
            sets.into_iter().for_each(|set| self.import_members(set));
            self.manage(key).share_unknown();
            self.review_now();
        }
    }

    /// For a process whose inline calls may have passed any of its sockets.
    pub(crate) fn give_up_untraceable(&mut self) {
        strangers::suspect_passing();
        for key in self.open_sockets() {
            self.sockets[key].give_up_as_untraceable();
        }
    }

    /// Finds the sockets that another process may have got by an inline call.
    fn mark_shared_unseen(&mut self, redirected: &Redirected) {
        let may_receive = redirected.may_call(RECEIVING);
        if may_receive {
            strangers::suspect_passing();
        }
        // One that was received may have taken the number of one that we know.
        if redirected.may_call(SENDING) || may_receive && redirected.may_call(CLOSING) {
            self.give_up_untraceable();
        } else if redirected.may_call(FORKING) {
            // The review of a shared socket finds any child that holds it.
            let suspects: Vec<RawFd> = (self.open_sockets().into_iter())
                .map(|key| &self.sockets[key])
                .filter(|it| {
                    it.origin() != Origin::Received && !matches!(it.state(), State::Shared)
                })
                .map(Socket::fd)
                .collect();
            let alone = Holders::default().alone(&suspects);
            (suspects.into_iter())
                .filter(|fd| !alone.contains(fd))
                .for_each(marks::mark_kernel_only);
        }
    }

    pub(super) fn catch_up(&mut self, redirected: &Redirected) -> Result<(), Unavailable> {
        let mut open = kernel::open_descriptors().ok_or(Unavailable::NoProc)?;
        open.retain(|&fd| !private::contains(fd));
        let of_kind = |kind| -> Vec<RawFd> {
            let others = open.iter().filter(|&&fd| !table::is_socket(fd));
            others
                .copied()
                .filter(|&fd| kernel::is_anonymous(fd, kind))
                .collect()
        };
        self.forget_closed();
        let (sets, rings) = (of_kind("[eventpoll]"), of_kind("[io_uring]"));
        let rings_hold_sockets = self.add_unseen_rings(&rings, !sets.is_empty())?;
        self.find_duplicates(&open);
        self.mark_shared_unseen(redirected);
        let mut new_sets = sets.clone();
        new_sets.retain(|&fd| !table::is_tracked(fd) && table::has_room_for(fd));
        for &fd in &new_sets {
            self.add_unseen_set(fd);
        }
        for fd in sets {
            self.forget_members(fd);
            self.import_members(fd);
        }
        for key in self.open_sockets() {
            if self.sockets[key].origin() == Origin::Received {
                continue;
            }
            if rings_hold_sockets {
                marks::mark_kernel_only(self.sockets[key].fd());
            }
            if rings_hold_sockets || self.manage(key).check_unchanged().is_err() {
                self.manage(key).share_as_stranger();
            }
        }
        waiters::interrupt(redirected.sites(), &new_sets);
        Ok(())
    }

    /// For a set none of whose members is accelerated.
    fn forget_members(&mut self, set_fd: RawFd) {
        if let Some(Key::Set(set)) = table::get(set_fd) {
            for key in self.sets.forget_members(set) {
                self.file(key).leave_set(set);
            }
        }
    }

    /// Adds the members that only the kernel knows of, if we track their files.
    pub(super) fn import_members(&mut self, set_fd: RawFd) {
        let Some(Key::Set(set)) = table::get(set_fd) else {
            return;
        };
        for (fd, key, wanted) in Sets::listed(set_fd) {
            if self.has(key) {
                self.as_member(key, |sets, subject| sets.import(set, (subject, fd), wanted));
            }
        }
    }

    fn forget_closed(&mut self) {
        for fd in self.descriptors() {
            let is_same = match table::get(fd) {
                Some(Key::Socket(key)) => Socket::of_kernel(fd).is_some_and(|found| {
                    let known = &self.sockets[key];
                    // The family of a local connection that was accepted is only a guess.
                    found.protocol() == known.protocol()
                        && (found.family() == known.family() || known.is_local())
                }),
                Some(Key::Set(_)) => kernel::is_anonymous(fd, "[eventpoll]"),
                None => true,
            };
            if !is_same {
                self.detach(fd);
            }
        }
    }

    pub(super) fn find_duplicates(&mut self, open: &[RawFd]) {
        let inode_and_key = |&fd: &RawFd| Some((kernel::socket_inode(fd)?, table::get(fd)?));
        let known: HashMap<u64, Key> = open.iter().filter_map(inode_and_key).collect();
        for &fd in open.iter().filter(|&&fd| !table::is_tracked(fd)) {
            match kernel::socket_inode(fd).and_then(|inode| known.get(&inode)) {
                Some(&key) if fd > libc::STDERR_FILENO && table::has_room_for(fd) => {
                    self.attach(fd, key)
                }
                Some(_) => marks::mark_kernel_only(fd),
                None => {}
            }
        }
    }
}
