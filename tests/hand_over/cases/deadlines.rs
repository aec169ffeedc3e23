//! A move puts off none of a connection's deadlines. Each limit here lies at least a second from the
//! deadline, and from where a timer that started afresh would end.

use crate::causes;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

cases! {
    VERSIONS: [round_trip_is_known, round_trip_is_known_without_timestamps,
        round_trip_of_a_long_path, round_trip_of_a_long_path_to_a_silent_peer],
    IPV4: [lost_write_through_moves, lost_write_through_system, user_timeout, user_timeout_through_moves,
        user_timeout_through_passing, user_timeout_on_a_closed_window, user_timeout_through_an_adoption,
        user_timeout_is_whole_again, keep_alive, keep_alive_between_probes, keep_alive_through_moves,
        keep_alive_through_an_adoption, keep_alive_with_a_user_timeout],
}

/// In milliseconds: the retransmission timeout, and the round-trip time.
fn timing(socket: &Descriptor) -> [u32; 2] {
    let info = socket.get_bytes(IPPROTO_TCP, TCP_INFO, 72).unwrap().0;
    [2, 17].map(|word| u32::from_ne_bytes(info.as_chunks().0[word]) / 1000)
}

fn round_trip_is_known() {
    let (ours, peer) = connection();
    (0..50).for_each(|_| exchange(&ours, &peer));
    await_acknowledged(&ours);
    carried_by(Carrier::Kernel);
    let _shared = causes::fork(&ours);
    see!(timing(&ours)[0] < 900);
    see!((ours.unacknowledged(), peer.unread()));
    exchange(&ours, &peer);
}

/// The peer's packets queue behind datagrams that go nowhere, and it has no timestamps.
fn on_a_long_path(before_the_move: fn(&Descriptor)) {
    Host::Peer.sysctl("ipv4/tcp_timestamps", "0");
    carried_by(Carrier::Either);
    let (filler, _sink) = (
        peer_udp().with(SOL_SOCKET, SO_SNDBUF, 4000),
        Host::Ours.udp().bound(wildcard(9)),
    );
    let fill = || _ = filler.send_to(&[0; 1000], OURS.port(9)).unwrap();
    fill();
    flush_link();
    Host::Peer.run("tc qdisc add dev eth0 root tbf rate 1mbit burst 1600 limit 100000");
    let is_done = AtomicBool::new(false);
    let work = || {
        pause_ms(100);
        let (ours, peer) = connection();
        (0..3).for_each(|_| exchange(&ours, &peer));
        await_acknowledged(&ours);
        await_acknowledged(&peer);
        await_adoption(&ours);
        before_the_move(&peer);
        carried_by(Carrier::Kernel);
        let _shared = causes::option(&ours);
        await_acknowledged(&ours);
        let [timeout, round_trip] = timing(&ours);
        see!((timeout < 2000, round_trip >= 2, peer.unread()));
        is_done.store(true, SeqCst);
    };
    together(work, || {
        while !is_done.load(SeqCst) {
            fill()
        }
    });
}

fn round_trip_of_a_long_path() {
    on_a_long_path(|_| ());
}

fn round_trip_of_a_long_path_to_a_silent_peer() {
    on_a_long_path(Descriptor::deafen);
}

fn round_trip_is_known_without_timestamps() {
    Host::Peer.sysctl("ipv4/tcp_timestamps", "0");
    round_trip_is_known();
}

/// Repeats `disturb` for as long as `work` takes.
fn despite<T>(disturb: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    let repeat = || {
        while !is_done.load(SeqCst) {
            disturb();
            pause_ms(30);
        }
    };
    together(|| (work(), is_done.store(true, SeqCst)).0, repeat).0
}

fn move_there(ours: &Descriptor) {
    Child::fork(|| use_all([ours.fd])).wait();
}

/// A connection whose peer has stopped answering.
fn deserted(prepare: fn(Descriptor) -> Descriptor) -> (Descriptor, Descriptor) {
    let (ours, peer) = connection();
    let ours = prepare(ours);
    exchange(&ours, &peer);
    await_acknowledged(&peer);
    peer.deafen();
    (ours, peer)
}

fn lost_write_through(carrier: Carrier, disturb: impl Fn(&Descriptor) + Sync) {
    let (ours, peer) = deserted(std::convert::identity);
    ours.write(b"lost").unwrap();
    let deliver = || {
        pause_ms(100);
        peer.hear_again();
        see!((peer.poll(POLLIN, 2000), peer.recv_now()));
    };
    carried_by(carrier);
    despite(|| disturb(&ours), deliver);
}

fn lost_write_through_moves() {
    lost_write_through(Carrier::Either, move_there);
}

fn lost_write_through_system() {
    lost_write_through(Carrier::Sidewire, |_| {
        // SAFETY: the command is a C string.
        assert_eq!(unsafe { system(c"true".as_ptr()) }, 0)
    });
}

