//! Header prediction: an IPv4 packet of a flow that was seen lately is known by comparing bytes,
//! where the general way parses, checks and hashes. A miss only means the general way.

use crate::arena::Key;
use crate::event::{Readiness, Token};
use crate::flow::Flow;
use crate::ip::{self, Packet, V4_HEADER};
use crate::wire::Arrival;
use core::net::{IpAddr, Ipv4Addr};

const SLOT_BITS: u32 = 5;
/// Version 4, with no options.
pub(crate) const PLAIN_V4: u8 = 0x45;
/// IPv4's header, and the ports that TCP and UDP both start with.
pub(crate) const START: usize = V4_HEADER + 4;

/// What became of a packet that was offered to the short way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prediction {
    /// Nothing has changed. It has to take the general way.
    Missed,
    /// It has been dealt with, and wakes nobody.
    Taken,
    /// It has made this socket readable. No event says so, with these edges.
    Readable(Token, Readiness),
}

/// A flow as it stands in its packets, and the interface by which they come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    addresses: u64,
    ports: u32,
    interface: u32,
}

impl Signature {
    /// `None` unless the packet is of this protocol, whole, and without IP options.
    #[inline(always)]
    pub(crate) fn of_packet(start: &[u8; START], protocol: u8, arrival: Arrival) -> Option<Self> {
        let is_whole = number(start, 6) & 0x3fff == 0;
        (start[0] == PLAIN_V4 && start[9] == protocol && is_whole).then(|| Self {
            addresses: u64::from_ne_bytes(field(start, 12)),
            ports: u32::from_ne_bytes(field(start, V4_HEADER)),
            interface: arrival.interface,
        })
    }

    #[inline(always)]
    pub(crate) fn of_flow(flow: &Flow, interface: u32) -> Option<Self> {
        let (IpAddr::V4(remote), IpAddr::V4(local)) = (flow.remote, flow.local) else {
            return None;
        };
        let addresses = u64::from(remote.to_bits()) << 32 | u64::from(local.to_bits());
        let ports = u32::from(flow.remote_port) << 16 | u32::from(flow.local_port);
        Some(Self {
            addresses: addresses.to_be(),
            ports: ports.to_be(),
            interface,
        })
    }

    #[inline(always)]
    pub(crate) fn flow(self) -> Flow {
        let (addresses, ports) = (u64::from_be(self.addresses), u32::from_be(self.ports));
        Flow {
            local_port: ports as u16,
            remote_port: (ports >> 16) as u16,
            local: Ipv4Addr::from_bits(addresses as u32).into(),
            remote: Ipv4Addr::from_bits((addresses >> 32) as u32).into(),
        }
    }

    #[inline(always)]
    fn slot(self) -> usize {
        let mixed = (self.addresses ^ u64::from(self.ports)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> (u64::BITS - SLOT_BITS)) as usize
    }
}

#[derive(Clone, Copy)]
struct Slot {
    signature: Signature,
    key: Key,
    era: u64,
}

/// The socket that took each recent flow's last packet. An entry holds only in the *era* that made it.
pub(crate) struct Predictions([Slot; 1 << SLOT_BITS]);

impl Predictions {
    pub(crate) fn new() -> Self {
        let (signature, key, era) = (Signature::default(), Key::NONE, 0);
        Self(
            [Slot {
                signature,
                key,
                era,
            }; _],
        )
    }

    /// For a flow that has passed the general way's checks of its addresses.
    #[inline(always)]
    pub(crate) fn learn(&mut self, signature: Signature, key: Key, era: u64) {
        self.0[signature.slot()] = Slot {
            signature,
            key,
            era,
        };
    }

    #[inline(always)]
    pub(crate) fn get(&self, signature: Signature, era: u64) -> Option<Key> {
        let slot = &self.0[signature.slot()];
        (slot.signature == signature && slot.era == era).then_some(slot.key)
    }

    #[cold]
    pub(crate) fn forget(&mut self, key: Key) {
        let slots = self.0.iter_mut().filter(|it| it.key == key);
        slots.for_each(|it| it.signature = Signature::default());
    }

    /// Shows the entries that lead to a socket.
    pub(crate) fn visit(&self, key: Key, visit: crate::Visit) {
        let slots = self.0.iter().filter(|it| it.key == key);
        slots.for_each(|it| crate::footprint::value(it, visit));
    }
}

/// Whether both checksums are right, or the device says so.
#[inline(always)]
pub(crate) fn is_intact(packet: &[u8], arrival: Arrival) -> bool {
    #[inline(never)]
    fn check(bytes: &[u8]) -> bool {
        Packet::parse_v4(bytes, false).is_ok_and(|packet| {
            // A datagram's sender may leave its checksum out.
            let is_absent = packet.protocol == ip::UDP && packet.payload.get(6..8) == Some(&[0; 2]);
            is_absent || packet.is_intact(packet.payload)
        })
    }
    arrival.checksums_verified || check(packet)
}

#[inline(always)]
pub(crate) fn field<const N: usize, const M: usize>(bytes: &[u8; M], offset: usize) -> [u8; N] {
    core::array::from_fn(|index| bytes[offset + index])
}

#[inline(always)]
pub(crate) fn number<const M: usize>(bytes: &[u8; M], offset: usize) -> usize {
    u16::from_be_bytes(field(bytes, offset)).into()
}
