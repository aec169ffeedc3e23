//! What only the emulated ConnectX can bring about, beneath the real libmlx5.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::io::Errno;
use sidewire_connectx::{Chip, Clocks, Faults, Holds, Model, Syndrome};
use sidewire_drivers::{
    Checksums, Clock, DriverKind, Flow, OpenError, Protocol, QueueId, TransmitError, Tuning,
};

use crate::rig::{PORT, Received, Rig, bind, eventually, interface, pattern, read};

pub(crate) const DIRECT: Tuning = Tuning {
    receive_buffers: Some(1024),
    is_portable: false,
};
pub(crate) const PORTABLE: Tuning = Tuning {
    is_portable: true,
    ..DIRECT
};

/// A ConnectX-4, which needs the start of each frame in its descriptor.
pub(crate) fn older() -> Model {
    Model {
        needs_inline_headers: true,
        ..Model::default()
    }
}

fn on_both_paths(model: Model, test: impl Fn(Rig, Tuning) + Sync) {
    for tuning in [DIRECT, PORTABLE] {
        // A rig takes its thread into its host.
        std::thread::scope(|it| _ = it.spawn(|| test(Rig::emulated(model, tuning), tuning)));
    }
}

fn now() -> u64 {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    time.as_nanos() as u64
}

/// Sends datagrams, and checks that each arrives, with its time if it `is_stamped`.
#[track_caller]
fn assert_arrivals(rig: &mut Rig, is_stamped: bool) {
    /// The adapter's clock has a resolution of some nanoseconds.
    const SLACK: u64 = 100;
    let peer = rig.peer(rig.ipv4(), PORT);
    for number in 0..10 {
        let (before, mut seen) = (now(), None);
        peer.send(&[number]).unwrap();
        eventually("a frame", || {
            let count = rig.driver.queue.receive(1, &mut |frame| {
                seen = Some((frame.timestamp, Received::from(frame).payload()));
            });
            count.unwrap() == 1
        });
        let (timestamp, payload) = seen.unwrap();
        assert_eq!((payload, timestamp.is_some()), (vec![number], is_stamped));
        assert!(timestamp.is_none_or(|it| (before - SLACK..now() + SLACK).contains(&it.get())));
    }
}

#[test]
fn an_update_of_the_clock_loses_no_frame_and_no_timestamp() {
    on_both_paths(Model::default(), |mut rig, _| {
        rig.steer_udp(rig.ipv4(), PORT);
        assert_eq!(rig.driver.queue.start_timestamps(), Some(Clock::Hardware));
        assert_arrivals(&mut rig, true);
        rig.card().hold(Holds {
            clock: true,
            ..Holds::default()
        });
        assert_arrivals(&mut rig, true);
    });
}

#[test]
fn a_real_time_clock_is_read_directly_or_not_at_all() {
    let model = Model {
        clocks: Clocks::RealTime,
        ..Model::default()
    };
    on_both_paths(model, |mut rig, tuning| {
        rig.steer_udp(rig.ipv4(), PORT);
        let clock = rig.driver.queue.start_timestamps();
        assert_eq!(clock, (!tuning.is_portable).then_some(Clock::Hardware));
        rig.card().hold(Holds {
            clock: true,
            ..Holds::default()
        });
        assert_arrivals(&mut rig, clock.is_some());
    });
}

#[test]
fn a_real_time_clock_is_preferred_to_cycles() {
    let model = Model {
        clocks: Clocks::Both,
        ..Model::default()
    };
    let mut rig = Rig::emulated(model, DIRECT);
    rig.steer_udp(rig.ipv4(), PORT);
    assert_eq!(rig.driver.queue.start_timestamps(), Some(Clock::Hardware));
    assert_arrivals(&mut rig, true);
}