/// Sees how the connection ends, and whether that is within `seconds` of the start of `meanwhile`.
fn ends_within<T>(seconds: Range<f64>, ours: &Descriptor, meanwhile: impl FnOnce() -> T) {
    carried_by(Carrier::Either);
    let (start, _kept) = (Instant::now(), meanwhile());
    ours.poll(0, 9000).unwrap();
    let taken = start.elapsed().as_secs_f64();
    see!((
        ours.take_error(),
        (!seconds.contains(&taken)).then_some(taken)
    ));
}

fn impatient(socket: Descriptor) -> Descriptor {
    socket.with(IPPROTO_TCP, TCP_USER_TIMEOUT, 4000)
}

/// With the first retransmission, that makes about 4.4 s.
const IMPATIENCE: Range<f64> = 3.4..5.8;

fn user_timeout_through(cause: causes::Cause) {
    let (ours, _peer) = deserted(impatient);
    ours.write(b"lost").unwrap();
    ends_within(IMPATIENCE, &ours, || (pause_ms(3000), cause(&ours)));
    eventually(|| ours.get(IPPROTO_TCP, TCP_USER_TIMEOUT) == Ok(4000));
}

fn user_timeout() {
    user_timeout_through(causes::fork);
}

fn user_timeout_through_passing() {
    user_timeout_through(causes::passing);
}

fn user_timeout_through_moves() {
    let (ours, _peer) = deserted(impatient);
    ours.write(b"lost").unwrap();
    carried_by(Carrier::Either);
    despite(
        || move_there(&ours),
        || ends_within(IMPATIENCE, &ours, || ()),
    );
}

fn user_timeout_on_a_closed_window() {
    let (ours, _peer) = narrow_connection();
    let ours = impatient(ours);
    ours.fill();
    ends_within(3.0..5.8, &ours, || (pause_ms(3000), causes::fork(&ours)));
}

fn user_timeout_through_an_adoption() {
    let (ours, _peer) = deserted(impatient);
    carried_by(Carrier::Either);
    let shared = causes::fork(&ours);
    ours.write(b"lost").unwrap();
    ends_within(IMPATIENCE, &ours, || (pause_ms(3000), drop(shared)));
}

fn user_timeout_is_whole_again() {
    let (ours, peer) = deserted(impatient);
    ours.write(b"lost").unwrap();
    pause_ms(1000);
    carried_by(Carrier::Either);
    let shared = causes::fork(&ours);
    pause_ms(150);
    peer.hear_again();
    see!(peer.read(9));
    drop(shared);
    becomes_accelerated(|| exchange(&ours, &peer));
    see!(ours.get(IPPROTO_TCP, TCP_USER_TIMEOUT));
}

fn probing(socket: Descriptor, idle: c_int, count: c_int) -> Descriptor {
    let socket = (socket.with(IPPROTO_TCP, TCP_KEEPIDLE, idle)).with(IPPROTO_TCP, TCP_KEEPINTVL, 1);
    (socket.with(IPPROTO_TCP, TCP_KEEPCNT, count)).with(SOL_SOCKET, SO_KEEPALIVE, 1)
}

/// Each of these connections gives up after 5 s, to which the kernel's timers add up to an eighth.
const PROBING: Range<f64> = 3.9..6.8;

fn keep_alive_of(prepare: fn(Descriptor) -> Descriptor) {
    let (ours, _peer) = deserted(prepare);
    let options = || {
        [TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_USER_TIMEOUT]
            .map(|it| ours.get(IPPROTO_TCP, it))
    };
    let before = options();
    ends_within(PROBING, &ours, || (pause_ms(3200), causes::fork(&ours)));
    eventually(|| options() == before);
}

fn keep_alive() {
    keep_alive_of(|ours| probing(ours, 4, 1));
}

fn keep_alive_between_probes() {
    keep_alive_of(|ours| probing(ours, 1, 4));
}

fn keep_alive_with_a_user_timeout() {
    keep_alive_of(|ours| probing(ours, 1, 9).with(IPPROTO_TCP, TCP_USER_TIMEOUT, 4900));
}

fn keep_alive_through_moves() {
    let (ours, _peer) = deserted(|ours| probing(ours, 3, 2));
    carried_by(Carrier::Either);
    despite(|| move_there(&ours), || ends_within(PROBING, &ours, || ()));
}

fn keep_alive_through_an_adoption() {
    let (ours, peer) = connection();
    carried_by(Carrier::Either);
    let (ours, shared) = (probing(ours, 4, 1), causes::fork(&peer));
    exchange(&ours, &peer);
    await_acknowledged(&peer);
    peer.deafen();
    ends_within(PROBING, &ours, || {
        (pause_ms(3200), drop(shared), await_adoption(&ours))
    });
}
