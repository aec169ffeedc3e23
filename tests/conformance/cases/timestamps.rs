//! Timestamps: when data arrived, and through the error queue when it left.

use crate::kit::*;
use std::net::UdpSocket;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::time::{SystemTime, UNIX_EPOCH};

cases! {
    FAMILIES: [
        datagrams_arrive, datagrams_leave, datagrams_leave_with_their_frames,
        both_halves_number_datagrams,
    ],
    CONNECTIONS: [streams_arrive, streams_leave, streams_leave_with_their_frames, option_values],
    IPV4: [
        combinations, no_room, in_batches, set_before_connecting, asked_by_one_send,
        numbering_starts, held_writes, a_write_that_is_cut_short, a_full_error_queue,
        after_a_fork, left_to_the_kernel, notices_outlast_a_hand_over, notices_outlast_a_fork,
        owed_notices_come_from_the_kernel, owed_for_one_send_through_a_fork,
        numbering_starts_again_in_the_kernel,
    ],
    WAITS: [a_notice_wakes_a_waiter],
}

const RECEIVE: c_uint = SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
const TRANSMIT: c_uint = SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
const ACKNOWLEDGE: c_uint = SOF_TIMESTAMPING_TX_ACK | SOF_TIMESTAMPING_SOFTWARE;
const NUMBERED: c_uint = SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY;
const EVERY_STAGE: c_uint = TRANSMIT | SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_ACK;
const HARDWARE: c_uint =
    SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_TX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE;
const ID_TCP: c_uint = 1 << 16;
const RX_FILTER: c_uint = 1 << 17;
const SCM_TS_OPT_ID: c_int = 81;
/// Each option under its old name and its new one, with a value that stamps arrivals.
const OPTIONS: [(c_int, c_uint); 6] = [
    (SO_TIMESTAMP, 1),
    (SO_TIMESTAMPNS, 1),
    (SO_TIMESTAMPING, RECEIVE),
    (63, 1),
    (64, 1),
    (65, RECEIVE),
];

/// Linux turns its stamping on and off some time after the first and last socket that wants it.
/// The runner keeps one, so that the end of one case cannot turn it off under another.
pub(crate) fn keep_linux_stamping() -> UdpSocket {
    let (socket, on) = (UdpSocket::bind("0.0.0.0:0").unwrap(), 1);
    let (fd, value) = (socket.as_raw_fd(), (&raw const on).cast());
    // SAFETY: the value is an integer of the length given.
    let result = unsafe { setsockopt(fd, SOL_SOCKET, SO_TIMESTAMP, value, 4) };
    assert_eq!(result, 0);
    socket
}

fn await_stamping() {
    let ours = stamping(udp(), RECEIVE).bound(wildcard(0));
    let peer = peer_udp().connected(OURS.port(ours.port()));
    eventually(|| peer.write(b"x").is_ok() && !ours.recv_control().unwrap().is_empty());
}

fn stamping(socket: Descriptor, flags: c_uint) -> Descriptor {
    socket.with(SOL_SOCKET, SO_TIMESTAMPING, flags as c_int)
}

fn now() -> u64 {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    time.as_nanos() as u64
}

type Span = RangeInclusive<u64>;

fn during<T>(work: impl FnOnce() -> T) -> Span {
    let start = now();
    work();
    start..=now()
}

/// Has the peer send, and says when that arrived. It is not read until well after.
fn arrive(peer: &Descriptor, data: &[u8], ours: &Descriptor) -> Span {
    let span = during(|| peer.deliver(data, ours));
    pause_ms(2);
    span
}

/// The control messages, with each time replaced by how it lies to `span`.
fn judged(control: &[Control], span: &Span) -> Vec<String> {
    let judge = |(level, kind, data): &Control| {
        if *level != SOL_SOCKET || !OPTIONS.iter().any(|(name, _)| name == kind) {
            return format!("{level}/{kind} {:?}", data.0);
        }
        let unit = if matches!(*kind, SO_TIMESTAMP | 63) {
            1000
        } else {
            1
        };
        let words = data.0.as_chunks().0.as_chunks().0.iter();
        let times = words.map(|pair| match pair.map(u64::from_ne_bytes) {
            [0, 0] => "none",
            [seconds, rest] => match seconds * 1_000_000_000 + rest * unit {
                time if time + unit <= *span.start() => "early",
                time if time > *span.end() => "late",
                _ => "on time",
            },
        });
        format!("{kind} {:?}", times.collect::<Vec<_>>())
    };
    control.iter().map(judge).collect()
}

