//! Files in memory.

use std::os::fd::OwnedFd;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Linux before 6.3 knows no flag for whether the file may be executed.
pub fn memory_file(name: &std::ffi::CStr, execution: MemfdFlags) -> Result<OwnedFd, Errno> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    match rustix::fs::memfd_create(name, flags | execution) {
        Err(Errno::INVAL) => rustix::fs::memfd_create(name, flags),
        file => file,
    }
}

/// Passing the limit would raise `SIGXFSZ` in the program.
pub fn check_file_size(size: usize) -> Result<(), Errno> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < size as u64 => Err(Errno::FBIG),
        _ => Ok(()),
    }
}