fn group(rig: &Rig) -> (Flow, std::net::UdpSocket) {
    let flow = Flow {
        local_address: [239, 1, 2, 3].into(),
        ..rig.ipv4().flow(Protocol::Udp, PORT)
    };
    let peer = bind(&rig.lab.far, rig.ipv4().far, 0);
    peer.connect((flow.local_address, PORT)).unwrap();
    (flow, peer)
}

#[test]
fn the_hosts_own_multicast_does_not_come_back() {
    on_both_paths(Model::default(), |mut rig, _| {
        let ((flow, peer), _second) = (group(&rig), rig.driver.device.open_queue().unwrap());
        rig.driver.device.steer(&flow, QueueId::FIRST).unwrap();
        let own = bind(&rig.lab.near, rig.ipv4().near, 0);
        own.send_to(b"ours", (flow.local_address, PORT)).unwrap();
        eventually("the adapter to loop it", || rig.card().completions() == 1);
        peer.send(b"theirs").unwrap();
        assert_eq!(rig.next_payload(), b"theirs");
    });
}

/// On an mlx5 a shared rule outranks an exclusive one, and softnic does not rank devices.
#[test]
fn an_exclusive_group_still_reaches_another_processs_shared_rule() {
    let rigs: [fn() -> Rig; 2] = [
        || Rig::emulated(Model::default(), DIRECT),
        || Rig::new(DriverKind::Softnic),
    ];
    for rig in rigs {
        let test = move || {
            let mut rig = rig();
            let (flow, peer) = group(&rig);
            let mut other = sidewire_drivers::open(rig.kind, &interface(&rig.lab)).unwrap();
            let exclusive = rig.driver.device.steer_exclusively(&flow, QueueId::FIRST);
            let _rules = (
                exclusive.unwrap(),
                other.device.steer(&flow, QueueId::FIRST).unwrap(),
            );
            peer.send(b"tick").unwrap();
            assert_eq!(rig.next_payload(), b"tick");
            std::mem::swap(&mut rig.driver, &mut other);
            assert_eq!(rig.next_payload(), b"tick");
        };
        std::thread::spawn(test).join().unwrap();
    }
}

#[test]
fn a_program_that_is_busy_for_8000_frames_loses_none() {
    let mut rig = Rig::emulated(Model::default(), Tuning::default());
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    (0..8000_u32).for_each(|number| _ = peer.send(&number.to_be_bytes()).unwrap());
    rig.assert_kernel_gets(rig.ipv4(), PORT - 1);
    (0..8000_u32).for_each(|number| assert_eq!(rig.next_payload(), number.to_be_bytes()));
}

#[test]
fn segmentation_that_is_advertised_and_refused_is_done_without() {
    let model = Model {
        refuses_segmentation: true,
        ..Model::default()
    };
    on_both_paths(model, |rig, _| {
        assert_eq!(rig.driver.queue.longest_burst(), 0);
        crate::transmitting::frames_of_every_size_arrive_intact(rig);
    });
}

#[test]
fn other_providers_that_cannot_serve_are_passed_over_with_the_reason() {
    for (chip, lack) in [
        (Chip::ConnectX3, "flow rules for IPv6"),
        (Chip::Broadcom, "extended completion queues"),
    ] {
        let (lab, _card) = sidewire_connectx::lab(Model {
            chip,
            ..Model::default()
        });
        let opened = || sidewire_drivers::open(DriverKind::Auto, &interface(&lab)).unwrap();
        let opened = lab.near.run(opened);
        let (kind, error) = &opened.passed_over[0];
        assert_eq!(
            (opened.kind, *kind),
            (DriverKind::Softnic, DriverKind::Verbs)
        );
        let is_named =
            matches!(error, OpenError::UnsuitableDevice { lack: it, .. } if it.starts_with(lack));
        assert!(is_named, "{error}");
    }
}