fn read(ours: &Descriptor, length: usize, flags: c_int, span: &Span) -> (i64, Vec<String>) {
    let received = ours.recv_message(Message::room(&[length]), flags).unwrap();
    (received.length, judged(&received.control, span))
}

fn next_notice(ours: &Descriptor, room: usize) -> Received {
    ours.await_event(POLLERR);
    ours.recv_message(Message::room(&[room]), MSG_ERRQUEUE)
        .unwrap()
}

/// Reads as many notices, whose times must be no earlier than `start`, and finds no more.
fn see_notices(ours: &Descriptor, count: usize, start: u64) {
    for _ in 0..count {
        let notice = next_notice(ours, 200);
        let packet = &notice.parts[0].0[..notice.length as usize];
        let end = packet.last_chunk::<4>().map(|end| Bytes(end.into()));
        see!((notice.length, end, notice.from, notice.flags));
        see!(judged(&notice.control, &(start..=now())));
    }
    see!((ours.recv(1, MSG_ERRQUEUE), ours.poll(0, 0)));
}

fn arrivals_by_each_option(ours: &Descriptor, peer: &Descriptor) {
    await_stamping();
    for (option, value) in OPTIONS {
        ours.set(SOL_SOCKET, option, value).unwrap();
        let span = arrive(peer, b"tick", ours);
        see!(option, read(ours, 9, MSG_PEEK, &span));
        see!(option, read(ours, 9, 0, &span));
        ours.set(SOL_SOCKET, option, 0).unwrap();
        see!(option, read(ours, 9, 0, &arrive(peer, b"tock", ours)));
    }
}

fn datagrams_arrive() {
    let (ours, peer) = datagram_pair();
    arrivals_by_each_option(&ours, &peer);
    let ours = stamping(ours, RECEIVE);
    let spans = [b"one", b"two"].map(|data| during(|| (peer.write(data), flush_link())));
    spans.iter().for_each(|span| see!(read(&ours, 9, 0, span)));
}

fn streams_arrive() {
    let (ours, peer) = connection();
    arrivals_by_each_option(&ours, &peer);
    let ours = stamping(ours, RECEIVE);
    let first = arrive(&peer, b"first", &ours);
    see!(read(&ours, 2, 0, &first));
    let second = arrive(&peer, b"second", &ours);
    see!("the last byte counts", read(&ours, 5, MSG_PEEK, &second));
    see!(read(&ours, 5, MSG_WAITALL, &second));
    see!(read(&ours, 9, MSG_TRUNC, &second));
    drop(peer);
    see!("the end has no time", read(&ours, 9, 0, &second));
}

/// A veth has no hardware clock, so the third time must stay empty.
fn combinations() {
    await_stamping();
    for (ours, peer) in [connected_datagram_pair(), connection()] {
        let ours = ours.with(IPPROTO_IP, IP_RECVTTL, 1);
        for plain in [0, 1] {
            ours.set(SOL_SOCKET, SO_TIMESTAMPNS, plain).unwrap();
            for flags in [
                RECEIVE | HARDWARE,
                HARDWARE,
                SOF_TIMESTAMPING_RX_SOFTWARE,
                SOF_TIMESTAMPING_SOFTWARE,
            ] {
                ours.set(SOL_SOCKET, SO_TIMESTAMPING, flags).unwrap();
                see!(flags, read(&ours, 9, 0, &arrive(&peer, b"x", &ours)));
            }
        }
        see!(ours.set(
            SOL_SOCKET,
            SO_TIMESTAMPING,
            SOF_TIMESTAMPING_SOFTWARE | RX_FILTER
        ));
        see!(read(&ours, 9, 0, &arrive(&peer, b"x", &ours)));
        let ours = stamping(ours, HARDWARE | SOF_TIMESTAMPING_SOFTWARE);
        exchange(&ours, &peer);
        see_notices(&ours, 0, 0);
    }
}

fn no_room() {
    await_stamping();
    for (ours, peer) in [datagram_pair(), connection()] {
        let ours = stamping(ours, RECEIVE);
        for room in [0, 8, 16, 40, 64] {
            arrive(&peer, b"x", &ours);
            let got = ours
                .recv_message(Message::room(&[9]).control_room(room), 0)
                .unwrap();
            see!(
                room,
                (got.flags, got.control.first().map(|it| it.2.0.len()))
            );
        }
        arrive(&peer, b"x", &ours);
        see!(ours.read(9));
    }
}

