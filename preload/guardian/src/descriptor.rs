//! A short-lived descriptor of ours. Dropping an `OwnedFd` would call the C library's `close`, which
//! is one of the functions that we interpose.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use sidewire_sys::{check_file_size, kernel, memory_file};

pub(crate) struct Descriptor(RawFd);

impl Descriptor {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        Self(fd.into_raw_fd())
    }

    /// A file in memory that holds `parts`, one after another.
    pub(crate) fn file(name: &CStr, execution: MemfdFlags, parts: &[&[u8]]) -> Result<Self, Errno> {
        check_file_size(parts.iter().map(|part| part.len()).sum())?;
        let file = Self::new(memory_file(name, execution)?);
        for part in parts {
            if kernel::write(file.0, part)? < part.len() {
                return Err(Errno::NOSPC);
            }
        }
        Ok(file)
    }

    pub(crate) fn into_owned(self) -> OwnedFd {
        // SAFETY: we own the descriptor, and will not close it.
        unsafe { OwnedFd::from_raw_fd(ManuallyDrop::new(self).0) }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until we are dropped.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let _ = kernel::close(self.0);
    }
}
