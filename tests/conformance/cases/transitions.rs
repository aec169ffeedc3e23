//! Changing a socket while it is in use: under a waiter, with data queued, or between two lives.

use crate::kit::*;

cases! {
    CONNECTIONS: [
        larger_send_buffer_wakes_a_writer, smaller_buffers_lose_nothing, lower_mark_wakes_a_poller,
        mark_above_the_buffer, lost_window_update,
    ],
    FAMILIES: [
        reader_waits_before_bind, name_after_a_failed_connect, datagram_socket_turns_to_loopback,
    ],
    SKIPPING: [after_dropping_root],
    IPV4: [
        one_shot_spent_before_connect, one_shot_spent_before_bind, poller_waits_before_listen,
        options_outlive_a_failed_connect, duplicate_made_before_connect, disconnect_wakes_a_reader,
        set_closed_before_its_member, listener_options_change, sockets_after_root_is_regained,
        one_shots_fire_during_adoption,
    ],
}

fn larger_send_buffer_wakes_a_writer() {
    let (ours, _peer) = narrow_connection();
    ours.fill();
    see!(blocked_until(
        || ours.poll(POLLOUT, -1),
        |_| ours.set(SOL_SOCKET, SO_SNDBUF, 200_000)
    ));
    see!(ours.write(&pattern(50_000)));
}

fn smaller_buffers_lose_nothing() {
    let (ours, peer) = connection();
    peer.deliver(&pattern(40_000), &ours);
    let ours = ours.narrow();
    see!(ours.read_exactly(40_000));
    see!((
        transfer(&peer, &ours, 200_000),
        transfer(&ours, &peer, 200_000)
    ));
}

fn lower_mark_wakes_a_poller() {
    let (ours, peer) = join(tcp().with(SOL_SOCKET, SO_RCVLOWAT, 10), peer_tcp());
    peer.deliver(b"few", &ours);
    see!(blocked_until(
        || ours.poll(POLLIN, -1),
        |_| ours.set(SOL_SOCKET, SO_RCVLOWAT, 3)
    ));
    see!(ours.read(16));
}

fn mark_above_the_buffer() {
    let (ours, peer) = connection();
    let ours = ours.with(SOL_SOCKET, SO_RCVLOWAT, 400_000);
    see!(together(
        || (ours.poll(POLLIN, -1), ours.read(400_000)),
        || peer.write(&pattern(400_000))
    ));
}

fn lost_window_update() {
    let (ours, peer) = narrow_connection();
    let sent = peer.fill();
    peer.deafen();
    let first = ours.read_exactly(ours.unread().unwrap() as usize).0;
    peer.hear_again();
    see!(
        [
            first.clone(),
            ours.read_exactly(sent.0.len() - first.len()).0
        ]
        .concat()
            == sent.0
    );
}

fn reader_waits_before_bind() {
    let (ours, peer) = (udp(), peer_udp());
    let bind_then_send = |waiter: Waiter| {
        ours.bind(our_address()).unwrap();
        waiter.await_blocked();
        peer.send_to(b"late", our_address())
    };
    see!(blocked_until(|| ours.read(9), bind_then_send));
}

fn poller_waits_before_listen() {
    let (listener, peer) = (tcp().bound(our_address()), peer_tcp());
    let epoll = Epoll::watching(&listener, EPOLLIN | EPOLLET);
    see!(epoll.now());
    see!(blocked_until(
        || epoll.wait(),
        |_| (listener.listen(1), peer.connect(our_address()))
    ));
    exchange(&listener.accept().unwrap(), &peer);
}

fn name_after_a_failed_connect() {
    for ours in [
        tcp().bound(our_address()),
        tcp().bound(wildcard(OUR_PORT + 1)),
    ] {
        see!((ours.connect(PEER.port(CLOSED_PORT)), ours.name()));
    }
    let ours = tcp();
    see!((
        ours.connect(PEER.port(CLOSED_PORT)),
        ours.bind(our_address())
    ));
}

fn options_outlive_a_failed_connect() {
    let ours = tcp().with(IPPROTO_IP, IP_TTL, 9);
    see!(ours.connect(peer_address()));
    let (_listener, tap) = (peer_listener(), Tap::new());
    see!((ours.connect(peer_address()), tap.next().hop_limit));
}

fn datagram_socket_turns_to_loopback() {
    let (ours, peer) = datagram_pair();
    peer.write(b"queued").unwrap();
    ours.await_event(POLLIN);
    carried_by(Carrier::Kernel);
    let local = Host::Ours
        .udp()
        .bound(LOOPBACK.port(PEER_PORT))
        .connected(LOOPBACK.port(OUR_PORT));
    see!((ours.connect(LOOPBACK.port(PEER_PORT)), ours.read(9)));
    exchange(&ours, &local);
    carried_by(Carrier::Sidewire);
    see!((ours.disconnect(), ours.connect(peer_address())));
    exchange(&ours, &peer);
}

