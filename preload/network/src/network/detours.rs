//! A *detour* is an interface by which a connection's packets come although no flow rule of ours
//! takes them there. Linux accepts them anywhere, so a peer or a router may choose one at any time.
//!
//! The connection's kernel socket drops such packets. A raw socket on its address shows us where
//! they came from, after the host's firewall has passed them.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{POLLIN, SKF_AD_IFINDEX, SOL_IP, SOL_IPV6, pollfd, sock_filter};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::Holder;
use sidewire_engine::clock::{self, NEVER};
use sidewire_host::{Interface, InterfaceKind};
use sidewire_stack::Instant;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::ancillary::PacketInfo;
use sidewire_sys::filter::{self, DISCARD, KEEP, ancillary, only_from, only_if};
use sidewire_sys::{PrivateFd, kernel};

use super::Network;
use crate::icmp::private_socket;

/// The filter lists them, so that a busy kernel connection is reported once and not per packet.
const MOST_KNOWN: usize = 48;
/// A detour that is still in use is found again by its next packet.
pub(super) const MEMORY: Duration = Duration::from_secs(60);
/// After a batch of packets, so that a crowd of peers cannot keep the service thread busy.
pub(super) const REST: Duration = Duration::from_millis(20);
pub(super) const BATCH: usize = 64;

#[derive(Default)]
pub(super) struct Detours {
    /// By the address of ours that each is bound to.
    watches: HashMap<IpAddr, PrivateFd>,
    /// Oldest first.
    known: VecDeque<Detour>,
    /// Links on which the firewall has kept some connection from being steered.
    partial: BTreeSet<u32>,
    rests_until: Instant,
}

struct Detour {
    local: IpAddr,
    remote: IpAddr,
    interface: u32,
    until: Instant,
}

impl Detours {
    /// The interfaces by which `remote` is known to reach `local`.
    pub(super) fn between(&self, local: IpAddr, remote: IpAddr) -> impl Iterator<Item = u32> {
        let known = self.known.iter();
        (known.filter(move |it| (it.local, it.remote) == (local, remote))).map(|it| it.interface)
    }
}

impl Network {
    /// Whether a connection's packets could come by an interface on which it is not steered.
    fn has_other_ways_in(&self) -> bool {
        let is_open = |it: &&Interface| it.up && it.carrier && it.master.is_none();
        (self.routing.interfaces.iter().filter(is_open)).any(|it| !self.is_no_detour(it))
    }

    /// Whether the kernel is likely to get a connection's packets, and so must not reset them.
    pub fn needs_shelters(&self) -> bool {
        self.has_other_ways_in()
            || self.unsteerable.has_tcp_peers()
            || self
                .links
                .iter()
                .any(|link| link.device().gaps().after_rename)
    }

    fn is_no_detour(&self, interface: &Interface) -> bool {
        let index = interface.index;
        interface.kind == InterfaceKind::Loopback
            || self.position_of(index).is_some()
                && !self.detours.partial.contains(&index)
                && !self.has_way_round(index)
    }

    /// Whether packets may come by this interface without meeting its link's flow rules.
    fn has_way_round(&self, interface: u32) -> bool {
        (self.position_of(interface)).is_some_and(|it| self.links[it].device().gaps().always)
    }

    /// A listener's kernel half would drop every handshake that came that way, so it has to be the kernel's.
    pub(super) fn way_round_a_device(&self) -> Option<Reason> {
        let link = self.links.iter().find(|it| it.device().gaps().always)?;
        let name = link.interface().name.clone();
        Some(Reason::Detour(name, Box::new(Reason::RoundTheDevice)))
    }

    /// For a connection that is steered only on its `entrances`.
    pub(super) fn watch_links_other_than(&mut self, entrances: &[u32]) {
        let links = self.links.iter().map(|link| link.interface().index);
        let before = self.detours.partial.len();
        (self.detours.partial).extend(links.filter(|link| !entrances.contains(link)));
        if self.detours.partial.len() != before {
            self.refilter_detours();
        }
    }

    /// Sees to it that we learn of detours to this address of ours, if there can be any.
    pub fn watch_detours_to(&mut self, local: IpAddr) -> Result<(), Reason> {
        if !self.detours.watches.contains_key(&local) && self.has_other_ways_in() {
            self.routing.check_namespace()?;
            let watch = open_watch(local, &self.detour_filter(local));
            let watch =
                watch.map_err(|errno| Reason::System("watching its other ways in", errno))?;
            self.detours.watches.insert(local, watch);
            sidewire_engine::service::nudge();
        }
        Ok(())
    }

