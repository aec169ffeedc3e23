//! Sending a datagram. Whatever is out of the ordinary goes by the kernel socket, which then also
//! gives Linux's own error: loopback, broadcast, looped multicast, fragments, and mistakes.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use libc::{SOL_IP, SOL_IPV6, c_int};
use sidewire_control::Reason;
use sidewire_engine::{Copier, Engine, clock};
use sidewire_host::RouteQuery;
use sidewire_stack::{DatagramHeader, Readiness, Route, SendError, Wire};
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::ancillary::{self, PacketInfo};
use sidewire_sys::kernel;

use super::datagram::udp_ports;
use super::{Manager, Refusal, Socket, State};
use crate::message::Message;
use crate::outcome::Stop;
use crate::socket::kernel_half::memory_info;

/// How long a full device is waited for. The kernel's way would overtake the frames in it.
const LONGEST_WAIT: Duration = Duration::from_millis(2);
const UNUSUAL: c_int = libc::MSG_OOB | libc::MSG_DONTROUTE | MSG_PROBE;
const MSG_PROBE: c_int = 0x10;

/// Applies one item of ancillary data. `None` leaves the datagram to the kernel.
#[cold]
fn apply(
    (level, kind, data): (c_int, c_int, &[u8]),
    family: Family,
    query: &mut RouteQuery,
    header: &mut DatagramHeader,
) -> Option<()> {
    let byte = || u8::try_from(c_int::from_ne_bytes(data.try_into().ok()?)).ok();
    let ipv4 = query.destination.is_ipv4();
    let info = match (level, kind, ipv4) {
        (SOL_IP, libc::IP_PKTINFO, true) => PacketInfo::from_ipv4(data)?,
        (SOL_IPV6, libc::IPV6_PKTINFO, _) if family == Family::Ipv6 => PacketInfo::from_ipv6(data)?,
        (SOL_IP, libc::IP_TOS, true) | (SOL_IPV6, libc::IPV6_TCLASS, false) => {
            return byte().map(|tos| query.tos = tos);
        }
        (SOL_IP, libc::IP_TTL, true) | (SOL_IPV6, libc::IPV6_HOPLIMIT, false) => {
            return byte().filter(|&ttl| ttl > 0).map(|ttl| header.ttl = ttl);
        }
        _ => return None,
    };
    let source: Option<IpAddr> = address::specified(info.address);
    query.source = if ipv4 {
        source
    } else {
        source.or(query.source)
    };
    query.interface = Some(info.interface)
        .filter(|&index| index != 0)
        .or(query.interface);
    (info.address.is_ipv4() == ipv4).then_some(())
}

/// Why our half has not sent a datagram.
pub(crate) enum Unsent {
    Stop(Stop),
    /// It may, once [`Manager::bind_for`] has succeeded.
    NeedsPort(SocketAddr),
    /// It may, once [`Manager::find_route`] has.
    NeedsRoute(RouteQuery),
}

impl<T: Into<Stop>> From<T> for Unsent {
    fn from(stop: T) -> Self {
        Self::Stop(stop.into())
    }
}

impl Socket {
    #[inline]
    pub(crate) fn send_datagram(
        &mut self,
        engine: &mut Engine,
        message: &Message,
        flags: c_int,
    ) -> Result<usize, Unsent> {
        let destination = self.destination(message).ok_or(Stop::Kernel)?;
        if flags & UNUSUAL != 0 || message.is_faulty() {
            return Err(self.send_ahead_by_kernel().into());
        }
        let to_group = destination.ip().is_multicast();
        if to_group {
            self.multicast();
        }
        if self
            .datagram()
            .is_none_or(|it| it.claim.binding.address.port() == 0)
        {
            return Err(Unsent::NeedsPort(destination));
        }
        let Some((query, header)) = self.plan(engine, destination, message) else {
            return Err(self.send_ahead_by_kernel().into());
        };
        let mut route = self.route_of(engine, query)?;
        if to_group && self.must_loop(engine, &route) {
            return Err(Stop::Kernel.into());
        }
        // Only a packet of the kernel's can confirm a neighbour. A group has none.
        let confirms = flags & libc::MSG_CONFIRM != 0 && !to_group;
        // The kernel refuses a datagram for its length before it reports an earlier one's error.
        if confirms || message.length() > self.longest_payload(engine, &mut route) {
            self.take_error()?;
            return Err(self.send_ahead_by_kernel().into());
        } else if self.would_overtake_kernel() {
            return Err(self.error_or_kernel().into());
        }
        (self.check_datagram_errors(engine))
            .inspect_err(|&it| self.learn_from(engine, it.into()))?;
        let data = message.data()?;
        let mut give_up = None;
        loop {
            let result = (engine.stack).send_datagram(&mut route, header, data, &mut engine.links);
            engine.links.flush();
            match result {
                Ok(()) => break,
                Err(SendError::Busy)
                    if clock::now()
                        < *give_up.get_or_insert_with(|| clock::now() + LONGEST_WAIT) => {}
                Err(_) => return Err(self.send_ahead_by_kernel().into()),
            }
        }
        self.note_datagram_sent(engine);
        self.keep_template(engine, message, route, header);
        Ok(message.length())
    }

