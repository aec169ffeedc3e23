//! UDP: boundaries, connected sockets and their errors.

use crate::kit::*;

cases! {
    FAMILIES: [
        boundaries, empty, truncated, peek, vectors, senders, first_send_binds, send_errors,
        size_limits, next_length, connected_hears_one_peer, connected_sends_anywhere, reconnect,
        disconnect, port_unreachable, error_precedes_data, unconnected_ignores_errors, error_queue,
        shutdown, also_serves_loopback, bound_address_only, closed_port_is_unreachable, more,
        confirming,
    ],
    IPV4: [
        order_is_kept, short_name_buffers, every_small_size, many_sockets, bad_checksum,
        no_checksum, flags, length_comes_before_an_earlier_error,
    ],
}

fn boundaries() {
    let (ours, peer) = datagram_pair();
    for data in [&b"one"[..], b"two", b"three"] {
        peer.write(data).unwrap();
        see!(ours.send_to(data, peer_address()));
    }
    for _ in 0..3 {
        see!((ours.recv(99, MSG_WAITALL), peer.read(99)));
    }
    see!(ours.recv_now());
}

fn empty() {
    let (ours, peer) = connected_datagram_pair();
    see!((ours.send(b"", 0), peer.read(9)));
    see!((ours.write(b""), peer.read(9)));
    see!((ours.send_message(Message::of(&[]), 0), peer.read(9)));
    see!(call!(writev(ours.fd, null(), 0)));
    see!((ours.write(b"next"), peer.read(9)));
    for data in [&b""[..], b"dropped", b"kept"] {
        peer.write(data).unwrap();
    }
    see!(ours.recv_message(Message::room(&[4]), 0));
    see!(ours.recv(0, 0));
    see!((ours.read(0), ours.read(9)));
}

fn truncated() {
    let (ours, peer) = datagram_pair();
    for _ in 0..5 {
        peer.write(b"0123456789").unwrap();
    }
    see!(ours.read(4));
    see!(ours.recv_message(Message::room(&[4]), 0));
    see!(ours.recv_message(Message::room(&[2, 2]), MSG_TRUNC));
    see!(ours.recv_message(Message::room(&[10]), MSG_TRUNC));
    see!(call!(recv(ours.fd, null_mut(), 0, MSG_TRUNC | MSG_PEEK)));
    see!(ours.recv_message(Message::room(&[]), 0));
    see!(ours.recv_now());
}

fn peek() {
    let (ours, peer) = datagram_pair();
    peer.write(b"first").unwrap();
    peer.write(b"second").unwrap();
    see!(ours.recv_message(Message::room(&[2]), MSG_PEEK));
    see!((
        ours.recv(9, MSG_PEEK),
        ours.read(9),
        ours.recv(9, MSG_PEEK),
        ours.read(9)
    ));
}

fn vectors() {
    let (ours, peer) = connected_datagram_pair();
    let message = Message::of(&[b"a", b"", b"bcd", &pattern(1001)]);
    see!((
        call!(writev(ours.fd, message.vectors(), 4)),
        peer.read(2000)
    ));
    see!((ours.send_message(message, 0), peer.read(2000)));
    peer.write(b"01234").unwrap();
    let room = Message::room(&[2, 0, 9]);
    see!((call!(readv(ours.fd, room.vectors(), 3)), room.parts()));
}

fn senders() {
    let (ours, peer) = datagram_pair();
    let other = peer_udp().bound(PEER.port(PEER_PORT + 1));
    peer.write(b"a").unwrap();
    see!(ours.recv_from(9));
    other.send_to(b"b", our_address()).unwrap();
    see!(ours.recv_from(9));
    see!((
        ours.send_to(b"c", PEER.port(PEER_PORT + 1)),
        other.recv_from(9)
    ));
    see!((ours.name(), ours.peer_name()));
}

