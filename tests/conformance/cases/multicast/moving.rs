//! Subscribers that go to the kernel and come back.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::proof::{becomes_accelerated, draw, recall};

cases! {
    GROUPS_BY_VERSION: [
        queue_is_shared_at_a_fork, passed_with_its_queue, feed_runs_through_forks,
        overflow_through_a_fork, queue_shows_in_a_childs_set,
    ],
    STACKS_WITH_GROUPS: [feeds_run_through_moves, a_subscriber_on_another_stack_is_overheard],
    VERSIONS: [
        inherited_with_its_queue, others_get_nothing_twice, backlog_keeps_its_order,
        unicast_backlog_keeps_its_order, joining_a_running_feed, joining_beside_a_subscriber,
        unicast_runs_through_forks, unicast_runs_through_forks_without_bpf,
    ],
}

/// Returns once the kernel no longer delivers the group. It observes nothing.
pub(super) fn await_acceleration(ours: &Descriptor, peer: &Descriptor) {
    await_acceleration_of(GROUP, ours, peer);
}

fn await_acceleration_of(place: Place, ours: &Descriptor, peer: &Descriptor) {
    let delivered = || {
        let counters = read_hidden(by_version("/proc/net/snmp", "/proc/net/snmp6"));
        let lines = counters.lines().map(str::split_whitespace);
        let mut rows = lines.filter_map(|mut row| Some((row.next()?, row.next()?.to_owned())));
        rows.rfind(|row| matches!(row.0, "Udp:" | "Udp6InDatagrams"))
            .unwrap()
            .1
    };
    let driver = std::env::var("SIDEWIRE_DRIVER");
    let can_be = driver.is_ok_and(|driver| driver != "xdp" || variant().exclusive);
    carried_by(Carrier::Either);
    eventually(|| {
        let before = delivered();
        peer.publish(place, "probe");
        ours.read(9).unwrap();
        !can_be || delivered() == before
    });
    accelerated();
}

/// Returns once `ours` has them all queued.
fn publish_numbers(peer: &Descriptor, numbers: std::ops::Range<u32>) {
    numbers.for_each(|number| peer.publish(GROUP, &number.to_string()));
    flush_link();
}

fn queue_is_shared_at_a_fork() {
    let (ours, peer) = (subscriber(), publisher());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    accelerated();
    publish_numbers(&peer, 8..13);
    see!(ours.read(9));
    carried_by(Carrier::Either);
    let child = || {
        see!((ours.events(), ours.unread(), ours.recv(9, MSG_PEEK)));
        see!((ours.recv_from(9), ours.recv(1, MSG_TRUNC)));
    };
    see!(forked(child, || ()));
    see!((epoll.now(), ours.readiness()));
    publish_numbers(&peer, 13..15);
    see!((ours.take_all(), epoll.now(), ours.events()));
    await_acceleration(&ours, &peer);
    peer.publish(GROUP, "adopted");
    see!((epoll.wait(), ours.take_all()));
}

fn queue_shows_in_a_childs_set() {
    let (ours, peer) = (subscriber(), publisher());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    accelerated();
    publish_numbers(&peer, 0..2);
    carried_by(Carrier::Either);
    let child = || {
        see!((epoll.now(), ours.read(9)));
        see!((epoll.now(), ours.read(9), epoll.now()));
        publish_numbers(&peer, 2..3);
        see!((epoll.now(), ours.read(9)));
    };
    see!(forked(child, || ()));
    publish_numbers(&peer, 3..4);
    see!((epoll.now(), ours.take_all(), epoll.now()));
}

fn others_get_nothing_twice() {
    let (plain, sockets) = (plain_subscriber(), [subscriber(), subscriber()]);
    let peer = publisher();
    accelerated();
    publish_numbers(&peer, 0..3);
    carried_by(Carrier::Kernel);
    see!(forked(use_inherited, || ()));
    see!((
        sockets.each_ref().map(Descriptor::take_all),
        plain.take_all()
    ));
}

fn passed_with_its_queue() {
    let ours = udp().with(level(), by_version(IP_PKTINFO, IPV6_RECVPKTINFO), 1);
    let (ours, peer) = (ours.bound(wildcard(OUR_PORT)), publisher());
    let only_the_peer = general_request(&[GROUP, PEER]);
    see!(ours.set_bytes(level(), MCAST_JOIN_SOURCE_GROUP, &only_the_peer));
    accelerated();
    publish_numbers(&peer, 0..3);
    carried_by(Carrier::Kernel);
    let tap = Tap::new();
    let copy = passed_to_ourselves(&ours).unwrap();
    see!(copy.recv_message(Message::room(&[4]), 0));
    peer.publish(GROUP, "later");
    see!((copy.take_all(), tap.drain()));
}

