//! What a hand-back gives the kernel through loopback, where the rules see it too.

use super::*;

cases! {
    VERSIONS: [
        queued_connection_meets_the_first_rules, half_closed_connection_meets_the_first_rules,
        queue_meets_rules_that_drop_loopback, queue_meets_rules_that_drop_syns,
        queue_from_before_the_rules_is_closed, end_of_file_meets_rules_that_drop_loopback,
        queue_outlives_a_failed_exec_and_root,
        child_accepts_the_queue,
        child_reads_queued_datagrams, child_reads_the_reset,
    ],
}

fn queued_connection_meets_the_first_rules() {
    let (listener, peer) = (listener(), peer_client());
    peer.write(b"early").unwrap();
    await_acknowledged(&peer);
    carried_by(Carrier::Either);
    Host::Ours.run(ADMIT_ONLY_ESTABLISHED);
    outlast_a_change(|| ());
    see!(listener.events());
    let ours = listener.accept().unwrap();
    see!((ours.read(9), passes(&peer, &ours)));
}

/// Two connections wait to be accepted as the host gets its first rule.
fn queue_meets(rule: &str) -> (Descriptor, [Descriptor; 2]) {
    let (listener, peers) = (listener(), [peer_client(), peer_client()]);
    for (peer, bytes) in peers.iter().zip([b"first", b"other"]) {
        peer.write(bytes).unwrap();
        await_acknowledged(peer);
    }
    carried_by(Carrier::Either);
    add_rule("inet", "filter hook input", rule);
    outlast_a_change(|| ());
    (listener, peers)
}

fn accept_all(listener: &Descriptor, peers: &[Descriptor]) {
    let epoll = Epoll::watching(listener, EPOLLIN);
    for peer in peers {
        see!((listener.events(), epoll.now()));
        let ours = listener.accept().unwrap();
        see!((ours.read(9), call!(fcntl(ours.fd, F_GETFD))));
        becomes_accelerated(|| exchange(&ours, peer));
        carried_by(Carrier::Either);
    }
    see!((listener.events(), epoll.now()));
}

fn queue_meets_rules_that_drop_loopback() {
    let (listener, peers) = queue_meets("iif lo drop");
    accept_all(&listener, &peers);
    let peer = peer_client();
    let ours = listener.accept().unwrap();
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn queue_meets_rules_that_drop_syns() {
    let (listener, peers) = queue_meets("tcp flags syn drop");
    accept_all(&listener, &peers);
}

fn queue_outlives_a_failed_exec_and_root() {
    const NOBODY: uid_t = 65534;
    let (listener, peers) = queue_meets("iif lo drop");
    let arguments = [c"absent".as_ptr(), std::ptr::null()];
    see!(call!(execv(c"/absent".as_ptr(), arguments.as_ptr())));
    see!(call!(setuid(NOBODY)));
    outlast_a_change(|| ());
    see!(peers.map(|peer| {
        let ours = listener.accept().unwrap();
        let early = ours.read(9);
        drop(ours);
        (early, peer.read(1))
    }));
}

fn child_accepts_the_queue() {
    let (listener, _peers) = queue_meets("tcp dport 9 drop");
    let child = || see!([(); 2].map(|()| listener.accept().unwrap().read(9)));
    see!(forked(child, || ()));
}

fn queue_from_before_the_rules_is_closed() {
    let (listener, peers) = queue_meets("iif lo drop");
    drop(listener);
    see!(peers.map(|peer| peer.read(1)));
}

fn end_of_file_meets_rules_that_drop_loopback() {
    let (ours, peer) = connection();
    peer.write(b"last").unwrap();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    await_acknowledged(&peer);
    carried_by(Carrier::Either);
    add_rule("inet", "filter hook input", "iif lo drop");
    outlast_a_change(|| ());
    see!((ours.read(9), ours.read(9), passes(&ours, &peer)));
}

fn half_closed_connection_meets_the_first_rules() {
    let (ours, peer) = connection();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLIN);
    await_acknowledged(&peer);
    carried_by(Carrier::Either);
    Host::Ours.run(ADMIT_ONLY_ESTABLISHED);
    outlast_a_change(|| ());
    see!((ours.state(), ours.read(9)));
}

/// Lets nothing leave in the peer's name, even by loopback.
fn forbid_forgeries() {
    let rule = format!("{} saddr {} drop", by_version("ip", "ip6"), PEER.ip());
    add_rule("inet", "filter hook output", &rule);
    carried_by(Carrier::Either);
}

fn child_reads_queued_datagrams() {
    forbid_forgeries();
    let (ours, peer) = datagram_pair();
    becomes_accelerated(|| assert!(passes(&peer, &ours)));
    (0..10).for_each(|number| _ = peer.write(&[number]).unwrap());
    pause_ms(50);
    let child = || see!([(); 11].map(|()| ours.recv_now()));
    see!(forked(child, || ()));
}

fn child_reads_the_reset() {
    forbid_forgeries();
    let (ours, peer) = connection();
    becomes_accelerated(|| exchange(&ours, &peer));
    peer.reset();
    ours.await_event(POLLIN);
    let child = || see!((ours.read(9), ours.read(9), ours.state()));
    see!(forked(child, || ()));
}
