//! A completion queue's ring. An entry is ours when its owner's bit equals our lap's.

use std::num::NonZeroU64;

use rustix::io::Errno;

use super::barriers;
use crate::DeviceError;
use crate::verbs::clock::CycleClock;
use crate::verbs::completion::{Stamps, failed_request};
use crate::verbs::mlx5dv::CompletionLayout;
use crate::verbs::objects::Objects;

/// In an entry's last byte: its owner, and above that what kind it is.
const OWNER: u8 = 1;
const UNUSED: u8 = 0xf0;
const INDEX_MASK: u32 = 0xff_ffff;
const DOORBELL: usize = 0x20;

/// `struct mlx5_cqe64`. Its numbers are big-endian.
#[repr(C)]
pub(super) struct Entry {
    _start: [u8; 28],
    /// Which layers' checksums are right, and which protocols those are.
    checks: u16,
    _middle: [u8; 14],
    length: u32,
    /// That of an error has the syndrome in its last byte.
    timestamp: u64,
    _queue_pair: u32,
    index: u16,
    _signature: u8,
    kind_and_owner: u8,
}

const _: () = assert!(size_of::<Entry>() == 64);

impl Entry {
    #[inline(always)]
    pub(super) fn length(&self) -> usize {
        u32::from_be(self.length) as usize
    }

    /// As libmlx5 reads it (`get_csum_ok`): for IPv4 alone.
    #[inline(always)]
    pub(super) fn checksums_verified(&self) -> bool {
        const MASK: u16 = u16::from_ne_bytes([0b110, 0b1100]);
        const BOTH_RIGHT_IN_IPV4: u16 = u16::from_ne_bytes([0b110, 0b1000]);
        self.checks & MASK == BOTH_RIGHT_IN_IPV4
    }

    /// Where its descriptor starts in the ring.
    pub(super) fn index(&self) -> u16 {
        u16::from_be(self.index)
    }

    #[cold]
    fn failure(&self) -> DeviceError {
        failed_request(match u64::from_be(self.timestamp) as u8 {
            1 => Errno::MSGSIZE,
            4 => Errno::FAULT,
            5 => Errno::CANCELED,
            _ => Errno::IO,
        })
    }
}

enum Clock {
    Cycles(CycleClock),
    /// Seconds in the upper half, and nanoseconds in the lower (`mlx5_real_time_cyc2time` in Linux).
    RealTime,
}

pub(super) struct Completions {
    next: *const Entry,
    /// The last byte of a successful entry of this lap.
    expected: u8,
    reads_timestamps: bool,
    first: *const Entry,
    end: *const Entry,
    stride: usize,
    /// How many entries the earlier laps had, and each has.
    earlier: u32,
    entries: u32,
    record: *mut [u32; 2],
    doorbell: *mut u64,
    number: u32,
    clock: Option<Clock>,
}

impl Completions {
    /// `success` is the kind of entry that this queue is for.
    pub(super) fn new(objects: &Objects, layout: &CompletionLayout, success: u8) -> Self {
        let stride = layout.stride as usize;
        // Where entries are longer, ours is the end of each.
        let first = layout.start.wrapping_add(stride - size_of::<Entry>());
        Self {
            next: first.cast(),
            expected: success << 4,
            reads_timestamps: false,
            first: first.cast(),
            end: first.wrapping_add(layout.entries as usize * stride).cast(),
            stride,
            earlier: 0,
            entries: layout.entries,
            record: layout.record,
            doorbell: layout.doorbell_page.wrapping_add(DOORBELL).cast(),
            number: layout.number,
            clock: match objects.stamps() {
                Stamps::Cycles => objects.cycle_clock().map(Clock::Cycles),
                Stamps::TimeOfDay => Some(Clock::RealTime),
                Stamps::None => None,
            },
        }
    }

    pub(super) fn start_timestamps(&mut self) -> bool {
        self.reads_timestamps = self.clock.is_some();
        self.reads_timestamps
    }

    /// Takes one entry, and lets `read` look at it. The device gets its place back at `acknowledge`.
    #[inline(always)]
    pub(super) fn poll<T>(
        &mut self,
        read: impl FnOnce(&Entry, Option<NonZeroU64>) -> T,
    ) -> Result<Option<T>, DeviceError> {
        // SAFETY: the entry is in the ring. The device writes this byte last.
        let found = unsafe { (&raw const (*self.next).kind_and_owner).read_volatile() };
        if found != self.expected {
            if (found ^ self.expected) & OWNER != 0 || found >= UNUSED {
                return Ok(None);
            }
            self.check_unexpected(found)?;
        }
        let entry = self.take();
        let timestamp = match self.reads_timestamps {
            true => self.time_of(u64::from_be(entry.timestamp)),
            false => None,
        };
        Ok(Some(read(entry, timestamp)))
    }

    /// A success may differ in the bit that says that an event was solicited.
    #[cold]
    fn check_unexpected(&mut self, found: u8) -> Result<(), DeviceError> {
        const SOLICITED: u8 = 2;
        match found & !SOLICITED == self.expected {
            true => Ok(()),
            false => Err(self.take().failure()),
        }
    }

    #[inline(always)]
    fn take<'a>(&mut self) -> &'a Entry {
        barriers::after_ownership();
        let entry = self.next;
        self.next = entry.wrapping_byte_add(self.stride);
        if self.next == self.end {
            std::hint::cold_path();
            self.next = self.first;
            self.expected ^= OWNER;
            self.earlier = self.earlier.wrapping_add(self.entries);
        }
        // SAFETY: the entry is ours until it is acknowledged, and no caller keeps it that long.
        unsafe { &*entry }
    }

    #[inline(never)]
    fn time_of(&mut self, timestamp: u64) -> Option<NonZeroU64> {
        match self.clock.as_mut()? {
            Clock::Cycles(clock) => clock.time_of(timestamp),
            Clock::RealTime => {
                NonZeroU64::new((timestamp >> 32) * 1_000_000_000 + u64::from(timestamp as u32))
            }
        }
    }

    fn taken(&self) -> u32 {
        let in_this_lap = (self.next.addr() - self.first.addr()) >> self.stride.trailing_zeros();
        self.earlier.wrapping_add(in_this_lap as u32) & INDEX_MASK
    }

    /// Lets the device write over the entries that have been taken.
    pub(super) fn acknowledge(&mut self) {
        // SAFETY: the record is this queue's.
        unsafe { (&raw mut (*self.record)[0]).write_volatile(self.taken().to_be()) };
    }

    /// The device takes a request only if its sequence number follows the last event's.
    pub(super) fn arm(&mut self, events: u32) {
        let request = (events & 3) << 28 | self.taken();
        let doorbell = u64::from(request) << 32 | u64::from(self.number);
        // SAFETY: the record is this queue's, and the doorbell is in a page that its context has mapped.
        unsafe {
            (&raw mut (*self.record)[1]).write_volatile(request.to_be());
            barriers::around_doorbell();
            self.doorbell.write_volatile(doorbell.to_be());
            barriers::around_doorbell();
        }
    }

    /// Discards what a queue pair left before its reset.
    pub(super) fn drain(&mut self) {
        while !matches!(self.poll(|_, _| ()), Ok(None)) {}
        self.acknowledge();
    }
}
