//! For the same sends, the direct path writes what libmlx5 writes.

use std::cell::{Cell, RefCell};

use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use sidewire_connectx::{Holds, Model, Step};
use sidewire_drivers::{Checksums, Cut, DriverKind, Queue};

use crate::connectx::{DIRECT, PORTABLE, older};
use crate::rig::{Rig, interface, pattern};

/// The blocks in a send ring.
const RING: usize = 2048;

#[derive(Clone, Debug)]
enum Action {
    /// Frames that share a doorbell, by their lengths, and then a reservation that is abandoned.
    Frames(Vec<(usize, bool)>, Option<usize>),
    Timed(usize),
    /// By `commit_and_flush`.
    Alone(usize, bool),
    Burst {
        is_ipv6: bool,
        options: usize,
        length: usize,
    },
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let length = || prop_oneof![4 => 14..=260_usize, 1 => 14..=1514_usize];
    let frames = |most| prop::collection::vec((length(), any::<bool>()), 1..=most);
    let batch = prop_oneof![3 => frames(1), 1 => frames(32)];
    let action = prop_oneof![
        8 => (batch, prop::option::weighted(0.5, length())).prop_map(|it| Action::Frames(it.0, it.1)),
        1 => length().prop_map(Action::Timed),
        4 => (length(), any::<bool>()).prop_map(|it| Action::Alone(it.0, it.1)),
        1 => (any::<bool>(), 0..=5_usize, 1..6000_usize)
            .prop_map(|(is_ipv6, options, length)| Action::Burst { is_ipv6, options, length }),
    ];
    prop::collection::vec(action, 40)
}

fn reserve(queue: &mut dyn Queue, length: usize, by_device: bool) -> Checksums {
    // Its first byte makes it unicast, and nobody's.
    let frame = [vec![4], pattern(length, length - 1)].concat();
    queue.reserve(length).unwrap().copy_from_slice(&frame);
    [Checksums::Filled, Checksums::Device][usize::from(by_device)]
}

fn queue_frame(queue: &mut dyn Queue, length: usize, by_device: bool) {
    let checksums = reserve(queue, length, by_device);
    queue.commit(checksums);
}

fn perform(action: &Action, rig: &Rig, queue: &mut dyn Queue) -> Vec<Step> {
    match *action {
        Action::Frames(ref frames, abandoned) => {
            frames.iter().for_each(|it| queue_frame(queue, it.0, it.1));
            if let Some(length) = abandoned.filter(|_| frames.len() < 32) {
                queue.reserve(length).unwrap().fill(0xee);
            }
            queue.flush().unwrap();
        }
        Action::Alone(length, by_device) => {
            let checksums = reserve(queue, length, by_device);
            queue.commit_and_flush(checksums).unwrap();
        }
        Action::Timed(length) => {
            queue_frame(queue, length, true);
            queue.flush_timed().unwrap();
        }
        Action::Burst {
            is_ipv6,
            options,
            length,
        } => {
            let builder = rig
                .outgoing(rig.families()[usize::from(is_ipv6)])
                .tcp(1, 2, 3, 4);
            let padding = vec![etherparse::TcpOptionElement::Noop; 4 * options];
            let (mut packet, builder) = (Vec::new(), builder.rst().options(&padding).unwrap());
            builder
                .write(&mut packet, &pattern(length, length))
                .unwrap();
            let (headers, segment) = ((packet.len() - length) as u16, 1400);
            let room = queue.reserve_burst(packet.len(), Cut { headers, segment });
            room.unwrap().copy_from_slice(&packet);
            queue.commit_burst().unwrap();
        }
    }
    rig.card().send_now()
}

