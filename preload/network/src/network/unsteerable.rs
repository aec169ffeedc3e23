//! Packets that no flow rule can match: IP fragments, and those with IPv6 extension headers. They
//! go to the kernel, which drops a connection's and is late with a UDP socket's.
//!
//! Packet sockets on each link show us their headers. The kernel then carries the whole of that
//! traffic, until such packets have stopped coming.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{
    BPF_B, BPF_H, BPF_JSET, ETH_P_IP, ETH_P_IPV6, POLLIN, SKF_AD_PKTTYPE, c_int, pollfd,
    sock_filter,
};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use sidewire_drivers::{
    Flow, IPV4_MORE_FRAGMENTS, IPV4_OFFSET, IPV6_EXTENSIONS, IPV6_FRAGMENT, IPV6_OFFSET, Protocol,
};
use sidewire_engine::clock::{self, NEVER};
use sidewire_stack::Instant;
use sidewire_sys::filter::{self, DISCARD, KEEP, ancillary, jump, load, only_if};
use sidewire_sys::{PrivateFd, kernel};

use super::Network;
use super::detours::{BATCH, MEMORY, REST};

const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;

/// A TCP peer's flight has passed by then, and it has yet to time out. So none of its segments meets
/// a socket that is halfway to the kernel.
const LULL: Duration = Duration::from_millis(50);
const MOST_PEERS: usize = 1024;

/// A link's packet sockets, one for each version of IP.
pub(super) struct Watches([PrivateFd; 2]);

#[derive(Default)]
pub(super) struct Unsteerable {
    /// Our address and that of a TCP peer, and when to forget them.
    peers: HashMap<(IpAddr, IpAddr), Instant>,
    /// The ports that were steered when such packets came for them, and when to forget each.
    ports: HashMap<(Protocol, SocketAddr), Instant>,
    /// The connections that wait for the [`LULL`], and when that is.
    fresh: Option<(Instant, HashSet<Flow>)>,
    rests_until: Instant,
}

impl Unsteerable {
    pub(super) fn has_tcp_peers(&self) -> bool {
        !self.peers.is_empty()
    }

    pub(super) fn has_tcp_ports(&self) -> bool {
        self.ports.keys().any(|it| it.0 == Protocol::Tcp)
    }

    pub(super) fn has_tcp_peer(&self, local: IpAddr, remote: IpAddr) -> bool {
        self.peers.contains_key(&(local, remote))
    }
}

impl Watches {
    pub(super) fn open(interface: u32) -> Result<Self, Errno> {
        Ok(Self([
            open_watch(interface, ETH_P_IP, first_ipv4_fragments())?,
            open_watch(interface, ETH_P_IPV6, ipv6_with_extensions())?,
        ]))
    }
}

impl Network {
    /// The addresses and groups at which a UDP port gets such packets.
    pub fn unsteerable_on(&self, port: u16) -> impl Iterator<Item = IpAddr> {
        let ports = self.unsteerable.ports.keys();
        (ports.filter(move |it| (it.0, it.1.port()) == (Protocol::Udp, port))).map(|it| it.1.ip())
    }

    fn unsteerable_watches(&self) -> impl Iterator<Item = &PrivateFd> {
        let watches = self.links.iter().filter_map(|link| link.watches());
        watches.flat_map(|it| &it.0)
    }

    /// Lists what becomes readable when [`Network::find_unsteerable`] has work.
    pub fn watch_unsteerable(&self, list: &mut Vec<pollfd>, now: Instant) {
        if now >= self.unsteerable.rests_until {
            let watches = self.unsteerable_watches();
            list.extend(watches.map(|it| kernel::poll_entry(it.as_raw_fd(), POLLIN)));
        }
    }

