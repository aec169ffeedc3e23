//! The end of a connection: half-close, resets, `SIGPIPE` and lingering.

use crate::kit::*;

cases! {
    CONNECTIONS: [
        we_half_close, peer_half_closes, shutdown_read, shutdown_errors, data_after_shutdown_both,
        close_sends_what_is_queued, close_with_unread_data, data_after_close,
        reset_is_reported_once, write_to_a_closed_peer, sigpipe, no_sigpipe, linger_zero,
        linger_waits, linger_runs_out, names_after_the_end, disconnect,
    ],
    IPV4: [
        last_duplicate_closes, simultaneous_close, lost_fin_is_sent_again, sigpipe_when_unconnected,
        blocked_sigpipe_stays_pending, linger_on_a_nonblocking_socket, calls_after_close,
        no_sigpipe_after_a_partial_write, shutdown_twice_sends_one_fin,
    ],
}

fn we_half_close() {
    let (ours, peer) = connection();
    ours.write(b"request").unwrap();
    see!(ours.shutdown(SHUT_WR));
    see!(ours.write(b"x"));
    see!(peer.read_to_end());
    see!(transfer(&peer, &ours, 300_000));
    drop(peer);
    see!(ours.read(1));
    see!(ours.take_error());
}

fn peer_half_closes() {
    let (ours, peer) = connection();
    peer.write(b"request").unwrap();
    peer.shutdown(SHUT_WR).unwrap();
    see!(ours.read_to_end());
    see!(ours.read(1));
    see!(transfer(&ours, &peer, 300_000));
    see!(ours.close());
    see!(peer.read(1));
}

/// Linux goes on receiving after `SHUT_RD`; it only stops waiting.
fn shutdown_read() {
    let (ours, peer) = connection();
    peer.deliver(b"before", &ours);
    see!(ours.shutdown(SHUT_RD));
    see!((ours.read(16), ours.read(16), ours.recv_now()));
    peer.deliver(b"after", &ours);
    see!((ours.read(16), ours.read(16)));
    see!((ours.write(b"out"), peer.read(16)));
}

fn shutdown_errors() {
    see!(tcp().shutdown(SHUT_RDWR));
    let (ours, peer) = connection();
    see!((ours.shutdown(3), ours.shutdown(-1)));
    see!((ours.shutdown(SHUT_WR), ours.shutdown(SHUT_WR)));
    see!(peer.read(1));
    drop(peer);
    eventually(|| ours.state() == CLOSED);
    see!(ours.shutdown(SHUT_RDWR));
    see!(reset_connection().shutdown(SHUT_RDWR));
}

fn shutdown_twice_sends_one_fin() {
    let ((ours, peer), tap) = (connection(), Tap::new());
    ours.shutdown(SHUT_WR).unwrap();
    eventually(|| ours.state() == FIN_WAIT_2);
    see!(tap.drain().last().map(|packet| packet.tcp_flags));
    see!(ours.shutdown(SHUT_RDWR));
    see!((peer.read(1), tap.drain().len()));
}

fn data_after_shutdown_both() {
    let (ours, peer) = connection();
    ours.shutdown(SHUT_RDWR).unwrap();
    see!(peer.read(1));
    see!(peer.write(b"unwanted"));
    peer.await_event(POLLHUP);
    see!(peer.take_error());
    eventually(|| ours.state() == CLOSED);
    see!((ours.read(16), ours.read(16)));
}

fn close_sends_what_is_queued() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    see!(ours.close());
    see!(peer.read_to_end() == Ok(sent));
}

fn close_with_unread_data() {
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    see!(ours.close());
    see!(peer.read(1));
}

fn data_after_close() {
    let (ours, peer) = connection();
    drop(ours);
    see!(peer.read(1));
    see!(peer.write(b"too late"));
    peer.await_event(POLLHUP);
    see!(peer.take_error());
}

fn reset_is_reported_once() {
    let ours = reset_connection();
    see!((
        ours.read(1),
        ours.read(1),
        ours.write(b"x"),
        ours.take_error()
    ));
    let ours = reset_connection();
    see!((
        ours.write(b"x"),
        ours.write(b"x"),
        ours.read(1),
        ours.take_error()
    ));
    let ours = reset_connection();
    see!((
        ours.take_error(),
        ours.take_error(),
        ours.read(1),
        ours.write(b"x")
    ));
    let ours = reset_connection();
    see!((
        ours.recv(1, MSG_PEEK),
        ours.recv(1, MSG_PEEK),
        ours.unacknowledged()
    ));
}

fn write_to_a_closed_peer() {
    let (ours, peer) = connection();
    drop(peer);
    see!(ours.read(1));
    see!(ours.write(b"first"));
    ours.await_event(POLLHUP);
    see!((ours.read(1), ours.write(b"second"), ours.take_error()));
}