/// Runs the same actions on both paths of one adapter, and compares the steps that `matter`.
fn compare(model: Model, matter: fn(&Step) -> bool) {
    let rig = Rig::emulated(model, DIRECT);
    let open = |it| sidewire_drivers::open_tuned(DriverKind::Verbs, &interface(&rig.lab), it);
    let mut drivers = [DIRECT, PORTABLE].map(|it| open(it).unwrap());
    drivers
        .iter_mut()
        .for_each(|it| _ = it.queue.start_timestamps());
    rig.card().hold(Holds {
        sends: true,
        ..Holds::default()
    });
    let (drivers, blocks, wraps) = (RefCell::new(drivers), Cell::new(0), Cell::new(0));
    // The rings go on from case to case, so a failing one cannot be run again to shrink it.
    let config = Config {
        cases: 400,
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&actions(), |actions| {
        for action in &actions {
            let drivers = &mut *drivers.borrow_mut();
            if matches!(action, Action::Burst { .. }) && drivers[1].queue.longest_burst() == 0 {
                continue;
            }
            let [ours, theirs] = drivers
                .each_mut()
                .map(|it| perform(action, &rig, &mut *it.queue));
            for step in &ours {
                if let Step::Descriptor(bytes) = step {
                    let start = blocks.replace(blocks.get() + bytes.len().div_ceil(64));
                    wraps.set(wraps.get() + usize::from(start / RING != (blocks.get() - 1) / RING));
                }
            }
            let [ours, theirs]: [Vec<_>; 2] =
                [ours, theirs].map(|it| it.into_iter().filter(matter).collect());
            prop_assert!(!ours.is_empty());
            prop_assert_eq!(ours, theirs, "{:?}", action);
        }
        Ok(())
    });
    outcome.unwrap();
    // Some descriptors lay across the ring's end, and the 16-bit index has wrapped too.
    assert!(
        wraps.get() > 0 && blocks.get() > 1 << 16,
        "{wraps:?}, {blocks:?}"
    );
}

#[test]
fn our_descriptors_and_doorbells_equal_the_providers() {
    compare(older(), |_| true);
}

/// Where no headers need be inline, the provider leaves them in the data, and we do not.
#[test]
fn our_frames_equal_the_providers_on_a_newer_adapter() {
    compare(Model::default(), |step| matches!(step, Step::Frame(_)));
}

/// There the provider's own descriptor would be wrong, so the portable path must decline.
#[test]
fn a_burst_can_start_in_any_of_the_rings_last_blocks() {
    for tuning in [DIRECT, PORTABLE] {
        let test = move || {
            let rig = Rig::emulated(older(), tuning);
            let open =
                sidewire_drivers::open_tuned(DriverKind::Verbs, &interface(&rig.lab), tuning);
            let mut other = open.unwrap();
            rig.card().hold(Holds {
                sends: true,
                ..Holds::default()
            });
            let (queue, mut blocks) = (&mut *other.queue, 0);
            let frames = |action: &Action, queue: &mut dyn Queue, blocks: &mut usize| {
                let steps = perform(action, &rig, queue).into_iter();
                let count = |step| match step {
                    Step::Descriptor(bytes) => {
                        *blocks += bytes.len().div_ceil(64);
                        None
                    }
                    Step::Frame(frame) => Some(frame),
                    Step::Doorbell { .. } => None,
                };
                steps.filter_map(count).collect::<Vec<_>>()
            };
            let burst = Action::Burst {
                is_ipv6: true,
                options: 5,
                length: 3000,
            };
            let expected = frames(&burst, queue, &mut blocks);
            assert_eq!(expected.len(), 3);
            for left in 1..=4 {
                while (blocks + left) % RING != 0 {
                    frames(
                        &Action::Frames(vec![(1000, true)], None),
                        queue,
                        &mut blocks,
                    );
                }
                match queue.longest_burst() {
                    0 => assert!(tuning.is_portable && left <= 2),
                    _ => assert_eq!(frames(&burst, queue, &mut blocks), expected),
                }
            }
        };
        std::thread::spawn(test).join().unwrap();
    }
}

#[test]
fn the_adapter_reports_a_descriptor_that_no_correct_program_writes() {
    let rig = Rig::emulated(Model::default(), DIRECT);
    rig.card().hold(Holds {
        sends: true,
        ..Holds::default()
    });
    let mut driver =
        sidewire_drivers::open_tuned(DriverKind::Verbs, &interface(&rig.lab), DIRECT).unwrap();
    let (headers, segment) = (54, 1400);
    let room = driver.queue.reserve_burst(3000, Cut { headers, segment });
    room.unwrap().fill(4);
    driver.queue.commit_burst().unwrap();
    rig.card().send_now();
    assert_eq!(rig.card().take_violations(), ["a burst that is not TCP"]);
}