fn in_batches() {
    await_stamping();
    let (ours, peer) = connected_datagram_pair();
    let ours = stamping(ours, RECEIVE | TRANSMIT | NUMBERED);
    let spans = [b"one", b"two"].map(|data| during(|| (peer.write(data), flush_link())));
    for (got, span) in ours.recv_batch(2, 0, None).unwrap().iter().zip(&spans) {
        see!(judged(&got.control, span));
    }
    let sent = during(|| see!(ours.send_batch(&mut [b"one", b"two"].map(|it| Message::of(&[it])))));
    see!((peer.read(9), peer.read(9)));
    let span = *sent.start()..=now();
    for notice in ours.recv_batch(3, MSG_ERRQUEUE, None).unwrap() {
        see!((notice.flags, judged(&notice.control, &span)));
    }
}

/// A listener's connections inherit the option, and are stamped before they are accepted.
fn set_before_connecting() {
    await_stamping();
    let listener = stamping(tcp(), RECEIVE | TRANSMIT).listening(our_address());
    let peer = peer_client();
    let span = during(|| (peer.write(b"early"), await_acknowledged(&peer)));
    let ours = listener.accept().unwrap();
    see!((
        ours.get(SOL_SOCKET, SO_TIMESTAMPING),
        read(&ours, 9, 0, &span)
    ));
    // Behind a firewall, it is adopted at the first call that finds nothing unread.
    pause_ms(2);
    see!(ours.take_error());
    let (ours, peer) = join(stamping(tcp(), RECEIVE | TRANSMIT), peer_tcp());
    see!(read(&ours, 9, 0, &arrive(&peer, b"x", &ours)));
    see_notices(&ours, 1, *during(|| ours.write(b"order")).start());
    see!(tcp().set(SOL_SOCKET, SO_TIMESTAMPING, TRANSMIT | NUMBERED));
}

fn option_values() {
    let (ours, _peer) = connection();
    let every = || OPTIONS.map(|(option, _)| ours.get_bytes(SOL_SOCKET, option, 8));
    let numbered = [
        (65, TRANSMIT | NUMBERED),
        (SO_TIMESTAMPING, NUMBERED | ID_TCP),
    ];
    let mistakes = [(SO_TIMESTAMPING, ID_TCP), (SO_TIMESTAMPING, 1 << 30)];
    for (option, value) in [&numbered[..], &mistakes, &OPTIONS, &[(SO_TIMESTAMP, 0)]].concat() {
        see!(
            (option, value),
            (ours.set(SOL_SOCKET, option, value), every())
        );
    }
    see!(ours.set_bytes(SOL_SOCKET, SO_TIMESTAMPING, &[1, 0]));
    see!(ours.set(SOL_SOCKET, SO_TIMESTAMPING, [RECEIVE, 0]));
    see!(reset_connection().set(SOL_SOCKET, SO_TIMESTAMPING, NUMBERED));
}

/// Nothing leaves later than the peer has it.
fn leave(ours: &Descriptor, peer: &Descriptor, stages: usize) {
    for data in [&b"first order"[..], b"second"] {
        let span = during(|| (ours.write(data), peer.read(99)));
        see!(judged(&next_notice(ours, 0).control, &span));
        see_notices(ours, stages - 1, *span.start());
    }
}

fn datagrams_leave() {
    let (ours, peer) = connected_datagram_pair();
    let ours = stamping(ours, EVERY_STAGE | NUMBERED).with(SOL_SOCKET, SO_TIMESTAMP, 1);
    leave(&ours, &peer, 2);
    see!((ours.write(b"unread"), peer.read(9)));
    see!((ours.readiness(), ours.take_error(), ours.recv_now()));
    let ours = stamping(ours, 0).with(SOL_SOCKET, SO_TIMESTAMP, 0);
    see_notices(&ours, 2, 0);
}

fn datagrams_leave_with_their_frames() {
    let (ours, peer) = connected_datagram_pair();
    let ours = stamping(ours, EVERY_STAGE);
    leave(&ours, &peer, 2);
    see!((ours.write(b"cut short"), peer.read(99)));
    let notice = next_notice(&ours, 14);
    see!((notice.length, notice.flags, &notice.parts[0].0[12..]));
}

fn streams_leave() {
    let (ours, peer) = connection();
    let ours = stamping(ours, EVERY_STAGE | NUMBERED);
    leave(&ours, &peer, 3);
    see!((
        ours.write(b"unread"),
        peer.read(9),
        await_acknowledged(&ours)
    ));
    see!((ours.readiness(), ours.take_error(), ours.recv_now()));
    see_notices(&ours, 3, 0);
    see_notices(&ours, 3, *during(|| transfer(&ours, &peer, 5000)).start());
}

