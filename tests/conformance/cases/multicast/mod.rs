//! Multicast, and what its cases are written with.

pub(super) mod changes;
pub(super) mod firewall;
pub(super) mod moving;
pub(super) mod receiving;
pub(super) mod sending;

use crate::kit::*;
use std::net::{Ipv4Addr, Ipv6Addr};

const GROUP: Place = group(0);

const fn group(number: u16) -> Place {
    Place(
        Ipv4Addr::from_bits(0xef01_0001 + number as u32),
        Ipv6Addr::new(0xff0e, 0, 0, 0, 0, number % 3, 1, number),
    )
}

/// From here on the kernel delivers nothing, and in an exclusive variant it sees nothing.
fn accelerated() {
    carried_by(match variant().exclusive {
        true => Carrier::Sidewire,
        false if is_on_xdp() => Carrier::Either,
        false => Carrier::Sharing,
    });
}

/// That driver cannot share a group.
fn is_on_xdp() -> bool {
    std::env::var("SIDEWIRE_DRIVER").as_deref() == Ok("xdp")
}

fn level() -> c_int {
    by_version(IPPROTO_IP, IPPROTO_IPV6)
}

fn index_of(host: Host, interface: &str) -> c_int {
    let probe = host.udp();
    (probe.set_bytes(SOL_SOCKET, SO_BINDTODEVICE, interface.as_bytes())).unwrap();
    probe.get(SOL_SOCKET, SO_BINDTOIFINDEX).unwrap()
}

fn octets(place: Place) -> Vec<u8> {
    by_version(place.0.octets().into(), place.1.octets().into())
}

/// A `struct ip_mreqn` or a `struct ipv6_mreq`.
fn request(group: Place, index: c_int) -> Vec<u8> {
    let local = by_version(vec![0; 4], vec![]);
    [octets(group), local, index.to_ne_bytes().into()].concat()
}

/// A `struct group_req`, or with a source a `struct group_source_req`.
fn general_request(places: &[Place]) -> Vec<u8> {
    let index = i64::from(index_of(Host::Ours, "eth0")).to_le_bytes();
    let addresses = places.iter().flat_map(|&place| storage(place));
    index.into_iter().chain(addresses).collect()
}

fn storage(place: Place) -> [u8; size_of::<sockaddr_storage>()] {
    place.port(0).unmapped().encode().bytes
}

trait Multicast {
    fn join_at(&self, group: Place, index: c_int) -> Outcome<i64>;
    fn join(&self, group: Place) -> Outcome<i64>;
    fn leave(&self, group: Place) -> Outcome<i64>;
    fn joined(self, group: Place) -> Self;
    fn sharing(self, address: Address) -> Self;
    fn overhearing(self, on: bool) -> Self;
    fn sending_by(self, index: c_int) -> Self;
    fn publish(&self, group: Place, text: &str);
    fn take_all(&self) -> Vec<Bytes>;
    fn take_all_sorted(&self) -> Vec<Bytes>;
}

impl Multicast for Descriptor {
    fn join_at(&self, group: Place, index: c_int) -> Outcome<i64> {
        let option = by_version(IP_ADD_MEMBERSHIP, IPV6_ADD_MEMBERSHIP);
        self.set_bytes(level(), option, &request(group, index))
    }

    fn join(&self, group: Place) -> Outcome<i64> {
        self.join_at(group, index_of(Host::Ours, "eth0"))
    }

    fn leave(&self, group: Place) -> Outcome<i64> {
        let option = by_version(IP_DROP_MEMBERSHIP, IPV6_DROP_MEMBERSHIP);
        let index = index_of(Host::Ours, "eth0");
        self.set_bytes(level(), option, &request(group, index))
    }

    fn joined(self, group: Place) -> Self {
        self.join(group).unwrap();
        self
    }

    fn sharing(self, address: Address) -> Self {
        self.with(SOL_SOCKET, SO_REUSEADDR, 1).bound(address)
    }

    fn overhearing(self, on: bool) -> Self {
        let option = by_version(IP_MULTICAST_ALL, IPV6_MULTICAST_ALL);
        self.with(level(), option, on.into())
    }

    fn sending_by(self, index: c_int) -> Self {
        let (option, value) = by_version(
            (IP_MULTICAST_IF, request(GROUP, index)),
            (IPV6_MULTICAST_IF, index.to_ne_bytes().into()),
        );
        self.set_bytes(level(), option, &value).unwrap();
        self
    }

    fn publish(&self, group: Place, text: &str) {
        self.send_to(text.as_bytes(), group.port(OUR_PORT)).unwrap();
    }

    /// All that the peer has sent to it so far.
    fn take_all(&self) -> Vec<Bytes> {
        flush_link();
        std::iter::from_fn(|| self.recv_now().ok()).collect()
    }

    /// The same, for datagrams that may have come by both halves.
    fn take_all_sorted(&self) -> Vec<Bytes> {
        let mut all = self.take_all();
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all
    }
}

/// Bound to the wildcard, and a member of [`GROUP`].
fn subscriber() -> Descriptor {
    udp().sharing(wildcard(OUR_PORT)).joined(GROUP)
}

/// One that sidewire knows nothing of.
fn plain_subscriber() -> Descriptor {
    let socket = Host::Ours.udp();
    socket.sharing(GROUP.port(OUR_PORT)).joined(GROUP)
}

fn publisher_at(source: Place, interface: &str) -> Descriptor {
    let socket = peer_udp().bound(source.port(PEER_PORT));
    socket.sending_by(index_of(Host::Peer, interface))
}

fn publisher() -> Descriptor {
    publisher_at(PEER, "eth0")
}
