//! A connection's deadlines, and what happens at each.

use super::{Actions, Connection, Owner};
use crate::tcp::Shared;
use crate::tcp::machine::Capacity;
use crate::tcp::recovery::{Timer, rtt};
use crate::tcp::send_queue::SendQueue;
use crate::tcp::snapshot::Deadlines;
use crate::time::{self, Instant, MILLISECOND, Nanos, SECOND};

/// How long a connection keeps large buffers that it is not using.
const SHRINK_AFTER: Nanos = SECOND;

pub(super) struct Timers {
    /// When the stack will call `handle_timeouts`, which may be before anything is due.
    scheduled: Instant,
    /// When to repeat the SYN, probe a closed window, or send what a cork holds.
    pub(super) retry_at: Instant,
    /// When a closed connection stops waiting for the peer's FIN.
    pub(super) abandon_at: Instant,
    /// Since when we have been retransmitting or probing without progress.
    pub(super) stalled_since: Option<Instant>,
    pub(super) last_heard: Instant,
    /// When the last keep-alive left, or the option was set.
    pub(super) keep_alive_from: Instant,
    /// SYNs and probes that have had no answer.
    pub(super) probes: u8,
    /// Probes since the window closed.
    pub(super) backoff: u8,
}

impl Timers {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            scheduled: Instant::NEVER,
            retry_at: Instant::NEVER,
            abandon_at: Instant::NEVER,
            stalled_since: None,
            last_heard: now,
            keep_alive_from: now,
            probes: 0,
            backoff: 0,
        }
    }

    /// Whether the timer that is scheduled fires before a keep-alive or shrinking can be due, so
    /// that their deadlines need not be computed.
    #[inline]
    fn is_imminent(&self) -> bool {
        self.scheduled < self.last_heard.after(SHRINK_AFTER)
    }

    #[inline]
    pub(super) fn note_heard(&mut self, now: Instant) {
        self.last_heard = now;
        self.probes = 0;
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.retry_at = Instant::NEVER;
        self.stalled_since = None;
        self.backoff = 0;
    }
}

impl Connection {
    /// The next deadline, if the stack would otherwise call too late for it.
    #[inline]
    pub(in crate::tcp) fn earlier_deadline(&mut self, now: Instant) -> Option<Instant> {
        let is_blocked = self.outbox.has_pending() && self.recovery.is_idle();
        if is_blocked && self.timers.retry_at == Instant::NEVER {
            self.timers.retry_at = now.after(self.recovery.rtt().timeout());
        }
        let deadline = (self.acks.deadline.min(self.recovery.deadline()))
            .min(self.timers.retry_at)
            .min(self.timers.abandon_at);

        let deadline = match self.timers.is_imminent() && self.timers.stalled_since.is_none() {
            true => deadline,
            false => deadline.min(self.distant_deadline()),
        };
        (deadline < self.timers.scheduled).then(|| {
            self.timers.scheduled = deadline;
            deadline
        })
    }

    /// Readies it for another stack, which has no timer for it and another wire.
    pub(in crate::tcp) fn leave_stack(&mut self) {
        self.timers.scheduled = Instant::NEVER;
        self.holds_flow = !self.has_ended();
        self.envelope.forget_path();
    }

    /// Reading can call for an ACK, or leave large buffers empty, and nothing else.
    #[inline]
    pub(crate) fn is_unsettled_by_reading(&self) -> bool {
        self.acks.is_due() || !self.timers.is_imminent()
    }

    #[inline(never)]
    fn distant_deadline(&self) -> Instant {
        (self.keep_alive_at().min(self.shrink_at())).min(self.give_up_at())
    }

    pub(in crate::tcp) fn handle_timeouts(&mut self, now: Instant, shared: &mut Shared) {
        self.timers.scheduled = Instant::NEVER;
        if self.give_up_at() <= now {
            return self.time_out(shared);
        }
        if self.timers.abandon_at <= now {
            return self.end(shared);
        }
        if self.acks.deadline <= now {
            self.acks.on_deadline();
        }
        if self.shrink_at() <= now {
            self.shrink(shared);
        }
        if self.timers.retry_at <= now {
            match self.is_opening() {
                true => self.retry_syn(now, shared),
                false => self.persist(now, shared),
            }
        } else if self.keep_alive_at() <= now {
            self.keep_alive(now, shared);
        } else if self.recovery.deadline() <= now {
            self.recover(now, shared);
        }
    }

    fn recover(&mut self, now: Instant, shared: &mut Shared) {
        match self.recovery.on_deadline(now, self.next_fresh().is_some()) {
            Some(Timer::Probe) => shared.counters.tail_probes += 1,
            Some(Timer::Timeout) => {
                shared.counters.retransmission_timeouts += 1;
                let stalled = *self.timers.stalled_since.get_or_insert(now);
                if let Some(rules) = shared.config.black_holes
                    && self.send_window.size > 0
                    && now.since(stalled) >= rtt::total_timeout(rtt::NOMINAL_TIMEOUT, rules.retries)
                {
                    self.suspect_black_hole(now, rules);
                }
                // A peer that answers from behind a closed window is alive.
                let since = match self.send_window.size {
                    0 if !self.is_orphan() => stalled.max(self.timers.last_heard),
                    _ => stalled,
                };
                let timeout = rtt::total_timeout(rtt::NOMINAL_TIMEOUT, self.retries(shared));
                if self.options.user_timeout.is_none() && now.since(since) >= timeout {
                    self.time_out(shared);
                }
            }
            Some(Timer::Reordering) | None => {}
        }
    }

    pub(crate) fn is_orphan(&self) -> bool {
        matches!(self.owner, Owner::Nobody(_))
    }

