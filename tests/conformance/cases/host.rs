//! The host's routes, addresses, links and neighbours, and changes to them under a running program.

use super::flows::*;
use crate::kit::*;
use crate::proof::{becomes_accelerated, is_accelerated};

cases! {
    FAMILIES: [
        through_a_gateway, route_appears, route_disappears, route_moves_to_another_link,
        gateway_changes, preferred_source, policy_by_source, policy_by_port, two_interfaces,
        asymmetric_routes, address_appears, address_disappears, mtu_falls, mtu_rises, route_mtu,
        neighbour_changes_its_mac, neighbour_is_forgotten, dead_neighbour_delays_nobody,
        stream_finds_the_path_mtu, datagram_finds_the_path_mtu, link_goes_down_and_up,
    ],
    IPV4: [
        our_mac_changes, link_is_deleted, default_hop_limit, ping_is_still_answered,
        plain_sockets_work_beside_ours,
    ],
}

fn through_a_gateway() {
    behind_the_peer();
    let flows = Flows::to(REMOTE);
    see!((flows.sources(), flows.next_hops("eth0")));
    let (listener, peer) = (
        listener(),
        peer_tcp()
            .bound(REMOTE.port(PEER_PORT))
            .connected(our_address()),
    );
    let (ours, from) = listener.accept_with(0).unwrap();
    see!((from, transfer(&ours, &peer, 100_000)));
}

fn route_appears() {
    let (ours, _traffic) = (udp(), connection());
    see!((
        tcp().connect(REMOTE.port(PEER_PORT)),
        ours.send_to(b"x", REMOTE.port(PEER_PORT))
    ));
    behind_the_peer();
    let peer = peer_udp().bound(REMOTE.port(PEER_PORT));
    see!((ours.send_to(b"x", REMOTE.port(PEER_PORT)), peer.read(1)));
    Flows::to(REMOTE).work();
}

fn route_disappears() {
    behind_the_peer();
    let flows = Flows::to(REMOTE);
    let [(stream, stream_peer), (datagrams, _)] = &flows.0;
    flows.work();
    await_acknowledged(stream);
    route("del", PEER);
    see!((datagrams.write(b"x"), tcp().connect(REMOTE.port(PEER_PORT))));
    see!((
        stream.write(b"waits"),
        stream_peer.poll(POLLIN, SHORT_MS),
        stream.events()
    ));
    route("add", PEER);
    see!(stream_peer.read(9));
    flows.work();
}

fn route_moves_to_another_link() {
    second_link();
    behind_the_peer();
    let flows = Flows::to(REMOTE);
    see!(flows.next_hops("eth0"));
    route("replace", PEER_SECOND);
    see!((flows.next_hops("eth1"), flows.sources()));
    see!(Flows::to(REMOTE).sources());
}

fn gateway_changes() {
    behind_the_peer();
    let flows = Flows::to(REMOTE);
    see!(flows.next_hops("eth0"));
    Host::Ours.ip(format!(
        "neighbour add {} lladdr 02:00:00:00:00:77 dev eth0",
        VACANT.ip()
    ));
    route("replace", VACANT);
    for (ours, _) in &flows.0 {
        let tap = Tap::new();
        see!((ours.write(b"x"), tap.next_with_data().destination_mac));
        route("replace", PEER);
        await_acknowledged(ours);
        route("replace", VACANT);
    }
    route("replace", PEER);
}

fn preferred_source() {
    behind_the_peer();
    see!(Flows::to(REMOTE).sources());
    Host::Ours.add_address(VACANT, "eth0");
    for source in [VACANT, OURS] {
        Host::Ours.ip(format!(
            "route replace {} via {} src {}",
            REMOTE.ip(),
            PEER.ip(),
            source.ip()
        ));
        see!(Flows::to(REMOTE).sources());
    }
}

fn policy_by_source() {
    policy(&format!("from {}", OURS_SECOND.ip()));
    see!(Flows::started(OURS_SECOND.port(0), REMOTE.port(0)).next_hops("eth1"));
    see!(Flows::started(OURS.port(0), REMOTE.port(0)).next_hops("eth0"));
}

fn policy_by_port() {
    policy(&format!("dport {PEER_PORT}"));
    see!(Flows::started(wildcard(0), REMOTE.port(PEER_PORT)).next_hops("eth1"));
    see!(Flows::started(wildcard(0), REMOTE.port(0)).next_hops("eth0"));
}

fn two_interfaces() {
    let (listener, datagrams) = (listener(), udp().bound(wildcard(OUR_PORT)));
    second_link();
    let flows = [Flows::to(PEER), Flows::to(PEER_SECOND)];
    see!((
        flows[0].next_hops("eth0"),
        flows[1].next_hops("eth1"),
        flows[1].sources()
    ));
    let serve = |listener: &Descriptor, datagrams: &Descriptor, place: Place| {
        let peer = peer_tcp().connected(place.port(listener.port()));
        let ours = listener.accept().unwrap();
        exchange(&ours, &peer);
        peer_udp()
            .send_to(b"x", place.port(datagrams.port()))
            .unwrap();
        see!((ours.name(), datagrams.recv_from(1)));
    };
    let later = (
        tcp().listening(wildcard(OUR_PORT + 1)),
        udp().bound(wildcard(OUR_PORT + 1)),
    );
    serve(&later.0, &later.1, OURS);
    serve(&later.0, &later.1, OURS_SECOND);
    serve(&listener, &datagrams, OURS_SECOND);
}

