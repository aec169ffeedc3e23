//! Hosts with more than one path: packets by any link, multipath routes, routing rules and
//! reverse-path filtering.

use super::flows::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    VERSIONS: [
        answers_move_to_a_second_link, answers_come_by_a_second_link, answers_move_to_a_bridge,
        answers_come_by_a_bridge, accepted_by_a_bridge, multipath, rule_on_the_source_port,
        rule_on_the_protocol, rule_on_the_user, rule_on_the_type_of_service,
        rule_appears_under_live_flows,
    ],
    IPV4: [unroutable_source, source_on_the_wrong_link, path_filter_is_turned_on],
}

fn answer_by_the_second_link(verb: &str) {
    carried_by(Carrier::Either);
    Host::Peer.ip(format!(
        "route {verb} {} via {}",
        OURS.ip(),
        OURS_SECOND.ip()
    ));
}

/// A second link whose end is a bridge, which no driver serves.
fn bridged_link() {
    add_link();
    carried_by(Carrier::Either);
    Host::Ours.remove_address(OURS_SECOND, "eth1");
    for change in ["add br0 type bridge", "set eth1 master br0", "set br0 up"] {
        Host::Ours.ip(format!("link {change}"));
    }
    Host::Ours.add_address(OURS_SECOND, "br0");
}

/// A reset from the kernel, which does not know the connection, would end this.
pub(super) fn carries_on(ours: &Descriptor, peer: &Descriptor) {
    see!((transfer(peer, ours, 100_000), transfer(ours, peer, 100_000)));
    see!((ours.take_error(), peer.take_error()));
}

fn answers_move_to_a_second_link() {
    second_link();
    // A socket that is bound to the wildcard would have every link opened at once.
    let mut flows = Flows::between(OURS.port(0), PEER.port(0));
    flows.work();
    for verb in ["add", "del"] {
        answer_by_the_second_link(verb);
        carries_on(&flows.0[0].0, &flows.0[0].1);
        flows = flows.accelerated();
    }
}

fn answers_come_by_a_second_link() {
    second_link();
    answer_by_the_second_link("add");
    let listener = peer_listener();
    let (ours, peer) = (tcp().connected(peer_address()), listener.accept().unwrap());
    carries_on(&ours, &peer);
    becomes_accelerated(|| exchange(&ours, &peer));
}

/// The peer answers by the bridge, and then by the first link.
fn leave_the_bridge(ours: &Descriptor, peer: &Descriptor) {
    carries_on(ours, peer);
    is_with_the_kernel(|| exchange(ours, peer));
    answer_by_the_second_link("del");
    carries_on(ours, peer);
}

fn answers_move_to_a_bridge() {
    bridged_link();
    let flows = Flows::started(wildcard(0), PEER.port(0));
    answer_by_the_second_link("add");
    flows.work();
    leave_the_bridge(&flows.0[0].0, &flows.0[0].1);
    flows.work();
}

fn answers_come_by_a_bridge() {
    bridged_link();
    answer_by_the_second_link("add");
    let flows = Flows::to(PEER);
    flows.work();
    leave_the_bridge(&flows.0[0].0, &flows.0[0].1);
    flows.work();
}

fn accepted_by_a_bridge() {
    bridged_link();
    answer_by_the_second_link("add");
    let listener = listener();
    let peer = peer_tcp().bound(peer_address()).connected(our_address());
    leave_the_bridge(&listener.accept().unwrap(), &peer);
}

/// Whether each flow's next message leaves by the second link.
fn by_the_second_link(flows: &Flows) -> [bool; 2] {
    flows.0.each_ref().map(|(ours, peer)| {
        let tap = Tap::on("eth1");
        exchange(ours, peer);
        tap.drain()
            .iter()
            .any(|it| it.payload.0.starts_with(b"ping"))
    })
}

