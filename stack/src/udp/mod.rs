//! UDP: finds the sockets that a datagram is for.

pub(crate) mod express;
pub(crate) mod groups;
pub(crate) mod intact;
mod queue;
pub(crate) mod send;
pub(crate) mod socket;

use crate::arena::{Arena, Key};
use crate::binding::{self, Binding, PortTable};
use crate::counters::{Counters, DropReason};
use crate::event::{Events, Token};
use crate::flow::{self, Flow, FlowTable};
use crate::ip::{self, Packet};
use crate::predict::Predictions;
use crate::stamp::Stamp;
use crate::wire::Arrival;
use core::net::SocketAddr;
use groups::{Groups, Subscriptions};
use smoltcp::wire::UdpPacket;
use socket::{Datagram, Socket};

const HEADER: usize = 8;

pub(crate) struct Udp {
    sockets: Arena<Socket>,
    /// Connected sockets, of which a server may have thousands on one port.
    flows: FlowTable<Key>,
    /// All the others.
    ports: PortTable,
    groups: Groups,
    /// The socket that took the last datagram, and that datagram's flow and interface.
    last: Option<(Key, Flow, u32)>,
    predictions: Predictions,
    /// Counts the changes in which sockets take what. It is the era of the predictions.
    changes: u64,
}

/// A socket that is in no stack's tables.
pub(crate) struct Detached {
    socket: Socket,
    subscriptions: Subscriptions,
}

impl Udp {
    pub(crate) fn new(secret: &[u8; 16]) -> Self {
        Self {
            sockets: Arena::new(),
            flows: FlowTable::new(secret),
            ports: PortTable::default(),
            groups: Groups::default(),
            last: None,
            predictions: Predictions::new(),
            changes: 1,
        }
    }

    pub(crate) fn bind(&mut self, binding: Binding, buffer: usize, token: Token) -> Key {
        let key = self.sockets.insert(Socket::new(binding, buffer, token));
        self.list(key);
        key
    }

    pub(crate) fn rebind(&mut self, key: Key, binding: Binding, peer: Option<SocketAddr>) {
        if let Some(old) = self.address_of(key) {
            if old.port() != binding.address.port() {
                self.groups.take(key);
            }
            self.unlist(key);
            self.sockets[key].binding = binding;
            self.sockets[key].peer = peer;
            self.list(key);
        }
    }

    #[inline]
    pub(crate) fn socket(&self, key: Key) -> Option<&Socket> {
        self.sockets.get(key)
    }

    #[inline]
    pub(crate) fn socket_mut(&mut self, key: Key) -> Option<&mut Socket> {
        self.sockets.get_mut(key)
    }

    pub(crate) fn address_of(&self, key: Key) -> Option<SocketAddr> {
        self.sockets.get(key).map(|socket| socket.binding.address)
    }

    pub(crate) fn close(&mut self, key: Key) -> Option<Token> {
        self.detach(key).map(|(_, token)| token)
    }

    pub(crate) fn detach(&mut self, key: Key) -> Option<(Detached, Token)> {
        self.sockets.get(key)?;
        let subscriptions = self.groups.take(key);
        self.unlist(key);
        let socket = self.sockets.remove(key)?;
        let token = socket.token;
        Some((
            Detached {
                socket,
                subscriptions,
            },
            token,
        ))
    }

    pub(crate) fn attach(&mut self, detached: Detached) -> Key {
        let key = self.sockets.insert(detached.socket);
        self.groups.put(key, detached.subscriptions);
        self.list(key);
        key
    }

    pub(crate) fn groups_mut(&mut self) -> &mut Groups {
        self.note_change();
        &mut self.groups
    }

    pub(crate) fn note_change(&mut self) {
        self.last = None;
        self.changes += 1;
    }

    fn list(&mut self, key: Key) {
        self.note_change();
        let socket = &self.sockets[key];
        let Some(flow) = socket.flow() else {
            return self.ports.insert(socket.binding.address.port(), key);
        };
        if let Some(older) = self.flows.get(&flow) {
            self.ports.insert(flow.local_port, older);
        }
        self.flows.insert(flow, key);
    }

