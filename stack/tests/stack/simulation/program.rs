//! A program that writes one known stream and checks another.
//!
//! It acts only on events, as under edge-triggered epoll, so a missing one leaves it stuck.

use super::link::pick;
use fastrand::Rng;
use sidewire_stack::{
    Arrival, ConnectionId, Instant, Prediction, Readiness, ReceiveMode, Stack, TcpError,
    TcpOptions, TcpState,
};
use sidewire_stack_harness::byte_at;
use sidewire_stack_harness::wire::Capture;
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    pub(crate) length: usize,
    /// The most bytes in one call.
    pub(crate) chunk: usize,
    /// The longest rest between calls, in nanoseconds.
    pub(crate) pause: u64,
    pub(crate) options: TcpOptions,
    /// It changes its options between calls.
    pub(crate) is_fidgety: bool,
    /// It closes or resets the connection after this many calls, finished or not.
    pub(crate) quits_after: Option<u32>,
}

impl Plan {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let chunk = pick(rng, &[20, 700, 5_000, 100_000]);
        let longest = match rng.u8(..16) {
            0 => 400_000,
            _ => pick(rng, &[0, 3_000, 20_000]),
        };
        Self {
            length: rng.usize(..=longest.min(300 * chunk)),
            chunk,
            pause: pick(rng, &[0, 0, 100_000, 50_000_000, 3_000_000_000]),
            options: random_options(rng),
            is_fidgety: rng.u8(..4) == 0,
            quits_after: (rng.u8(..20) == 0).then(|| rng.u32(..100)),
        }
    }
}

fn random_options(rng: &mut Rng) -> TcpOptions {
    let buffers = [None, None, Some(4608), Some(20_000), Some(200_000)];
    TcpOptions {
        no_delay: rng.bool(),
        cork: rng.u8(..8) == 0,
        send_buffer: pick(rng, &buffers),
        receive_buffer: pick(rng, &buffers),
        max_segment: pick(rng, &[None, None, None, Some(200)]),
        unsent_low_water: pick(rng, &[None, None, None, Some(1000)]),
        ..TcpOptions::default()
    }
}

pub(crate) struct Program {
    pub(crate) plan: Plan,
    pub(crate) id: Option<ConnectionId>,
    pub(crate) edges: Readiness,
    pub(crate) resting_until: Option<u64>,
    calls: u32,
    pub(crate) written: usize,
    pub(crate) read: usize,
    has_shut_down: bool,
    /// When it saw the end of the stream.
    pub(crate) ended_at: Option<u64>,
    pub(crate) error: Option<TcpError>,
    takes_short_ways: bool,
    /// How many packets, reads and writes went by one.
    pub(crate) short_ways: [usize; 3],
}

impl Program {
    pub(crate) fn new(plan: Plan, general_ways: bool) -> Self {
        Self {
            plan,
            id: None,
            edges: Readiness::all(),
            resting_until: None,
            calls: 0,
            written: 0,
            read: 0,
            has_shut_down: false,
            ended_at: None,
            error: None,
            takes_short_ways: !general_ways,
            short_ways: [0; 3],
        }
    }

    pub(crate) fn deliver(&mut self, now: Instant, stack: &mut Stack, packet: &[u8]) {
        let arrival = Arrival::default();
        match (self.takes_short_ways).then(|| stack.handle_predicted(now, packet, arrival)) {
            None | Some(Prediction::Missed) => {
                return stack.handle_unpredicted(now, packet, arrival);
            }
            Some(Prediction::Readable(token, edges)) => stack.announce(token, edges),
            Some(Prediction::Taken) => {}
        }
        self.short_ways[0] += 1;
    }

