//! Pages that both a program and the device have mapped.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU8;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

pub(crate) struct Shared(*mut [AtomicU8]);

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Shared {}

impl Shared {
    pub(crate) fn of(file: &File, length: usize, flags: MapFlags) -> io::Result<Self> {
        let (anywhere, both) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address, and the advice changes no byte.
        unsafe {
            let start = mmap(anywhere, length, both, MapFlags::SHARED | flags, file, 0)?;
            madvise(start, length, Advice::LinuxDontFork)?;
            Ok(Self(std::ptr::slice_from_raw_parts_mut(
                start.cast(),
                length,
            )))
        }
    }

    pub(crate) fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the pages are mapped until this is dropped.
        unsafe { &*self.0 }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.0.cast()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing is borrowed from it.
        let _ = unsafe { munmap(self.0.cast(), self.0.len()) };
    }
}
