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

pub(super) struct Receiver<Ring> {
    ring: Ring,
    slots: Slots,
    headroom: usize,
    max_frame: usize,
    own_mac: Option<[u8; 6]>,
    /// How many buffers have come back since the last restart.
    completed: u64,
    /// How many of those have been posted again. It starts a whole ring below zero.
    reposted: u64,
    /// How many had been posted in all, before that restart.
    posted_earlier: u64,
    received: u64,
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
            max_frame: shape.max_frame,
            own_mac: None,
            completed: 0,
            reposted: (shape.depth as u64).wrapping_neg(),
            posted_earlier: 0,
            received: 0,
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
        self.received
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
        (self.completed, self.reposted) = (0, (self.slots.count() as u64).wrapping_neg());
        self.ring.restart();
    }

    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(Frame<'_>),
    ) -> Result<(), DeviceError> {
        let mut count = 0;
        while count < limit {
            if self.unposted() >= RUNNING_LOW {
                self.refill()?;
            }
            let Some(completion) = self.ring.poll()? else {
                break;
            };
            let start = self.slots.address(self.completed);
            self.completed += 1;
            let length = completion.length.wrapping_sub(self.headroom);
            // SAFETY: the slot is ours until it is posted again, and has room for the headroom
            // and for `max_frame` bytes with a tag.
            let frame =
                |length| unsafe { slice::from_raw_parts_mut(start.add(self.headroom), length) };
            let frame = if (ETHERNET_HEADER..=self.max_frame).contains(&length) {
                untagged(frame(length))
            } else if (ETHERNET_HEADER..=self.max_frame + VLAN_TAG).contains(&length) {
                std::hint::cold_path();
                untagged(frame(length)).filter(|frame| frame.len() <= self.max_frame)
            } else {
                None
            };
            let Some(bytes) = frame else {
                self.errors += 1;
                continue;
            };
            if is_multicast_from(self.own_mac, bytes) {
                continue;
            }
            self.received += 1;
            deliver(Frame {
                bytes,
                checksums_verified: completion.checksums_verified,
                timestamp: completion.timestamp,
            });
            count += 1;
            if count < limit {
                self.prefetch_next();
            }
        }
        Ok(())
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

/// A flow rule cannot say "untagged". A tag that only gives a priority is
/// removed, as Linux does; a frame with any other is not for this interface.
#[inline]
fn untagged(frame: &mut [u8]) -> Option<&[u8]> {
    let ether_type = read_u16(frame, MAC_ADDRESSES)?;
    if Family::of_ether_type(ether_type).is_some() {
        return Some(frame);
    }
    if ether_type != ETHER_TYPE_VLAN || read_u16(frame, MAC_ADDRESSES + 2)? & VLAN_NUMBER != 0 {
        return None;
    }
    frame.copy_within(..MAC_ADDRESSES, VLAN_TAG);
    frame.get(VLAN_TAG..)
}

#[inline]
fn is_multicast_from(mac: Option<[u8; 6]>, frame: &[u8]) -> bool {
    frame[0] & 1 != 0 && mac.is_some_and(|mac| frame[6..MAC_ADDRESSES] == mac)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_multicast_from_the_given_address_is_an_echo() {
        let (ours, theirs, group) = ([2; 6], [4; 6], [1; 6]);
        let is_echo = |mac, to, from| is_multicast_from(mac, [to, from].as_flattened());
        assert!(is_echo(Some(ours), group, ours));
        assert!(!is_echo(Some(ours), group, theirs) && !is_echo(Some(ours), theirs, ours));
        assert!(!is_echo(None, group, ours));
    }
}
