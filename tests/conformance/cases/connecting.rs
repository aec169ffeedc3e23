//! `bind` and `connect`, and the ways in which they fail.

use std::collections::BTreeSet;

use crate::kit::*;

cases! {
    FAMILIES: [
        blocking, nonblocking, calls_while_connecting, write_waits_for_the_handshake, refused,
        refused_without_blocking, again_after_refusal, no_route, unreachable_routes,
        router_says_unreachable, nobody_answers_for_the_address, send_timeout, syn_count,
        from_a_bound_port, bind_errors, connect_errors, ports_are_reserved, to_loopback,
        to_our_own_address, address_without_port, listen_after_refusal,
        connect_passes_over_time_wait, bind_passes_over_time_wait,
        bind_passes_over_fin_wait, same_port_again_in_time_wait,
    ],
    IPV4: [
        short_name_buffers, calls_before_connect, many_in_turn, close_while_connecting,
        socket_flags, same_port_to_two_peers, ephemeral_range, other_kinds_of_socket,
    ],
}

fn blocking() {
    let (ours, listener) = (tcp(), peer_listener());
    see!((ours.name(), ours.peer_name()));
    see!(ours.connect(peer_address()));
    let peer = listener.accept().unwrap();
    see!((ours.name(), ours.peer_name(), ours.take_error()));
    see!(peer.peer_name() == ours.name().map(Address::unmapped));
    see!((
        ours.connect(peer_address()),
        ours.connect(PEER.port(CLOSED_PORT))
    ));
    see!((ours.bind(our_address()), ours.listen(1), ours.accept()));
    exchange(&ours, &peer);
}

fn nonblocking() {
    let (ours, listener) = (tcp().nonblocking(), peer_listener());
    see!(ours.connect(peer_address()));
    see!(ours.poll(POLLOUT, -1));
    see!(ours.take_error());
    see!(ours.connect(peer_address()));
    see!(ours.connect(peer_address()));
    exchange(&ours, &listener.accept().unwrap());
}

fn calls_while_connecting() {
    let (ours, _listener) = connecting();
    see!(ours.connect(peer_address()));
    see!((
        ours.name(),
        ours.peer_name(),
        ours.state(),
        ours.take_error()
    ));
    see!((
        ours.read(1),
        ours.write(b"x"),
        ours.unread(),
        ours.unacknowledged()
    ));
    see!((ours.listen(1), ours.bind(our_address())));
    see!(ours.shutdown(SHUT_WR));
    see!((ours.state(), ours.events(), ours.take_error()));
}

fn write_waits_for_the_handshake() {
    let (ours, listener) = connecting();
    ours.fcntl(F_SETFL, 0).unwrap();
    see!(blocked_until(
        || ours.write(b"early"),
        |_| listener.hear_again()
    ));
    see!(listener.accept().unwrap().read(16));
}

fn refused() {
    let ours = tcp();
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    see!((ours.take_error(), ours.peer_name(), ours.events()));
    see!((ours.read(1), ours.write(b"x")));
}

fn refused_without_blocking() {
    let refused = || {
        let ours = tcp().nonblocking();
        see!(ours.connect(PEER.port(CLOSED_PORT)));
        ours.await_event(POLLHUP);
        ours
    };
    let ours = refused();
    see!((
        ours.take_error(),
        ours.take_error(),
        ours.connect(PEER.port(CLOSED_PORT))
    ));
    let ours = refused();
    see!((ours.connect(PEER.port(CLOSED_PORT)), ours.take_error()));
    let ours = refused();
    see!((ours.read(1), ours.read(1)));
    let ours = refused();
    see!((ours.write(b"x"), ours.write(b"x")));
}

fn listen_after_refusal() {
    let ours = tcp();
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    carried_by(Carrier::Either);
    see!((ours.listen(1), ours.take_error()));
}

fn again_after_refusal() {
    let ours = tcp();
    see!(ours.connect(peer_address()));
    let listener = peer_listener();
    see!(ours.connect(peer_address()));
    exchange(&ours, &listener.accept().unwrap());
}

fn no_route() {
    let (ours, listener) = (tcp(), peer_listener());
    see!(ours.connect(REMOTE.port(PEER_PORT)));
    see!(tcp().nonblocking().connect(REMOTE.port(PEER_PORT)));
    see!(udp().connect(REMOTE.port(PEER_PORT)));
    see!(udp().send_to(b"x", REMOTE.port(PEER_PORT)));
    see!(ours.connect(peer_address()));
    exchange(&ours, &listener.accept().unwrap());
}

fn unreachable_routes() {
    let _traffic = connection();
    for kind in ["unreachable", "prohibit", "blackhole"] {
        Host::Ours.ip(format!("route replace {kind} {}", REMOTE.ip()));
        see!(kind, tcp().connect(REMOTE.port(PEER_PORT)));
        see!(kind, udp().send_to(b"x", REMOTE.port(PEER_PORT)));
    }
}

