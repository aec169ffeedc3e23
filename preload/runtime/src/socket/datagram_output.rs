//! Sending a datagram. Whatever is out of the ordinary goes by the kernel socket, which then also
//! gives Linux's own error: loopback, broadcast, looped multicast, fragments, and mistakes.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use libc::{SOL_IP, SOL_IPV6, c_int};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_host::RouteQuery;
use sidewire_stack::{DatagramHeader, Route, SendError, Wire};
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::ancillary::{self, PacketInfo};
use sidewire_sys::kernel;

use super::Role;
use super::datagram::udp_ports;
use super::overlap::memory_info;
use crate::clock;
use crate::message::Message;
use crate::network::Copier;
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::table::SocketKey;

/// How long a full device is waited for. The kernel's way would overtake the frames in it.
const LONGEST_WAIT: Duration = Duration::from_millis(2);
const UNUSUAL: c_int = libc::MSG_OOB | libc::MSG_DONTROUTE | MSG_PROBE;
const MSG_PROBE: c_int = 0x10;

impl Runtime {
    #[inline]
    pub(crate) fn send_datagram(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        if flags & libc::MSG_MORE != 0 {
            return Err(self.decline(key, Reason::Feature("MSG_MORE")));
        }
        let destination = self.destination(key, message).ok_or(Stop::Kernel)?;
        if flags & UNUSUAL != 0 || message.is_faulty() {
            return Err(self.send_ahead_by_kernel(key));
        }
        let to_group = destination.ip().is_multicast();
        if to_group {
            self.sockets[key].multicast();
        }
        if !matches!(&self.sockets[key].role, Role::Datagram(datagram) if datagram.claim.binding.address.port() != 0)
        {
            self.bind_for(key, destination)?;
        }
        let Some((query, header)) = self.plan(key, destination, message) else {
            return Err(self.send_ahead_by_kernel(key));
        };
        let mut route = self.route_of(key, query).ok_or(Stop::Kernel)?;
        if to_group && self.must_loop(key, &route) {
            return Err(Stop::Kernel);
        }
        // Only a packet of the kernel's can confirm a neighbour. A group has none.
        let confirms = flags & libc::MSG_CONFIRM != 0 && !to_group;
        // The kernel refuses a datagram for its length before it reports an earlier one's error.
        if confirms || message.length > self.longest_payload(&mut route) {
            self.sockets[key].take_error()?;
            return Err(self.send_ahead_by_kernel(key));
        } else if self.would_overtake_kernel(key) {
            self.sockets[key].take_error()?;
            return Err(Stop::Kernel);
        }
        self.check_datagram_errors(key)
            .inspect_err(|&errno| self.learn_from(errno.into()))?;
        let data = message.data()?;
        let mut give_up = None;
        loop {
            let result = self
                .stack
                .send_datagram(&mut route, header, data, &mut self.network);
            self.network.flush();
            match result {
                Ok(()) => break,
                Err(SendError::Busy)
                    if clock::now()
                        < *give_up.get_or_insert_with(|| clock::now() + LONGEST_WAIT) => {}
                Err(SendError::Busy | SendError::TooLong) => {
                    return Err(self.send_ahead_by_kernel(key));
                }
            }
        }
        self.note_datagram_sent();
        self.keep_template(key, message, route, header);
        Ok(message.length)
    }

    /// For a datagram that the kernel has to send, although the next to that peer may be ours.
    #[cold]
    fn send_ahead_by_kernel(&mut self, key: SocketKey) -> Stop {
        if let Some(datagram) = self.sockets[key].datagram() {
            (datagram.is_behind_kernel, *datagram.repeat) = (true, None);
        }
        Stop::Kernel
    }

    /// A NIC serves the kernel's queue and ours in turn. A socket is charged for a datagram until
    /// the NIC has sent it.
    #[inline]
    fn would_overtake_kernel(&mut self, key: SocketKey) -> bool {
        let fd = self.sockets[key].file.fd();
        self.sockets[key].datagram().is_some_and(|it| {
            it.is_behind_kernel =
                it.is_behind_kernel && memory_info(fd, libc::SK_MEMINFO_WMEM_ALLOC) > 0;
            it.is_behind_kernel
        })
    }

    #[inline]
    fn longest_payload(&mut self, route: &mut Route) -> usize {
        let headers = if route.destination.is_ipv4() { 28 } else { 48 };
        let mtu = self.network.path(route).mtu.min(u16::MAX.into());
        mtu.saturating_sub(headers)
    }

    #[inline]
    pub(super) fn note_datagram_sent(&mut self) {
        self.now = clock::now();
        self.traffic = true;
    }

    /// The frame in which [`Runtime::send_datagram`] has just sent this message.
    pub(super) fn copy_datagram(&mut self, key: SocketKey, message: &Message) -> Option<Vec<u8>> {
        let (query, header) = self.plan(key, self.destination(key, message)?, message)?;
        let mut route = self.route_of(key, query)?;
        let mut copier = Copier::new(&mut self.network);
        self.stack
            .copy_datagram(&mut route, header, message.data().ok()?, &mut copier);
        Some(copier.frame)
    }

