//! What a flow matches: a value and a mask over the fields of a frame's headers.

use std::mem::offset_of;
use std::ops::{BitAnd, Range};

use rdma_sys::ibv_flow_spec_type::{
    IBV_FLOW_SPEC_ETH, IBV_FLOW_SPEC_IPV4, IBV_FLOW_SPEC_IPV4_EXT, IBV_FLOW_SPEC_IPV6,
    IBV_FLOW_SPEC_TCP, IBV_FLOW_SPEC_UDP,
};
use rdma_sys::{
    ibv_flow_eth_filter as Ethernet, ibv_flow_ipv4_ext_filter as Ipv4Extended,
    ibv_flow_ipv4_filter as Ipv4, ibv_flow_ipv6_filter as Ipv6, ibv_flow_spec_eth,
    ibv_flow_spec_ipv4, ibv_flow_spec_ipv4_ext, ibv_flow_spec_ipv6, ibv_flow_spec_tcp_udp,
    ibv_flow_tcp_udp_filter as Ports,
};
use rustix::io::Errno;

use crate::headers::{ETHERNET_HEADER, Family, Headers, TCP, UDP, group_mac, read_u16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    DestinationMac,
    SourceMac,
    EtherType,
    /// Zero in a fragment, so that no fragment matches a port.
    Protocol,
    SourceAddress,
    DestinationAddress,
    SourcePort,
    DestinationPort,
}

impl Field {
    /// Where it lies in a `Key`. An IPv4 address is the first 4 bytes of its field.
    pub(super) const fn range(self) -> Range<usize> {
        match self {
            Self::DestinationMac => 0..6,
            Self::SourceMac => 6..12,
            Self::EtherType => 12..14,
            Self::Protocol => 14..15,
            Self::SourceAddress => 16..32,
            Self::DestinationAddress => 32..48,
            Self::SourcePort => 48..50,
            Self::DestinationPort => 50..52,
        }
    }
}

/// As a flow's destination, this stands for the interface's own address, whatever that is when a
/// frame arrives. An mlx5 has nothing like it.
pub(super) const OWN_MAC: [u8; 6] = [0; 6];

/// Every `Field`, in network byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(align(8))]
pub(super) struct Key([u8; Key::LENGTH]);

impl Key {
    pub(super) const LENGTH: usize = 56;
    pub(super) const ZERO: Self = Self([0; Self::LENGTH]);

    /// The fields that a frame lacks are zero.
    #[inline]
    pub(super) fn of(frame: &[u8], headers: Option<&Headers>) -> Option<Self> {
        let mut key = Self::ZERO;
        key.0[..ETHERNET_HEADER].copy_from_slice(frame.get(..ETHERNET_HEADER)?);
        let Some(headers) = headers else {
            return Some(key);
        };
        // Two arms, so that each copies a constant length.
        match headers.family {
            Family::V4 => key.set_addresses(frame, Family::V4)?,
            Family::V6 => key.set_addresses(frame, Family::V6)?,
        }
        if let Some([source, destination]) = headers.ports(frame) {
            key.set(Field::Protocol, &[headers.protocol]);
            key.set(Field::SourcePort, &source.to_be_bytes());
            key.set(Field::DestinationPort, &destination.to_be_bytes());
        }
        Some(key)
    }

    #[inline(always)]
    fn set_addresses(&mut self, frame: &[u8], family: Family) -> Option<()> {
        self.set(Field::SourceAddress, frame.get(family.source())?);
        self.set(Field::DestinationAddress, frame.get(family.destination())?);
        Some(())
    }

    pub(super) fn bytes(&self) -> &[u8; Self::LENGTH] {
        &self.0
    }

    pub(super) fn get(&self, field: Field) -> &[u8] {
        &self.0[field.range()]
    }

    #[inline(always)]
    pub(super) fn set(&mut self, field: Field, value: &[u8]) {
        for (byte, new) in self.0[field.range()].iter_mut().zip(value) {
            *byte = *new;
        }
    }

    /// Whether a mask covers the field.
    pub(super) fn has(&self, field: Field) -> bool {
        self.get(field).iter().any(|&byte| byte != 0)
    }

    pub(super) fn family(&self) -> Option<Family> {
        Family::of_ether_type(read_u16(self.get(Field::EtherType), 0)?)
    }
}

impl BitAnd<&Key> for &Key {
    type Output = Key;

    #[inline]
    fn bitand(self, mask: &Key) -> Key {
        Key(std::array::from_fn(|index| self.0[index] & mask.0[index]))
    }
}

/// The value is zero wherever the mask is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub(super) value: Key,
    pub(super) mask: Key,
}

/// What every specification starts with: its type, its size and 2 bytes of padding.
pub(super) const SPECIFICATION_HEADER: usize = 6;

impl Pattern {
    pub(super) const ANYTHING: Self = Self {
        value: Key::ZERO,
        mask: Key::ZERO,
    };

