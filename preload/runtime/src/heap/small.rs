//! dlmalloc, under a lock that inherits priority.

use std::alloc::Layout;
use std::cell::UnsafeCell;

use dlmalloc::Dlmalloc;
use sidewire_sys::{Lock, kernel};

use crate::thread::{Thread, checkers};

struct Shared(UnsafeCell<Dlmalloc>);

// SAFETY: only the holder of `LOCK` looks inside.
unsafe impl Sync for Shared {}

static LOCK: Lock = Lock::new();
static BLOCKS: Shared = Shared(UnsafeCell::new(Dlmalloc::new()));

fn own_id() -> u32 {
    match Thread::current().id() {
        0 => kernel::thread_id() as u32,
        id => id,
    }
}

fn with_blocks<T>(work: impl FnOnce(&mut Dlmalloc) -> T) -> T {
    LOCK.hold(own_id(), || {
        checkers::note_heap_lock(true);
        // SAFETY: we hold the lock, and dlmalloc does not call back.
        let result = work(unsafe { &mut *BLOCKS.0.get() });
        checkers::note_heap_lock(false);
        result
    })
}

/// Null if there is no memory.
pub(super) fn allocate(layout: Layout, zeroed: bool) -> *mut u8 {
    // SAFETY: a layout's alignment is a power of two, and dlmalloc takes any size.
    with_blocks(|blocks| unsafe {
        match zeroed {
            true => blocks.calloc(layout.size(), layout.align()),
            false => blocks.malloc(layout.size(), layout.align()),
        }
    })
}

/// # Safety
/// The block came from [`allocate`] with this layout, and is no longer used.
pub(super) unsafe fn free(block: *mut u8, layout: Layout) {
    // SAFETY: that is what dlmalloc asks of a block.
    with_blocks(|blocks| unsafe { blocks.free(block, layout.size(), layout.align()) });
}

/// Nothing may be allocated from here until the `fork` is over.
pub(crate) extern "C" fn before_fork() {
    LOCK.acquire(own_id());
}

pub(crate) extern "C" fn after_fork_in_parent() {
    LOCK.release(own_id());
}

pub(crate) extern "C" fn after_fork_in_child() {
    LOCK.inherit(0);
}
