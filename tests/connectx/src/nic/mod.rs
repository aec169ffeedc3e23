//! The adapter itself: it executes descriptors, steers frames and writes completions.

pub(crate) mod clock;
pub(crate) mod completions;
pub(crate) mod descriptor;
pub(crate) mod events;
mod frame;
pub(crate) mod memory;
pub(crate) mod pages;
pub(crate) mod queue_pair;
mod shared;
pub(crate) mod steering;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use self::clock::Clock;
use self::completions::{CompletionQueue, Syndrome};
use self::descriptor::Control;
use self::events::Events;
use self::memory::Memory;
use self::pages::Pages;
use self::queue_pair::{Arrival, Completion, QueuePair};
use self::steering::Steering;
use crate::bytes::Fields;
use crate::model::Model;

const SHORTEST_FRAME: usize = 60;

/// What one opening of the device has made.
pub(crate) struct Context {
    pub(crate) memory: Memory,
    pub(crate) pages: Pages,
    pub(crate) failures: Arc<Events>,
    pub(crate) completion_queues: HashMap<u32, CompletionQueue>,
    pub(crate) queue_pairs: BTreeMap<u32, QueuePair>,
}

/// What a test has asked to go wrong, once.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub next_send: Option<Syndrome>,
    pub next_receive: Option<Syndrome>,
}

/// What a program did to send, in a form that can be compared with what another did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Which half of the register was written, and whether with the whole descriptor.
    Doorbell {
        half: usize,
        has_descriptor: bool,
    },
    Descriptor(Vec<u8>),
    Frame(Vec<u8>),
}

pub(crate) struct Nic {
    pub(crate) contexts: BTreeMap<u32, Context>,
    pub(crate) steering: Steering,
    pub(crate) clock: Clock,
    pub(crate) needs_inline_headers: bool,
    pub(crate) faults: Faults,
    pub(crate) out_of_buffer: u64,
    /// What no correct program does.
    pub(crate) violations: Vec<String>,
    /// While a test asks for them.
    pub(crate) steps: Option<Vec<Step>>,
}

impl Context {
    fn complete(&mut self, completion: &Completion) -> Result<(), &'static str> {
        let queue = self.completion_queues.get_mut(&completion.queue);
        (queue.expect("a queue pair keeps its queues")).push(
            &self.memory,
            completion.kind,
            &completion.entry,
        )
    }

    fn read_completion_doorbell(&mut self) -> Result<(), &'static str> {
        let Some(doorbell) = self.pages.take_completion_doorbell() else {
            return Ok(());
        };
        // The queue may have been destroyed since.
        let Some(queue) = self.completion_queues.get_mut(&doorbell.be32(4)) else {
            return Ok(());
        };
        queue.arm(doorbell.be32(0));
        // The record is never older than the doorbell, so it is zero only if that is.
        let record = self.memory.read(queue.description().record + 4, 4);
        match record.is_some_and(|it| it.be32(0) == 0) && doorbell.be32(0) << 4 != 0 {
            true => Err("a completion queue was armed without its record"),
            false => Ok(()),
        }
    }

    fn read_send_doorbells(&mut self, steps: &mut Option<Vec<Step>>) -> Result<(), &'static str> {
        let pairs = self.queue_pairs.values();
        let registers: Vec<_> = pairs.map(|it| it.description().register).collect();
        for (register, half) in registers.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let Some(doorbell) = self.pages.take_doorbell(register, half) else {
                continue;
            };
            let control = Control::of(&doorbell);
            let pair = self.queue_pairs.get_mut(&control.queue_pair);
            let pair = pair.ok_or("a doorbell for no queue pair")?;
            pair.ring(control, &self.memory)?;
            if let Some(steps) = steps {
                let flame = [&doorbell[..], &self.pages.take_flame(register, half)].concat();
                let has_descriptor = pair.is_in_flame(&flame, &self.memory)?;
                steps.push(Step::Doorbell {
                    half,
                    has_descriptor,
                });
            }
        }
        Ok(())
    }
}

impl Nic {
    pub(crate) fn new(model: Model) -> Self {
        Self {
            contexts: BTreeMap::new(),
            steering: Steering::default(),
            clock: Clock::new(model.clocks),
            needs_inline_headers: model.needs_inline_headers,
            faults: Faults::default(),
            out_of_buffer: 0,
            violations: Vec::new(),
            steps: None,
        }
    }

