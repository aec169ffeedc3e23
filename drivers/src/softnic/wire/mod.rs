//! A queue pair's view of the wire. The kernel's frames may be oversized or
//! unfinished; those that come out of here are as a NIC would deliver them.

mod checksum;
mod filter;
mod fragments;
mod nftables;
mod offload;
mod ring;
mod shield;
mod socket;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use sidewire_host::{Interface, InterfaceKind};

use self::filter::PortFilter;
pub use self::fragments::FragmentMarker;
pub(super) use self::nftables::probe as probe_nftables;
use self::offload::{Packet, VIRTIO_HEADER};
use self::ring::{Ring, Slot};
pub(super) use self::shield::Shield;
use self::socket::PacketSocket;
use super::flow_table::FlowTable;
use super::pattern::{Field, Key, Pattern};
use crate::headers::{ETHERNET_HEADER, Headers, MAC_ADDRESSES, SHORTEST_FRAME, VLAN_TAG, write};
use crate::verbs::PortDrops;

/// The kernel's `GSO_MAX_SIZE`. Pages that no frame reaches cost nothing.
const LONGEST_PACKET: usize = 8 << 16;

#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub(super) pattern: Pattern,
    /// The kernel does not get the frames that match.
    pub(super) trap: bool,
}

impl Rule {
    fn takes_a_group(&self) -> bool {
        self.trap && self.pattern.value.get(Field::DestinationMac)[0] & 1 != 0
    }

    fn shared(mut self) -> Self {
        self.trap = false;
        self
    }
}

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
    ring: Ring,
    socket: PacketSocket,
    filter: PortFilter,
    flows: FlowTable,
    /// `None` between a spent one and the next flow to hide.
    shield: Option<Shield>,
    interface: String,
    /// For the oldest slots of the ring, whether each matched the flows of its time.
    verdicts: VecDeque<bool>,
    /// How many frames have been cut from the oldest slot's packet.
    segments_taken: usize,
    /// That packet, after its virtio header, if it did not fit its slot.
    overflow: Vec<u8>,
    outgoing: Vec<u8>,
    drops: PortDrops,
}

impl Wire {
    pub(super) fn open(interface: &Interface, depth: usize) -> Result<Self, Errno> {
        let max_frame = ETHERNET_HEADER + interface.mtu as usize;
        let shield = Shield::new(&interface.name)?;
        // A veth has no queue. Elsewhere the queueing discipline holds a burst while the NIC is busy.
        let socket = PacketSocket::new(interface.kind == InterfaceKind::Veth)?;
        let filter = PortFilter::default();
        socket.set_filter(&filter.program())?;
        let ring = Ring::new(&socket, max_frame, depth)?;
        socket.bind(interface.index)?;
        Ok(Self {
            ring,
            socket,
            filter,
            flows: FlowTable::default(),
            shield: Some(shield),
            interface: interface.name.clone(),
            verdicts: VecDeque::new(),
            segments_taken: 0,
            overflow: Vec::with_capacity(VIRTIO_HEADER + LONGEST_PACKET),
            outgoing: vec![0; VIRTIO_HEADER + max_frame],
            drops: PortDrops::default(),
        })
    }

    pub(super) fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    /// A frame that arrives meanwhile may be lost, but never goes to both us and the kernel.
    /// For a group it is the other way round, since nobody sends a feed again.
    pub(super) fn attach(&mut self, rule: &Rule) -> Result<(), Errno> {
        if rule.takes_a_group() {
            self.attach(&rule.shared())?;
            let hidden = self.hide(&rule.pattern);
            return hidden.inspect_err(|_| self.detach(&rule.shared()));
        }
        let port = rule.pattern.destination_port();
        let changed = self.filter.insert(port);
        let hidden = self.update_filter(changed).and_then(|()| match rule.trap {
            true => self.hide(&rule.pattern),
            false => Ok(()),
        });
        if hidden.is_err() {
            self.forget_port(port);
            return hidden;
        }
        self.judge_waiting();
        self.flows.insert(&rule.pattern);
        Ok(())
    }

    pub(super) fn detach(&mut self, rule: &Rule) {
        if rule.takes_a_group() {
            self.reveal(&rule.pattern);
            return self.detach(&rule.shared());
        }
        self.judge_waiting();
        self.flows.remove(&rule.pattern);
        if rule.trap {
            self.reveal(&rule.pattern);
        }
        self.forget_port(rule.pattern.destination_port());
    }

    fn reveal(&mut self, pattern: &Pattern) {
        if let Some(shield) = &mut self.shield {
            shield.reveal(pattern);
            self.shield.take_if(|shield| shield.is_spent());
        }
    }

    fn hide(&mut self, pattern: &Pattern) -> Result<(), Errno> {
        match &mut self.shield {
            Some(shield) => shield.hide(pattern),
            None => self
                .shield
                .insert(Shield::new(&self.interface)?)
                .hide(pattern),
        }
    }

    /// A filter that stays too wide only costs time.
    fn forget_port(&mut self, port: Option<u16>) {
        let changed = self.filter.remove(port);
        let _ = self.update_filter(changed);
    }

    fn update_filter(&mut self, changed: bool) -> Result<(), Errno> {
        match changed {
            true => self
                .socket
                .set_filter(&self.filter.program())
                .inspect_err(|_| self.filter.invalidate()),
            false => Ok(()),
        }
    }

    /// A NIC matches a frame when it arrives, so those in the ring must not see a change of flows.
    fn judge_waiting(&mut self) {
        while let Some(slot) = self.ring.peek(self.verdicts.len()) {
            self.verdicts.push_back(matches(&self.flows, &slot));
        }
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        self.ring.peek(0).is_some()
    }

    /// Writes the next frame that matches a flow into `buffer`, and says when it came.
    #[inline]
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Option<(Arrival, [u32; 2])> {
        // One lap at most, however fast frames for others arrive.
        for _ in 0..self.ring.slots() {
            let slot = self.ring.peek(0)?;
            let wanted = self.verdicts.front().copied();
            let wanted =
                wanted.unwrap_or_else(|| self.segments_taken > 0 || matches(&self.flows, &slot));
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
                self.verdicts.pop_front();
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
    pub(super) fn count_spoiled(&mut self) {
        self.drops.transmit_errors += 1;
    }

    /// A link that goes down leaves an error, which keeps the socket ready until it is read.
    pub(super) fn clear_error(&self) {
        let _ = rustix::net::sockopt::socket_error(&self.socket);
    }

    pub(super) fn drops(&mut self) -> PortDrops {
        self.drops.out_of_buffer += self.socket.take_drops();
        self.drops
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[inline]
fn matches(flows: &FlowTable, slot: &Slot<'_>) -> bool {
    let frame = slot.packet.get(VIRTIO_HEADER..).unwrap_or_default();
    Key::of(frame, Headers::parse(frame).as_ref()).is_some_and(|key| flows.matches(&key))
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
