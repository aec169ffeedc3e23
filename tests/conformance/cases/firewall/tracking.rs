//! Conntrack must agree with a flow that it does not see: at hand-back, at exit and after a close.

use super::*;

cases! {
    FIREWALLED_CONNECTIONS: [
        child_sends, option_hands_back, entry_outlives_its_timeout, entry_is_deleted,
        root_is_dropped, entry_is_marked, connection_is_killed, last_ack_is_lost_before_the_close,
    ],
    FIREWALLED: [
        exit_with_unsent_bytes, closed_port_after_our_close, closed_port_after_the_peers_reset,
        active_datagrams_keep_their_entry, idle_datagrams_lose_their_entry,
        datagram_entry_is_deleted, ports_are_used_again_before_the_close,
        our_port_is_used_again_before_the_close, one_exchange_is_no_stream,
        ports_are_used_again_at_once,
    ],
}

/// A connection that has gone far beyond the window that conntrack last saw.
fn well_used() -> (Descriptor, Descriptor) {
    let (ours, peer) = connection();
    assert!(transfer(&ours, &peer, 300_000) && transfer(&peer, &ours, 300_000));
    (ours, peer)
}

fn hand_back(socket: &Descriptor) {
    carried_by(Carrier::Either);
    socket.set(SOL_SOCKET, SO_MARK, 1).unwrap();
}

fn set_timeout(name: &str, seconds: u32) {
    Host::Ours.sysctl(
        &format!("netfilter/nf_conntrack_{name}"),
        &seconds.to_string(),
    );
}

fn delete_entries(protocol: &str) {
    carried_by(Carrier::Either);
    let family = by_version("ipv4", "ipv6");
    // It fails if there is none.
    Host::Ours.run(&format!("conntrack -D -f {family} -p {protocol}"));
}

