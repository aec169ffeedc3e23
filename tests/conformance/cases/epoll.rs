//! epoll's triggers, its sets, and its errors.

use crate::kit::*;

cases! {
    CONNECTIONS: [
        level_triggered, edge_triggered, edge_reports_the_whole_mask, edge_on_fin_and_reset,
        edge_on_room_to_write, one_shot, modify_rearms_an_edge, one_socket_in_several_sets,
    ],
    FAMILIES: [
        added_before_connect, added_before_refusal, added_before_listen, added_before_bind,
        edge_on_each_connection, edge_on_each_datagram, edge_on_each_datagram_sent, edge_on_datagram_error,
    ],
    WAITS: [nested, nested_later, nested_edge, set_in_poll, set_in_select],
    IPV4: [
        control_errors, wait_errors, closing_removes, duplicate_keeps_registration,
        duplicates_register_apart, duplicated_set, number_reused, takes_turns,
        mixed_with_the_kernels, kernel_members_are_not_starved, many_members, exclusive,
        three_levels, loops_are_refused, token_is_kept_whole, removed_while_ready,
        quiet_after_own_write,
    ],
}

fn level_triggered() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    see!(epoll.now());
    peer.write(b"ab").unwrap();
    see!(epoll.wait());
    see!(epoll.now());
    see!(ours.read(1));
    see!(epoll.now());
    see!(ours.read(1));
    see!(epoll.now());
}

fn edge_triggered() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    see!(epoll.now());
    peer.write(b"ab").unwrap();
    see!(epoll.wait());
    see!(epoll.now());
    see!(ours.read(1));
    see!(epoll.now());
    peer.write(b"c").unwrap();
    see!("more data behind unread data", epoll.wait());
    see!(epoll.now());
    peer.deliver(b"d", &ours);
    see!(ours.read(16));
    see!("read before it was reported", epoll.now());
}

fn edge_reports_the_whole_mask() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
    see!(epoll.now());
    see!(epoll.now());
    peer.write(b"x").unwrap();
    see!(epoll.wait());
    see!(epoll.now());
}

fn edge_on_fin_and_reset() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLRDHUP | EPOLLET);
    peer.write(b"x").unwrap();
    see!(epoll.wait());
    peer.shutdown(SHUT_WR).unwrap();
    see!(epoll.wait());
    ours.state();
    epoll.now();
    see!(epoll.now());
    peer.disconnect().unwrap();
    eventually(|| ours.state() == CLOSED);
    see!(epoll.now());
    see!(epoll.now());
}

fn edge_on_room_to_write() {
    let (ours, peer) = narrow_connection();
    let epoll = Epoll::watching(&ours, EPOLLOUT | EPOLLET);
    see!(epoll.now());
    for _ in 0..2 {
        let sent = ours.fill();
        see!(epoll.now());
        see!(peer.read_exactly(sent.0.len()) == sent);
        see!(epoll.wait());
    }
}

/// An acknowledgement frees room, but is no edge for a writer that never ran out.
fn quiet_after_own_write() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLOUT | EPOLLET);
    see!(epoll.now());
    see!(ours.write(b"x"));
    see!(peer.read(1));
    await_acknowledged(&ours);
    see!(epoll.now());
}

fn one_shot() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLONESHOT);
    peer.write(b"a").unwrap();
    see!(epoll.wait());
    peer.deliver(b"b", &ours);
    see!(epoll.now());
    see!(epoll.add(&ours, EPOLLIN, 1));
    see!(epoll.modify(&ours, EPOLLIN | EPOLLONESHOT | EPOLLET, 2));
    see!(epoll.now());
    peer.reset();
    ours.await_event(POLLHUP);
    see!("not even a hang-up", epoll.now());
    see!(epoll.modify(&ours, EPOLLONESHOT, 3));
    see!(epoll.now());
    see!(epoll.now());
}

fn modify_rearms_an_edge() {
    let (ours, peer) = connection();
    peer.deliver(b"x", &ours);
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    see!(epoll.now());
    see!(epoll.now());
    for (token, asked) in [
        (1, EPOLLIN | EPOLLET),
        (2, EPOLLOUT | EPOLLET),
        (3, EPOLLIN),
        (4, 0),
    ] {
        see!(epoll.modify(&ours, asked, token));
        see!(epoll.now());
        see!(epoll.now());
    }
}

