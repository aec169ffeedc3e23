//! The registered memory that holds every frame.

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use rdma_sys::{ibv_access_flags, ibv_mr};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::context::Context;
use super::entry_points::Owned;
use crate::sysfs;
use crate::{DeviceError, OpenError};

/// A host whose default huge page is larger than this has reserved them for something else.
const LARGEST_HUGE_PAGE: usize = 32 << 20;

pub(super) struct Pool {
    region: Owned<ibv_mr>,
    memory: Memory,
}

impl Pool {
    pub(super) fn new(device: &Context, length: usize) -> Result<Self, OpenError> {
        let memory = Memory::new(length).map_err(DeviceError::of("mmap"))?;
        let (verbs, start, bytes) = (device.verbs(), memory.start.as_ptr(), memory.length);
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 as i32;
        // SAFETY: the memory is mapped until after the region is dropped.
        let region = unsafe {
            let region = (verbs.reg_mr)(device.domain(), start.cast(), bytes, access);
            Owned::new("ibv_reg_mr", region, verbs.dereg_mr)
        };
        let region = region.map_err(|error| match error.errno {
            Errno::NOMEM | Errno::PERM => OpenError::LockedMemory { bytes },
            _ => error.into(),
        })?;
        tracing::debug!(bytes, huge_pages = memory.huge, "registered the frame pool");
        Ok(Self { region, memory })
    }

    /// The part of the pool from `offset` on, as slots of `size` bytes. Their `count` is a power of two.
    pub(super) fn slots(&self, offset: usize, size: usize, count: usize) -> Slots {
        Slots {
            start: self.memory.start.as_ptr().wrapping_add(offset),
            size,
            mask: count - 1,
            // SAFETY: the region is registered.
            key: unsafe { (*self.region.as_ptr()).lkey },
        }
    }
}

/// Buffers of one size, side by side in a pool.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    start: *mut u8,
    mask: usize,
    size: usize,
    key: u32,
}

impl Slots {
    /// They are used in turn, so the number wraps.
    #[inline(always)]
    pub(super) fn address(&self, number: u64) -> *mut u8 {
        (self.start).wrapping_add((number as usize & self.mask) * self.size)
    }

    pub(super) fn count(&self) -> usize {
        self.mask + 1
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn key(&self) -> u32 {
        self.key
    }
}

/// Zeroed pages that are all present, and that a forked child does not get.
struct Memory {
    start: NonNull<u8>,
    length: usize,
    huge: bool,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Memory {}

impl Memory {
    fn new(length: usize) -> Result<Self, Errno> {
        let memory = Self::huge(length).map_or_else(|| Self::ordinary(length), Ok)?;
        let start = memory.start.as_ptr().cast();
        // SAFETY: the mapping is ours, and no advice here changes its contents.
        unsafe {
            mm::madvise(start, memory.length, Advice::LinuxDontFork)?;
            let _ = mm::madvise(start, memory.length, Advice::LinuxHugepage);
            let _ = mm::madvise(start, memory.length, Advice::LinuxPopulateWrite);
        }
        Ok(memory)
    }

    /// The length becomes whole huge pages. Registering just those spares
    /// libibverbs the need for `RDMAV_HUGEPAGES_SAFE`.
    fn huge(length: usize) -> Option<Self> {
        // hugepage-rs panics where the kernel names no size, so look first.
        let page = huge_page_size().filter(|size| (1..=LARGEST_HUGE_PAGE).contains(size))?;
        let length = length.next_multiple_of(page);
        let layout = Layout::array::<u8>(length).ok()?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { hugepage_rs::alloc(layout) })?;
        Some(Self {
            start,
            length,
            huge: true,
        })
    }

    fn ordinary(length: usize) -> Result<Self, Errno> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, protection, MapFlags::PRIVATE) }?;
        let start = NonNull::new(start.cast()).ok_or(Errno::NOMEM)?;
        Ok(Self {
            start,
            length,
            huge: false,
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: either kind is one mapping of this length, which nothing uses any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// `None` unless some huge pages are free.
fn huge_page_size() -> Option<usize> {
    let report = sysfs::text("/proc/meminfo")?;
    let figure = |name| {
        let rest = report.lines().find_map(|line| line.strip_prefix(name))?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    };
    (figure("HugePages_Free:")? > 0).then_some(figure("Hugepagesize:")? * 1024)
}
