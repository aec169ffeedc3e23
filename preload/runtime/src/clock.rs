//! The monotonic clock, and the time of day.

use rustix::time::{ClockId, clock_gettime};
use sidewire_stack::Instant;

pub(crate) const NEVER: Instant = Instant::from_nanos(u64::MAX);

#[inline]
pub(crate) fn now() -> Instant {
    Instant::from_nanos(read(ClockId::Monotonic))
}

/// Nanoseconds since 1970.
pub(crate) fn wall() -> u64 {
    let time = read(ClockId::Realtime);
    #[cfg(feature = "inject-faults")]
    let time = time.wrapping_add_signed(crate::faults::clock_offset());
    time
}

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