fn sigpipe() {
    handle(SIGPIPE, count_signal, 0);
    let ours = reset_connection();
    see!((ours.write(b"x"), signals_handled()));
    see!((ours.write(b"x"), signals_handled()));
    see!((ours.send(b"x", 0), signals_handled()));
    see!((
        ours.send_message(Message::of(&[b"x"]), 0),
        signals_handled()
    ));
    see!((
        call!(writev(ours.fd, Message::of(&[b"x"]).vectors(), 1)),
        signals_handled()
    ));
    see!((
        call!(sendfile(ours.fd, file_holding(b"x").fd, null_mut(), 1)),
        signals_handled()
    ));
}

fn no_sigpipe() {
    handle(SIGPIPE, count_signal, 0);
    let (ours, _peer) = connection();
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.send(b"x", MSG_NOSIGNAL));
    see!(ours.send_message(Message::of(&[b"x"]), MSG_NOSIGNAL));
    see!(signals_handled());
}

fn sigpipe_when_unconnected() {
    let _traffic = connection();
    handle(SIGPIPE, count_signal, 0);
    see!((tcp().write(b"x"), signals_handled()));
    see!((listener().write(b"x"), signals_handled()));
    let (datagrams, _peer) = connected_datagram_pair();
    datagrams.shutdown(SHUT_WR).unwrap();
    see!((datagrams.write(b"x"), signals_handled()));
}

fn blocked_sigpipe_stays_pending() {
    handle(SIGPIPE, count_signal, 0);
    let (ours, _peer) = connection();
    ours.shutdown(SHUT_WR).unwrap();
    mask(SIG_BLOCK, SIGPIPE);
    see!((ours.write(b"x"), signals_handled()));
    mask(SIG_UNBLOCK, SIGPIPE);
    see!(signals_handled());
}

fn no_sigpipe_after_a_partial_write() {
    handle(SIGPIPE, count_signal, 0);
    let ((ours, peer), data) = (narrow_connection(), pattern(1 << 20));
    let written = blocked_until(|| ours.write(&data), |_| drop(peer));
    see!(written.map(|count| count < data.len() as i64));
    see!(signals_handled());
    see!((ours.write(b"x"), signals_handled()));
}

fn linger_zero() {
    let (ours, peer) = connection();
    ours.write(b"sent").unwrap();
    peer.await_unread(4);
    ours.reset();
    peer.await_event(POLLHUP);
    see!((peer.read(16), peer.read(16)));
}

fn linger_waits() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    ours.set_linger(20);
    see!(blocked_until(
        || ours.close(),
        |_| assert!(peer.read_to_end() == Ok(sent))
    ));
}

fn linger_runs_out() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    ours.set_linger(1);
    see!(lasted(950, || ours.close()));
    see!(peer.read_to_end() == Ok(sent));
}

fn linger_on_a_nonblocking_socket() {
    let (ours, peer) = narrow_connection();
    let (sent, ours) = (ours.fill(), ours.nonblocking());
    ours.set_linger(20);
    see!(blocked_until(
        || ours.close(),
        |_| assert!(peer.read_to_end() == Ok(sent))
    ));
}

fn names_after_the_end() {
    let ours = reset_connection();
    see!((ours.name(), ours.peer_name()));
    let (ours, peer) = connection();
    drop(peer);
    see!((ours.read(1), ours.peer_name()));
    ours.shutdown(SHUT_WR).unwrap();
    eventually(|| ours.state() == CLOSED);
    see!(ours.peer_name());
}

fn disconnect() {
    let (ours, peer) = connection();
    see!(ours.disconnect());
    see!(peer.read(1));
    see!((
        ours.peer_name(),
        ours.take_error(),
        ours.recv_now(),
        ours.events()
    ));
    let listener = peer_listener();
    see!(ours.connect(peer_address()));
    exchange(&ours, &listener.accept().unwrap());
}

fn last_duplicate_closes() {
    let (ours, peer) = connection();
    let copy = ours.duplicate();
    drop(ours);
    exchange(&copy, &peer);
    see!(peer.events());
    drop(copy);
    see!(peer.read(1));
}

fn simultaneous_close() {
    let (ours, peer) = connection();
    peer.deafen();
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.state());
    peer.shutdown(SHUT_WR).unwrap();
    see!(ours.read(1));
    see!((ours.state(), ours.events()));
    peer.hear_again();
    see!(peer.read(1));
    eventually(|| ours.state() == CLOSED);
    see!(ours.take_error());
}

fn lost_fin_is_sent_again() {
    let ((ours, peer), tap) = (connection(), Tap::new());
    peer.deafen();
    ours.write(b"bye").unwrap();
    drop(ours);
    tap.next_with_data();
    peer.hear_again();
    see!(peer.read_to_end());
}

fn calls_after_close() {
    let (ours, _peer) = connection();
    let closed = std::mem::ManuallyDrop::new(Descriptor::own(ours.fd.into()));
    drop(ours);
    see!((
        closed.read(1),
        closed.write(b"x"),
        closed.name(),
        closed.shutdown(SHUT_WR)
    ));
    see!((closed.events(), call!(close(closed.fd))));
}
