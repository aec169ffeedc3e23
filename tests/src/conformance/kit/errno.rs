//! Calls into the C library, with a watch on `errno`.

use super::outcome::{Errno, Outcome};
use std::ffi::c_int;

/// Calls a C function that fails with -1 and `errno`.
///
/// Pointer arguments either outlive the call or are ones that Linux refuses with `EFAULT`.
#[macro_export]
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::conformance::kit::watching_errno(stringify!($function), || {
            // SAFETY: each pointer outlives the call, or is one that Linux refuses.
            i64::try_from(unsafe { $function($($argument),*) }).unwrap()
        })
    };
}
pub use call;

/// Runs a call, and writes to the transcript if it changed `errno` although it succeeded.
pub fn watching_errno(name: &str, function: impl FnOnce() -> i64) -> Outcome<i64> {
    const UNTOUCHED: c_int = libc::EDOM;
    // SAFETY: the thread's own errno is always writable.
    unsafe { *libc::__errno_location() = UNTOUCHED };
    let result = function();
    let errno = Errno::last();
    if result == -1 {
        return Err(errno);
    }
    if errno.0 != UNTOUCHED {
        super::transcript::observe(&format!("errno after a successful {name}"), &errno);
    }
    Ok(result)
}
