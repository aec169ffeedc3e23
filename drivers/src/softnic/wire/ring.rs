//! The receive ring that a packet socket shares with the kernel.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::{
    TP_STATUS_COPY, TP_STATUS_CSUM_VALID, TP_STATUS_KERNEL, TP_STATUS_USER, tpacket_req,
    tpacket2_hdr,
};
use rustix::io::Errno;

use super::offload::VIRTIO_HEADER;
use super::socket::PacketSocket;
use crate::mapping::Mapping;

/// The kernel's headers and alignment in front of a frame, rounded up.
const SLOT_OVERHEAD: usize = 96;
/// Longer frames take the path of those that GRO has joined.
const LARGEST_SLOT: usize = 16 << 10;
/// In a slot, the frame's `sockaddr_ll` follows the header.
const PACKET_TYPE: usize = size_of::<tpacket2_hdr>().next_multiple_of(libc::TPACKET_ALIGNMENT)
    + std::mem::offset_of!(libc::sockaddr_ll, sll_pkttype);
/// Whole slots and whole pages on every architecture, so the slots lie side by side.
const BLOCK: usize = 64 << 10;
const RING_SIZES: std::ops::RangeInclusive<usize> = BLOCK..=8 << 20;

pub(super) struct Ring {
    memory: Mapping,
    slot_size: usize,
    /// A power of two.
    slots: usize,
    oldest: usize,
}

/// A slot that the kernel has filled.
pub(super) struct Slot<'a> {
    /// A virtio header and as much of the frame as fits.
    pub(super) packet: &'a [u8],
    pub(super) full_length: usize,
    /// The VLAN tag, which the kernel has taken out of the frame.
    pub(super) tag: Option<[u16; 2]>,
    /// When the kernel got it, in seconds and nanoseconds.
    pub(super) time: [u32; 2],
    /// It was sent to the address that the interface had then.
    pub(super) is_for_own_mac: bool,
    status: u32,
}

impl Slot<'_> {
    /// Whether the whole packet waits in the socket's queue.
    #[inline]
    pub(super) fn has_copy(&self) -> bool {
        self.status & TP_STATUS_COPY != 0
    }

    #[inline]
    pub(super) fn checksum_verified(&self) -> bool {
        self.status & TP_STATUS_CSUM_VALID != 0
    }
}

impl Ring {
    /// It has twice the receive queue's depth, since the kernel's filter lets others' frames in too.
    pub(super) fn new(
        socket: &PacketSocket,
        max_frame: usize,
        depth: usize,
    ) -> Result<Self, Errno> {
        let slot_size = (SLOT_OVERHEAD + max_frame)
            .next_power_of_two()
            .min(LARGEST_SLOT);
        let length = (2 * depth.next_power_of_two() * slot_size)
            .clamp(*RING_SIZES.start(), *RING_SIZES.end());
        let slots = length / slot_size;
        socket.set(
            libc::SOL_PACKET,
            libc::PACKET_RX_RING,
            &tpacket_req {
                tp_block_size: BLOCK as u32,
                tp_block_nr: (length / BLOCK) as u32,
                tp_frame_size: slot_size as u32,
                tp_frame_nr: slots as u32,
            },
        )?;
        Ok(Self {
            memory: Mapping::shared(socket.as_fd(), 0, length)?,
            slot_size,
            slots,
            oldest: 0,
        })
    }

    #[inline]
    pub(super) fn slots(&self) -> usize {
        self.slots
    }

    /// How many slots have been released, which wraps.
    #[inline]
    pub(super) fn position(&self) -> u32 {
        self.oldest as u32
    }

    /// The oldest slot, if it is filled.
    #[inline]
    pub(super) fn peek(&self) -> Option<Slot<'_>> {
        let status = self.status().load(Ordering::Acquire);
        if status & TP_STATUS_USER == 0 {
            return None;
        }
        let start = self.address(0);
        crate::prefetch::buffer(start);
        // SAFETY: the kernel leaves the slot alone until `release`, which needs the ring unborrowed.
        let (header, bytes) = unsafe {
            (
                start.cast::<tpacket2_hdr>().read(),
                std::slice::from_raw_parts(start, self.slot_size),
            )
        };
        let frame = usize::from(header.tp_mac);
        let packet =
            bytes.get(frame.wrapping_sub(VIRTIO_HEADER)..frame + header.tp_snaplen as usize);
        Some(Slot {
            packet: packet.unwrap_or_default(),
            full_length: VIRTIO_HEADER + header.tp_len as usize,
            tag: (status & libc::TP_STATUS_VLAN_VALID != 0)
                .then_some([header.tp_vlan_tpid, header.tp_vlan_tci]),
            time: [header.tp_sec, header.tp_nsec],
            is_for_own_mac: bytes.get(PACKET_TYPE) == Some(&libc::PACKET_HOST),
            status,
        })
    }

    /// Gives the oldest slot back to the kernel.
    #[inline]
    pub(super) fn release(&mut self) {
        self.status().store(TP_STATUS_KERNEL, Ordering::Release);
        self.oldest = self.oldest.wrapping_add(1);
        // After taking the next frame, the caller polls the slot beyond it before it replies.
        crate::prefetch::line(self.address(1));
    }

    #[inline]
    fn address(&self, later: usize) -> *mut u8 {
        let index = self.oldest.wrapping_add(later) & (self.slots - 1);
        self.memory.at((index * self.slot_size) as u64)
    }

    #[inline]
    fn status(&self) -> &AtomicU32 {
        // SAFETY: each slot starts with its aligned status word, which the kernel writes whole.
        unsafe { AtomicU32::from_ptr(self.address(0).cast()) }
    }
}