fn one_socket_in_several_sets() {
    let (ours, peer) = connection();
    let triggers = [0, EPOLLET, EPOLLET, EPOLLONESHOT];
    let sets = triggers.map(|trigger| Epoll::watching(&ours, EPOLLIN | trigger));
    for _ in 0..2 {
        peer.deliver(b"x", &ours);
        see!(sets.each_ref().map(Epoll::now));
        see!(sets.each_ref().map(Epoll::now));
    }
    see!(sets[1].remove(&ours));
    peer.deliver(b"x", &ours);
    see!(sets.each_ref().map(Epoll::now));
}

fn added_before_connect() {
    let (ours, listener) = (tcp().nonblocking(), peer_listener());
    let sets = [0, EPOLLET].map(|trigger| Epoll::watching(&ours, EPOLLIN | EPOLLOUT | trigger));
    see!(sets.each_ref().map(Epoll::now));
    see!(ours.connect(peer_address()));
    let peer = listener.accept().unwrap();
    ours.await_event(POLLOUT);
    see!(sets.each_ref().map(Epoll::now));
    see!(sets.each_ref().map(Epoll::now));
    peer.deliver(b"x", &ours);
    see!(sets.each_ref().map(Epoll::now));
    see!(sets.each_ref().map(|set| set.remove(&ours)));
    see!(sets.each_ref().map(Epoll::now));
}

fn added_before_refusal() {
    let ours = tcp().nonblocking();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
    see!(epoll.now());
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    eventually(|| ours.state() == CLOSED);
    see!(epoll.now());
    see!(epoll.now());
    see!(ours.take_error());
}

fn added_before_listen() {
    let listener = tcp();
    let epoll = Epoll::watching(&listener, EPOLLIN);
    see!(epoll.now());
    let listener = listener.listening(wildcard(OUR_PORT));
    see!(epoll.now());
    let _peer = peer_client();
    see!(epoll.wait());
    let _ours = listener.accept().unwrap();
    see!(epoll.now());
}

fn added_before_bind() {
    let (ours, peer) = (udp(), peer_udp().bound(peer_address()));
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    see!(ours.send_to(b"binds", peer_address()));
    let (_, from) = peer.recv_from(16).unwrap();
    peer.send_to(b"reply", from.unwrap()).unwrap();
    see!(epoll.wait());
    see!(ours.read(16));
}

fn edge_on_each_connection() {
    let listener = listener();
    let epoll = Epoll::watching(&listener, EPOLLIN | EPOLLET);
    let _peers = [(); 3].map(|()| {
        let peer = peer_client();
        see!(epoll.wait());
        see!(epoll.now());
        peer
    });
    let _ours = [(); 3].map(|()| listener.accept().unwrap());
    see!(epoll.now());
}

fn edge_on_each_datagram() {
    let (ours, peer) = datagram_pair();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    for data in [&b"one"[..], b"", b"three"] {
        peer.write(data).unwrap();
        see!(epoll.wait());
        see!(epoll.now());
    }
    see!(ours.read(16));
    see!(epoll.now());
}

fn edge_on_each_datagram_sent() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    let sets = [EPOLLOUT, EPOLLIN].map(|events| Epoll::watching(&ours, events | EPOLLET));
    see!(sets.each_ref().map(Epoll::now));
    for data in [&b"one"[..], b"", b"three"] {
        see!((ours.write(data), peer.read(9), sets[0].wait()));
        see!(sets.each_ref().map(Epoll::now));
    }
}

fn edge_on_datagram_error() {
    let ours = udp().connected(PEER.port(CLOSED_PORT));
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    for _ in 0..2 {
        see!(ours.write(b"anyone?"));
        see!(epoll.wait());
        see!(epoll.now());
        see!(ours.recv_now());
    }
}

fn nested() {
    let (ours, peer) = connection();
    let inner = Epoll::watching(&ours, EPOLLIN);
    let outer = Epoll::watching(&inner.0, EPOLLIN | EPOLLOUT);
    see!(outer.now());
    see!(blocked_until(|| outer.wait(), |_| peer.write(b"x")));
    see!(outer.now());
    see!(inner.now());
    see!(ours.read(1));
    see!(outer.now());
}

/// The inner set is nested while it holds nothing of sidewire's.
fn nested_later() {
    let inner = Epoll::new();
    let outer = Epoll::watching(&inner.0, EPOLLIN);
    let (ours, peer) = connection();
    inner.add(&ours, EPOLLIN, 5).unwrap();
    see!(blocked_until(|| outer.wait(), |_| peer.write(b"x")));
    see!(inner.now());
    see!(inner.remove(&ours));
    see!(outer.now());
}

