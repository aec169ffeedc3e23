//! IPv4 and IPv6 headers.

use crate::checksum::Sum;
use crate::counters::DropReason;
use crate::wire::{Path, Route};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use smoltcp::wire::Ipv4Packet;

pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
pub(crate) const V4_HEADER: usize = 20;
pub(crate) const V6_HEADER: usize = 40;
/// The longest packet that we send, whatever the path allows.
pub(crate) const MAX_PACKET: usize = 65_535;

/// A received packet whose IP header is sound.
pub(crate) struct Packet<'a> {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) protocol: u8,
    pub(crate) ttl: u8,
    pub(crate) tos: u8,
    pub(crate) payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Reads a packet whose checksums need no checking.
    pub(crate) fn parse_checked(bytes: &'a [u8]) -> Result<Self, DropReason> {
        match bytes.first().map(|byte| byte >> 4) {
            Some(4) => Self::parse_v4(bytes, true),
            _ => Self::parse_v6(bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn parse_v4(bytes: &'a [u8], verified: bool) -> Result<Self, DropReason> {
        let fixed = bytes.first_chunk::<V4_HEADER>();
        let header = Ipv4Packet::new_unchecked(fixed.ok_or(DropReason::Malformed)?);
        let header_length = usize::from(header.header_len());
        let payload = bytes
            .get(header_length..usize::from(header.total_len()))
            .filter(|_| header_length >= V4_HEADER)
            .ok_or(DropReason::Malformed)?;
        if !verified && !Sum::default().with(&bytes[..header_length]).is_valid() {
            return Err(DropReason::Checksum);
        }
        if header.more_frags() || header.frag_offset() != 0 {
            return Err(DropReason::Unsupported);
        }
        if !is_possible_v4(header.src_addr(), header.dst_addr()) {
            return Err(DropReason::ImpossibleAddress);
        }
        Ok(Self {
            source: header.src_addr().into(),
            destination: header.dst_addr().into(),
            protocol: bytes[9],
            ttl: header.hop_limit(),
            tos: bytes[1],
            payload,
        })
    }

    #[inline(always)]
    pub(crate) fn parse_v6(bytes: &'a [u8]) -> Result<Self, DropReason> {
        let (fixed, rest) = bytes
            .split_first_chunk::<V6_HEADER>()
            .ok_or(DropReason::Malformed)?;
        let [first, second, _, _, high, low, protocol, ttl, ..] = *fixed;
        let payload = rest
            .get(..u16::from_be_bytes([high, low]).into())
            .ok_or(DropReason::Malformed)?;
        let (source, destination) = v6_addresses(fixed);
        if !is_possible_v6(source, destination) {
            return Err(DropReason::ImpossibleAddress);
        }
        Ok(Self {
            source: source.into(),
            destination: destination.into(),
            protocol,
            ttl,
            tos: first << 4 | second >> 4,
            payload,
        })
    }

    /// Whether the checksum of `transport`, a TCP segment or UDP datagram, is right.
    #[inline(always)]
    pub(crate) fn is_intact(&self, transport: &[u8]) -> bool {
        let (source, destination) = (&self.source, &self.destination);
        Sum::pseudo_header(source, destination, self.protocol, transport.len())
            .with(transport)
            .is_valid()
    }
}

/// A copy of a sound TCP or UDP packet, without padding and with its checksums filled in.
pub(crate) fn sealed(bytes: &[u8]) -> Result<Vec<u8>, DropReason> {
    let packet = Packet::parse_checked(bytes)?;
    let start = if packet.source.is_ipv4() {
        usize::from(bytes[0] & 0xf) * 4
    } else {
        V6_HEADER
    };
    let mut copy = [&bytes[..start], packet.payload].concat();
    let (header, transport) = copy.split_at_mut(start);
    if packet.source.is_ipv4() {
        fill_checksum(Sum::default(), header, 10);
    }
    let (field, length) = match packet.protocol {
        TCP => (16, transport.len()),
        _ => (6, u16::from_be_bytes([transport[4], transport[5]]).into()),
    };
    let sum = Sum::pseudo_header(&packet.source, &packet.destination, packet.protocol, length);
    fill_checksum(sum, &mut transport[..length], field);
    Ok(copy)
}

/// Of the two ways to write zero, this takes the one that UDP allows.
fn fill_checksum(start: Sum, bytes: &mut [u8], field: usize) {
    bytes[field..field + 2].fill(0);
    let checksum = Some(start.with(bytes).finish()).filter(|sum| *sum != [0; 2]);
    bytes[field..field + 2].copy_from_slice(&checksum.unwrap_or([0xff; 2]));
}

/// The source and the destination.
#[inline]
pub(crate) fn v6_addresses(header: &[u8; V6_HEADER]) -> (Ipv6Addr, Ipv6Addr) {
    let at = |offset: usize| core::array::from_fn::<u8, 16, _>(|index| header[offset + index]);
    (at(8).into(), at(24).into())
}

/// Linux refuses an IPv4 packet from the wire that claims to be the host's own.
#[inline(always)]
fn is_possible_v4(source: Ipv4Addr, destination: Ipv4Addr) -> bool {
    let is_ordinary = |address: Ipv4Addr| matches!(address.octets()[0], 1..=126 | 128..=223);
    source != destination
        && (is_ordinary(source) && is_ordinary(destination)
            || is_possible_if_unusual(source, destination))
}

fn is_possible_if_unusual(source: Ipv4Addr, destination: Ipv4Addr) -> bool {
    let is_local = |address: Ipv4Addr| address.is_loopback() || address.is_unspecified();
    // A host without an address may send from 0.0.0.0, but only to a group.
    let is_unconfigured = source.is_unspecified() && is_group(&destination.into());
    !is_group(&source.into()) && !is_local(destination) && (!is_local(source) || is_unconfigured)
}

fn is_possible_v6(source: Ipv6Addr, destination: Ipv6Addr) -> bool {
    let is_local = |address: Ipv6Addr| {
        address.is_loopback() || address.is_unspecified() || address.to_ipv4_mapped().is_some()
    };
    !source.is_multicast()
        && !is_local(destination)
        && (!is_local(source) || source.is_unspecified() && destination.is_multicast())
}

/// Whether `address` is a multicast group or the limited broadcast.
#[inline]
pub(crate) fn is_group(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_multicast() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_multicast(),
    }
}

/// Whether `address` means something only together with an interface.
#[inline]
pub(crate) fn is_scoped(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[inline]
pub(crate) fn header_length(address: &IpAddr) -> usize {
    match address {
        IpAddr::V4(_) => V4_HEADER,
        IpAddr::V6(_) => V6_HEADER,
    }
}

/// The IP header of a packet to send.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    source: IpAddr,
    destination: IpAddr,
    tos: u8,
    protocol: u8,
    ttl: u8,
    pub(crate) checksum_offload: bool,
    /// Lets routers fragment the packet, under this identification.
    pub(crate) fragment_id: Option<u16>,
}

impl Header {
    #[inline]
    pub(crate) fn new(route: &Route, path: Path, protocol: u8, ttl: u8) -> Self {
        Self {
            source: route.source,
            destination: route.destination,
            tos: route.tos,
            protocol,
            ttl,
            checksum_offload: path.checksum_offload,
            fragment_id: None,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        header_length(&self.destination)
    }

    /// Writes the header at the start of `packet`, which is as long as the whole packet.
    #[inline(always)]
    pub(crate) fn write(&self, packet: &mut [u8]) {
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                self.write_v4(source, destination, packet);
            }
            (source, IpAddr::V6(destination)) => self.write_v6(to_v6(source), destination, packet),
            (IpAddr::V6(_), IpAddr::V4(destination)) => {
                self.write_v4(Ipv4Addr::UNSPECIFIED, destination, packet);
            }
        }
    }

    #[inline(always)]
    fn write_v4(&self, source: Ipv4Addr, destination: Ipv4Addr, packet: &mut [u8]) {
        const DONT_FRAGMENT: u32 = 0x4000;
        let length = packet.len() as u16;
        // RFC 6864, section 4.1: a packet that cannot be fragmented needs no identification.
        let fragment = self
            .fragment_id
            .map_or(DONT_FRAGMENT, |id| u32::from(id) << 16);
        let header = &mut packet[..V4_HEADER];
        header[..2].copy_from_slice(&[0x45, self.tos]);
        header[2..4].copy_from_slice(&length.to_be_bytes());
        header[4..8].copy_from_slice(&fragment.to_be_bytes());
        header[8..12].copy_from_slice(&[self.ttl, self.protocol, 0, 0]);
        header[12..16].copy_from_slice(&source.octets());
        header[16..].copy_from_slice(&destination.octets());
        if !self.checksum_offload {
            let checksum = Sum::default().with(header).finish();
            header[10..12].copy_from_slice(&checksum);
        }
    }

    #[inline]
    fn write_v6(&self, source: Ipv6Addr, destination: Ipv6Addr, packet: &mut [u8]) {
        let length = (packet.len() - V6_HEADER) as u16;
        let header = &mut packet[..V6_HEADER];
        header[..4].copy_from_slice(&(6 << 28 | u32::from(self.tos) << 20).to_be_bytes());
        header[4..6].copy_from_slice(&length.to_be_bytes());
        header[6..8].copy_from_slice(&[self.protocol, self.ttl]);
        header[8..24].copy_from_slice(&source.octets());
        header[24..].copy_from_slice(&destination.octets());
    }

    /// The checksum of `transport`, whose own field is zero, unless the device computes it.
    #[inline]
    pub(crate) fn checksum(&self, transport: &[u8]) -> Option<[u8; 2]> {
        let (source, destination) = (&self.source, &self.destination);
        (!self.checksum_offload).then(|| {
            Sum::pseudo_header(source, destination, self.protocol, transport.len())
                .with(transport)
                .finish()
        })
    }
}

pub(crate) fn to_v6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}
