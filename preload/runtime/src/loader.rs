//! Calling the dynamic loader with our lock held, which happens once, before anything is accelerated.
//!
//! Another thread may hold the loader's lock, in a constructor or a `dl_iterate_phdr` callback, and
//! want ours. It cannot know that, so it waits for a while and then makes its call in the kernel,
//! unseen. The process then stays with the kernel.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;

use crate::{Unavailable, kernel};

/// Longer than the loader is held by a thread that waits for nothing.
const DEADLOCK: Duration = Duration::from_secs(1);
const NOBODY: i32 = 0;
const BYPASSED: i32 = -1;

/// The thread that is calling the loader.
static CALLER: AtomicI32 = AtomicI32::new(NOBODY);
static IS_OVER: AtomicBool = AtomicBool::new(false);

/// Fails if another thread has had to go round our lock meanwhile.
pub(crate) fn call<T>(work: impl FnOnce() -> T) -> Result<T, Unavailable> {
    CALLER.store(kernel::thread_id(), SeqCst);
    let result = work();
    let was_bypassed = CALLER.swap(NOBODY, SeqCst) == BYPASSED;
    IS_OVER.store(true, SeqCst);
    match was_bypassed {
        true => Err(Unavailable::Unfollowed(
            "a socket in a thread that holds the loader's lock",
        )),
        false => Ok(result),
    }
}

/// How long to sleep on our lock before [`is_deadlocked`] is worth asking.
pub(crate) fn longest_sleep() -> Option<Duration> {
    match CALLER.load(SeqCst) {
        BYPASSED => Some(Duration::ZERO),
        _ => (!IS_OVER.load(SeqCst)).then_some(DEADLOCK),
    }
}

/// If so, the caller must make its call without us. A scan that waits for the disk is only slow.
pub(crate) fn is_deadlocked() -> bool {
    let waits_for_a_lock = |thread| {
        let call = std::fs::read_to_string(format!("/proc/self/task/{thread}/syscall"));
        call.ok()
            .is_none_or(|it| it.starts_with(&format!("{} ", libc::SYS_futex)))
    };
    match CALLER.load(SeqCst) {
        NOBODY => false,
        BYPASSED => true,
        thread => {
            waits_for_a_lock(thread)
                && (CALLER.compare_exchange(thread, BYPASSED, SeqCst, SeqCst)).is_ok()
        }
    }
}
