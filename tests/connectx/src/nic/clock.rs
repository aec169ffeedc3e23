//! The adapter's clock, which keeps the time of day as if PTP disciplined it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::model::Clocks;

pub(crate) const KILOHERTZ: u64 = 156_250;
pub(crate) const MASK: u64 = (1 << 41) - 1;
const SHIFT: u64 = 23;
const MULTIPLIER: u64 = (1_000_000 << SHIFT) / KILOHERTZ;

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    /// The time of day at which the counter was zero.
    origin: Duration,
    page_error: Duration,
}

/// What a completion's timestamp counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Cycles,
    /// Seconds in the upper half, and nanoseconds in the lower.
    RealTime,
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

impl Clock {
    /// The counter is about to wrap.
    pub(crate) fn new(clocks: Clocks) -> Self {
        let lap = Duration::from_nanos(MASK * 1_000_000 / KILOHERTZ);
        Self {
            origin: now() - lap + Duration::from_millis(100),
            page_error: Duration::from_secs((clocks == Clocks::Both).into()),
        }
    }

    pub(crate) fn stamp(&self, format: Format) -> u64 {
        let now = now();
        match format {
            Format::Cycles => self.cycles(now),
            Format::RealTime => now.as_secs() << 32 | u64::from(now.subsec_nanos()),
        }
    }

    fn cycles(&self, time: Duration) -> u64 {
        let nanoseconds = time.saturating_sub(self.origin).as_nanos();
        (nanoseconds * u128::from(KILOHERTZ) / 1_000_000) as u64
    }

    /// The clock page after its sequence number: the time, the cycles, a fraction, the scale, the mask.
    pub(crate) fn page(&self) -> [u64; 5] {
        let now = now();
        let (time, cycles) = (
            (now + self.page_error).as_nanos() as u64,
            self.cycles(now) & MASK,
        );
        [time, cycles, 0, SHIFT << 32 | MULTIPLIER, MASK]
    }
}