fn router_says_unreachable() {
    Host::Peer.sysctl(
        by_version("ipv4/ip_forward", "ipv6/conf/all/forwarding"),
        "1",
    );
    Host::Peer.ip(format!("route add unreachable {}", REMOTE.ip()));
    Host::Ours.ip(format!("route add {} via {}", REMOTE.ip(), PEER.ip()));
    let ours = tcp().nonblocking();
    see!(ours.connect(REMOTE.port(PEER_PORT)));
    ours.await_event(POLLHUP);
    see!((ours.events(), ours.take_error()));
}

fn nobody_answers_for_the_address() {
    let _traffic = connection();
    Host::Ours.sysctl(
        &format!("{}/neigh/eth0/retrans_time_ms", by_version("ipv4", "ipv6")),
        "50",
    );
    see!(tcp().connect(VACANT.port(PEER_PORT)));
    let ours = tcp().nonblocking();
    see!(ours.connect(VACANT.port(PEER_PORT)));
    ours.await_event(POLLHUP);
    see!(ours.take_error());
}

fn send_timeout() {
    let (ours, listener) = (tcp(), peer_listener());
    listener.deafen();
    ours.set(SOL_SOCKET, SO_SNDTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    see!(waited(|| ours.connect(peer_address())));
    see!(waited(|| ours.connect(peer_address())));
}

fn syn_count() {
    let (ours, listener) = (tcp().with(IPPROTO_TCP, TCP_SYNCNT, 1), peer_listener());
    listener.deafen();
    see!(lasted(1000, || ours.connect(peer_address())));
}

fn from_a_bound_port() {
    let listener = peer_listener();
    for local in [
        our_address(),
        wildcard(OUR_PORT + 10),
        OURS.port(0),
        wildcard(0),
    ] {
        let ours = tcp().bound(local);
        let port = ours.port();
        see!((ours.name(), ours.connect(peer_address()), ours.name()));
        let peer = listener.accept().unwrap();
        see!(peer.peer_name().map(|name| name.0.port() == port));
        exchange(&ours, &peer);
    }
}

fn address_without_port() {
    let (ours, listener) = (
        tcp().with(IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1),
        peer_listener(),
    );
    see!((ours.bind(OURS.port(0)), ours.name()));
    see!((ours.connect(peer_address()), ours.name()));
    exchange(&ours, &listener.accept().unwrap());
}

fn bind_errors() {
    let _traffic = connection();
    for ours in [tcp(), udp()] {
        see!(ours.bind(VACANT.port(OUR_PORT)));
        see!(ours.bind_raw(our_address().encode().with_length(4)));
        see!(ours.bind_raw(our_address().encode().with_length(200)));
        see!(ours.bind_raw(our_address().encode().with_family(AF_UNIX)));
        see!(call!(bind(ours.fd, null(), 28)));
        see!((
            ours.bind(our_address()),
            ours.bind(OURS.port(OUR_PORT + 1)),
            ours.name()
        ));
    }
}

fn connect_errors() {
    let (ours, listener) = (tcp(), peer_listener());
    for length in [0, 1, 8, 15, 200] {
        see!(
            length,
            ours.connect_raw(peer_address().encode().with_length(length))
        );
    }
    see!(ours.connect_raw(peer_address().encode().with_family(AF_UNIX)));
    see!(call!(connect(ours.fd, null(), 28)));
    see!(tcp().connect(Place([224, 0, 0, 1].into(), [0xff0e, 0, 0, 0, 0, 0, 0, 1].into()).port(1)));
    see!(ours.connect_raw(peer_address().encode().with_length(128)));
    exchange(&ours, &listener.accept().unwrap());
}

/// Neither this process nor another can take a port that an accelerated socket has.
fn ports_are_reserved() {
    let ((client, _peer), _listener, _datagrams) =
        (connection(), listener(), udp().bound(our_address()));
    for port in [client.port(), OUR_PORT] {
        see!((
            tcp().bind(OURS.port(port)),
            Host::Ours.tcp().bind(OURS.port(port))
        ));
    }
    see!((
        udp().bind(our_address()),
        Host::Ours.udp().bind(our_address())
    ));
}

fn through_the_kernel(place: Place) {
    carried_by(Carrier::Kernel);
    let listener = Host::Ours.tcp().listening(place.port(PEER_PORT));
    let ours = tcp();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    see!((ours.connect(place.port(PEER_PORT)), ours.name()));
    let peer = listener.accept().unwrap();
    exchange(&ours, &peer);
    drop(peer);
    see!(epoll.wait());
}

fn to_loopback() {
    through_the_kernel(LOOPBACK);
}

fn to_our_own_address() {
    through_the_kernel(OURS);
}

fn short_name_buffers() {
    let _listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    for length in [0, 3, 8, 16, 100, socklen_t::MAX] {
        for function in [getsockname, getpeername] {
            let mut name = RawAddress {
                bytes: [0xee; 128],
                length,
            };
            let result = call!(function(ours.fd, name.as_mut_ptr(), &mut name.length));
            see!(
                length,
                (
                    result,
                    result.map(|_| name.length),
                    Bytes(name.bytes[..20].into())
                )
            );
        }
    }
}

fn calls_before_connect() {
    let _traffic = connection();
    for ours in [tcp(), tcp().bound(our_address())] {
        see!((
            ours.read(1),
            ours.write(b"x"),
            ours.send_to(b"x", peer_address())
        ));
        see!((
            ours.accept(),
            ours.peer_name(),
            ours.disconnect(),
            ours.state()
        ));
    }
}

fn many_in_turn() {
    let listener = peer_listener();
    let answered = (0..300).filter(|_| {
        let (ours, peer) = (tcp().connected(peer_address()), listener.accept().unwrap());
        exchange(&ours, &peer);
        drop(ours);
        peer.read(1) == Ok(Bytes(Vec::new()))
    });
    see!(answered.count());
}

fn close_while_connecting() {
    let tap = Tap::new();
    let (ours, _listener) = connecting();
    see!(tap.next().tcp_flags);
    see!(ours.close());
    tap.drain();
    pause_ms(1200);
    see!(tap.drain());
}

fn socket_flags() {
    let listener = peer_listener();
    for flags in [0, SOCK_NONBLOCK, SOCK_CLOEXEC, SOCK_NONBLOCK | SOCK_CLOEXEC] {
        let ours = Descriptor::socket(AF_INET, SOCK_STREAM | flags, IPPROTO_TCP).unwrap();
        see!(ours.connect(peer_address()));
        let peer = listener.accept().unwrap();
        ours.await_event(POLLOUT);
        see!((ours.fcntl(F_GETFL, 0), ours.fcntl(F_GETFD, 0)));
        exchange(&ours, &peer);
    }
    see!(Descriptor::socket(AF_INET, SOCK_STREAM, IPPROTO_UDP));
    see!(Descriptor::socket(AF_INET, SOCK_DGRAM, IPPROTO_TCP));
    see!(Descriptor::socket(AF_INET, SOCK_STREAM | 0x100, 0));
}

fn same_port_to_two_peers() {
    let listeners = [PEER_PORT, PEER_PORT + 1].map(|port| peer_tcp().listening(PEER.port(port)));
    let sockets = [(); 3].map(|()| tcp().with(SOL_SOCKET, SO_REUSEADDR, 1).bound(our_address()));
    for (ours, port) in sockets.iter().zip([PEER_PORT, PEER_PORT + 1, PEER_PORT]) {
        see!(ours.connect(PEER.port(port)));
    }
    for (ours, listener) in sockets.iter().zip(&listeners) {
        exchange(ours, &listener.accept().unwrap());
    }
}

fn ephemeral_range() {
    Host::Ours.sysctl("ipv4/ip_local_port_range", "40000 40099");
    let pairs = [(); 20].map(|()| connection());
    see!(
        pairs
            .iter()
            .all(|(ours, _)| (40000..40100).contains(&ours.port()))
    );
}

/// Opens and closes sixty connections, each from one of 200 ports. `finish` gets the peer's end.
fn use_up_ports(socket: impl Fn() -> Descriptor, mut finish: impl FnMut(Descriptor)) {
    Host::Ours.sysctl("ipv4/ip_local_port_range", "40000 40199");
    let listener = peer_listener();
    let mut ports = BTreeSet::new();
    for _ in 0..60 {
        let ours = socket().connected(peer_address());
        let peer = listener.accept().unwrap();
        ports.insert(ours.port());
        drop(ours);
        see!(peer.read(1));
        finish(peer);
    }
    see!(ports.range(40000..40200).count());
}

fn leave_ports_in_time_wait(socket: impl Fn() -> Descriptor) {
    // Without them, a flow in TIME-WAIT cannot be taken over.
    Host::Peer.sysctl("ipv4/tcp_timestamps", "0");
    use_up_ports(socket, drop);
}

fn connect_passes_over_time_wait() {
    leave_ports_in_time_wait(tcp);
}

fn bind_passes_over_time_wait() {
    leave_ports_in_time_wait(|| tcp().bound(OURS.port(0)));
}

fn bind_passes_over_fin_wait() {
    let mut still_open = Vec::new();
    use_up_ports(|| tcp().bound(OURS.port(0)), |peer| still_open.push(peer));
}

fn same_port_again_in_time_wait() {
    let listener = peer_listener();
    for _ in 0..2 {
        let ours = tcp().with(SOL_SOCKET, SO_REUSEADDR, 1).bound(our_address());
        see!(ours.connect(peer_address()));
        let peer = listener.accept().unwrap();
        drop(ours);
        see!((peer.read(1), peer.shutdown(SHUT_WR)));
        eventually(|| peer.state() == CLOSED);
    }
}

fn other_kinds_of_socket() {
    let _traffic = connection();
    let mut ends = [0; 2];
    see!(call!(socketpair(
        AF_UNIX,
        SOCK_STREAM,
        0,
        ends.as_mut_ptr()
    )));
    let [one, other] = ends.map(|fd| Descriptor::own(fd.into()));
    exchange(&one, &other);
    let ping = Descriptor::socket(AF_INET, SOCK_RAW, IPPROTO_ICMP).unwrap();
    see!(ping.send_to(&[8, 0, 0xf7, 0xff, 0, 0, 0, 0], PEER.port(0)));
    see!(
        ping.recv_from(64)
            .map(|(reply, from)| (reply.0.len(), from))
    );
}
