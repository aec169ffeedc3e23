//! Memory that a child does not get. It costs a `fork` no time, and the parent no page fault afterwards.

use std::cell::Cell;

use dlmalloc::Allocator;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const SMALLEST: usize = 256 << 10;
/// Each is a quarter of all before it, so these are never used up.
const MOST: usize = 64;

/// The start and the size of each, or zeros.
pub(super) struct Regions([Cell<(usize, usize)>; MOST]);

impl Regions {
    pub(super) const fn new() -> Self {
        Self([const { Cell::new((0, 0)) }; MOST])
    }

    pub(super) fn contains(&self, block: *mut u8) -> bool {
        let mut all = self.0.iter().map(Cell::get);
        all.any(|(start, size)| block.addr().wrapping_sub(start) < size)
    }

    fn add(&self, size: usize) -> Option<(*mut u8, usize, u32)> {
        let number = self.0.iter().position(|it| it.get().1 == 0)?;
        let total: usize = self.0.iter().map(|it| it.get().1).sum();
        let size = size.max(total / 4).checked_next_multiple_of(SMALLEST)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address.
        let start = unsafe {
            let start =
                mm::mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE).ok()?;
            let _ = mm::madvise(start, size, Advice::LinuxDontFork);
            start
        };
        self.0[number].set((start.addr(), size));
        // With flags of its own, dlmalloc joins it to no neighbour.
        Some((start.cast(), size, number as u32 * 2))
    }
}

// SAFETY: each region is a new mapping of zeros, which stays until it is freed whole.
unsafe impl Allocator for Regions {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        self.add(size).unwrap_or_default()
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        std::ptr::null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    #[allow(
        clippy::not_unsafe_ptr_arg_deref,
        reason = "only a region of ours is unmapped"
    )]
    fn free(&self, start: *mut u8, size: usize) -> bool {
        let region = self.0.iter().find(|it| it.get() == (start.addr(), size));
        // SAFETY: dlmalloc has no more use for it.
        region.is_some_and(|it| unsafe { mm::munmap(start.cast(), it.take().1) }.is_ok())
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}
