//! epoll. The program's set is a real one, which holds the kernel's descriptors. Beside it we keep
//! the members that we track, and a ready list for those that are accelerated.
//!
//! Each shard has the *part* of a set whose members it carries. The home shard's part always
//! exists, and stands for the set as a file.

mod control;
mod direct;
mod listing;
mod parts;
mod reporting;

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::os::fd::RawFd;

use sidewire_engine::{Keyed, Sleepers};
use sidewire_stack::Instant;
use slab::Slab;

use super::File;
use crate::events;
use crate::table::{Key, SetKey};

pub(crate) use control::Subject;
pub(crate) use direct::Ticket;
pub(crate) use parts::ShardSet;
pub(crate) use reporting::{Tags, take_tags};

const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;
/// Marks our own entries in the kernel's set. It is no pointer, and no number that a program
/// counts to. The lower half names the member.
const TAG: u64 = 0x9e37_79b9_0000_0000;

#[inline]
fn is_tag(data: u64) -> bool {
    data >> 32 == TAG >> 32
}

#[derive(Default)]
pub(crate) struct Sets(Keyed<SetKey, Set>);

#[derive(Default)]
struct Set {
    file: File,
    members: Slab<Member>,
    /// The members that are [`Place::Both`], by the lower half of their tags.
    tagged: HashMap<u32, usize>,
    /// Members that may be ready, oldest first.
    ready: VecDeque<usize>,
    /// How many members are not [`Place::Kernel`].
    accelerated: usize,
    /// The shards on which a waiter has to look. Empty while there is no other part.
    shards: ShardSet,
    /// Its members have to stay at home, since something waits on the set itself.
    is_confined: bool,
    direct: direct::Direct,
    /// Alternates, to give the last slot of an odd-sized result to our members or the kernel's.
    favour_ours: bool,
    /// When the kernel's set was last asked.
    kernel_asked: Instant,
    /// The count of the process's births at which it was made, or 0 if it may be older.
    made: u64,
    users: Users,
}

/// Who may be waiting on the kernel's set.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Users {
    #[default]
    OnlyUs,
    /// Until none of them holds it.
    Relatives,
    /// Processes that we could not find.
    Unknown,
}

struct Member {
    key: Key,
    fd: RawFd,
    events: u32,
    data: u64,
    place: Place,
    /// False once a one-shot has fired.
    armed: bool,
    queued: bool,
    /// The kernel reports a hang-up even for a one-shot that we have fired. For a connection that has left its ring,
    /// as each does before its end, that entry bears the tag.
    is_local: bool,
    /// The lower half of its tag.
    number: u32,
}

/// Where a member's events come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// It is in the kernel's set, as the program asked.
    Kernel,
    /// Its kernel half is in the kernel's set under a tag, and we report for both halves.
    Both,
    Ours,
}

/// A file's entry in a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    set: SetKey,
    index: usize,
}

impl Membership {
    pub(super) fn set(self) -> SetKey {
        self.set
    }
}

impl Member {
    fn interest(&self) -> u32 {
        let reported = self.armed && self.place != Place::Kernel;
        if reported {
            self.events | events::UNASKED
        } else {
            0
        }
    }
}

impl Set {
    fn enqueue(&mut self, index: usize) {
        if !mem::replace(&mut self.members[index].queued, true) {
            self.ready.push_back(index);
        }
    }

    fn insert(&mut self, member: Member) -> usize {
        let (place, number) = (member.place, member.number);
        let index = self.members.insert(member);
        self.accelerated += usize::from(place != Place::Kernel);
        self.tagged
            .extend((place == Place::Both).then_some((number, index)));
        index
    }

    fn remove(&mut self, index: usize) -> Member {
        let member = self.members.remove(index);
        self.accelerated -= usize::from(member.place != Place::Kernel);
        if member.place == Place::Both {
            self.tagged.remove(&member.number);
        }
        if member.queued {
            self.ready.retain(|&other| other != index);
        }
        member
    }
}

