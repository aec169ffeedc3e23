//! The receive queue: buffers are posted in order, and complete in order.

use std::{ptr, slice};

use rdma_sys::{ibv_post_recv, ibv_recv_wr, ibv_sge};

use super::completion::CompletionQueue;
use super::entry_points::check;
use super::pool::Slots;
use super::queue_pair::{QueuePair, RECEIVE_DEPTH as DEPTH};
use crate::headers::{ETHER_TYPE_VLAN, ETHERNET_HEADER, Family, MAC_ADDRESSES, VLAN_TAG, read_u16};
use crate::{DeviceError, Frame};

const VLAN_NUMBER: u16 = 0x0fff;
/// Buffers go back to the device this many at a time, for one doorbell.
const BATCH: usize = 64;
/// With this many buffers out of the queue, reposting cannot wait for an empty poll.
const RUNNING_LOW: u64 = DEPTH as u64 / 4;

pub(super) struct Receiver {
    completions: CompletionQueue,
    slots: Slots,
    headroom: usize,
    max_frame: usize,
    own_mac: Option<[u8; 6]>,
    /// How many buffers have been posted, and how many have come back.
    posted: u64,
    completed: u64,
    received: u64,
    /// Frames that were too long, or of some VLAN.
    errors: u64,
}

// SAFETY: the slots are memory that only this receiver and the device use.
unsafe impl Send for Receiver {}

impl Receiver {
    /// # Safety
    /// There are `DEPTH` slots, which outlive the receiver. Each has room for the headroom, and for
    /// `max_frame` bytes with a VLAN tag.
    pub(super) unsafe fn new(
        completions: CompletionQueue,
        slots: Slots,
        headroom: usize,
        max_frame: usize,
    ) -> Self {
        Self {
            completions,
            slots,
            headroom,
            max_frame,
            own_mac: None,
            posted: 0,
            completed: 0,
            received: 0,
            errors: 0,
        }
    }

    #[inline]
    pub(super) fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    #[inline]
    pub(super) fn posted(&self) -> u64 {
        self.posted
    }

    #[inline]
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    #[inline]
    pub(super) fn errors(&self) -> u64 {
        self.errors
    }

    pub(super) fn start_timestamps(&mut self) -> bool {
        self.completions.start_timestamps()
    }

    /// An mlx5 loops the multicast that the host sends back to it, once a second context is open
    /// (`mlx5_ib_enable_lb` in Linux). Local subscribers get their copy from the sender.
    pub(super) fn ignore_multicast_from(&mut self, mac: Option<[u8; 6]>) {
        self.own_mac = mac;
    }

    /// Counts a frame that stopped the queue pair, and forgets the receives that its reset has cleared.
    pub(super) fn restart(&mut self) {
        self.errors += 1;
        self.completed = self.posted;
    }

    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        pair: &QueuePair,
        limit: usize,
        deliver: &mut dyn FnMut(Frame<'_>),
    ) -> Result<(), DeviceError> {
        let mut count = 0;
        while count < limit {
            if self.unposted() >= RUNNING_LOW {
                self.refill(pair)?;
            }
            let Some(completion) = self.completions.poll()? else {
                break;
            };
            self.completed += 1;
            let start = self.slots.address(completion.id as usize % DEPTH);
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
        crate::prefetch::buffer(self.slots.address(self.completed as usize % DEPTH));
    }

    /// Posts every whole batch of free buffers.
    #[inline]
    pub(super) fn refill(&mut self, pair: &QueuePair) -> Result<(), DeviceError> {
        while self.unposted() >= BATCH as u64 {
            self.post_batch(pair)?;
        }
        Ok(())
    }

    #[inline]
    fn unposted(&self) -> u64 {
        DEPTH as u64 + self.completed - self.posted
    }

    #[inline(never)]
    fn post_batch(&mut self, pair: &QueuePair) -> Result<(), DeviceError> {
        let first = self.posted as usize % DEPTH;
        let mut buffers: [ibv_sge; BATCH] = std::array::from_fn(|index| ibv_sge {
            addr: self.slots.address(first + index).expose_provenance() as u64,
            length: self.slots.size as u32,
            lkey: self.slots.key,
        });
        let mut requests = std::mem::MaybeUninit::<[ibv_recv_wr; BATCH]>::uninit();
        let (chain, buffers) = (
            requests.as_mut_ptr().cast::<ibv_recv_wr>(),
            buffers.as_mut_ptr(),
        );
        // SAFETY: both arrays have `BATCH` elements, and each request is written before the call.
        let code = unsafe {
            for index in 0..BATCH {
                chain.add(index).write(ibv_recv_wr {
                    wr_id: (first + index) as u64,
                    next: if index + 1 < BATCH {
                        chain.add(index + 1)
                    } else {
                        ptr::null_mut()
                    },
                    sg_list: buffers.add(index),
                    num_sge: 1,
                });
            }
            ibv_post_recv(pair.as_ptr(), chain, &mut ptr::null_mut())
        };
        self.posted += BATCH as u64;
        check("ibv_post_recv", code)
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
