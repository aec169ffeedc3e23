//! Where the headers of an untagged Ethernet frame lie.

use std::net::IpAddr;
use std::ops::Range;

use crate::{Flow, Protocol};

pub(crate) const ETHERNET_HEADER: usize = 14;
/// The bytes before the type, or before a VLAN tag.
pub(crate) const MAC_ADDRESSES: usize = 12;
pub(crate) const VLAN_TAG: usize = 4;
/// Ethernet's shortest frame, without its check sequence.
pub(crate) const SHORTEST_FRAME: usize = 60;

pub(crate) const ETHER_TYPE_VLAN: u16 = 0x8100;
pub(crate) const ETHER_TYPE_IPV4: u16 = 0x0800;
pub(crate) const ETHER_TYPE_IPV6: u16 = 0x86dd;
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
pub const IPV6_FRAGMENT: u8 = 44;
/// Hop-by-hop options, routing, and destination options.
pub const IPV6_EXTENSIONS: [u8; 3] = [0, 43, 60];
/// In the flags and offset of IPv4, and of IPv6's fragment header.
pub const IPV4_OFFSET: u16 = 0x1fff;
pub const IPV4_MORE_FRAGMENTS: u16 = 0x2000;
pub const IPV6_OFFSET: u16 = 0xfff8;
pub(crate) const FRAGMENT_BITS: u16 = IPV4_MORE_FRAGMENTS | IPV4_OFFSET;

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) fn of_ether_type(ether_type: u16) -> Option<Self> {
        match ether_type {
            ETHER_TYPE_IPV4 => Some(Self::V4),
            ETHER_TYPE_IPV6 => Some(Self::V6),
            _ => None,
        }
    }

    pub(crate) fn ether_type(self) -> u16 {
        match self {
            Self::V4 => ETHER_TYPE_IPV4,
            Self::V6 => ETHER_TYPE_IPV6,
        }
    }

    /// Where the source address lies in the frame. The destination follows it.
    pub(crate) fn source(self) -> Range<usize> {
        match self {
            Self::V4 => 26..30,
            Self::V6 => 22..38,
        }
    }

    pub(crate) fn destination(self) -> Range<usize> {
        let source = self.source();
        source.end..source.end + source.len()
    }

    /// Where the frame names its transport protocol.
    pub(crate) fn protocol(self) -> usize {
        match self {
            Self::V4 => 23,
            Self::V6 => 20,
        }
    }
}

/// The layout of a frame that holds a whole IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Headers {
    pub(crate) family: Family,
    /// For IPv6 this may be an extension header.
    pub(crate) protocol: u8,
    pub(crate) fragment: bool,
    /// Where the IP header ends.
    pub(crate) transport: usize,
    /// Where the IP header says that the packet ends, which may be anywhere.
    pub(crate) end: usize,
}

impl Headers {
    #[inline]
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let family = Family::of_ether_type(read_u16(frame, 12)?)?;
        let version_and_length = usize::from(*frame.get(ETHERNET_HEADER)?);
        let (header, length, fragment) = match (family, version_and_length) {
            (Family::V4, 0x45..=0x4f) => (
                (version_and_length & 0xf) * 4,
                usize::from(read_u16(frame, 16)?),
                read_u16(frame, 20)? & FRAGMENT_BITS != 0,
            ),
            (Family::V6, 0x60..=0x6f) => {
                let payload = usize::from(read_u16(frame, 18)?);
                (IPV6_HEADER, IPV6_HEADER + payload, false)
            }
            _ => return None,
        };
        let transport = ETHERNET_HEADER + header.max(IPV4_HEADER);
        Some(Self {
            family,
            protocol: *frame.get(..transport)?.get(family.protocol())?,
            fragment,
            transport,
            end: ETHERNET_HEADER + length,
        })
    }

    /// The source and destination ports of unfragmented TCP or UDP.
    #[inline]
    pub(crate) fn ports(&self, frame: &[u8]) -> Option<[u16; 2]> {
        if self.fragment || !matches!(self.protocol, TCP | UDP) {
            return None;
        }
        let source = read_u16(frame, self.transport)?;
        Some([source, read_u16(frame, self.transport + 2)?])
    }
}

/// The connection that an incoming frame belongs to, if it is unfragmented TCP or UDP.
pub(crate) fn connection_of(frame: &[u8]) -> Option<Flow> {
    let headers = Headers::parse(frame)?;
    let [remote_port, local_port] = headers.ports(frame)?;
    let address = |bytes: Range<usize>| match headers.family {
        Family::V4 => <[u8; 4]>::try_from(frame.get(bytes)?)
            .ok()
            .map(IpAddr::from),
        Family::V6 => <[u8; 16]>::try_from(frame.get(bytes)?)
            .ok()
            .map(IpAddr::from),
    };
    Some(Flow {
        protocol: if headers.protocol == TCP {
            Protocol::Tcp
        } else {
            Protocol::Udp
        },
        local_address: address(headers.family.destination())?,
        local_port,
        remote: Some((address(headers.family.source())?, remote_port).into()),
    })
}

/// The big-endian number at `offset`.
#[inline]
pub(crate) fn read_u16(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Overwrites the bytes at `offset`, if they are all there.
#[inline]
pub(crate) fn write(bytes: &mut [u8], offset: usize, value: &[u8]) -> Option<()> {
    let field = bytes.get_mut(offset..offset + value.len())?;
    field.copy_from_slice(value);
    Some(())
}

/// The Ethernet address of a multicast group (RFC 1112 section 6.4, RFC 2464 section 7).
pub fn group_mac(address: IpAddr) -> Option<[u8; 6]> {
    address.is_multicast().then(|| match address {
        IpAddr::V4(address) => {
            let [_, b, c, d] = address.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(address) => {
            let [.., a, b, c, d] = address.octets();
            [0x33, 0x33, a, b, c, d]
        }
    })
}
