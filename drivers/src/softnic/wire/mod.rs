//! A queue pair's view of the wire. The kernel's frames may be oversized or
//! unfinished; those that come out of here are as a NIC would deliver them.

mod checksum;
mod classifier;
mod filter;
mod fragments;
mod matcher;
mod nftables;
mod offload;
mod programs;
mod ring;
mod socket;
mod steering;
mod table;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use sidewire_host::{Interface, InterfaceKind};

pub use self::fragments::FragmentMarker;
use self::matcher::Matcher;
pub(super) use self::nftables::probe as probe_nftables;
use self::offload::{Packet, VIRTIO_HEADER};
use self::ring::{Ring, Slot};
use self::socket::PacketSocket;
pub(super) use self::steering::Steering;
pub(super) use self::table::Table;
use super::lock;
use crate::headers::{ETHERNET_HEADER, MAC_ADDRESSES, SHORTEST_FRAME, VLAN_TAG, write};
use crate::verbs::PortDrops;

/// The kernel's `GSO_MAX_SIZE`. Pages that no frame reaches cost nothing.
const LONGEST_PACKET: usize = 8 << 16;

pub(super) struct Arrival {
    /// If the buffer was shorter than this, it holds nothing.
    pub(super) length: usize,
    /// It is IPv4, with TCP or UDP, and both checksums are right.
    pub(super) good_ipv4: bool,
}

impl Arrival {
    /// Puts a VLAN tag back into the frame, since an mlx5 strips none.
    #[inline]
    fn tagged(mut self, tag: Option<[u16; 2]>, buffer: &mut [u8]) -> Self {
        let Some(tag) = tag else { return self };
        self.length += VLAN_TAG;
        if let Some(rest) = buffer.get_mut(MAC_ADDRESSES..self.length) {
            rest.rotate_right(VLAN_TAG);
            write(rest, 0, tag.map(u16::to_be_bytes).as_flattened());
        }
        self
    }
}

pub(super) struct Wire {
    /// First, so that the kernel has its flows back before the socket closes.
    membership: Membership,
    ring: Ring,
    socket: Arc<PacketSocket>,
    matcher: Matcher,
    /// How many frames have been cut from the oldest slot's packet.
    segments_taken: usize,
    /// That packet, after its virtio header, if it did not fit its slot.
    overflow: Vec<u8>,
    outgoing: Vec<u8>,
    /// Those that the kernel has not counted.
    drops: PortDrops,
}

/// A wire's place in its device's steering, which it leaves on drop.
struct Membership {
    steering: Arc<Mutex<Steering>>,
    number: u8,
}

impl Drop for Membership {
    fn drop(&mut self) {
        lock(&self.steering).leave(self.number);
    }
}

impl Wire {
    pub(super) fn open(
        interface: &Interface,
        steering: &Arc<Mutex<Steering>>,
        depth: usize,
    ) -> Result<Self, Errno> {
        let max_frame = ETHERNET_HEADER + interface.mtu as usize;
        // A veth has no queue. Elsewhere the queueing discipline holds a burst while the NIC is busy.
        let socket = Arc::new(PacketSocket::new(interface.kind == InterfaceKind::Veth)?);
        let (number, matcher) = lock(steering).join(&socket)?;
        let steering = Arc::clone(steering);
        let membership = Membership { steering, number };
        let ring = Ring::new(&socket, max_frame, depth)?;
        socket.bind(interface.index)?;
        Ok(Self {
            membership,
            ring,
            socket,
            matcher,
            segments_taken: 0,
            overflow: Vec::with_capacity(VIRTIO_HEADER + LONGEST_PACKET),
            outgoing: vec![0; VIRTIO_HEADER + max_frame],
            drops: PortDrops::default(),
        })
    }

    /// What flow rules call it.
    pub(super) fn number(&self) -> u8 {
        self.membership.number
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        self.ring.peek().is_some()
    }

    /// Writes the next frame that matches a flow into `buffer`, and says when it came.
    #[inline]
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Option<(Arrival, [u32; 2])> {
        // One lap at most, however fast frames for others arrive.
        for _ in 0..self.ring.slots() {
            let slot = self.ring.peek()?;
            let wanted = self.segments_taken > 0 || self.matcher.wants(&slot, self.ring.position());
            if slot.has_copy() && self.segments_taken == 0 {
                self.socket.read_copy(&mut self.overflow, wanted);
            }
            let mut arrival = None;
            let mut more = false;
            match whole_packet(&slot, &self.overflow) {
                _ if !wanted => {}
                None => self.drops.out_of_buffer += 1,
                Some(packet) => match packet.segment(self.segments_taken, buffer) {
                    Some((frame, last)) => {
                        arrival = Some((frame.tagged(slot.tag, buffer), slot.time));
                        more = !last;
                    }
                    None => self.drops.receive_errors += 1,
                },
            }
            // The slot stays ours until its last segment, which keeps the socket readable.
            self.segments_taken += 1;
            if !more {
                self.segments_taken = 0;
                self.ring.release();
            }
            if arrival.is_some() {
                return arrival;
            }
        }
        None
    }

    /// Drops the frames that have arrived with no receive to take them.
    #[cold]
    pub(super) fn drop_waiting(&mut self) {
        for _ in 0..self.ring.slots() {
            if self.receive(&mut []).is_none() {
                break;
            }
            self.drops.out_of_buffer += 1;
        }
    }

    /// A frame that cannot leave still completes, as one lost on the wire does.
    #[inline]
    pub(super) fn transmit(&mut self, frame: &[u8], fill_checksums: bool) {
        let packet = self.outgoing.get_mut(..VIRTIO_HEADER + frame.len());
        let sent = packet
            .filter(|_| frame.len() >= SHORTEST_FRAME)
            .is_some_and(|packet| {
                offload::wrap(packet, frame, fill_checksums);
                self.socket.send(packet).is_ok()
            });
        self.drops.transmit_errors += u64::from(!sent);
    }

    /// The kernel does the cutting, or leaves it to the interface.
    pub(super) fn transmit_burst(&mut self, headers: &[u8], payload: &[u8], segment: u16) {
        let fits = VIRTIO_HEADER + headers.len() + usize::from(segment) <= self.outgoing.len();
        let head = self.outgoing.get_mut(..VIRTIO_HEADER + headers.len());
        let sent = head.filter(|_| fits).is_some_and(|head| {
            offload::wrap_burst(head, headers, payload.len(), segment).is_some()
                && self.socket.send_burst(head, payload).is_ok()
        });
        self.drops.transmit_errors += u64::from(!sent);
    }

    /// Counts a frame whose buffer was changed before its completion.
    pub(super) fn count_overwritten(&mut self) {
        self.drops.transmit_errors += 1;
    }

    /// A link that goes down leaves an error, which keeps the socket ready until it is read.
    pub(super) fn clear_error(&self) {
        let _ = rustix::net::sockopt::socket_error(&self.socket);
    }

    pub(super) fn drops(&self) -> PortDrops {
        PortDrops {
            out_of_buffer: self.drops.out_of_buffer + self.socket.statistics().drops,
            ..self.drops
        }
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// `None` if the kernel had no room for all of it.
#[inline]
fn whole_packet<'a>(slot: &Slot<'a>, overflow: &'a [u8]) -> Option<Packet<'a>> {
    let bytes = if slot.has_copy() {
        overflow
    } else {
        slot.packet
    };
    Packet::new(bytes, slot.checksum_verified()).filter(|_| bytes.len() == slot.full_length)
}
