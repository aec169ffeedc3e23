//! What a hand-back gives the kernel through loopback, where the rules see it too.

use super::*;

cases! {
    VERSIONS: [
        queued_connection_meets_the_first_rules, half_closed_connection_meets_the_first_rules,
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