    /// Reads the watches that are `ready`. Says when to come again, and which UDP ports have
    /// started or ceased to get such packets.
    pub fn find_unsteerable(&mut self, ready: impl Fn(RawFd) -> bool) -> (Instant, Vec<u16>) {
        let now = clock::now();
        let mut udp_news = Vec::new();
        for flow in self.read_unsteerable(ready, now) {
            if flow.protocol == Protocol::Udp {
                udp_news.extend(
                    self.note_unsteerable_port(&flow, now)
                        .then_some(flow.local_port),
                );
                continue;
            }
            let fresh = &mut self.unsteerable.fresh;
            let (_, flows) = fresh.get_or_insert_with(|| (now + LULL, HashSet::new()));
            flows.insert(flow);
        }
        if let Some((_, flows)) = self.unsteerable.fresh.take_if(|it| it.0 <= now) {
            (flows.iter()).for_each(|flow| self.note_unsteerable_connection(flow, now));
        }
        let known = &mut self.unsteerable;
        known.peers.retain(|_, until| *until > now);
        let over = known
            .ports
            .extract_if(|_, until| *until <= now)
            .map(|it| it.0);
        udp_news.extend(
            over.filter(|it| it.0 == Protocol::Udp)
                .map(|it| it.1.port()),
        );
        let times = (known.ports.values().chain(known.peers.values()).copied())
            .chain(known.fresh.as_ref().map(|it| it.0))
            .chain(Some(known.rests_until).filter(|&until| now < until));
        (times.min().unwrap_or(NEVER), udp_news)
    }

    fn read_unsteerable(&mut self, ready: impl Fn(RawFd) -> bool, now: Instant) -> HashSet<Flow> {
        let (mut flows, mut rests_until) = (HashSet::new(), self.unsteerable.rests_until);
        let mut packet = [0; 1280];
        for watch in self.unsteerable_watches() {
            if ready(watch.as_raw_fd()) {
                rests_until = now + REST;
                let next = || {
                    let (length, _) = net::recv(watch, &mut packet, RecvFlags::empty()).ok()?;
                    Some(flow_of_packet(&packet[..length]))
                };
                flows.extend(std::iter::from_fn(next).take(BATCH).flatten());
            }
        }
        self.unsteerable.rests_until = rests_until;
        flows
    }

    /// The peer is remembered even if we have no connection with it: we may be about to adopt one.
    fn note_unsteerable_connection(&mut self, flow: &Flow, now: Instant) {
        let Some(remote) = flow.remote.filter(|_| self.is_ours(flow.local_address)) else {
            return;
        };
        let (peers, hosts) = (
            &mut self.unsteerable.peers,
            (flow.local_address, remote.ip()),
        );
        if peers.insert(hosts, now + MEMORY).is_none() {
            self.doubts.add_hosts([hosts]);
        }
        if peers.len() > MOST_PEERS
            && let Some((&oldest, _)) = peers.iter().min_by_key(|it| *it.1)
        {
            peers.remove(&oldest);
        }
        let port = Flow {
            remote: None,
            ..*flow
        };
        if self.note_unsteerable_port(&port, now) {
            self.doubt_everything();
        }
    }

    /// Says whether the port is newly known to get such packets.
    fn note_unsteerable_port(&mut self, flow: &Flow, now: Instant) -> bool {
        let port = (flow.protocol, (flow.local_address, flow.local_port).into());
        (self.unsteerable.ports.contains_key(&port) || self.steers(flow))
            && self.unsteerable.ports.insert(port, now + MEMORY).is_none()
    }
}

/// Bound to one protocol, it is shown nothing that leaves, and nothing that a flow rule has taken.
fn open_watch(
    interface: u32,
    protocol: c_int,
    wanted: Vec<sock_filter>,
) -> Result<PrivateFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let watch = net::socket_with(AddressFamily::PACKET, SocketType::DGRAM, flags, None)?;
    let watch = PrivateFd::new(watch)?;
    let for_others = libc::PACKET_OTHERHOST.into();
    let for_others = only_if(ancillary(SKF_AD_PKTTYPE), for_others, vec![DISCARD]);
    let program = [for_others, wanted, vec![DISCARD]].concat();
    filter::attach(watch.as_raw_fd(), &program)?;
    let mut name = [0; size_of::<libc::sockaddr_ll>()];
    name[..2].copy_from_slice(&(libc::AF_PACKET as u16).to_ne_bytes());
    name[2..4].copy_from_slice(&(protocol as u16).to_be_bytes());
    name[4..8].copy_from_slice(&interface.to_ne_bytes());
    kernel::bind(watch.as_raw_fd(), &name).map(|()| watch)
}