fn first_send_binds() {
    let (ours, peer) = (udp(), peer_udp().bound(peer_address()));
    see!((ours.name(), ours.recv_now()));
    see!((ours.send_to(b"out", peer_address()), ours.name()));
    let from = peer.recv_from(9).unwrap().1.unwrap();
    see!(from.0.port() == ours.port());
    peer.send_to(b"back", from).unwrap();
    see!(ours.read(9));
    see!(ours.bind(our_address()));
}

fn send_errors() {
    let (ours, peer) = datagram_pair();
    let to = peer_address().encode();
    see!((ours.write(b"x"), ours.send(b"x", 0)));
    see!(ours.send_to(b"x", PEER.port(0)));
    see!(ours.send_to_raw(b"x", 0, to.with_length(8)));
    see!(ours.send_to_raw(b"x", 0, to.with_family(AF_UNIX)));
    see!(call!(sendto(ours.fd, null(), 1, 0, to.as_ptr(), to.length)));
    see!(
        ours.send_message(
            Message::of(&[b"x"])
                .to(peer_address())
                .with(control(SOL_SOCKET, 999, &[0; 4])),
            0
        )
    );
    see!((ours.send_to(b"good", peer_address()), peer.read(9)));
}

fn flags() {
    let (ours, peer) = connected_datagram_pair();
    see!(ours.send(b"x", MSG_OOB));
    for flag in [MSG_DONTWAIT, MSG_NOSIGNAL, MSG_EOR] {
        see!(flag, (ours.send(b"x", flag), peer.read(9)));
    }
    peer.write(b"plain").unwrap();
    ours.await_event(POLLIN);
    see!((ours.recv(9, MSG_ERRQUEUE), ours.recv(9, MSG_OOB)));
}

fn confirming() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!((ours.send(b"x", MSG_CONFIRM), peer.read(9)));
    carried_by(Carrier::Sidewire);
    exchange(&ours, &peer);
}

fn size_limits() {
    let (ours, peer) = connected_datagram_pair();
    let (one_frame, largest) = by_version((1472, 65507), (1452, 65527));
    see!((ours.write(&pattern(one_frame)), peer.read(2000)));
    see!((peer.write(&pattern(one_frame)), ours.read(2000)));
    see!(ours.write(&pattern(largest + 1)));
    see!(ours.write(&pattern(100_000)));
}

fn every_small_size() {
    let (ours, peer) = connected_datagram_pair();
    let intact = |from: &Descriptor, to: &Descriptor, data: Vec<u8>| {
        from.write(&data).is_ok() && to.read(2000) == Ok(Bytes(data))
    };
    see!(
        (0..=1472)
            .find(|&size| !intact(&ours, &peer, pattern(size))
                || !intact(&peer, &ours, pattern(size)))
    );
}

fn next_length() {
    let (ours, peer) = datagram_pair();
    see!((ours.unread(), ours.unacknowledged()));
    for data in [&b"12345"[..], b"", b"123"] {
        peer.write(data).unwrap();
    }
    flush_link();
    for _ in 0..4 {
        see!((ours.unread(), ours.recv_now()));
    }
}

fn connected_hears_one_peer() {
    let (ours, peer) = datagram_pair();
    let stranger = peer_udp()
        .bound(PEER.port(PEER_PORT + 1))
        .connected(our_address());
    stranger.write(b"queued before").unwrap();
    ours.await_event(POLLIN);
    see!((ours.connect(peer_address()), ours.name(), ours.peer_name()));
    peer.write(b"welcome").unwrap();
    see!((ours.read(99), ours.read(99)));
    carried_by(Carrier::Either);
    stranger.write(b"unwelcome").unwrap();
    flush_link();
    see!(ours.recv_now());
    see!(stranger.read(1));
}

