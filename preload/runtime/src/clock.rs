//! The monotonic clock, and the time of day.

use sidewire_stack::Instant;
use sidewire_sys::clock;

pub(crate) const NEVER: Instant = Instant::from_nanos(u64::MAX);

#[inline]
pub(crate) fn now() -> Instant {
    Instant::from_nanos(clock::monotonic())
}

/// Nanoseconds since 1970.
pub(crate) fn wall() -> u64 {
    let time = clock::wall();
    #[cfg(feature = "inject-faults")]
    let time = time.wrapping_add_signed(crate::faults::clock_offset());
    time
}
