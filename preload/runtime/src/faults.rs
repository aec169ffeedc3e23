//! Faults on request. Only a build for tests has them.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_drivers::softnic::faults::{QUEUES_TO_RUIN, SENDS_ARE_STALLED};

/// Nanoseconds that are added to the time of day.
static CLOCK_OFFSET: AtomicI64 = AtomicI64::new(0);

pub(crate) fn clock_offset() -> i64 {
    CLOCK_OFFSET.load(Relaxed)
}

/// Says whether there is such a fault.
pub fn inject(fault: &[u8], value: i64) -> bool {
    match fault {
        b"stalled-sends" => SENDS_ARE_STALLED.store(value != 0, Relaxed),
        b"ruined-queues" => QUEUES_TO_RUIN.store(value as u32, Relaxed),
        b"clock-offset" => CLOCK_OFFSET.store(value * 1_000_000_000, Relaxed),
        _ => return false,
    }
    true
}