    fn note(&mut self, outcome: Result<(), &str>) {
        self.violations.extend(outcome.err().map(str::to_owned));
    }

    /// Arms the completion queues that have asked for it.
    pub(crate) fn arm(&mut self) {
        for context in self.contexts.values_mut() {
            let outcome = context.read_completion_doorbell();
            self.violations.extend(outcome.err().map(str::to_owned));
        }
    }

    /// Executes what the doorbells ask for, and gives `transmit` each frame with its context.
    pub(crate) fn send(&mut self, mut transmit: impl FnMut(&mut Self, u32, &[u8])) {
        for number in self.contexts.keys().copied().collect::<Vec<_>>() {
            let context = self.contexts.get_mut(&number).unwrap();
            let pairs: Vec<_> = context.queue_pairs.keys().copied().collect();
            let rung = context.read_send_doorbells(&mut self.steps);
            self.note(rung);
            for pair in pairs {
                while self.send_one(number, pair, &mut transmit) {}
                self.flush(number, pair);
            }
        }
    }

    fn send_one(
        &mut self,
        number: u32,
        pair: u32,
        transmit: &mut impl FnMut(&mut Self, u32, &[u8]),
    ) -> bool {
        let context = self.contexts.get_mut(&number).unwrap();
        let Some((outcome, completion)) = context.queue_pairs.get_mut(&pair).unwrap().send(
            &context.memory,
            &self.clock,
            self.needs_inline_headers,
            &mut self.faults.next_send,
        ) else {
            return false;
        };
        if outcome.as_ref().map_or(true, |it| it.is_signalled) {
            let completed = context.complete(&completion);
            self.note(completed);
        }
        match outcome {
            Ok(send) => {
                self.record(|| Step::Descriptor(send.essence));
                for mut frame in send.frames {
                    frame.resize(frame.len().max(SHORTEST_FRAME), 0);
                    transmit(self, number, &frame);
                    self.record(|| Step::Frame(frame));
                }
            }
            Err((_, "")) => {}
            Err((_, mistake)) => self.note(Err(mistake)),
        }
        true
    }

    fn record(&mut self, step: impl FnOnce() -> Step) {
        if let Some(steps) = &mut self.steps {
            steps.push(step());
        }
    }

    fn flush(&mut self, number: u32, pair: u32) {
        let context = self.contexts.get_mut(&number).unwrap();
        while let Some(completion) =
            (context.queue_pairs.get_mut(&pair).unwrap()).flush(&context.memory, &self.clock)
        {
            let outcome = context.complete(&completion);
            self.violations.extend(outcome.err().map(str::to_owned));
        }
    }

    /// Gives a frame to the queue pairs that its rules name, but to none of the context that
    /// `sent` it. Says whether the kernel gets it too.
    pub(crate) fn receive(&mut self, frame: &[u8], sent: Option<u32>) -> bool {
        let (destinations, goes_on) = self.steering.judge(frame);
        let mut padded = frame.to_vec();
        padded.resize(frame.len().max(SHORTEST_FRAME), 0);
        for to in destinations {
            let mut contexts = self.contexts.iter_mut();
            let owner = contexts.find(|(_, it)| it.queue_pairs.contains_key(&to.queue_pair));
            let Some((_, context)) = owner.filter(|(number, _)| Some(**number) != sent) else {
                continue;
            };
            let (fault, memory) = (&mut self.faults.next_receive, &context.memory);
            let is_asked_for = fault.is_some();
            let pair = context.queue_pairs.get_mut(&to.queue_pair).unwrap();
            let outcome = match pair.receive(&padded, to.tag, memory, &self.clock, fault) {
                Arrival::Failed(completion, Syndrome::Protection) if !is_asked_for => context
                    .complete(&completion)
                    .and(Err("a receive buffer outside its region")),
                Arrival::Taken(completion) | Arrival::Failed(completion, _) => {
                    context.complete(&completion)
                }
                Arrival::NoBuffer => {
                    self.out_of_buffer += 1;
                    Ok(())
                }
                Arrival::NotReady => Ok(()),
            };
            self.note(outcome);
        }
        goes_on
    }
}