    /// The size of a specification of this type.
    pub(super) fn size_of(kind: u32) -> Result<usize, Errno> {
        match kind {
            IBV_FLOW_SPEC_ETH => Ok(size_of::<ibv_flow_spec_eth>()),
            IBV_FLOW_SPEC_IPV4 => Ok(size_of::<ibv_flow_spec_ipv4>()),
            IBV_FLOW_SPEC_IPV4_EXT => Ok(size_of::<ibv_flow_spec_ipv4_ext>()),
            IBV_FLOW_SPEC_IPV6 => Ok(size_of::<ibv_flow_spec_ipv6>()),
            IBV_FLOW_SPEC_TCP | IBV_FLOW_SPEC_UDP => Ok(size_of::<ibv_flow_spec_tcp_udp>()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Narrows the pattern by one specification, of the size that `size_of` gives.
    pub(super) fn add(&mut self, kind: u32, specification: &[u8]) -> Result<(), Errno> {
        match kind {
            IBV_FLOW_SPEC_ETH => self.add_filter::<Ethernet>(
                specification,
                &[
                    (Field::DestinationMac, offset_of!(Ethernet, dst_mac), 6),
                    (Field::SourceMac, offset_of!(Ethernet, src_mac), 6),
                    (Field::EtherType, offset_of!(Ethernet, ether_type), 2),
                ],
            ),
            IBV_FLOW_SPEC_IPV4 => self.add_addresses::<Ipv4>(
                specification,
                Family::V4,
                [offset_of!(Ipv4, src_ip), offset_of!(Ipv4, dst_ip)],
            ),
            IBV_FLOW_SPEC_IPV4_EXT => self.add_addresses::<Ipv4Extended>(
                specification,
                Family::V4,
                [
                    offset_of!(Ipv4Extended, src_ip),
                    offset_of!(Ipv4Extended, dst_ip),
                ],
            ),
            IBV_FLOW_SPEC_IPV6 => self.add_addresses::<Ipv6>(
                specification,
                Family::V6,
                [offset_of!(Ipv6, src_ip), offset_of!(Ipv6, dst_ip)],
            ),
            IBV_FLOW_SPEC_TCP => self.add_ports(specification, TCP),
            IBV_FLOW_SPEC_UDP => self.add_ports(specification, UDP),
            _ => Err(Errno::INVAL),
        }
    }

    pub(super) fn is_for_own_mac(&self) -> bool {
        self.mask.has(Field::DestinationMac) && self.value.get(Field::DestinationMac) == OWN_MAC
    }

    pub(super) fn is_for_a_group(&self) -> bool {
        self.value.get(Field::DestinationMac)[0] & 1 != 0
    }

    /// Where its frames are sent, if its destination address is a group's.
    pub(super) fn group_mac(&self) -> Option<[u8; 6]> {
        let address = self.value.get(Field::DestinationAddress);
        group_mac(match self.value.family()? {
            Family::V4 => (*address.first_chunk::<4>()?).into(),
            Family::V6 => (*address.first_chunk::<16>()?).into(),
        })
    }

    pub(super) fn names_a_remote_end(&self) -> bool {
        self.mask.has(Field::SourceAddress) || self.mask.has(Field::SourcePort)
    }

    pub(super) fn destination_port(&self) -> Option<u16> {
        read_u16(self.value.get(Field::DestinationPort), 0)
            .filter(|_| self.mask.has(Field::DestinationPort))
    }

    fn add_addresses<Filter>(
        &mut self,
        specification: &[u8],
        family: Family,
        [source, destination]: [usize; 2],
    ) -> Result<(), Errno> {
        let length = family.source().len();
        self.require(Field::EtherType, &family.ether_type().to_be_bytes())?;
        self.add_filter::<Filter>(
            specification,
            &[
                (Field::SourceAddress, source, length),
                (Field::DestinationAddress, destination, length),
            ],
        )
    }

    fn add_ports(&mut self, specification: &[u8], protocol: u8) -> Result<(), Errno> {
        self.require(Field::Protocol, &[protocol])?;
        self.add_filter::<Ports>(
            specification,
            &[
                (Field::SourcePort, offset_of!(Ports, src_port), 2),
                (Field::DestinationPort, offset_of!(Ports, dst_port), 2),
            ],
        )
    }

    /// A specification holds two filters, the value and then the mask. `fields`
    /// gives the offset and length of those that softnic can match.
    fn add_filter<Filter>(
        &mut self,
        specification: &[u8],
        fields: &[(Field, usize, usize)],
    ) -> Result<(), Errno> {
        let filters =
            specification.get(SPECIFICATION_HEADER.next_multiple_of(align_of::<Filter>())..);
        let (value, mask) = filters
            .and_then(|both| both.split_at_checked(size_of::<Filter>()))
            .ok_or(Errno::INVAL)?;
        let mut unknown = mask
            .get(..size_of::<Filter>())
            .ok_or(Errno::INVAL)?
            .to_vec();
        for &(field, offset, length) in fields {
            let mask = &mut unknown[offset..offset + length];
            if mask.iter().all(|&byte| byte == 0xff) {
                self.require(field, &value[offset..offset + length])?;
                mask.fill(0);
            }
        }
        match unknown.iter().all(|&byte| byte == 0) {
            true => Ok(()),
            false => Err(Errno::OPNOTSUPP),
        }
    }

    fn require(&mut self, field: Field, value: &[u8]) -> Result<(), Errno> {
        if self.mask.has(field) && !self.value.get(field).starts_with(value) {
            return Err(Errno::INVAL);
        }
        self.value.set(field, value);
        self.mask.set(field, &[0xff; 16][..value.len()]);
        Ok(())
    }
}
