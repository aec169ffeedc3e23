//! The timestamps option of one connection (RFC 7323).

use super::segment::Timestamps;
use super::seq::Seq;
use crate::time::{Instant, MILLISECOND, Nanos, SECOND};

/// After this long the peer's clock may have wrapped (section 5.5).
const RECENT_LIFETIME: Nanos = 24 * 24 * 3600 * SECOND;

#[derive(Clone, Copy, Debug)]
pub(super) struct TimestampClock {
    offset: u32,
    /// TS.Recent
    recent: u32,
    recent_at: Instant,
}

impl TimestampClock {
    pub(super) fn new(now: Instant, offset: u32, recent: u32) -> Self {
        Self {
            offset,
            recent,
            recent_at: now,
        }
    }

    /// A clock that read `value` at `then`, and has yet to hear from the peer.
    pub(super) fn resume(then: Instant, value: u32) -> Self {
        let unshifted = Self::new(then, 0, 0).read(then);
        Self::new(then, value.wrapping_sub(unshifted), 0)
    }

    pub(super) fn offset(&self) -> u32 {
        self.offset
    }

    #[inline]
    fn read(&self, now: Instant) -> u32 {
        ((now.as_nanos() / MILLISECOND) as u32).wrapping_add(self.offset)
    }

    /// The option for a segment that leaves now.
    #[inline]
    pub(super) fn stamp(&self, now: Instant) -> Timestamps {
        Timestamps {
            value: self.read(now),
            echo: self.recent,
        }
    }

    /// Milliseconds since we sent `echo`, if we can have.
    #[inline]
    pub(super) fn age(&self, now: Instant, echo: u32) -> Option<u32> {
        let age = self.read(now).wrapping_sub(echo);
        (echo != 0 && age.cast_signed() >= 0).then_some(age)
    }

    /// The round trip that a segment's echo shows, to the millisecond.
    pub(super) fn round_trip(&self, now: Instant, timestamps: Option<Timestamps>) -> Option<Nanos> {
        let age = self.age(now, timestamps?.echo)?;
        Some(Nanos::from(age.max(1)) * MILLISECOND)
    }

    /// PAWS. Like Linux, this forgives one tick, and a peer that stamped its SYN with zero.
    #[inline]
    pub(super) fn is_stale(&self, now: Instant, value: u32) -> bool {
        Seq(self.recent).since(Seq(value)) > 1
            && self.recent != 0
            && now.since(self.recent_at) < RECENT_LIFETIME
    }

    pub(super) fn is_newer(&self, value: u32) -> bool {
        Seq(value) > Seq(self.recent)
    }

    /// Takes a value that is not stale as the one to echo.
    #[inline]
    pub(super) fn record(&mut self, now: Instant, value: u32) {
        if value != self.recent.wrapping_sub(1) || self.recent == 0 {
            (self.recent, self.recent_at) = (value, now);
        }
    }
}
