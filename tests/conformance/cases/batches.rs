//! `recvmmsg` and `sendmmsg` on UDP sockets.

use crate::kit::*;

cases! {
    FAMILIES: [receive_batches, batch_waits, send_batches],
    IPV4: [batch_timeout, error_ends_a_batch],
}

fn receive_batches() {
    let (ours, peer) = datagram_pair();
    for data in [&b"one"[..], b"", b"far too long", b"four", b"five"] {
        peer.write(data).unwrap();
    }
    flush_link();
    see!(ours.recv_batch(0, 0, None));
    see!(ours.recv_batch(2, MSG_PEEK, None));
    see!(ours.recv_batch(3, 0, None));
    see!(ours.recv_batch(5, MSG_DONTWAIT, None));
    see!(ours.recv_batch(5, MSG_DONTWAIT, None));
}

fn batch_waits() {
    let (ours, peer) = datagram_pair();
    see!(blocked_until(
        || ours.recv_batch(3, MSG_WAITFORONE, None),
        |_| peer.write(b"one")
    ));
    peer.write(b"first").unwrap();
    see!(blocked_until(
        || ours.recv_batch(2, 0, None),
        |_| peer.write(b"second")
    ));
    peer.write(b"alone").unwrap();
    ours.await_event(POLLIN);
    ours.set(SOL_SOCKET, SO_RCVTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    see!(waited(|| ours.recv_batch(2, 0, None)));
    see!(ours.take_error());
}

/// Linux looks at `recvmmsg`'s timeout only after each datagram.
fn batch_timeout() {
    let (ours, peer) = datagram_pair();
    let mut timeout = time_spec(1);
    see!(blocked_until(
        || ours.recv_batch(3, 0, Some(&mut timeout)),
        |_| peer.write(b"late")
    ));
    see!((timeout.tv_sec, timeout.tv_nsec));
    see!(ours.recv_batch(
        1,
        0,
        Some(&mut timespec {
            tv_sec: 0,
            tv_nsec: -1
        })
    ));
    peer.write(b"early").unwrap();
    let mut timeout = time_spec(1_000_000);
    see!(ours.recv_batch(1, 0, Some(&mut timeout)));
    see!((900..1000).contains(&timeout.tv_sec));
}

fn send_batches() {
    let (ours, peer) = datagram_pair();
    let to_peer = |data: &[u8]| Message::of(&[data]).to(peer_address());
    see!(ours.send_batch(&mut []));
    see!(ours.send_batch(&mut [to_peer(b"one"), to_peer(b""), to_peer(b"three")]));
    see!(ours.send_batch(&mut [
        to_peer(b"four"),
        Message::of(&[b"no address"]),
        to_peer(b"unsent")
    ]));
    see!(ours.send_batch(&mut [to_peer(&pattern(70_000)), to_peer(b"unsent")]));
    see!(ours.send_batch(&mut [to_peer(b"last")]));
    see!([(); 5].map(|()| peer.read(9)));
}

fn error_ends_a_batch() {
    let (ours, peer) = connected_datagram_pair();
    peer.write(b"one").unwrap();
    ours.await_event(POLLIN);
    drop(peer);
    see!(blocked_until(
        || ours.recv_batch(3, 0, None),
        |_| ours.write(b"anyone?")
    ));
    see!((ours.recv_now(), ours.recv_now()));
}