fn connected_sends_anywhere() {
    let (ours, peer) = connected_datagram_pair();
    let other = peer_udp().bound(PEER.port(PEER_PORT + 1));
    see!((
        ours.send_to(b"elsewhere", PEER.port(PEER_PORT + 1)),
        other.recv_from(99)
    ));
    see!((ours.write(b"as before"), peer.read(99)));
}

fn reconnect() {
    let ours = udp();
    let peers = [PEER_PORT, PEER_PORT + 1].map(|port| peer_udp().bound(PEER.port(port)));
    for peer in peers {
        see!((
            ours.connect(PEER.port(peer.port())),
            ours.name(),
            ours.peer_name()
        ));
        exchange(&ours, &peer.connected(OURS.port(ours.port())));
    }
}

fn disconnect() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    see!((
        ours.disconnect(),
        ours.name(),
        ours.peer_name(),
        ours.write(b"x")
    ));
    peer_udp().send_to(b"from anyone", our_address()).unwrap();
    see!(ours.recv_from(99));
    let unbound = udp().connected(peer_address());
    see!("the port goes too", (unbound.disconnect(), unbound.name()));
    let other = peer_udp().bound(PEER.port(PEER_PORT + 1));
    see!(unbound.send_to(b"bound anew", PEER.port(PEER_PORT + 1)));
    other
        .send_to(b"reply", other.recv_from(99).unwrap().1.unwrap())
        .unwrap();
    see!(unbound.read(99));
}

fn port_unreachable() {
    let ours = udp().connected(PEER.port(CLOSED_PORT));
    let provoke = || {
        ours.write(b"anyone?").unwrap();
        ours.await_event(POLLERR);
    };
    provoke();
    see!((ours.recv_now(), ours.recv_now()));
    provoke();
    see!((ours.write(b"x"), ours.take_error()));
    see!(blocked_until(|| ours.read(1), |_| ours.write(b"anyone?")));
}

fn error_precedes_data() {
    let (ours, peer) = connected_datagram_pair();
    peer.write(b"queued").unwrap();
    drop(peer);
    ours.write(b"anyone?").unwrap();
    ours.await_event(POLLERR);
    see!((ours.events(), ours.read(9), ours.read(9)));
}

fn unconnected_ignores_errors() {
    let (ours, peer) = datagram_pair();
    see!(ours.send_to(b"anyone?", PEER.port(CLOSED_PORT)));
    see!((ours.send_to(b"you", peer_address()), peer.read(9)));
    flush_link();
    see!((ours.events(), ours.take_error(), ours.recv_now()));
}

/// Resolvers ask for the errors of unconnected sockets.
fn error_queue() {
    let (level, option) = by_version((IPPROTO_IP, IP_RECVERR), (IPPROTO_IPV6, IPV6_RECVERR));
    let ours = udp().with(level, option, 1);
    see!(ours.send_to(b"anyone?", PEER.port(CLOSED_PORT)));
    ours.await_event(POLLERR);
    see!(ours.recv_message(Message::room(&[9]), MSG_ERRQUEUE));
    see!((ours.events(), ours.take_error()));
}

fn shutdown() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!(ours.shutdown(SHUT_RD));
    see!((ours.read(9), ours.recv_now()));
    peer.write(b"still").unwrap();
    ours.await_unread(5);
    see!(ours.read(9));
    see!((ours.write(b"out"), peer.read(9)));
    see!((ours.shutdown(SHUT_WR), ours.write(b"x"), ours.shutdown(7)));
}

fn more() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!((
        ours.send(b"one ", MSG_MORE),
        ours.send(b"data", MSG_MORE),
        ours.write(b"gram")
    ));
    see!(peer.read(99));
    exchange(&ours, &peer);
}