    /// Makes one call, and says whether there was one to make.
    pub(crate) fn step(
        &mut self,
        now: u64,
        stack: &mut Stack,
        wire: &mut Capture,
        rng: &mut Rng,
    ) -> bool {
        self.resting_until.take_if(|until| *until <= now);
        let Some(id) = self.id.filter(|_| self.resting_until.is_none()) else {
            return false;
        };
        let can_write = self.edges.contains(Readiness::OUT) && !self.has_shut_down;
        let can_read = self.edges.contains(Readiness::IN) && self.ended_at.is_none();
        let at = Instant::from_nanos(now);
        let is_done = self.error.is_some() || self.has_shut_down && self.ended_at.is_some();
        let (edge, outcome) = if is_done || self.has_quit() {
            if !is_done && rng.bool() {
                stack.abort(at, id);
            }
            stack.close(at, id);
            self.id = None;
            return true;
        } else if can_write && (!can_read || rng.bool()) {
            (Readiness::OUT, self.write(at, id, stack, wire, rng))
        } else if can_read {
            (Readiness::IN, self.read(at, id, stack, rng))
        } else {
            return false;
        };
        self.calls += 1;
        if self.plan.is_fidgety && rng.u8(..16) == 0 {
            stack.set_options(at, id, &random_options(rng));
            stack.quick_ack(at, id, rng.bool());
        }
        match outcome {
            Err(TcpError::WouldBlock) => self.edges -= edge,
            Err(error) => self.error = Some(error),
            Ok(()) if rng.u8(..8) == 0 => {
                self.resting_until = Some(now + rng.u64(..=self.plan.pause));
            }
            Ok(()) => {}
        }
        true
    }

    pub(crate) fn has_quit(&self) -> bool {
        self.plan.quits_after == Some(self.calls)
    }

    fn write(
        &mut self,
        now: Instant,
        id: ConnectionId,
        stack: &mut Stack,
        wire: &mut Capture,
        rng: &mut Rng,
    ) -> Result<(), TcpError> {
        if matches!(stack.state(id), TcpState::SynSent | TcpState::SynReceived) {
            return Err(TcpError::WouldBlock);
        }
        if self.written == self.plan.length {
            self.has_shut_down = true;
            return stack.shutdown(now, id, Shutdown::Write);
        }
        let skip = rng.usize(..=self.written.min(3));
        let end = (self.written + rng.usize(1..=self.plan.chunk)).min(self.plan.length);
        let end = end.min(self.written + stack.send_room(id) + 1);
        let bytes: Vec<u8> = (self.written - skip..end).map(byte_at).collect();
        let (first, second) = bytes.split_at(rng.usize(..=bytes.len()));
        let data = [IoSlice::new(first), IoSlice::new(second)];
        let (fresh, more) = (&bytes[skip..], rng.u8(..16) == 0);
        let is_sent = self.takes_short_ways && !more && stack.send_at_once(now, id, fresh, wire);
        self.short_ways[2] += usize::from(is_sent);
        self.written += match is_sent {
            true => fresh.len(),
            false => stack.send(now, id, &data, skip, more, wire)?,
        };
        Ok(())
    }

    fn read(
        &mut self,
        now: Instant,
        id: ConnectionId,
        stack: &mut Stack,
        rng: &mut Rng,
    ) -> Result<(), TcpError> {
        let mut bytes = vec![
            0;
            rng.usize(1..=self.plan.chunk.max(500))
                .min(stack.unread(id) + 1)
        ];
        let (cut, room) = (rng.usize(..=bytes.len()), bytes.len());
        let mode = match rng.u8(..8) {
            0 => ReceiveMode::Peek,
            1 if self.plan.is_fidgety => ReceiveMode::Discard(room),
            _ => ReceiveMode::Consume,
        };
        let held = (self.takes_short_ways && mode == ReceiveMode::Consume)
            .then(|| stack.receive_held(now, id, &mut bytes))
            .flatten();
        self.short_ways[1] += usize::from(held.is_some());
        let (first, second) = bytes.split_at_mut(cut);
        let buffers = &mut [IoSliceMut::new(first), IoSliceMut::new(second)];
        let count = held.map_or_else(|| stack.receive(now, id, buffers, 0, mode), Ok)?;
        let expected = (self.read..self.read + count).map(byte_at);
        assert!(
            mode == ReceiveMode::Discard(room) || expected.eq(bytes[..count].iter().copied()),
            "wrong bytes after {}",
            self.read
        );
        if count == 0 {
            self.ended_at = Some(now.as_nanos());
        } else if mode != ReceiveMode::Peek {
            self.read += count;
        }
        Ok(())
    }
}
