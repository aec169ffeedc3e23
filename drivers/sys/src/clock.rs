//! The kernel's clocks, in nanoseconds.

use rustix::time::{ClockId, clock_gettime};

#[inline]
pub fn monotonic() -> u64 {
    read(ClockId::Monotonic)
}

/// Since 1970.
#[inline]
pub fn wall() -> u64 {
    read(ClockId::Realtime)
}

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
