//! Where the kernel would send a packet.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv6Addr};

use libc::{
    AF_INET6, RTA_DST, RTA_GATEWAY, RTA_MARK, RTA_METRICS, RTA_OIF, RTA_PREFSRC, RTA_SRC,
    RTM_GETROUTE, RTM_GETRULE, RTN_BROADCAST, RTN_LOCAL, RTN_MULTICAST, RTN_UNICAST,
};
use netlink_packet_core::parse_ip;
use rustix::io::Errno;

use crate::metrics::{self, Metrics};
use crate::netlink::{Attributes, Message, Request, Socket, family};
use crate::transport::Transport;

/// The size of `struct rtmsg` and of `struct fib_rule_hdr`.
const HEADER: usize = 12;
const RTA_VIA: u16 = 18;
const RTA_ENCAP_TYPE: u16 = 21;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTM_F_FIB_MATCH: u32 = 0x2000;
const FRA_UID_RANGE: u16 = 20;
const FRA_IP_PROTO: u16 = 22;
const FRA_SPORT_RANGE: u16 = 23;
const FRA_DPORT_RANGE: u16 = 24;
const ECN_BITS: u8 = 0b11;

/// What policy routing may look at. IPv4-mapped addresses count as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    pub destination: IpAddr,
    pub source: Option<IpAddr>,
    pub interface: Option<u32>,
    pub tos: u8,
    pub mark: u32,
    pub ports: Option<Ports>,
}

/// What tells apart the flows between two addresses, for routing rules and multipath routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ports {
    pub transport: Transport,
    pub source: u16,
    pub destination: u16,
}

/// What the host's routing rules look at, beyond addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selectors {
    /// Or the protocol.
    pub ports: bool,
    pub user: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub kind: RouteKind,
    pub interface: u32,
    /// The query's source, or else the one that the kernel would choose.
    pub source: Option<IpAddr>,
    /// An IPv4 route may have an IPv6 gateway (RFC 8950).
    pub gateway: Option<IpAddr>,
    /// The route's metric or a learned path MTU. Otherwise the interface's holds.
    pub mtu: Option<u32>,
    pub metrics: Metrics,
}

/// A unicast route of any table that has metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TunedRoute {
    /// `None` if it has several next hops.
    pub interface: Option<u32>,
    pub metrics: Metrics,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RouteKind {
    Unicast,
    Local,
    Broadcast,
    Multicast,
    /// Encapsulation, or anything else that only the kernel can follow.
    Other,
}

impl RouteQuery {
    /// The query of an unbound socket with no options.
    pub fn to(destination: IpAddr) -> Self {
        Self {
            destination,
            source: None,
            interface: None,
            tos: 0,
            mark: 0,
            ports: None,
        }
    }
}

pub(crate) fn look_up(socket: &Socket, query: &RouteQuery, user: u32) -> Result<Route, Errno> {
    let route = socket.request_one(&request(query, user, 0)?, parse)?;
    Ok(Route {
        source: specified_source(query).or(route.source),
        ..route
    })
}

/// A group of next hops that is not spelled out has no interface either.
pub(crate) fn is_multipath(socket: &Socket, query: &RouteQuery, user: u32) -> Result<bool, Errno> {
    socket.request_one(&request(query, user, RTM_F_FIB_MATCH)?, |message| {
        let (_, attributes) = message.split::<HEADER>()?;
        Some(attributes.bytes(libc::RTA_MULTIPATH).is_some() || attributes.u32(RTA_OIF).is_none())
    })
}

fn specified_source(query: &RouteQuery) -> Option<IpAddr> {
    let source = query.source.map(|source| source.to_canonical());
    source.filter(|source| !source.is_unspecified())
}

