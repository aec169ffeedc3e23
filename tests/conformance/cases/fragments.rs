//! What no flow rule matches: fragments, packets with IPv6 extension headers, and broadcast.

use super::routing::carries_on;
use crate::kit::*;
use crate::proof::*;
use std::net::{Ipv4Addr, Ipv6Addr};

cases! {
    FAMILIES: [
        inbound, outbound, wake_every_wait, peeked_and_truncated, mixed_with_small_ones, forbidden,
        large_then_small, small_then_large, in_order_with_timestamps, small_ones_follow_into_the_kernel,
    ],
    IPV6: [
        extension_headers, extension_headers_from_a_client, extension_headers_from_a_server,
        datagrams_with_extension_headers, datagrams_with_several_extension_headers,
        extension_headers_as_the_queue_moves,
    ],
    IPV4: [
        broadcast_needs_permission, broadcast_out, broadcast_in, batch_from_both_paths,
        room_in_the_kernels_half, small_one_waits_its_turn, listener_shows_no_filter, fragmented_segments,
        fragmented_beside_the_listener, fragmented_after_the_listener, fragmented_before_accept,
        fragmented_on_a_bound_port,
    ],
}

const SUBNET_BROADCAST: Place = Place(Ipv4Addr::new(198, 18, 0, 255), Ipv6Addr::UNSPECIFIED);
const BROADCAST: Place = Place(Ipv4Addr::BROADCAST, Ipv6Addr::UNSPECIFIED);

fn sizes() -> [usize; 5] {
    let (one_frame, largest) = by_version((1472, 65507), (1452, 65527));
    [one_frame + 1, 3000, 9000, 32768, largest]
}

/// Runs `large` on a socket that is accelerated. From then on `then` must carry small datagrams.
fn between_small_datagrams(then: Carrier, large: impl FnOnce(&Descriptor, &Descriptor)) {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    large(&ours, &peer);
    carried_by(then);
    exchange(&ours, &peer);
    see!("nothing came twice", (ours.recv_now(), peer.recv_now()));
}

/// The socket's small datagrams may have followed the large ones into the kernel.
fn receiving_large(large: impl FnOnce(&Descriptor, &Descriptor)) {
    between_small_datagrams(Carrier::Either, large);
}

fn inbound() {
    receiving_large(|ours, peer| {
        for size in sizes() {
            peer.write(&pattern(size)).unwrap();
            see!(ours.recv_from(1 << 16));
        }
    });
}

fn outbound() {
    between_small_datagrams(Carrier::Sidewire, |ours, peer| {
        for size in sizes() {
            see!((ours.write(&pattern(size)), peer.recv_from(1 << 16)));
        }
    });
}

fn wake_every_wait() {
    receiving_large(|ours, peer| {
        let (epoll, send) = (Epoll::watching(ours, EPOLLIN | EPOLLET), |_| {
            peer.write(&pattern(4000))
        });
        see!(blocked_until(|| ours.read(9000), send));
        see!((
            blocked_until(|| ours.poll(POLLIN, -1), send),
            ours.recv_now()
        ));
        see!((blocked_until(|| epoll.wait(), send), epoll.now()));
        see!((
            blocked_until(|| epoll.wait(), send),
            ours.recv_now(),
            ours.recv_now()
        ));
        peer.write(&pattern(4000)).unwrap();
        eventually(|| ours.recv_now().is_ok());
    });
}

fn peeked_and_truncated() {
    receiving_large(|ours, peer| {
        peer.write(&pattern(5000)).unwrap();
        see!(ours.recv_message(Message::room(&[8]), MSG_PEEK | MSG_TRUNC));
        peer.write(b"small").unwrap();
        flush_link();
        see!(ours.unread());
        see!(
            "the one that was peeked",
            ours.recv_message(Message::room(&[8]), 0)
        );
        see!(ours.read(9));
    });
}

