//! What is particular to rings: the options that they borrow, a full ring, and the moment at which
//! a connection moves on or off one.

use crate::kit::*;
use crate::proof::{await_adoption, becomes_accelerated, is_accelerated};

cases! {
    RINGS: [
        borrowed_options_are_untouched, borrowed_options_are_the_programs, edges_in_and_out,
        one_shot_for_room, removed_and_added_again, both_write_before_reading, queue_lengths,
        unsent_bytes_when_full,
        held_back_bytes_arrive, reading_across_leaving, reading_across_entering,
        sets_across_leaving_and_entering, waits_across_entering, first_number_is_closed,
    ],
}

/// The keep-alive probes check the firewall, and the pacing rate proves who owns a socket.
const BORROWED: [(c_int, c_int); 6] = [
    (SOL_SOCKET, SO_KEEPALIVE),
    (IPPROTO_TCP, TCP_KEEPIDLE),
    (IPPROTO_TCP, TCP_KEEPINTVL),
    (IPPROTO_TCP, TCP_KEEPCNT),
    (IPPROTO_TCP, TCP_USER_TIMEOUT),
    (SOL_SOCKET, SO_MAX_PACING_RATE),
];

fn borrowed_options(socket: &Descriptor) -> [Outcome<Bytes>; 6] {
    BORROWED.map(|(level, option)| socket.get_bytes(level, option, 8))
}

/// Takes every connection off its ring, until the child that shares them is told to end.
fn while_shared<T>(work: impl FnOnce() -> T) -> T {
    carried_by(Carrier::Either);
    let ((started, starting), (released, releasing)) = (new_pipe(), new_pipe());
    let child = || {
        use_inherited();
        _ = (starting.write(b"."), released.read(1));
    };
    let parent = || (started.read(1), work(), releasing.write(b".")).1;
    forked(child, parent).0
}

/// A program without the library, which inherits the socket, reads the kernel's own values.
fn see_options_on_and_off(ours: &Descriptor, peer: &Descriptor) {
    exchange(ours, peer);
    see!("on a ring", [ours, peer].map(borrowed_options));
    while_shared(|| {
        exchange(ours, peer);
        see!("off it", [ours, peer].map(borrowed_options));
        let kernels = [ours, peer].map(|it| Descriptor::hidden_copy(it.fd));
        see!("in the kernel", kernels.each_ref().map(borrowed_options));
    });
    await_adoption(ours);
    is_accelerated(|| exchange(ours, peer));
    see!("on one again", [ours, peer].map(borrowed_options));
}

fn borrowed_options_are_untouched() {
    let (ours, peer) = connection();
    see_options_on_and_off(&ours, &peer);
}

/// One end has its own values before it connects, and the other gets them on the ring.
fn borrowed_options_are_the_programs() {
    let own_values = |socket: Descriptor| {
        (socket.with(SOL_SOCKET, SO_KEEPALIVE, 1))
            .with(IPPROTO_TCP, TCP_KEEPIDLE, 77)
            .with(IPPROTO_TCP, TCP_KEEPINTVL, 11)
            .with(IPPROTO_TCP, TCP_KEEPCNT, 3)
    };
    let (ours, peer) = join(own_values(tcp()), peer_tcp());
    see_options_on_and_off(&ours, &own_values(peer));
}

/// Writes until there is no room, and reads it all before the ring can have been full for long.
/// `between` runs while it is full.
fn fill_and_drain(ours: &Descriptor, peer: &Descriptor, between: impl FnOnce()) {
    let (chunk, mut sent) = (pattern(1 << 15), Vec::<u8>::new());
    while let Ok(count) = ours.send(&chunk, MSG_DONTWAIT) {
        sent.extend(&chunk[..count as usize]);
    }
    between();
    see!(peer.read_exactly(sent.len()).0 == sent);
}

fn edges_in_and_out() {
    let (ours, peer) = narrow_connection();
    let [inward, outward] = [EPOLLIN, EPOLLOUT].map(|it| Epoll::watching(&ours, it | EPOLLET));
    see!((inward.now(), outward.now(), outward.now()));
    for _ in 0..3 {
        fill_and_drain(&ours, &peer, || {
            peer.deliver(b"x", &ours);
            see!((inward.now(), inward.now()));
        });
        see!((outward.wait(), inward.now(), ours.read(9)));
    }
}

fn one_shot_for_room() {
    let ((ours, peer), epoll) = (narrow_connection(), Epoll::new());
    epoll.add(&ours, 0, 0).unwrap();
    for token in 1..3 {
        fill_and_drain(&ours, &peer, || {
            see!(epoll.modify(&ours, EPOLLOUT | EPOLLONESHOT, token));
        });
        see!((epoll.wait(), epoll.now()));
        exchange(&ours, &peer);
        see!(epoll.now());
    }
}

/// Both ends are in one set, as in a proxy or a test.
fn removed_and_added_again() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&peer, EPOLLIN);
    for (token, trigger) in (1..).zip([0, EPOLLET, EPOLLONESHOT]) {
        see!(epoll.add(&ours, EPOLLIN | trigger, token));
        see!(blocked_until(|| epoll.wait(), |_| peer.write(b"a")));
        see!((ours.read(9), epoll.remove(&ours)));
        peer.deliver(b"b", &ours);
        see!(waited(|| epoll.wait_for(1, SHORT_MS)));
        see!(blocked_until(|| epoll.wait(), |_| ours.write(b"c")));
        see!((epoll.add(&ours, EPOLLIN | trigger, token), epoll.now()));
        see!((ours.read(9), peer.read(9), epoll.remove(&ours)));
    }
}

