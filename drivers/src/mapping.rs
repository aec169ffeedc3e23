//! Memory that we share with the kernel, and never with a forked child. A child
//! that kept a ring would keep its socket open after we have gone.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(crate) struct Mapping {
    start: *mut c_void,
    length: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    pub(crate) fn anonymous(length: usize) -> Result<Self, Errno> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), length, READ_WRITE, MapFlags::PRIVATE) };
        Self::own(start?, length)
    }

    pub(crate) fn shared(fd: BorrowedFd<'_>, offset: u64, length: usize) -> Result<Self, Errno> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(null_mut(), length, READ_WRITE, flags, fd, offset) };
        Self::own(start?, length)
    }

    fn own(start: *mut c_void, length: usize) -> Result<Self, Errno> {
        let mapping = Self { start, length };
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        unsafe { mm::madvise(start, length, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    /// The address of the byte at `offset`.
    #[inline]
    pub(crate) fn at<T>(&self, offset: u64) -> *mut T {
        self.start.wrapping_byte_add(offset as usize).cast()
    }

    #[inline]
    pub(crate) fn length(&self) -> usize {
        self.length
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every pointer into the range is dropped with its owner.
        let _ = unsafe { mm::munmap(self.start, self.length) };
    }
}