fn mixed_with_small_ones() {
    receiving_large(|ours, peer| {
        let sizes = [10, 2000, 20, 30, 8000, 3000, 40];
        for (from, to) in [(peer, ours), (ours, peer)] {
            for size in sizes {
                from.write(&pattern(size)).unwrap();
            }
            see!(sizes.map(|_| to.read(9000).unwrap()));
        }
    });
}

fn batch_from_both_paths() {
    receiving_large(|ours, peer| {
        peer.write(b"small").unwrap();
        peer.write(&pattern(3000)).unwrap();
        see!(
            ours.recv_batch(2, 0, None)
                .map(|batch| batch.iter().map(|one| one.length).collect::<Vec<_>>())
        );
    });
}

fn in_this_order(sizes: [usize; 2]) {
    receiving_large(|ours, peer| {
        for size in sizes {
            peer.write(&pattern(size)).unwrap();
        }
        flush_link();
        see!(sizes.map(|_| (ours.unread(), ours.read(4000).unwrap().0.len())));
    });
}

fn large_then_small() {
    in_this_order([3000, 5]);
}

fn small_then_large() {
    in_this_order([5, 3000]);
}

fn in_order_with_timestamps() {
    receiving_large(|ours, peer| {
        ours.set(SOL_SOCKET, SO_TIMESTAMPNS, 1).unwrap();
        let sizes = [1, 2, 3, 4000, 5, 6];
        for size in sizes {
            peer.write(&pattern(size)).unwrap();
        }
        flush_link();
        see!(sizes.map(|_| ours.read(4000).unwrap().0.len()));
    });
}

fn datagrams_with_extension_headers() {
    receiving_large(|ours, peer| {
        let padded = with_header_options(peer.duplicate());
        padded.write(b"padded").unwrap();
        padded.set_bytes(IPPROTO_IPV6, IPV6_DSTOPTS, &[]).unwrap();
        padded.write(b"plain").unwrap();
        flush_link();
        see!((ours.read(9), ours.read(9)));
        await_small_ones_in_the_kernel(ours, || peer.write(b"probe"));
    });
}

fn datagrams_with_several_extension_headers() {
    receiving_large(|ours, peer| {
        let padded = with_header_options(peer.duplicate());
        let padding = [0, 0, 1, 4, 0, 0, 0, 0];
        see!(padded.set_bytes(IPPROTO_IPV6, IPV6_HOPOPTS, &padding));
        padded.write(&pattern(3000)).unwrap();
        for option in [IPV6_HOPOPTS, IPV6_DSTOPTS] {
            padded.set_bytes(IPPROTO_IPV6, option, &[]).unwrap();
        }
        padded.write(b"plain").unwrap();
        flush_link();
        see!((ours.read(9), ours.read(9)));
    });
}

/// Returns once the kernel's own socket gets what `send` sends.
pub(super) fn await_small_ones_in_the_kernel(ours: &Descriptor, send: impl Fn() -> Outcome<i64>) {
    let kernels = Descriptor::hidden_copy(ours.fd);
    eventually(|| {
        send().unwrap();
        ours.await_event(POLLIN);
        let is_there = kernels.poll(POLLIN, 0).unwrap().bits != 0;
        ours.read(9).unwrap();
        is_there
    });
}

/// A NIC gives us a small one sooner than the kernel has put the large one before it together.
fn small_ones_follow_into_the_kernel() {
    between_small_datagrams(Carrier::Kernel, |ours, peer| {
        see!((peer.write(&pattern(3000)), ours.read(4000)));
        await_small_ones_in_the_kernel(ours, || peer.write(b"probe"));
    });
}

fn forbidden() {
    let (ours, peer) = connected_datagram_pair();
    let (level, option) = by_version(
        (IPPROTO_IP, IP_MTU_DISCOVER),
        (IPPROTO_IPV6, IPV6_MTU_DISCOVER),
    );
    see!(ours.set(level, option, IP_PMTUDISC_DO));
    see!(ours.write(&pattern(sizes()[0])));
    see!((ours.write(&pattern(sizes()[0] - 1)), peer.read(2000)));
}

