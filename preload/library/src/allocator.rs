//! Makes the runtime's heap the library's.

use sidewire_runtime::Heap;

#[cfg_attr(not(feature = "count-allocations"), global_allocator)]
static HEAP: Heap = Heap::new();

#[cfg(feature = "count-allocations")]
mod counting {
    use std::alloc::{GlobalAlloc, Layout};
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    #[global_allocator]
    static COUNTER: Counter = Counter(AtomicU64::new(0));

    struct Counter(AtomicU64);

    /// How often the library has asked for memory.
    #[unsafe(no_mangle)]
    extern "C" fn sidewire_allocations() -> u64 {
        COUNTER.0.load(Relaxed)
    }

    // SAFETY: every call is passed on unchanged.
    unsafe impl GlobalAlloc for Counter {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            self.0.fetch_add(1, Relaxed);
            // SAFETY: `GlobalAlloc` has our caller give a layout that is not empty.
            unsafe { super::HEAP.alloc(layout) }
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            // SAFETY: the block came from `alloc` above, and so from this heap, with this layout.
            unsafe { super::HEAP.dealloc(block, layout) }
        }
    }
}