fn inherited_with_its_queue() {
    let (peer, (output, input)) = (publisher(), new_pipe());
    carried_by(Carrier::Kernel);
    let child = || {
        let ours = subscriber();
        publish_numbers(&peer, 0..3);
        call!(dup2(input.fd, STDOUT_FILENO)).unwrap();
        call!(dup2(ours.fd, 9)).unwrap();
        let script = c"exec dd bs=9 count=3 status=none <&9";
        let words = [c"sh".as_ptr(), c"-c".as_ptr(), script.as_ptr(), null()];
        call!(execv(c"/bin/sh".as_ptr(), words.as_ptr())).unwrap();
    };
    see!(forked(child, || output.read_exactly(3)));
}

/// The kernel's half has the start of a feed, ours the middle, and the kernel's the end again.
fn backlog_keeps_its_order() {
    let (_plain, peer) = (plain_subscriber(), publisher());
    carried_by(Carrier::Kernel);
    for forks in [false, true] {
        let ours = udp().with(SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
        let ours = ours.sharing(GROUP.port(OUR_PORT));
        publish_numbers(&peer, 0..200);
        ours.join(GROUP).unwrap();
        publish_numbers(&peer, 200..230);
        if forks {
            forked(use_inherited, || publish_numbers(&peer, 230..240));
        }
        let numbers: Vec<u32> = ours.take_all().into_iter().map(number_in).collect();
        see!(forks, (numbers.len(), numbers.is_sorted()));
    }
}

/// Runs `work` while a child holds every socket too.
fn while_shared(work: impl FnOnce()) {
    let ((used, tell_used), (done, tell_done)) = (new_pipe(), new_pipe());
    forked(
        || _ = (use_inherited(), tell_used.write(b"x"), done.read(1)),
        || {
            (
                used.read(1).unwrap(),
                work(),
                tell_done.write(b"x").unwrap(),
            )
        },
    );
}

fn unicast_backlog_keeps_its_order() {
    const SO_MEMINFO: c_int = 55;
    let (ours, peer) = (roomy(udp()).bound(wildcard(OUR_PORT)), publisher());
    let mut numbers = 0u32..;
    let mut send = |count| {
        let some = numbers.by_ref().take(count);
        some.for_each(|number| peer.publish(OURS, &number.to_string()));
        flush_link();
    };
    carried_by(Carrier::Kernel);
    while_shared(|| send(200));
    let in_the_kernel = || ours.get_bytes(SOL_SOCKET, SO_MEMINFO, 4);
    eventually(|| {
        let before = in_the_kernel();
        send(1);
        in_the_kernel() == before || std::env::var("SIDEWIRE_DRIVER").is_err()
    });
    let read: Vec<u32> = ours.take_all().into_iter().map(number_in).collect();
    see!(read.into_iter().eq(0..numbers.start));
}

/// Each half overflows in its turn. `SO_RXQ_OVFL` never goes back, and ends with all that was lost.
fn overflow_through_a_fork() {
    let peer = publisher();
    for (place, joins) in [(GROUP, true), (OURS, false)] {
        let ours = udp().with(SOL_SOCKET, SO_RCVBUF, 8192);
        let ours = (ours.with(SOL_SOCKET, SO_RXQ_OVFL, 1)).bound(wildcard(OUR_PORT));
        let ours = if joins { ours.joined(GROUP) } else { ours };
        let flood = || {
            peer.publish(OURS, "unicast");
            (1..100).for_each(|_| peer.publish(place, "tick"));
            flush_link();
        };
        let count_in = |got: Received| match got.control.first() {
            Some((_, _, Bytes(count))) => u32::from_ne_bytes(count[..].try_into().unwrap()),
            None => 0,
        };
        let mut counts = Vec::new();
        let mut read_all = || {
            flush_link();
            let next = || ours.recv_message(Message::room(&[9]), MSG_DONTWAIT).ok();
            counts.extend(std::iter::from_fn(next).map(count_in));
        };
        accelerated();
        flood();
        carried_by(Carrier::Either);
        while_shared(|| {
            for _ in 0..2 {
                read_all();
                flood();
            }
            read_all();
        });
        await_acceleration_of(place, &ours, &peer);
        peer.publish(place, "accelerated");
        read_all();
        carried_by(Carrier::Either);
        peer.publish(place, &"x".repeat(3000));
        read_all();
        let lost = 302 - counts.len() as u32;
        see!(joins, (counts.is_sorted(), counts.ends_with(&[lost; 2])));
    }
}

fn number_in(Bytes(text): Bytes) -> u32 {
    String::from_utf8(text).unwrap().parse().unwrap()
}

/// Runs `work` while numbers are published. On one processor the two interleave anywhere, yet the
/// kernel is never halfway through a datagram, for a time that a busy machine could stretch.
fn during_a_feed<T>(to: Place, peer: &Descriptor, work: impl FnOnce() -> T) -> T {
    // SAFETY: the set is plain bits, and the calls change only this thread's affinity.
    unsafe {
        let mut only: cpu_set_t = std::mem::zeroed();
        CPU_SET(sched_getcpu() as usize, &mut only);
        assert_eq!(sched_setaffinity(0, size_of_val(&only), &only), 0);
    }
    let done = AtomicBool::new(false);
    let feed = || {
        for number in (0u32..).take_while(|_| !done.load(SeqCst)) {
            peer.publish(to, &number.to_string());
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
    };
    let work_and_stop = || {
        let result = work();
        done.store(true, SeqCst);
        result
    };
    together(work_and_stop, feed).0
}

/// Reads `count` numbers, and gives each that does not follow the one before.
fn breaks(ours: &Descriptor, last: &mut Option<u32>, count: usize) -> Vec<(u32, u32)> {
    let numbers = (0..count).map(|_| number_in(ours.read(16).unwrap()));
    let pairs = numbers.filter_map(|number: u32| Some((last.replace(number)?, number)));
    pairs
        .filter(|pair: &(u32, u32)| pair.1 != pair.0 + 1)
        .collect()
}

fn roomy(socket: Descriptor) -> Descriptor {
    socket.with(SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
}

fn feed_runs_through_forks() {
    let (ours, peer, mut last) = (roomy(subscriber()), publisher(), None);
    carried_by(Carrier::Kernel);
    let fork_and_read = |_| {
        forked(use_inherited, || ());
        breaks(&ours, &mut last, 300)
    };
    see!(during_a_feed(GROUP, &peer, || (0..5)
        .flat_map(fork_and_read)
        .collect::<Vec<_>>()));
}

/// Each round ends with the socket accelerated again, and leaves a backlog for the next.
fn unicast_runs_through_forks() {
    let (ours, peer) = (roomy(udp()).bound(wildcard(OUR_PORT)), publisher());
    let mut last = None;
    carried_by(Carrier::Kernel);
    let fork_and_read = |round: u64| {
        forked(use_inherited, || ());
        let found = breaks(&ours, &mut last, 200);
        pause_ms(round % 3);
        found
    };
    see!(during_a_feed(OURS, &peer, || (0..30)
        .flat_map(fork_and_read)
        .collect::<Vec<_>>()));
    ours.take_all();
    becomes_accelerated(|| _ = (peer.publish(OURS, "last"), ours.read(9)));
}

fn unicast_runs_through_forks_without_bpf() {
    sidewire_tests::seccomp::refuse(SYS_bpf, EPERM);
    unicast_runs_through_forks();
}

/// The socket goes to a thread's stack and back, with a backlog each time.
fn feeds_run_through_moves() {
    for (place, joins) in [(GROUP, true), (OURS, false)] {
        let (ours, peer, mut last) = (roomy(udp()).bound(wildcard(OUR_PORT)), publisher(), None);
        let ours = if joins { ours.joined(GROUP) } else { ours };
        await_acceleration_of(place, &ours, &peer);
        let mut found = Vec::new();
        during_a_feed(place, &peer, || {
            for _ in 0..3 {
                draw(&ours);
                found.extend(breaks(&ours, &mut last, 100));
                recall(&ours);
                found.extend(breaks(&ours, &mut last, 100));
            }
        });
        let rest = ours.take_all().into_iter().map(number_in);
        see!(
            joins,
            (
                found,
                rest.zip(last.unwrap() + 1..).all(|(got, due)| got == due)
            )
        );
    }
}

fn a_subscriber_on_another_stack_is_overheard() {
    let (ours, peer) = (subscriber(), publisher());
    await_acceleration(&ours, &peer);
    draw(&ours);
    let other = udp().overhearing(true).sharing(wildcard(OUR_PORT));
    if !variant().exclusive {
        carried_by(Carrier::Kernel);
    }
    for _ in 0..2 {
        peer.publish(GROUP, "tick");
        see!((ours.take_all(), other.take_all()));
        (0..2000).for_each(|_| _ = ours.recv_now());
    }
}

fn joining_a_running_feed() {
    join_and_leave_beside(plain_subscriber());
}

/// The device then has the feed all the time.
fn joining_beside_a_subscriber() {
    join_and_leave_beside(subscriber());
}

/// The socket overhears the feed before it joins and after it leaves.
fn join_and_leave_beside(member: Descriptor) {
    let (_member, peer, mut last) = (roomy(member), publisher(), None);
    let ours = roomy(udp()).sharing(GROUP.port(OUR_PORT));
    carried_by(Carrier::Kernel);
    let change_and_read = |round: usize| {
        [Descriptor::join, Descriptor::leave][round % 2](&ours, GROUP).unwrap();
        let mut found = breaks(&ours, &mut last, 20);
        // A backlog that spans several changes is not read in order.
        while ours.poll(POLLIN, 0) == Ok(events(POLLIN)) {
            found.extend(breaks(&ours, &mut last, 1));
        }
        found
    };
    see!(during_a_feed(GROUP, &peer, || (0..20)
        .flat_map(change_and_read)
        .collect::<Vec<_>>()));
}
