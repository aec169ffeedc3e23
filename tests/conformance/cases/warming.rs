//! Warming, which nobody may notice. The warm-up flag itself is a known difference.

use crate::kit::*;
use std::time::Instant;

cases! {
    WAITS: [rehearsals_happen_unseen, dummies_hold_no_order_up],
}

const WARM_UP: c_int = 0x400;

fn rehearsals_happen_unseen() {
    let stamps =
        SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;
    let pairs = [connection(), connected_datagram_pair()];
    pairs.iter().for_each(|(ours, peer)| exchange(ours, peer));
    let tap = Tap::new();
    for flags in [0, stamps] {
        for (ours, _) in &pairs {
            ours.set(SOL_SOCKET, SO_TIMESTAMPING, flags).unwrap();
            see!((ours.poll(POLLIN, SHORT_MS), ours.recv_now()));
        }
    }
    if variant().spins && crate::proof::under_sidewire() {
        let (before, ours) = (reported("/counters/rehearsals"), &pairs[0].0);
        eventually(|| ours.poll(POLLIN, 5).is_ok() && reported("/counters/rehearsals") > before);
    }
    let mut seen = tap.drain();
    seen.retain(|packet| !packet.payload.0.is_empty());
    see!(seen);
    for (ours, peer) in &pairs {
        see!((ours.write(b"order"), peer.read(99)));
        ours.await_event(POLLERR);
        see!(ours.recv_message(Message::room(&[9]), MSG_ERRQUEUE));
    }
}

/// A lost order is sent again although the program's only calls are dummies.
fn dummies_hold_no_order_up() {
    let ((ours, peer), (other, _sink)) = (connection(), connected_datagram_pair());
    peer.deafen();
    see!(ours.write(b"order"));
    peer.hear_again();
    let start = Instant::now();
    while peer.recv(1, MSG_DONTWAIT | MSG_PEEK).is_err() {
        assert!(start.elapsed().as_millis() < TIME_LIMIT_MS as u128);
        other.send(b"dummy", WARM_UP).unwrap();
    }
    see!(peer.read(9));
}
