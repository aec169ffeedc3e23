//! When to acknowledge, by Linux's rules, and which SACK blocks to send.

use crate::tcp::recovery::rtt::Rtt;
use crate::tcp::seq::{Block, Seq};
use crate::time::{Instant, MILLISECOND, Nanos};

pub(super) const ACK_DELAY: Nanos = 40 * MILLISECOND;
/// Segments acknowledged one by one at the start, to speed up the peer's slow start.
const QUICK_ACKS: u8 = 16;
const MAX_DUPLICATES: u8 = 8;

pub(super) struct Acks {
    /// ACKs that must leave now.
    due: u8,
    pub(super) deadline: Instant,
    quick: u8,
    /// The program answers what it reads, so an ACK can wait for the answer.
    pub(super) interactive: bool,
    /// The longest segment seen.
    pub(super) peer_mss: usize,
    pub(super) last_data: Option<Instant>,
}

impl Acks {
    pub(super) fn new() -> Self {
        Self {
            due: 0,
            deadline: Instant::NEVER,
            quick: 0,
            interactive: false,
            peer_mss: 536,
            last_data: None,
        }
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.due > 0
    }

    #[inline]
    pub(super) fn has_duplicates(&self) -> bool {
        self.due > 1
    }

    #[inline]
    pub(super) fn is_delayed(&self) -> bool {
        self.deadline != Instant::NEVER
    }

    #[inline]
    pub(super) fn send_now(&mut self) {
        self.due = self.due.max(1);
    }

    /// A peer without SACK counts duplicate ACKs, so those are not merged.
    pub(super) fn send_duplicate(&mut self) {
        self.due = (self.due + 1).min(MAX_DUPLICATES);
    }

    /// Takes `length` bytes in order, which leave `unacknowledged` in all.
    #[inline]
    pub(super) fn on_data(
        &mut self,
        now: Instant,
        length: usize,
        unacknowledged: usize,
        rtt: &Rtt,
    ) {
        self.peer_mss = self.peer_mss.max(length);
        let last = self.last_data.replace(now);
        if last.is_none_or(|last| now.since(last) > rtt.timeout()) {
            self.quick = QUICK_ACKS;
        }
        if unacknowledged > self.peer_mss || self.quick > 0 && !self.interactive {
            self.send_now();
        }
        // A peer with the same least timeout must not reach it while we wait.
        let delay = (rtt.floor().saturating_sub(MILLISECOND)).clamp(MILLISECOND, ACK_DELAY);
        self.deadline = self.deadline.min(now.after(delay));
    }

    #[inline]
    pub(super) fn on_data_sent(&mut self, now: Instant) {
        self.interactive |= self.last_data.is_some_and(|at| now.since(at) < ACK_DELAY);
    }

    /// Any segment of ours carries an ACK.
    #[inline]
    pub(super) fn on_segment_sent(&mut self) {
        self.quick = self.quick.saturating_sub(self.is_delayed().into());
        self.due = self.due.saturating_sub(1);
        self.deadline = Instant::NEVER;
    }

    /// No answer came in time to carry the ACK.
    pub(super) fn on_deadline(&mut self) {
        self.interactive = false;
        self.deadline = Instant::NEVER;
        self.send_now();
    }

    pub(super) fn cancel(&mut self) {
        (self.due, self.deadline) = (0, Instant::NEVER);
    }
}

/// What we hold beyond a gap, newest first (RFC 2018), and what came twice (RFC 2883).
#[derive(Default)]
pub(super) struct SackReport {
    blocks: [Block; 8],
    count: usize,
    pub(super) duplicate: Option<Block>,
}

impl SackReport {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0 && self.duplicate.is_none()
    }

    /// The first part of `block` that we hold already.
    pub(super) fn overlap(&self, block: Block) -> Option<Block> {
        let common = self.blocks[..self.count].iter().map(|held| Block {
            start: held.start.later(block.start),
            end: held.end.earlier(block.end),
        });
        (common.filter(|it| it.len() > 0)).min_by_key(|it| it.start.since(block.start))
    }

    pub(super) fn add(&mut self, mut new: Block) {
        self.retain(|old| {
            let merges = old.touches(new);
            if merges {
                new.start = new.start.earlier(old.start);
                new.end = new.end.later(old.end);
            }
            !merges
        });
        self.count = (self.count + 1).min(self.blocks.len());
        self.blocks[..self.count].rotate_right(1);
        self.blocks[0] = new;
    }

    /// Forgets what the cumulative ACK now covers.
    pub(super) fn advance(&mut self, next: Seq) {
        self.retain(|block| block.start > next);
    }

    fn retain(&mut self, mut keep: impl FnMut(Block) -> bool) {
        let mut kept = 0;
        for index in 0..self.count {
            if keep(self.blocks[index]) {
                self.blocks[kept] = self.blocks[index];
                kept += 1;
            }
        }
        self.count = kept;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Block> {
        let held = self.blocks[..self.count].iter().copied();
        self.duplicate.into_iter().chain(held)
    }
}
