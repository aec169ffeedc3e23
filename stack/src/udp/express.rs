//! The short way for an IPv4 datagram that is like the last: its headers are compared or copied as
//! bytes, and its payload waits in no queue. Anything else takes the general way.

use super::send::{self, DatagramHeader};
use super::{HEADER, Udp, parse};
use crate::arena::Key;
use crate::ip::{self, Packet, V4_HEADER};
use crate::wire::{Arrival, Route, Wire};
use core::net::{Ipv4Addr, SocketAddrV4};

const HEADERS: usize = V4_HEADER + HEADER;
/// Version 4, with no options.
const PLAIN_V4: u8 = 0x45;

/// A flow whose datagrams go to one socket and no other.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Expected {
    addresses: [u8; 8],
    ports: [u8; 4],
    interface: u32,
    /// [`Udp::changes`] when that was established. Any later change makes the comparison fail.
    changes: u64,
}

impl Udp {
    #[inline(always)]
    fn describe(&self, headers: &[u8; HEADERS], arrival: Arrival) -> Option<Expected> {
        let is_whole = number(headers, 6) & 0x3fff == 0;
        (headers[0] == PLAIN_V4 && headers[9] == ip::UDP && is_whole).then(|| Expected {
            addresses: field(headers, 12),
            ports: field(headers, V4_HEADER),
            interface: arrival.interface,
            changes: self.changes,
        })
    }

    #[inline(always)]
    pub(crate) fn catch<'a>(
        &mut self,
        key: Key,
        packet: &'a [u8],
        arrival: Arrival,
        room: usize,
    ) -> Option<(SocketAddrV4, &'a [u8])> {
        let (headers, rest) = packet.split_first_chunk::<HEADERS>()?;
        let found = self.describe(headers, arrival)?;
        let socket = self.sockets.get_mut(key)?;
        let length = number(headers, V4_HEADER + 4);
        let payload = rest.get(..length.wrapping_sub(HEADER))?;
        let is_next = found == socket.expected
            && payload.len() <= room
            && socket.next_length().is_none()
            && number(headers, 2) == V4_HEADER + length
            && (arrival.checksums_verified || is_intact(packet));
        is_next.then(|| {
            socket.received += 1;
            let address = Ipv4Addr::from(field::<4>(headers, 12));
            let port = number(headers, V4_HEADER) as u16;
            (SocketAddrV4::new(address, port), payload)
        })
    }

    #[inline(never)]
    pub(crate) fn expect(&mut self, key: Key, bytes: &[u8], arrival: Arrival) -> Option<()> {
        // Most packets that are for others leave its queue empty.
        self.sockets.get(key)?.next_length()?;
        let expected = self.describe(bytes.first_chunk()?, arrival)?;
        let (flow, _) = parse(&Packet::parse_v4(bytes, true).ok()?, true).ok()?;
        let is_sole_taker = if flow.local.is_multicast() {
            let (mut takers, mut last) = (0, None);
            self.groups.each_taker(&flow, arrival.interface, |taker| {
                if self.sockets[taker].fit(&flow, arrival.interface).is_some() {
                    (takers, last) = (takers + 1, Some(taker));
                }
            });
            (takers, last) == (1, Some(key))
        } else {
            !ip::is_group(&flow.local) && self.find(&flow, arrival.interface) == Some(key)
        };
        is_sole_taker.then(|| self.sockets[key].expected = expected)
    }
}

#[cold]
#[inline(never)]
fn is_intact(packet: &[u8]) -> bool {
    Packet::parse_v4(packet, false).is_ok_and(|packet| parse(&packet, false).is_ok())
}

#[inline(always)]
fn field<const N: usize>(headers: &[u8; HEADERS], offset: usize) -> [u8; N] {
    core::array::from_fn(|index| headers[offset + index])
}

#[inline(always)]
fn number(headers: &[u8; HEADERS], offset: usize) -> usize {
    u16::from_be_bytes(field(headers, offset)).into()
}

/// The headers for any number of IPv4 datagrams. They hold for as long as the route's path does.
#[derive(Clone, Copy)]
pub struct DatagramTemplate {
    route: Route,
    headers: [u8; HEADERS],
    ip: ip::Header,
    longest_payload: usize,
}

impl DatagramTemplate {
    pub fn new(mut route: Route, header: DatagramHeader, wire: &mut impl Wire) -> Option<Self> {
        let path = wire.path(&mut route);
        let mut ip = ip::Header::new(&route, path, ip::UDP, header.ttl);
        ip.fragment_id = (!header.dont_fragment).then_some(0);
        let longest_payload = path.mtu.min(ip::MAX_PACKET).checked_sub(HEADERS)?;
        (ip.len() == V4_HEADER).then(|| {
            let mut headers = [0; HEADERS];
            ip.write(&mut headers);
            send::write_datagram(header, &[], &mut headers[V4_HEADER..]);
            Self {
                route,
                headers,
                ip,
                longest_payload,
            }
        })
    }

    /// Says whether the datagram fits, and the wire took it.
    #[inline(always)]
    pub(crate) fn send(&self, fragment_id: u16, payload: &[u8], wire: &mut impl Wire) -> bool {
        payload.len() <= self.longest_payload
            && wire.send_prepared(
                &self.route,
                HEADERS + payload.len(),
                #[inline(always)]
                |packet| self.write(fragment_id, payload, packet),
            )
    }

    #[inline(always)]
    fn write(&self, fragment_id: u16, payload: &[u8], packet: &mut [u8]) {
        let length = packet.len() as u16;
        let (headers, rest) = packet.split_at_mut(HEADERS);
        headers.copy_from_slice(&self.headers);
        headers[2..4].copy_from_slice(&length.to_be_bytes());
        if self.ip.fragment_id.is_some() {
            headers[4..6].copy_from_slice(&fragment_id.to_be_bytes());
        }
        let length = length - V4_HEADER as u16;
        headers[V4_HEADER + 4..][..2].copy_from_slice(&length.to_be_bytes());
        rest.copy_from_slice(payload);
        if !self.ip.checksum_offload {
            seal(&self.ip, packet);
        }
    }
}

#[inline(never)]
fn seal(ip: &ip::Header, packet: &mut [u8]) {
    let (header, datagram) = packet.split_at_mut(V4_HEADER);
    header[10..12].fill(0);
    let checksum = crate::checksum::Sum::default().with(header).finish();
    header[10..12].copy_from_slice(&checksum);
    send::fill_checksum(ip, datagram);
}
