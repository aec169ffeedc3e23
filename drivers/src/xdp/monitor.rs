//! Noticing that the interface has gone, or has a new address.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use sidewire_host::LinkWatch;

use crate::DeviceError;

pub(super) struct Monitor {
    watch: LinkWatch,
    mac: [u8; 6],
    failure: Option<DeviceError>,
}

impl Monitor {
    pub(super) fn new(watch: LinkWatch, mac: [u8; 6]) -> Self {
        Self {
            watch,
            mac,
            failure: None,
        }
    }

    /// Asks the kernel for news. A failure is final.
    #[cold]
    pub(super) fn check(&mut self) -> Result<(), DeviceError> {
        if self.watch.take_notices() && self.failure.is_none() {
            self.refresh();
        }
        self.failure.map_or(Ok(()), Err)
    }

    fn refresh(&mut self) {
        let failed = |call, errno| Some(DeviceError { call, errno });
        match self.watch.interface() {
            Ok(now) if now.has_xdp_program => self.mac = now.mac,
            Ok(_) => self.failure = failed("keeping the XDP program attached", Errno::NOLINK),
            Err(Errno::NODEV) => self.failure = failed("finding the interface", Errno::NODEV),
            Err(errno) => tracing::warn!(%errno, "the interface cannot be read"),
        }
    }

    /// Whether the frame is for this interface or for a group. The XDP program
    /// cannot ask: a change of address would send our segments to the kernel,
    /// which would reset their connections before we had heard of it.
    #[inline]
    pub(super) fn is_addressed_to_us(&mut self, frame: &[u8]) -> bool {
        match frame.first_chunk() {
            Some(&destination) if destination == self.mac || destination[0] & 1 != 0 => true,
            Some(&destination) => self.check().is_ok() && destination == self.mac,
            None => false,
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}
