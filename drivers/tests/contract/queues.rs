//! Several queues on one device.

use std::net::{IpAddr, UdpSocket};
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use sidewire_drivers::{Checksums, Clock, DriverKind, Flow, NewQueue, Protocol, Queue, QueueId};

use crate::rig::{PORT, Received, Rig, TIMEOUT, bind, eventually, read};

const FIRST: QueueId = QueueId::FIRST;

/// `None` on the drivers that have only one.
fn further_queue(rig: &mut Rig) -> Option<NewQueue> {
    let queue = rig.driver.device.open_queue().unwrap();
    let has_one = matches!(rig.kind, DriverKind::Xdp | DriverKind::Ud);
    assert_eq!(queue.is_none(), has_one);
    queue
}

/// Each waiting datagram's number and timestamp.
fn stamped_numbers(queue: &mut dyn Queue) -> Vec<(u32, Option<NonZeroU64>)> {
    let mut numbers = Vec::new();
    let received = queue.receive(usize::MAX, &mut |frame| {
        let payload = Received::from(frame).payload();
        let number = u32::from_be_bytes(payload.try_into().unwrap());
        numbers.push((number, frame.timestamp));
    });
    received.unwrap();
    numbers
}

fn numbers(queue: &mut dyn Queue) -> Vec<u32> {
    stamped_numbers(queue).iter().map(|it| it.0).collect()
}

fn send(peer: &UdpSocket, number: u32) {
    peer.send(&number.to_be_bytes()).unwrap();
}

/// Checks that the first queue and each further one hold just these datagrams.
#[track_caller]
fn assert_queued(rig: &mut Rig, further: &mut [&mut Box<dyn Queue>], expected: &[&[u32]]) {
    // This one follows them, so they have arrived.
    rig.assert_kernel_gets(rig.ipv4(), PORT - 1);
    let mut found = vec![numbers(&mut *rig.driver.queue)];
    found.extend(further.iter_mut().map(|queue| numbers(&mut ***queue)));
    assert_eq!(found, expected);
}

fn connection(port: Flow, peer: &UdpSocket) -> Flow {
    let remote = Some(peer.local_addr().unwrap());
    Flow { remote, ..port }
}

fn assert_kernel_got_nothing(listener: &UdpSocket) {
    listener.set_nonblocking(true).unwrap();
    assert!(listener.recv(&mut [0]).is_err());
}