    fn retries(&self, shared: &Shared) -> u8 {
        match self.is_orphan() {
            true => shared.config.orphan_retries,
            false => shared.config.retries,
        }
    }

    /// `TCP_USER_TIMEOUT`
    fn give_up_at(&self) -> Instant {
        match self.timers.stalled_since.zip(self.options.user_timeout) {
            Some((since, timeout)) => since + timeout,
            None => Instant::NEVER,
        }
    }

    /// Data has waited a whole timeout with nothing in flight.
    fn persist(&mut self, now: Instant, shared: &mut Shared) {
        self.timers.retry_at = Instant::NEVER;
        if self.window_room() > 0 {
            match self.outbox.unsent.min(self.size.mss) {
                length if length > self.window_room() => {
                    self.outbox.overdue = Some(self.machine.send_next());
                }
                length => self.outbox.push = length > 0,
            }
            return;
        }
        let (retries, timeout) = (self.retries(shared), self.recovery.rtt().timeout());
        let has_backed_off_fully =
            self.is_orphan() && rtt::back_off(timeout, self.timers.backoff) >= rtt::MAX_TIMEOUT;
        if self.timers.probes >= retries || has_backed_off_fully {
            return self.time_out(shared);
        }
        self.timers.stalled_since.get_or_insert(now);
        self.timers.probes += 1;
        self.timers.backoff = self.timers.backoff.saturating_add(1);
        self.timers.retry_at = now.after(rtt::back_off(timeout, self.timers.backoff));
        self.actions |= Actions::PROBE;
    }

    fn keep_alive_at(&self) -> Instant {
        let (options, timers) = (&self.options, &self.timers);
        let is_quiet = self.recovery.is_idle() && !self.outbox.has_pending() && !self.is_opening();
        if !options.keep_alive || !is_quiet {
            return Instant::NEVER;
        }
        let wait = match timers.probes {
            0 => options.keep_idle,
            _ => options.keep_interval,
        };
        let from = timers.last_heard.max(timers.keep_alive_from);
        from.after(time::nanos(wait).max(MILLISECOND))
    }

    fn keep_alive(&mut self, now: Instant, shared: &mut Shared) {
        let timers = &mut self.timers;
        let is_dead = match self.options.user_timeout {
            Some(timeout) => timers.probes > 0 && now >= timers.last_heard + timeout,
            None => u32::from(timers.probes) >= self.options.keep_count.min(u8::MAX.into()),
        };
        if is_dead {
            self.time_out(shared);
            self.actions = Actions::RESET;
        } else {
            timers.probes = timers.probes.saturating_add(1);
            timers.keep_alive_from = now;
            self.actions |= Actions::PROBE;
        }
    }

    /// `None` if it waits for nothing from its peer.
    pub(crate) fn deadlines(&self, shared: &Shared) -> Option<Deadlines> {
        let (timers, is_in_flight) = (&self.timers, !self.recovery.is_idle());
        let (probe_at, user_timeout) = (self.keep_alive_at(), self.options.user_timeout);
        let keep_alive = (probe_at != Instant::NEVER).then(|| (probe_at, self.keep_alives_left()));
        let first_retry = self.recovery.timeout_at().min(timers.retry_at);
        let give_up = match (keep_alive, user_timeout) {
            (Some((next, left)), _) => next + self.options.keep_interval.saturating_mul(left),
            (_, Some(timeout)) => timers.stalled_since.unwrap_or(first_retry) + timeout,
            _ if is_in_flight => (timers.stalled_since.filter(|_| self.send_window.size > 0))
                .unwrap_or(Instant::NEVER)
                .after(rtt::total_timeout(
                    rtt::NOMINAL_TIMEOUT,
                    self.retries(shared),
                )),
            _ if timers.probes > 0 => {
                let left = self.retries(shared).saturating_sub(timers.probes);
                let pause = |n| {
                    rtt::back_off(
                        self.recovery.rtt().timeout(),
                        timers.backoff.saturating_add(n),
                    )
                };
                timers.retry_at.after((1..=left).map(pause).sum())
            }
            _ => Instant::NEVER,
        };
        let give_up = (give_up != Instant::NEVER).then_some(give_up);
        (!self.has_ended() && (is_in_flight || give_up.is_some())).then_some(Deadlines {
            last_heard: timers.last_heard,
            needs_progress: keep_alive.is_none() && (is_in_flight || user_timeout.is_some()),
            give_up,
            keep_alive,
        })
    }

    fn keep_alives_left(&self) -> u32 {
        let (options, sent) = (&self.options, u32::from(self.timers.probes));
        let Some(timeout) = options.user_timeout else {
            return options.keep_count.saturating_sub(sent);
        };
        let rest = (self.timers.last_heard + timeout).since(self.keep_alive_at());
        let count = rest.div_ceil(time::nanos(options.keep_interval).max(MILLISECOND));
        u32::try_from(count)
            .unwrap_or(u32::MAX)
            .max((sent == 0).into())
    }

    fn shrink_at(&self) -> Instant {
        let is_large = self.machine.capacity() != Capacity::SMALL
            || self.outbox.bytes.capacity() > SendQueue::SMALL
            || self.recovery.is_large();
        let is_empty =
            self.machine.unread() == 0 && self.outbox.bytes.len() == 0 && self.recovery.is_idle();
        if !is_large || !is_empty || !self.machine.can_resize() {
            return Instant::NEVER;
        }
        self.timers.last_heard.after(SHRINK_AFTER)
    }

    fn shrink(&mut self, shared: &mut Shared) {
        if self.machine.capacity() != Capacity::SMALL {
            self.resize(Capacity::SMALL, shared);
        }
        self.outbox.bytes.shrink();
        self.recovery.shrink();
    }
}