    fn unlist(&mut self, key: Key) {
        self.note_change();
        let socket = &self.sockets[key];
        match socket.flow() {
            Some(flow) if self.flows.get(&flow) == Some(key) => self.flows.remove(&flow),
            _ => self.ports.remove(socket.binding.address.port(), key),
        }
    }

    #[inline(always)]
    pub(crate) fn handle_packet(
        &mut self,
        arrived: Stamp,
        packet: &Packet<'_>,
        arrival: Arrival,
        events: &mut Events,
        counters: &mut Counters,
    ) -> Result<(), DropReason> {
        let (flow, payload) = parse(packet, arrival.checksums_verified)?;
        let datagram = Datagram {
            length: payload.len(),
            source: flow::endpoint(flow.remote, flow.remote_port, arrival.interface),
            destination: flow.local,
            interface: arrival.interface,
            ttl: packet.ttl,
            tos: packet.tos,
            arrived,
            dropped: 0,
        };
        if ip::is_group(&flow.local) {
            return self.deliver_to_all(&flow, datagram, payload, events, counters);
        }
        let key = (self.find(&flow, arrival.interface)).ok_or(DropReason::NoSocket)?;
        self.learn(&flow, arrival.interface, key);
        self.sockets[key].deliver(datagram, payload, events, counters);
        Ok(())
    }

    #[inline(always)]
    fn find(&mut self, flow: &Flow, interface: u32) -> Option<Key> {
        match &self.last {
            Some((key, last, at)) if last == flow && *at == interface => Some(*key),
            _ => self.look_up(*flow, interface),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, flow: Flow, interface: u32) -> Option<Key> {
        let flow = &flow;
        let key = self.flows.get(flow).or_else(|| {
            binding::choose(self.ports.get(flow.local_port), |key| {
                self.sockets[key].fit(flow, interface)
            })
        })?;
        self.last = Some((key, *flow, interface));
        Some(key)
    }

    fn deliver_to_all(
        &mut self,
        flow: &Flow,
        datagram: Datagram,
        payload: &[u8],
        events: &mut Events,
        counters: &mut Counters,
    ) -> Result<(), DropReason> {
        let (mut takers, mut last) = (0, Key::NONE);
        let offer = |key| {
            let socket = &mut self.sockets[key];
            if socket.fit(flow, datagram.interface).is_some() {
                socket.deliver(datagram, payload, events, counters);
                (takers, last) = (takers + 1, key);
            }
        };
        if flow.local.is_multicast() {
            self.groups.each_taker(flow, datagram.interface, offer);
            if takers == 1 {
                self.learn(flow, datagram.interface, last);
            }
        } else {
            let on_port = self.ports.get(flow.local_port);
            on_port.iter().copied().for_each(offer);
        }
        (takers > 0).then_some(()).ok_or(DropReason::NoSocket)
    }
}

#[inline(always)]
fn parse<'a>(packet: &Packet<'a>, verified: bool) -> Result<(Flow, &'a [u8]), DropReason> {
    let fixed = packet.payload.first_chunk::<HEADER>();
    let header = UdpPacket::new_unchecked(fixed.ok_or(DropReason::Malformed)?);
    let length = usize::from(header.len());
    let payload = packet.payload.get(HEADER..length);
    let payload = payload.ok_or(DropReason::Malformed)?;
    // Only IPv4 lets a sender leave the checksum out (RFC 8200, section 8.1).
    let intact = match header.checksum() {
        0 => verified || packet.source.is_ipv4(),
        _ => verified || packet.is_intact(&packet.payload[..length]),
    };
    if !intact {
        return Err(DropReason::Checksum);
    }
    let flow = Flow {
        local_port: header.dst_port(),
        remote_port: header.src_port(),
        local: packet.destination,
        remote: packet.source,
    };
    Ok((flow, payload))
}
