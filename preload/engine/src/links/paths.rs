//! The path cache: what the kernel answered about each destination, until its tables change.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::group_mac;
use sidewire_host::firewall::Transport;
use sidewire_host::{Neighbour, Ports, RouteKind, RouteQuery};
use sidewire_stack::{Route, TcpOptions};

use super::Links;
use crate::incidents::Limit;

/// A full cache starts again, so that a flood from forged sources cannot grow it.
const MOST_PATHS: usize = 4096;
/// What a connection assumes while it has no route.
const USUAL_MTU: usize = 1500;
const LONGEST_PACKET: usize = 65_535;

pub const ETHERNET_HEADER: usize = 14;

/// A header that lacks only the next hop's address.
pub(super) fn ethernet_header(source: [u8; 6], destination: IpAddr) -> [u8; ETHERNET_HEADER] {
    let kind = if destination.is_ipv4() {
        libc::ETH_P_IP
    } else {
        libc::ETH_P_IPV6
    };
    let mut header = [0; ETHERNET_HEADER];
    header[6..12].copy_from_slice(&source);
    header[12..].copy_from_slice(&(kind as u16).to_be_bytes());
    header
}

pub(super) struct Paths {
    entries: Vec<Path>,
    /// By queries without ports.
    positions: HashMap<RouteQuery, usize>,
    /// For the destinations whose way depends on ports. A route's hint outlasts its entry here.
    by_flow: HashMap<RouteQuery, usize>,
    /// Flows that go the same way share a path, so that their number does not fill the cache.
    by_answer: HashMap<(RouteQuery, sidewire_host::Route), usize>,
    /// The high half of every valid hint.
    generation: u32,
}

pub(super) struct Path {
    pub(super) way: Result<Direct, Reason>,
    /// The interface by which the kernel would send, whether or not we have a link there.
    pub(super) interface: u32,
    pub(super) mtu: usize,
    pub(super) source: Option<IpAddr>,
    /// The route has several next hops, of which this is one.
    pub(super) is_multipath: bool,
    /// A metric of the route that keeps connections with the kernel.
    pub(super) tcp_metric: Option<&'static str>,
}

impl Path {
    fn unroutable(errno: Errno) -> Self {
        Self {
            way: Err(Reason::NoRoute(errno)),
            interface: 0,
            mtu: USUAL_MTU,
            source: None,
            is_multipath: false,
            tcp_metric: None,
        }
    }
}

/// What the kernel would route a connection's segments by.
pub fn connection_query(local: SocketAddr, remote: SocketAddr, options: &TcpOptions) -> RouteQuery {
    const ECN: u8 = 0b11;
    let tos = if remote.is_ipv4() {
        options.tos
    } else {
        options.traffic_class
    };
    RouteQuery {
        source: Some(local.ip()),
        interface: options.interface,
        tos: tos & !ECN,
        ports: Some(Ports {
            transport: Transport::Tcp,
            source: local.port(),
            destination: remote.port(),
        }),
        ..RouteQuery::to(remote.ip())
    }
}

fn without_ports(query: &RouteQuery) -> RouteQuery {
    RouteQuery {
        ports: None,
        ..*query
    }
}

/// A path that leaves by one of our links.
pub(super) struct Direct {
    pub(super) link: usize,
    pub(super) header: [u8; ETHERNET_HEADER],
    pub(super) next_hop: NextHop,
    pub(super) reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    pub address: IpAddr,
}

/// What the kernel knows of a next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Confirmed,
    /// Usable, but the kernel checks it only if told that it is in use.
    Stale,
    /// Packets go through the kernel, which resolves it and holds them meanwhile.
    Unresolved,
}

impl Direct {
    fn learn(&mut self, neighbour: Option<Neighbour>) {
        let group = group_mac(self.next_hop.address).map(|mac| Neighbour { mac, stale: false });
        let neighbour = group.or(neighbour);
        self.reach = match neighbour {
            Some(Neighbour { stale: false, .. }) => Reach::Confirmed,
            Some(Neighbour { stale: true, .. }) => Reach::Stale,
            None => Reach::Unresolved,
        };
        if let Some(neighbour) = neighbour {
            self.header[..6].copy_from_slice(&neighbour.mac);
        }
    }
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            positions: HashMap::new(),
            by_flow: HashMap::new(),
            by_answer: HashMap::new(),
            generation: 1,
        }
    }
}

