//! A route's metrics are honoured, or leave its flows to the kernel.

use super::flows::*;
use super::routing::carries_on;
use crate::kit::*;
use crate::proof::*;

cases! {
    CONNECTIONS: [segment_size, hop_limit, other_routes_stay_accelerated, without_effect],
    VERSIONS: [
        appears_under_a_listener, appears_under_a_connection, datagrams_ignore_those_of_tcp,
        datagram_hop_limit,
    ],
    IPV6: [hop_limit_of_the_interface],
    IPV4: [handshake, locked_mtu, goes_away],
}

pub(super) fn route_with(metrics: &str) {
    Host::Ours.ip(format!("route replace {} dev eth0 {metrics}", PEER.ip()));
}

fn kernel_connection(metrics: &str) -> (Descriptor, Descriptor) {
    route_with(metrics);
    carried_by(Carrier::Either);
    let (ours, peer) = connection();
    is_with_the_kernel(|| exchange(&ours, &peer));
    (ours, peer)
}

pub(super) fn next_hop_limit(ours: &Descriptor, peer: &Descriptor) -> u8 {
    let tap = Tap::new();
    exchange(ours, peer);
    tap.next_with_data().hop_limit
}

fn segment_size() {
    let (_ours, peer) = kernel_connection("advmss 1000");
    see!(peer.get(IPPROTO_TCP, TCP_MAXSEG));
}

fn hop_limit() {
    let (ours, peer) = kernel_connection("hoplimit 5");
    see!(next_hop_limit(&ours, &peer));
}

fn handshake() {
    let (ours, peer) = kernel_connection("features ecn congctl reno window 20000");
    // `tcpi_options`, and the shifts of both windows.
    see!(
        peer.get_bytes(IPPROTO_TCP, TCP_INFO, 7)
            .unwrap()
            .0
            .split_off(5)
    );
    see!(ours.get_bytes(IPPROTO_TCP, TCP_CONGESTION, 4));
}

fn other_routes_stay_accelerated() {
    let (remote, gateway) = (REMOTE.ip(), PEER.ip());
    Host::Ours.ip(format!("route add {remote} via {gateway} initcwnd 30"));
    if variant().accepts {
        carried_by(Carrier::Either);
    }
    let (ours, peer) = connection();
    is_accelerated(|| carries_on(&ours, &peer));
}

fn without_effect() {
    route_with("hoplimit 64 congctl cubic fastopen_no_cookie 1 mtu 1400");
    let (ours, peer) = connection();
    see!(next_hop_limit(&ours, &peer));
    see!(peer.get(IPPROTO_TCP, TCP_MAXSEG));
}

fn appears_under_a_listener() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    route_with("advmss 1000");
    eventually(|| {
        let (peer, _ours) = (peer_client(), listener.accept().unwrap());
        peer.get(IPPROTO_TCP, TCP_MAXSEG).unwrap() <= 1000
    });
    carries_on(&ours, &peer);
}

fn appears_under_a_connection() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    route_with("hoplimit 5");
    eventually(|| next_hop_limit(&ours, &peer) == 5);
    is_with_the_kernel(|| carries_on(&ours, &peer));
}

fn goes_away() {
    route_with("initrwnd 20");
    let _earlier = tcp().listening(wildcard(0));
    route_with("mtu 1500");
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    carries_on(&ours, &peer);
}

fn datagrams_ignore_those_of_tcp() {
    route_with("advmss 1000 initcwnd 30 quickack 1");
    let (ours, peer) = connected_datagram_pair();
    see!(next_hop_limit(&ours, &peer));
}

fn datagram_hop_limit() {
    route_with("hoplimit 5");
    carried_by(Carrier::Kernel);
    let (ours, peer) = connected_datagram_pair();
    see!(next_hop_limit(&ours, &peer));
}

fn locked_mtu() {
    route_with("mtu lock 1400");
    carried_by(Carrier::Kernel);
    for (ours, peer) in &Flows::to(PEER).0 {
        let tap = Tap::new();
        exchange(ours, peer);
        see!(tap.next_with_data().dont_fragment);
    }
}

fn hop_limit_of_the_interface() {
    Host::Ours.sysctl("ipv6/conf/eth0/hop_limit", "9");
    carried_by(Carrier::Kernel);
    for (ours, peer) in &Flows::to(PEER).0 {
        see!(next_hop_limit(ours, peer));
    }
}
