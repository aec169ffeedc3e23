//! A program's memory, as the device reaches it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::mm::MapFlags;

use super::shared::Shared;

/// Once the program has ended or been replaced, reads fail and writes are lost.
pub(crate) struct Memory {
    thread: i32,
    file: File,
    /// By key: the registered addresses, and whether the device may write there.
    regions: HashMap<u32, (Range<u64>, bool)>,
}

impl Memory {
    pub(crate) fn of(thread: i32) -> io::Result<Self> {
        let path = format!("/proc/{thread}/mem");
        Ok(Self {
            thread,
            file: File::options().read(true).write(true).open(path)?,
            regions: HashMap::new(),
        })
    }

    pub(crate) fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) {
        let _ = self.file.write_all_at(bytes, address);
    }

    /// Gives nothing unless these addresses are one shared mapping.
    pub(crate) fn map(&self, Range { start, end }: Range<u64>) -> Option<Shared> {
        let path = format!("/proc/{}/map_files/{start:x}-{end:x}", self.thread);
        let file = File::options().read(true).write(true).open(path).ok()?;
        // A page fault must not fall in the time of an answer.
        Shared::of(&file, (end - start) as usize, MapFlags::POPULATE).ok()
    }

    pub(crate) fn register(&mut self, key: u32, addresses: Range<u64>, is_writable: bool) {
        self.regions.insert(key, (addresses, is_writable));
    }

    pub(crate) fn deregister(&mut self, key: u32) -> bool {
        self.regions.remove(&key).is_some()
    }

    /// How far into its region a buffer starts, if its key allows the access.
    pub(crate) fn offset(&self, key: u32, start: u64, length: u32, writes: bool) -> Option<u64> {
        let (region, is_writable) = self.regions.get(&key)?;
        let end = start.checked_add(length.into())?;
        (region.start <= start && end <= region.end && (*is_writable || !writes))
            .then(|| start - region.start)
    }
}