pub(crate) fn a_flow_comes_only_to_its_queue(mut rig: Rig) {
    let Some((second_id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    let (third_id, mut third) = further_queue(&mut rig).unwrap();
    for addresses in rig.families() {
        for (number, queue) in (0..).zip([FIRST, second_id, third_id]) {
            let flow = addresses.flow(Protocol::Udp, PORT + number);
            rig.driver.device.steer(&flow, queue).unwrap();
        }
        for number in [2, 0, 1, 1, 0, 2] {
            send(&rig.peer(addresses, PORT + number), number.into());
        }
        let expected: [&[u32]; 3] = [&[0, 0], &[1, 1], &[2, 2]];
        assert_queued(&mut rig, &mut [&mut second, &mut third], &expected);
    }
    assert_eq!(second.counters().received, 4);
}

pub(crate) fn a_connections_rule_wins_over_another_queues_port(mut rig: Rig) {
    let Some((id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    for addresses in rig.families() {
        for is_reversed in [false, true] {
            let [for_port, for_connection] = if is_reversed {
                [id, FIRST]
            } else {
                [FIRST, id]
            };
            let port = addresses.flow(Protocol::Udp, PORT);
            let [chosen, other] = [(); 2].map(|()| rig.peer(addresses, PORT));
            let device = &mut rig.driver.device;
            let wide = device.steer(&port, for_port).unwrap();
            send(&chosen, 0);
            rig.assert_kernel_gets(addresses, PORT - 1);
            let narrow = connection(port, &chosen);
            let narrow = rig.driver.device.steer(&narrow, for_connection).unwrap();
            send(&chosen, 1);
            send(&other, 2);
            rig.assert_kernel_gets(addresses, PORT - 1);
            rig.driver.device.release(narrow);
            send(&chosen, 3);
            let mut expected: [&[u32]; 2] = [&[0, 2, 3], &[1]];
            expected.rotate_left(is_reversed.into());
            assert_queued(&mut rig, &mut [&mut second], &expected);
            rig.driver.device.release(wide);
        }
    }
}

pub(crate) fn a_flow_steered_to_two_queues_reaches_both(mut rig: Rig) {
    let Some((id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    let addresses = rig.ipv4();
    let listener = bind(&rig.lab.near, addresses.near, PORT);
    let (port, peer) = (
        addresses.flow(Protocol::Udp, PORT),
        rig.peer(addresses, PORT),
    );
    for flow in [port, connection(port, &peer)] {
        let [old, new] = [FIRST, id].map(|it| rig.driver.device.steer(&flow, it).unwrap());
        (0..3).for_each(|number| send(&peer, number));
        rig.assert_kernel_gets(addresses, PORT - 1);
        rig.driver.device.release(old);
        send(&peer, 3);
        assert_queued(&mut rig, &mut [&mut second], &[&[0, 1, 2], &[0, 1, 2, 3]]);
        rig.driver.device.release(new);
    }
    assert_kernel_got_nothing(&listener);
}

pub(crate) fn both_copies_of_a_datagram_have_one_software_timestamp(mut rig: Rig) {
    let Some((id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    if [&mut rig.driver.queue, &mut second].map(|it| it.start_timestamps())
        != [Some(Clock::System); 2]
    {
        return;
    }
    let flow = rig.ipv4().flow(Protocol::Udp, PORT);
    for queue in [FIRST, id] {
        rig.driver.device.steer(&flow, queue).unwrap();
    }
    let peer = rig.peer(rig.ipv4(), PORT);
    let mut stamps_agree = || {
        send(&peer, 0);
        rig.assert_kernel_gets(rig.ipv4(), PORT - 1);
        let first = stamped_numbers(&mut *rig.driver.queue);
        first == stamped_numbers(&mut *second) && first[0].1.is_some()
    };
    // Linux starts stamping in the background.
    eventually("equal timestamps", &mut stamps_agree);
    assert!((0..20).all(|_| stamps_agree()));
}

pub(crate) fn a_group_reaches_each_of_its_queues_once(mut rig: Rig) {
    let Some((id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    let group = [239, 1, 2, 3].into();
    let subscriber = bind(&rig.lab.near, IpAddr::V4(group), PORT);
    let joined = subscriber.join_multicast_v4(&group, &rig.lab.near.ipv4());
    joined.unwrap();
    let peer = bind(&rig.lab.far, rig.ipv4().far, 0);
    peer.connect((group, PORT)).unwrap();
    let flow = Flow {
        local_address: group.into(),
        ..rig.ipv4().flow(Protocol::Udp, PORT)
    };
    for is_exclusive in [true, false] {
        let rules = [FIRST, id].map(|queue| match is_exclusive {
            true => rig.driver.device.steer_exclusively(&flow, queue),
            false => rig.driver.device.steer(&flow, queue),
        });
        let number = is_exclusive.into();
        send(&peer, number);
        assert_queued(&mut rig, &mut [&mut second], &[&[number], &[number]]);
        for rule in rules {
            rig.driver.device.release(rule.unwrap());
        }
    }
    assert_eq!(read(&subscriber), [0; 4]);
}

/// Moves a running flow to and fro, both as a whole port and as a connection within the port.
pub(crate) fn a_moving_flow_loses_nothing_and_stays_hidden(mut rig: Rig) {
    /// The most datagrams on their way, which every queue can hold.
    const WINDOW: u32 = 256;
    let Some((id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    let addresses = rig.ipv4();
    let listener = bind(&rig.lab.near, addresses.near, PORT);
    let (port, peer) = (
        addresses.flow(Protocol::Udp, PORT),
        rig.peer(addresses, PORT),
    );
    let narrow = connection(port, &peer);
    let (device, first) = (&mut rig.driver.device, &mut rig.driver.queue);
    let mut rule = device.steer(&port, FIRST).unwrap();
    let (mut sent, mut seen) = (0, [Vec::new(), Vec::new()]);
    let mut collect = || {
        seen[0].extend(numbers(&mut **first));
        seen[1].extend(numbers(&mut *second));
        let latest = seen.iter().filter_map(|it| it.last()).max();
        latest.map_or(0, |number| number + 1)
    };
    thread::scope(|scope| {
        let mover = scope.spawn(move || {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(500) {
                for [from, to] in [[FIRST, id], [id, FIRST]] {
                    let new = device.steer(&port, to).unwrap();
                    device.release(std::mem::replace(&mut rule, new));
                    let narrow = device.steer(&narrow, from).unwrap();
                    device.release(narrow);
                }
            }
        });
        while !mover.is_finished() {
            if sent - collect() < WINDOW {
                send(&peer, sent);
                sent += 1;
            }
        }
    });
    eventually("the last datagram", || collect() == sent);
    collect();
    for numbers in &seen {
        assert!(!numbers.is_empty() && numbers.is_sorted_by(|a, b| a < b));
    }
    let is_lost = |number: &u32| seen.iter().all(|it| it.binary_search(number).is_err());
    assert_kernel_got_nothing(&listener);
    assert_eq!((0..sent).find(is_lost), None);
}

pub(crate) fn threads_use_their_queues_while_another_changes_rules(mut rig: Rig) {
    const ROUND_TRIPS: u32 = 1000;
    let addresses = rig.ipv4();
    let mut further = further_queue(&mut rig);
    let ids = [Some(FIRST), further.as_ref().map(|it| it.0)];
    let ends = (PORT..).zip(ids.iter().flatten()).map(|(port, &id)| {
        let flow = addresses.flow(Protocol::Udp, port);
        rig.driver.device.steer(&flow, id).unwrap();
        let peer = bind(&rig.lab.far, addresses.far, 0);
        let reply = rig.datagram(addresses, &peer, b"reply");
        (port, peer, reply)
    });
    let ends: Vec<_> = ends.collect();
    let queues = [
        Some(&mut rig.driver.queue),
        further.as_mut().map(|it| &mut it.1),
    ];
    let (is_changing, changes) = (AtomicBool::new(false), AtomicU32::new(0));
    let exchange = |queue: &mut dyn Queue, (port, peer, reply): (u16, UdpSocket, Vec<u8>)| {
        eventually("the first change", || is_changing.load(Relaxed));
        let goes_on = |&number: &u32| number < ROUND_TRIPS || changes.load(Relaxed) < 20;
        for number in (0..).take_while(goes_on) {
            let target = (addresses.near, port);
            peer.send_to(&u32::to_be_bytes(number), target).unwrap();
            assert_eq!(sleep_for_numbers(queue), [number]);
            queue.reserve(reply.len()).unwrap().copy_from_slice(&reply);
            queue.commit_and_flush(Checksums::Filled).unwrap();
            assert_eq!(read(&peer), b"reply");
        }
    };
    thread::scope(|scope| {
        let threads = queues.into_iter().flatten().zip(ends);
        let threads = threads.map(|(queue, end)| scope.spawn(|| exchange(&mut **queue, end)));
        let threads: Vec<_> = threads.collect();
        let device = &mut rig.driver.device;
        let mut opened_meanwhile = None;
        is_changing.store(true, Relaxed);
        while !threads.iter().all(|thread| thread.is_finished()) {
            let change = changes.fetch_add(1, Relaxed);
            let flow = addresses.flow(Protocol::Udp, 10_000 + (change % 64) as u16);
            let rules = ids.map(|id| id.map(|id| device.steer(&flow, id).unwrap()));
            rules
                .into_iter()
                .flatten()
                .for_each(|it| device.release(it));
            opened_meanwhile.get_or_insert_with(|| device.open_queue().unwrap());
        }
    });
}

fn sleep_for_numbers(queue: &mut dyn Queue) -> Vec<u32> {
    loop {
        queue.arm().unwrap();
        let numbers = numbers(queue);
        if !numbers.is_empty() {
            return numbers;
        }
        assert!(is_woken(queue), "no frame came");
    }
}

fn is_woken(queue: &dyn Queue) -> bool {
    let (descriptor, limit) = (queue.descriptor(), TIMEOUT.try_into().unwrap());
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)) == Ok(1)
}

pub(crate) fn the_rules_end_with_the_device_though_its_queues_live_on(mut rig: Rig) {
    let addresses = rig.ipv4();
    let mut further = further_queue(&mut rig);
    let id = further.as_ref().map_or(FIRST, |it| it.0);
    let flow = addresses.flow(Protocol::Udp, PORT);
    rig.driver.device.steer(&flow, id).unwrap();
    let (listener, peer) = (
        bind(&rig.lab.near, addresses.near, PORT),
        rig.peer(addresses, PORT),
    );
    drop(rig.driver.device);
    peer.send(b"the kernel's again").unwrap();
    assert_eq!(read(&listener), b"the kernel's again");
    let queue = further
        .as_mut()
        .map_or(&mut rig.driver.queue, |it| &mut it.1);
    assert_eq!(numbers(&mut **queue), []);
}

pub(crate) fn rules_can_change_after_their_queues_are_dropped(mut rig: Rig) {
    let addresses = rig.ipv4();
    let id = further_queue(&mut rig).map_or(FIRST, |it| it.0);
    let flow = addresses.flow(Protocol::Udp, PORT);
    let (listener, peer) = (
        bind(&rig.lab.near, addresses.near, PORT),
        rig.peer(addresses, PORT),
    );
    drop(rig.driver.queue);
    let rule = rig.driver.device.steer(&flow, id).unwrap();
    send(&peer, 0);
    rig.driver.device.release(rule);
    send(&peer, 1);
    while read(&listener) != 1_u32.to_be_bytes() {}
}

pub(crate) fn each_queue_reports_a_removed_device(mut rig: Rig) {
    let Some((_, mut second)) = further_queue(&mut rig) else {
        return;
    };
    rig.link("delete", &[]);
    for queue in [&mut rig.driver.queue, &mut second] {
        eventually("an error", || {
            assert!(is_woken(&**queue));
            queue.arm().is_err()
        });
    }
}

pub(crate) fn queues_keep_their_flows_when_the_link_goes_down_and_up(mut rig: Rig) {
    let Some((id, mut second)) = further_queue(&mut rig) else {
        return;
    };
    let addresses = rig.ipv4();
    for (port, queue) in [(PORT, FIRST), (PORT + 1, id)] {
        let flow = addresses.flow(Protocol::Udp, port);
        rig.driver.device.steer(&flow, queue).unwrap();
    }
    rig.link("set", &["down"]);
    rig.link("set", &["up"]);
    let peers = [PORT, PORT + 1].map(|port| rig.peer(addresses, port));
    eventually("the link", || {
        let _ = peers[0].send(&[0; 4]);
        !numbers(&mut *rig.driver.queue).is_empty()
    });
    rig.assert_kernel_gets(addresses, PORT - 1);
    numbers(&mut *rig.driver.queue);
    (1..5).for_each(|number| send(&peers[number as usize % 2], number));
    assert_queued(&mut rig, &mut [&mut second], &[&[2, 4], &[1, 3]]);
}
