//! A socket goes back to the kernel in any state, for any cause, and loses nothing.

use crate::causes::{Cause, Lasting, for_every_cause};
use crate::kit::*;
use crate::proof::*;

for_every_cause! {
    CONNECTIONS: [unread_bytes, unacknowledged_bytes, both_windows_closed, options, registrations,
        shut_down_by_us, shut_down_with_bytes_unsent, shut_down_by_the_peer, shut_down_for_reading,
        shut_down_last_with_bytes_in_flight, reset, closed],
    WAITS: [blocked_in_recv, blocked_in_send, blocked_in_epoll_wait, blocked_in_poll, blocked_in_accept,
        blocked_on_a_datagram],
    FAMILIES: [still_connecting, blocked_in_connect, refused, queued_datagrams, queued_connections,
        listener_with_an_accepted_connection],
}

/// Ends the accelerated stretch with which a case starts. The kernel must carry some of the rest.
fn hand_back(cause: Cause, socket: &Descriptor) -> Lasting {
    carried_by(Carrier::Kernel);
    cause(socket)
}

/// The same for a socket that has no traffic left.
fn hand_back_ended(cause: Cause, socket: &Descriptor) -> Lasting {
    carried_by(Carrier::Either);
    cause(socket)
}

fn unread_bytes(cause: Cause) {
    let (ours, peer) = connection();
    peer.deliver(&pattern(30_000), &ours);
    see!(ours.read(1000));
    let _lasting = hand_back(cause, &ours);
    see!((ours.unread(), ours.readiness(), ours.recv(9, MSG_PEEK)));
    see!((ours.name(), ours.peer_name(), ours.state()));
    peer.deliver(b"later", &ours);
    see!(ours.read_exactly(29_005));
    see!((ours.recv_now(), transfer(&peer, &ours, 300_000)));
    see!(transfer(&ours, &peer, 300_000));
    see!((ours.shutdown(SHUT_WR), peer.read_to_end()));
}

fn unacknowledged_bytes(cause: Cause) {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    peer.deafen();
    see!(ours.write(&pattern(20_000)));
    let _lasting = hand_back(cause, &ours);
    see!("the send buffer has room", ours.events());
    see!((ours.unacknowledged(), ours.write(b"later")));
    peer.hear_again();
    see!(peer.read_exactly(20_005));
    await_acknowledged(&ours);
    exchange(&ours, &peer);
}

fn both_windows_closed(cause: Cause) {
    let (ours, peer) = narrow_connection();
    let (sent, coming) = together(|| ours.fill(), || peer.fill());
    let _lasting = hand_back(cause, &ours);
    see!(ours.read_exactly(coming.0.len()) == coming);
    see!(peer.read_exactly(sent.0.len()) == sent);
    exchange(&ours, &peer);
}

pub(super) const OPTIONS: [(c_int, c_int, c_int); 12] = [
    (SOL_SOCKET, SO_KEEPALIVE, 1),
    (SOL_SOCKET, SO_REUSEADDR, 1),
    (SOL_SOCKET, SO_RCVBUF, 50_000),
    (SOL_SOCKET, SO_SNDBUF, 60_000),
    (SOL_SOCKET, SO_RCVLOWAT, 2),
    (IPPROTO_TCP, TCP_NODELAY, 1),
    (IPPROTO_TCP, TCP_KEEPIDLE, 77),
    (IPPROTO_TCP, TCP_KEEPINTVL, 11),
    (IPPROTO_TCP, TCP_KEEPCNT, 3),
    (IPPROTO_TCP, TCP_USER_TIMEOUT, 45_000),
    (IPPROTO_IP, IP_TOS, 0x10),
    (IPPROTO_IP, IP_TTL, 33),
];

