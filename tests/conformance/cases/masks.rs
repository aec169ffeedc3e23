//! The exact events that poll, epoll and select report in each state of a socket.

use crate::kit::*;

cases! {
    FAMILIES: [
        fresh_and_bound, listening, while_connecting, refused, datagram_socket, datagram_error,
        datagram_shutdown,
    ],
    CONNECTIONS: [
        established, after_peer_fin, after_peer_close, after_our_fin, after_shutdown_read,
        after_both_fins, after_shutdown_both, after_reset, reset_behind_data, reset_after_fin,
        while_full, full_then_shut_down, low_water_mark, only_what_was_asked,
    ],
}

fn fresh_and_bound() {
    let (ours, listener) = (tcp(), peer_listener());
    see!(ours.readiness());
    let ours = ours.bound(our_address());
    see!(ours.readiness());
    let (ours, peer) = (ours.connected(peer_address()), listener.accept().unwrap());
    see!(ours.readiness());
    exchange(&ours, &peer);
}

fn listening() {
    let listener = listener();
    see!(listener.readiness());
    let _peer = peer_client();
    listener.await_event(POLLIN);
    see!(listener.readiness());
    let ours = listener.accept().unwrap();
    see!(listener.readiness());
    see!(ours.readiness());
    see!(listener.shutdown(SHUT_WR));
    see!(listener.readiness());
    see!(listener.shutdown(SHUT_RD));
    see!(listener.readiness());
}

fn while_connecting() {
    let (ours, listener) = connecting();
    see!(ours.readiness());
    listener.hear_again();
    ours.await_event(POLLOUT);
    see!(ours.readiness());
}

fn refused() {
    let ours = tcp().nonblocking();
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    ours.await_event(POLLHUP);
    see!(ours.readiness());
    see!(ours.take_error());
    see!(ours.readiness());
}

fn established() {
    let (ours, peer) = connection();
    see!(ours.readiness());
    peer.deliver(b"ab", &ours);
    see!(ours.readiness());
    see!(ours.read(1));
    see!(ours.readiness());
    see!(ours.read(1));
    see!(ours.readiness());
}

fn after_peer_fin() {
    let (ours, peer) = connection();
    peer.write(b"last").unwrap();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    see!(ours.readiness());
    see!(ours.read(16));
    see!(ours.readiness());
    see!(ours.read(16));
    see!(ours.readiness());
}

fn after_peer_close() {
    let (ours, peer) = connection();
    drop(peer);
    ours.await_event(POLLRDHUP);
    see!(ours.readiness());
    see!(ours.write(b"to nobody"));
    ours.await_event(POLLHUP);
    see!(ours.readiness());
    see!(ours.take_error());
    see!(ours.readiness());
}

fn after_our_fin() {
    let (ours, peer) = connection();
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.readiness());
    see!(peer.read(1));
    peer.deliver(b"reply", &ours);
    see!(ours.readiness());
    drop(peer);
    ours.await_event(POLLHUP);
    see!(ours.readiness());
    see!(ours.read_to_end());
    see!(ours.readiness());
}

fn after_shutdown_read() {
    let (ours, peer) = connection();
    ours.shutdown(SHUT_RD).unwrap();
    see!(ours.readiness());
    see!(peer.events());
}

fn after_both_fins() {
    let (ours, peer) = connection();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.readiness());
    eventually(|| ours.state() == CLOSED);
    see!(ours.readiness());
    see!(ours.take_error());
}

fn after_shutdown_both() {
    let (ours, peer) = connection();
    ours.shutdown(SHUT_RDWR).unwrap();
    see!(ours.readiness());
    see!(peer.read(1));
    see!(peer.events());
}

fn after_reset() {
    let ours = reset_connection();
    see!(ours.readiness());
    see!(ours.read(1));
    see!(ours.readiness());
}

fn reset_behind_data() {
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    peer.reset();
    ours.await_event(POLLHUP);
    for _ in 0..3 {
        see!(ours.readiness());
        see!(ours.unread());
        see!(ours.read(16));
    }
}

fn reset_after_fin() {
    let (ours, peer) = connection();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    peer.disconnect().unwrap();
    ours.await_event(POLLHUP);
    see!(ours.readiness());
    see!(ours.read(1));
    see!(ours.take_error());
    see!(ours.readiness());
}

fn while_full() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    see!(ours.readiness());
    see!(peer.read_exactly(sent.0.len()) == sent);
    ours.await_event(POLLOUT);
    see!(ours.readiness());
}

fn full_then_shut_down() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.readiness());
    see!(peer.read_to_end() == Ok(sent));
}

fn low_water_mark() {
    let (ours, peer) = connection();
    see!(ours.set(SOL_SOCKET, SO_RCVLOWAT, 4));
    peer.deliver(b"abc", &ours);
    see!(ours.readiness());
    peer.deliver(b"d", &ours);
    see!(ours.readiness());
    see!(ours.read(2));
    see!(ours.readiness());
    see!(ours.set(SOL_SOCKET, SO_RCVLOWAT, 1));
    see!(ours.readiness());
}

fn only_what_was_asked() {
    let (ours, peer) = connection();
    peer.deliver(b"x", &ours);
    let each = [
        0, POLLIN, POLLOUT, POLLPRI, POLLRDNORM, POLLWRNORM, POLLRDBAND, POLLWRBAND, POLLRDHUP,
    ];
    let look = || {
        for asked in each {
            see!(
                events(asked),
                (
                    ours.poll(asked, 0),
                    Epoll::watching(&ours, asked.into()).now()
                )
            );
        }
    };
    look();
    peer.reset();
    ours.await_event(POLLHUP);
    look();
}

fn datagram_socket() {
    see!(udp().readiness());
    let (ours, peer) = datagram_pair();
    see!(ours.readiness());
    peer.write(b"").unwrap();
    ours.await_event(POLLIN);
    see!(ours.readiness());
    see!(ours.read(1));
    see!(ours.readiness());
}

fn datagram_error() {
    let ours = udp().connected(PEER.port(CLOSED_PORT));
    ours.write(b"anyone?").unwrap();
    ours.await_event(POLLERR);
    see!(ours.readiness());
    see!(ours.take_error());
    see!(ours.readiness());
}

fn datagram_shutdown() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    see!(ours.shutdown(SHUT_RD));
    see!(ours.readiness());
    see!(ours.shutdown(SHUT_WR));
    see!(ours.readiness());
    let unconnected = udp().bound(wildcard(0));
    see!(unconnected.shutdown(SHUT_RDWR));
    see!(unconnected.readiness());
}
