//! The receive queue: buffers are posted in order, and complete in order.

use std::slice;

use super::objects::Objects;
use super::pool::Slots;
use super::rings::{RECEIVE_BATCH as BATCH, ReceiveRing};
use crate::headers::{ETHER_TYPE_VLAN, ETHERNET_HEADER, Family, MAC_ADDRESSES, VLAN_TAG, read_u16};
use crate::{DeviceError, Frame};

const VLAN_NUMBER: u16 = 0x0fff;
/// With this many buffers out of the queue, reposting cannot wait for an empty poll.
const RUNNING_LOW: u64 = 128;

/// Why [`Receiver::take`] gives no frame.
pub(super) enum Obstacle {
    Empty,
    Dropped,
    Failure(DeviceError),
}

pub(super) struct Receiver<Ring> {
    ring: Ring,
    slots: Slots,
    headroom: usize,
    /// The longest frame, less its Ethernet header.
    longest_packet: usize,
    own_mac: Option<[u8; 6]>,
    /// How many buffers have come back since the last restart.
    completed: u64,
    /// How many of those have been posted again. It starts a whole ring below zero.
    reposted: u64,
    /// How many had been posted in all, before that restart.
    posted_earlier: u64,
    /// The same for those that had come back, and how many of all those gave no frame.
    completed_earlier: u64,
    dropped: u64,
    last_seen: u64,
    /// Frames that were too long, or of some VLAN.
    errors: u64,
}

// SAFETY: the slots are memory that only this receiver and the device use.
unsafe impl<Ring: ReceiveRing> Send for Receiver<Ring> {}

impl<Ring: ReceiveRing> Receiver<Ring> {
    /// # Safety
    /// The ring is that of the objects, which outlive the receiver.
    pub(super) unsafe fn new(ring: Ring, objects: &Objects) -> Self {
        let shape = objects.shape();
        Self {
            ring,
            slots: objects.receive_slots(),
            headroom: shape.transport.headroom(),
            longest_packet: shape.max_frame - ETHERNET_HEADER,
            own_mac: None,
            completed: 0,
            reposted: (shape.depth as u64).wrapping_neg(),
            posted_earlier: 0,
            completed_earlier: 0,
            dropped: 0,
            last_seen: 0,
            errors: 0,
        }
    }

    pub(super) fn ring(&mut self) -> &mut Ring {
        &mut self.ring
    }

    fn posted_since_restart(&self) -> u64 {
        self.reposted.wrapping_add(self.slots.count() as u64)
    }

    #[inline]
    pub(super) fn posted(&self) -> u64 {
        self.posted_earlier + self.posted_since_restart()
    }

    #[inline]
    pub(super) fn received(&self) -> u64 {
        self.completed_earlier + self.completed - self.dropped
    }

    #[inline]
    pub(super) fn errors(&self) -> u64 {
        self.errors
    }

    /// An mlx5 loops the multicast that the host sends back to it, once a second context is open
    /// (`mlx5_ib_enable_lb` in Linux). Local subscribers get their copy from the sender.
    pub(super) fn ignore_multicast_from(&mut self, mac: Option<[u8; 6]>) {
        self.own_mac = mac;
    }

    /// Counts a frame that stopped the queue pair, and forgets the receives that its reset has cleared.
    pub(super) fn restart(&mut self) {
        self.errors += 1;
        self.posted_earlier = self.posted();
        self.completed_earlier += self.completed;
        (self.completed, self.reposted) = (0, (self.slots.count() as u64).wrapping_neg());
        self.ring.restart();
    }