pub(super) fn set_options(ours: &Descriptor) {
    for (level, name, value) in OPTIONS {
        ours.set(level, name, value).unwrap();
    }
    ours.set(SOL_SOCKET, SO_RCVTIMEO, time_value(20_000))
        .unwrap();
    ours.set_linger(5);
    ours.fcntl(F_SETFL, O_NONBLOCK).unwrap();
}

pub(super) fn see_options(ours: &Descriptor, peer: &Descriptor) {
    for (level, name, _) in OPTIONS {
        see!((level, name), ours.get(level, name));
    }
    see!(ours.get_bytes(SOL_SOCKET, SO_RCVTIMEO, 16));
    see!(ours.get_bytes(SOL_SOCKET, SO_LINGER, 8));
    see!(ours.get(IPPROTO_TCP, TCP_REPAIR));
    see!((ours.fcntl(F_GETFL, 0), ours.fcntl(F_GETFD, 0), ours.read(9)));
    let tap = (!variant().is_on_rings()).then(Tap::new);
    exchange(ours, peer);
    let packet = tap.map(|tap| tap.next_with_data());
    see!(packet.map(|it| (it.traffic_class, it.hop_limit)));
}

fn options(cause: Cause) {
    let (ours, peer) = connection();
    set_options(&ours);
    exchange(&ours, &peer);
    let _lasting = hand_back(cause, &ours);
    see_options(&ours, &peer);
}

fn registrations(cause: Cause) {
    let (ours, peer) = connection();
    let [level, edge, once, spent] =
        [0, EPOLLET, EPOLLONESHOT, EPOLLONESHOT].map(|mode| Epoll::watching(&ours, EPOLLIN | mode));
    peer.deliver(b"early", &ours);
    see!((level.now(), edge.now(), spent.now(), ours.read(9)));
    see!(level.modify(&ours, EPOLLIN | EPOLLRDHUP, 42));
    let _lasting = hand_back(cause, &ours);
    let sets = [&level, &edge, &once, &spent];
    see!(sets.map(Epoll::now));
    peer.deliver(b"late", &ours);
    see!((edge.wait(), once.wait()));
    see!(sets.map(Epoll::now));
    see!((spent.modify(&ours, EPOLLIN, 7), spent.now()));
    see!((
        level.add(&ours, EPOLLIN, 0),
        level.remove(&ours),
        level.now()
    ));
}

fn shut_down_by_us(cause: Cause) {
    let (ours, peer) = connection();
    see!((
        ours.write(b"last"),
        ours.shutdown(SHUT_WR),
        peer.read_to_end()
    ));
    peer.deliver(b"before", &ours);
    eventually(|| ours.state() == FIN_WAIT_2);
    let _lasting = hand_back(cause, &ours);
    see!((ours.send(b"x", MSG_NOSIGNAL), ours.events()));
    eventually(|| ours.state() == FIN_WAIT_2);
    see!((peer.write(b" after"), peer.shutdown(SHUT_WR)));
    see!(ours.read_to_end());
    eventually(|| peer.state() == CLOSED);
    see!((ours.events(), ours.take_error(), peer.take_error()));
}

fn shut_down_with_bytes_unsent(cause: Cause) {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    see!(ours.shutdown(SHUT_WR));
    let _lasting = hand_back(cause, &ours);
    see!(ours.send(b"x", MSG_NOSIGNAL));
    see!(peer.read_to_end() == Ok(sent));
    see!((peer.write(b"reply"), peer.close(), ours.read_to_end()));
}

fn shut_down_by_the_peer(cause: Cause) {
    let (ours, peer) = connection();
    see!((peer.write(b"last"), peer.shutdown(SHUT_WR)));
    ours.await_event(POLLRDHUP);
    eventually(|| peer.state() == FIN_WAIT_2);
    let _lasting = hand_back(cause, &ours);
    see!((ours.readiness(), ours.unread(), ours.read_to_end()));
    see!(transfer(&ours, &peer, 200_000));
    see!((ours.shutdown(SHUT_WR), peer.read_to_end()));
    eventually(|| ours.state() == CLOSED);
    see!((ours.events(), ours.take_error()));
}

