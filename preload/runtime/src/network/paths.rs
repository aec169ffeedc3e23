//! The path cache: what the kernel answered about each destination, until its tables change.

use std::collections::HashMap;
use std::net::IpAddr;

use rustix::io::Errno;
use sidewire_drivers::group_mac;
use sidewire_host::{Neighbour, RouteKind, RouteQuery};
use sidewire_stack::Route;

use super::Network;
use super::incidents::Limit;
use super::wire::{ETHERNET_HEADER, ethernet_header};
use crate::reason::Reason;

/// A full cache starts again, so that a flood from forged sources cannot grow it.
const MOST_PATHS: usize = 4096;
/// What a connection assumes while it has no route.
const USUAL_MTU: usize = 1500;
const LONGEST_PACKET: usize = 65_535;

pub(super) struct Paths {
    pub(super) entries: Vec<Path>,
    positions: HashMap<RouteQuery, usize>,
    /// The high half of every valid hint.
    generation: u32,
}

pub(crate) struct Path {
    pub(super) way: Result<Direct, Reason>,
    pub(super) mtu: usize,
    pub(super) source: Option<IpAddr>,
}

/// A path that leaves by one of our links.
pub(super) struct Direct {
    pub(super) link: usize,
    pub(super) header: [u8; ETHERNET_HEADER],
    pub(super) next_hop: NextHop,
    pub(super) reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NextHop {
    pub(super) interface: u32,
    pub(super) address: IpAddr,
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
            generation: 1,
        }
    }
}

impl Paths {
    pub(super) fn known(&self, query: &RouteQuery) -> Option<&Path> {
        self.entries.get(*self.positions.get(query)?)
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
        self.generation = self.generation.wrapping_add(1).max(1);
    }

    pub(super) fn insert(&mut self, query: RouteQuery, path: Path) -> usize {
        let position = self.entries.len();
        self.entries.push(path);
        self.positions.insert(query, position);
        position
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
}

impl Network {
    /// The route of a socket's packets, with the source address that Linux would give them, if it
    /// leaves by one of our links.
    pub(crate) fn route(&mut self, query: RouteQuery) -> Result<Route, Reason> {
        let position = self.find_path(query);
        let path = &self.paths.entries[position];
        let way = path.way.as_ref().map_err(Reason::clone)?;
        // Asked again with a source, the kernel would send multicast by that address's interface.
        let pinned = Some(way.next_hop.interface).filter(|_| query.destination.is_multicast());
        let source = path.source.ok_or(Reason::NoRoute(Errno::ADDRNOTAVAIL))?;
        self.open_link_of(source)?;
        let mut route = Route {
            source,
            destination: query.destination,
            interface: pinned.or(query.interface),
            tos: query.tos,
            hint: 0,
        };
        self.locate(&mut route);
        Ok(route)
    }

    /// Whether nothing has changed since [`Network::route`] gave this.
    #[inline]
    pub(crate) fn is_current(&self, route: &Route) -> bool {
        self.paths.is_current(route)
    }

    /// The position of the route's path, which its hint remembers.
    #[inline]
    pub(super) fn locate(&mut self, route: &mut Route) -> usize {
        if !self.is_current(route) {
            let position = self.find_path(RouteQuery {
                destination: route.destination,
                source: Some(route.source),
                interface: route.interface,
                tos: route.tos,
                mark: 0,
            });
            route.hint = u64::from(self.paths.generation) << 32 | position as u64;
        }
        route.hint as u32 as usize
    }

    /// For a path that is about to be used and whose next hop is not confirmed.
    #[cold]
    pub(super) fn revisit(&mut self, position: usize) {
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
            self.news().to_confirm.push(next_hop);
        }
    }

    #[cold]
    fn find_path(&mut self, query: RouteQuery) -> usize {
        if let Some(&position) = self.paths.positions.get(&query) {
            return position;
        }
        if self.paths.entries.len() >= MOST_PATHS {
            self.incidents.reach(Limit::PathCache);
            self.paths.clear();
        }
        let path = self.ask_kernel(&query).unwrap_or_else(|errno| Path {
            way: Err(Reason::NoRoute(errno)),
            mtu: USUAL_MTU,
            source: None,
        });
        let is_passing = path.way.as_ref().is_err_and(Limit::is_descriptors);
        let position = self.paths.insert(query, path);
        if is_passing {
            self.paths.positions.remove(&query);
        }
        position
    }

    fn ask_kernel(&mut self, query: &RouteQuery) -> Result<Path, Errno> {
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
        let way = self.direct_way(query.destination, &route);
        let limits = [
            route.mtu.map(|mtu| mtu as usize),
            self.interface(route.interface)
                .map(|interface| interface.mtu as usize),
            (way.as_ref().ok())
                .map(|way| self.links[way.link].offloads.max_frame - ETHERNET_HEADER),
        ];
        Ok(Path {
            way,
            mtu: limits
                .into_iter()
                .flatten()
                .min()
                .unwrap_or(USUAL_MTU)
                .min(LONGEST_PACKET),
            source: route.source,
        })
    }

    fn direct_way(
        &mut self,
        destination: IpAddr,
        route: &sidewire_host::Route,
    ) -> Result<Direct, Reason> {
        self.policy.check()?;
        match route.kind {
            _ if route.hop_limit.is_some() || route.advertised_mss.is_some() => {
                return Err(Reason::Feature("a route with a hoplimit or an advmss"));
            }
            RouteKind::Unicast | RouteKind::Multicast => {}
            _ => return Err(Reason::Route(destination)),
        }
        let link = self.link(route.interface)?;
        Ok(Direct {
            link,
            header: ethernet_header(self.links[link].interface.mac, destination),
            next_hop: NextHop {
                interface: route.interface,
                address: route.gateway.unwrap_or(destination),
            },
            reach: Reach::Unresolved,
        })
    }
}
