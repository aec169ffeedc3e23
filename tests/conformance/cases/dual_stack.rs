//! What only IPv6 sockets have. Every other area runs over IPv6 and mapped addresses as well.

use crate::kit::*;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

cases! {
    IPV6: [
        listener_takes_both, only_ipv6, two_listeners_share_a_port, datagrams_of_both,
        only_ipv6_datagrams, bound_to_a_mapped_address, mapped_wildcard, plain_ipv4_destination,
        wrong_families, old_address_length, only_ipv6_is_fixed_once_bound, link_local,
        only_ipv6_by_default, reconnect_to_the_other_version,
    ],
}

fn mapped(place: Place, port: u16) -> Address {
    Address((place.0.to_ipv6_mapped(), port).into())
}

fn ipv4_peer(kind: c_int) -> Descriptor {
    Host::Peer
        .socket(AF_INET, kind, 0)
        .bound(PEER.ipv4(PEER_PORT))
}

fn only(socket: Descriptor) -> Descriptor {
    socket.with(IPPROTO_IPV6, IPV6_V6ONLY, 1)
}

fn serves(listener: &Descriptor, peer: &Descriptor) {
    let (ours, from) = listener.accept_with(0).unwrap();
    see!((
        from,
        ours.name(),
        ours.peer_name(),
        ours.get(SOL_SOCKET, SO_DOMAIN)
    ));
    exchange(&ours, peer);
}

fn listener_takes_both() {
    let listener = listener();
    serves(
        &listener,
        &ipv4_peer(SOCK_STREAM).connected(OURS.ipv4(OUR_PORT)),
    );
    serves(&listener, &peer_client());
    see!(
        Descriptor::socket(AF_INET, SOCK_STREAM, 0)
            .unwrap()
            .bind(OURS.ipv4(OUR_PORT))
    );
}

fn refuses_ipv4(listener: &Descriptor) {
    serves(listener, &peer_client());
    carried_by(Carrier::Either);
    see!(ipv4_peer(SOCK_STREAM).connect(OURS.ipv4(OUR_PORT)));
}

fn only_ipv6() {
    see!((
        only(tcp()).connect(mapped(PEER, PEER_PORT)),
        only(tcp()).bind(mapped(OURS, 0))
    ));
    refuses_ipv4(&only(tcp()).listening(wildcard(OUR_PORT)));
}

fn only_ipv6_by_default() {
    Host::Ours.sysctl("ipv6/bindv6only", "1");
    refuses_ipv4(&listener());
}

fn two_listeners_share_a_port() {
    let six = only(tcp()).listening(wildcard(OUR_PORT));
    let four = Descriptor::socket(AF_INET, SOCK_STREAM, 0)
        .unwrap()
        .listening(Address((Ipv4Addr::UNSPECIFIED, OUR_PORT).into()));
    serves(
        &four,
        &ipv4_peer(SOCK_STREAM).connected(OURS.ipv4(OUR_PORT)),
    );
    drop(four);
    serves(&six, &peer_client());
}

fn datagrams_of_both() {
    let ((ours, six), four) = (datagram_pair(), ipv4_peer(SOCK_DGRAM));
    see!((
        four.send_to(b"four", OURS.ipv4(OUR_PORT)),
        ours.recv_from(9)
    ));
    see!((six.write(b"six"), ours.recv_from(9)));
    see!((
        ours.send_to(b"four", mapped(PEER, PEER_PORT)),
        four.recv_from(9)
    ));
    see!((ours.send_to(b"six", peer_address()), six.recv_from(9)));
}

fn only_ipv6_datagrams() {
    let (ours, six) = (only(udp()).bound(wildcard(OUR_PORT)), peer_udp());
    see!((six.send_to(b"six", our_address()), ours.read(9)));
    see!((
        ours.send_to(b"x", mapped(PEER, PEER_PORT)),
        ours.send_to(b"x", PEER.ipv4(PEER_PORT))
    ));
    see!(ours.connect(mapped(PEER, PEER_PORT)));
    carried_by(Carrier::Either);
    let four = ipv4_peer(SOCK_DGRAM).connected(OURS.ipv4(OUR_PORT));
    see!((four.write(b"four"), four.read(1), ours.recv_now()));
}