fn first_ipv4_fragments() -> Vec<sock_filter> {
    vec![
        load(BPF_H, 6),
        jump(BPF_JSET, IPV4_OFFSET.into(), [2, 0]),
        jump(BPF_JSET, IPV4_MORE_FRAGMENTS.into(), [0, 1]),
        KEEP,
    ]
}

/// Of a fragmented packet only the first part, and not MLD's reports.
fn ipv6_with_extensions() -> Vec<sock_filter> {
    let starts_with = |header: u8, body| only_if(load(BPF_B, 6), header.into(), body);
    let icmp = only_if(load(BPF_B, 40), libc::IPPROTO_ICMPV6 as u32, vec![DISCARD]);
    let is_first = jump(BPF_JSET, IPV6_OFFSET.into(), [1, 0]);
    let first_fragments = starts_with(IPV6_FRAGMENT, vec![load(BPF_H, 42), is_first, KEEP]);
    let others = IPV6_EXTENSIONS.map(|it| starts_with(it, [&icmp[..], &[KEEP]].concat()));
    [first_fragments, others.concat()].concat()
}

/// The flow of an incoming IP packet, if that holds the start of a TCP or UDP header.
pub(super) fn flow_of_packet(packet: &[u8]) -> Option<Flow> {
    let number = |at: usize| Some(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?));
    let (source, local_address, protocol, transport) = match packet.first()? >> 4 {
        4 if number(6)? & IPV4_OFFSET == 0 => {
            let address = |at: usize| Some(IpAddr::from(*packet.get(at..)?.first_chunk::<4>()?));
            let length = usize::from(packet[0] & 0xf) * 4;
            (address(12)?, address(16)?, packet[9], length)
        }
        6 => {
            let address = |at: usize| Some(IpAddr::from(*packet.get(at..)?.first_chunk::<16>()?));
            let (mut header, mut at) = (*packet.get(6)?, 40);
            while header == IPV6_FRAGMENT || IPV6_EXTENSIONS.contains(&header) {
                let &[next, units] = packet.get(at..)?.first_chunk()?;
                at += match header {
                    IPV6_FRAGMENT => (number(at + 2)? & IPV6_OFFSET == 0).then_some(8)?,
                    _ => (usize::from(units) + 1) * 8,
                };
                header = next;
            }
            (address(8)?, address(24)?, header, at)
        }
        _ => return None,
    };
    Some(Flow {
        protocol: match protocol {
            TCP => Protocol::Tcp,
            UDP => Protocol::Udp,
            _ => return None,
        },
        local_address,
        local_port: number(transport + 2)?,
        remote: Some((source, number(transport)?).into()),
    })
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    /// Hop-by-hop options of 16 bytes, a fragment header, and the ports.
    fn fragment(offset: u8) -> Vec<u8> {
        let mut packet = vec![0; 68];
        (packet[0], packet[23], packet[39]) = (0x60, 2, 1);
        packet[40..42].copy_from_slice(&[IPV6_FRAGMENT, 1]);
        packet[56..60].copy_from_slice(&[TCP, 0, 0, offset << 3 | 1]);
        packet[64..].copy_from_slice(&[0, 7, 0, 80]);
        packet
    }

    #[test]
    fn only_a_whole_first_fragment_names_its_flow() {
        let flow = Flow {
            protocol: Protocol::Tcp,
            local_address: Ipv6Addr::from_bits(1).into(),
            local_port: 80,
            remote: Some((Ipv6Addr::from_bits(2), 7).into()),
        };
        let first = fragment(0);
        assert_eq!(flow_of_packet(&first), Some(flow));
        assert_eq!(flow_of_packet(&fragment(1)), None);
        for length in 0..first.len() {
            assert_eq!(flow_of_packet(&first[..length]), None);
        }
    }
}
