//! An epoll set that another process uses too. That one sees only the kernel's set, so the members stay
//! with the kernel until this process alone holds it, whoever holds them.

use std::collections::HashSet;
use std::os::fd::RawFd;

use sidewire_engine::{SocketKey, service};
use sidewire_sys::kernel;

use super::Process;
use crate::file::epoll::Users;
use crate::holders::Holders;
use crate::inline::strangers;
use crate::table::{Key, SetKey};
use crate::watch;

#[derive(Default)]
pub(super) struct SharedSets {
    /// Made with the first set, by the process whose descendants may come to hold it.
    holders: Option<Holders>,
    /// Those whose members the service thread is to hand back.
    due: Vec<SetKey>,
}

impl SharedSets {
    pub(super) fn note_new_set(&mut self) {
        self.holders.get_or_insert_default();
    }

    /// In the child of a `fork`.
    pub(super) fn forget_parent(&mut self) {
        self.due.clear();
    }
}

impl Process {
    /// Whether a new program would get one.
    pub(crate) fn has_inheritable_set(&mut self) -> bool {
        !self.sets_where(kernel::survives_exec).is_empty()
    }

    /// Those that have a descriptor which is `inherited`.
    fn sets_where(&mut self, inherited: impl Fn(RawFd) -> bool) -> Vec<SetKey> {
        let (keys, sets) = (self.set_keys.keys(), &mut self.home.sets);
        keys.filter(|&key| sets.file(key).descriptors().iter().any(|&fd| inherited(fd)))
            .collect()
    }

    /// For a child that will not say whether it uses them. The child of a `vfork` may call this.
    pub(crate) fn share_sets_soon(&mut self, inherited: impl Fn(RawFd) -> bool) {
        for set in self.sets_where(inherited) {
            self.sets.share(set, Users::Relatives);
            if !self.shared_sets.due.contains(&set) {
                self.shared_sets.due.push(set);
            }
            service::nudge();
        }
    }

    /// For the service thread.
    pub(crate) fn follow_shared_sets(&mut self) {
        if !self.shared_sets.due.is_empty() {
            let due = std::mem::take(&mut self.shared_sets.due);
            self.review_sets();
            let due = due.into_iter().filter(|&it| self.sets.is_shared(it));
            self.give_to_child(due.map(Key::Set).collect());
        }
    }

    /// For a set that we did not see being made.
    pub(super) fn add_unseen_set(&mut self, fd: RawFd) -> SetKey {
        let set = self.add_set(fd);
        // Whoever has left it to this program is older than our record of holders.
        if !strangers::is_unexplained(fd)
            && kernel::survives_exec(fd)
            && Holders::of_anyone().alone(&[fd]).is_empty()
        {
            self.sets.share(set, Users::Unknown);
        }
        set
    }

    /// For a set that is about to go into `SCM_RIGHTS`, or has come out.
    pub(crate) fn share_set_out_of_sight(&mut self, fd: RawFd) {
        let set = match self.key_at(fd) {
            Some(Key::Set(set)) => set,
            Some(Key::Socket(_)) => return,
            None => self.add_set(fd),
        };
        self.sets.share(set, Users::Unknown);
        self.give_to_child(vec![Key::Set(set)]);
    }

    /// Marks these sets and those inside them as shared, and gives their sockets.
    pub(super) fn share_sets(&mut self, mut sets: Vec<SetKey>) -> Vec<SocketKey> {
        let (mut sockets, mut seen) = (Vec::new(), HashSet::new());
        while let Some(set) = sets.pop() {
            if self.has(Key::Set(set)) && seen.insert(set) {
                self.confine(set);
                self.sets.share(set, Users::Relatives);
                for member in self.sets.members(set) {
                    match member {
                        Key::Socket(key) => sockets.push(key),
                        Key::Set(inner) => sets.push(inner),
                    }
                }
            }
        }
        sockets
    }

    /// For a file that is about to join `set`.
    pub(super) fn before_joining(&mut self, set: SetKey, key: Key) {
        if self.sets.is_shared(set) && (self.review_sets(), self.sets.is_shared(set)).1 {
            self.give_to_child(vec![key]);
            if let Key::Socket(key) = key {
                self.manage(key).return_leftovers();
            }
        }
    }

    /// Finds the sets that this process has come to hold alone.
    pub(super) fn review_sets(&mut self) {
        let shared = self.sets.shared_with_relatives();
        if shared.is_empty() || self.sharing.is_spawning() {
            return;
        }
        let numbers: Vec<RawFd> = shared.iter().map(|it| it.1).collect();
        let holders = self.shared_sets.holders.get_or_insert_default();
        let was_watched = watch::has(watch::REVIEW);
        watch::set(watch::REVIEW, true);
        let alone = holders.alone(&numbers);
        for (set, fd) in shared.into_iter().filter(|it| alone.contains(&it.1)) {
            self.import_members(fd);
            self.sets.end_sharing(set);
        }
        watch::set(watch::REVIEW, was_watched);
    }

    /// Those of `keys` that are in no shared set. Another process may have added one.
    pub(super) fn outside_shared_sets(&mut self, mut keys: Vec<SocketKey>) -> Vec<SocketKey> {
        if !keys.is_empty() {
            (self.sets.shared_with_relatives().into_iter())
                .for_each(|it| self.import_members(it.1));
        }
        keys.retain(|&key| !self.sets.is_in_a_shared_set(self.sockets[key].file()));
        keys
    }

    /// The next program would take our tags for its own data.
    pub(super) fn leave_sets_to_program(&mut self) {
        let sets = self.sets_where(kernel::survives_exec);
        let members = self.share_sets(sets);
        self.leave_rings(&members, "the program called exec");
        for key in members {
            self.manage(key).return_leftovers();
            self.manage(key).remove_tags();
        }
    }

    /// For when a program has been started, or an `exec` has failed.
    pub(crate) fn end_spawning(&mut self) {
        self.sharing.end_spawning();
        let shared = self.sets.shared_with_relatives().into_iter();
        let members: Vec<Key> = shared.flat_map(|it| self.sets.members(it.0)).collect();
        for member in members {
            if let Key::Socket(key) = member {
                self.manage(key).replace_memberships();
            }
        }
    }
}