fn bound_to_a_mapped_address() {
    let (ours, four) = (udp().bound(mapped(OURS, OUR_PORT)), ipv4_peer(SOCK_DGRAM));
    see!((
        ours.send_to(b"x", mapped(PEER, PEER_PORT)),
        four.recv_from(1)
    ));
    see!(ours.send_to(b"x", peer_address()));
    see!(udp().bound(our_address()).connect(mapped(PEER, PEER_PORT)));
}

fn mapped_wildcard() {
    let listener = tcp().listening(Address(
        (Ipv4Addr::UNSPECIFIED.to_ipv6_mapped(), OUR_PORT).into(),
    ));
    see!(listener.name());
    serves(
        &listener,
        &ipv4_peer(SOCK_STREAM).connected(OURS.ipv4(OUR_PORT)),
    );
    carried_by(Carrier::Either);
    see!(peer_tcp().connect(our_address()));
}

/// Linux lets an IPv6 datagram socket take a `sockaddr_in`.
fn plain_ipv4_destination() {
    let (ours, four) = (udp().bound(wildcard(OUR_PORT)), ipv4_peer(SOCK_DGRAM));
    see!((ours.send_to(b"x", PEER.ipv4(PEER_PORT)), four.recv_from(1)));
    see!((
        ours.connect(PEER.ipv4(PEER_PORT)),
        ours.name(),
        ours.peer_name()
    ));
    exchange(&ours, &four.connected(OURS.ipv4(OUR_PORT)));
}

fn wrong_families() {
    let _traffic = connection();
    see!((
        tcp().connect(PEER.ipv4(PEER_PORT)),
        tcp().bind(OURS.ipv4(0))
    ));
    see!(tcp().connect_raw(PEER.ipv4(PEER_PORT).encode().with_length(28)));
    let four = |kind| Descriptor::socket(AF_INET, kind, 0).unwrap();
    see!((
        four(SOCK_STREAM).connect(peer_address()),
        four(SOCK_STREAM).connect(mapped(PEER, PEER_PORT))
    ));
    see!((
        four(SOCK_DGRAM).send_to(b"x", peer_address()),
        four(SOCK_DGRAM).bind(our_address())
    ));
}

/// RFC 2133's `sockaddr_in6` had no scope.
fn old_address_length() {
    let (ours, listener) = (tcp(), peer_listener());
    see!(ours.bind_raw(our_address().encode().with_length(24)));
    see!(ours.connect_raw(peer_address().encode().with_length(24)));
    exchange(&ours, &listener.accept().unwrap());
}

fn only_ipv6_is_fixed_once_bound() {
    for socket in [connection().0, listener(), datagram_pair().0] {
        see!((
            socket.set(IPPROTO_IPV6, IPV6_V6ONLY, 1),
            socket.get(IPPROTO_IPV6, IPV6_V6ONLY)
        ));
    }
}

fn reconnect_to_the_other_version() {
    let (ours, six) = connected_datagram_pair();
    exchange(&ours, &six);
    see!((
        ours.disconnect(),
        ours.connect(mapped(PEER, PEER_PORT)),
        ours.name()
    ));
    exchange(&ours, &ipv4_peer(SOCK_DGRAM).connected(OURS.ipv4(OUR_PORT)));
}

fn link_local() {
    carried_by(Carrier::Kernel);
    let address = |host| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, host);
    Host::Ours.ip(format!("address add {}/64 dev eth0 nodad", address(1)));
    Host::Peer.ip(format!("address add {}/64 dev eth0 nodad", address(2)));
    let scope = call!(if_nametoindex(c"eth0".as_ptr())).unwrap() as u32;
    let scoped =
        |host, port, scope| Address(SocketAddrV6::new(address(host), port, 0, scope).into());
    let (listener, their_listener) = (listener(), peer_tcp().listening(wildcard(PEER_PORT)));
    see!(tcp().connect(scoped(2, PEER_PORT, 0)));
    let ours = tcp().connected(scoped(2, PEER_PORT, scope));
    let peer = their_listener.accept().unwrap();
    see!(ours.peer_name());
    exchange(&ours, &peer);
    let SocketAddr::V6(mut back) = peer.peer_name().unwrap().0 else {
        unreachable!()
    };
    back.set_port(OUR_PORT);
    let caller = peer_tcp().connected(Address(back.into()));
    exchange(&listener.accept().unwrap(), &caller);
}
