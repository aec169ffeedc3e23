//! `epoll_wait` on a set that has accelerated members, on one shard or on several.

use libc::epoll_event;
use sidewire_engine::{Catcher, Keyed, Pace, SocketKey};
use sidewire_stack::Stack;
use sidewire_sys::kernel;

use super::Section;
use super::wait::{KERNEL_INTERVAL, Wait, Watch};
use crate::file::epoll::{Sets, ShardSet, Tags};
use crate::outcome::Outcome;
use crate::shard::Shard;
use crate::socket::{Blocking, Socket};
use crate::table::{HOME, Key, SetKey};
use crate::{events, process, watch};

impl Section {
    /// For a set of which this shard has a part.
    #[inline(always)]
    pub(crate) fn epoll_wait(
        &mut self,
        set: SetKey,
        room: &mut [epoll_event],
        blocking: Blocking,
    ) -> Outcome<usize> {
        let (start, shards) = (self.number(), self.sets.shards(set));
        self.sets.file(set).pin();
        if watch::has(watch::FOLLOW) {
            self.note_use(Key::Set(set), shards.contains(HOME));
        }
        let wake_ups = self.engine.sleepers.wake_ups();
        // What has only just arrived does not wait for a system call, if there was one lately.
        let has_asked = |it: &Self| {
            (it.sets).has_asked_kernel_within(set, KERNEL_INTERVAL, it.engine.now)
                && !shards.has_several()
        };
        if has_asked(self) && shards == ShardSet::of(start) {
            if drive_and_report(self, Pace::Thorough, set, room) {
                self.unpin_set(set);
                return Ok(1);
            }
            self.follow_drive();
        } else {
            self.drive();
        }
        let is_urgent = self.engine.sleepers.wake_ups() != wake_ups && has_asked(self);
        let outcome = match is_urgent.then(|| self.collect(set, room)) {
            Some(count @ 1..) => Ok(count),
            _ => {
                let may_skip = !blocking.is_none();
                self.wait(
                    blocking,
                    &mut OnSet {
                        set,
                        room,
                        shards,
                        may_skip,
                    },
                )
                .map(|it| it.unwrap_or(0))
            }
        };
        self.switch(start);
        self.unpin_set(set);
        outcome
    }

    #[inline(always)]
    fn unpin_set(&mut self, set: SetKey) {
        match self.sets.open_file(set) {
            Some(file) => file.unpin(),
            None => self.unpin_closed_or_absorbed(set),
        }
    }

    /// The part may have been absorbed at home, with our pin.
    #[cold]
    fn unpin_closed_or_absorbed(&mut self, set: SetKey) {
        if !self.sets.contains(set) {
            self.switch(HOME);
        }
        self.unpin(Key::Set(set));
    }

    /// Passes on the kernel's events for members that are not on this shard.
    #[cold]
    pub(crate) fn follow_tags_everywhere(&mut self, set: SetKey, tags: &mut Tags) {
        self.process()
            .each_shard(|shard, _| shard.follow_tags(set, tags));
    }
}

/// Reports a member as its packet is taken.
struct Reporting<'a> {
    sockets: &'a mut Keyed<SocketKey, Socket>,
    sets: &'a mut Sets,
    set: SetKey,
    room: &'a mut [epoll_event],
}

impl Catcher for Reporting<'_> {
    const ANNOUNCES: bool = true;

    #[inline(always)]
    fn announce(&mut self, stack: &Stack, key: SocketKey) -> bool {
        let (Some(socket), [slot, ..]) = (self.sockets.get_mut(key), &mut *self.room) else {
            return false;
        };
        let entry = self.sets.sole_entry(self.set, socket.file());
        let Some(entry) = entry.filter(|it| it.interest() & events::READABLE != 0) else {
            return false;
        };
        let events = socket.events_on_arrival(stack, entry.interest());
        *slot = entry.report(events);
        true
    }
}