/// More than a first congestion window, behind which a FIN that counted as unsent would wait.
fn shut_down_last_with_bytes_in_flight(cause: Cause) {
    let (ours, peer) = connection();
    see!(transfer(&ours, &peer, 500_000));
    await_acknowledged(&ours);
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == FIN_WAIT_2);
    peer.deafen();
    see!((ours.write(&pattern(20_000)), ours.shutdown(SHUT_WR)));
    eventually(|| ours.ioctl(SIOCOUTQNSD, -1) == Ok(0));
    let _lasting = hand_back(cause, &ours);
    see!((ours.ioctl(SIOCOUTQNSD, -1), ours.state()));
    peer.hear_again();
    see!(peer.read_to_end());
    eventually(|| ours.state() == CLOSED);
    see!(ours.take_error());
}

fn shut_down_for_reading(cause: Cause) {
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    see!(ours.shutdown(SHUT_RD));
    let _lasting = hand_back(cause, &ours);
    see!((ours.events(), ours.read(9), ours.read(9)));
    see!(transfer(&ours, &peer, 50_000));
}

fn reset(cause: Cause) {
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    peer.reset();
    ours.await_event(POLLHUP);
    let _lasting = hand_back_ended(cause, &ours);
    see!((ours.readiness(), ours.state(), ours.peer_name()));
    see!((ours.read(9), ours.read(9), ours.read(9)));
    see!(ours.send(b"x", MSG_NOSIGNAL));
}

fn closed(cause: Cause) {
    let (ours, peer) = connection();
    see!((peer.write(b"unread"), peer.shutdown(SHUT_WR)));
    ours.await_event(POLLRDHUP);
    see!((ours.shutdown(SHUT_WR), peer.read_to_end()));
    eventually(|| ours.state() == CLOSED);
    let _lasting = hand_back_ended(cause, &ours);
    see!((ours.readiness(), ours.read(9), ours.read(9)));
    see!((ours.send(b"x", MSG_NOSIGNAL), ours.take_error()));
}

/// Hands the socket back from another thread while `call` is blocked; `release` then ends the call.
fn meanwhile<T, Ignored>(
    (cause, socket): (Cause, &Descriptor),
    call: impl FnOnce() -> T,
    release: impl FnOnce() -> Ignored + Send,
) -> (T, Option<Lasting>) {
    let mut lasting = None;
    let result = blocked_until(call, |waiter| {
        lasting = Some(hand_back(cause, socket));
        waiter.await_blocked();
        release();
    });
    (result, lasting)
}

fn blocked_in_recv(cause: Cause) {
    let (ours, peer) = connection();
    peer.deliver(b"half ", &ours);
    let receive = || ours.recv(9, MSG_WAITALL);
    let (received, _lasting) = meanwhile((cause, &ours), receive, || peer.write(b"more"));
    see!(received);
    exchange(&ours, &peer);
}

fn blocked_in_send(cause: Cause) {
    let ((ours, peer), data) = (narrow_connection(), pattern(500_000));
    ours.may_leave_ring();
    let drain = || assert!(peer.read_exactly(data.len()).0 == data);
    let (sent, _lasting) = meanwhile((cause, &ours), || ours.write(&data), drain);
    see!(sent);
    exchange(&ours, &peer);
}

fn blocked_in_epoll_wait(cause: Cause) {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    let (ready, _lasting) = meanwhile((cause, &ours), || epoll.wait(), || peer.write(b"x"));
    see!((ready, ours.read(9), epoll.now()));
}

fn blocked_in_poll(cause: Cause) {
    let (ours, peer) = connection();
    let wait = || ours.poll(POLLIN, -1);
    let (ready, _lasting) = meanwhile((cause, &ours), wait, || peer.write(b"x"));
    see!((ready, ours.read(9)));
}

