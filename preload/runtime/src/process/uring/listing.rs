//! What `/proc` says of a ring.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::os::fd::RawFd;

use rustix::io_uring::{IORING_OFF_SQ_RING, IORING_OFF_SQES};

pub(super) struct Listing(String);

/// A part of a ring that the process has mapped.
struct Mapping {
    inode: u64,
    offset: u64,
    length: usize,
}

fn mappings() -> Vec<Mapping> {
    let parse = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let [range, _, offset, _, inode, _] = words[..] else {
            return None;
        };
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = range.split_once('-')?;
        Some(Mapping {
            inode: inode.parse().ok()?,
            offset: hex(offset)?,
            length: hex(end)?.checked_sub(hex(start)?)? as usize,
        })
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    maps.lines()
        .filter(|line| line.ends_with("[io_uring]"))
        .filter_map(parse)
        .collect()
}

/// Whether a ring is mapped that none of `listings` describes. It may be in use by an index alone.
pub(super) fn is_any_other_mapped(listings: &[Listing]) -> bool {
    let known: BTreeSet<u64> = listings.iter().filter_map(Listing::inode).collect();
    mappings()
        .iter()
        .any(|mapping| !known.contains(&mapping.inode))
}

impl Listing {
    pub(super) fn of(ring: RawFd) -> Self {
        Self(read_to_string(format!("/proc/thread-self/fdinfo/{ring}")).unwrap_or_default())
    }

    fn field(&self, name: &str) -> Option<&str> {
        let mut lines = self.0.lines();
        lines.find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    fn inode(&self) -> Option<u64> {
        self.field("ino")?.parse().ok()
    }

    /// Of the submission and the completion queue.
    pub(super) fn sizes(&self) -> Option<(u32, u32)> {
        let size = |name| {
            u32::from_str_radix(self.field(name)?.strip_prefix("0x")?, 16)
                .ok()?
                .checked_add(1)
        };
        size("SqMask").zip(size("CqMask"))
    }

    /// How much the program has mapped of the submission queue, and of its entries.
    pub(super) fn mapped_lengths(&self) -> Option<[usize; 2]> {
        let (all, inode) = (mappings(), self.inode()?);
        let length = |offset| {
            let mappings = all
                .iter()
                .filter(|it| (it.inode, it.offset) == (inode, offset));
            mappings.map(|it| it.length).max()
        };
        Some([length(IORING_OFF_SQ_RING)?, length(IORING_OFF_SQES)?])
    }

    pub(super) fn may_have_kernel_thread(&self) -> bool {
        self.field("SqThread") != Some("-1")
    }

    pub(super) fn has_registered_socket(&self) -> bool {
        [": socket:[", ": TCP", ": UDP"]
            .iter()
            .any(|name| self.0.contains(name))
    }

    /// The opcodes of the operations that wait for a descriptor.
    pub(super) fn waiting(&self) -> impl Iterator<Item = u8> {
        let lines = self
            .0
            .lines()
            .skip_while(|&line| line != "PollList:")
            .skip(1);
        lines.map_while(|line| {
            line.trim()
                .strip_prefix("op=")?
                .split(',')
                .next()?
                .parse()
                .ok()
        })
    }

    /// False only if it lists the entries that are queued, and none has this descriptor.
    pub(super) fn may_have_queued(&self, fd: RawFd) -> bool {
        !self.0.contains(" opcode:") || self.0.contains(&format!(" fd:{fd},"))
    }
}