impl Sets {
    pub(crate) fn add(&mut self, key: SetKey) {
        self.0.insert(key, Set::default());
    }

    pub(crate) fn made(&mut self, key: SetKey) -> &mut u64 {
        &mut self.0[key].made
    }

    pub(crate) fn share(&mut self, key: SetKey, users: Users) {
        (self.0.get_mut(key).into_iter()).for_each(|it| it.users = it.users.max(users));
    }

    #[inline]
    pub(crate) fn is_shared(&self, key: SetKey) -> bool {
        self.0.get(key).is_some_and(|it| it.users != Users::OnlyUs)
    }

    pub(crate) fn is_in_a_shared_set(&self, file: &File) -> bool {
        file.memberships.iter().any(|it| self.is_shared(it.set))
    }

    /// With a descriptor of each.
    pub(crate) fn shared_with_relatives(&self) -> Vec<(SetKey, RawFd)> {
        let shared = self.0.iter().filter(|it| it.1.users == Users::Relatives);
        shared.map(|(key, it)| (key, it.file.fd())).collect()
    }

    /// For one that no relative holds. It may yet be waited on through another set.
    pub(crate) fn end_sharing(&mut self, key: SetKey) {
        if !self.is_in_a_shared_set(&self.0[key].file) {
            self.0[key].users = Users::OnlyUs;
        }
    }

    /// Gives the files that were its members. Each needs [`File::leave_set`].
    pub(crate) fn end(&mut self, key: SetKey) -> Vec<Key> {
        let members = self.0.remove(key).into_iter().flat_map(|it| it.members);
        members.map(|(_, member)| member.key).collect()
    }

    #[inline]
    pub(crate) fn contains(&self, key: SetKey) -> bool {
        self.0.contains_key(key)
    }

    #[inline]
    pub(crate) fn file(&mut self, key: SetKey) -> &mut File {
        &mut self.0[key].file
    }

    /// `None` once it is closed, or if it has no part here.
    #[inline(always)]
    pub(crate) fn open_file(&mut self, key: SetKey) -> Option<&mut File> {
        let file = &mut self.0.get_mut(key)?.file;
        (file.fd() >= 0).then_some(file)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &File> {
        self.0.values().map(|it| &it.file)
    }

    /// Lends `work` a set's file beside the sets. No set is a member of itself, however indirectly.
    pub(crate) fn with_file<T>(
        &mut self,
        key: SetKey,
        work: impl FnOnce(&mut Self, &mut File) -> T,
    ) -> T {
        let mut file = mem::take(self.file(key));
        let result = work(self, &mut file);
        *self.file(key) = file;
        result
    }

    /// Wakes those who wait on the file for any of `edges`.
    #[inline]
    pub(crate) fn wake(&mut self, file: &mut File, edges: u32, sleepers: &mut Sleepers) {
        sleepers.wake(file.take_sleepers());
        for &membership in &file.memberships {
            self.notify(membership, edges, sleepers);
        }
    }

    /// Wakes those who sleep on the file, or on a set that has it, although it has no event.
    pub(crate) fn wake_sleepers(&mut self, file: &mut File, sleepers: &mut Sleepers) {
        sleepers.wake(file.take_sleepers());
        for membership in &file.memberships {
            self.with_file(membership.set, |sets, file| {
                sets.wake_sleepers(file, sleepers)
            });
        }
    }

    /// Passes on a member's wake-up.
    pub(crate) fn notify(
        &mut self,
        Membership { set, index }: Membership,
        edges: u32,
        sleepers: &mut Sleepers,
    ) {
        let part = &mut self.0[set];
        if part.members[index].interest() & edges != 0 {
            part.enqueue(index);
            sleepers.wake(part.file.take_sleepers());
            for position in 0..part.file.memberships.len() {
                self.notify(
                    self.0[set].file.memberships[position],
                    events::READABLE,
                    sleepers,
                );
            }
        }
    }
}

impl File {
    pub(crate) fn leave_set(&mut self, set: SetKey) {
        self.memberships.retain(|it| it.set != set);
    }
}
