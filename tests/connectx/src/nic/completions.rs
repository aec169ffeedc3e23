//! A completion queue: 64-byte entries in the program's memory, and an event when it is armed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Instant;

use super::events::{CQ_ERROR, Events};
use super::memory::Memory;
use super::shared::Shared;
use crate::bytes::Fields;

pub(crate) const ENTRY: usize = 64;
const INDEX_MASK: u32 = 0xff_ffff;

/// The upper half of an entry's last byte.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Sent = 0,
    Received = 2,
    SendFailed = 13,
    ReceiveFailed = 14,
}

/// An error completion's syndrome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    Length = 1,
    Operation = 2,
    Protection = 4,
    Flushed = 5,
}

/// What `CREATE_CQ` names.
pub(crate) struct Description {
    pub(crate) handle: u64,
    pub(crate) ring: u64,
    pub(crate) entries: u32,
    /// The consumer's index, and then its request for an event.
    pub(crate) record: u64,
    pub(crate) channel: Option<Arc<Events>>,
    pub(crate) failures: Arc<Events>,
    pub(crate) wants_cycles: bool,
    pub(crate) wants_real_time: bool,
}

impl Description {
    fn addresses(&self) -> Range<u64> {
        self.ring..self.ring + u64::from(self.entries) * ENTRY as u64
    }
}

pub(crate) struct CompletionQueue {
    description: Description,
    produced: u32,
    /// As last read from the record.
    consumed: u32,
    is_armed: bool,
    events: u32,
    has_overrun: bool,
    shared: Option<Shared>,
    /// When an entry was last completed in `shared`.
    last_written: Option<Instant>,
}

impl CompletionQueue {
    pub(crate) fn new(description: Description, memory: &Memory) -> Self {
        Self {
            shared: memory.map(description.addresses()),
            description,
            produced: 0,
            consumed: 0,
            is_armed: false,
            events: 0,
            has_overrun: false,
            last_written: None,
        }
    }

    pub(crate) fn description(&self) -> &Description {
        &self.description
    }

    pub(crate) fn produced(&self) -> u32 {
        self.produced
    }

    pub(crate) fn last_written(&self) -> Option<Instant> {
        self.last_written
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.description.addresses()
    }

    /// The owner's bit is written last. A queue that is full stops for good.
    pub(crate) fn push(
        &mut self,
        memory: &Memory,
        kind: Kind,
        entry: &[u8; ENTRY],
    ) -> Result<(), &'static str> {
        let Description { ring, entries, .. } = self.description;
        let is_full = |it: &Self| it.produced.wrapping_sub(it.consumed) & INDEX_MASK >= entries;
        if is_full(self) {
            let record = memory.read(self.description.record, 4);
            self.consumed = record.map_or(self.produced, |it| it.be32(0));
        }
        if self.has_overrun {
            return Ok(());
        }
        if is_full(self) {
            self.has_overrun = true;
            (self.description.failures).post_asynchronous(self.description.handle, CQ_ERROR);
            return Err("a completion queue has overrun");
        }
        let address = ring + u64::from(self.produced % entries) * ENTRY as u64;
        let last = (kind as u8) << 4 | u8::from(self.produced & entries != 0);
        memory.write(address, &entry[..ENTRY - 1]);
        match &self.shared {
            Some(shared) => {
                self.last_written = Some(Instant::now());
                shared.bytes()[(address - ring) as usize + ENTRY - 1].store(last, Release);
            }
            None => memory.write(address + ENTRY as u64 - 1, &[last]),
        }
        self.produced = self.produced.wrapping_add(1);
        self.notify();
        Ok(())
    }

    /// A request counts only if its sequence number follows the last event. One that names an
    /// index short of ours is answered at once.
    pub(crate) fn arm(&mut self, request: u32) {
        if request >> 28 & 3 == self.events & 3 {
            self.is_armed = true;
            if (request ^ self.produced) & INDEX_MASK != 0 {
                self.notify();
            }
        }
    }

    fn notify(&mut self) {
        if std::mem::take(&mut self.is_armed)
            && let Some(channel) = &self.description.channel
        {
            self.events += 1;
            channel.post_completion(self.description.handle);
        }
    }

    /// How many completion events, and how many others, the program has read.
    pub(crate) fn destroy(self) -> [u32; 2] {
        let it = self.description;
        let unread = it.channel.map_or(0, |file| file.withdraw(it.handle, 8));
        let unread_failures = it.failures.withdraw(it.handle, 16);
        [
            self.events - unread,
            u32::from(self.has_overrun) - unread_failures,
        ]
    }
}