fn blocked_in_accept(cause: Cause) {
    let (listener, peer) = (listener(), peer_tcp());
    let connect = || peer.connect(our_address());
    let (ours, _lasting) = meanwhile((cause, &listener), || listener.accept(), connect);
    see!(transfer(&peer, &ours.unwrap(), 10_000));
}

fn blocked_on_a_datagram(cause: Cause) {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    let receive = || ours.recv_from(9);
    let (received, _lasting) = meanwhile((cause, &ours), receive, || peer.write(b"x"));
    see!(received);
}

fn still_connecting(cause: Cause) {
    let (ours, listener) = connecting();
    let (port, epoll) = (ours.port(), Epoll::watching(&ours, EPOLLOUT));
    let _lasting = hand_back(cause, &ours);
    see!((
        ours.events(),
        ours.connect(peer_address()),
        ours.write(b"x")
    ));
    listener.hear_again();
    see!((epoll.wait(), ours.take_error(), ours.port() == port));
    exchange(&ours, &listener.accept().unwrap());
}

fn blocked_in_connect(cause: Cause) {
    let (ours, listener) = (tcp(), peer_listener());
    listener.deafen();
    let connect = || ours.connect(peer_address());
    let (connected, _lasting) = meanwhile((cause, &ours), connect, || listener.hear_again());
    see!(connected);
    exchange(&ours, &listener.accept().unwrap());
}

fn refused(cause: Cause) {
    let ours = tcp().nonblocking();
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    ours.await_event(POLLHUP);
    let _lasting = hand_back_ended(cause, &ours);
    see!((ours.events(), ours.take_error(), ours.take_error()));
}

fn queued_datagrams(cause: Cause) {
    let (ours, peer) = datagram_pair();
    let other = peer_udp().bound(PEER.port(PEER_PORT + 1));
    for length in [5, 0, 1400] {
        peer.write(&pattern(length)).unwrap();
        other.send_to(b"other", our_address()).unwrap();
    }
    flush_link();
    let _lasting = hand_back(cause, &ours);
    see!((ours.readiness(), ours.unread(), peer.write(b"later")));
    see!([(); 7].map(|()| ours.recv_from(2000)));
    see!(ours.recv_now());
    see!((ours.send_to(b"reply", peer_address()), peer.read(9)));
}

/// Peers whose connections wait in the listener's queue, each with a greeting.
pub(super) fn queue_connections<const COUNT: usize>() -> [Descriptor; COUNT] {
    std::array::from_fn(|index| {
        let peer = peer_client();
        peer.write(format!("peer {index}").as_bytes()).unwrap();
        await_acknowledged(&peer);
        peer
    })
}

fn queued_connections(cause: Cause) {
    let listener = listener();
    let epoll = Epoll::watching(&listener, EPOLLIN);
    let peers = queue_connections::<3>();
    let _lasting = hand_back(cause, &listener);
    see!((listener.readiness(), epoll.now()));
    let [later] = queue_connections();
    for peer in peers.iter().chain([&later]) {
        let (ours, from) = listener.accept_with(0).unwrap();
        see!((from, ours.name(), ours.read(9)));
        exchange(&ours, peer);
    }
    see!((listener.events(), epoll.now()));
}

/// The listener's rule covers its whole port, so neither connection may be stranded by it.
fn listener_with_an_accepted_connection(cause: Cause) {
    let listener = listener();
    let [(first_peer, first), (second_peer, second)] =
        [(); 2].map(|()| (peer_client(), listener.accept().unwrap()));
    exchange(&first, &first_peer);
    let _lasting = hand_back(cause, &first);
    is_with_the_kernel(|| exchange(&first, &first_peer));
    see!(transfer(&second_peer, &second, 50_000));
    let third_peer = peer_client();
    see!(transfer(&listener.accept().unwrap(), &third_peer, 50_000));
}
