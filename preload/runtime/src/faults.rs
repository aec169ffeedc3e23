//! Faults on request. Only a build for tests has them.

#[cfg(feature = "inject-faults")]
use std::sync::atomic::Ordering::Relaxed;

/// Says whether there is such a fault, or gives the answer if it is a question.
#[cfg(feature = "inject-faults")]
pub fn inject(fault: &[u8], value: i64) -> bool {
    use sidewire_drivers::softnic::faults::{QUEUES_TO_RUIN, SENDS_ARE_STALLED, rules};
    match fault {
        b"stalled-sends" => SENDS_ARE_STALLED.store(value != 0, Relaxed),
        b"ruined-queues" => QUEUES_TO_RUIN.store(value as u32, Relaxed),
        b"stalled-rules" => rules::stall(value != 0),
        b"pass-rule" => rules::pass_one(),
        b"is-rule-stalled" => return rules::is_one_stalled(),
        b"clock-offset" => sidewire_engine::clock::OFFSET.store(value * 1_000_000_000, Relaxed),
        _ => return false,
    }
    true
}

/// Whether every call moves its socket to the caller's engine, even in a process with one thread.
#[inline(always)]
pub(crate) fn moves_are_eager() -> bool {
    static IS_ON: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| std::env::var_os("TEST_EAGER_MOVES").is_some());
    cfg!(feature = "inject-faults") && *IS_ON
}

/// Whether each loan of the home shard ends with a drive, as if another thread had made one.
pub(crate) fn loans_are_used() -> bool {
    static IS_ON: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| std::env::var_os("TEST_USED_LOANS").is_some());
    cfg!(feature = "inject-faults") && *IS_ON
}

/// So that the new rule brings some frames during such a loan.
pub(crate) fn prolong_loan() {
    if loans_are_used() {
        let _ = sidewire_sys::kernel::poll(&mut [], Some(std::time::Duration::from_micros(300)));
    }
}
