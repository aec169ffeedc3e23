//! A queue pair's view of the wire. The kernel's frames may be oversized or
//! unfinished; those that come out of here are as a NIC would deliver them.
//!
//! A flow is captured by the packet socket, and hidden from the kernel just after. The
//! `Classifier` does both where it can be had; otherwise the `PortFilter` and the `Shield` do.

mod checksum;
mod classifier;
mod filter;
mod fragments;
mod nftables;
mod offload;
mod programs;
mod ring;
mod shield;
mod socket;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use sidewire_host::{Interface, InterfaceKind};

use self::classifier::Classifier;
use self::filter::PortFilter;
pub use self::fragments::FragmentMarker;
pub(super) use self::nftables::probe as probe_nftables;
use self::offload::{Packet, VIRTIO_HEADER};
use self::ring::{Ring, Slot};
pub(super) use self::shield::Shield;
use self::socket::PacketSocket;
use super::flow_table::FlowTable;
use super::pattern::{Field, Key, OWN_MAC, Pattern};
use crate::Gaps;
use crate::headers::{
    ETHERNET_HEADER, Headers, MAC_ADDRESSES, SHORTEST_FRAME, UDP, VLAN_TAG, write,
};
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
    /// Its frames may be flowing already, and nobody need send a lost one again.
    fn takes_a_running_flow(&self) -> bool {
        let is_udp = self.pattern.value.get(Field::Protocol) == [UDP];
        self.trap && (is_udp || self.pattern.is_for_a_group() || self.pattern.names_a_remote_end())
    }

    /// The local port, if the rule is for one remote end.
    fn connection_port(&self) -> Option<u16> {
        let port = self.pattern.destination_port();
        port.filter(|_| self.pattern.names_a_remote_end())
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
    /// First, so that the kernel has its flows back before the socket closes.
    classifier: Option<Classifier>,
    ring: Ring,
    socket: PacketSocket,
    /// The socket's filter is the classifier's, and not the `PortFilter`'s.
    has_exact_filter: bool,
    filter: PortFilter,
    flows: FlowTable,
    /// `None` until a flow needs it, and again once it is spent.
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
        // A veth has no queue. Elsewhere the queueing discipline holds a burst while the NIC is busy.
        let socket = PacketSocket::new(interface.kind == InterfaceKind::Veth)?;
        let filter = PortFilter::default();
        let classifier = Classifier::open(&socket, interface.index)?;
        let mut shield = None;
        if classifier.is_none() {
            shield = Some(Shield::new(&interface.name)?);
            socket.set_filter(&filter.program())?;
        }
        let ring = Ring::new(&socket, max_frame, depth)?;
        socket.bind(interface.index)?;
        Ok(Self {
            has_exact_filter: classifier.is_some(),
            classifier,
            ring,
            socket,
            filter,
            flows: FlowTable::default(),
            shield,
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

    /// A frame for a TCP port that arrives meanwhile may be lost, but never goes to both us and the
    /// kernel. For UDP or a remote end it is the other way round.
    pub(super) fn attach(&mut self, rule: &Rule) -> Result<(), Errno> {
        self.judge_waiting();
        if let Some(classifier) = self.classifier.as_mut().filter(|_| Classifier::takes(rule)) {
            classifier.insert(rule)?;
            self.flows.insert(&rule.pattern);
            return Ok(());
        }
        if rule.takes_a_running_flow() {
            self.attach(&rule.shared())?;
            let hidden = self.hide(&rule.pattern);
            return hidden.inspect_err(|_| self.detach(&rule.shared()));
        }
        self.admit(rule)?;
        if rule.trap {
            self.hide(&rule.pattern)
                .inspect_err(|_| self.stop_admitting(rule))?;
        }
        self.judge_waiting();
        self.flows.insert(&rule.pattern);
        Ok(())
    }

    pub(super) fn detach(&mut self, rule: &Rule) {
        if let Some(classifier) = self.classifier.as_mut().filter(|_| Classifier::takes(rule)) {
            classifier.remove(rule);
            self.judge_waiting();
            return self.flows.remove(&rule.pattern);
        }
        if rule.takes_a_running_flow() {
            self.reveal(&rule.pattern);
            return self.detach(&rule.shared());
        }
        self.judge_waiting();
        self.flows.remove(&rule.pattern);
        if rule.trap {
            self.reveal(&rule.pattern);
        }
        self.stop_admitting(rule);
    }

    pub(super) fn gaps(&self) -> Gaps {
        Gaps {
            while_steering: !self.has_exact_filter,
            after_rename: !self.has_exact_filter && shield::follows_names(),
        }
    }

    pub(super) fn follow_rename(&mut self, name: &str) -> Result<(), Errno> {
        name.clone_into(&mut self.interface);
        let shield = self.shield.as_mut();
        shield.map_or(Ok(()), |shield| shield.follow_rename(name))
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

    fn admit(&mut self, rule: &Rule) -> Result<(), Errno> {
        // A socket has one filter, and only one that admits everything covers the classifier's too.
        if self.has_exact_filter {
            let changed = self.filter.insert(None);
            self.update_filter(changed)
                .inspect_err(|_| _ = self.filter.remove(None))?;
            self.has_exact_filter = false;
        }
        let changed = match rule.connection_port() {
            Some(port) => self.filter.insert_connection(port),
            None => self.filter.insert(rule.pattern.destination_port()),
        };
        self.update_filter(changed)
            .inspect_err(|_| self.stop_admitting(rule))
    }

    /// A filter that stays too wide only costs time.
    fn stop_admitting(&mut self, rule: &Rule) {
        if let Some(port) = rule.connection_port() {
            return self.filter.remove_connection(port);
        }
        let changed = self.filter.remove(rule.pattern.destination_port());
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
            self.verdicts.push_back(self.wants(&slot));
        }
    }

    /// While the classifier is the socket's filter, nothing else gets into the ring.
    #[inline]
    fn wants(&self, slot: &Slot<'_>) -> bool {
        self.has_exact_filter || matches(&self.flows, slot)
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
            let wanted = wanted.unwrap_or_else(|| self.segments_taken > 0 || self.wants(&slot));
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
    Key::of(frame, Headers::parse(frame).as_ref()).is_some_and(|key| {
        let mut own = key;
        own.set(Field::DestinationMac, &OWN_MAC);
        (slot.is_for_own_mac && flows.matches(&own)) || (key != own && flows.matches(&key))
    })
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