impl Paths {
    pub(super) fn known(&self, query: &RouteQuery) -> Option<&Path> {
        let general = || self.positions.get(&without_ports(query));
        self.entries.get(*self.by_flow.get(query).or_else(general)?)
    }

    #[inline]
    fn is_current(&self, route: &Route) -> bool {
        (route.hint >> 32) as u32 == self.generation
    }

    /// The route's way, if it can be used as it stands.
    #[inline(always)]
    pub(super) fn confirmed(&self, route: &Route) -> Option<&Direct> {
        let path = self.entries.get(route.hint as u32 as usize)?;
        let way = path.way.as_ref().ok()?;
        (self.is_current(route) && way.reach == Reach::Confirmed).then_some(way)
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.positions.clear();
        self.by_flow.clear();
        self.by_answer.clear();
        self.generation = self.generation.wrapping_add(1).max(1);
    }

    pub(super) fn insert(&mut self, query: RouteQuery, path: Path) -> usize {
        let position = self.push(path);
        self.positions.insert(query, position);
        position
    }

    fn push(&mut self, path: Path) -> usize {
        self.entries.push(path);
        self.entries.len() - 1
    }

    fn hint(&self, position: usize) -> u64 {
        u64::from(self.generation) << 32 | position as u64
    }

    pub(super) fn learn(&mut self, next_hop: NextHop, neighbour: Option<Neighbour>) {
        let ways = self
            .entries
            .iter_mut()
            .filter_map(|path| path.way.as_mut().ok());
        for direct in ways.filter(|direct| direct.next_hop == next_hop) {
            direct.learn(neighbour);
        }
    }

    #[inline]
    pub(super) fn entries(&self) -> &[Path] {
        &self.entries
    }
}

impl Links {
    /// The route of a socket's packets, with the source address that Linux would give them, if it
    /// leaves by one of our links.
    pub fn route(&mut self, query: RouteQuery) -> Result<Route, Reason> {
        let position = self.find_path(query);
        let path = &self.paths.entries[position];
        let way = path.way.as_ref().map_err(Reason::clone)?;
        let is_tcp = query.ports.is_some_and(|it| it.transport == Transport::Tcp);
        if let Some(name) = path.tcp_metric.filter(|_| is_tcp) {
            return Err(Reason::Metric(name));
        }
        // Asked again with a source, the kernel would send multicast by that address's interface.
        let pinned = Some(way.next_hop.interface).filter(|_| query.destination.is_multicast());
        let source = path.source.ok_or(Reason::NoRoute(Errno::ADDRNOTAVAIL))?;
        Ok(Route {
            source,
            destination: query.destination,
            interface: pinned.or(query.interface),
            tos: query.tos,
            ports: query.ports.map(|it| match it.transport {
                Transport::Tcp => sidewire_stack::Ports::Tcp([it.source, it.destination]),
                Transport::Udp => sidewire_stack::Ports::Udp([it.source, it.destination]),
            }),
            // A datagram from no fixed source is routed once, and not again by the chosen one.
            hint: self.paths.hint(position),
        })
    }

    /// The interface that lacks a link, if [`Links::route`] has failed for that.
    pub fn missing_link(&self, query: &RouteQuery) -> Option<u32> {
        let path = self.paths.known(query)?;
        matches!(path.way, Err(Reason::NoDevice)).then_some(path.interface)
    }

    /// The interface by which such packets leave, if the cache has their route.
    pub fn known_way(&self, query: &RouteQuery) -> Option<Result<u32, Reason>> {
        let path = self.paths.known(query)?;
        Some(
            path.way
                .as_ref()
                .map(|_| path.interface)
                .map_err(Reason::clone),
        )
    }