fn broadcast_needs_permission() {
    let (ours, peer) = datagram_pair();
    see!((ours.send_to(b"x", peer_address()), peer.read(9)));
    see!(ours.send_to(b"x", SUBNET_BROADCAST.port(PEER_PORT)));
    see!(ours.connect(SUBNET_BROADCAST.port(PEER_PORT)));
}

fn broadcast_out() {
    let ours = udp().with(SOL_SOCKET, SO_BROADCAST, 1).bound(our_address());
    let (peer, local) = (
        peer_udp().bound(wildcard(PEER_PORT)),
        Host::Ours.udp().bound(wildcard(PEER_PORT)),
    );
    see!((ours.send_to(b"unicast", peer_address()), peer.read(9)));
    carried_by(Carrier::Kernel);
    for place in [SUBNET_BROADCAST, BROADCAST] {
        see!(ours.send_to(b"everyone", place.port(PEER_PORT)));
        see!((peer.recv_from(9), local.recv_from(9), peer.recv_now()));
    }
}

fn broadcast_in() {
    let sockets = [(); 2].map(|()| {
        udp()
            .with(SOL_SOCKET, SO_REUSEADDR, 1)
            .bound(wildcard(OUR_PORT))
    });
    let peer = peer_udp()
        .with(SOL_SOCKET, SO_BROADCAST, 1)
        .bound(peer_address());
    carried_by(Carrier::Kernel);
    see!((peer.send_to(b"unicast", our_address()), sockets[1].read(9)));
    for place in [SUBNET_BROADCAST, BROADCAST] {
        peer.send_to(b"everyone", place.port(OUR_PORT)).unwrap();
        see!(
            sockets
                .each_ref()
                .map(|ours| (ours.recv_from(9), ours.recv_now()))
        );
    }
}

/// Datagrams for a neighbour that does not answer wait in the kernel, and fill the send buffer.
fn room_in_the_kernels_half() {
    Host::Ours.sysctl("ipv4/neigh/eth0/retrans_time_ms", "60000");
    between_small_datagrams(Carrier::Sidewire, |ours, _| {
        ours.set(SOL_SOCKET, SO_SNDBUF, 8192).unwrap();
        let epoll = Epoll::watching(ours, EPOLLOUT | EPOLLET);
        see!(epoll.now());
        let send = || ours.send_to_raw(&[0; 1000], MSG_DONTWAIT, VACANT.port(PEER_PORT).encode());
        see!((0..100).find_map(|_| send().err()));
        see!((ours.events(), epoll.now()));
        fill_the_vacancy();
        see!((epoll.wait(), ours.events()));
    });
}

fn fill_the_vacancy() {
    Host::Ours.ip(format!(
        "neighbour replace {} lladdr 02:00:00:00:00:77 dev eth0",
        VACANT.ip()
    ));
}

/// A veth holds nothing back, so a datagram for an absent neighbour stands in for fragments that a
/// NIC has yet to send.
fn small_one_waits_its_turn() {
    Host::Ours.sysctl("ipv4/neigh/eth0/retrans_time_ms", "60000");
    between_small_datagrams(Carrier::Sidewire, |ours, peer| {
        see!(ours.send_to(b"held", VACANT.port(PEER_PORT)));
        see!((ours.write(&pattern(3000)), peer.read(4000)));
        carried_by(Carrier::Kernel);
        see!((ours.write(b"small"), peer.read(9)));
        fill_the_vacancy();
    });
}

/// A socket of the remote host's that allows fragments, where the router's way back to us is narrow.
fn fragmenting_remote() -> Descriptor {
    add_remote_host(1500);
    Host::Remote.ip("link set far gso_max_segs 1");
    Host::Peer.ip(format!("route add {} dev eth0 mtu lock 1000", OURS.ip()));
    (Host::Remote.tcp()).with(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT)
}

