//! A raw-packet queue pair: its two rings, and the completions that they give.

use super::clock::{Clock, Format};
use super::completions::{ENTRY, Kind, Syndrome};
use super::descriptor::{self, Control, Refusal, Send};
use super::frame::{IPV4, Layout, TCP};
use super::memory::Memory;
use crate::bytes::Fields;

const SCATTER_ENTRY: usize = 16;
/// It ends a receive's list of buffers early.
const INVALID_KEY: u32 = 0x100;

/// By the numbers of `enum ib_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    Error = 6,
}

#[derive(Clone, Copy)]
pub(crate) struct Ring {
    pub(crate) start: u64,
    pub(crate) entries: u32,
    pub(crate) stride: usize,
    pub(crate) completions: u32,
    pub(crate) timestamps: Format,
}

/// What `CREATE_QP` names.
#[derive(Clone, Copy)]
pub(crate) struct Description {
    pub(crate) number: u32,
    /// The provider's own name for it, which each completion repeats.
    pub(crate) user_index: u32,
    pub(crate) sends: Ring,
    pub(crate) receives: Ring,
    /// How many receives, and how many blocks of sends, the program has posted.
    pub(crate) record: u64,
    pub(crate) register: u32,
}

/// An entry, and the completion queue that it is for.
pub(crate) struct Completion {
    pub(crate) queue: u32,
    pub(crate) kind: Kind,
    pub(crate) entry: [u8; ENTRY],
}

pub(crate) enum Arrival {
    Taken(Completion),
    Failed(Completion, Syndrome),
    NoBuffer,
    NotReady,
}

pub(crate) struct QueuePair {
    description: Description,
    state: State,
    /// What the kernel's driver takes the state to be: the last that it set, or asked for.
    known_state: State,
    /// The next block to execute, and the first that no doorbell covers.
    sent: u16,
    rung: u16,
    /// The next receive to use, and how many the record last said were posted.
    received: u16,
    posted: u16,
}

impl Ring {
    fn read(&self, memory: &Memory, index: u16) -> Option<Vec<u8>> {
        let offset = (u32::from(index) % self.entries) as usize * self.stride;
        memory.read(self.start + offset as u64, self.stride)
    }
}

impl QueuePair {
    pub(crate) fn new(description: Description) -> Self {
        Self {
            description,
            state: State::Reset,
            known_state: State::Reset,
            sent: 0,
            rung: 0,
            received: 0,
            posted: 0,
        }
    }

    pub(crate) fn description(&self) -> &Description {
        &self.description
    }

    pub(crate) fn state(&self) -> State {
        self.state
    }

    pub(crate) fn query_state(&mut self) -> State {
        self.known_state = self.state;
        self.state
    }

    pub(crate) fn is_state_known(&self) -> bool {
        self.known_state == self.state
    }

    pub(crate) fn enter(&mut self, state: State) {
        if state == State::Reset {
            *self = Self::new(self.description);
        }
        (self.state, self.known_state) = (state, state);
    }

