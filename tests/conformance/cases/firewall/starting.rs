//! The moment at which a flow that the kernel has judged comes to sidewire.

use super::*;

cases! {
    FIREWALLED_CONNECTIONS: [
        adopted_at_once, shown_in_the_kernels_table, keepalive_on_an_idle_connection,
        user_timeout_on_an_idle_connection,
    ],
    FIREWALLED: [
        adopted_after_a_nonblocking_connect, data_before_accept, one_datagram_each_way,
        bursts_arrive_in_order, bursts_arrive_in_order_without_bpf,
        bursts_leave_in_order, more_flows_than_a_socket_steers,
        a_stamping_listener_outlasts_a_change_of_rules,
    ],
}

fn adopted_at_once() {
    let (ours, peer) = connection();
    see!((
        transfer(&ours, &peer, 200_000),
        transfer(&peer, &ours, 200_000)
    ));
    see!((ours.shutdown(SHUT_WR), peer.read(1)));
}

fn adopted_after_a_nonblocking_connect() {
    let (ours, listener) = (tcp().nonblocking(), peer_listener());
    see!(ours.connect(peer_address()));
    let peer = listener.accept().unwrap();
    see!((ours.poll(POLLOUT, -1), ours.take_error()));
    (0..10).for_each(|_| exchange(&ours, &peer));
}

fn data_before_accept() {
    carried_by(Carrier::Either);
    let (listener, peer) = (listener(), peer_client());
    peer.write(&pattern(20_000)).unwrap();
    await_acknowledged(&peer);
    let ours = listener.accept().unwrap();
    carried_by(Carrier::Sidewire);
    see!((peer.write(b"later"), ours.read_exactly(20_005)));
    exchange(&ours, &peer);
}

fn a_stamping_listener_outlasts_a_change_of_rules() {
    let stamps = SOF_TIMESTAMPING_TX_SOFTWARE as c_int;
    let listener = (tcp().with(SOL_SOCKET, SO_TIMESTAMPING, stamps)).listening(our_address());
    Filter::Nftables.close(Direction::In, 9);
    pause_ms(100);
    let peer = peer_client();
    see!(transfer(&listener.accept().unwrap(), &peer, 1000));
}

fn shown_in_the_kernels_table() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    let table = read_hidden(by_version("/proc/self/net/tcp", "/proc/self/net/tcp6"));
    let [local, remote] = [&ours, &peer].map(|end| format!(":{:04X}", end.port()));
    let states = table.lines().filter_map(|row| {
        let fields: Vec<_> = row.split_whitespace().collect();
        (fields[1].ends_with(&local) && fields[2].ends_with(&remote)).then(|| fields[3])
    });
    see!(states.collect::<Vec<_>>());
}

/// The kernel's socket has these options too, and would give up on a peer that it never hears.
fn keepalive_on_an_idle_connection() {
    let probing = (tcp().with(SOL_SOCKET, SO_KEEPALIVE, 1))
        .with(IPPROTO_TCP, TCP_KEEPIDLE, 1)
        .with(IPPROTO_TCP, TCP_KEEPINTVL, 1)
        .with(IPPROTO_TCP, TCP_KEEPCNT, 2);
    let (ours, peer) = join(probing, peer_tcp());
    see!((ours.poll(POLLIN, 3500), peer.events()));
    exchange(&ours, &peer);
    peer.deafen();
    see!(ours.read(1));
    // The peer has yet to learn of the end, and whatever it sends now is the kernel's to answer.
    carried_by(Carrier::Either);
}

fn user_timeout_on_an_idle_connection() {
    let impatient = tcp().with(IPPROTO_TCP, TCP_USER_TIMEOUT, 800);
    let (ours, peer) = join(impatient, peer_tcp());
    exchange(&ours, &peer);
    see!((ours.poll(POLLIN, 1500), peer.events()));
    exchange(&ours, &peer);
    peer.deafen();
    see!((ours.write(b"unheard"), ours.read(1)));
    carried_by(Carrier::Either);
}

fn one_datagram_each_way() {
    let ours = udp().bound(wildcard(OUR_PORT));
    let (caller, callee) = (
        peer_udp().connected(our_address()),
        peer_udp().bound(peer_address()),
    );
    for _ in 0..10 {
        see!((caller.write(b"call"), ours.read(9)));
        see!((
            ours.send_to(b"answer", PEER.port(caller.port())),
            caller.read(9)
        ));
        see!((ours.send_to(b"one way", peer_address()), callee.read(9)));
    }
}

/// Few enough for a socket's buffer to hold them all.
const BURST: u8 = 120;

/// Whether a burst arrives once each and in order, while it is being read.
fn is_in_order(send: impl Fn(&[u8]) + Sync, to: &Descriptor) -> bool {
    let read = |_| {
        to.await_event(POLLIN);
        to.read(9).unwrap().0[0]
    };
    let (numbers, ()) = together(
        || (0..BURST).map(read).collect::<Vec<_>>(),
        || (0..BURST).for_each(|number| send(&[number])),
    );
    numbers.into_iter().eq(0..BURST) && to.recv_now().is_err()
}

fn bursts_arrive_in_order() {
    let ours = udp().bound(wildcard(OUR_PORT));
    for _ in 0..20 {
        let peer = peer_udp().connected(our_address());
        let send = |data: &[u8]| _ = peer.write(data).unwrap();
        carried_by(Carrier::Either);
        see!(is_in_order(send, &ours));
        is_accelerated(|| see!((peer.write(b"after"), ours.read(9))));
    }
}

/// softnic then steers with nftables, which lets a datagram reach both halves of the socket.
fn bursts_arrive_in_order_without_bpf() {
    sidewire_tests::seccomp::refuse(SYS_bpf, EPERM);
    bursts_arrive_in_order();
}

fn bursts_leave_in_order() {
    let ours = udp().bound(wildcard(OUR_PORT));
    for port in 0..20 {
        let there = PEER.port(PEER_PORT + port);
        let peer = peer_udp().bound(there);
        see!(is_in_order(
            |data| _ = ours.send_to(data, there).unwrap(),
            &peer
        ));
    }
}

fn more_flows_than_a_socket_steers() {
    let ours = udp().bound(wildcard(OUR_PORT));
    let peers: Vec<_> = (0..80)
        .map(|_| peer_udp().connected(our_address()))
        .collect();
    let is_echoed = |peer: &Descriptor| {
        peer.write(b"x").unwrap();
        let (data, from) = ours.recv_from(9).unwrap();
        ours.send_to(&data.0, from.unwrap()).unwrap();
        peer.read(9) == Ok(data)
    };
    for _ in 0..3 {
        is_with_the_kernel(|| see!(peers.iter().all(is_echoed)));
    }
    becomes_accelerated(|| assert!(is_echoed(&peers[0])));
}
