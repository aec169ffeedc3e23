//! `epoll_ctl`, and moving members between the kernel's set and ours as their sockets change hands.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, c_int};
use rustix::io::Errno;
use sidewire_engine::Sleepers;
use sidewire_sys::kernel;

use super::{EDGE, EXCLUSIVE, Member, Membership, ONE_SHOT, Place, Sets, TAG, is_tag, listing};
use crate::events;
use crate::file::File;
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Key, SetKey};

const WITH_EXCLUSIVE: u32 = (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLWAKEUP) as u32
    | events::UNASKED
    | EDGE
    | EXCLUSIVE;

/// False for the entry of a one-shot that has fired, whether in the kernel or with us.
fn has_interest(entry: u32) -> bool {
    entry & !(events::UNASKED | EDGE | ONE_SHOT) != 0
}

/// A file whose entries are to change.
pub(crate) struct Subject<'a> {
    pub(crate) key: Key,
    pub(crate) file: &'a mut File,
    /// Where they belong now.
    pub(crate) place: Place,
    pub(crate) is_local: bool,
    pub(crate) sleepers: &'a mut Sleepers,
}

impl Subject<'_> {
    fn member(&self, fd: RawFd, (events, data): (u32, u64)) -> Member {
        static NUMBERS: AtomicU32 = AtomicU32::new(0);
        Member {
            key: self.key,
            fd,
            events,
            data,
            place: self.place,
            armed: true,
            queued: false,
            number: NUMBERS.fetch_add(1, Relaxed),
            is_local: self.is_local,
        }
    }
}

impl Member {
    /// A one-shot that has fired asks for none.
    fn kernel_events(&self) -> u32 {
        match self.armed {
            true => self.events,
            false => self.events & (EDGE | ONE_SHOT),
        }
    }
}

