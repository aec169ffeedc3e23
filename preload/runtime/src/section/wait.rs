//! Blocking: spin on the queues, then arm them and sleep in the kernel.

use std::time::Duration;

use libc::pollfd;
use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::{Pace, Sleeper, SocketKey};
use sidewire_sys::kernel;

use super::Section;
use crate::file::epoll::ShardSet;
use crate::outcome::{Outcome, Stop};
use crate::process;
use crate::shard::Shard;
use crate::socket::Blocking;
use crate::table::Key;

/// How often a spinning call spends a system call on the kernel's descriptors.
pub(super) const KERNEL_INTERVAL: Duration = Duration::from_micros(20);

/// A call that may block.
pub(super) trait Wait {
    type Output;
    const IS_ON_A_SET: bool = false;

    /// Tries once, on all its shards. It may leave out what needs a system call, unless told to
    /// `ask_kernel`.
    fn attempt(&mut self, section: &mut Section, ask_kernel: bool)
    -> Outcome<Option<Self::Output>>;

    /// Looks at the queues while spinning. A call that can be served from a frame may end here.
    #[inline(always)]
    fn drive(&mut self, section: &mut Section) -> Option<Self::Output> {
        section.engine.drive_eagerly(Pace::Spinning, &mut ());
        None
    }

    /// Names what should end a sleep, as far as it is on this shard.
    fn watch(&mut self, shard: &mut Shard, watch: &mut Watch<'_>);

    /// For after other threads have had a turn. Gives the shards on which it now has to look, and
    /// goes there if that is only one.
    fn rejoin(&mut self, section: &mut Section) -> ShardSet;

    /// Tells a call that spans shards that it will try again, and so need wait for no lock.
    fn allow_skipping(&mut self, _is_allowed: bool) {}
}

/// What a sleeping thread waits for.
pub(super) struct Watch<'a> {
    pub(super) sleeper: &'a Sleeper,
    pub(super) list: &'a mut Vec<pollfd>,
    /// This is the first of the call's shards, so it also names the descriptors that no shard has.
    pub(super) is_first: bool,
    /// Something cannot be slept on, so the sleep must be short.
    pub(super) is_restless: bool,
    /// Something has come for a ring meanwhile.
    pub(super) has_news: bool,
    /// The places in the list that are a ring's.
    pub(super) rings: &'a mut Vec<(usize, SocketKey)>,
}

impl Watch<'_> {
    pub(super) fn own(&mut self, shard: &mut Shard, key: Key) {
        if let (Key::Set(set), true) = (key, shard.has_rings()) {
            self.has_news |= shard.cool_rings();
            self.list.extend(
                shard
                    .channels_for(set)
                    .map(|it| kernel::poll_entry(it, libc::POLLIN)),
            );
        }
        shard.file(key).add_sleeper(self.sleeper);
    }

    /// For a ring of which the call awaits these poll events. It may have `slept` on it already.
    pub(super) fn ring(&mut self, shard: &mut Shard, key: SocketKey, events: i16, slept: bool) {
        let (socket, engine) = shard.socket(key);
        let low_water = socket.options().tcp().receive_low_water;
        socket.with_ring(engine, |ring, fd| {
            self.has_news |= events & libc::POLLIN != 0 && ring.arm(fd);
            let channel = ring
                .cause()
                .is_none()
                .then(|| (ring.channel(), libc::POLLIN | libc::POLLRDHUP));
            let mut kernels = ring.kernel_events(events).map(|it| (fd, it));
            // What the kernel's socket has may be too little, or duplicates, and stay there.
            let is_stuck = |&mut (fd, events): &mut _| slept && kernel::readiness(fd, events) != 0;
            self.is_restless |=
                kernels.take_if(is_stuck).is_some() || kernels.is_some() && low_water > 1;
            for (fd, events) in channel.into_iter().chain(kernels) {
                self.rings.push((self.list.len(), key));
                self.list.push(kernel::poll_entry(fd, events));
            }
        });
    }

    pub(super) fn kernel(&mut self, entry: pollfd) {
        if entry.fd >= 0 {
            self.list.push(entry);
        }
    }
}

impl Section {
    /// Attempts until that succeeds. `None` if the time ran out. The caller has driven the engine.
    #[inline(always)]
    pub(super) fn wait<W: Wait>(
        &mut self,
        blocking: Blocking,
        wait: &mut W,
    ) -> Outcome<Option<W::Output>> {
        if let Some(done) = wait.attempt(self, true)? {
            return Ok(Some(done));
        }
        self.engine.stack.catch_up();
        self.keep_warm();
        if !blocking.is_none() || blocking.mask().is_some() {
            self.keep_waiting(blocking, wait)
        } else if self.engine.links.is_overdue() {
            self.attempt_after_stop(wait)
        } else {
            Ok(None)
        }
    }

