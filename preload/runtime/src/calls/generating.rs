//! Code that is generated at run time. Linux gives no notice of a write to it, so its system calls
//! cannot be found, and a process that makes room for any goes to the kernel.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use libc::c_int;
use sidewire_control::{Unavailable, settings};

use crate::outcome::{Outcome, Stop};
use crate::thread::Thread;
use crate::{identity, section};

/// The path of the first object to have done so, if it is known and is not the program's own.
static GENERATOR: OnceLock<Option<String>> = OnceLock::new();
/// The process has gone to the kernel for it, or the user trusts such code.
static IS_SETTLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_VOUCHED_FOR: Cell<bool> = const { Cell::new(false) };
}

/// Wraps a known runtime's call, which an allocator behind us may pass on as a system call.
pub fn vouching_for_mapping<T>(real: impl FnOnce() -> T) -> T {
    let before = IS_VOUCHED_FOR.replace(true);
    (real(), IS_VOUCHED_FOR.set(before)).0
}

#[inline]
pub(super) fn may_generate(rights: c_int, executable: c_int) -> bool {
    rights & executable != 0 && !IS_SETTLED.load(Acquire) && !Thread::current().is_inside()
}

/// Before memory is made executable. The caller may be an allocator, so this does not start the runtime.
#[cold]
pub fn before_generating(object: Option<String>) {
    GENERATOR.get_or_init(|| object);
    // Another thread may be starting the runtime, and one of us must see the other.
    fence(SeqCst);
    if identity::is_enabled() {
        heed_generator();
    }
}

/// The same for a system call, which does not say who makes it.
pub(super) fn generate() -> Outcome<()> {
    if !IS_VOUCHED_FOR.get() {
        before_generating(None);
    }
    Err(Stop::Kernel)
}

/// For a runtime that has started.
pub(super) fn heed_generator() {
    if settings::current().trusts_generated_code() {
        IS_SETTLED.store(true, Release);
    } else if let Some(object) = GENERATOR.get().filter(|_| identity::is_owner()) {
        section::visit(|process| {
            process.rule_out(Unavailable::Generator(object.clone()));
            IS_SETTLED.store(true, Release);
        });
    }
}