    /// The record must already cover the descriptor that a doorbell names.
    pub(crate) fn ring(&mut self, doorbell: Control, memory: &Memory) -> Result<(), &'static str> {
        let Some(record) = memory.read(self.description.record + 4, 4) else {
            return Ok(());
        };
        let end = doorbell.index.wrapping_add(doorbell.blocks());
        let is_ahead = |index: u16, other| index.wrapping_sub(other) as i16 > 0;
        if !matches!(self.state, State::ReadyToSend | State::Error) {
            return Err("a doorbell for a queue pair that is not ready to send");
        }
        if is_ahead(end, record.be16(2)) {
            return Err("a doorbell ahead of its record");
        }
        if u32::from(record.be16(2).wrapping_sub(self.sent)) > self.description.sends.entries {
            return Err("a send queue has overflowed");
        }
        if is_ahead(end, self.rung) {
            self.rung = end;
        }
        Ok(())
    }

    fn descriptor(&self, memory: &Memory, index: u16) -> Option<Vec<u8>> {
        let ring = self.description.sends;
        let mut bytes = ring.read(memory, index)?;
        let control = Control::of(&bytes);
        for block in 1..control.blocks() {
            bytes.extend(ring.read(memory, index.wrapping_add(block))?);
        }
        bytes.truncate(control.length);
        Some(bytes)
    }

    /// Whether half a register holds more than a doorbell. If so, it must equal the ring.
    pub(crate) fn is_in_flame(&self, flame: &[u8], memory: &Memory) -> Result<bool, &'static str> {
        let descriptor = self.descriptor(memory, Control::of(flame).index);
        match flame[8..].iter().any(|&byte| byte != 0) {
            true if !descriptor.is_some_and(|it| flame.starts_with(&it)) => {
                Err("BlueFlame differs from the descriptor in the ring")
            }
            has_descriptor => Ok(has_descriptor),
        }
    }

    /// Executes the next descriptor that has been rung, unless `fault` is to be its outcome.
    pub(crate) fn send(
        &mut self,
        memory: &Memory,
        clock: &Clock,
        needs_headers: bool,
        fault: &mut Option<Syndrome>,
    ) -> Option<(Result<Send, Refusal>, Completion)> {
        let (ring, index) = (self.description.sends, self.sent);
        if self.rung.wrapping_sub(index) as i16 <= 0 {
            return None;
        }
        let bytes = self.descriptor(memory, index)?;
        let control = Control::of(&bytes);
        self.sent = index.wrapping_add(control.blocks());
        let outcome = if self.state == State::Error {
            Err((Syndrome::Flushed, ""))
        } else if let Some(syndrome) = fault.take() {
            Err((syndrome, ""))
        } else if (control.index, control.queue_pair) != (index, self.description.number) {
            Err((Syndrome::Operation, "a descriptor out of its place"))
        } else {
            descriptor::execute(&bytes, memory, needs_headers)
        };
        let mut completion = self.completion(ring, Kind::Sent, index, clock);
        completion.entry[56] = control.opcode;
        if let Err((syndrome, _)) = outcome {
            self.fail(&mut completion, Kind::SendFailed, syndrome);
        }
        Some((outcome, completion))
    }

    pub(crate) fn receive(
        &mut self,
        frame: &[u8],
        tag: u32,
        memory: &Memory,
        clock: &Clock,
        fault: &mut Option<Syndrome>,
    ) -> Arrival {
        if matches!(self.state, State::Reset | State::Error) {
            return Arrival::NotReady;
        }
        let Some((mut completion, buffers)) = self.take_receive(memory, clock) else {
            return Arrival::NoBuffer;
        };
        if let Err(syndrome) = fault
            .take()
            .map_or_else(|| scatter(frame, &buffers, memory), Err)
        {
            self.fail(&mut completion, Kind::ReceiveFailed, syndrome);
            return Arrival::Failed(completion, syndrome);
        }
        let entry = &mut completion.entry;
        entry.put(28, verdict(frame));
        entry.put(44, (frame.len() as u32).to_be_bytes());
        entry.put(56, (tag & 0xff_ffff).to_be_bytes());
        Arrival::Taken(completion)
    }

    /// In the error state, each receive that is posted completes at once.
    pub(crate) fn flush(&mut self, memory: &Memory, clock: &Clock) -> Option<Completion> {
        (self.state == State::Error).then_some(())?;
        let (mut completion, _) = self.take_receive(memory, clock)?;
        self.fail(&mut completion, Kind::ReceiveFailed, Syndrome::Flushed);
        Some(completion)
    }

    fn take_receive(&mut self, memory: &Memory, clock: &Clock) -> Option<(Completion, Vec<u8>)> {
        let (ring, index) = (self.description.receives, self.received);
        if index == self.posted {
            self.posted = memory.read(self.description.record, 4)?.be16(2);
        }
        let buffers = (index != self.posted).then(|| ring.read(memory, index))??;
        self.received = index.wrapping_add(1);
        Some((self.completion(ring, Kind::Received, index, clock), buffers))
    }

    fn completion(&self, ring: Ring, kind: Kind, index: u16, clock: &Clock) -> Completion {
        let mut entry = [0; ENTRY];
        entry.put(32, self.description.user_index.to_be_bytes());
        entry.put(48, clock.stamp(ring.timestamps).to_be_bytes());
        entry.put(56, self.description.number.to_be_bytes());
        entry.put(60, index.to_be_bytes());
        let queue = ring.completions;
        Completion { queue, kind, entry }
    }

    fn fail(&mut self, completion: &mut Completion, kind: Kind, syndrome: Syndrome) {
        self.state = State::Error;
        completion.kind = kind;
        completion.entry.put(48, (syndrome as u64).to_be_bytes());
    }
}

fn scatter(mut frame: &[u8], buffers: &[u8], memory: &Memory) -> Result<(), Syndrome> {
    for buffer in buffers.chunks(SCATTER_ENTRY) {
        let (room, key, address) = (buffer.be32(0), buffer.be32(4), buffer.be64(8));
        if key == INVALID_KEY || frame.is_empty() {
            break;
        }
        (memory.offset(key, address, room, true)).ok_or(Syndrome::Protection)?;
        let piece;
        (piece, frame) = frame.split_at(frame.len().min(room as usize));
        memory.write(address, piece);
    }
    frame.is_empty().then_some(()).ok_or(Syndrome::Length)
}

/// A completion's two bytes on the headers: which layers are good, and what they are.
fn verdict(frame: &[u8]) -> [u8; 2] {
    let Some(layout) = Layout::of(frame) else {
        return [1, 0];
    };
    let network = u8::from(layout.has_good_network_sum(frame));
    let transport = u8::from(layout.has_good_transport_sum(frame));
    let version = if layout.ether_type == IPV4 { 2 } else { 1 };
    let protocol = (layout.transport).map_or(0, |_| if layout.protocol == TCP { 1 } else { 2 });
    [
        1 | network << 1 | transport << 2,
        version << 2 | protocol << 4,
    ]
}
