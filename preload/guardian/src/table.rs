//! The list of connections, in a file in memory that the guardian reads once we are gone.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Release;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use sidewire_sys::{PrivateFd, address, check_file_size, memory_file};

use crate::program::contract::{self, End, Entry};

const FIRST_CAPACITY: u32 = 256;

pub(super) struct Table {
    file: PrivateFd,
    entries: *mut Entry,
    capacity: u32,
    free: Vec<u32>,
}

impl Table {
    pub(super) fn new() -> Result<Self, Errno> {
        let mut table = Self {
            file: PrivateFd::new(memory_file(contract::NAME, MemfdFlags::NOEXEC_SEAL)?)?,
            entries: ptr::null_mut(),
            capacity: 0,
            free: Vec::new(),
        };
        table.grow()?;
        Ok(table)
    }

    pub(super) fn insert(&mut self, local: SocketAddr, remote: SocketAddr) -> Result<u32, Errno> {
        if self.free.is_empty() {
            self.grow()?;
        }
        let place = self.free.pop().ok_or(Errno::NOMEM)?;
        let entry = Entry {
            version: 0,
            local: end(local),
            remote: end(remote),
        };
        // SAFETY: a free place is inside the mapping.
        unsafe { self.entries.add(place as usize).write(entry) };
        let ipv4 = remote.ip().to_canonical().is_ipv4();
        self.set_version(place, if ipv4 { 4 } else { 6 });
        Ok(place)
    }

    pub(super) fn remove(&mut self, place: u32) {
        if place < self.capacity {
            self.set_version(place, 0);
            self.free.push(place);
        }
    }

    /// Comes last, since the process may die between any two instructions.
    fn set_version(&mut self, place: u32, version: u8) {
        // SAFETY: both callers have a place inside the mapping.
        unsafe { AtomicU8::from_ptr(&raw mut (*self.entries.add(place as usize)).version) }
            .store(version, Release);
    }

    #[cold]
    fn grow(&mut self) -> Result<(), Errno> {
        let capacity = self.capacity.saturating_mul(2).max(FIRST_CAPACITY);
        let size = size_for(capacity);
        check_file_size(size)?;
        rustix::fs::ftruncate(&self.file, size as u64)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel chooses the address, and the advice concerns that mapping alone.
        let entries = unsafe {
            let entries = mm::mmap(ptr::null_mut(), size, access, flags, &self.file, 0)?;
            let _ = mm::madvise(entries, size, Advice::LinuxDontFork);
            entries
        };
        self.unmap();
        self.free.reserve(capacity as usize);
        self.free.extend((self.capacity..capacity).rev());
        (self.entries, self.capacity) = (entries.cast(), capacity);
        Ok(())
    }

    fn unmap(&mut self) {
        if self.capacity > 0 {
            // SAFETY: the mapping is ours, and both callers are done with it.
            let _ = unsafe { mm::munmap(self.entries.cast(), size_for(self.capacity)) };
        }
    }
}

impl AsRawFd for Table {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.unmap();
    }
}

fn size_for(capacity: u32) -> usize {
    capacity as usize * size_of::<Entry>()
}

fn end(address: SocketAddr) -> End {
    End {
        address: address::as_ipv6(address.ip()).octets(),
        port: address.port().to_be_bytes(),
    }
}
