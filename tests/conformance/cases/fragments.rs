//! Datagrams that the kernel carries for an accelerated socket: fragmented and broadcast.

use crate::kit::*;
use std::net::{Ipv4Addr, Ipv6Addr};

cases! {
    FAMILIES: [
        inbound, outbound, wake_every_wait, peeked_and_truncated, mixed_with_small_ones, forbidden,
    ],
    IPV4: [
        broadcast_needs_permission, broadcast_out, broadcast_in, batch_from_both_paths,
        room_in_the_kernels_half,
    ],
}

const SUBNET_BROADCAST: Place = Place(Ipv4Addr::new(198, 18, 0, 255), Ipv6Addr::UNSPECIFIED);
const BROADCAST: Place = Place(Ipv4Addr::BROADCAST, Ipv6Addr::UNSPECIFIED);

fn sizes() -> [usize; 5] {
    let (one_frame, largest) = by_version((1472, 65507), (1452, 65527));
    [one_frame + 1, 3000, 9000, 32768, largest]
}

/// Runs `large` between two stretches that show the socket to be accelerated.
fn between_small_datagrams(large: impl FnOnce(&Descriptor, &Descriptor)) {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    large(&ours, &peer);
    carried_by(Carrier::Sidewire);
    exchange(&ours, &peer);
    see!("nothing came twice", (ours.recv_now(), peer.recv_now()));
}

fn inbound() {
    between_small_datagrams(|ours, peer| {
        for size in sizes() {
            peer.write(&pattern(size)).unwrap();
            see!(ours.recv_from(1 << 16));
        }
    });
}

fn outbound() {
    between_small_datagrams(|ours, peer| {
        for size in sizes() {
            see!((ours.write(&pattern(size)), peer.recv_from(1 << 16)));
        }
    });
}

fn wake_every_wait() {
    between_small_datagrams(|ours, peer| {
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
    between_small_datagrams(|ours, peer| {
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
    between_small_datagrams(|ours, peer| {
        let sizes = [10, 2000, 20, 30, 8000, 3000, 40];
        for (from, to) in [(peer, ours), (ours, peer)] {
            for size in sizes {
                from.write(&pattern(size)).unwrap();
            }
            let mut received = sizes.map(|_| to.read(9000).unwrap());
            received.sort_by_key(|data| data.0.len());
            see!(received);
        }
    });
}

fn batch_from_both_paths() {
    between_small_datagrams(|ours, peer| {
        peer.write(b"small").unwrap();
        peer.write(&pattern(3000)).unwrap();
        see!(
            ours.recv_batch(2, 0, None)
                .map(|batch| batch.iter().map(|one| one.length).sum::<i64>())
        );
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
    see!((peer.send_to(b"unicast", our_address()), sockets[1].read(9)));
    carried_by(Carrier::Kernel);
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
    between_small_datagrams(|ours, _| {
        ours.set(SOL_SOCKET, SO_SNDBUF, 8192).unwrap();
        let epoll = Epoll::watching(ours, EPOLLOUT | EPOLLET);
        see!(epoll.now());
        let send = || ours.send_to_raw(&[0; 1000], MSG_DONTWAIT, VACANT.port(PEER_PORT).encode());
        see!((0..100).find_map(|_| send().err()));
        see!((ours.events(), epoll.now()));
        Host::Ours.ip(format!(
            "neighbour replace {} lladdr 02:00:00:00:00:77 dev eth0",
            VACANT.ip()
        ));
        see!((epoll.wait(), ours.events()));
    });
}