fn also_serves_loopback() {
    let (ours, peer) = datagram_pair();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    let local = Host::Ours.udp().bound(LOOPBACK.port(PEER_PORT));
    carried_by(Carrier::Kernel);
    see!(blocked_until(
        || ours.recv_from(9),
        |_| local.send_to(b"one", LOOPBACK.port(OUR_PORT))
    ));
    see!(blocked_until(
        || epoll.wait(),
        |_| local.send_to(b"two", LOOPBACK.port(OUR_PORT))
    ));
    see!((
        ours.readiness(),
        ours.unread(),
        ours.recv_now(),
        epoll.now()
    ));
    see!((
        ours.send_to(b"back", LOOPBACK.port(PEER_PORT)),
        local.recv_from(9)
    ));
    see!((ours.send_to(b"myself", our_address()), ours.recv_from(9)));
    carried_by(Carrier::Sidewire);
    see!((ours.send_to(b"out", peer_address()), peer.read(9)));
    see!((peer.write(b"in"), ours.read(9)));
}

fn bound_address_only() {
    Host::Ours.add_address(VACANT, "eth0");
    let (ours, peer) = (
        udp().bound(VACANT.port(OUR_PORT)),
        peer_udp().bound(peer_address()),
    );
    peer.send_to(b"ours", VACANT.port(OUR_PORT)).unwrap();
    see!(ours.read(9));
    see!((ours.send_to(b"from", peer_address()), peer.recv_from(9)));
    carried_by(Carrier::Either);
    let other = Host::Ours.udp().bound(our_address());
    peer.send_to(b"other's", our_address()).unwrap();
    see!((other.read(9), ours.recv_now()));
}

fn closed_port_is_unreachable() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    drop(ours);
    carried_by(Carrier::Kernel);
    see!((peer.write(b"anyone?"), peer.read(1)));
}

fn order_is_kept() {
    let (ours, peer) = connected_datagram_pair();
    for (from, to) in [(&peer, &ours), (&ours, &peer)] {
        for number in 0..100 {
            from.write(&[number]).unwrap();
        }
        see!(Bytes((0..100).map(|_| to.read(9).unwrap().0[0]).collect()));
    }
}

fn short_name_buffers() {
    let (ours, peer) = datagram_pair();
    for length in [0, 3, 16, 100] {
        peer.write(b"x").unwrap();
        let mut name = RawAddress {
            bytes: [0xee; 128],
            length,
        };
        see!(filled(1, |buffer| call!(recvfrom(
            ours.fd,
            buffer,
            1,
            0,
            name.as_mut_ptr(),
            &mut name.length
        ))));
        see!((name.length, Bytes(name.bytes[..20].into())));
    }
}

fn length_comes_before_an_earlier_error() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    drop(peer);
    see!(ours.write(b"x"));
    ours.await_event(POLLERR);
    see!((ours.write(&pattern(65_508)), ours.write(b"x")));
}

fn many_sockets() {
    let peer = peer_udp();
    let sockets: Vec<_> = (0..60).map(|_| udp().bound(wildcard(0))).collect();
    for (number, ours) in (0..).zip(&sockets) {
        peer.send_to(&[number], OURS.port(ours.port())).unwrap();
    }
    see!(Bytes(
        sockets
            .iter()
            .map(|ours| ours.read(9).unwrap().0[0])
            .collect()
    ));
}

/// Sends a datagram whose checksum field is as given.
fn send_with_checksum(data: &[u8], checksum: u16) {
    let header = [PEER_PORT, OUR_PORT, 8 + data.len() as u16, checksum].map(u16::to_be_bytes);
    let raw = Host::Peer.socket(AF_INET, SOCK_RAW, IPPROTO_UDP);
    raw.send_to(&[header.as_flattened(), data].concat(), OURS.port(0))
        .unwrap();
}

fn bad_checksum() {
    let (ours, peer) = datagram_pair();
    send_with_checksum(b"corrupt", 0x1234);
    peer.write(b"sound").unwrap();
    see!(ours.read(9));
}

fn no_checksum() {
    let (ours, _peer) = datagram_pair();
    send_with_checksum(b"unchecked", 0);
    see!(ours.recv_from(9));
}