fn nested_edge() {
    let (ours, peer) = connection();
    let inner = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    let outer = Epoll::watching(&inner.0, EPOLLIN | EPOLLET);
    for _ in 0..2 {
        see!(blocked_until(|| outer.wait(), |_| peer.write(b"x")));
        see!(outer.now());
    }
    see!(inner.now());
    see!(inner.0.events());
}

fn three_levels() {
    let (ours, peer) = connection();
    let inner = Epoll::watching(&ours, EPOLLIN);
    let middle = Epoll::watching(&inner.0, EPOLLIN);
    let outer = Epoll::watching(&middle.0, EPOLLIN);
    see!(blocked_until(|| outer.wait(), |_| peer.write(b"x")));
    see!((middle.now(), inner.now(), ours.read(1)));
    see!((outer.now(), middle.now(), inner.now()));
}

fn loops_are_refused() {
    let (ours, _peer) = connection();
    let inner = Epoll::watching(&ours, EPOLLIN);
    let outer = Epoll::watching(&inner.0, EPOLLIN);
    see!(inner.add(&outer.0, EPOLLIN, 1));
    see!(inner.add(&inner.0, EPOLLIN, 1));
}

fn set_in_poll() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    see!(epoll.0.events());
    see!(blocked_until(
        || epoll.0.poll(POLLIN, -1),
        |_| peer.write(b"x")
    ));
    see!(epoll.0.readiness());
    see!(ours.read(1));
    see!(epoll.0.readiness());
}

fn set_in_select() {
    let ((ours, peer), (reader, writer)) = (datagram_pair(), new_pipe());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    epoll.add(&reader, EPOLLIN, 1).unwrap();
    let wait = || select_all([&[epoll.0.fd], &[], &[]], None);
    see!(blocked_until(wait, |_| peer.write(b"x")));
    see!(ours.read(1));
    see!(blocked_until(wait, |_| writer.write(b"x")));
    see!(epoll.now());
}

fn control_errors() {
    let ((ours, _peer), (reader, _writer)) = (connection(), new_pipe());
    let epoll = Epoll::new();
    see!(epoll.modify(&ours, EPOLLIN, 0));
    see!(epoll.remove(&ours));
    see!(call!(epoll_ctl(
        epoll.0.fd,
        EPOLL_CTL_ADD,
        ours.fd,
        null_mut()
    )));
    see!(epoll.control(99, ours.fd, EPOLLIN, 0));
    see!(epoll.add(&ours, EPOLLOUT, 0));
    see!(epoll.add(&ours, EPOLLIN, 1));
    see!(epoll.control(EPOLL_CTL_ADD, 555, EPOLLIN, 0));
    let mut event = epoll_event { events: 0, u64: 0 };
    for not_a_set in [reader.fd, ours.fd, 555, -1] {
        see!(call!(epoll_ctl(
            not_a_set,
            EPOLL_CTL_ADD,
            ours.fd,
            &mut event
        )));
    }
    see!(epoll.now());
    see!(epoll.remove(&ours));
    see!(epoll.remove(&ours));
}

fn wait_errors() {
    let (ours, _peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLOUT);
    see!(epoll.wait_for(0, 0));
    see!(epoll.wait_for(-1, 0));
    see!(call!(epoll_wait(epoll.0.fd, null_mut(), 1, 0)));
    see!(collect_events(|buffer| call!(epoll_wait(
        ours.fd, buffer, 1, 0
    ))));
    see!(epoll.0.read(8));
    see!(epoll.wait_for(1, -7));
}

fn closing_removes() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLOUT);
    let number = ours.fd;
    drop(ours);
    see!(epoll.now());
    see!(epoll.control(EPOLL_CTL_DEL, number, 0, 0));
    see!(peer.read(1));
}

fn duplicate_keeps_registration() {
    let (ours, peer) = connection();
    let (epoll, copy) = (Epoll::watching(&ours, EPOLLIN), ours.duplicate());
    drop(ours);
    peer.write(b"x").unwrap();
    see!(epoll.wait());
    see!(epoll.remove(&copy));
    see!(copy.read(1));
    drop(copy);
    see!(epoll.now());
}

