//! What a rule would read from one of a flow's later packets.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};

use libc::{RTN_BROADCAST, RTN_LOCAL, RTN_MULTICAST, RTN_UNICAST};

use super::ruleset::{Condition, End, Field, Side, state};
use super::status::{CONFIRMED, EXPECTED, SEEN_REPLY, TRANSLATED};
use super::truth::{Bits, Memory, Truth, number};
use super::{Direction, Packets, Transport, WayBack};

const TCP_FLAGS_OFFSET: u8 = 13;
/// ECE and CWR, which any segment may carry.
const TCP_ECN_FLAGS: u128 = 0xc0;

/// What conntrack has attached to the packet, at some point on its way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entry {
    NotYet,
    Unknown,
    Untracked,
    Attached { replied: bool },
}

pub(super) struct Packet<'a> {
    packets: &'a Packets<'a>,
    source: SocketAddr,
    destination: SocketAddr,
    network: Memory<40>,
    transport: Memory<20>,
    entry: Entry,
    flags_were_read: Cell<bool>,
}

impl<'a> Packet<'a> {
    pub(super) fn new(packets: &'a Packets<'a>) -> Self {
        let (source, destination) = packets.source_and_destination();
        let protocol = Bits::exactly(packets.flow.transport.number());
        let mut network = Memory::UNKNOWN;
        if source.is_ipv6() {
            network.write(0, 1, Bits::partly(0x60, 0x0f));
            network.write(6, 1, protocol);
            network.write(8, 16, address(source));
            network.write(24, 16, address(destination));
        } else {
            network.write(0, 1, Bits::exactly(0x45_u8));
            // It is no fragment, but it may or may not forbid fragmenting.
            network.write(6, 2, Bits::partly(0, 0x4000));
            network.write(9, 1, protocol);
            network.write(12, 4, address(source));
            network.write(16, 4, address(destination));
        }
        let mut transport = Memory::UNKNOWN;
        transport.write(0, 2, Bits::exactly(source.port()));
        transport.write(2, 2, Bits::exactly(destination.port()));
        Self {
            packets,
            source,
            destination,
            network,
            transport,
            entry: Entry::NotYet,
            flags_were_read: Cell::new(false),
        }
    }

    /// Says whether that is a change.
    pub(super) fn set_entry(&mut self, entry: Entry) -> bool {
        std::mem::replace(&mut self.entry, entry) != entry
    }

    /// If no rule has read the TCP flags, other flags would fare the same.
    pub(super) fn flags_were_read(&self) -> bool {
        self.flags_were_read.get()
    }

    pub(super) fn set_tcp_flags(&mut self, flags: u8) {
        let flags = Bits::partly(flags.into(), TCP_ECN_FLAGS);
        self.transport.write(TCP_FLAGS_OFFSET.into(), 1, flags);
    }

    pub(super) fn satisfies(&self, condition: &Condition) -> Truth {
        let test = |field, mask, low, high| match self.read(field) {
            Some(bits) => bits.masked(mask, 0).within(low, high),
            None => Truth::No,
        };
        let each = |condition| self.satisfies(condition);
        match *condition {
            Condition::Maybe => Truth::Maybe,
            Condition::Masked(field, mask, value) => test(field, mask, value, value),
            Condition::Within(field, low, high) => test(field, u128::MAX, low, high),
            Condition::Not(ref inner) => each(inner).inverted_if(true),
            Condition::All(ref all) => all.iter().map(each).fold(Truth::Yes, Truth::and),
            Condition::Any(ref any) => any.iter().map(each).fold(Truth::No, Truth::or),
        }
    }

    /// `None` if the packet has no such field, and [`Bits::UNKNOWN`] if even that is in doubt.
    pub(super) fn read(&self, field: Field) -> Option<Bits> {
        let Packets {
            flow, interface, ..
        } = self.packets;
        let ipv6 = self.source.is_ipv6();
        let outbound = self.packets.direction == Direction::Outbound;
        Some(match field {
            Field::Network(offset, length) if !ipv6 && offset.saturating_add(length) > 20 => {
                Bits::UNKNOWN
            }
            Field::Network(offset, length) => self.network.read(offset.into(), length.into()),
            Field::Transport(offset, length) => self.read_transport(offset, length),
            Field::Address(end) => address(self.end(end)),
            Field::Port(end) => Bits::exactly(self.end(end).port()),
            Field::EtherType => Bits::exactly(if ipv6 { 0x86dd_u16 } else { 0x0800 }),
            Field::Version => Bits::exactly(if ipv6 { 10_u8 } else { 2 }),
            Field::Protocol => Bits::exactly(flow.transport.number()),
            Field::Mark => Bits::exactly(0_u8),
            Field::PacketType => match self.address_type(End::Destination, None) {
                Some(RTN_LOCAL) if !outbound => Bits::exactly(libc::PACKET_HOST),
                Some(RTN_MULTICAST) if !outbound => Bits::exactly(libc::PACKET_MULTICAST),
                _ => Bits::UNKNOWN,
            },
            Field::InterfaceIndex(side) if self.has(side) => Bits::exactly(interface.index),
            Field::InterfaceName(side) if self.has(side) => name(&interface.name),
            Field::InterfaceIndex(_) | Field::InterfaceName(_) => Bits::exactly(0_u8),
            Field::InterfaceType(side) if !self.has(side) => return None,
            Field::InterfaceType(_) if interface.eligibility().is_err() => Bits::UNKNOWN,
            Field::InterfaceType(_) => Bits::exactly(libc::ARPHRD_ETHER),
            Field::User if outbound => Bits::exactly(self.packets.owner.0),
            Field::Group if outbound && self.packets.owner.1 != Packets::UNKNOWN_GROUP => {
                Bits::exactly(self.packets.owner.1)
            }
            Field::HasExtension { ipv6: version } if version == ipv6 => Bits::exactly(false),
            Field::User | Field::Group | Field::HasExtension { .. } => Bits::UNKNOWN,
            Field::AddressType(end, side) => {
                (self.address_type(end, side)).map_or(Bits::UNKNOWN, Bits::exactly)
            }
            Field::HasReversePath { strict } => match self.packets.direction {
                Direction::Inbound(WayBack::Same) => Bits::exactly(true),
                Direction::Inbound(WayBack::Elsewhere) if !strict => Bits::exactly(true),
                Direction::Inbound(WayBack::Unroutable) => Bits::exactly(false),
                // Another hop of a multipath route would satisfy a strict rule.
                _ => Bits::UNKNOWN,
            },
            Field::ReversePathIndex => match self.packets.direction {
                Direction::Inbound(WayBack::Same) => Bits::exactly(interface.index),
                _ => Bits::UNKNOWN,
            },
            Field::State
            | Field::IsReply
            | Field::Status
            | Field::ConntrackMark
            | Field::ConntrackVersion
            | Field::ConntrackProtocol
            | Field::OriginalAddress { .. }
            | Field::OriginalPort(_) => return self.read_conntrack(field),
        })
    }

