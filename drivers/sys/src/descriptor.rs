//! Owners of the descriptors that the program must not see or close.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Errno;

use crate::private::{self, Slot};

/// A close-on-exec descriptor of ours, kept out of the low numbers so that the
/// program still gets the lowest free one. Its number changes when the program
/// claims it (see [`private::relocate`]), so never store the number.
#[derive(Debug)]
pub struct PrivateFd(&'static Slot);

impl PrivateFd {
    /// Takes over `fd`, which keeps its number if no higher one is free.
    pub fn new(fd: OwnedFd) -> Result<Self, Errno> {
        Slot::claim(fd).map(Self)
    }

    /// `None` if a `fork` has closed it.
    pub fn into_ordinary(self) -> Option<OwnedFd> {
        std::mem::ManuallyDrop::new(self).0.release()
    }
}

impl AsFd for PrivateFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the slot's descriptor stays open until we are dropped.
        unsafe { BorrowedFd::borrow_raw(self.0.number()) }
    }
}

impl AsRawFd for PrivateFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.number()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        self.0.release().into_iter().for_each(private::close);
    }
}

/// A [`PrivateFd`] that a library has opened on our behalf, and will close. The field from which the
/// library reads its number follows each move. Drop this before the library closes it.
#[derive(Debug)]
pub struct FieldFd(&'static Slot);

impl FieldFd {
    /// # Safety
    /// `field` holds the only copy of an open descriptor's number, and outlives the result.
    pub unsafe fn new(field: *mut RawFd) -> Result<Self, Errno> {
        // SAFETY: the field gives the descriptor up, and has it back unless it has been closed.
        unsafe {
            let slot = Slot::claim(OwnedFd::from_raw_fd(field.replace(-1)))?;
            slot.copy_to(field);
            Ok(Self(slot))
        }
    }
}

impl Drop for FieldFd {
    fn drop(&mut self) {
        std::mem::forget(self.0.release());
    }
}

/// Records a descriptor of ours that cannot move. Drop this before it is closed.
#[derive(Debug)]
pub struct PinnedFd(RawFd);

impl PinnedFd {
    pub fn new(fd: RawFd) -> Self {
        private::record(fd);
        Self(fd)
    }
}

impl AsRawFd for PinnedFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl Drop for PinnedFd {
    fn drop(&mut self) {
        private::erase(self.0);
    }
}