fn duplicates_register_apart() {
    let (ours, peer) = connection();
    let (epoll, copy) = (Epoll::watching(&ours, EPOLLIN), ours.duplicate());
    see!(epoll.add(&copy, EPOLLIN | EPOLLOUT, 1));
    peer.deliver(b"x", &ours);
    see!(epoll.now());
    see!(epoll.remove(&ours));
    see!(epoll.now());
}

/// mio and Java duplicate their epoll descriptors.
fn duplicated_set() {
    let first = Epoll::new();
    let early = Epoll(first.0.duplicate());
    let (ours, peer) = connection();
    first.add(&ours, EPOLLIN, 1).unwrap();
    let late = Epoll(Descriptor::own(first.0.fcntl(F_DUPFD_CLOEXEC, 3).unwrap()));
    drop(first);
    peer.write(b"x").unwrap();
    see!(early.wait());
    see!(late.modify(&ours, EPOLLOUT, 2));
    see!(early.now());
}

fn number_reused() {
    let epoll = Epoll::new();
    for token in 0..3 {
        let (ours, peer) = connection();
        see!(ours.fd);
        see!(epoll.add(&ours, EPOLLIN, token));
        see!(epoll.now());
        peer.deliver(b"x", &ours);
        see!(epoll.now());
        see!(ours.read(1));
    }
}

fn takes_turns() {
    let (epoll, pairs) = (Epoll::new(), [(); 4].map(|()| connection()));
    for (token, (ours, _)) in (0..).zip(&pairs) {
        epoll.add(ours, EPOLLOUT, token).unwrap();
    }
    for room in [1, 1, 1, 1, 1, 3, 3] {
        see!(epoll.wait_for(room, 0));
    }
}

fn mixed_with_the_kernels() {
    let ((ours, peer), (reader, writer)) = (connection(), new_pipe());
    let counter = Descriptor::own(call!(eventfd(0, 0)).unwrap());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    epoll.add(&reader, EPOLLIN, 1).unwrap();
    epoll.add(&counter, EPOLLIN | EPOLLET, 2).unwrap();
    writer.write(b"x").unwrap();
    see!(epoll.now());
    peer.deliver(b"x", &ours);
    counter.write(&1u64.to_ne_bytes()).unwrap();
    see!(epoll.now());
    see!(epoll.now());
    see!((ours.read(1), reader.read(1)));
    see!(epoll.now());
}

fn kernel_members_are_not_starved() {
    let ((ours, _peer), (reader, writer)) = (connection(), new_pipe());
    let epoll = Epoll::watching(&ours, EPOLLOUT);
    epoll.add(&reader, EPOLLIN, 1).unwrap();
    writer.write(b"x").unwrap();
    let tokens: std::collections::BTreeSet<_> = (0..1000)
        .map(|_| epoll.wait_for(1, -1).unwrap()[0].0)
        .collect();
    see!(tokens);
}

fn many_members() {
    let (epoll, pairs): (_, Vec<_>) = (Epoll::new(), (0..100).map(|_| connection()).collect());
    for (token, (ours, _)) in (0..).zip(&pairs) {
        epoll.add(ours, EPOLLIN | EPOLLET, token).unwrap();
    }
    for (ours, peer) in pairs.iter().step_by(7) {
        peer.deliver(b"x", ours);
    }
    see!(epoll.now());
    see!(epoll.now());
}

fn exclusive() {
    let (listener, epoll) = (listener(), Epoll::new());
    see!(epoll.add(&listener, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT, 0));
    see!(epoll.add(&listener, EPOLLIN | EPOLLEXCLUSIVE, 0));
    see!(epoll.modify(&listener, EPOLLIN, 0));
    let _peer = peer_client();
    see!(epoll.wait());
    see!(listener.accept());
}

fn token_is_kept_whole() {
    let ((ours, _peer), (_reader, writer)) = (connection(), new_pipe());
    for token in [0, 1 << 32, 1 << 63, u64::MAX - 1, u64::MAX] {
        let epoll = Epoll::new();
        epoll.add(&ours, EPOLLOUT, token).unwrap();
        epoll.add(&writer, EPOLLOUT, token).unwrap();
        see!(epoll.now());
    }
}

fn removed_while_ready() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    peer.deliver(b"x", &ours);
    see!(epoll.remove(&ours));
    see!(epoll.now());
    see!(epoll.add(&ours, EPOLLIN | EPOLLET, 1));
    see!(epoll.now());
}