/// The kernel's buffers take this much, and a ring does not.
fn both_write_before_reading() {
    let ((ours, peer), data) = (connection(), pattern(2 << 20));
    exchange(&ours, &peer);
    ours.may_leave_ring();
    see!((ours.write(&data), peer.write(&data)));
    see!([&ours, &peer].map(|it| it.read_exactly(data.len())));
    await_adoption(&ours);
    is_accelerated(|| exchange(&ours, &peer));
}

/// What the peer has not read is in its queue, and no longer in ours.
fn queue_lengths() {
    let (ours, peer) = connection();
    let lengths = || {
        await_acknowledged(&ours);
        (ours.unread(), ours.ioctl(SIOCOUTQNSD, -1), peer.unread())
    };
    // Twelve rounds go round a small ring several times.
    for _ in 0..12 {
        ours.deliver(&pattern(7000), &peer);
        see!(lengths());
        see!((peer.read_exactly(6000), lengths()));
    }
    see!(peer.read_exactly(12_000));
}

fn unsent_bytes_when_full() {
    let (ours, peer) = narrow_connection();
    fill_and_drain(&ours, &peer, || {
        see!([TIOCOUTQ, SIOCOUTQNSD].map(|it| ours.ioctl(it, -1).map(|bytes| bytes > 0)));
    });
}

fn held_back_bytes_arrive() {
    let (ours, peer) = connection();
    see!((ours.send(b"head ", MSG_MORE), ours.write(b"tail")));
    see!(peer.read_exactly(9));
    see!((ours.send(b"unfinished", MSG_MORE), peer.read_exactly(10)));
    let ours = ours.with(IPPROTO_TCP, TCP_CORK, 1);
    see!((ours.write(b"corked"), peer.read_exactly(6)));
    see!((ours.write(b"end"), ours.close(), peer.read_to_end()));
}

/// Four bytes are unread, and the low-water mark is six. Those that follow come the other way.
fn read_across(ours: &Descriptor, peer: &Descriptor) {
    let look = || (ours.unread(), ours.readiness());
    ours.await_unread(4);
    see!((look(), ours.recv(99, MSG_PEEK | MSG_DONTWAIT)));
    peer.deliver(b"e", ours);
    see!((look(), ours.recv(99, MSG_PEEK | MSG_DONTWAIT)));
    see!(blocked_until(
        || ours.poll(POLLIN, -1),
        |_| peer.write(b"fg")
    ));
    see!((look(), ours.recv(99, MSG_PEEK)));
    see!((ours.recv(6, MSG_WAITALL), look(), ours.recv_now()));
}

fn connection_with_a_mark() -> (Descriptor, Descriptor) {
    join(tcp().with(SOL_SOCKET, SO_RCVLOWAT, 6), peer_tcp())
}

fn reading_across_leaving() {
    let (ours, peer) = connection_with_a_mark();
    peer.deliver(b"..abcd", &ours);
    see!(ours.read(2));
    while_shared(|| {
        see!("at once", ours.unread());
        read_across(&ours, &peer);
    });
}

fn reading_across_entering() {
    let (ours, peer) = connection_with_a_mark();
    while_shared(|| peer.deliver(b"abcd", &ours));
    await_adoption(&ours);
    is_accelerated(|| read_across(&ours, &peer));
}

/// A level, an edge and a one-shot, each also through an outer set and through `poll`.
fn sets_across_leaving_and_entering() {
    let (ours, peer) = connection();
    let inner = [0, EPOLLET, EPOLLONESHOT].map(|it| Epoll::watching(&ours, EPOLLIN | it));
    let outer = inner.each_ref().map(|it| Epoll::watching(&it.0, EPOLLIN));
    let look = || {
        see!(outer.each_ref().map(Epoll::now));
        see!(inner.each_ref().map(|it| it.0.events()));
        see!(inner.each_ref().map(Epoll::now));
    };
    let round = || {
        look();
        see!(blocked_until(|| outer[1].wait(), |_| peer.write(b"x")));
        look();
        look();
        see!(ours.read(9));
    };
    round();
    while_shared(round);
    await_adoption(&ours);
    is_accelerated(|| {
        round();
        see!(inner[2].modify(&ours, EPOLLIN | EPOLLONESHOT, 1));
        round();
    });
}

/// Each call goes to sleep on the kernel's socket. A read that is there gets its bytes from there.
fn waits_across_entering() {
    let waits: [fn(&Descriptor); 3] = [
        |ours| see!(ours.recv(9, MSG_PEEK)),
        |ours| see!(ours.poll(POLLIN, -1)),
        |ours| see!(Epoll::watching(ours, EPOLLIN | EPOLLET).wait()),
    ];
    let listener = peer_listener();
    for wait in waits {
        carried_by(Carrier::Either);
        let ours = tcp().connected(peer_address());
        let mut peer = None;
        let accept_and_send = |_| {
            let peer = peer.insert(listener.accept().unwrap());
            await_adoption(peer);
            peer.write(b"x")
        };
        blocked_until(|| wait(&ours), accept_and_send);
        see!(ours.read(9));
        becomes_accelerated(|| exchange(&ours, peer.as_ref().unwrap()));
    }
}

fn first_number_is_closed() {
    let (first, peer) = connection();
    peer.deliver(b"before", &first);
    let (copy, number) = (first.duplicate(), first.fd);
    drop(first);
    let (reader, _writer) = new_pipe();
    see!((reader.fd == number, peer.events(), copy.read(9)));
    see!(blocked_until(|| copy.read(9), |_| peer.write(b"after")));
    peer.deliver(b"unread", &copy);
    see!((copy.write(b"last"), copy.shutdown(SHUT_WR)));
    see!((peer.read_to_end(), copy.read(9), reader.events()));
}