    /// Fails if a connection that is routed by `query` has to be the kernel's for its metrics.
    pub fn check_metrics(&mut self, query: RouteQuery) -> Result<(), Reason> {
        if !self.has_seen_metrics {
            return Ok(());
        }
        let position = self.find_path(query);
        let name = self.paths.entries[position].tcp_metric;
        name.map_or(Ok(()), |name| Err(Reason::Metric(name)))
    }

    /// For when another engine has found such a route.
    pub fn expect_metrics(&mut self) {
        self.has_seen_metrics = true;
    }

    fn current_path(&self, route: &Route) -> Option<&Path> {
        let path = self.paths.entries.get(route.hint as u32 as usize);
        path.filter(|_| self.is_current(route))
    }

    /// The interface by which a route that [`Links::route`] has just given leaves.
    pub fn interface_of(&self, route: &Route) -> Option<u32> {
        Some(
            self.current_path(route)?
                .way
                .as_ref()
                .ok()?
                .next_hop
                .interface,
        )
    }

    /// Whether other ports might have given another route.
    pub fn is_multipath(&self, route: &Route) -> bool {
        self.current_path(route)
            .is_some_and(|path| path.is_multipath)
    }

    /// Whether nothing has changed since [`Links::route`] gave this.
    #[inline]
    pub fn is_current(&self, route: &Route) -> bool {
        self.paths.is_current(route)
    }

    /// The position of the route's path, which its hint remembers.
    #[inline]
    pub(super) fn locate(&mut self, route: &mut Route) -> usize {
        if !self.is_current(route) {
            self.locate_anew(route);
        }
        route.hint as u32 as usize
    }

    #[cold]
    fn locate_anew(&mut self, route: &mut Route) {
        let ports = route.ports.map(|ports| {
            let (transport, [source, destination]) = match ports {
                sidewire_stack::Ports::Tcp(ports) => (Transport::Tcp, ports),
                sidewire_stack::Ports::Udp(ports) => (Transport::Udp, ports),
            };
            Ports {
                transport,
                source,
                destination,
            }
        });
        let position = self.find_path(RouteQuery {
            destination: route.destination,
            source: Some(route.source),
            interface: route.interface,
            tos: route.tos,
            mark: 0,
            ports,
        });
        route.hint = self.paths.hint(position);
    }

    /// For a path that is about to be used and whose next hop is not confirmed.
    #[cold]
    pub(super) fn revisit(&mut self, position: usize) {
        let by_flow = self.routing.by_port || self.paths.entries[position].is_multipath;
        let (Some(host), Ok(direct)) = (&self.host, &mut self.paths.entries[position].way) else {
            return;
        };
        let next_hop = direct.next_hop;
        if direct.reach == Reach::Unresolved {
            direct.learn(
                host.neighbour(next_hop.interface, next_hop.address)
                    .ok()
                    .flatten(),
            );
        }
        if direct.reach == Reach::Stale {
            direct.reach = Reach::Confirmed;
            self.to_confirm.push(next_hop);
            crate::service::nudge();
        } else if direct.reach == Reach::Unresolved && by_flow {
            // A raw socket's packet has no ports, so the kernel might resolve another next hop.
            let _ = host.use_neighbour(next_hop.interface, next_hop.address);
        }
    }

    #[cold]
    pub(super) fn find_path(&mut self, query: RouteQuery) -> usize {
        if query.ports.is_none() || !self.routing.by_port {
            let general = self.find_general_path(without_ports(&query));
            if query.ports.is_none() || !self.paths.entries[general].is_multipath {
                return general;
            }
        }
        if let Some(&position) = self.paths.by_flow.get(&query) {
            return position;
        }
        self.make_room_for_a_path();
        if self.paths.by_flow.len() >= MOST_PATHS {
            self.paths.by_flow.clear();
        }
        let position = match self.ask_kernel(&query) {
            Ok(answer) => self.find_shared_path(without_ports(&query), answer),
            Err(errno) => self.paths.push(Path::unroutable(errno)),
        };
        self.paths.by_flow.insert(query, position);
        position
    }