fn one_shot_spent_before_connect() {
    let (ours, listener) = (tcp(), peer_listener());
    let epoll = Epoll::watching(&ours, EPOLLOUT | EPOLLONESHOT);
    see!(epoll.now());
    let (ours, _peer) = (ours.connected(peer_address()), listener.accept());
    see!(epoll.now());
    see!((epoll.modify(&ours, EPOLLOUT | EPOLLONESHOT, 1), epoll.now()));
}

fn one_shot_spent_before_bind() {
    let ours = udp();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLOUT | EPOLLONESHOT);
    see!(epoll.now());
    let ours = ours.bound(our_address());
    see!(epoll.now());
    peer_udp().send_to(b"x", our_address()).unwrap();
    ours.await_event(POLLIN);
    see!((epoll.now(), ours.read(1)));
}

/// After each `fork`, events keep coming while the connections return from the kernel.
fn one_shots_fire_during_adoption() {
    let (pairs, epoll) = ([(); 24].map(|()| connection()), Epoll::new());
    carried_by(Carrier::Either);
    for round in 0..5 {
        let operation = if round == 0 {
            EPOLL_CTL_ADD
        } else {
            EPOLL_CTL_MOD
        };
        for (ours, _) in &pairs {
            (epoll.control(operation, ours.fd, EPOLLIN | EPOLLONESHOT, 0)).unwrap();
        }
        forked(use_inherited, || ());
        let has_had_all = std::thread::scope(|scope| {
            let waiter = scope.spawn(|| (0..pairs.len()).all(|_| epoll.wait_for(1, -1).is_ok()));
            for (_, peer) in &pairs {
                peer.write(b"x").unwrap();
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
            waiter.join().unwrap()
        });
        pause_ms(50);
        see!((has_had_all, epoll.now()));
        (pairs.iter()).for_each(|(ours, _)| _ = ours.read(1).unwrap());
    }
}

fn duplicate_made_before_connect() {
    let ours = tcp();
    let (copy, listener) = (ours.duplicate(), peer_listener());
    drop(ours.connected(peer_address()));
    see!(copy.peer_name());
    exchange(&copy, &listener.accept().unwrap());
}

fn disconnect_wakes_a_reader() {
    let (ours, peer) = connection();
    see!(blocked_until(
        || ours.read(1).is_err(),
        |_| ours.disconnect()
    ));
    see!(peer.read(1));
}

fn set_closed_before_its_member() {
    let (ours, peer) = connection();
    drop(Epoll::watching(&ours, EPOLLIN));
    let successor = Epoll::new();
    peer.deliver(b"x", &ours);
    see!((successor.now(), successor.remove(&ours), ours.read(1)));
}

fn listener_options_change() {
    let (listener, tap) = (listener(), Tap::new());
    for hops in [9, 20] {
        listener.set(IPPROTO_IP, IP_TTL, hops).unwrap();
        let (peer, ours) = (peer_client(), listener.accept().unwrap());
        exchange(&ours, &peer);
        see!((ours.get(IPPROTO_IP, IP_TTL), tap.next_with_data().hop_limit));
    }
}

/// A server binds as root, and serves as nobody. Its listener goes to the kernel.
fn after_dropping_root() {
    const NOBODY: uid_t = 65534;
    let (listener, client, (ours, peer), (stream, stream_peer)) = (
        listener(),
        peer_tcp(),
        connected_datagram_pair(),
        connection(),
    );
    exchange(&stream, &stream_peer);
    carried_by(Carrier::Kernel);
    see!(call!(setuid(NOBODY)));
    exchange(&ours, &peer);
    see!(transfer(&stream, &stream_peer, 100_000));
    let client = client.connected(our_address());
    let accepted = listener.accept().unwrap();
    see!((
        transfer(&accepted, &client, 100_000),
        transfer(&client, &accepted, 100_000)
    ));
}

fn sockets_after_root_is_regained() {
    carried_by(Carrier::Either);
    for _ in 0..3 {
        let (ours, peer) = connected_datagram_pair();
        exchange(&ours, &peer);
    }
    see!((call!(seteuid(65534)), call!(seteuid(0))));
    let (ours, peer) = connected_datagram_pair();
    crate::proof::becomes_accelerated(|| exchange(&ours, &peer));
    let epoll = Epoll::watching(&ours, EPOLLIN);
    crate::proof::is_accelerated(|| see!(blocked_until(|| epoll.wait(), |_| peer.write(b"x"))));
}