    /// The route, if it leaves by one of our links now.
    #[inline]
    fn route_of(&mut self, engine: &mut Engine, query: RouteQuery) -> Result<Route, Unsent> {
        let (datagram, links) = (self.datagram().ok_or(Stop::Kernel)?, &mut engine.links);
        let mut route = match datagram.route {
            Some((last, route)) if last == query && links.is_current(&route) => route,
            _ => match links.route(query) {
                Ok(route) if !links.routing().screens && links.serves(route.source) => {
                    datagram.route.insert((query, route)).1
                }
                Ok(_) | Err(Reason::NoDevice) => return Err(Unsent::NeedsRoute(query)),
                Err(_) => return Err(Stop::Kernel.into()),
            },
        };
        links
            .is_direct(&mut route)
            .then_some(route)
            .ok_or(Stop::Kernel.into())
    }

    /// For a datagram that the kernel has to send, although the next to that peer may be ours.
    #[cold]
    fn send_ahead_by_kernel(&mut self) -> Stop {
        if let Some(datagram) = self.datagram() {
            (datagram.is_behind_kernel, *datagram.repeat) = (true, None);
        }
        Stop::Kernel
    }

    /// A NIC serves the kernel's queue and ours in turn. A socket is charged for a datagram until
    /// the NIC has sent it.
    #[inline]
    fn would_overtake_kernel(&mut self) -> bool {
        let fd = self.file.fd();
        self.datagram().is_some_and(|it| {
            it.is_behind_kernel =
                it.is_behind_kernel && memory_info(fd, libc::SK_MEMINFO_WMEM_ALLOC) > 0;
            it.is_behind_kernel
        })
    }

    #[inline]
    fn longest_payload(&mut self, engine: &mut Engine, route: &mut Route) -> usize {
        let headers = if route.destination.is_ipv4() { 28 } else { 48 };
        let mtu = engine.links.path(route).mtu.min(u16::MAX.into());
        mtu.saturating_sub(headers)
    }

    #[inline]
    pub(super) fn note_datagram_sent(&mut self, engine: &mut Engine) {
        engine.now = clock::now();
        engine.note_traffic(true);
        // Linux announces room whenever a datagram has left, which an edge trigger shows.
        if self.file.is_in_a_set()
            && let Some(datagram) = self.datagram()
        {
            engine.stack.announce(datagram.token, Readiness::OUT);
        }
    }

    /// The frame in which [`Socket::send_datagram`] has just sent this message.
    pub(super) fn copy_datagram(
        &mut self,
        engine: &mut Engine,
        message: &Message,
    ) -> Option<Vec<u8>> {
        let (query, header) = self.plan(engine, self.destination(message)?, message)?;
        let mut route = self.route_of(engine, query).ok()?;
        let mut copier = Copier::new(&mut engine.links);
        engine
            .stack
            .copy_datagram(&mut route, header, message.data().ok()?, &mut copier);
        Some(copier.into_frame())
    }

    #[inline]
    fn destination(&self, message: &Message) -> Option<SocketAddr> {
        let destination = match message.name().ok()? {
            [] if message.header().msg_name.is_null() => self.datagram_peer()?,
            name if self.family == Family::Ipv4 && address::raw_family(name)? != libc::AF_INET => {
                return None;
            }
            name => address::parse(name)?,
        };
        let leaves = address::is_routable(destination.ip()) || destination.ip().is_multicast();
        (destination.port() != 0 && leaves).then_some(destination)
    }

