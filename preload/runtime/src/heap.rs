//! A heap of our own. `socket`, `close` and the rest may be called from a signal handler that has
//! interrupted `malloc`, or from inside the program's allocator.
//!
//! Each large block is a mapping. Among small blocks, the buffers that idle connections have given
//! up would stay resident for good.

mod regions;
mod small;

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use sidewire_control::settings;
use sidewire_engine::clock;

pub(crate) use small::{after_fork_in_child, after_fork_in_parent, before_fork, set_apart};

use crate::thread::stacks;

const SMALLEST_MAPPING: usize = 16 << 10;
const PAGE: usize = 4096;
/// A quarter of what Linux allows a process by default. Further blocks come from dlmalloc.
const MOST_MAPPINGS: usize = 16_384;
/// Such a block starts this far into a page, which tells it from a mapping.
const SKEW: usize = 64;
/// How many free blocks of each size from 16 KiB to 1 MiB are kept, so that connections which
/// come and go cost no page faults.
const SPARES: [usize; 7] = [8, 8, 8, 4, 2, 2, 1];

/// The bytes in large blocks that are in use, which are nearly all buffers that have grown.
static LARGE_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Address space that is never touched, and that an allocation which fails can have.
static RESERVE: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
const RESERVE_SIZE: usize = 8 << 20;
static IS_EXHAUSTED: AtomicBool = AtomicBool::new(false);

/// Whether `--memory-mb` leaves room for this many more bytes of buffers.
pub(crate) fn has_room(bytes: usize) -> bool {
    static LIMIT: OnceLock<usize> = OnceLock::new();
    let limit = LIMIT.get_or_init(|| settings::current().memory().unwrap_or_else(usual_limit));
    let used = LARGE_BYTES.load(Relaxed) + sidewire_guardian::large_bytes();
    used.saturating_add(bytes) <= *limit && has_headroom(2 * bytes)
}

/// Whether the process could map so much more. If it has a limit, the reserve is made first.
pub(crate) fn has_headroom(bytes: usize) -> bool {
    if is_exhausted() || !is_limited() {
        return !is_exhausted();
    }
    if RESERVE.load(Relaxed).is_null() {
        RESERVE.store(
            map(RESERVE_SIZE, MapFlags::empty()).unwrap_or_default(),
            Relaxed,
        );
    }
    // SAFETY: the mapping is new.
    let unmap = |probe: *mut u8| unsafe { mm::munmap(probe.cast(), bytes) };
    !RESERVE.load(Relaxed).is_null() && map(bytes, MapFlags::empty()).map(unmap).is_some()
}

/// Having no limit is believed for a moment, so that a new socket costs no system call.
fn is_limited() -> bool {
    const MOMENT: Duration = Duration::from_millis(10);
    static UNLIMITED_UNTIL: AtomicU64 = AtomicU64::new(0);
    static IS_HOST_STRICT: LazyLock<bool> = LazyLock::new(|| {
        std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|it| it == b"2\n")
    });
    let now = clock::now();
    if now.as_nanos() < UNLIMITED_UNTIL.load(Relaxed) {
        return false;
    }
    let is_limited = limits().next().is_some() || *IS_HOST_STRICT;
    if !is_limited {
        UNLIMITED_UNTIL.store((now + MOMENT).as_nanos(), Relaxed);
    }
    is_limited
}

/// An allocation has failed, and was served from the reserve.
#[inline]
pub(crate) fn is_exhausted() -> bool {
    IS_EXHAUSTED.load(Relaxed)
}

/// Tries once more after giving up the reserve.
#[cold]
fn last_resort(allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    IS_EXHAUSTED.store(true, Relaxed);
    stacks::ask_for_care();
    let reserve = RESERVE.swap(ptr::null_mut(), Relaxed);
    if !reserve.is_null() {
        // SAFETY: nothing uses it.
        let _ = unsafe { mm::munmap(reserve.cast(), RESERVE_SIZE) };
    }
    allocate()
}

fn map(size: usize, flags: MapFlags) -> Option<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses a free address.
    let block =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, flags | MapFlags::PRIVATE) };
    Some(block.ok()?.cast())
}

fn limits() -> impl Iterator<Item = u64> {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    limits.into_iter().flatten()
}

/// The share of memory that Linux gives TCP by default, or less if the process may not map that.
fn usual_limit() -> usize {
    let host = rustix::system::sysinfo();
    let share = host.totalram / 32 * 3 * u64::from(host.mem_unit);
    limits().map(|limit| limit / 4).fold(share, u64::min) as usize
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
        let block = map(size, flags)?;
        self.mappings.fetch_add(1, Relaxed);
        Some(block)
    }

    #[inline]
    fn allocate(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        let attempt = || match is_large(layout) {
            true => self
                .allocate_large(layout.size(), zeroed)
                .unwrap_or_default(),
            false => small::allocate(layout, zeroed),
        };
        if is_large(layout) {
            LARGE_BYTES.fetch_add(layout.size(), Relaxed);
        }
        match attempt() {
            block if block.is_null() => last_resort(attempt),
            block => block,
        }
    }

    /// A zeroed block is a buffer, whose pages are made present now rather than under traffic.
    #[cold]
    fn allocate_large(&self, size: usize, zeroed: bool) -> Option<*mut u8> {
        let flags = match zeroed {
            true => MapFlags::POPULATE,
            false => MapFlags::empty(),
        };
        let block = match self.take_spare(size) {
            Some(block) => block,
            None => match self.map(size, flags) {
                Some(block) => return Some(block),
                None => ptr::NonNull::new(small::allocate(skewed(size)?, false))?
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
            unsafe { small::free(block.sub(SKEW), layout) };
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
        self.allocate(layout, false)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.allocate(layout, true)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `allocate` with this layout, which chose the allocator alike.
        unsafe {
            match is_large(layout) {
                true => self.free_large(block, layout.size()),
                false => small::free(block, layout),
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