fn request(query: &RouteQuery, user: u32, flags: u32) -> Result<Request, Errno> {
    // `connect` makes this swap itself, before it asks for a route.
    let destination = match query.destination.to_canonical() {
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        destination => destination,
    };
    let source = specified_source(query);
    if source.is_some_and(|source| family(source) != family(destination)) {
        return Err(Errno::AFNOSUPPORT);
    }
    let bits = if destination.is_ipv4() { 32 } else { 128 };
    let mut header = [0; HEADER];
    let source_bits = source.map_or(0, |_| bits);
    header[..4].copy_from_slice(&[
        family(destination),
        bits,
        source_bits,
        query.tos & !ECN_BITS,
    ]);
    header[8..].copy_from_slice(&flags.to_ne_bytes());
    let mut request = Request::question(RTM_GETROUTE, &header)
        .attribute(RTA_UID, &user.to_ne_bytes())
        .address(RTA_DST, destination)
        .attribute(RTA_MARK, &query.mark.to_ne_bytes());
    if let Some(source) = source {
        request = request.address(RTA_SRC, source);
    }
    if let Some(interface) = query.interface {
        request = request.attribute(RTA_OIF, &interface.to_ne_bytes());
    }
    if let Some(ports) = query.ports {
        request = request
            .attribute(RTA_IP_PROTO, &[ports.transport.number()])
            .attribute(RTA_SPORT, &ports.source.to_be_bytes())
            .attribute(RTA_DPORT, &ports.destination.to_be_bytes());
    }
    Ok(request)
}

pub(crate) fn selectors(socket: &Socket) -> Result<Selectors, Errno> {
    let mut found = Selectors::default();
    socket.request(&Request::dump(RTM_GETRULE, &[0; HEADER]), |message| {
        let (_, attributes) = message.split::<HEADER>()?;
        let has = |kind| attributes.bytes(kind).is_some();
        found.ports |= has(FRA_IP_PROTO) || has(FRA_SPORT_RANGE) || has(FRA_DPORT_RANGE);
        found.user |= has(FRA_UID_RANGE);
        None::<()>
    })?;
    Ok(found)
}

pub(crate) fn parse(message: Message<'_>) -> Option<Route> {
    let (header, attributes) = message.split::<HEADER>()?;
    let gateway = attributes
        .address(RTA_GATEWAY)
        .or_else(|| foreign_gateway(attributes));
    let kind = match header[7] {
        _ if attributes.bytes(RTA_ENCAP_TYPE).is_some() => RouteKind::Other,
        RTN_UNICAST => RouteKind::Unicast,
        RTN_LOCAL => RouteKind::Local,
        RTN_BROADCAST => RouteKind::Broadcast,
        RTN_MULTICAST => RouteKind::Multicast,
        _ => RouteKind::Other,
    };
    Some(Route {
        kind,
        interface: attributes.u32(RTA_OIF)?,
        source: attributes.address(RTA_PREFSRC),
        gateway,
        mtu: (attributes.nested(RTA_METRICS))
            .and_then(|it| it.u32(metrics::MTU))
            .filter(|&mtu| mtu != 0),
        metrics: metrics_of(header, attributes),
    })
}

fn metrics_of(header: &[u8; HEADER], attributes: Attributes<'_>) -> Metrics {
    let ipv6 = i32::from(header[0]) == AF_INET6;
    (attributes.nested(RTA_METRICS)).map_or_else(Metrics::default, |it| Metrics::parse(it, ipv6))
}

pub(crate) fn parse_tuned(message: Message<'_>) -> Option<TunedRoute> {
    let (header, attributes) = message.split::<HEADER>()?;
    let metrics = metrics_of(header, attributes);
    (header[7] == RTN_UNICAST && metrics != Metrics::default()).then(|| TunedRoute {
        interface: attributes.u32(RTA_OIF),
        metrics,
    })
}

/// A change that interrupts the dump is announced, so it need not start again.
pub(crate) fn list_tuned(socket: &Socket) -> Result<HashSet<TunedRoute>, Errno> {
    let (request, mut routes) = (Request::dump(RTM_GETROUTE, &[0; HEADER]), HashSet::new());
    let mut add = |message: Message<'_>| routes.extend(parse_tuned(message));
    socket.dump_within(&request, &mut { usize::MAX }, &mut add)?;
    Ok(routes)
}

/// `struct rtvia`: a two-byte family, then the address.
fn foreign_gateway(attributes: Attributes<'_>) -> Option<IpAddr> {
    parse_ip(attributes.bytes(RTA_VIA)?.get(2..)?).ok()
}