    #[inline]
    fn plan(
        &self,
        engine: &mut Engine,
        destination: SocketAddr,
        message: &Message,
    ) -> Option<(RouteQuery, DatagramHeader)> {
        let State::Datagram(datagram) = &self.state else {
            return None;
        };
        let (binding, options) = (datagram.claim.binding, &self.options);
        if destination.is_ipv4() && binding.v6_only {
            return None;
        }
        let mut query = options
            .route_query(binding.address.ip(), destination.ip())
            .ok()?;
        query.ports = udp_ports(binding.address.port(), destination.port());
        let mut header = DatagramHeader {
            source_port: binding.address.port(),
            destination_port: destination.port(),
            ttl: match destination {
                _ if destination.ip().is_multicast() => self.aim_at_group(&mut query)?,
                SocketAddr::V4(_) => options
                    .tcp()
                    .ttl
                    .unwrap_or(engine.links.routing().default_ttl),
                SocketAddr::V6(_) => options
                    .tcp()
                    .hop_limit
                    .unwrap_or(engine.links.routing().default_hop_limit),
            },
            dont_fragment: (options.dont_fragment())
                .unwrap_or(!engine.links.routing().allows_fragments),
        };
        for item in ancillary::read(message.control().ok()?) {
            // It gives the datagram a priority too.
            if matches!(item, Some((SOL_IP, libc::IP_TOS, _)))
                && engine.links.routing().heeds_priority
            {
                return None;
            }
            apply(item?, self.family, &mut query, &mut header)?;
            if destination.ip().is_multicast() {
                self.aim_at_group(&mut query)?;
            }
        }
        Some((query, header))
    }
}

impl Manager<'_> {
    /// A socket without a port gets one at its first datagram.
    #[cold]
    pub(crate) fn bind_for(&mut self, destination: SocketAddr) -> Result<(), Refusal> {
        // It stays fresh, since it may yet join a group.
        let is_open_to_all = |it: &super::Socket| {
            it.unicast_obstacle == Some(Reason::ReuseAddress) && it.multicast.is_none()
        };
        if is_open_to_all(self.socket) {
            return Err(Stop::Kernel.into());
        }
        self.choose_datagram_socket(Some(destination))?;
        let (fd, family) = (self.socket.file.fd(), self.socket.family);
        let local = kernel::local_address(fd)?;
        let mut query = self
            .socket
            .options
            .route_query(local.ip(), destination.ip());
        if let Ok(query) = &mut query {
            query.ports = udp_ports(local.port(), destination.port());
            if destination.ip().is_multicast() {
                self.socket.aim_at_group(query).ok_or(Stop::Kernel)?;
            }
        }
        let route = query.and_then(|query| {
            self.join_network()
                .and_then(|()| self.slowly(|network, engine| network.route(engine, query)))
        });
        match route {
            Ok(_) => {}
            Err(Reason::Route(_) | Reason::NoRoute(_) | Reason::MixedFamilies) => {
                return Err(Stop::Kernel.into());
            }
            Err(reason) => return Err(Refusal::Decline(reason)),
        }
        if local.port() == 0 {
            kernel::bind(fd, Name::new(family, local).as_bytes()).map_err(|_| Stop::Kernel)?;
        }
        self.follow_kernel_names()?;
        match (&self.socket.state, self.socket.unicast_obstacle.clone()) {
            (State::Fresh, _) if is_open_to_all(self.socket) => Err(Stop::Kernel.into()),
            (State::Fresh, Some(reason)) => Err(Refusal::Decline(reason)),
            _ => Ok(()),
        }
    }

    /// For a datagram whose route needs a new link, or the firewall's verdict.
    pub(crate) fn find_route(&mut self, query: RouteQuery) -> Option<Route> {
        let (route, ports) = (
            self.slowly(|network, engine| network.route(engine, query))
                .ok()?,
            query.ports?,
        );
        if self.network.screens() && !self.may_send(&route, [ports.source, ports.destination]) {
            self.socket.send_ahead_by_kernel();
            return None;
        }
        self.socket.datagram()?.route = Some((query, route));
        Some(route)
    }
}
