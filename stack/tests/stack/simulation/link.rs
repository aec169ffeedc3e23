//! One direction of a link that loses, delays, repeats and damages packets.

use fastrand::Rng;
use sidewire_stack_harness::packet;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Far more than any scenario needs.
const MOST_PACKETS: u64 = 200_000;

/// Times are in nanoseconds, chances in thousandths.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conditions {
    pub(crate) delay: u64,
    /// The most that a packet is held back, which lets others overtake it.
    pub(crate) jitter: u64,
    /// How long a byte takes to send, in eighths of a nanosecond: 8 is 8 Gb/s.
    pub(crate) byte_time: u64,
    pub(crate) loss: u32,
    pub(crate) duplication: u32,
    pub(crate) corruption: u32,
    /// The window is made smaller or zero, as by a peer that takes back its promise.
    pub(crate) shrinking: u32,
}

impl Conditions {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let delay = pick(rng, &[5_000, 200_000, 10_000_000]);
        Self {
            delay,
            jitter: pick(rng, &[0, 0, delay / 4, delay * 3]),
            byte_time: pick(rng, &[0, 8, 640]),
            loss: pick(rng, &[0, 0, 10, 30, 100, 200]),
            duplication: pick(rng, &[0, 0, 50]),
            corruption: pick(rng, &[0, 0, 20]),
            shrinking: pick(rng, &[0, 0, 0, 50]),
        }
    }
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub(crate) struct Link {
    conditions: Conditions,
    in_flight: BinaryHeap<Reverse<(u64, u64, Vec<u8>)>>,
    busy_until: u64,
    count: u64,
}

impl Link {
    pub(crate) fn new(conditions: Conditions) -> Self {
        Self {
            conditions,
            in_flight: BinaryHeap::new(),
            busy_until: 0,
            count: 0,
        }
    }

    pub(crate) fn send(&mut self, now: u64, mut packet: Vec<u8>, rng: &mut Rng) {
        let conditions = self.conditions;
        self.busy_until = self.busy_until.max(now) + packet.len() as u64 * conditions.byte_time / 8;
        if rng.u32(..1000) < conditions.loss {
            return;
        }
        if rng.u32(..1000) < conditions.shrinking {
            shrink_window(&mut packet, rng.u32(1..20));
        }
        if rng.u32(..1000) < conditions.corruption {
            let index = rng.usize(..packet.len());
            packet[index] ^= 1 << rng.u8(..8);
        }
        if rng.u32(..1000) < conditions.duplication {
            self.carry(packet.clone(), rng);
        }
        self.carry(packet, rng);
    }

    fn carry(&mut self, packet: Vec<u8>, rng: &mut Rng) {
        let arrival = self.busy_until + self.conditions.delay + rng.u64(..=self.conditions.jitter);
        self.count += 1;
        assert!(self.count < MOST_PACKETS, "a storm of packets");
        self.in_flight.push(Reverse((arrival, self.count, packet)));
    }

    pub(crate) fn next_arrival(&self) -> Option<u64> {
        self.in_flight.peek().map(|entry| entry.0.0)
    }

    pub(crate) fn receive(&mut self, now: u64) -> Option<Vec<u8>> {
        self.next_arrival().filter(|&arrival| arrival <= now)?;
        self.in_flight.pop().map(|entry| entry.0.2)
    }
}

fn shrink_window(packet: &mut [u8], shift: u32) {
    let mut segment = packet::segment_mut(packet);
    segment.set_window_len(segment.window_len().unbounded_shr(shift));
    packet::seal(packet);
}
