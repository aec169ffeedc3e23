//! A number that a process has in common with the children that it forks.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;

use rustix::mm::{self, MapFlags, ProtFlags};

pub(crate) struct SharedCount(NonNull<AtomicUsize>);

impl SharedCount {
    const SIZE: usize = size_of::<AtomicUsize>();

    pub(crate) fn new() -> Option<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address.
        let page = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), Self::SIZE, protection, MapFlags::SHARED)
        };
        NonNull::new(page.ok()?.cast()).map(Self)
    }

    /// The one at the start of a page of `file`.
    pub(crate) fn in_file(file: BorrowedFd<'_>, offset: u64) -> Option<Self> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel chooses a free address.
        let page =
            unsafe { mm::mmap(ptr::null_mut(), Self::SIZE, protection, flags, file, offset) };
        NonNull::new(page.ok()?.cast()).map(Self)
    }

    pub(crate) fn get(&self) -> &AtomicUsize {
        // SAFETY: the page is mapped while this lives.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedCount {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and is not borrowed.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), Self::SIZE) };
    }
}
