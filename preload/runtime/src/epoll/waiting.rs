//! `epoll_wait`. A set with no accelerated member is waited on by the C library, directly.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, epoll_event};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::{EDGE, ONE_SHOT, TAG, TAG_INDEX};
use crate::outcome::Outcome;
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{Key, SetKey};
use crate::wait::{Bell, KERNEL_INTERVAL, Patience, Wait, Watch};
use crate::{clock, events};

/// A waiter that was cancelled, or that left by `siglongjmp`, never answers the bell.
const LONGEST_RECALL: Duration = Duration::from_secs(1);

/// The threads that are in the kernel's own `epoll_wait` on a set.
#[derive(Default)]
pub(super) struct Direct {
    /// Tells the set from a later one with its key.
    serial: u64,
    waiters: u32,
    /// Rings in the kernel's set until all of them are back, or until this time.
    bell: Option<(Bell, Instant)>,
}

/// What a direct waiter shows when it comes back.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    set: SetKey,
    serial: u64,
}

impl Direct {
    pub(super) fn new() -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        Self {
            serial: SERIALS.fetch_add(1, Relaxed),
            ..Self::default()
        }
    }

    /// Brings the waiters back, since the set now has members that the kernel cannot see.
    pub(super) fn recall(&mut self, set: RawFd) {
        if self.waiters > 0
            && self.bell.is_none()
            && let Some(bell) = Bell::new()
        {
            bell.ring();
            let _ = kernel::epoll_control(
                set,
                EPOLL_CTL_ADD,
                bell.entry().fd,
                events::READABLE,
                TAG | TAG_INDEX,
            );
            self.bell = Some((bell, clock::now() + LONGEST_RECALL));
        }
    }

    fn end_recall_if_done(&mut self, set: RawFd) {
        let waiters = self.waiters;
        if let Some((bell, _)) = self
            .bell
            .take_if(|(_, until)| waiters == 0 || clock::now() > *until)
        {
            let _ = kernel::epoll_control(set, EPOLL_CTL_DEL, bell.entry().fd, 0, 0);
            self.waiters = 0;
        }
    }
}

impl Runtime {
    /// Lets the caller wait in the kernel, if the set has no accelerated member and none may
    /// become one by adoption.
    pub(crate) fn wait_directly(&mut self, key: SetKey) -> Option<Ticket> {
        let set = &mut self.sets[key];
        (set.accelerated == 0 && !self.sharing.is_active()).then(|| {
            set.direct.waiters = set.direct.waiters.saturating_add(1);
            Ticket {
                set: key,
                serial: set.direct.serial,
            }
        })
    }

    /// Takes our tags out of what a direct wait gave, and says how many events are left.
    pub(crate) fn return_from_kernel(
        &mut self,
        ticket: Ticket,
        events: &mut [epoll_event],
    ) -> usize {
        let set = self
            .sets
            .get_mut(ticket.set)
            .filter(|set| set.direct.serial == ticket.serial);
        let key = set.map(|set| {
            set.direct.waiters = set.direct.waiters.saturating_sub(1);
            ticket.set
        });
        self.take_tags(key, events)
    }

    fn take_tags(&mut self, set: Option<SetKey>, events: &mut [epoll_event]) -> usize {
        let mut kept = 0;
        for position in 0..events.len() {
            let event = events[position];
            if event.u64 & !TAG_INDEX != TAG {
                events[kept] = event;
                kept += 1;
            } else if let Some(set) = set {
                self.follow_tag(set, (event.u64 & TAG_INDEX) as usize, event.events);
            }
        }
        if let Some(set) = set.map(|set| &mut self.sets[set]) {
            set.direct.end_recall_if_done(set.file.fd());
        }
        kept
    }

    fn follow_tag(&mut self, set: SetKey, index: usize, ready: u32) {
        // A tag can outlive its member, or be another process's.
        if let Some(member) = self.sets[set].members.get(index)
            && member.place == super::Place::Both
        {
            self.note_kernel_readiness(member.key, ready);
            self.notify(super::Membership { set, index }, ready);
        }
    }

    /// Reports ready members, as Linux does: a level-triggered one goes to the back of the list.
    fn collect(&mut self, key: SetKey, room: &mut [epoll_event]) -> usize {
        let mut count = 0;
        for _ in 0..self.sets[key].ready.len() {
            let Some(slot) = room.get_mut(count) else {
                break;
            };
            let Some(index) = self.sets[key].ready.pop_front() else {
                break;
            };
            let events = self.member_events(key, index);
            let set = &mut self.sets[key];
            let member = &mut set.members[index];
            member.queued = false;
            if events != 0 {
                *slot = epoll_event {
                    events,
                    u64: member.data,
                };
                count += 1;
                member.armed = member.events & ONE_SHOT == 0;
                if member.events & (ONE_SHOT | EDGE) == 0 {
                    set.enqueue(index);
                }
            }
        }
        self.traffic |= count > 0;
        count
    }

    fn collect_from_kernel(&mut self, set: SetKey, room: &mut [epoll_event]) -> usize {
        if room.is_empty() {
            return 0;
        }
        let count = kernel::epoll_events(self.sets[set].file.fd(), room);
        self.take_tags(Some(set), &mut room[..count])
    }
}

impl Section {
    pub(crate) fn epoll_wait(
        &mut self,
        set: SetKey,
        room: &mut [epoll_event],
        patience: Patience,
    ) -> Outcome<usize> {
        self.pin(Key::Set(set));
        let wake_ups = self.wake_ups;
        self.drive();
        // What has only just arrived does not wait for a system call, if there was one lately.
        let is_urgent =
            self.wake_ups != wake_ups && self.now < self.sets[set].kernel_asked + KERNEL_INTERVAL;
        let outcome = match is_urgent.then(|| self.collect(set, room)) {
            Some(count @ 1..) => Ok(Some(count)),
            _ => self.wait(patience, &mut OnSet { set, room }),
        };
        self.unpin(Key::Set(set));
        Ok(outcome?.unwrap_or(0))
    }
}

struct OnSet<'a> {
    set: SetKey,
    room: &'a mut [epoll_event],
}

impl Wait for OnSet<'_> {
    type Output = usize;

    /// When there is not room for all, each side gets half, so that neither starves the other.
    fn attempt(&mut self, runtime: &mut Runtime, ask_kernel: bool) -> Outcome<Option<usize>> {
        let (key, room) = (self.set, &mut *self.room);
        let mut count = 0;
        let mut kept_for_ours = 0;
        if ask_kernel {
            let set = &mut runtime.sets[key];
            set.favour_ours ^= true;
            set.kernel_asked = runtime.now;
            kept_for_ours = set
                .ready
                .len()
                .min((room.len() + usize::from(set.favour_ours)) / 2);
            count =
                runtime.collect_from_kernel(key, room.split_at_mut(room.len() - kept_for_ours).0);
        }
        count += runtime.collect(key, &mut room[count..]);
        if count == 0 && kept_for_ours > 0 {
            return self.attempt(runtime, true);
        }
        Ok((count > 0).then_some(count))
    }

    fn watch(&mut self, runtime: &mut Runtime, watch: &mut Watch) {
        watch.own(runtime, Key::Set(self.set));
        watch.kernel(kernel::poll_entry(
            runtime.sets[self.set].file.fd(),
            libc::POLLIN,
        ));
    }
}