fn streams_leave_with_their_frames() {
    let (ours, peer) = connection();
    leave(&stamping(ours, EVERY_STAGE), &peer, 3);
}

fn asked_by_one_send() {
    let asking = |flags: c_uint| {
        Message::of(&[b"order"]).with(control(SOL_SOCKET, SO_TIMESTAMPING, &flags.to_ne_bytes()))
    };
    let pairs = [connected_datagram_pair(), connection()];
    for (ours, peer) in &pairs {
        let flags = SOF_TIMESTAMPING_SOFTWARE | NUMBERED;
        ours.set(SOL_SOCKET, SO_TIMESTAMPING, flags).unwrap();
        exchange(ours, peer);
        let start = now();
        see!((
            ours.send_message(asking(SOF_TIMESTAMPING_TX_SOFTWARE), 0),
            peer.read(9)
        ));
        see_notices(ours, 1, start);
        ours.set(SOL_SOCKET, SO_TIMESTAMPING, flags | TRANSMIT)
            .unwrap();
        see!((ours.send_message(asking(0), 0), peer.read(9)));
        see_notices(ours, 0, start);
    }
    let ours = &pairs[0].0;
    let numbered = control(SOL_SOCKET, SCM_TS_OPT_ID, &77u32.to_ne_bytes());
    see!(ours.send_message(Message::of(&[b"order"]).with(numbered), 0));
    see!((ours.write(b"next"), ours.send_message(asking(RECEIVE), 0)));
    see_notices(ours, 2, 0);
}

/// A connection whose next short writes are held until the peer hears again.
fn with_a_write_in_flight() -> (Descriptor, Descriptor) {
    let (ours, peer) = connection();
    peer.deafen();
    see!(ours.write(b"lost"));
    (ours, peer)
}

/// From the first byte that is not acknowledged, or with `ID_TCP` from the next to be written.
fn numbering_starts() {
    for flags in [NUMBERED, NUMBERED | ID_TCP] {
        let (ours, peer) = with_a_write_in_flight();
        let ours = stamping(ours, ACKNOWLEDGE | flags);
        see!(ours.write(b"order"));
        peer.hear_again();
        see_notices(&ours, 1, 0);
    }
}

/// Writes that leave in one segment share a notice, which has the number of the last.
fn held_writes() {
    let (ours, peer) = with_a_write_in_flight();
    let ours = stamping(ours, ACKNOWLEDGE | NUMBERED);
    see!((ours.write(b"one"), ours.write(b"two"), ours.write(b"")));
    see_notices(&ours, 0, 0);
    see_notices(&ours, 1, *during(|| peer.hear_again()).start());
}

fn a_write_that_is_cut_short() {
    let (ours, peer) = narrow_connection();
    let ours = stamping(ours, ACKNOWLEDGE | NUMBERED);
    let taken = ours.send(&pattern(1 << 20), MSG_DONTWAIT).unwrap();
    peer.read_exactly(taken as usize);
    let notice = next_notice(&ours, 0);
    let number = u32::from_ne_bytes(notice.control[1].2.0[12..16].try_into().unwrap());
    see!((taken < 1 << 20, i64::from(number) - taken));
    see_notices(&ours, 0, 0);
}

fn a_full_error_queue() {
    let (ours, _peer) = connected_datagram_pair();
    let ours = stamping(ours, TRANSMIT | NUMBERED).with(SOL_SOCKET, SO_RCVBUF, 4096);
    see!((0..100).all(|_| ours.write(b"x").is_ok()));
    let kept = std::iter::from_fn(|| ours.recv(1, MSG_ERRQUEUE).ok()).count();
    see!((2..30).contains(&kept));
    see_notices(&ours, 1, *during(|| ours.write(b"x")).start());
}

fn a_notice_wakes_a_waiter() {
    for (ours, _peer) in [connected_datagram_pair(), connection()] {
        let ours = stamping(ours, TRANSMIT | NUMBERED);
        see!(blocked_until(
            || ours.poll(POLLIN, -1),
            |_| ours.write(b"one")
        ));
        see_notices(&ours, 1, 0);
        let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
        see!(blocked_until(|| epoll.wait(), |_| ours.write(b"two")));
        see_notices(&ours, 1, 0);
    }
}

/// The kernel's half sends what is too long for one frame.
fn both_halves_number_datagrams() {
    let (ours, peer) = connected_datagram_pair();
    let ours = stamping(ours, TRANSMIT | NUMBERED);
    for (length, carrier) in [(9, Carrier::Sidewire), (3000, Carrier::Kernel)].repeat(2) {
        carried_by(carrier);
        let span = during(|| (ours.write(&pattern(length)), peer.read(length)));
        see_notices(&ours, 1, *span.start());
    }
}

