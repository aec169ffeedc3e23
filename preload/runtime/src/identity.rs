//! Which process this is, and whether it has made others.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use sidewire_sys::kernel;

/// The id of the process that our state belongs to.
static OWNER: AtomicI32 = AtomicI32::new(0);
/// Changes when the process starts or finishes making another.
static BIRTHS: AtomicU64 = AtomicU64::new(0);
static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// Makes our state the calling process's. Gives the one whose it was.
pub(crate) fn take_ownership() -> i32 {
    OWNER.swap(kernel::process_id(), Relaxed)
}

/// False in the child of a `vfork`, which shares our memory and not our descriptors.
pub(crate) fn is_owner() -> bool {
    OWNER.load(Relaxed) == kernel::process_id()
}

/// For such a child: whether its parent has ended, perhaps with our locks held.
pub(crate) fn is_orphan() -> bool {
    let parent = rustix::process::getppid().map(|it| it.as_raw_pid());
    !is_owner() && parent.is_some_and(|it| it != OWNER.load(Relaxed))
}

pub(crate) fn births() -> u64 {
    BIRTHS.load(Relaxed)
}

pub(crate) fn note_birth() {
    BIRTHS.fetch_add(1, Relaxed);
}

pub(crate) fn enable() {
    IS_ENABLED.store(true, std::sync::atomic::Ordering::Release);
}

/// Whether the runtime has started, and found nothing against following sockets.
pub(crate) fn is_enabled() -> bool {
    IS_ENABLED.load(std::sync::atomic::Ordering::Acquire)
}
