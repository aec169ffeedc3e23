//! The end of a connection: half-close, resets, `SIGPIPE` and lingering.

use crate::kit::*;
use rustix::thread::{CapabilitySet, capabilities};

cases! {
    CONNECTIONS: [
        we_half_close, peer_half_closes, shutdown_read, shutdown_errors, data_after_shutdown_both,
        close_sends_what_is_queued, close_with_unread_data, data_after_close,
        reset_is_reported_once, write_to_a_closed_peer, sigpipe, no_sigpipe, linger_zero,
        linger_waits, linger_runs_out, names_after_the_end, disconnect, last_ack_is_lost,
    ],
    IPV4: [
        last_duplicate_closes, simultaneous_close, lost_fin_is_sent_again, sigpipe_when_unconnected,
        blocked_sigpipe_stays_pending, linger_on_a_nonblocking_socket, calls_after_close,
        no_sigpipe_after_a_partial_write, shutdown_twice_sends_one_fin,
        last_ack_is_lost_on_a_bound_port, last_ack_is_lost_thrice, last_ack_is_lost_and_the_listener_closes,
        last_ack_is_lost_to_a_slow_peer, successor_serves_the_same_ports,
        successor_goes_to_the_kernel,
        kernel_connects_again_from_time_wait, peer_connects_again_to_time_wait,
        listener_closes_without_a_new_flow_rule, listener_closes_without_capabilities, chosen_port_is_given_up,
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

/// Closes first, and has the peer miss the ACK of its FIN. `meanwhile` runs before it repeats that.
fn lose_the_last_ack(ours: Descriptor, peer: Descriptor, meanwhile: impl FnOnce()) {
    drop(ours);
    see!(peer.read(1));
    peer.deafen();
    peer.shutdown(SHUT_WR).unwrap();
    flush_link();
    meanwhile();
    peer.hear_again();
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

fn last_ack_is_lost() {
    let (ours, peer) = connection();
    lose_the_last_ack(ours, peer, || ());
}

fn last_ack_is_lost_on_a_bound_port() {
    let listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    lose_the_last_ack(ours, listener.accept().unwrap(), || ());
}

/// The peer repeats its FIN after 0.2, 0.6 and 1.4 seconds.
fn last_ack_is_lost_thrice() {
    let listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    lose_the_last_ack(ours, listener.accept().unwrap(), || pause_ms(1000));
}

fn last_ack_is_lost_to_a_slow_peer() {
    Host::Peer.ip(format!("route add {} dev eth0 rto_min 1s", OURS.ip()));
    last_ack_is_lost_on_a_bound_port();
}

fn last_ack_is_lost_and_the_listener_closes() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    lose_the_last_ack(ours, peer, || drop(listener));
}

/// Another process listens while we still have to acknowledge the old connections' FINs.
fn successor_serves_the_same_ports() {
    let reusing = |socket: Descriptor| socket.with(SOL_SOCKET, SO_REUSEADDR, 1);
    let call = |port| (reusing(peer_tcp()).bound(PEER.port(port))).connected(our_address());
    let ports = PEER_PORT..PEER_PORT + 8;
    let listener = reusing(tcp()).listening(our_address());
    for port in ports.clone() {
        let (peer, ours) = (call(port), listener.accept().unwrap());
        exchange(&ours, &peer);
        drop(ours);
        peer.read(1).unwrap();
    }
    flush_link();
    carried_by(Carrier::Either);
    drop(listener);
    let successor = || {
        let listener = reusing(tcp()).listening(our_address());
        for port in ports {
            let (peer, ours) = (call(port), listener.accept().unwrap());
            exchange(&ours, &peer);
            pause_ms(5);
            exchange(&ours, &peer);
            see!((listener.events(), peer.take_error()));
        }
    };
    see!(forked(successor, || ()));
}

/// The old connection's flow rule must not outlast the time in which stragglers are passed on.
fn successor_goes_to_the_kernel() {
    let listener = peer_listener();
    let open = || {
        let ours = tcp().with(SOL_SOCKET, SO_REUSEADDR, 1).bound(our_address());
        (ours.connected(peer_address()), listener.accept().unwrap())
    };
    let (ours, peer) = open();
    drop(ours);
    peer.read(1).unwrap();
    drop(peer);
    flush_link();
    let (ours, peer) = open();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    ours.shutdown(SHUT_WR).unwrap();
    see!((peer.read(1), ours.set(SOL_SOCKET, SO_MARK, 7)));
    let other = udp().bound(our_address());
    for _ in 0..120 {
        other.recv_now().unwrap_err();
        pause_ms(10);
    }
    see!((peer.write(b"late"), ours.read(9)));
}

fn chosen_port_is_given_up() {
    let ours = tcp().bound(OURS.port(0));
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    see!(ours.bind(our_address()));
}

fn reusing(socket: Descriptor) -> Descriptor {
    socket.with(SOL_SOCKET, SO_REUSEADDR, 1)
}

fn close_first(ours: Descriptor, peer: Descriptor) {
    exchange(&ours, &peer);
    drop(ours);
    see!(peer.read(1));
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == CLOSED);
}

fn retransmissions(socket: &Descriptor) -> Vec<u8> {
    const TOTAL_RETRANSMISSIONS: usize = 100;
    let info = socket.get_bytes(IPPROTO_TCP, TCP_INFO, TOTAL_RETRANSMISSIONS + 4);
    info.unwrap().0.split_off(TOTAL_RETRANSMISSIONS)
}

/// The flow rule that waits for a repeated FIN must not cost the next connection a timeout.
fn kernel_connects_again_from_time_wait() {
    let listener = peer_listener();
    let connect = |socket| {
        reusing(socket)
            .bound(our_address())
            .connected(peer_address())
    };
    close_first(connect(tcp()), listener.accept().unwrap());
    carried_by(Carrier::Kernel);
    let next = connect(Host::Ours.tcp());
    see!(retransmissions(&next));
    exchange(&next, &listener.accept().unwrap());
}

fn peer_connects_again_to_time_wait() {
    let listener = reusing(tcp()).listening(wildcard(OUR_PORT));
    let connect = || {
        reusing(peer_tcp())
            .bound(peer_address())
            .connected(our_address())
    };
    let (peer, ours) = (connect(), listener.accept().unwrap());
    drop(listener);
    close_first(ours, peer);
    carried_by(Carrier::Kernel);
    let listener = reusing(Host::Ours.tcp()).listening(wildcard(OUR_PORT));
    let next = connect();
    see!(retransmissions(&next));
    exchange(&listener.accept().unwrap(), &next);
}

/// Closes a listener while the thread lacks capabilities, which it drops behind the C library's
/// back. Gives the connection that the listener had accepted.
fn close_listener_without(lacking: CapabilitySet) -> (Descriptor, Descriptor) {
    let listener = reusing(tcp()).listening(wildcard(OUR_PORT));
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let all = capabilities(None).unwrap();
    let hold = |effective: CapabilitySet| {
        let sets = [effective, all.permitted, all.inheritable].map(|set| set.bits());
        let (header, words) = (
            [0x2008_0522_u32, 0],
            [0, 32].map(|shift| sets.map(|it| (it >> shift) as u32)),
        );
        raw::system_call!(SYS_capset, &raw const header, &raw const words).unwrap();
    };
    hold(all.effective - lacking);
    drop(listener);
    hold(all.effective);
    exchange(&ours, &peer);
    (ours, peer)
}

fn the_port_is_the_kernels() {
    let listener = reusing(Host::Ours.tcp()).listening(wildcard(OUR_PORT));
    let peer = peer_tcp();
    see!(peer.connect(our_address()));
    exchange(&listener.accept().unwrap(), &peer);
}

fn listener_closes_without_a_new_flow_rule() {
    let (ours, peer) = close_listener_without(CapabilitySet::NET_RAW);
    the_port_is_the_kernels();
    exchange(&ours, &peer);
}

/// The connection can be neither steered nor handed back, so the port goes when it has ended.
fn listener_closes_without_capabilities() {
    let (ours, peer) = close_listener_without(CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN);
    ours.reset();
    see!(peer.read(1));
    the_port_is_the_kernels();
}