    /// Opens a link on each interface by which `remote` is known to reach `local`. Fails if some
    /// of its segments would still pass us by.
    pub fn serve_detours(
        &mut self,
        engine: &mut dyn Holder,
        local: IpAddr,
        remote: IpAddr,
    ) -> Result<(), Reason> {
        if self.unsteerable.has_tcp_peer(local, remote) {
            return Err(Reason::UnsteerableSegments);
        }
        let interfaces: Vec<u32> = self.detours.between(local, remote).collect();
        for interface in interfaces {
            let failure = self.link(engine, interface).err();
            let round = || {
                self.has_way_round(interface)
                    .then_some(Reason::RoundTheDevice)
            };
            if let Some(reason) = failure.or_else(round) {
                let name = self.interface_name(interface);
                return Err(Reason::Detour(name, Box::new(reason)));
            }
        }
        Ok(())
    }

    fn detour_filter(&self, local: IpAddr) -> Vec<sock_filter> {
        let came_by = |interface, body| only_if(ancillary(SKF_AD_IFINDEX), interface, body);
        let usual = self
            .routing
            .interfaces
            .iter()
            .filter(|it| self.is_no_detour(it));
        let known = self.detours.known.iter().filter(|it| it.local == local);
        (usual.flat_map(|it| came_by(it.index, vec![DISCARD])))
            .chain(known.flat_map(|it| came_by(it.interface, only_from(it.remote, vec![DISCARD]))))
            .chain([KEEP])
            .collect()
    }

    /// For when the interfaces have changed.
    pub(super) fn forget_closed_detours(&mut self) {
        let is_open = |index| {
            self.routing
                .interfaces
                .iter()
                .any(|it| it.index == index && it.up)
        };
        self.detours.known.retain(|it| is_open(it.interface));
    }

    /// For when the links or the known detours have changed.
    pub(super) fn refilter_detours(&self) {
        for (&local, watch) in &self.detours.watches {
            if let Err(errno) = filter::attach(watch.as_raw_fd(), &self.detour_filter(local)) {
                tracing::debug!("cannot renew the filter for detours to {local}: {errno}");
                filter::detach(watch.as_raw_fd());
            }
        }
    }

    /// Lists what becomes readable when [`Network::find_detours`] has work.
    pub fn watch_detours(&self, list: &mut Vec<pollfd>, now: Instant) {
        if now >= self.detours.rests_until {
            let watches = self.detours.watches.values();
            list.extend(watches.map(|it| kernel::poll_entry(it.as_raw_fd(), POLLIN)));
        }
    }

    /// Reads the watches that are `ready`, and says when to come again.
    pub fn find_detours(&mut self, ready: impl Fn(RawFd) -> bool) -> Instant {
        let now = clock::now();
        let mut found = BTreeSet::new();
        for (&local, watch) in &self.detours.watches {
            if ready(watch.as_raw_fd()) {
                self.detours.rests_until = now + REST;
                let arrivals = std::iter::from_fn(|| next_arrival(watch.as_raw_fd()));
                found.extend(arrivals.take(BATCH).map(|(remote, by)| (local, remote, by)));
            }
        }
        found.retain(|&(local, remote, by)| {
            self.interface(by).is_some_and(|it| !self.is_no_detour(it))
                && self.detours.between(local, remote).all(|known| known != by)
        });
        let known = &mut self.detours.known;
        let mut has_changed = !found.is_empty();
        for (local, remote, interface) in found {
            self.doubts.add_hosts([(local, remote)]);
            known.push_back(Detour {
                local,
                remote,
                interface,
                until: now + MEMORY,
            });
        }
        while known.len() > MOST_KNOWN || known.front().is_some_and(|it| it.until <= now) {
            known.pop_front();
            has_changed = true;
        }
        let forgets = known.front().map_or(NEVER, |it| it.until);
        if has_changed {
            self.refilter_detours();
        }
        let rest = Some(self.detours.rests_until).filter(|&until| now < until);
        rest.unwrap_or(forgets)
    }
}

fn open_watch(local: IpAddr, program: &[sock_filter]) -> Result<PrivateFd, Errno> {
    let family = Family::of(local);
    let watch = private_socket(family, libc::SOCK_RAW, libc::IPPROTO_TCP)?;
    let (level, name) = match family {
        Family::Ipv4 => (SOL_IP, libc::IP_PKTINFO),
        Family::Ipv6 => (SOL_IPV6, libc::IPV6_RECVPKTINFO),
    };
    let fd = watch.as_raw_fd();
    // Until it is bound, it is given every address's packets.
    filter::attach(fd, &[DISCARD])?;
    kernel::set_int_option(fd, level, name, 1)?;
    kernel::bind(fd, Name::new(family, SocketAddr::new(local, 0)).as_bytes())?;
    while next_arrival(fd).is_some() {}
    filter::attach(fd, program)?;
    Ok(watch)
}

/// The sender of the next packet, and the interface that it came by.
fn next_arrival(watch: RawFd) -> Option<(IpAddr, u32)> {
    let mut control = [0; 64];
    let (sender, used) = kernel::receive_envelope(watch, &mut control, 0).ok()?;
    Some((
        sender?.ip(),
        PacketInfo::received(&control[..used])?.interface,
    ))
}
