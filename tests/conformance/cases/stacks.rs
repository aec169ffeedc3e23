//! Sockets that follow the threads that use them, and waits that span stacks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::metrics::{next_hop_limit, route_with};
use crate::kit::*;
use crate::proof::{draw, is_with_the_kernel, recall};

cases! {
    STACKS: [
        stream_runs_through_moves, queues_and_errors_move_too, epoll_spans_stacks,
        edges_outlast_a_move, poll_spans_stacks, sleepers_follow, timers_run_on_an_idle_stack,
        closed_on_another_stack, shared_at_a_fork, nested_sets_see_all, threads_keep_their_own,
        a_new_metric_reaches_every_stack, a_reset_member_is_reported_once,
        connected_without_blocking,
    ],
}

/// The peer echoes, and each thread that draws the socket does so in the middle of the stream.
fn stream_runs_through_moves() {
    let ((ours, peer), done) = (connection(), AtomicBool::new(false));
    let ours = ours.with(IPPROTO_TCP, TCP_NODELAY, 1);
    let data = pattern(30_011);
    let mut rounds = (0..).map(|round: usize| &data[round % 251..][..1 + round * 977 % 20_000]);
    let mut wrong = 0;
    let mut converse = || {
        let sent = rounds.next().unwrap();
        ours.write(sent).unwrap();
        wrong += usize::from(ours.read_exactly(sent.len()).0 != sent);
    };
    let echo = || {
        while !done.load(SeqCst) {
            peer.write(&peer.read(1 << 16).unwrap().0).unwrap();
        }
    };
    let work = || {
        for _ in 0..3 {
            crate::proof::draw_by(&ours, &mut converse);
            ours.write(&data).unwrap();
            recall(&ours);
            assert!(ours.read_exactly(data.len()).0 == data);
        }
        done.store(true, SeqCst);
        ours.shutdown(SHUT_WR).unwrap();
    };
    together(work, echo);
    see!(wrong);
}

fn queues_and_errors_move_too() {
    for (ours, peer) in [connection(), connected_datagram_pair()] {
        exchange(&ours, &peer);
        peer.deliver(b"first", &ours);
        draw(&ours);
        see!((ours.unread(), ours.readiness(), ours.read(9)));
        exchange(&ours, &peer);
        peer.deliver(b"second", &ours);
        recall(&ours);
        see!((ours.unread(), ours.read(9), ours.recv_now()));
    }
    let (ours, peer) = connection();
    draw(&ours);
    peer.reset();
    ours.await_event(POLLERR);
    see!((ours.readiness(), ours.read(9), ours.read(9)));
}

/// As an event loop connects. A second `connect` still has the success to report.
fn connected_without_blocking() {
    let (listener, ours) = (peer_listener(), tcp());
    call!(fcntl(ours.fd, F_SETFL, O_NONBLOCK)).unwrap();
    see!(ours.connect(peer_address()));
    let peer = listener.accept().unwrap();
    ours.await_event(POLLOUT);
    call!(fcntl(ours.fd, F_SETFL, 0)).unwrap();
    draw(&ours);
    exchange(&ours, &peer);
    see!([(); 2].map(|()| ours.connect(peer_address())));
    exchange(&ours, &peer);
}

/// Two connections and a UDP socket, of which only the first stays where it was made, and a pipe.
fn scattered(before_moving: impl Fn(&Descriptor, u64)) -> [(Descriptor, Descriptor); 4] {
    let pairs = [
        connection(),
        connection(),
        connected_datagram_pair(),
        new_pipe(),
    ];
    (0..)
        .zip(&pairs)
        .for_each(|(token, (ours, _))| before_moving(ours, token));
    pairs[1..3].iter().for_each(|(ours, _)| draw(ours));
    pairs
}

fn epoll_spans_stacks() {
    let epoll = Epoll::new();
    let pairs = scattered(|ours, token| _ = epoll.add(ours, EPOLLIN, token).unwrap());
    see!(epoll.now());
    for (ours, peer) in &pairs {
        see!(blocked_until(|| epoll.wait(), |_| peer.write(b"x")));
        see!((epoll.now(), ours.read(9), epoll.now()));
    }
    pairs
        .iter()
        .for_each(|(ours, peer)| peer.deliver(b"y", ours));
    see!(epoll.now());
    let mut tokens: Vec<_> = (0..24)
        .map(|_| epoll.wait_for(1, 0).unwrap()[0].0)
        .collect();
    tokens.sort_unstable();
    tokens.dedup();
    see!(tokens);
    see!((
        epoll.remove(&pairs[1].0),
        epoll.modify(&pairs[2].0, EPOLLOUT, 9),
        epoll.now()
    ));
}

fn edges_outlast_a_move() {
    for flag in [EPOLLET, EPOLLONESHOT] {
        let (ours, peer) = connection();
        let epoll = Epoll::watching(&ours, EPOLLIN | flag);
        peer.deliver(b"x", &ours);
        draw(&ours);
        see!((epoll.now(), epoll.now()));
        recall(&ours);
        see!(epoll.now());
        draw(&ours);
        see!((epoll.now(), ours.read(9)));
        peer.deliver(b"y", &ours);
        see!((epoll.now(), epoll.now()));
    }
}

