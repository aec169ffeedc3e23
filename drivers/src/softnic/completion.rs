//! A completion queue's entries, and its one-shot notification.

use std::collections::VecDeque;

use rdma_sys::{ibv_wc_opcode, ibv_wc_status};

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
    /// It overran, and is of no more use.
    pub(super) ruined: bool,
    /// Whether an event has reported that.
    pub(super) ruin_reported: bool,
    /// The address of its `ibv_cq`, and that of its `ibv_comp_channel` or zero.
    pub(super) address: usize,
    pub(super) channel: usize,
    pub(super) armed: bool,
    /// A completion has come since it was armed, and the event has not been read.
    pub(super) fired: bool,
    pub(super) unacknowledged: u32,
}

impl CompletionQueue {
    pub(super) fn new(capacity: usize, channel: usize) -> Self {
        Self {
            entries: VecDeque::with_capacity(capacity),
            capacity,
            ruined: false,
            ruin_reported: false,
            address: 0,
            channel,
            armed: false,
            fired: false,
            unacknowledged: 0,
        }
    }

    #[inline]
    pub(super) fn push(&mut self, completion: Completion) {
        self.ruined |= self.room() == 0;
        if !self.ruined {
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