    fn read_transport(&self, offset: u8, length: u8) -> Bits {
        let end = offset.saturating_add(length);
        match self.packets.flow.transport {
            Transport::Udp if end > 8 => return Bits::UNKNOWN,
            Transport::Tcp if (offset..end).contains(&TCP_FLAGS_OFFSET) => {
                self.flags_were_read.set(true);
            }
            _ => {}
        }
        self.transport.read(offset.into(), length.into())
    }

    fn read_conntrack(&self, field: Field) -> Option<Bits> {
        let (tracking, replied) = match (self.entry, self.packets.tracking) {
            (Entry::Attached { replied }, Some(tracking)) => (tracking, replied),
            (Entry::Unknown | Entry::Attached { .. }, _) => return Some(Bits::UNKNOWN),
            _ if field != Field::State => return None,
            (Entry::Untracked, _) => return Some(Bits::exactly(state::UNTRACKED)),
            (Entry::NotYet, _) => return Some(Bits::partly(0, state::INVALID | state::UNTRACKED)),
        };
        let is_reply = tracking.ours != (self.packets.direction == Direction::Outbound);
        let original = |end: End| self.end(if is_reply { end.other() } else { end });
        Some(match field {
            Field::State if replied || is_reply => Bits::exactly(state::ESTABLISHED),
            Field::State if tracking.expected => Bits::exactly(state::RELATED),
            Field::State => Bits::exactly(state::NEW),
            Field::IsReply => Bits::exactly(is_reply),
            Field::Status => {
                // The caller refuses a translated flow.
                let known = EXPECTED | SEEN_REPLY | CONFIRMED | TRANSLATED;
                let status = CONFIRMED
                    | (EXPECTED * u32::from(tracking.expected))
                    | (SEEN_REPLY * u32::from(replied || is_reply));
                Bits::partly(status.into(), !u128::from(known))
            }
            Field::ConntrackMark => Bits::exactly(tracking.mark),
            Field::ConntrackVersion => return self.read(Field::Version),
            Field::ConntrackProtocol => return self.read(Field::Protocol),
            Field::OriginalAddress { end, ipv6 } if ipv6 == self.source.is_ipv6() => {
                address(original(end))
            }
            Field::OriginalPort(end) => Bits::exactly(original(end).port()),
            _ => Bits::UNKNOWN,
        })
    }

    fn address_type(&self, end: End, side: Option<Side>) -> Option<u8> {
        let address = self.end(end).ip();
        let direction = self.packets.direction;
        if address.is_unspecified() || side.is_some_and(|side| !self.has(side)) {
            None
        } else if address.is_multicast() {
            Some(RTN_MULTICAST)
        } else if matches!(address, IpAddr::V4(address) if address.is_broadcast()) {
            Some(RTN_BROADCAST)
        } else if self.packets.interface.addresses.contains(&address) {
            Some(RTN_LOCAL)
        } else if (end == End::Source) == (direction == Direction::Outbound) {
            // Ours, and so another interface's. For UDP it could be a subnet's broadcast address.
            (side.is_none() && self.packets.flow.transport == Transport::Tcp).then_some(RTN_LOCAL)
        } else {
            (direction != Direction::Inbound(WayBack::Unroutable)).then_some(RTN_UNICAST)
        }
    }

    fn has(&self, side: Side) -> bool {
        (side == Side::Out) == (self.packets.direction == Direction::Outbound)
    }

    fn end(&self, end: End) -> SocketAddr {
        match end {
            End::Source => self.source,
            End::Destination => self.destination,
        }
    }
}

fn address(end: SocketAddr) -> Bits {
    match end.ip() {
        IpAddr::V4(address) => Bits::exactly(address.to_bits()),
        IpAddr::V6(address) => Bits::exactly(address.to_bits()),
    }
}

/// Padded with zeros to 16 bytes. A name that was not UTF-8 has lost its bytes.
fn name(name: &str) -> Bits {
    match name.len() {
        length @ 1..16 if !name.contains(char::REPLACEMENT_CHARACTER) => {
            Bits::exactly(number(name.as_bytes()) << (8 * (16 - length)))
        }
        _ => Bits::UNKNOWN,
    }
}
