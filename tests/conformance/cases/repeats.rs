//! Datagrams that are like the last take a shorter way. Each case changes one thing in a run of them.

use crate::kit::*;

cases! {
    FAMILIES: [destinations_between_sends, error_between_sends],
    IPV4: [options_between_sends, calls_between_receives],
}

/// Leaves the socket with nothing to read, having just found that out.
fn warm_up(ours: &Descriptor, peer: &Descriptor) {
    for _ in 0..3 {
        ours.recv_now().unwrap_err();
        peer.write(b"ping").unwrap();
        ours.read(9).unwrap();
        ours.send_to(b"pong", peer_address()).unwrap();
        peer.read(9).unwrap();
    }
    ours.recv_now().unwrap_err();
}

fn options_between_sends() {
    let (ours, peer) = datagram_pair();
    peer.set(SOL_IP, IP_RECVTTL, 1).unwrap();
    warm_up(&ours, &peer);
    ours.set(SOL_IP, IP_TTL, 7).unwrap();
    let once = control(SOL_IP, IP_TTL, &9_i32.to_ne_bytes());
    let plain = || Message::of(&[b"x"]).to(peer_address());
    for message in [plain(), plain(), plain().with(once), plain()] {
        see!((ours.send_message(message, 0), peer.recv_control()));
    }
}

fn destinations_between_sends() {
    let (ours, peer) = datagram_pair();
    let elsewhere = PEER.port(PEER_PORT + 1);
    let other = peer_udp().bound(elsewhere);
    warm_up(&ours, &peer);
    see!(ours.write(b"nowhere"));
    see!((ours.send_to(b"a", elsewhere), other.read(9)));
    for (address, socket) in [(peer_address(), &peer), (elsewhere, &other)] {
        see!(ours.connect(address));
        see!((ours.write(b"b"), socket.read(9)));
        see!((ours.write(b"c"), socket.read(9)));
    }
    see!((ours.disconnect(), ours.write(b"nowhere")));
}

fn error_between_sends() {
    let (ours, peer) = connected_datagram_pair();
    warm_up(&ours, &peer);
    see!((ours.write(b"a"), peer.read(9), peer.close()));
    see!((ours.write(b"b"), ours.poll(0, -1), ours.write(b"c")));
}

fn calls_between_receives() {
    let (ours, peer) = datagram_pair();
    let next = || {
        warm_up(&ours, &peer);
        peer.write(b"0123456789").unwrap();
    };
    for (room, flags) in [(10, 0), (9, 0), (9, MSG_TRUNC), (99, 0)] {
        next();
        see!(ours.recv_message(Message::room(&[room]).control_room(64), flags));
    }
    next();
    see!((ours.recv(99, MSG_PEEK), ours.recv_from(99)));
    next();
    see!(ours.recv_from(99));
    next();
    see!((ours.set(SOL_IP, IP_RECVTTL, 1), ours.recv_control()));
}
