//! Waiting for something that an earlier process is about to give up.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

const PAUSE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 5_000_000,
};

/// Repeats `attempt` while its outcome is `too_early`, for `timeout` at most.
pub(super) fn retry<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> T,
    too_early: impl Fn(&T) -> bool,
) -> T {
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let deadline = now() + timeout;
    loop {
        let outcome = attempt();
        if !too_early(&outcome) || now() >= deadline {
            return outcome;
        }
        let _ = rustix::thread::nanosleep(&PAUSE);
    }
}