    /// The engine has taken no frames, and will once the process has looked at the firewall.
    #[cold]
    fn attempt_after_stop<W: Wait>(&mut self, wait: &mut W) -> Outcome<Option<W::Output>> {
        self.tidy();
        wait.rejoin(self);
        self.drive();
        wait.attempt(self, true)
    }

    #[inline(always)]
    fn keep_waiting<W: Wait>(
        &mut self,
        blocking: Blocking,
        wait: &mut W,
    ) -> Outcome<Option<W::Output>> {
        let thread = self.thread();
        if let Some(mask) = blocking.mask() {
            thread.borrow_mask(mask);
        }
        let deadline = blocking
            .timeout()
            .map_or(NEVER, |timeout| self.engine.now + timeout);
        let mut next_look = self.engine.now + KERNEL_INTERVAL;
        let mut shards = wait.rejoin(self);
        let mut wake_ups = self.engine.sleepers.wake_ups();
        let mut futile_sleeps = 0;
        loop {
            if let Some(restarts) = thread.interruption() {
                return Err(blocking.after_signal(restarts));
            } else if thread.is_cancelled() {
                return Err(Stop::Restart);
            } else if self.engine.now >= deadline {
                return Ok(None);
            }
            let (mut ask_kernel, mut has_paused) = (false, true);
            if self.engine.needs_attention() {
                self.tidy();
            } else if !self.may_spin() {
                wait.allow_skipping(false);
                match self.sleep(wait, (deadline, blocking), &mut futile_sleeps)? {
                    Ok(done) => return Ok(Some(done)),
                    Err(is_kernel_ready) => ask_kernel = is_kernel_ready,
                }
            } else {
                self.engine.stack.catch_up();
                self.keep_warm();
                has_paused = match self.has_rings() {
                    true => self.spin_beside_rings(W::IS_ON_A_SET),
                    false => self.yield_lock(),
                } || shards.has_several();
                if !has_paused {
                    if let Some(done) = wait.drive(self) {
                        return Ok(Some(done));
                    }
                    self.dispatch();
                }
                ask_kernel = self.engine.now >= next_look;
            }
            self.review_if_due();
            if has_paused {
                shards = wait.rejoin(self);
                wait.allow_skipping(self.engine.now < deadline && self.may_spin());
                if !shards.has_several() {
                    self.drive();
                }
            }
            ask_kernel |= self.engine.now >= deadline;
            if ask_kernel || has_paused || self.engine.sleepers.wake_ups() != wake_ups {
                if let Some(done) = wait.attempt(self, ask_kernel)? {
                    return Ok(Some(done));
                }
                wake_ups = self.engine.sleepers.wake_ups();
            }
            if ask_kernel {
                next_look = self.engine.now + KERNEL_INTERVAL;
            }
        }
    }

    /// The budget runs from the thread's last traffic, so an idle event loop goes quiet.
    #[inline]
    fn may_spin(&mut self) -> bool {
        self.note_traffic();
        let since = self.thread().last_traffic().as_nanos();
        let has_devices = !self.engine.links.is_empty();
        self.engine.now.as_nanos() < since.saturating_add(self.spin())
            && match self.has_rings() {
                true => !self
                    .thread()
                    .spinning()
                    .is_harmful(self.engine.now, has_devices),
                false => has_devices,
            }
    }

    /// For each turn of a spin. Says whether it has given up the lock.
    #[inline(never)]
    fn spin_beside_rings(&mut self, is_on_a_set: bool) -> bool {
        if is_on_a_set {
            self.report_hot_rings();
        }
        let thread = self.thread();
        let is_due = self.engine.links.is_empty()
            && (thread.spinning()).is_offer_due(thread.last_traffic(), self.engine.now);
        if is_due {
            self.unlocked(|| thread.spinning().offer_processor());
        }
        is_due || self.yield_lock()
    }

    /// One turn of the spinning of a call on a ring, after which it tries again. Without devices to
    /// watch, that leaves the lock to other threads.
    #[inline(never)]
    pub(super) fn spin_on_ring(&mut self, key: SocketKey, interest: Interest) {
        let is_for_room = matches!(interest, Interest::Output);
        let sentry = self.sockets[key]
            .ring()
            .and_then(|it| it.0.sentry(is_for_room));
        if let Some(sentry) = sentry.filter(|_| self.engine.links.is_empty()) {
            let (thread, until) = (self.thread(), self.engine.now + KERNEL_INTERVAL);
            // What has come does not wait for another look at the clock.
            let now = self.unlocked_on(key, || {
                loop {
                    let now = clock::now();
                    let has_news =
                        (0..32).any(|_| sentry.has_news() || (std::hint::spin_loop(), false).1);
                    if has_news || thread.interruption().is_some() || now >= until {
                        break now;
                    }
                }
            });
            self.engine.now = self.engine.now.max(now);
        } else {
            self.engine.drive();
        }
        self.engine.sleepers.wake(0);
    }

