//! A completion queue's entries, and its one-shot notification.

use std::collections::VecDeque;

use rdma_sys::{ibv_wc_opcode, ibv_wc_status};

pub(super) const MAX_ENTRIES: u32 = (1 << 22) - 1;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Completion {
    pub(super) id: u64,
    pub(super) status: ibv_wc_status::Type,
    pub(super) opcode: ibv_wc_opcode::Type,
    pub(super) length: u32,
    pub(super) flags: u32,
    /// The queue pair's handle.
    pub(super) pair: usize,
    /// For a send, how many had been posted once it was.
    pub(super) sequence: u64,
    /// Seconds and nanoseconds of the system's clock.
    pub(super) time: [u32; 2],
}

impl Completion {
    pub(super) fn nanoseconds(&self) -> u64 {
        let [seconds, nanoseconds] = self.time.map(u64::from);
        seconds * 1_000_000_000 + nanoseconds
    }
}

#[repr(align(128))]
pub(super) struct CompletionQueue {
    entries: VecDeque<Completion>,
    capacity: usize,
    /// It is of no more use.
    has_overrun: bool,
    overrun_is_reported: bool,
    /// The address of its `ibv_cq`, and that of its `ibv_comp_channel` or zero.
    address: usize,
    channel: usize,
    armed: bool,
    /// A completion has come since it was armed, and the event has not been read.
    fired: bool,
    unacknowledged: u32,
}

impl CompletionQueue {
    pub(super) fn new(capacity: usize, address: usize, channel: usize) -> Self {
        Self {
            entries: VecDeque::with_capacity(capacity),
            capacity,
            has_overrun: false,
            overrun_is_reported: false,
            address,
            channel,
            armed: false,
            fired: false,
            unacknowledged: 0,
        }
    }

    #[inline]
    pub(super) fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub(super) fn channel(&self) -> usize {
        self.channel
    }

    #[inline]
    pub(super) fn is_armed(&self) -> bool {
        self.armed
    }

    #[inline]
    pub(super) fn has_fired(&self) -> bool {
        self.fired
    }

    #[inline]
    pub(super) fn has_overrun(&self) -> bool {
        self.has_overrun
    }

    #[cfg(feature = "inject-faults")]
    pub(super) fn overrun(&mut self) {
        self.has_overrun = true;
    }

    /// Says so just once if it has overrun.
    pub(super) fn report_overrun(&mut self) -> bool {
        self.has_overrun && !std::mem::replace(&mut self.overrun_is_reported, true)
    }

    pub(super) fn arm(&mut self) {
        self.armed = true;
    }

    /// An event is for a completion that has fired it, or else for a frame that is waiting.
    pub(super) fn take_event(&mut self) {
        if !std::mem::take(&mut self.fired) {
            self.armed = false;
        }
        self.unacknowledged += 1;
    }

    pub(super) fn acknowledge(&mut self, events: u32) {
        self.unacknowledged = self.unacknowledged.saturating_sub(events);
    }

    pub(super) fn has_unacknowledged_events(&self) -> bool {
        self.unacknowledged > 0
    }

    #[inline]
    pub(super) fn push(&mut self, completion: Completion) {
        self.has_overrun |= self.room() == 0;
        if !self.has_overrun {
            self.entries.push_back(completion);
        }
        self.fired |= std::mem::take(&mut self.armed);
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Completion> {
        self.entries.pop_front()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        self.capacity - self.entries.len()
    }

    /// Removes the completions of a queue pair that is being reset or destroyed.
    pub(super) fn forget(&mut self, pair: usize) {
        self.entries.retain(|completion| completion.pair != pair);
    }
}