    /// A program that is told of a smaller path MTU must find it in force at its next send, even
    /// if the service thread has not yet seen the ICMP message.
    #[cold]
    pub(super) fn learn_from(&mut self, error: Stop) {
        if error == Errno::MSGSIZE.into() {
            self.follow_host();
        }
    }

    #[inline]
    fn destination(&self, key: SocketKey, message: &Message) -> Option<SocketAddr> {
        let destination = match message.name().ok()? {
            [] if message.header.msg_name.is_null() => self.datagram_peer(key)?,
            name if self.sockets[key].family == Family::Ipv4
                && address::raw_family(name)? != libc::AF_INET =>
            {
                return None;
            }
            name => address::parse(name)?,
        };
        let leaves = address::is_routable(destination.ip()) || destination.ip().is_multicast();
        (destination.port() != 0 && leaves).then_some(destination)
    }

    /// A socket without a port gets one at its first datagram.
    #[cold]
    fn bind_for(&mut self, key: SocketKey, destination: SocketAddr) -> Outcome<()> {
        // It stays fresh, since it may yet join a group.
        let is_open_to_all = |it: &super::Socket| {
            it.unicast_obstacle == Some(Reason::ReuseAddress) && it.multicast.is_none()
        };
        if is_open_to_all(&self.sockets[key]) {
            return Err(Stop::Kernel);
        }
        self.choose_datagram_socket(key, Some(destination))?;
        let socket = &self.sockets[key];
        let (fd, family) = (socket.file.fd(), socket.family);
        let local = kernel::local_address(fd)?;
        let mut query = socket.options.route_query(local.ip(), destination.ip());
        if let Ok(query) = &mut query {
            query.ports = udp_ports(local.port(), destination.port());
            if destination.ip().is_multicast() {
                socket.aim_at_group(query).ok_or(Stop::Kernel)?;
            }
        }
        let route = query.and_then(|query| {
            self.join_network(fd)
                .and_then(|()| self.network.route(query))
        });
        match route {
            Ok(_) => {}
            Err(Reason::Route(_) | Reason::NoRoute(_) | Reason::MixedFamilies) => {
                return Err(Stop::Kernel);
            }
            Err(reason) => return Err(self.decline(key, reason)),
        }
        if local.port() == 0 {
            kernel::bind(fd, Name::new(family, local).as_bytes()).map_err(|_| Stop::Kernel)?;
        }
        self.follow_kernel_names(key)?;
        let socket = &self.sockets[key];
        match (&socket.role, socket.unicast_obstacle.clone()) {
            (Role::Fresh, _) if is_open_to_all(socket) => Err(Stop::Kernel),
            (Role::Fresh, Some(reason)) => Err(self.decline(key, reason)),
            _ => Ok(()),
        }
    }

    #[inline]
    fn plan(
        &self,
        key: SocketKey,
        destination: SocketAddr,
        message: &Message,
    ) -> Option<(RouteQuery, DatagramHeader)> {
        let socket = &self.sockets[key];
        let Role::Datagram(datagram) = &socket.role else {
            return None;
        };
        let (binding, options) = (datagram.claim.binding, &socket.options);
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
                _ if destination.ip().is_multicast() => socket.aim_at_group(&mut query)?,
                SocketAddr::V4(_) => options.tcp.ttl.unwrap_or(self.network.default_ttl),
                SocketAddr::V6(_) => options
                    .tcp
                    .hop_limit
                    .unwrap_or(self.network.default_hop_limit),
            },
            dont_fragment: (options.dont_fragment).unwrap_or(!self.network.sysctls.allow_fragments),
        };
        for item in ancillary::read(message.control().ok()?) {
            // It gives the datagram a priority too.
            if matches!(item, Some((SOL_IP, libc::IP_TOS, _))) && self.network.heeds_priority() {
                return None;
            }
            apply(item?, socket.family, &mut query, &mut header)?;
            if destination.ip().is_multicast() {
                socket.aim_at_group(&mut query)?;
            }
        }
        Some((query, header))
    }

    /// The route, if it leaves by one of our links now.
    #[inline]
    fn route_of(&mut self, key: SocketKey, query: RouteQuery) -> Option<Route> {
        let Role::Datagram(datagram) = &mut self.sockets[key].role else {
            return None;
        };
        let known = datagram
            .route
            .filter(|(last, route)| *last == query && self.network.is_current(route));
        let mut route = match known {
            Some((_, route)) => route,
            None => self.find_route(key, query)?,
        };
        self.network.is_direct(&mut route).then_some(route)
    }

    /// For a datagram that is not routed as the socket's last was.
    fn find_route(&mut self, key: SocketKey, query: RouteQuery) -> Option<Route> {
        let (route, ports) = (self.network.route(query).ok()?, query.ports?);
        if self.network.screens() && !self.may_send(key, &route, [ports.source, ports.destination])
        {
            self.send_ahead_by_kernel(key);
            return None;
        }
        self.sockets[key].datagram()?.route = Some((query, route));
        Some(route)
    }
}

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