    fn find_general_path(&mut self, query: RouteQuery) -> usize {
        if let Some(&position) = self.paths.positions.get(&query) {
            return position;
        }
        self.make_room_for_a_path();
        let path = self
            .ask_kernel(&query)
            .map_or_else(Path::unroutable, |answer| {
                let may_be = answer.kind == RouteKind::Unicast;
                let host = self.host.as_ref().filter(|_| may_be);
                let is_multipath = host.is_some_and(|host| host.is_multipath(&query) == Ok(true));
                self.path_of(query.destination, &answer, is_multipath)
            });
        let position = self.paths.push(path);
        self.paths.positions.insert(query, position);
        position
    }

    fn find_shared_path(&mut self, query: RouteQuery, answer: sidewire_host::Route) -> usize {
        if let Some(&position) = self.paths.by_answer.get(&(query, answer)) {
            return position;
        }
        let path = self.path_of(query.destination, &answer, !self.routing.by_port);
        let position = self.paths.push(path);
        self.paths.by_answer.insert((query, answer), position);
        position
    }

    fn make_room_for_a_path(&mut self) {
        if self.paths.entries.len() >= MOST_PATHS {
            self.incidents.reach(Limit::PathCache);
            self.paths.clear();
        }
    }

    fn ask_kernel(&self, query: &RouteQuery) -> Result<sidewire_host::Route, Errno> {
        let host = self.host.as_ref().ok_or(Errno::NETDOWN)?;
        let mut route = host.route(query)?;
        // Given a source, an IPv6 lookup takes the interface as a preference. A socket's does not.
        if query.destination.is_ipv6()
            && query
                .interface
                .is_some_and(|bound| bound != route.interface)
        {
            let source = query.source.or(route.source);
            route = host.route(&RouteQuery {
                source: None,
                ..*query
            })?;
            route.source = source;
        }
        Ok(route)
    }

    fn path_of(
        &mut self,
        destination: IpAddr,
        route: &sidewire_host::Route,
        is_multipath: bool,
    ) -> Path {
        let way = self.direct_way(destination, route);
        let tcp_metric = self
            .routing
            .foreign_metric_to(destination, route, Transport::Tcp);
        if tcp_metric.is_some() {
            // A connection that has come to take it is found by the next audit.
            self.has_seen_metrics = true;
            let hosts = route.source.map(|source| (source, destination));
            self.news().tuned_hosts.extend(hosts);
        }
        let limits = [
            route.mtu.map(|mtu| mtu as usize),
            self.routing
                .interface(route.interface)
                .map(|interface| interface.mtu as usize),
            (way.as_ref().ok())
                .map(|way| self.links[way.link].offloads.max_frame - ETHERNET_HEADER),
        ];
        Path {
            way,
            interface: route.interface,
            mtu: limits
                .into_iter()
                .flatten()
                .min()
                .unwrap_or(USUAL_MTU)
                .min(LONGEST_PACKET),
            source: route.source,
            is_multipath,
            tcp_metric,
        }
    }

    fn direct_way(
        &mut self,
        destination: IpAddr,
        route: &sidewire_host::Route,
    ) -> Result<Direct, Reason> {
        if self.routing.has_ipsec {
            return Err(Reason::Ipsec);
        } else if !matches!(route.kind, RouteKind::Unicast | RouteKind::Multicast) {
            return Err(Reason::Route(destination));
        } else if let Some(name) =
            self.routing
                .foreign_metric_to(destination, route, Transport::Udp)
        {
            return Err(Reason::Metric(name));
        }
        let Some(link) = self.position_of(route.interface) else {
            self.news().wanted_links.push(route.interface);
            return Err(Reason::NoDevice);
        };
        Ok(Direct {
            link,
            header: ethernet_header(self.links[link].mac, destination),
            next_hop: NextHop {
                interface: route.interface,
                address: route.gateway.unwrap_or(destination),
            },
            reach: Reach::Unresolved,
        })
    }
}