    /// Drives each shard and shows it to `look`, which is told whether it is the first. With
    /// `may_skip`, one that another thread holds is left out. Says whether all have been seen, with
    /// no socket moving between them meanwhile.
    pub(super) fn look_across(
        &mut self,
        shards: ShardSet,
        may_skip: bool,
        mut look: impl FnMut(&mut Self, bool) -> Outcome<()>,
    ) -> Outcome<bool> {
        // They take turns at going first, so that none is starved of a small result.
        let turn = self.thread().take_turn();
        let count = shards.iter().count();
        let (moves, mut seen) = (process::moves(), 0);
        for number in shards
            .iter()
            .cycle()
            .skip(usize::from(turn) % count)
            .take(count)
        {
            if !may_skip || self.thread().shard() == Some(number) {
                self.switch(number);
            } else if !self.try_switch(number) {
                continue;
            }
            self.drive();
            look(self, seen == 0)?;
            seen += 1;
        }
        Ok(seen == count && process::moves() == moves)
    }

    /// [`Section::wait`] for one socket, which stays open meanwhile.
    #[inline]
    pub(super) fn block_on<T>(
        &mut self,
        key: SocketKey,
        blocking: Blocking,
        interest: Interest,
        attempt: impl FnMut(&mut Self, bool) -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let mut wait = OnSocket {
            watch: SocketWatch::new(key, interest),
            attempt,
        };
        self.pinning(
            key,
            #[inline(always)]
            |section| section.wait(blocking, &mut wait),
        )
    }
}

/// What a call on a socket waits for in the kernel.
#[derive(Clone, Copy)]
pub(super) enum Interest {
    Input,
    Output,
    /// Some other descriptor.
    Other(pollfd),
}

struct OnSocket<F> {
    watch: SocketWatch,
    attempt: F,
}

impl<T, F: FnMut(&mut Section, bool) -> Outcome<Option<T>>> Wait for OnSocket<F> {
    type Output = T;

    #[inline(always)]
    fn attempt(&mut self, section: &mut Section, ask_kernel: bool) -> Outcome<Option<T>> {
        (self.attempt)(section, ask_kernel)
    }

    #[inline(always)]
    fn drive(&mut self, section: &mut Section) -> Option<T> {
        match section.sockets[self.watch.key].is_on_ring() {
            true => section.spin_on_ring(self.watch.key, self.watch.interest),
            false => _ = section.engine.drive_eagerly(Pace::Spinning, &mut ()),
        }
        None
    }

    fn watch(&mut self, shard: &mut Shard, watch: &mut Watch<'_>) {
        self.watch.add_to(shard, watch);
    }

    #[inline]
    fn rejoin(&mut self, section: &mut Section) -> ShardSet {
        self.watch.rejoin(section)
    }
}

/// What ends the sleep of a call on one socket.
pub(super) struct SocketWatch {
    key: SocketKey,
    interest: Interest,
    has_slept: bool,
}

impl SocketWatch {
    #[inline]
    pub(super) fn new(key: SocketKey, interest: Interest) -> Self {
        Self {
            key,
            interest,
            has_slept: false,
        }
    }

    #[inline]
    pub(super) fn rejoin(&self, section: &mut Section) -> ShardSet {
        section.follow(self.key);
        ShardSet::of(section.number())
    }

    pub(super) fn add_to(&mut self, shard: &mut Shard, watch: &mut Watch<'_>) {
        watch.own(shard, Key::Socket(self.key));
        let slept_in_vain = std::mem::replace(&mut self.has_slept, true);
        let events = match self.interest {
            Interest::Input => libc::POLLIN,
            _ => libc::POLLOUT,
        };
        if shard.sockets[self.key].is_on_ring() {
            return watch.ring(shard, self.key, events, slept_in_vain);
        }
        let socket = &shard.sockets[self.key];
        let half = if socket.is_connection() {
            -1
        } else {
            socket.fd()
        };
        // An unread error queue makes the kernel's half ready for ever.
        if slept_in_vain && half >= 0 && kernel::readiness(half, 0) & libc::POLLERR != 0 {
            watch.is_restless = true;
            return;
        }
        watch.kernel(match self.interest {
            Interest::Other(entry) => entry,
            _ => kernel::poll_entry(half, events),
        });
    }
}