/// We send over the first link, and the peer answers over the second.
fn asymmetric_routes() {
    second_link();
    Flows::to(PEER).work();
    carried_by(Carrier::Either);
    Host::Peer.ip(format!("route add {} via {}", OURS.ip(), OURS_SECOND.ip()));
    let flows = Flows::to(PEER).accelerated();
    see!(flows.next_hops("eth0"));
    carried_by(Carrier::Either);
    let (listener, peer) = (tcp().listening(our_address()), peer_client());
    let ours = listener.accept().unwrap();
    becomes_accelerated(|| exchange(&ours, &peer));
    is_accelerated(|| see!(transfer(&peer, &ours, 50_000)));
}

fn address_appears() {
    let (listener, datagrams) = (listener(), udp().bound(wildcard(OUR_PORT)));
    see!(tcp().bind(VACANT.port(0)));
    Host::Ours.add_address(VACANT, "eth0");
    let flows = Flows::between(VACANT.port(0), PEER.port(0));
    flows.work();
    see!(flows.sources());
    let peer = peer_tcp().connected(VACANT.port(OUR_PORT));
    let ours = listener.accept().unwrap();
    exchange(&ours, &peer);
    see!((
        ours.name(),
        peer_udp().send_to(b"x", VACANT.port(OUR_PORT)),
        datagrams.read(1)
    ));
}

fn address_disappears() {
    Host::Ours.add_address(VACANT, "eth0");
    let (kept, lost) = (
        Flows::between(OURS.port(0), PEER.port(0)),
        Flows::between(VACANT.port(0), PEER.port(0)),
    );
    let any = udp().bound(wildcard(OUR_PORT));
    lost.work();
    await_acknowledged(&lost.0[0].1);
    Host::Ours.remove_address(VACANT, "eth0");
    see!(tcp().bind(VACANT.port(0)));
    peer_udp()
        .send_to(b"not ours now", VACANT.port(OUR_PORT))
        .unwrap();
    flush_link();
    see!(any.recv_now());
    kept.work();
    Host::Ours.add_address(VACANT, "eth0");
    lost.work();
}

fn set_mtu(mtu: u32) {
    for host in [Host::Ours, Host::Peer] {
        host.ip(format!("link set eth0 mtu {mtu}"));
    }
}

fn forbid_fragments(socket: &Descriptor) {
    let (level, option) = by_version(
        (IPPROTO_IP, IP_MTU_DISCOVER),
        (IPPROTO_IPV6, IPV6_MTU_DISCOVER),
    );
    socket.set(level, option, IP_PMTUDISC_DO).unwrap();
}

fn fits(flows: &Flows, datagram: usize) {
    let [(stream, stream_peer), (datagrams, datagram_peer)] = &flows.0;
    see!((
        transfer(stream, stream_peer, 200_000),
        transfer(stream_peer, stream, 200_000)
    ));
    see!(stream.get(IPPROTO_TCP, TCP_MAXSEG));
    forbid_fragments(datagrams);
    let largest = datagram - by_version(28, 48);
    see!(datagrams.write(&pattern(largest + 1)));
    see!((datagrams.write(&pattern(largest)), datagram_peer.read(9000)));
    see!((datagram_peer.write(&pattern(largest)), datagrams.read(9000)));
}

fn mtu_falls() {
    let flows = Flows::to(PEER);
    flows.work();
    set_mtu(1300);
    fits(&flows, 1300);
}

fn mtu_rises() {
    Flows::to(PEER).work();
    set_mtu(9000);
    fits(&Flows::to(PEER), 9000);
}

fn route_mtu() {
    behind_the_peer();
    Host::Ours.ip(format!(
        "route replace {} via {} mtu 1300",
        REMOTE.ip(),
        PEER.ip()
    ));
    fits(&Flows::to(REMOTE), 1300);
}

fn announce_changes(host: Host) {
    host.sysctl(
        by_version("ipv4/conf/eth0/arp_notify", "ipv6/conf/eth0/ndisc_notify"),
        "1",
    );
    host.sysctl(
        by_version("ipv4/neigh/eth0/locktime", "ipv6/neigh/eth0/locktime"),
        "0",
    );
}

fn neighbour_changes_its_mac() {
    [Host::Ours, Host::Peer]
        .into_iter()
        .for_each(announce_changes);
    let flows = Flows::to(PEER);
    see!(flows.next_hops("eth0"));
    Host::Peer.ip("link set eth0 address 02:00:00:00:00:99");
    flows.work();
    see!(flows.next_hops("eth0"));
}

fn our_mac_changes() {
    [Host::Ours, Host::Peer]
        .into_iter()
        .for_each(announce_changes);
    let flows = Flows::to(PEER);
    flows.work();
    Host::Ours.ip("link set eth0 address 02:00:00:00:00:99");
    flows.work();
    see!(Flows::to(PEER).sources());
}