fn reassembled() -> bool {
    let counters = read_hidden("/proc/net/snmp");
    let mut rows = counters.lines().map(str::split_whitespace);
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    columns.any(|(name, count)| name == "ReasmOKs" && count != "0")
}

fn survives_fragments(ours: &Descriptor, remote: &Descriptor) {
    exchange(ours, remote);
    carried_by(Carrier::Kernel);
    carries_on(ours, remote);
    assert!(reassembled());
}

fn fragmented_segments() {
    let listener = fragmenting_remote().listening(REMOTE.port(PEER_PORT));
    let ours = tcp().connected(REMOTE.port(PEER_PORT));
    survives_fragments(&ours, &listener.accept().unwrap());
}

fn fragmented_after_the_listener() {
    let (remote, listener) = (fragmenting_remote(), listener());
    let (remote, ours) = (remote.connected(our_address()), listener.accept().unwrap());
    drop(listener);
    survives_fragments(&ours, &remote);
}

fn fragmented_on_a_bound_port() {
    let listener = fragmenting_remote().listening(REMOTE.port(PEER_PORT));
    let ours = tcp().bound(our_address()).connected(REMOTE.port(PEER_PORT));
    survives_fragments(&ours, &listener.accept().unwrap());
}

/// Other peers' connections are accelerated as before.
fn fragmented_beside_the_listener() {
    let (remote, listener) = (fragmenting_remote(), listener());
    let (remote, ours) = (remote.connected(our_address()), listener.accept().unwrap());
    survives_fragments(&ours, &remote);
    let (peer, other) = (peer_client(), listener.accept().unwrap());
    becomes_accelerated(|| exchange(&other, &peer));
}

fn fragmented_before_accept() {
    let (remote, listener) = (fragmenting_remote(), listener());
    let remote = remote.connected(our_address());
    carried_by(Carrier::Kernel);
    remote.write(&pattern(5000)).unwrap();
    await_acknowledged(&remote);
    assert!(reassembled());
    let ours = listener.accept().unwrap();
    see!(ours.read_exactly(5000));
    carries_on(&ours, &remote);
}

fn extension_headers() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    let peer = with_header_options(peer);
    see!((peer.write(b"padded"), ours.read(9)));
    see!((ours.write(b"plain"), peer.read(9)));
    see!((ours.take_error(), peer.take_error()));
}

fn extension_headers_from_a_client() {
    let listener = listener();
    carried_by(Carrier::Kernel);
    let peer = with_header_options(peer_tcp()).connected(our_address());
    carries_on(&listener.accept().unwrap(), &peer);
}

/// The first of them has the listener handed back, and the rest come while its queue is moving.
fn extension_headers_as_the_queue_moves() {
    const ROUNDS: usize = 8;
    let listener = tcp().bound(our_address());
    listener.listen(64).unwrap();
    let peers = [(); 60].map(|()| peer_client().with(IPPROTO_TCP, TCP_NODELAY, 1));
    carried_by(Carrier::Either);
    let peers = peers.map(with_header_options);
    for peer in (0..ROUNDS).flat_map(|_| &peers) {
        peer.write(b"x").unwrap();
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    for peer in &peers {
        let ours = listener.accept().unwrap();
        see!((ours.read_exactly(ROUNDS), peer.take_error()));
    }
}

fn extension_headers_from_a_server() {
    let listener = with_header_options(peer_tcp()).listening(peer_address());
    carried_by(Carrier::Kernel);
    let ours = tcp().connected(peer_address());
    carries_on(&ours, &listener.accept().unwrap());
}

/// A filter on its kernel socket keeps such segments from being reset.
fn listener_shows_no_filter() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    let _local = Host::Ours.tcp().connected(our_address());
    for socket in [&listener, &listener.accept().unwrap()] {
        see!(socket.get_bytes(SOL_SOCKET, SO_GET_FILTER, 0));
        see!(socket.set(SOL_SOCKET, SO_DETACH_FILTER, 0));
    }
    listener.deafen();
    see!(super::flows::attempt(peer_tcp(), our_address()));
    listener.hear_again();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
}
