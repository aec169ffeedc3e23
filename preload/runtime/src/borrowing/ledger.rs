//! A file in memory in which an owner leaves its borrowers the datagrams that it could not give the
//! kernel, with its count of drops. Each entry starts a page: a count of those that have been taken,
//! the socket's inode, the length of what follows, and that.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals};
use rustix::io::{pread, pwrite};
use rustix::param::page_size;
use sidewire_sys::{PrivateFd, check_file_size, memory_file};

use crate::shared_count::SharedCount;

const HEADER: usize = 24;

pub(crate) struct Ledger {
    file: PrivateFd,
    length: u64,
    /// Where each entry lies that may still be needed, with its socket's inode.
    entries: Vec<(u64, std::ops::Range<u64>)>,
}

fn span(length: u64) -> u64 {
    (length.saturating_add(HEADER as u64).min(1 << 40)).next_multiple_of(page_size() as u64)
}

impl Ledger {
    pub(super) fn new() -> Option<Self> {
        let file = memory_file(c"sidewire-ledger", MemfdFlags::NOEXEC_SEAL).ok()?;
        // A borrower that cut it short would end us with `SIGBUS`.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).ok()?;
        Some(Self {
            file: PrivateFd::new(file).ok()?,
            length: 0,
            entries: Vec::new(),
        })
    }

    pub(super) fn has(&self, inode: u64) -> bool {
        self.entries.iter().any(|it| it.0 == inode)
    }

    /// Gives the entry's count. A socket moves again only when its earlier entry has been read, so
    /// that one's pages are freed.
    pub(crate) fn append(&mut self, inode: u64, contents: &[u8]) -> Option<SharedCount> {
        let (start, length) = (self.length, contents.len() as u64);
        check_file_size((start + span(length)) as usize).ok()?;
        let header = [0, inode, length].map(u64::to_ne_bytes);
        let entry = [header.as_flattened(), contents].concat();
        (pwrite(&self.file, &entry, start) == Ok(entry.len())).then_some(())?;
        self.length += span(length);
        for (_, old) in self.entries.extract_if(.., |it| it.0 == inode) {
            let (first, punch) = (old.start + span(0), FallocateFlags::PUNCH_HOLE);
            let _ = fallocate(
                &self.file,
                punch | FallocateFlags::KEEP_SIZE,
                first,
                old.end - first,
            );
        }
        self.entries.push((inode, start..self.length));
        SharedCount::in_file(self.file.as_fd(), start)
    }
}

impl AsRawFd for Ledger {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}

/// The latest entry for that socket.
pub(crate) fn find(file: BorrowedFd<'_>, inode: u64) -> Option<(SharedCount, Vec<u8>)> {
    let (mut start, mut found, mut header) = (0, None, [[0; 8]; 3]);
    while pread(file, header.as_flattened_mut(), start) == Ok(HEADER) {
        let [_, theirs, length] = header.map(u64::from_ne_bytes);
        found = found
            .filter(|_| theirs != inode)
            .or((theirs == inode).then_some((start, length)));
        start += span(length);
    }
    let size = rustix::fs::fstat(file).ok()?.st_size as u64;
    let (start, length) = found.filter(|it| it.1 < size)?;
    let mut contents = vec![0; length as usize];
    (pread(file, &mut contents[..], start + HEADER as u64) == Ok(contents.len())).then_some(())?;
    Some((SharedCount::in_file(file, start)?, contents))
}