fn poll_spans_stacks() {
    let pairs = scattered(|_, _| ());
    let entries = pairs.each_ref().map(|(ours, _)| (ours.fd, POLLIN));
    see!(poll_all(&entries, 0));
    for (ours, peer) in &pairs {
        see!(blocked_until(
            || poll_all(&entries, TIME_LIMIT_MS as c_int),
            |_| peer.write(b"x")
        ));
        see!(ours.read(9));
    }
    see!(waited(|| poll_all(&entries, SHORT_MS)));
    pairs
        .iter()
        .for_each(|(ours, peer)| peer.deliver(b"y", ours));
    see!(poll_all(&entries, 0));
}

/// The socket comes home while a thread waits on it, or on its set.
fn sleepers_follow() {
    for (ours, peer) in [connection(), connected_datagram_pair()] {
        let epoll = Epoll::watching(&ours, EPOLLIN);
        let move_and_write = |_| (recall(&ours), peer.write(b"x"));
        draw(&ours);
        see!(blocked_until(|| ours.read(9), move_and_write));
        draw(&ours);
        see!((blocked_until(|| epoll.wait(), move_and_write), ours.read(9)));
        let draw_and_write = |_| (draw(&ours), peer.write(b"y"));
        see!(blocked_until(|| ours.read(9), draw_and_write));
    }
}

/// Its thread has ended, so the service thread resends and acknowledges.
fn timers_run_on_an_idle_stack() {
    let (ours, peer) = connection();
    draw(&ours);
    peer.deafen();
    see!(ours.write(b"order"));
    pause_ms(20);
    peer.hear_again();
    see!((peer.read(9), peer.write(b"fill")));
    await_acknowledged(&peer);
    see!(ours.read(9));
}

fn closed_on_another_stack() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLOUT);
    draw(&ours);
    see!((
        ours.write(b"last"),
        ours.close(),
        peer.read_to_end(),
        epoll.now()
    ));
    let (ours, peer) = connection();
    draw(&ours);
    see!(blocked_until(|| ours.read(9), |_| ours.shutdown(SHUT_RDWR)));
    see!(peer.read(9));
}

fn shared_at_a_fork() {
    let pairs = [connection(), connected_datagram_pair()];
    for (ours, peer) in &pairs {
        draw(ours);
        peer.deliver(b"queued", ours);
    }
    carried_by(Carrier::Either);
    let child = || {
        pairs
            .iter()
            .for_each(|(ours, _)| see!((ours.read(9), ours.write(b"child"))))
    };
    see!(forked(child, || ()));
    for (ours, peer) in &pairs {
        see!(peer.read(9));
        crate::proof::becomes_accelerated(|| exchange(ours, peer));
        draw(ours);
        crate::proof::is_accelerated(|| exchange(ours, peer));
    }
}

fn nested_sets_see_all() {
    let (inner, polled) = (Epoll::new(), Epoll::new());
    let pairs = scattered(|ours, token| {
        [&inner, &polled][token as usize % 2]
            .add(ours, EPOLLIN, token)
            .unwrap();
    });
    let outer = Epoll::watching(&inner.0, EPOLLIN);
    see!(blocked_until(|| outer.wait(), |_| pairs[2].1.write(b"x")));
    see!(blocked_until(
        || polled.0.poll(POLLIN, TIME_LIMIT_MS as c_int),
        |_| pairs[1].1.write(b"x")
    ));
    see!((inner.now(), polled.now()));
}

/// More threads than there may be stacks.
fn threads_keep_their_own() {
    let pairs: Vec<_> = (0..4).map(|_| connection()).collect();
    std::thread::scope(|scope| {
        for (ours, peer) in &pairs {
            scope.spawn(move || (0..400).for_each(|_| exchange(ours, peer)));
        }
    });
    pairs.iter().for_each(|(ours, _)| see!(ours.recv_now()));
}

fn a_new_metric_reaches_every_stack() {
    let (ours, peer) = connection();
    draw(&ours);
    carried_by(Carrier::Either);
    route_with("hoplimit 5");
    eventually(|| next_hop_limit(&ours, &peer) == 5);
    is_with_the_kernel(|| see!((ours.write(b"x"), peer.read(9))));
}

/// The reset brings it home in the middle of the look. Stacks take turns at being first.
fn a_reset_member_is_reported_once() {
    for earlier_looks in 0..4 {
        let [(idle, _peer), (ours, peer)] = [connection(), connection()];
        let epoll = Epoll::watching(&idle, EPOLLIN);
        epoll.add(&ours, EPOLLIN, 7).unwrap();
        draw(&ours);
        (0..earlier_looks).for_each(|_| _ = epoll.now());
        peer.reset();
        see!(epoll.wait());
    }
}
