//! Failures of a real NIC, on request. Only a build for tests has them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::completion::CompletionQueue;

/// No send completes, as when the switch has paused the port.
pub static SENDS_ARE_STALLED: AtomicBool = AtomicBool::new(false);
/// How many more receive completion queues overrun when they are next polled.
pub static QUEUES_TO_RUIN: AtomicU32 = AtomicU32::new(0);

/// Applies the faults to a queue that is being polled, and says whether it is to seem empty.
pub(super) fn inject(queue: &mut CompletionQueue) -> bool {
    let is_for_sends = queue.channel() == 0;
    if !is_for_sends && !queue.has_overrun() && QUEUES_TO_RUIN.load(Relaxed) > 0 {
        QUEUES_TO_RUIN.fetch_sub(1, Relaxed);
        queue.overrun();
    }
    is_for_sends && SENDS_ARE_STALLED.load(Relaxed)
}

/// Changes of flow rules that do not return until the test lets them.
pub mod rules {
    use super::*;

    static ARE_STALLED: AtomicBool = AtomicBool::new(false);
    static IS_ONE_STALLED: AtomicBool = AtomicBool::new(false);

    pub fn stall(is_on: bool) {
        ARE_STALLED.store(is_on, Relaxed);
    }

    pub fn is_one_stalled() -> bool {
        IS_ONE_STALLED.load(Relaxed)
    }

    pub fn pass_one() {
        IS_ONE_STALLED.store(false, Relaxed);
    }

    /// For a change that has taken effect.
    pub(crate) fn after_change() {
        IS_ONE_STALLED.store(true, Relaxed);
        while ARE_STALLED.load(Relaxed) && is_one_stalled() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        pass_one();
    }
}
