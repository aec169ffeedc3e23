//! dlmalloc, under a lock that inherits priority. Connections' memory is kept apart from the rest.

use std::alloc::Layout;
use std::cell::{Cell, UnsafeCell};

use dlmalloc::{Allocator, Dlmalloc};
use sidewire_sys::{Lock, kernel};

use super::regions::Regions;
use crate::thread::{Thread, checkers};

struct Blocks {
    common: Dlmalloc,
    apart: Dlmalloc<Regions>,
}

struct Shared(UnsafeCell<Blocks>);

// SAFETY: only the holder of `LOCK` looks inside.
unsafe impl Sync for Shared {}

static LOCK: Lock = Lock::new();
static BLOCKS: Shared = Shared(UnsafeCell::new(Blocks {
    common: Dlmalloc::new(),
    apart: Dlmalloc::new_with_allocator(Regions::new()),
}));

thread_local! {
    static IS_APART: Cell<bool> = const { Cell::new(false) };
}

/// While this is on, the thread's small blocks are ones that a child will not have.
pub(crate) fn set_apart(is_on: bool) {
    IS_APART.set(is_on);
}

fn own_id() -> u32 {
    match Thread::current().id() {
        0 => kernel::thread_id() as u32,
        id => id,
    }
}

fn with_blocks<T>(work: impl FnOnce(&mut Blocks) -> T) -> T {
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
    with_blocks(|blocks| {
        let apart = IS_APART
            .get()
            .then(|| take(&mut blocks.apart, layout, zeroed));
        (apart.filter(|it| !it.is_null()))
            .unwrap_or_else(|| take(&mut blocks.common, layout, zeroed))
    })
}

fn take(blocks: &mut Dlmalloc<impl Allocator>, layout: Layout, zeroed: bool) -> *mut u8 {
    // SAFETY: a layout's alignment is a power of two, and dlmalloc takes any size.
    unsafe {
        match zeroed {
            true => blocks.calloc(layout.size(), layout.align()),
            false => blocks.malloc(layout.size(), layout.align()),
        }
    }
}

/// # Safety
/// The block came from [`allocate`] with this layout, and is no longer used.
pub(super) unsafe fn free(block: *mut u8, layout: Layout) {
    // SAFETY: that is what dlmalloc asks of a block.
    with_blocks(|blocks| unsafe {
        match blocks.apart.allocator().contains(block) {
            true => blocks.apart.free(block, layout.size(), layout.align()),
            false => blocks.common.free(block, layout.size(), layout.align()),
        }
    });
}

/// Nothing may be allocated from here until the `fork` is over.
pub(crate) extern "C" fn before_fork() {
    LOCK.acquire(own_id());
}

pub(crate) extern "C" fn after_fork_in_parent() {
    LOCK.release(own_id());
}

pub(crate) extern "C" fn after_fork_in_child() {
    // SAFETY: this is the only thread. It forgets the stacks, which alone had blocks there.
    unsafe {
        (&raw mut (*BLOCKS.0.get()).apart).write(Dlmalloc::new_with_allocator(Regions::new()))
    };
    LOCK.inherit(0);
}
