//! Whole connections between two stacks over a bad link, with every byte checked.
//!
//! `SIMULATION_SEEDS=FIRST..END` chooses the seeds. A failure prints its seed, and
//! `SIMULATION_TRACE=1` every segment.

mod link;
mod program;
mod world;

use crate::memory::freed_by_dropping;
use fastrand::Rng;
use link::Conditions;
use program::Plan;
use sidewire_stack::{Config, Instant, Stack, TcpError};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use world::{Scenario, World};

pub(crate) fn seeds() -> Range<u64> {
    let range = std::env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..1500".into());
    let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS=FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// What a stack's tables and queues may keep for their next connection. One connection holds more.
const MOST_BYTES_KEPT: isize = 8192;

/// Runs a scenario to its end, and says whether both streams arrived whole.
fn run(scenario: &Scenario, rng: Rng) -> (World, bool) {
    let mut world = World::new(scenario, rng);
    world.run();
    let errors = world.hosts.each_ref().map(|host| host.program.error);
    let has_quit = world.hosts.iter().any(|host| host.program.has_quit());
    let is_lossy = scenario.links.iter().any(|link| link.loss >= 100);
    for (side, host) in world.hosts.iter().enumerate() {
        let (program, other) = (&host.program, &world.hosts[1 - side]);
        if program.ended_at.is_some() {
            assert_eq!(program.read, other.program.written, "cut short");
            assert!(program.read == other.program.plan.length || other.program.has_quit());
        }
        // Without keep-alives, one end may wait for ever once the other has given up.
        let has_given_up = is_lossy && other.finishes == 1;
        if errors == [None; 2] && !has_quit && !(has_given_up && program.id.is_some()) {
            assert!(
                program.ended_at.is_some(),
                "host {side} is stuck: {world:?}"
            );
            assert_eq!(host.finishes, 1);
        }
        assert!(host.stack.is_flushed());
    }
    let is_whole = world.hosts.iter().all(|it| it.program.ended_at.is_some());
    // A SYN of one end can find the other's connection already over.
    let was_refused = scenario.simultaneous && errors.contains(&Some(TcpError::Refused));
    assert!(
        is_whole || has_quit || is_lossy || was_refused,
        "{errors:?}"
    );
    (world, is_whole)
}

#[derive(Debug, Default)]
struct Tally {
    whole: u64,
    quit: u64,
    failed: u64,
    wrapped: u64,
}

impl Tally {
    fn add(&mut self, scenario: &Scenario, rng: Rng) {
        let (world, is_whole) = run(scenario, rng);
        self.wrapped += u64::from(world.hosts.iter().any(|host| host.halves_used == 0b11));
        match world.hosts.iter().any(|host| host.program.has_quit()) {
            _ if is_whole => self.whole += 1,
            true => self.quit += 1,
            false => self.failed += 1,
        }
        let fresh = freed_by_dropping(Stack::new(Config::default(), Instant::default()));
        for stack in world.close() {
            // Its first connection has given it room for two of the longest packets.
            let kept = freed_by_dropping(stack).saturating_sub(fresh + 2 * 65_535);
            assert!(kept <= MOST_BYTES_KEPT, "{kept} bytes have not returned");
        }
    }
}

#[test]
fn every_byte_arrives_once_and_in_order() {
    let (mut tally, mut faulty) = (Tally::default(), Vec::new());
    for seed in seeds() {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::random(&mut rng);
        if catch_unwind(AssertUnwindSafe(|| tally.add(&scenario, rng))).is_err() {
            println!("seed {seed}: {scenario:?}");
            faulty.push(seed);
            assert!(faulty.len() < 10, "seeds {faulty:?}");
        }
    }
    println!("{:?}: {tally:?}", seeds());
    assert!(faulty.is_empty(), "seeds {faulty:?}");
    let count = seeds().end - seeds().start;
    assert!(tally.failed <= 1 + count / 200 && tally.wrapped >= count / 100);
}

#[test]
fn the_short_ways_change_no_packet() {
    let mut taken = [0; 3];
    for seed in seeds().step_by(2) {
        let mut rng = Rng::with_seed(seed);
        let mut scenario = Scenario::random(&mut rng);
        (scenario.plans.iter_mut()).for_each(|it| it.length = it.length.min(20_000));
        let (short, _) = run(&scenario, rng.clone());
        scenario.general_ways = true;
        let (general, _) = run(&scenario, rng);
        let same = (short.digests.iter().zip(&general.digests)).take_while(|(a, b)| a == b);
        let (same, all) = (same.count(), short.digests.len().max(general.digests.len()));
        assert_eq!(same, all, "seed {seed}: {scenario:?}");
        for host in &short.hosts {
            taken = std::array::from_fn(|way| taken[way] + host.program.short_ways[way]);
        }
    }
    let least = seeds().count() / 10;
    assert!(taken.iter().all(|&it| it > least), "{taken:?}");
}

/// The virtual time for `length` bytes to cross a link of 8 Gb/s.
fn transfer_time(length: usize, delay: Duration, loss: u32, seed: u64) -> Duration {
    let clean = Conditions {
        delay: delay.as_nanos() as u64,
        byte_time: 8,
        ..Conditions::default()
    };
    let plan = |length| Plan {
        length,
        chunk: 128 << 10,
        ..Plan::default()
    };
    let scenario = Scenario {
        plans: [plan(0), plan(length)],
        links: [clean, Conditions { loss, ..clean }],
        ..Scenario::default()
    };
    let (world, is_whole) = run(&scenario, Rng::with_seed(seed));
    assert!(is_whole);
    Duration::from_nanos(world.hosts[0].program.ended_at.unwrap() - world.start)
}

#[test]
fn losses_on_a_short_link_do_not_wait_for_timeouts() {
    for (loss, limit) in [(0, 3), (10, 10), (30, 30), (100, 150)] {
        let time = |seed| transfer_time(2 << 20, Duration::from_micros(10), loss, seed);
        let mut times: Vec<_> = (0..9).map(time).collect();
        times.sort();
        println!("{loss} in 1000 lost: {times:?}");
        assert!(times[4] < Duration::from_millis(limit));
    }
}

#[test]
fn buffers_grow_to_fill_a_long_link() {
    let time = transfer_time(32 << 20, Duration::from_millis(10), 0, 0);
    // The handshake, ten round trips of slow start, and about ten with the send buffer full.
    assert!(time < Duration::from_millis(22 * 20), "{time:?}");
}