#[test]
fn the_device_of_an_interface_below_is_found() {
    let model = Model {
        is_below_the_interface: true,
        ..Model::default()
    };
    let mut rig = Rig::emulated(model, DIRECT);
    assert!(rig.driver.device.gaps().always);
    // A copy that came round the adapter would be filtered out of the kernel's socket, and lost.
    let (flow, _) = group(&rig);
    assert!(rig.driver.device.steer(&flow, QueueId::FIRST).is_err());
    rig.steer_udp(rig.ipv4(), PORT);
    assert_arrivals(&mut rig, false);
}

#[test]
fn a_frame_that_overflows_its_buffer_costs_a_reset_and_no_more() {
    on_both_paths(Model::default(), |mut rig, _| {
        rig.steer_udp(rig.ipv4(), PORT);
        let socket = bind(&rig.lab.far, rig.ipv4().far, 0);
        for resets in 1..=3 {
            rig.card().inject(Faults {
                next_receive: Some(Syndrome::Length),
                ..Faults::default()
            });
            socket.send_to(b"lost", (rig.ipv4().near, PORT)).unwrap();
            eventually("the reset", || {
                rig.receive(1).is_empty() && rig.driver.queue.counters().receive_errors == resets
            });
            let peer = rig.peer(rig.ipv4(), PORT);
            for number in 0..700 {
                let payload = pattern(number, number);
                peer.send(&payload).unwrap();
                assert_eq!(rig.next_payload(), payload);
                rig.send(
                    &rig.datagram(rig.ipv4(), &socket, &payload),
                    Checksums::Device,
                );
                assert_eq!(read(&socket), payload);
            }
        }
    });
}

#[test]
fn any_other_error_completion_finishes_the_queue() {
    for is_send in [true, false] {
        on_both_paths(Model::default(), |mut rig, _| {
            rig.steer_udp(rig.ipv4(), PORT);
            let (socket, fault) = (rig.peer(rig.ipv4(), PORT), Some(Syndrome::Protection));
            rig.card().inject(Faults {
                next_send: fault.filter(|_| is_send),
                next_receive: fault.filter(|_| !is_send),
            });
            match is_send {
                true => rig.send(&rig.datagram(rig.ipv4(), &socket, b"x"), Checksums::Filled),
                false => _ = socket.send(b"x").unwrap(),
            }
            let queue = &mut rig.driver.queue;
            eventually("an error", || queue.receive(1, &mut |_| panic!()).is_err());
            let errno = queue.arm().unwrap_err().errno;
            assert!(matches!(errno, Errno::FAULT | Errno::CANCELED), "{errno}");
        });
    }
}

#[test]
fn a_full_send_queue_overwrites_nothing() {
    on_both_paths(older(), |mut rig, _| {
        let socket = bind(&rig.lab.far, rig.ipv4().far, 0);
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20).unwrap();
        let payload = |number| pattern(number, [160, 1400][number % 2]);
        let holds = Holds {
            sends: true,
            ..Holds::default()
        };
        rig.card().hold(holds);
        let mut count = 0;
        loop {
            let frame = rig.datagram(rig.ipv4(), &socket, &payload(count));
            match rig.driver.queue.reserve(frame.len()) {
                Ok(room) => room.copy_from_slice(&frame),
                Err(error) => break assert_eq!((error, count), (TransmitError::Full, 512)),
            }
            rig.driver.queue.commit(Checksums::Filled);
            count += 1;
        }
        rig.card().hold(Holds::default());
        (0..count).for_each(|number| assert_eq!(read(&socket), payload(number)));
    });
}

#[test]
fn a_device_that_is_removed_from_its_interface_fails_its_queue() {
    on_both_paths(Model::default(), |mut rig, _| {
        let rule = rig.steer_udp(rig.ipv4(), PORT);
        rig.driver.queue.arm().unwrap();
        rig.card().remove();
        assert!(rig.is_woken(crate::rig::TIMEOUT));
        assert_eq!(rig.driver.queue.arm().unwrap_err().errno, Errno::NODEV);
        rig.driver.device.release(rule);
        rig.assert_kernel_gets(rig.ipv4(), PORT);
    });
}
