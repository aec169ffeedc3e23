//! Multicast on a host with rules: the kernel judges each sender's first datagram.

use super::*;
use crate::cases::firewall::{Direction, Filter, outlast_a_change};

cases! {
    FIREWALLED_GROUPS: [
        accelerated_after_the_first, closed_by_policy, closed_to_one_sender, closed_later,
        burst_arrives_in_order,
    ],
    FIREWALLED: [sending_is_judged],
    GROUPS_BY_VERSION: [closed_later_by_iptables_legacy, closed_later_by_a_netdev_hook],
}

fn hears(ours: &Descriptor, peer: &Descriptor) -> bool {
    peer.send_to(b"tick", GROUP.port(ours.port())).unwrap();
    ours.poll(POLLIN, 250).unwrap().bits != 0 && ours.read(9).is_ok()
}

/// Has the kernel deliver a sender's first datagram, and sidewire more.
fn start(ours: &Descriptor, peer: &Descriptor) {
    carried_by(Carrier::Either);
    see!(hears(ours, peer));
    accelerated();
    see!((0..10).all(|_| hears(ours, peer)));
}

fn other_publisher() -> Descriptor {
    let socket = peer_udp().bound(PEER.port(CLOSED_PORT));
    socket.sending_by(index_of(Host::Peer, "eth0"))
}

fn accelerated_after_the_first() {
    let ours = subscriber();
    start(&ours, &publisher());
    start(&ours, &other_publisher());
}

fn closed_by_policy() {
    let guarded = udp().sharing(wildcard(GUARDED_PORT)).joined(GROUP);
    let (open, peer) = (subscriber(), publisher());
    start(&open, &peer);
    carried_by(Carrier::Either);
    see!((hears(&guarded, &peer), hears(&guarded, &peer)));
}

fn closed_to_one_sender() {
    Host::Ours.firewall("input", &format!("udp sport {CLOSED_PORT} drop"));
    let ours = subscriber();
    start(&ours, &publisher());
    carried_by(Carrier::Either);
    see!(hears(&ours, &other_publisher()));
}

fn closed_later_by(filter: Filter) {
    let (ours, peer) = (subscriber(), publisher());
    start(&ours, &peer);
    carried_by(Carrier::Either);
    filter.close(Direction::In, OUR_PORT);
    eventually(|| !hears(&ours, &peer));
    see!(hears(&ours, &peer));
    filter.open();
    // The kernel counts a shared group's copies, so its counters never stand still.
    outlast_a_change(|| _ = hears(&ours, &peer));
    start(&ours, &peer);
}

fn closed_later() {
    closed_later_by(Filter::Nftables);
}

fn closed_later_by_iptables_legacy() {
    closed_later_by(Filter::IptablesLegacy);
}

fn closed_later_by_a_netdev_hook() {
    closed_later_by(Filter::Netdev);
}

fn burst_arrives_in_order() {
    const BURST: u8 = 120;
    let (ours, index) = (subscriber(), index_of(Host::Peer, "eth0"));
    for _ in 0..10 {
        let peer = peer_udp().sending_by(index);
        carried_by(Carrier::Either);
        let read = |_| {
            ours.await_event(POLLIN);
            ours.read(9).unwrap().0[0]
        };
        let send = |number| _ = peer.send_to(&[number], GROUP.port(OUR_PORT)).unwrap();
        let (numbers, ()) = together(
            || (0..BURST).map(read).collect::<Vec<_>>(),
            || (0..BURST).for_each(send),
        );
        see!((numbers.into_iter().eq(0..BURST), ours.recv_now()));
        accelerated();
        see!(hears(&ours, &peer));
    }
}

fn sending_is_judged() {
    let peer = peer_udp().bound(wildcard(OUR_PORT));
    peer.join_at(GROUP, index_of(Host::Peer, "eth0")).unwrap();
    let looping = by_version(IP_MULTICAST_LOOP, IPV6_MULTICAST_LOOP);
    let ours = udp()
        .with(level(), looping, 0)
        .sending_by(index_of(Host::Ours, "eth0"));
    for _ in 0..10 {
        see!((ours.send_to(b"tick", GROUP.port(OUR_PORT)), peer.read(9)));
    }
    carried_by(Carrier::Either);
    for _ in 0..2 {
        see!(ours.send_to(b"x", GROUP.port(GUARDED_PORT)));
    }
    Filter::Nftables.close(Direction::Out, OUR_PORT);
    eventually(|| ours.send_to(b"x", GROUP.port(OUR_PORT)) == Err(Errno(EPERM)));
}
