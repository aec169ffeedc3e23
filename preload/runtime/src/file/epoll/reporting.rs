//! Which members are ready. Each method that takes `sockets` asks it for a socket's poll events.

use std::collections::VecDeque;
use std::time::Duration;

use libc::epoll_event;
use sidewire_engine::SocketKey;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::{EDGE, File, Member, Membership, ONE_SHOT, Sets, is_tag};
use crate::events;
use crate::table::{Key, SetKey};

/// The kernel's events for our own entries: each member's number, and its poll events.
pub(crate) type Tags = Vec<(u32, u32)>;

/// Moves our own entries from what the kernel gave to `tags`, and says how many events are left.
pub(crate) fn take_tags(events: &mut [epoll_event], tags: &mut Tags) -> usize {
    let mut kept = 0;
    for position in 0..events.len() {
        let event = events[position];
        if is_tag(event.u64) {
            tags.push((event.u64 as u32, event.events));
        } else {
            events[kept] = event;
            kept += 1;
        }
    }
    kept
}

/// A member that can be reported without a turn on the ready list.
pub(crate) struct SoleEntry<'a> {
    member: &'a mut Member,
    ready: &'a mut VecDeque<usize>,
    index: usize,
}

impl SoleEntry<'_> {
    #[inline(always)]
    pub(crate) fn interest(&self) -> u32 {
        self.member.interest()
    }

    #[inline(always)]
    pub(crate) fn report(self, events: u32) -> epoll_event {
        let (event, stays_ready) = self.member.report(events);
        if stays_ready {
            self.member.queued = true;
            self.ready.push_back(self.index);
        }
        event
    }
}

impl Member {
    /// Also says whether it goes to the back of the ready list, as a level-triggered one does.
    #[inline(always)]
    fn report(&mut self, events: u32) -> (epoll_event, bool) {
        self.armed = self.events & ONE_SHOT == 0;
        let event = epoll_event {
            events,
            u64: self.data,
        };
        (event, self.events & (ONE_SHOT | EDGE) == 0)
    }
}

impl Sets {
    /// The member with this tag, if any: it may have gone, or be another process's or part's.
    pub(crate) fn tagged(&self, set: SetKey, number: u32) -> Option<(Membership, Key)> {
        let part = self.0.get(set)?;
        let index = *part.tagged.get(&number)?;
        Some((Membership { set, index }, part.members[index].key))
    }

    /// The events that the member has to report.
    #[inline]
    pub(crate) fn member_events(
        &mut self,
        at: Membership,
        sockets: &mut impl FnMut(SocketKey) -> u32,
    ) -> u32 {
        let member = &self.0[at.set].members[at.index];
        match (member.interest(), member.key) {
            (0, _) => 0,
            (interest, Key::Socket(key)) => sockets(key) & interest,
            (interest, Key::Set(key)) => {
                (self.file(key).kernel_readiness() | self.readiness(key, sockets)) & interest
            }
        }
    }

    /// The poll events of the set itself, as far as its accelerated members go.
    pub(crate) fn readiness(
        &mut self,
        set: SetKey,
        sockets: &mut impl FnMut(SocketKey) -> u32,
    ) -> u32 {
        while let Some(&index) = self.0[set].ready.front() {
            if self.member_events(Membership { set, index }, sockets) != 0 {
                return events::READABLE;
            }
            self.0[set].ready.pop_front();
            self.0[set].members[index].queued = false;
        }
        0
    }

    /// Reports ready members, as Linux does: a level-triggered one goes to the back of the list.
    #[inline]
    pub(crate) fn collect(
        &mut self,
        key: SetKey,
        room: &mut [epoll_event],
        sockets: &mut impl FnMut(SocketKey) -> u32,
    ) -> usize {
        let mut count = 0;
        for _ in 0..self.0[key].ready.len() {
            let Some(slot) = room.get_mut(count) else {
                break;
            };
            let Some(index) = self.0[key].ready.pop_front() else {
                break;
            };
            let events = self.member_events(Membership { set: key, index }, sockets);
            let set = &mut self.0[key];
            let member = &mut set.members[index];
            member.queued = false;
            if events != 0 {
                let stays_ready;
                (*slot, stays_ready) = member.report(events);
                count += 1;
                if stays_ready {
                    set.enqueue(index);
                }
            }
        }
        count
    }

    /// The file's entry in this set, and its interest, if a wake-up of the file concerns nobody but
    /// the caller that waits on the set, and nothing is ready ahead of it.
    #[inline(always)]
    pub(crate) fn sole_entry(&mut self, key: SetKey, file: &File) -> Option<SoleEntry<'_>> {
        let &[Membership { set, index }] = file.memberships.as_slice() else {
            return None;
        };
        let part = self.0.get_mut(key).filter(|_| set == key)?;
        let is_sole = !file.has_sleepers() && !part.file.has_sleepers() && !part.file.is_in_a_set();
        (is_sole && part.ready.is_empty()).then(|| SoleEntry {
            member: &mut part.members[index],
            ready: &mut part.ready,
            index,
        })
    }

    #[inline]
    pub(crate) fn has_asked_kernel_within(
        &self,
        key: SetKey,
        time: Duration,
        now: Instant,
    ) -> bool {
        now < self.0[key].kernel_asked + time
    }

    /// Takes the kernel's events. When there is not room for all, each side gets half, so that
    /// neither starves the other. Says how many it took, and whether it has kept room for ours.
    pub(crate) fn ask_kernel(
        &mut self,
        key: SetKey,
        room: &mut [epoll_event],
        tags: &mut Tags,
        now: Instant,
    ) -> (usize, bool) {
        let set = &mut self.0[key];
        set.favour_ours ^= true;
        set.kernel_asked = now;
        let kept = (set.ready.len()).min((room.len() + usize::from(set.favour_ours)) / 2);
        let count = match room.split_at_mut(room.len() - kept).0 {
            [] => 0,
            part => kernel::epoll_events(set.file.fd(), part),
        };
        set.direct.end_recall_if_done(set.file.fd());
        (take_tags(&mut room[..count], tags), kept > 0)
    }
}
