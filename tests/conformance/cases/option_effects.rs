//! What options do.

use crate::kit::*;

cases! {
    CONNECTIONS: [
        receive_timeout, send_timeout, nagle, no_delay, cork, stream_header_fields,
        keep_alive_probes, user_timeout, small_buffers_hold_little,
    ],
    FAMILIES: [
        datagram_timeout, datagram_header_fields, header_fields_by_control_message,
        received_header_fields, packet_info, source_by_packet_info, datagram_overflow,
        bound_to_a_device, listener_bound_to_a_device,
    ],
    IPV4: [
        quick_ack, keep_alive_gives_up, user_timeout_on_a_closed_window, large_buffers_hold_much,
        not_sent_low_water_mark, control_buffer_too_small, dont_fragment, negative_timeout,
        duplicates_share_options, original_destination, setting_again_pushes, bytes_left_in_the_queue,
        last_ack_of_the_handshake_waits,
    ],
}

fn receive_timeout() {
    let (ours, peer) = connection();
    ours.set(SOL_SOCKET, SO_RCVTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    see!(waited(|| ours.read(1)));
    see!(waited(|| ours.recv_message(Message::room(&[1]), MSG_PEEK)));
    ours.set(SOL_SOCKET, SO_RCVTIMEO, time_value(0)).unwrap();
    let send_late = |_| {
        pause_ms(2 * SHORT_MS as u64);
        peer.write(b"x")
    };
    see!(blocked_until(|| ours.read(1), send_late));
}

fn datagram_timeout() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    ours.set(SOL_SOCKET, SO_RCVTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    see!(waited(|| ours.recv_from(1)));
}

fn negative_timeout() {
    let (ours, _peer) = connection();
    see!(ours.set(
        SOL_SOCKET,
        SO_RCVTIMEO,
        timeval {
            tv_sec: -1,
            tv_usec: 0
        }
    ));
    see!(ours.read(1));
}

fn send_timeout() {
    let ((ours, peer), data) = (narrow_connection(), pattern(1 << 20));
    ours.set(SOL_SOCKET, SO_SNDTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    ours.may_leave_ring();
    let (count, waited_long) = waited(|| ours.write(&data).unwrap() as usize);
    see!((count < data.len(), waited_long));
    ours.fill();
    see!(waited(|| ours.write(&data)));
    see!(peer.read_exactly(count).0 == data[..count]);
}

/// The payloads that leave in three small writes while nothing is acknowledged.
fn small_writes(ours: &Descriptor, peer: &Descriptor, tap: &Tap) {
    peer.deafen();
    for byte in [b"a", b"b", b"c"] {
        ours.write(byte).unwrap();
    }
    see!(tap.next_with_data().payload);
}

fn nagle() {
    let ((ours, peer), tap) = (connection(), Tap::new());
    small_writes(&ours, &peer, &tap);
    see!(ours.set(IPPROTO_TCP, TCP_NODELAY, 1));
    // A tail probe may send the first byte again, or the rest early.
    let rest =
        std::iter::repeat_with(|| tap.next_with_data().payload).find(|payload| payload.0 != b"a");
    see!(rest.map(|payload| payload.0.ends_with(b"bc")));
    peer.hear_again();
    see!(peer.read_exactly(3));
}

fn no_delay() {
    Host::Ours.sysctl("ipv4/tcp_autocorking", "0");
    let ((ours, peer), tap) = (
        join(tcp().with(IPPROTO_TCP, TCP_NODELAY, 1), peer_tcp()),
        Tap::new(),
    );
    small_writes(&ours, &peer, &tap);
    see!(ours.ioctl(SIOCOUTQNSD, -1));
    peer.hear_again();
    see!(peer.read_exactly(3));
}

fn cork() {
    let (ours, peer) = connection();
    let (ours, tap) = (ours.with(IPPROTO_TCP, TCP_CORK, 1), Tap::new());
    see!((ours.write(b"head "), ours.write(b"body")));
    see!(ours.set(IPPROTO_TCP, TCP_CORK, 0));
    see!((tap.next_with_data().payload, peer.read_exactly(9)));
    await_acknowledged(&ours);
    let ours = ours.with(IPPROTO_TCP, TCP_CORK, 1);
    see!(
        "a cork gives way by itself",
        lasted(150, || (ours.write(b"left"), peer.read(9)))
    );
    see!((ours.write(&pattern(20_000)), peer.read_exactly(20_000)));
    see!((
        ours.write(b"end"),
        ours.shutdown(SHUT_WR),
        peer.read_to_end()
    ));
}

fn quick_ack() {
    let (ours, peer) = connection();
    for _ in 0..20 {
        exchange(&ours, &peer);
    }
    peer.deliver(b"x", &ours);
    let tap = Tap::new();
    see!(ours.read(1));
    see!((
        ours.set(IPPROTO_TCP, TCP_QUICKACK, 1),
        ours.get(IPPROTO_TCP, TCP_QUICKACK)
    ));
    see!("the delayed ACK has left", {
        flush_outbound(&tap);
        peer.unacknowledged()
    });
    see!((
        ours.set(IPPROTO_TCP, TCP_QUICKACK, 0),
        ours.get(IPPROTO_TCP, TCP_QUICKACK)
    ));
}

/// Returns once what we have sent so far has arrived.
fn flush_outbound(tap: &Tap) {
    let sink = peer_udp().bound(peer_address());
    udp().send_to(b"marker", peer_address()).unwrap();
    sink.read(9).unwrap();
    tap.drain();
}

fn traffic_class() -> (c_int, c_int) {
    by_version((IPPROTO_IP, IP_TOS), (IPPROTO_IPV6, IPV6_TCLASS))
}

fn hop_limit() -> (c_int, c_int) {
    by_version((IPPROTO_IP, IP_TTL), (IPPROTO_IPV6, IPV6_UNICAST_HOPS))
}

fn with_header_fields(socket: Descriptor, class: c_int, hops: c_int) -> Descriptor {
    socket
        .with(traffic_class().0, traffic_class().1, class)
        .with(hop_limit().0, hop_limit().1, hops)
}

fn header_fields(packet: Packet) -> (u8, u8, bool) {
    (packet.traffic_class, packet.hop_limit, packet.dont_fragment)
}

fn stream_header_fields() {
    let tap = Tap::new();
    let (mut ours, peer) = join(with_header_fields(tcp(), 0x28, 7), peer_tcp());
    see!("the handshake", header_fields(tap.next()));
    for (class, hops) in [(0x28, 7), (0xbb, 200), (0, -1)] {
        ours = with_header_fields(ours, class, hops);
        tap.drain();
        exchange(&ours, &peer);
        see!(header_fields(tap.next_with_data()));
    }
}

fn datagram_header_fields() {
    let ((mut ours, peer), tap) = (connected_datagram_pair(), Tap::new());
    exchange(&ours, &peer);
    see!(header_fields(tap.next()));
    for (class, hops) in [(0x28, 7), (0xbb, 200), (0, -1)] {
        ours = with_header_fields(ours, class, hops);
        exchange(&ours, &peer);
        see!(header_fields(tap.next()));
    }
}

fn dont_fragment() {
    let ((ours, peer), tap) = (connected_datagram_pair(), Tap::new());
    for mode in [IP_PMTUDISC_DONT, IP_PMTUDISC_DO, IP_PMTUDISC_WANT] {
        ours.set(IPPROTO_IP, IP_MTU_DISCOVER, mode).unwrap();
        exchange(&ours, &peer);
        see!(mode, tap.next().dont_fragment);
    }
}

fn header_fields_by_control_message() {
    let ((ours, peer), tap) = (connected_datagram_pair(), Tap::new());
    let (level, class) = traffic_class();
    let hops = by_version(IP_TTL, IPV6_HOPLIMIT);
    let message = |value: c_int| {
        Message::of(&[b"x"])
            .with(control(level, class, &0x2ci32.to_ne_bytes()))
            .with(control(level, hops, &value.to_ne_bytes()))
    };
    see!((
        ours.send_message(message(5), 0),
        peer.read(1),
        header_fields(tap.next())
    ));
    see!(ours.send_message(message(256), 0));
    see!((ours.write(b"y"), peer.read(1), header_fields(tap.next())));
}

fn received_header_fields() {
    let (ours, peer) = datagram_pair();
    let peer = with_header_fields(peer, 0x2d, 11);
    let (level, options) = by_version(
        (IPPROTO_IP, [IP_RECVTOS, IP_RECVTTL]),
        (IPPROTO_IPV6, [IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT]),
    );
    for (option, value) in [(options[0], 1), (options[1], 1), (options[0], 0)] {
        ours.set(level, option, value).unwrap();
        peer.write(b"x").unwrap();
        see!(ours.recv_control());
    }
}

fn ask_for_packet_info(socket: Descriptor) -> Descriptor {
    match domain() {
        AF_INET => socket.with(IPPROTO_IP, IP_PKTINFO, 1),
        _ => socket.with(IPPROTO_IPV6, IPV6_RECVPKTINFO, 1),
    }
}

fn packet_info() {
    Host::Ours.add_address(VACANT, "eth0");
    let (ours, peer) = (
        ask_for_packet_info(udp()).bound(wildcard(OUR_PORT)),
        peer_udp(),
    );
    for place in [OURS, VACANT] {
        peer.send_to(b"x", place.port(OUR_PORT)).unwrap();
        see!(ours.recv_control());
    }
    ours.set(IPPROTO_IP, IP_PKTINFO, 1).unwrap();
    peer.send_to(b"x", our_address()).unwrap();
    see!(ours.recv_control());
}

fn original_destination() {
    let (ours, peer) = datagram_pair();
    exchange(&ours.duplicate().connected(peer_address()), &peer);
    carried_by(Carrier::Kernel);
    ours.set(IPPROTO_IP, IP_RECVORIGDSTADDR, 1).unwrap();
    peer.write(b"x").unwrap();
    see!(ours.recv_control());
}

/// A server on a wildcard address answers from the address that it was asked at.
fn source_by_packet_info() {
    Host::Ours.add_address(VACANT, "eth0");
    let (ours, peer) = (
        ask_for_packet_info(udp()).bound(wildcard(OUR_PORT)),
        peer_udp().bound(peer_address()),
    );
    for place in [VACANT, OURS] {
        peer.send_to(b"query", place.port(OUR_PORT)).unwrap();
        let info = ours.recv_control().unwrap().remove(0);
        see!(ours.send_message(Message::of(&[b"answer"]).to(peer_address()).with(info), 0));
        see!(peer.recv_from(9));
    }
}

fn control_buffer_too_small() {
    let (ours, peer) = datagram_pair();
    let ours = ask_for_packet_info(ours).with(IPPROTO_IP, IP_RECVTTL, 1);
    for room in [0, 8, 16, 20, 32, 48, 52] {
        peer.write(b"x").unwrap();
        see!(
            room,
            ours.recv_message(Message::room(&[1]).control_room(room), 0)
        );
    }
}

fn keep_alive(socket: Descriptor) -> Descriptor {
    let socket = socket
        .with(IPPROTO_TCP, TCP_KEEPIDLE, 1)
        .with(IPPROTO_TCP, TCP_KEEPINTVL, 1);
    socket
        .with(IPPROTO_TCP, TCP_KEEPCNT, 1)
        .with(SOL_SOCKET, SO_KEEPALIVE, 1)
}

fn keep_alive_probes() {
    let (ours, peer) = join(keep_alive(tcp()), peer_tcp());
    let tap = Tap::new();
    let probe = tap.next();
    see!((probe.tcp_flags, probe.payload.0.len() <= 1));
    exchange(&ours, &peer);
}

fn keep_alive_gives_up() {
    let (ours, peer) = connection();
    peer.deafen();
    let ours = keep_alive(ours);
    see!(lasted(900, || ours.read(1)));
    see!((ours.events(), ours.read(1), ours.write(b"x")));
    carried_by(Carrier::Either);
}

fn user_timeout() {
    let (ours, peer) = connection();
    let ours = ours.with(IPPROTO_TCP, TCP_USER_TIMEOUT, 300);
    peer.deafen();
    see!(lasted(280, || (ours.write(b"lost"), ours.read(1))));
    see!((ours.events(), ours.state(), ours.write(b"x")));
    // The peer's FIN finds no connection.
    carried_by(Carrier::Either);
}

fn user_timeout_on_a_closed_window() {
    let (ours, _peer) = narrow_connection();
    ours.fill();
    ours.set(IPPROTO_TCP, TCP_USER_TIMEOUT, 300).unwrap();
    see!(ours.read(1));
}

fn small_buffers_hold_little() {
    let (ours, peer) = narrow_connection();
    see!((16_000..150_000).contains(&ours.fill().0.len()));
    see!((16_000..150_000).contains(&peer.fill().0.len()));
}

fn large_buffers_hold_much() {
    let wide =
        tcp()
            .with(SOL_SOCKET, SO_SNDBUFFORCE, 1 << 20)
            .with(SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
    let (ours, peer) = join(wide, peer_tcp().narrow());
    see!((900_000..3_000_000).contains(&ours.fill().0.len()));
    see!((900_000..3_000_000).contains(&peer.fill().0.len()));
}

fn not_sent_low_water_mark() {
    let ours =
        tcp()
            .with(SOL_SOCKET, SO_SNDBUFFORCE, 1 << 20)
            .with(IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16384);
    let (ours, peer) = join(ours, peer_tcp().narrow());
    let sent = ours.fill();
    see!((sent.0.len() < 300_000, ours.events()));
    see!((
        peer.read_exactly(sent.0.len()) == sent,
        ours.poll(POLLOUT, -1)
    ));
}

fn datagram_overflow() {
    let (ours, peer) = datagram_pair();
    let ours = ours.with(SOL_SOCKET, SO_RCVBUF, 8192);
    for number in 0..100 {
        peer.write(&[number; 1000]).unwrap();
    }
    flush_link();
    let kept: Vec<_> = std::iter::from_fn(|| ours.recv_now().ok())
        .map(|data| data.0[0])
        .collect();
    see!(
        "the oldest are kept",
        (
            (4..=17).contains(&kept.len()),
            kept.iter().copied().eq(0..kept.len() as u8)
        )
    );
    see!((peer.write(b"room again"), ours.read(99)));
}

fn duplicates_share_options() {
    let (ours, _peer) = connection();
    let copy = ours
        .duplicate()
        .nonblocking()
        .with(IPPROTO_TCP, TCP_NODELAY, 1);
    copy.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
    see!((
        ours.read(1),
        ours.get(IPPROTO_TCP, TCP_NODELAY),
        ours.fcntl(F_GETFD, 0)
    ));
}

fn on_device(socket: Descriptor, name: &[u8]) -> Descriptor {
    socket.set_bytes(SOL_SOCKET, SO_BINDTODEVICE, name).unwrap();
    socket
}

fn bound_to_a_device() {
    add_link();
    Host::Peer.add_inner_address(REMOTE);
    for (gateway, metric) in [(PEER, 1), (PEER_SECOND, 2)] {
        Host::Ours.ip(format!(
            "route add {} via {} metric {metric}",
            REMOTE.ip(),
            gateway.ip()
        ));
    }
    see!(tcp().set_bytes(SOL_SOCKET, SO_BINDTODEVICE, b"nothing"));
    let (listener, tap) = (
        peer_tcp().listening(REMOTE.port(PEER_PORT)),
        Tap::on("eth1"),
    );
    let ours = on_device(tcp(), b"eth1").connected(REMOTE.port(PEER_PORT));
    see!((
        ours.get_bytes(SOL_SOCKET, SO_BINDTODEVICE, 16),
        ours.name(),
        tap.next().tcp_flags
    ));
    exchange(&ours, &listener.accept().unwrap());
    let (datagrams, peer) = (
        on_device(udp(), b"eth1"),
        peer_udp().bound(REMOTE.port(PEER_PORT)),
    );
    see!((
        datagrams.send_to(b"x", REMOTE.port(PEER_PORT)),
        peer.recv_from(1)
    ));
}

fn listener_bound_to_a_device() {
    add_link();
    let listener = on_device(tcp(), b"eth1").listening(wildcard(OUR_PORT));
    let datagrams = on_device(udp(), b"eth1").bound(wildcard(OUR_PORT));
    let peer = peer_tcp().connected(OURS_SECOND.port(OUR_PORT));
    exchange(&listener.accept().unwrap(), &peer);
    peer_udp()
        .send_to(b"right", OURS_SECOND.port(OUR_PORT))
        .unwrap();
    see!(datagrams.read(9));
    carried_by(Carrier::Either);
    see!(peer_tcp().connect(our_address()));
    peer_udp().send_to(b"wrong", our_address()).unwrap();
    flush_link();
    see!(datagrams.recv_now());
}

fn setting_again_pushes() {
    let (ours, peer) = join(tcp().with(IPPROTO_TCP, TCP_NODELAY, 1), peer_tcp());
    for (option, value) in [(TCP_NODELAY, 1), (TCP_CORK, 0)] {
        ours.send(b"held", MSG_MORE).unwrap();
        ours.set(IPPROTO_TCP, option, value).unwrap();
        see!(option, (ours.ioctl(SIOCOUTQNSD, -1), peer.read(9)));
        await_acknowledged(&ours);
    }
}

fn bytes_left_in_the_queue() {
    let (ours, peer) = join(tcp().with(IPPROTO_TCP, TCP_INQ, 1), peer_tcp());
    let read = |room, flags| see!(ours.recv_message(Message::room(&[room]), flags));
    peer.deliver(b"0123456789", &ours);
    read(3, MSG_PEEK);
    read(3, 0);
    see!(ours.recv_message(Message::room(&[1]).control_room(8), 0));
    read(99, 0);
    read(99, MSG_DONTWAIT);
    ours.set(SOL_SOCKET, SO_TIMESTAMP, 1).unwrap();
    peer.deliver(b"stamped", &ours);
    see!(ours.recv_control().map(|mut all| all.pop()));
    ours.set(SOL_SOCKET, SO_TIMESTAMP, 0).unwrap();
    peer.write(b"last").unwrap();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    for room in [1, 99, 99] {
        read(room, 0);
    }
}

fn last_ack_of_the_handshake_waits() {
    let (ours, listener) = (tcp().with(IPPROTO_TCP, TCP_QUICKACK, 0), peer_listener());
    let connect = || (ours.connect(peer_address()), listener.accept().unwrap());
    let ((connected, peer), was_delayed) = lasted(150, connect);
    see!((connected, was_delayed, ours.get(IPPROTO_TCP, TCP_QUICKACK)));
    exchange(&ours, &peer);
}
