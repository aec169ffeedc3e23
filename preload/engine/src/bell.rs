//! Waking a thread that sleeps in the kernel.

use std::os::fd::{AsRawFd, RawFd};

use libc::pollfd;
use rustix::event::{EventfdFlags, eventfd};
use sidewire_sys::{PrivateFd, kernel};

/// An eventfd.
pub struct Bell(PrivateFd);

impl Bell {
    pub fn new() -> Option<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        PrivateFd::new(fd).ok().map(Self)
    }

    pub fn ring(&self) {
        Self::ring_number(self.0.as_raw_fd());
    }

    pub fn ring_number(fd: RawFd) {
        if fd >= 0 {
            let _ = kernel::write(fd, &1_u64.to_ne_bytes());
        }
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn entry(&self) -> pollfd {
        kernel::poll_entry(self.0.as_raw_fd(), libc::POLLIN)
    }
}