fn child_sends() {
    let (ours, peer) = well_used();
    carried_by(Carrier::Kernel);
    // The child waits for an answer: once it has gone, sidewire would make up for the kernel.
    let child = || see!((ours.write(b"child"), ours.read(9)));
    see!(forked(child, || (peer.read(9), peer.write(b"answer"))));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn option_hands_back() {
    let (ours, peer) = well_used();
    hand_back(&ours);
    is_with_the_kernel(|| {
        see!((
            transfer(&peer, &ours, 100_000),
            transfer(&ours, &peer, 100_000)
        ))
    });
}

fn entry_outlives_its_timeout() {
    set_timeout("tcp_timeout_established", 2);
    let (ours, peer) = well_used();
    keep_up(3000, || exchange(&ours, &peer));
    see!(has_entry("tcp"));
    hand_back(&ours);
    is_with_the_kernel(|| see!(transfer(&peer, &ours, 100_000)));
}

/// Its later segments are invalid, which is how an administrator cuts a connection off.
fn entry_is_deleted() {
    let (ours, peer) = well_used();
    delete_entries("tcp");
    becomes_blocked(&peer, &ours);
    see!(passes(&ours, &peer));
}

fn entry_is_marked() {
    add_rule("inet", "filter hook input", "ct mark 7 drop");
    outlast_a_change(|| ());
    let (ours, peer) = well_used();
    carried_by(Carrier::Either);
    let family = by_version("ipv4", "ipv6");
    Host::Ours.run(&format!("conntrack -U -f {family} -p tcp --mark 7"));
    becomes_blocked(&peer, &ours);
    see!(passes(&peer, &ours));
}

fn connection_is_killed() {
    let (ours, peer) = well_used();
    peer.deliver(b"?", &ours);
    carried_by(Carrier::Either);
    Host::Ours.run("ss --kill --tcp state established");
    ours.await_event(POLLHUP);
    see!((ours.events(), [(); 3].map(|()| ours.read(1)), ours.state()));
    see!(peer.read(1));
}

fn last_ack_is_lost_before_the_close() {
    let (ours, peer) = well_used();
    ours.shutdown(SHUT_WR).unwrap();
    see!(peer.read(1));
    carried_by(Carrier::Either);
    peer.deafen();
    peer.shutdown(SHUT_WR).unwrap();
    see!(ours.read(1));
    flush_link();
    peer.hear_again();
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

/// Without the capability, sidewire could neither read the rules nor hand a flow back.
fn root_is_dropped() {
    const NOBODY: uid_t = 65534;
    let pairs = [well_used(), connected_datagram_pair()];
    carried_by(Carrier::Either);
    see!(call!(setuid(NOBODY)));
    for (ours, peer) in &pairs {
        stays_with_the_kernel(|| exchange(ours, peer));
    }
}

fn exit_with_unsent_bytes() {
    let listener = peer_tcp().narrow().listening(peer_address());
    let child = || {
        let ours = tcp()
            .with(SOL_SOCKET, SO_SNDBUF, 1 << 20)
            .connected(peer_address());
        see!(ours.write(&pattern(300_000)));
        carried_by(Carrier::Either);
        // SAFETY: ending the process is always sound.
        unsafe { exit(0) }
    };
    see!(forked(child, || ()));
    carried_by(Carrier::Kernel);
    see!(listener.accept().unwrap().read_to_end());
}

fn ports_are_used_again_before_the_close() {
    let listener = listener();
    let ended = [(); 3].map(|()| {
        let peer = peer_tcp().bound(peer_address()).connected(our_address());
        let ours = listener.accept().unwrap();
        exchange(&ours, &peer);
        peer.reset();
        see!(ours.read(1));
        ours
    });
    see!(ended.map(|ours| ours.send(b"x", MSG_NOSIGNAL)));
}

/// Each SYN follows the last ACK before sidewire has seen that, so the old flow rule takes it.
fn ports_are_used_again_at_once() {
    let listener = listener();
    for _ in 0..5 {
        let peer = peer_tcp()
            .with(SOL_SOCKET, SO_REUSEADDR, 1)
            .bound(peer_address());
        let peer = peer.connected(our_address());
        let info = peer.get_bytes(IPPROTO_TCP, TCP_INFO, 104).unwrap();
        let total_retransmissions = &info.0[100..];
        see!(total_retransmissions);
        let ours = listener.accept().unwrap();
        exchange(&ours, &peer);
        peer.shutdown(SHUT_WR).unwrap();
        see!(ours.read(1));
        drop(ours);
        peer.read(1).unwrap();
    }
}

fn our_port_is_used_again_before_the_close() {
    let listener = peer_listener();
    let ended = [(); 3].map(|()| {
        let ours = tcp().with(SOL_SOCKET, SO_REUSEADDR, 1).bound(our_address());
        see!(ours.connect(peer_address()));
        let peer = listener.accept().unwrap();
        exchange(&ours, &peer);
        peer.reset();
        see!(ours.read(1));
        ours
    });
    see!(ended.map(|ours| ours.name()));
}

/// An entry that stayed established would let the same 4-tuple past the new rule. A reset of
/// ours is no such case: after it, Linux itself lets the 4-tuple in again.
fn closed_port_after(end: fn(Descriptor, Descriptor)) {
    let client = || {
        peer_tcp()
            .with(SOL_SOCKET, SO_REUSEADDR, 1)
            .bound(peer_address())
    };
    let listener = listener();
    let peer = client().connected(our_address());
    let ours = listener.accept().unwrap();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    end(ours, peer);
    let rule = format!("tcp dport {OUR_PORT} ct state new drop");
    add_rule("inet", "filter hook input", &rule);
    outlast_a_change(|| ());
    see!((attempt(client(), our_address()), listener.events()));
}

fn closed_port_after_our_close() {
    closed_port_after(|ours, peer| {
        drop(ours);
        see!((peer.read(1), peer.shutdown(SHUT_WR)));
        eventually(|| peer.state() == CLOSED);
    });
}

fn closed_port_after_the_peers_reset() {
    closed_port_after(|ours, peer| {
        peer.reset();
        see!(ours.read(1));
    });
}

fn has_entry(protocol: &str) -> bool {
    let table = read_hidden("/proc/thread-self/net/nf_conntrack");
    table.split_whitespace().any(|word| word == protocol)
}

/// The peer's datagrams pass only as replies, for as long as conntrack remembers ours.
fn datagrams_from_a_guarded_port() -> (Descriptor, Descriptor) {
    let peer = peer_udp()
        .bound(peer_address())
        .connected(OURS.port(GUARDED_PORT));
    let ours = udp()
        .bound(wildcard(GUARDED_PORT))
        .connected(peer_address());
    (0..3).for_each(|_| exchange(&ours, &peer));
    (ours, peer)
}

fn one_exchange_is_no_stream() {
    let _ends = datagrams_from_a_guarded_port();
    let table = read_hidden("/proc/thread-self/net/nf_conntrack");
    let entry = table.lines().find(|line| line.contains(" udp ")).unwrap();
    let seconds: u32 = entry.split_whitespace().nth(4).unwrap().parse().unwrap();
    see!((entry.contains("ASSURED"), seconds < 60));
}

fn shorten_datagram_timeouts() {
    set_timeout("udp_timeout", 2);
    set_timeout("udp_timeout_stream", 2);
}

fn active_datagrams_keep_their_entry() {
    shorten_datagram_timeouts();
    let (ours, peer) = datagrams_from_a_guarded_port();
    keep_up(4500, || assert!(passes(&peer, &ours)));
    see!(has_entry("udp"));
    hand_back(&ours);
    is_with_the_kernel(|| see!(passes(&peer, &ours)));
}

fn idle_datagrams_lose_their_entry() {
    shorten_datagram_timeouts();
    let (ours, peer) = datagrams_from_a_guarded_port();
    carried_by(Carrier::Either);
    eventually(|| {
        pause_ms(200);
        !has_entry("udp")
    });
    outlast_a_change(|| ());
    see!(passes(&peer, &ours));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn datagram_entry_is_deleted() {
    let (ours, peer) = datagrams_from_a_guarded_port();
    delete_entries("udp");
    becomes_blocked(&peer, &ours);
    see!(passes(&peer, &ours));
    becomes_accelerated(|| exchange(&ours, &peer));
}