fn after_a_fork() {
    await_stamping();
    let (ours, peer) = connection();
    let ours = ours.with(SOL_SOCKET, SO_TIMESTAMPNS, 1);
    see!(read(&ours, 9, 0, &arrive(&peer, b"before", &ours)));
    carried_by(Carrier::Either);
    let child = || see!(read(&ours, 9, 0, &arrive(&peer, b"child", &ours)));
    see!(forked(child, || ()));
    // Data that is unread when the connection changes hands has no time.
    eventually(|| {
        !read(&ours, 9, 0, &arrive(&peer, b"after", &ours))
            .1
            .is_empty()
    });
}

fn left_to_the_kernel() {
    const STATISTICS: c_uint = 1 << 12;
    for (ours, peer) in [connected_datagram_pair(), connection()] {
        carried_by(Carrier::Kernel);
        let flags = TRANSMIT | NUMBERED | STATISTICS;
        see!(ours.set(SOL_SOCKET, SO_TIMESTAMPING, flags));
        exchange(&ours, &peer);
        see!((
            ours.get(SOL_SOCKET, SO_TIMESTAMPING),
            next_notice(&ours, 0).control.len()
        ));
    }
}

/// A socket of each kind that has two unread notices.
fn with_unread_notices() -> [(Descriptor, Descriptor); 2] {
    [connected_datagram_pair(), connection()].map(|(ours, peer)| {
        let ours = stamping(ours, TRANSMIT | NUMBERED);
        (0..2).for_each(|_| exchange(&ours, &peer));
        (ours, peer)
    })
}

fn notices_outlast_a_hand_over() {
    let pairs = with_unread_notices();
    carried_by(Carrier::Kernel);
    for (ours, peer) in &pairs {
        let epoll = Epoll::watching(ours, EPOLLIN | EPOLLOUT);
        ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
        peer.deliver(b"x", ours);
        see!((epoll.now(), ours.read(1), epoll.now()));
        exchange(ours, peer);
        see!(ours.recv(1, MSG_ERRQUEUE));
        see!(ours.recv_batch(2, MSG_ERRQUEUE, None).map(|it| it.len()));
        see!(epoll.now());
        exchange(ours, peer);
        see_notices(ours, 1, 0);
    }
}

fn notices_outlast_a_fork() {
    let pairs = with_unread_notices();
    carried_by(Carrier::Kernel);
    see!(forked(use_inherited, || ()));
    for (ours, peer) in &pairs {
        for pause in [0, 100] {
            pause_ms(pause);
            exchange(ours, peer);
        }
        see_notices(ours, 4, 0);
    }
}

/// One write is in flight, and one has yet to leave.
fn owed_notices_come_from_the_kernel() {
    let (ours, peer) = connection();
    let ours = stamping(ours, ACKNOWLEDGE | NUMBERED).with(IPPROTO_TCP, TCP_NODELAY, 1);
    see_notices(&ours, 1, *during(|| exchange(&ours, &peer)).start());
    peer.deafen();
    see!(ours.write(b"lost"));
    see!((ours.set(IPPROTO_TCP, TCP_CORK, 1), ours.write(b"held")));
    carried_by(Carrier::Kernel);
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
    peer.hear_again();
    see!(peer.read_exactly(8));
    await_acknowledged(&ours);
    see_notices(&ours, 2, 0);
}

fn owed_for_one_send_through_a_fork() {
    let (ours, peer) = connection();
    let ours = stamping(
        ours,
        SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_TSONLY,
    );
    peer.deafen();
    let asking = control(
        SOL_SOCKET,
        SO_TIMESTAMPING,
        &SOF_TIMESTAMPING_TX_ACK.to_ne_bytes(),
    );
    see!(ours.send_message(Message::of(&[b"order"]).with(asking), 0));
    carried_by(Carrier::Kernel);
    see!(forked(use_inherited, || ()));
    pause_ms(100);
    peer.hear_again();
    see_notices(&ours, 1, 0);
}

fn numbering_starts_again_in_the_kernel() {
    let pairs = with_unread_notices();
    carried_by(Carrier::Kernel);
    for (ours, peer) in pairs {
        let ours = stamping(ours.with(SOL_SOCKET, SO_MARK, 7), TRANSMIT);
        let ours = stamping(ours, TRANSMIT | NUMBERED);
        exchange(&ours, &peer);
        see_notices(&ours, 3, 0);
    }
}
