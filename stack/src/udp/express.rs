//! The short way for an IPv4 datagram that is like the last: its headers are compared or copied as
//! bytes, and its payload need wait in no queue. Anything else takes the general way.

use super::send::{self, DatagramHeader};
use super::socket::Datagram;
use super::{HEADER, Udp};
use crate::arena::Key;
use crate::counters::Counters;
use crate::event::Readiness;
use crate::flow::Flow;
use crate::ip::{self, V4_HEADER};
use crate::predict::{self, Prediction, Signature, field, number};
use crate::stamp::Stamp;
use crate::wire::{Arrival, Route, Wire};
use core::net::{Ipv4Addr, SocketAddrV4};

const HEADERS: usize = V4_HEADER + HEADER;

#[inline(always)]
fn source(headers: &[u8; HEADERS]) -> SocketAddrV4 {
    let address = Ipv4Addr::from(field::<4, _>(headers, 12));
    SocketAddrV4::new(address, number(headers, V4_HEADER) as u16)
}

impl Udp {
    /// The socket alone has taken a datagram of this flow.
    #[inline(always)]
    pub(super) fn learn(&mut self, flow: &Flow, interface: u32, key: Key) {
        if let Some(signature) = Signature::of_flow(flow, interface) {
            self.predictions.learn(signature, key, self.changes);
        }
    }

    /// The only socket that takes the datagram, if that is predicted, with its headers and payload.
    #[inline(always)]
    fn predict<'a>(
        &self,
        packet: &'a [u8],
        arrival: Arrival,
    ) -> Option<(Key, &'a [u8; HEADERS], &'a [u8])> {
        let (headers, rest) = packet.split_first_chunk::<HEADERS>()?;
        let signature = Signature::of_packet(headers.first_chunk()?, ip::UDP, arrival)?;
        let key = self.predictions.get(signature, self.changes)?;
        let length = number(headers, V4_HEADER + 4);
        let payload = rest.get(..length.wrapping_sub(HEADER))?;
        (number(headers, 2) == V4_HEADER + length).then_some((key, headers, payload))
    }

    #[inline(always)]
    pub(crate) fn catch<'a>(
        &mut self,
        key: Key,
        packet: &'a [u8],
        arrival: Arrival,
        room: usize,
    ) -> Option<(SocketAddrV4, &'a [u8])> {
        let (_, headers, payload) = self.predict(packet, arrival).filter(|it| it.0 == key)?;
        // Closing a socket ends the era.
        let socket = &mut self.sockets[key];
        let is_next = payload.len() <= room
            && socket.next_length().is_none()
            && predict::is_intact(packet, arrival);
        is_next.then(|| {
            socket.received += 1;
            (source(headers), payload)
        })
    }

    #[inline(always)]
    pub(crate) fn handle_predicted(
        &mut self,
        arrived: &Stamp,
        packet: &[u8],
        arrival: Arrival,
        counters: &mut Counters,
    ) -> Prediction {
        let predicted = self.predict(packet, arrival);
        let Some((key, headers, payload)) =
            predicted.filter(|_| predict::is_intact(packet, arrival))
        else {
            return Prediction::Missed;
        };
        let datagram = Datagram {
            length: payload.len(),
            source: source(headers).into(),
            destination: field::<4, _>(headers, 16).into(),
            interface: arrival.interface,
            ttl: headers[8],
            tos: headers[1],
            arrived: *arrived,
            dropped: 0,
        };
        let socket = &mut self.sockets[key];
        match socket.enqueue(datagram, payload, counters) {
            true => Prediction::Readable(socket.token, Readiness::IN),
            false => Prediction::Taken,
        }
    }

    pub(crate) fn visit_predictions(&self, key: Key, visit: crate::Visit) {
        self.predictions.visit(key, visit);
    }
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
