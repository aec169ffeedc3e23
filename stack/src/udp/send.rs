//! Writes a datagram straight to the wire.

use super::HEADER;
use crate::wire::{Busy, Route, Wire};
use crate::{ip, vectored};
use std::io::IoSlice;

/// The fields of a datagram that its route does not give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramHeader {
    pub source_port: u16,
    pub destination_port: u16,
    pub ttl: u8,
    pub dont_fragment: bool,
}

/// Why a datagram was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    #[error("the transmit queue is full")]
    Busy,
    #[error("the datagram does not fit in one packet")]
    TooLong,
}

/// `fragment_id` is used only if the header allows fragments.
#[inline(always)]
pub(crate) fn send(
    route: &mut Route,
    header: DatagramHeader,
    fragment_id: u16,
    data: &[IoSlice<'_>],
    wire: &mut impl Wire,
) -> Result<(), SendError> {
    let path = wire.path(route);
    let mut ip = ip::Header::new(route, path, ip::UDP, header.ttl);
    ip.fragment_id = (!header.dont_fragment).then_some(fragment_id);
    let length = vectored::total_length(data).saturating_add(ip.len() + HEADER);
    if length > path.mtu.min(ip::MAX_PACKET) {
        return Err(SendError::TooLong);
    }
    let write = |packet: &mut [u8]| {
        ip.write(packet);
        let datagram = &mut packet[ip.len()..];
        write_datagram(header, data, datagram);
        fill_checksum(&ip, datagram);
    };
    wire.send(route, length, write)
        .map_err(|Busy| SendError::Busy)
}

#[inline(always)]
pub(super) fn fill_checksum(ip: &ip::Header, datagram: &mut [u8]) {
    let checksum = match ip.checksum(datagram) {
        None => return,
        // RFC 768: zero means that there is no checksum.
        Some([0, 0]) => [0xff; 2],
        Some(checksum) => checksum,
    };
    datagram[6..HEADER].copy_from_slice(&checksum);
}

#[inline]
pub(super) fn write_datagram(header: DatagramHeader, data: &[IoSlice<'_>], datagram: &mut [u8]) {
    let length = datagram.len() as u16;
    let (fixed, mut rest) = datagram.split_at_mut(HEADER);
    fixed[..2].copy_from_slice(&header.source_port.to_be_bytes());
    fixed[2..4].copy_from_slice(&header.destination_port.to_be_bytes());
    fixed[4..6].copy_from_slice(&length.to_be_bytes());
    fixed[6..].fill(0);
    for slice in data {
        let (room, later) = rest.split_at_mut(slice.len());
        room.copy_from_slice(slice);
        rest = later;
    }
}
