//! epoll. The program's set is a real one, which holds the kernel's descriptors. Beside it we keep
//! the members that we track, and a ready list for those that are accelerated.

mod control;
mod listing;
mod one_shots;
mod waiting;

use std::collections::VecDeque;
use std::os::fd::RawFd;

use sidewire_stack::Instant;
use slab::Slab;

use crate::events;
use crate::file::File;
use crate::runtime::Runtime;
use crate::table::{Key, SetKey};

const EDGE: u32 = libc::EPOLLET as u32;
const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;

/// Marks our own entries in the kernel's set. It is no pointer, and no number that a program
/// counts to. The low bits name the member.
const TAG: u64 = 0x9e37_79b9_7f00_0000;
const TAG_INDEX: u64 = 0xff_ffff;

#[derive(Default)]
pub(crate) struct Set {
    pub(crate) file: File,
    members: Slab<Member>,
    /// Members that may be ready, oldest first.
    ready: VecDeque<usize>,
    /// How many members are not [`Place::Kernel`].
    accelerated: usize,
    direct: waiting::Direct,
    /// Takes turns at the odd slot of a result between our members and the kernel's.
    favour_ours: bool,
    /// When the kernel's set was last asked.
    kernel_asked: Instant,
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
}

/// Where a member's events come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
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
        if !std::mem::replace(&mut self.members[index].queued, true) {
            self.ready.push_back(index);
        }
    }

    /// In the child of a `fork`. The kernel's set is shared with the parent, so if that has kept
    /// accelerated members, the child leaves all of it alone.
    pub(crate) fn forget_other_threads(&mut self, and_members: bool) {
        self.file.forget_other_threads(and_members);
        self.direct = waiting::Direct::new();
        if and_members {
            self.members.clear();
            self.ready.clear();
            self.accelerated = 0;
        }
    }
}

impl Runtime {
    pub(crate) fn add_set(&mut self, fd: RawFd) -> SetKey {
        let key = self.sets.insert(Set::default());
        self.sets[key].direct = waiting::Direct::new();
        self.attach(fd, Key::Set(key));
        key
    }

    pub(crate) fn end_set(&mut self, set: SetKey) {
        for (index, member) in self.sets.remove(set).members {
            let memberships = &mut self.file(member.key).memberships;
            memberships.retain(|&other| other != Membership { set, index });
        }
    }

    /// Passes on a member's wake-up.
    pub(crate) fn notify(&mut self, Membership { set, index }: Membership, edges: u32) {
        if self.sets[set].members[index].interest() & edges != 0 {
            self.sets[set].enqueue(index);
            self.wake(Key::Set(set), events::READABLE);
        }
    }

    /// The events that the member has to report.
    fn member_events(&mut self, set: SetKey, index: usize) -> u32 {
        let member = &self.sets[set].members[index];
        match member.interest() {
            0 => 0,
            interest => self.readiness(member.key) & interest,
        }
    }

    pub(crate) fn set_readiness(&mut self, set: SetKey) -> u32 {
        while let Some(&index) = self.sets[set].ready.front() {
            if self.member_events(set, index) != 0 {
                return events::READABLE;
            }
            self.sets[set].ready.pop_front();
            self.sets[set].members[index].queued = false;
        }
        0
    }
}