    /// The next frame if it is an ordinary one, or else what has to be done about it.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Result<Frame<'static>, Obstacle> {
        let start = self
            .slots
            .address(self.completed)
            .wrapping_add(self.headroom);
        let arrival = self.ring.poll().map_err(Obstacle::Failure)?;
        let arrival = arrival.ok_or(Obstacle::Empty)?;
        self.completed += 1;
        let length = arrival.length.wrapping_sub(self.headroom);
        let frame = |bytes| Frame {
            bytes,
            checksums_verified: arrival.checksums_verified,
            timestamp: arrival.timestamp,
        };
        if length.wrapping_sub(ETHERNET_HEADER) <= self.longest_packet {
            // SAFETY: the slot has room for so much. The caller is done with it before the next refill.
            let bytes = unsafe { slice::from_raw_parts(start, length) };
            if is_untagged(bytes) && !is_multicast_from(&self.own_mac, bytes) {
                return Ok(frame(bytes));
            }
        }
        (self.sift(start, length).map(frame)).ok_or(Obstacle::Dropped)
    }

    #[cold]
    fn sift(&mut self, start: *mut u8, length: usize) -> Option<&'static [u8]> {
        let longest = ETHERNET_HEADER + self.longest_packet;
        let fits = (ETHERNET_HEADER..=longest + VLAN_TAG).contains(&length);
        // SAFETY: the slot has room for the longest frame with a tag. It is ours as in `take`.
        let frame = fits.then(|| unsafe { slice::from_raw_parts_mut(start, length) });
        let frame = frame.and_then(untagged).filter(|it| it.len() <= longest);
        self.errors += u64::from(frame.is_none());
        let frame = frame.filter(|it| !is_multicast_from(&self.own_mac, it));
        self.dropped += u64::from(frame.is_none());
        frame
    }

    #[inline(always)]
    pub(super) fn is_running_low(&self) -> bool {
        self.unposted() >= RUNNING_LOW
    }

    /// Says whether no buffer has come back since this was last asked.
    #[inline(always)]
    pub(super) fn is_idle(&mut self) -> bool {
        std::mem::replace(&mut self.last_seen, self.completed) == self.completed
    }

    #[inline]
    pub(super) fn prefetch_next(&self) {
        crate::prefetch::buffer(self.slots.address(self.completed));
    }

    /// Posts every whole batch of free buffers.
    #[inline]
    pub(super) fn refill(&mut self) -> Result<(), DeviceError> {
        while self.unposted() >= BATCH as u64 {
            std::hint::cold_path();
            self.ring.post(self.posted_since_restart())?;
            self.reposted = self.reposted.wrapping_add(BATCH as u64);
        }
        Ok(())
    }

    #[inline]
    fn unposted(&self) -> u64 {
        self.completed.wrapping_sub(self.reposted)
    }
}

#[inline(always)]
fn is_untagged(frame: &[u8]) -> bool {
    let is = |family: Family| {
        frame.get(MAC_ADDRESSES..MAC_ADDRESSES + 2) == Some(&family.ether_type().to_be_bytes())
    };
    is(Family::V4) || {
        std::hint::cold_path();
        is(Family::V6)
    }
}

/// A flow rule cannot say "untagged". A tag that only gives a priority is
/// removed, as Linux does; a frame with any other is not for this interface.
fn untagged(frame: &mut [u8]) -> Option<&[u8]> {
    if is_untagged(frame) {
        return Some(frame);
    }
    let ether_type = read_u16(frame, MAC_ADDRESSES)?;
    if ether_type != ETHER_TYPE_VLAN || read_u16(frame, MAC_ADDRESSES + 2)? & VLAN_NUMBER != 0 {
        return None;
    }
    frame.copy_within(..MAC_ADDRESSES, VLAN_TAG);
    frame.get(VLAN_TAG..)
}

#[inline]
fn is_multicast_from(mac: &Option<[u8; 6]>, frame: &[u8]) -> bool {
    frame[0] & 1 != 0
        && mac
            .as_ref()
            .is_some_and(|mac| frame[6..MAC_ADDRESSES] == *mac)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_multicast_from_the_given_address_is_an_echo() {
        let (ours, theirs, group) = ([2; 6], [4; 6], [1; 6]);
        let is_echo = |mac, to, from| is_multicast_from(&mac, [to, from].as_flattened());
        assert!(is_echo(Some(ours), group, ours));
        assert!(!is_echo(Some(ours), group, theirs) && !is_echo(Some(ours), theirs, ours));
        assert!(!is_echo(None, group, ours));
    }
}
