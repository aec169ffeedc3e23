//! A heap of our own. `socket`, `close` and the rest may be called from a signal handler that has
//! interrupted `malloc`, or from inside the program's allocator.
//!
//! Each large block is a mapping. Among small blocks, the buffers that idle connections have given
//! up would stay resident for good.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use dlmalloc::GlobalDlmalloc;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::start;

const SMALLEST_MAPPING: usize = 16 << 10;
const PAGE: usize = 4096;
/// A quarter of what Linux allows a process by default. Further blocks come from dlmalloc.
const MOST_MAPPINGS: usize = 16_384;
/// Such a block starts this far into a page, which tells it from a mapping.
const SKEW: usize = 64;
/// How many free blocks of each size from 16 KiB to 1 MiB are kept, so that connections which
/// come and go cost no page faults.
const SPARES: [usize; 7] = [8, 8, 8, 4, 2, 2, 1];

/// In large blocks that are in use, which are nearly all buffers that have grown.
static LARGE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Whether `--memory-mb` leaves room for this many more bytes of buffers.
pub(crate) fn has_room(bytes: usize) -> bool {
    static LIMIT: OnceLock<usize> = OnceLock::new();
    let limit = LIMIT.get_or_init(|| start::settings().memory().unwrap_or_else(usual_limit));
    LARGE_BYTES.load(Relaxed).saturating_add(bytes) <= *limit
}

/// The share of memory that Linux gives TCP by default, or less if the process may not map that.
fn usual_limit() -> usize {
    let host = rustix::system::sysinfo();
    let share = host.totalram / 32 * 3 * u64::from(host.mem_unit);
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let quarters = limits.into_iter().flatten().map(|limit| limit / 4);
    quarters.fold(share, u64::min) as usize
}

pub struct Heap {
    spares: [[AtomicPtr<u8>; 8]; SPARES.len()],
    mappings: AtomicUsize,
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= SMALLEST_MAPPING && layout.align() <= SKEW
}

fn skewed(size: usize) -> Option<Layout> {
    Layout::from_size_align(size.checked_add(SKEW)?, PAGE).ok()
}

impl Heap {
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self {
            spares: [const { [const { AtomicPtr::new(ptr::null_mut()) }; 8] }; SPARES.len()],
            mappings: AtomicUsize::new(0),
        }
    }

    /// The places for free blocks of just this size.
    fn spares(&self, size: usize) -> &[AtomicPtr<u8>] {
        let class = (size / SMALLEST_MAPPING).ilog2() as usize;
        match self.spares.get(class).filter(|_| size.is_power_of_two()) {
            Some(places) => &places[..SPARES[class]],
            None => &[],
        }
    }

    fn take_spare(&self, size: usize) -> Option<*mut u8> {
        let places = self.spares(size).iter();
        let mut blocks = places.map(|place| place.swap(ptr::null_mut(), Acquire));
        blocks.find(|block| !block.is_null())
    }

    fn map(&self, size: usize, flags: MapFlags) -> Option<*mut u8> {
        if self.mappings.load(Relaxed) >= MOST_MAPPINGS {
            return None;
        }
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            flags | MapFlags::PRIVATE,
        );
        // SAFETY: the kernel chooses a free address.
        let block = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, flags) }.ok()?;
        self.mappings.fetch_add(1, Relaxed);
        Some(block.cast())
    }

    /// A zeroed block is a buffer, whose pages are made present now rather than under traffic.
    #[cold]
    fn allocate_large(&self, size: usize, zeroed: bool) -> Option<*mut u8> {
        LARGE_BYTES.fetch_add(size, Relaxed);
        let flags = match zeroed {
            true => MapFlags::POPULATE,
            false => MapFlags::empty(),
        };
        let block = match self.take_spare(size) {
            Some(block) => block,
            None => match self.map(size, flags) {
                Some(block) => return Some(block),
                // SAFETY: the layout is not empty.
                None => ptr::NonNull::new(unsafe { GlobalDlmalloc.alloc(skewed(size)?) })?
                    .as_ptr()
                    .wrapping_add(SKEW),
            },
        };
        if zeroed {
            // SAFETY: the block is ours, and has that size.
            unsafe { block.write_bytes(0, size) };
        }
        Some(block)
    }

    /// # Safety
    /// The block came from [`Self::allocate_large`] with this size, and is no longer used.
    #[cold]
    unsafe fn free_large(&self, block: *mut u8, size: usize) {
        LARGE_BYTES.fetch_sub(size, Relaxed);
        let keeps = |place: &AtomicPtr<u8>| {
            let swap = place.compare_exchange(ptr::null_mut(), block, Release, Relaxed);
            swap.is_ok()
        };
        if let Some(layout) = skewed(size).filter(|_| block.addr() % PAGE == SKEW) {
            // SAFETY: dlmalloc gave it, with this layout.
            unsafe { GlobalDlmalloc.dealloc(block.sub(SKEW), layout) };
        } else if !self.spares(size).iter().any(keeps) {
            // SAFETY: it is a mapping of this size.
            let _ = unsafe { mm::munmap(block.cast(), size) };
            self.mappings.fetch_sub(1, Relaxed);
        }
    }
}

// SAFETY: a block's layout decides which of the two allocators has it, and each keeps the contract.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match is_large(layout) {
            true => self
                .allocate_large(layout.size(), false)
                .unwrap_or_default(),
            // SAFETY: the caller's contract.
            false => unsafe { GlobalDlmalloc.alloc(layout) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        match is_large(layout) {
            true => self.allocate_large(layout.size(), true).unwrap_or_default(),
            // SAFETY: the caller's contract.
            false => unsafe { GlobalDlmalloc.alloc_zeroed(layout) },
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe {
            match is_large(layout) {
                true => self.free_large(block, layout.size()),
                false => GlobalDlmalloc.dealloc(block, layout),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Allocates a zeroed block, checks it, dirties it and frees it.
    fn use_block(heap: &Heap, size: usize) -> *mut u8 {
        let layout = Layout::from_size_align(size, 8).unwrap();
        // SAFETY: the block has that size until it is freed.
        unsafe {
            let block = heap.alloc_zeroed(layout);
            let bytes = std::slice::from_raw_parts_mut(block, size);
            assert!(bytes.iter().all(|&byte| byte == 0));
            bytes.fill(0xee);
            heap.dealloc(block, layout);
            block
        }
    }

    #[test]
    fn a_spare_block_comes_back_zeroed_and_no_other_stays_mapped() {
        let heap = Heap::new();
        assert_eq!(use_block(&heap, 32 << 10), use_block(&heap, 32 << 10));
        for size in [100, SMALLEST_MAPPING - 1, 40_000, 2 << 20] {
            use_block(&heap, size);
        }
        assert_eq!(heap.mappings.load(Relaxed), 1);
    }

    #[test]
    fn blocks_beyond_the_limit_take_no_mapping() {
        let heap = Heap::new();
        heap.mappings.store(MOST_MAPPINGS, Relaxed);
        for _ in 0..3 {
            assert_eq!(use_block(&heap, 32 << 10).addr() % PAGE, SKEW);
        }
        assert_eq!(heap.mappings.load(Relaxed), MOST_MAPPINGS);
    }
}