fn neighbour_is_forgotten() {
    let flows = Flows::to(PEER);
    flows.work();
    Host::Ours.ip("neighbour flush dev eth0");
    flows.work();
    Host::Ours.ip("neighbour flush dev eth0");
    see!(Flows::to(PEER).next_hops("eth0"));
}

fn dead_neighbour_delays_nobody() {
    Host::Ours.sysctl(
        &format!("{}/neigh/eth0/retrans_time_ms", by_version("ipv4", "ipv6")),
        "60000",
    );
    let (flows, stuck) = (Flows::to(PEER), tcp().nonblocking());
    see!(stuck.connect(VACANT.port(PEER_PORT)));
    (0..50).for_each(|_| flows.work());
    see!((Flows::to(PEER).sources(), stuck.events()));
    carried_by(Carrier::Either);
    let (ours, peer) = datagram_pair();
    for _ in 0..5 {
        see!((
            ours.send_to(b"lost", VACANT.port(PEER_PORT)),
            ours.send_to(b"live", peer_address()),
            peer.read(9)
        ));
    }
}

fn stream_finds_the_path_mtu() {
    add_remote_host(1300);
    let listener = Host::Remote.tcp().listening(REMOTE.port(PEER_PORT));
    let (ours, remote) = (
        tcp().connected(REMOTE.port(PEER_PORT)),
        listener.accept().unwrap(),
    );
    see!(ours.get(IPPROTO_TCP, TCP_MAXSEG));
    // One full segment: a router on veth passes larger batches on without a look at their size.
    see!((
        transfer(&ours, &remote, 1400),
        ours.get(IPPROTO_TCP, TCP_MAXSEG)
    ));
    see!((transfer(&ours, &remote, 300_000), ours.take_error()));
}

fn datagram_finds_the_path_mtu() {
    add_remote_host(1300);
    let remote = Host::Remote.udp().bound(REMOTE.port(PEER_PORT));
    let ours = udp().connected(REMOTE.port(PEER_PORT));
    forbid_fragments(&ours);
    see!((ours.write(b"small"), remote.read(9)));
    see!(ours.write(&pattern(1400)));
    ours.await_event(POLLERR);
    see!((ours.take_error(), ours.write(&pattern(1400))));
    see!((ours.write(&pattern(1200)), remote.read(2000)));
    carried_by(Carrier::Kernel);
    see!((
        udp().send_to(&pattern(1400), REMOTE.port(PEER_PORT)),
        remote.read(2000)
    ));
}

fn link_goes_down_and_up() {
    Host::Ours.sysctl("ipv6/conf/eth0/keep_addr_on_down", "1");
    Host::Ours.sysctl("ipv6/conf/eth0/accept_dad", "0");
    let flows = Flows::to(PEER);
    let [(stream, stream_peer), (datagrams, _)] = &flows.0;
    flows.work();
    Host::Ours.ip("link set eth0 down");
    see!((
        datagrams.write(b"x"),
        stream.write(b"waits"),
        tcp().connect(peer_address())
    ));
    Host::Ours.ip("link set eth0 up");
    see!(stream_peer.read(9));
    flows.work();
}

fn link_is_deleted() {
    second_link();
    let (kept, lost) = (Flows::to(PEER), Flows::to(PEER_SECOND));
    let [(stream, _), (datagrams, _)] = &lost.0;
    lost.work();
    Host::Ours.ip("link del eth1");
    see!(datagrams.write(b"x"));
    stream.set(IPPROTO_TCP, TCP_USER_TIMEOUT, 200).unwrap();
    see!(stream.write(b"x").and_then(|_| stream.read(1)).is_err());
    kept.work();
}

fn default_hop_limit() {
    Host::Ours.sysctl("ipv4/ip_default_ttl", "99");
    for (ours, peer) in &Flows::to(PEER).0 {
        let tap = Tap::new();
        exchange(ours, peer);
        see!(tap.next_with_data().hop_limit);
    }
}

fn ping_is_still_answered() {
    let (_traffic, ping) = (
        connection(),
        Host::Peer.socket(AF_INET, SOCK_RAW, IPPROTO_ICMP),
    );
    ping.send_to(&[8, 0, 0xf7, 0xff, 0, 0, 0, 0], OURS.port(0))
        .unwrap();
    see!(ping.read(64).map(|reply| Bytes(reply.0[20..].into())));
}

fn plain_sockets_work_beside_ours() {
    let (flows, _listener) = (Flows::to(PEER), listener());
    flows.work();
    carried_by(Carrier::Kernel);
    let plain = Host::Ours.tcp().listening(OURS.port(OUR_PORT + 1));
    let peer = peer_tcp().connected(OURS.port(OUR_PORT + 1));
    see!(transfer(&plain.accept().unwrap(), &peer, 100_000));
    let listener = peer_listener();
    let plain = Host::Ours.tcp().connected(peer_address());
    see!(transfer(&listener.accept().unwrap(), &plain, 100_000));
}
