//! Peers and networks that are legal but unusual.

use crate::kit::*;

cases! {
    CONNECTIONS: [no_tcp_options, tiny_window, congestion_notification],
    FAMILIES: [
        simultaneous_open, datagram_with_header_options, error_on_an_unconnected_socket,
        hop_limit_runs_out, listener_before_its_address,
    ],
    IPV4: [
        headers_with_options, peer_has_forgotten_the_connection, soft_error, fast_open_client,
        dropped_datagrams_are_counted,
    ],
}

fn both_ways(ours: &Descriptor, peer: &Descriptor, length: usize) {
    see!((transfer(ours, peer, length), transfer(peer, ours, length)));
}

fn no_tcp_options() {
    for setting in ["tcp_sack", "tcp_timestamps", "tcp_window_scaling"] {
        Host::Peer.sysctl(&format!("ipv4/{setting}"), "0");
    }
    let (ours, peer) = connection();
    both_ways(&ours, &peer, 500_000);
    see!(ours.get(IPPROTO_TCP, TCP_MAXSEG));
}

fn tiny_window() {
    let (ours, peer) = join(
        tcp().with(SOL_SOCKET, SO_RCVBUF, 1),
        peer_tcp().with(SOL_SOCKET, SO_RCVBUF, 1),
    );
    both_ways(&ours, &peer, 8000);
}

fn headers_with_options() {
    let (ours, peer) = join(tcp(), with_header_options(peer_tcp()));
    both_ways(&ours, &peer, 50_000);
}

fn datagram_with_header_options() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let peer = with_header_options(peer);
    see!((peer.write(b"padded"), ours.recv_from(9), ours.recv_now()));
}

fn congestion_notification() {
    Host::Peer.sysctl("ipv4/tcp_ecn", "1");
    let (ours, peer) = connection();
    both_ways(&ours, &peer, 100_000);
}

fn fast_open_client() {
    Host::Peer.sysctl("ipv4/tcp_fastopen", "5");
    let (listener, peer) = (
        tcp()
            .with(IPPROTO_TCP, TCP_FASTOPEN, 5)
            .listening(our_address()),
        peer_tcp(),
    );
    see!(peer.send_to_raw(b"in the SYN", MSG_FASTOPEN, our_address().encode()));
    see!(listener.accept().unwrap().read(99));
}

fn simultaneous_open() {
    let (ours, peer) = (
        tcp().nonblocking().bound(our_address()),
        peer_tcp().bound(peer_address()),
    );
    Host::Peer.firewall("input", "tcp flags == syn drop");
    see!(ours.connect(peer_address()));
    see!(peer.connect(our_address()));
    ours.await_event(POLLOUT);
    see!(ours.take_error());
    exchange(&ours, &peer);
}

fn peer_has_forgotten_the_connection() {
    let (ours, peer) = connection();
    peer.set(IPPROTO_TCP, TCP_REPAIR, 1).unwrap();
    drop(peer);
    see!((ours.events(), ours.write(b"anyone?"), ours.read(1)));
}

/// ICMP does not end an established connection, but gives the reason if it later times out.
fn soft_error() {
    let (ours, _peer) = connection();
    Host::Peer.firewall(
        "input",
        "ip protocol tcp reject with icmp type host-unreachable",
    );
    ours.set(IPPROTO_TCP, TCP_USER_TIMEOUT, 1000).unwrap();
    see!(lasted(900, || (ours.write(b"x"), ours.read(1))));
    carried_by(Carrier::Either);
}

fn error_on_an_unconnected_socket() {
    let (level, option) = by_version((IPPROTO_IP, IP_RECVERR), (IPPROTO_IPV6, IPV6_RECVERR));
    let ours = udp().with(level, option, 1).bound(wildcard(OUR_PORT));
    see!(blocked_until(
        || ours.read(9),
        |_| ours.send_to(b"anyone?", PEER.port(CLOSED_PORT))
    ));
    see!((ours.events(), ours.recv_now()));
    let send_once_asleep = |waiter: Waiter| {
        eventually(|| (0..20).all(|_| waiter.is_asleep()));
        peer_udp().send_to(b"data", our_address())
    };
    see!(
        "past a queued error",
        blocked_until(|| ours.read(9), send_once_asleep)
    );
    see!((ours.recv(9, MSG_ERRQUEUE), ours.events()));
}

/// This is how `tracepath` works.
fn hop_limit_runs_out() {
    add_remote_host(1500);
    let (level, errors, hops) = by_version(
        (IPPROTO_IP, IP_RECVERR, IP_TTL),
        (IPPROTO_IPV6, IPV6_RECVERR, IPV6_UNICAST_HOPS),
    );
    let ours = udp().with(level, errors, 1).with(level, hops, 1);
    see!(ours.send_to(b"probe", REMOTE.port(PEER_PORT)));
    ours.await_event(POLLERR);
    see!(ours.recv_message(Message::room(&[9]), MSG_ERRQUEUE));
}

fn exchange_once() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
}

/// A standby server binds the shared address before it takes over.
fn listener_before_its_address() {
    exchange_once();
    carried_by(Carrier::Either);
    let listener = tcp()
        .with(IPPROTO_IP, IP_FREEBIND, 1)
        .listening(VACANT.port(OUR_PORT));
    Host::Ours.add_address(VACANT, "eth0");
    let (peer, ours) = (
        peer_tcp().connected(VACANT.port(OUR_PORT)),
        listener.accept().unwrap(),
    );
    see!(ours.name());
    exchange(&ours, &peer);
}

fn dropped_datagrams_are_counted() {
    let (ours, peer) = datagram_pair();
    let ours = ours
        .with(SOL_SOCKET, SO_RCVBUF, 8192)
        .with(SOL_SOCKET, SO_RXQ_OVFL, 1);
    for _ in 0..50 {
        peer.write(&[0; 1000]).unwrap();
    }
    flush_link();
    let kept = std::iter::from_fn(|| ours.recv_now().ok()).count() as u32;
    peer.write(b"next").unwrap();
    see!(
        ours.recv_control()
            == Ok(vec![control(
                SOL_SOCKET,
                SO_RXQ_OVFL,
                &(50 - kept).to_ne_bytes()
            )])
    );
}