/// Says whether `room` has got one event. Every member is on this shard.
#[inline(always)]
fn drive_and_report(shard: &mut Shard, pace: Pace, set: SetKey, room: &mut [epoll_event]) -> bool {
    let mut call = Reporting {
        sockets: &mut shard.sockets,
        sets: &mut shard.sets,
        set,
        room,
    };
    let is_reported = shard.engine.drive_eagerly(pace, &mut call);
    shard.engine.note_traffic(is_reported);
    is_reported
}

struct OnSet<'a> {
    set: SetKey,
    room: &'a mut [epoll_event],
    shards: ShardSet,
    may_skip: bool,
}

/// Adds this shard's events to `room`, and before them the kernel's if it is to be asked.
#[inline]
fn look(
    shard: &mut Shard,
    set: SetKey,
    room: &mut [epoll_event],
    tags: &mut Tags,
    (ask_kernel, is_first): (bool, bool),
) -> usize {
    if shard.has_rings() {
        shard.look_at_rings(set, ask_kernel);
    }
    loop {
        let now = shard.engine.now;
        let (count, has_kept_room) = match ask_kernel && is_first {
            true => shard.sets.ask_kernel(set, room, tags, now),
            false => (0, false),
        };
        shard.follow_tags(set, tags);
        match count + shard.collect(set, &mut room[count..]) {
            0 if has_kept_room => {}
            count => return count,
        }
    }
}

impl OnSet<'_> {
    #[inline(never)]
    fn look_across(
        &mut self,
        section: &mut Section,
        ask_kernel: bool,
        tags: &mut Tags,
    ) -> Outcome<usize> {
        let (set, mut count) = (self.set, 0);
        loop {
            let (before, moves) = (self.shards, process::moves());
            let is_whole = section.look_across(before, self.may_skip, |section, is_first| {
                self.shards = section.sets.shards(set);
                // A member that has moved meanwhile may have been reported already.
                if section.sets.contains(set) && (count == 0 || process::moves() == moves) {
                    count += look(
                        section,
                        set,
                        &mut self.room[count..],
                        tags,
                        (ask_kernel, is_first),
                    );
                }
                Ok(())
            })?;
            if count > 0 || self.may_skip || is_whole && self.shards == before {
                return Ok(count);
            }
        }
    }
}

impl Wait for OnSet<'_> {
    type Output = usize;
    const IS_ON_A_SET: bool = true;

    fn attempt(&mut self, section: &mut Section, ask_kernel: bool) -> Outcome<Option<usize>> {
        let mut tags = section.take_tags();
        let mut count = match self.shards == ShardSet::of(section.number()) {
            true => look(section, self.set, self.room, &mut tags, (ask_kernel, true)),
            false => self.look_across(section, ask_kernel, &mut tags)?,
        };
        if !tags.is_empty() && self.shards != ShardSet::of(HOME) {
            section.follow_tags_everywhere(self.set, &mut tags);
            self.shards = section.sets.shards(self.set);
            if count == 0 {
                count = self.look_across(section, false, &mut tags)?;
            }
        }
        section.return_tags(tags);
        Ok((count > 0).then_some(count))
    }

    #[inline(always)]
    fn drive(&mut self, section: &mut Section) -> Option<usize> {
        drive_and_report(section, Pace::Spinning, self.set, self.room).then_some(1)
    }

    fn watch(&mut self, shard: &mut Shard, watch: &mut Watch<'_>) {
        watch.is_restless |= shard.sets.shards(self.set) != self.shards;
        if shard.sets.contains(self.set) {
            watch.own(shard, Key::Set(self.set));
            if watch.is_first {
                watch.kernel(kernel::poll_entry(
                    shard.sets.file(self.set).fd(),
                    libc::POLLIN,
                ));
            }
        }
    }

    #[inline]
    fn rejoin(&mut self, section: &mut Section) -> ShardSet {
        loop {
            self.shards = section.sets.shards(self.set);
            if self.shards.contains(section.number()) {
                return self.shards;
            }
            section.switch(self.shards.preferred());
        }
    }

    fn allow_skipping(&mut self, is_allowed: bool) {
        self.may_skip = is_allowed;
    }
}
