//! The monotonic clock, and the time of day.

use sidewire_stack::Instant;
use sidewire_sys::clock;

pub const NEVER: Instant = Instant::from_nanos(u64::MAX);

/// Nanoseconds that are added to the time of day.
#[cfg(feature = "inject-faults")]
pub static OFFSET: std::sync::atomic::AtomicI64 = std::sync::atomic::AtomicI64::new(0);

#[inline]
pub fn now() -> Instant {
    Instant::from_nanos(clock::monotonic())
}

/// Nanoseconds since 1970.
pub fn wall() -> u64 {
    let time = clock::wall();
    #[cfg(feature = "inject-faults")]
    let time = time.wrapping_add_signed(OFFSET.load(std::sync::atomic::Ordering::Relaxed));
    time
}