impl Sets {
    /// Gives the entry that has been added or changed, whose file may be ready.
    pub(crate) fn control(
        &mut self,
        set: SetKey,
        operation: c_int,
        (mut subject, fd): (Subject<'_>, RawFd),
        wanted @ (events, data): (u32, u64),
    ) -> Outcome<Option<Membership>> {
        let never_exclusive = operation == EPOLL_CTL_MOD || matches!(subject.key, Key::Set(_));
        if events & EXCLUSIVE != 0 && (never_exclusive || events & !WITH_EXCLUSIVE != 0) {
            return Err(Errno::INVAL.into());
        }
        match (operation, self.membership(set, subject.file, fd)) {
            (EPOLL_CTL_ADD, Some(old)) if self.member(old).place != Place::Kernel => {
                Err(Errno::EXIST.into())
            }
            // The kernel knows best: the program may have closed or deleted it by an inline call.
            (EPOLL_CTL_ADD, old) => {
                let member = subject.member(fd, wanted);
                self.tell_kernel(set, &member, EPOLL_CTL_ADD)?;
                if let Some(old) = old {
                    self.remove_member(old, &mut subject);
                }
                Ok(Some(self.add_member(set, member, &mut subject)))
            }
            (EPOLL_CTL_MOD, Some(at)) if self.member(at).events & EXCLUSIVE != 0 => {
                Err(Errno::INVAL.into())
            }
            (EPOLL_CTL_MOD, Some(at)) => {
                let member = &mut self.0[set].members[at.index];
                (member.events, member.data, member.armed) = (events, data, true);
                self.tell_kernel(set, self.member(at), EPOLL_CTL_MOD)?;
                Ok(Some(at))
            }
            (EPOLL_CTL_DEL, Some(at)) => {
                let _ = self.tell_kernel(set, self.member(at), EPOLL_CTL_DEL);
                self.remove_member(at, &mut subject);
                Ok(None)
            }
            // The kernel refuses it, or has a member from before a `fork`.
            _ => Err(Stop::Kernel),
        }
    }

    /// The entries of the kernel's set whose files we track.
    pub(crate) fn listed(set: RawFd) -> impl Iterator<Item = (RawFd, Key, (u32, u64))> {
        listing::entries(set).into_iter().filter_map(|entry| {
            let is_same = kernel::socket_inode(entry.fd).is_none_or(|inode| inode == entry.inode);
            let key = table::get(entry.fd).filter(|_| is_same)?;
            Some((entry.fd, key, (entry.events, entry.data)))
        })
    }

    /// The numbers of all its entries.
    pub(crate) fn numbers_in(set: RawFd) -> Vec<RawFd> {
        listing::entries(set).iter().map(|it| it.fd).collect()
    }

    /// For the sets of an owner that was killed. Gives the kernel's set, which is at `fd`, the entries
    /// that the program made.
    pub(crate) fn restore_abandoned(&self, set: SetKey, fd: RawFd) {
        let listed = listing::entries(fd).into_iter();
        let listed: HashMap<RawFd, u64> = listed.map(|it| (it.fd, it.data)).collect();
        for (_, member) in self.0.get(set).into_iter().flat_map(|it| &it.members) {
            let operation = match (member.place, listed.get(&member.fd)) {
                (Place::Both, Some(&data)) if data == TAG | u64::from(member.number) => {
                    EPOLL_CTL_MOD
                }
                (Place::Ours, None) if kernel::peer_address(member.fd).is_none() => EPOLL_CTL_ADD,
                _ => continue,
            };
            let _ = kernel::epoll_control(fd, operation, member.fd, member.events, member.data);
        }
    }

    /// Takes note of an entry that only the kernel may know of, or that another process has changed.
    pub(crate) fn import(
        &mut self,
        set: SetKey,
        (mut subject, fd): (Subject<'_>, RawFd),
        wanted: (u32, u64),
    ) {
        match self.membership(set, subject.file, fd) {
            _ if subject.place != Place::Kernel || is_tag(wanted.1) => {}
            None => _ = self.add_member(set, subject.member(fd, wanted), &mut subject),
            Some(at) if has_interest(wanted.0) => {
                let member = &mut self.0[set].members[at.index];
                (member.events, member.data) = wanted;
            }
            Some(_) => {}
        }
    }

    /// What the program has asked for each of an owner's members, by descriptor.
    pub(crate) fn wishes(&self, set: SetKey) -> HashMap<RawFd, (u32, u64)> {
        let members = self.0.get(set).into_iter().flat_map(|it| &it.members);
        members
            .map(|(_, it)| (it.fd, (it.kernel_events(), it.data)))
            .collect()
    }

    /// [`Sets::import`] in a borrower. The entry of a socket that has leftovers bears its owner's tag,
    /// and needs ours.
    pub(crate) fn import_borrowed(
        &mut self,
        set: SetKey,
        (mut subject, fd): (Subject<'_>, RawFd),
        listed: (u32, u64),
        wish: Option<(u32, u64)>,
    ) {
        let is_tagged = is_tag(listed.1);
        if let Some(wanted) = if is_tagged { wish } else { Some(listed) }
            && self.membership(set, subject.file, fd).is_none()
        {
            let at = self.add_member(set, subject.member(fd, wanted), &mut subject);
            if is_tagged || subject.place == Place::Both {
                let _ = self.tell_kernel(set, self.member(at), EPOLL_CTL_MOD);
            }
        }
    }

    /// For a set none of whose members is accelerated. Each needs [`File::leave_set`].
    pub(crate) fn forget_members(&mut self, set: SetKey) -> Vec<Key> {
        self.0[set].members.drain().map(|it| it.key).collect()
    }

    fn membership(&self, set: SetKey, file: &File, fd: RawFd) -> Option<Membership> {
        let mut all = file.memberships.iter().copied();
        all.find(|&it| it.set == set && self.member(it).fd == fd)
    }

    fn member(&self, Membership { set, index }: Membership) -> &Member {
        &self.0[set].members[index]
    }

    /// Where a set belongs as a member of other sets.
    pub(crate) fn place_of(&self, set: SetKey) -> Place {
        match self.0[set].accelerated {
            0 => Place::Kernel,
            _ => Place::Both,
        }
    }

    fn add_member(&mut self, set: SetKey, member: Member, subject: &mut Subject<'_>) -> Membership {
        let before = self.place_of(set);
        let index = self.0[set].insert(member);
        subject.file.memberships.push(Membership { set, index });
        self.follow_count(set, before, subject.sleepers);
        Membership { set, index }
    }

    fn remove_member(&mut self, at: Membership, subject: &mut Subject<'_>) {
        let before = self.place_of(at.set);
        self.0[at.set].remove(at.index);
        subject.file.memberships.retain(|&other| other != at);
        self.follow_count(at.set, before, subject.sleepers);
    }

    /// Makes the same change to the kernel's set, as far as the member is in it.
    fn tell_kernel(&self, set: SetKey, member: &Member, operation: c_int) -> Result<(), Errno> {
        let (events, data) = match member.place {
            Place::Kernel if member.is_local && !member.armed => {
                (member.kernel_events(), TAG | u64::from(member.number))
            }
            Place::Kernel => (member.kernel_events(), member.data),
            Place::Both => (
                member.events & (events::INCOMING | events::WRITABLE) | EDGE,
                TAG | u64::from(member.number),
            ),
            Place::Ours => return Ok(()),
        };
        // The number may have been closed, with the file alive under another.
        if table::get(member.fd) != Some(member.key) {
            return Err(Errno::BADF);
        }
        kernel::epoll_control(self.0[set].file.fd(), operation, member.fd, events, data)
    }

    /// The first accelerated member changes how the set is waited on, and so does the last.
    fn follow_count(&mut self, key: SetKey, before: Place, sleepers: &mut Sleepers) {
        let place = self.place_of(key);
        if place == before {
            return;
        }
        let set = &mut self.0[key];
        if place == Place::Both {
            set.direct.recall(set.file.fd());
        }
        if set.file.is_in_a_set() {
            self.with_file(key, |sets, file| {
                sets.replace_memberships(Subject {
                    key: Key::Set(key),
                    file,
                    place,
                    is_local: false,
                    sleepers,
                });
            });
        }
    }

    /// Moves the file's entries to their new place.
    pub(crate) fn replace_memberships(&mut self, mut subject: Subject<'_>) {
        for at in subject.file.memberships.clone() {
            if self.member(at).place == subject.place {
                continue;
            }
            // Another process that has the set may have deleted the entry.
            if self.tell_kernel(at.set, self.member(at), EPOLL_CTL_DEL) == Err(Errno::NOENT) {
                self.remove_member(at, &mut subject);
                continue;
            }
            let before = self.place_of(at.set);
            let mut member = self.0[at.set].remove(at.index);
            // An entry outlives its number while a duplicate is open.
            if member.place == Place::Ours && table::get(member.fd) != Some(subject.key) {
                member.fd = subject.file.fd();
            }
            (member.place, member.queued) = (subject.place, false);
            member.is_local = subject.is_local;
            let _ = self.tell_kernel(at.set, &member, EPOLL_CTL_ADD);
            let index = self.0[at.set].insert(member);
            debug_assert_eq!(index, at.index, "a slab fills the latest gap first");
            self.follow_count(at.set, before, subject.sleepers);
            // Whether it is ready is looked at before it is reported.
            self.notify(at, events::ALL, subject.sleepers);
        }
    }

    /// Forgets the file's entries. The kernel drops its own when the file closes.
    pub(crate) fn drop_memberships(&mut self, mut subject: Subject<'_>) {
        while let Some(&at) = subject.file.memberships.last() {
            self.remove_member(at, &mut subject);
        }
    }

    /// Whether the kernel could give a direct waiter the file's one-shot just as we take that over.
    pub(crate) fn may_fire_unseen(&mut self, file: &File) -> bool {
        let is_exposed = |sets: &Self, at: Membership| {
            sets.member(at).events & ONE_SHOT != 0 && sets.0[at.set].direct.has_waiters()
        };
        let mut all = file.memberships.iter();
        all.clone().any(|&at| is_exposed(self, at))
            && self.learn_fired_one_shots([file])
            && all.any(|&at| is_exposed(self, at) && self.member(at).armed)
    }

    /// For files that are about to be accelerated: a one-shot that has fired while the kernel had
    /// it must not be armed again by that.
    /// Says whether any of the files is a one-shot member.
    pub(crate) fn learn_fired_one_shots<'a>(
        &mut self,
        files: impl IntoIterator<Item = &'a File>,
    ) -> bool {
        let memberships = files.into_iter().flat_map(|it| &it.memberships);
        let one_shots = memberships.filter(|&&at| self.member(at).events & ONE_SHOT != 0);
        let sets: BTreeSet<SetKey> = one_shots.map(|at| at.set).collect();
        for &set in &sets {
            let set = &mut self.0[set];
            let entries = listing::entries(set.file.fd()).into_iter();
            let entries: HashMap<_, _> = entries.map(|entry| (entry.fd, entry.events)).collect();
            for (_, member) in set
                .members
                .iter_mut()
                .filter(|it| it.1.place == Place::Kernel)
            {
                // The kernel adds these to every entry, and clears them when a one-shot fires.
                // It has also added them to one that had fired with us.
                let is_armed =
                    |&it: &u32| has_interest(it) || member.armed && it & events::UNASKED != 0;
                member.armed = entries.get(&member.fd).is_none_or(is_armed);
            }
        }
        !sets.is_empty()
    }
}