/// The hash has one key for the whole machine, so with fixed ports both runs choose alike.
fn multipath() {
    second_link();
    Host::Peer.add_inner_address(REMOTE);
    // Linux prefers the next hop whose link has the source address, so ours is on neither.
    let source = Place(
        [198, 18, 8, 1].into(),
        [0x2001, 0xdb8, 8, 0, 0, 0, 0, 1].into(),
    );
    Host::Ours.add_inner_address(source);
    Host::Peer.ip(format!("route add {} via {}", source.ip(), OURS.ip()));
    let version = by_version("ipv4", "ipv6");
    Host::Ours.sysctl(&format!("{version}/fib_multipath_hash_policy"), "1");
    let [remote, first, second] = [REMOTE, PEER, PEER_SECOND].map(Place::ip);
    Host::Ours.ip(format!(
        "route add {remote} nexthop via {first} nexthop via {second}"
    ));
    carried_by(Carrier::Either);
    let open = |port| Flows::between(source.port(port), REMOTE.port(port));
    let all: Vec<_> = (7100..7124).map(open).collect();
    becomes_accelerated(|| all.iter().for_each(Flows::work));
    carried_by(Carrier::Sidewire);
    let links: Vec<_> = all.iter().flat_map(by_the_second_link).collect();
    assert!(links.contains(&true) && links.contains(&false));
    see!(links);
}

fn links_from(port: u16) -> [bool; 2] {
    by_the_second_link(&Flows::started(OURS.port(port), REMOTE.port(0)))
}

fn rule_on_the_source_port() {
    policy(&format!("sport {OUR_PORT}"));
    see!((links_from(OUR_PORT), links_from(OUR_PORT + 1)));
}

fn rule_on_the_protocol() {
    policy("ipproto tcp");
    see!(links_from(OUR_PORT));
}

fn rule_on_the_user() {
    policy("uidrange 1000-2000");
    see!(links_from(OUR_PORT));
    carried_by(Carrier::Either);
    Host::Ours.ip("rule add uidrange 0-0 table 7");
    see!(links_from(OUR_PORT + 1));
}

fn rule_on_the_type_of_service() {
    policy("tos 0x10");
    see!(links_from(OUR_PORT));
    carried_by(Carrier::Either);
    let (level, option) = by_version((IPPROTO_IP, IP_TOS), (IPPROTO_IPV6, IPV6_TCLASS));
    let there = REMOTE.port(PEER_PORT);
    let marked = |ours: Descriptor| {
        ours.with(level, option, 0x10)
            .bound(OURS.port(0))
            .connected(there)
    };
    let (listener, receiver) = (peer_tcp().listening(there), peer_udp().bound(there));
    let (stream, datagrams) = (marked(tcp()), marked(udp()));
    let receiver = receiver.connected(datagrams.name().unwrap());
    let flows = Flows([(stream, listener.accept().unwrap()), (datagrams, receiver)]);
    see!(by_the_second_link(&flows.accelerated()));
}

fn rule_appears_under_live_flows() {
    policy(&format!("dport {CLOSED_PORT}"));
    let flows = Flows::started(OURS.port(0), REMOTE.port(PEER_PORT));
    see!(by_the_second_link(&flows));
    carried_by(Carrier::Either);
    Host::Ours.ip(format!("rule add dport {PEER_PORT} table 7"));
    see!(by_the_second_link(&flows.accelerated()));
}

fn filter_paths() {
    Host::Ours.sysctl("ipv4/conf/all/rp_filter", "1");
}

/// Tries our port from [`REMOTE`], by the first link, and then from the peer's own address.
fn hear_from_remote() {
    filter_paths();
    carried_by(Carrier::Either);
    let (listener, ours) = (listener(), udp().bound(wildcard(OUR_PORT)));
    let remote = peer_udp().bound(REMOTE.port(0)).connected(our_address());
    see!((passes(&remote, &ours), passes(&remote, &ours)));
    see!((
        attempt(peer_tcp().bound(REMOTE.port(0)), our_address()),
        listener.events()
    ));
    let peer = peer_udp().connected(our_address());
    becomes_accelerated(|| assert!(passes(&peer, &ours)));
}

fn unroutable_source() {
    Host::Peer.add_inner_address(REMOTE);
    hear_from_remote();
}

fn source_on_the_wrong_link() {
    second_link();
    Host::Peer.add_inner_address(REMOTE);
    route("add", PEER_SECOND);
    hear_from_remote();
}

fn path_filter_is_turned_on() {
    Host::Peer.add_inner_address(REMOTE);
    let ours = udp().bound(wildcard(OUR_PORT));
    let remote = peer_udp().bound(REMOTE.port(0)).connected(our_address());
    see!(passes(&remote, &ours));
    carried_by(Carrier::Either);
    filter_paths();
    becomes_blocked(&remote, &ours);
    route("add", PEER);
    becomes_accelerated(|| assert!(passes(&remote, &ours)));
    route("del", PEER);
    becomes_blocked(&remote, &ours);
    see!(passes(&remote, &ours));
}
