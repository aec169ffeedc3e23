//! The buffers for long TCP packets, which the device cuts into frames.

use super::pool::Slots;
use super::rings::Burst;
use crate::Cut;

/// Together they keep a 100 Gbit/s link busy for 40 µs.
pub(super) const COUNT: usize = 8;
pub(super) const LONGEST: usize = 64 << 10;
/// Ethernet, IPv6, and TCP with timestamps, in the 16-byte units of an mlx5's descriptor.
pub(super) const LONGEST_HEADERS: u16 = 96;

pub(super) struct Bursts {
    slots: Slots,
    /// For each slot, how many sends must have completed before it is free.
    busy_until: [u64; COUNT],
    next: usize,
    /// The packet in the next slot, while it awaits its `commit`.
    reserved: Option<Burst>,
}

impl Bursts {
    pub(super) fn new(slots: Slots) -> Self {
        Self {
            slots,
            busy_until: [0; COUNT],
            next: 0,
            reserved: None,
        }
    }

    /// The next slot, unless the device may still read it.
    pub(super) fn reserve(&mut self, completed: u64, length: usize, cut: Cut) -> Option<*mut u8> {
        (completed >= self.busy_until[self.next]).then(|| {
            let start = self.slots.address(self.next as u64);
            self.reserved = Some(Burst { start, length, cut });
            start
        })
    }

    /// Takes the reserved packet for the send of this number.
    pub(super) fn take(&mut self, number: u64) -> Option<Burst> {
        let burst = self.reserved.take()?;
        self.busy_until[self.next] = number + 1;
        self.next = (self.next + 1) % COUNT;
        Some(burst)
    }
}
