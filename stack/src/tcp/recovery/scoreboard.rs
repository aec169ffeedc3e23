//! Every segment in flight, what the peer has said about it, and which are lost (RACK, RFC 8985).
//!
//! Cursors and a queue of retransmissions keep the work for one ACK independent of the flight.

use crate::tcp::seq::{Block, Seq};
use crate::time::{Instant, Nanos};
use std::collections::VecDeque;

const SMALL_FLIGHT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    InFlight,
    Sacked,
    /// Waiting to be sent again.
    Lost,
}

#[derive(Clone, Copy, Debug)]
struct Sent {
    block: Block,
    at: Instant,
    /// Orders transmissions, many of which share an instant.
    serial: u64,
    state: State,
    retransmitted: bool,
}

/// What one ACK delivered.
#[derive(Default)]
pub(super) struct Delivery {
    pub(super) segments: u32,
    /// When the oldest of them that was sent only once left (Karn's rule).
    pub(super) sent_at: Option<Instant>,
    /// When the latest retransmission among them left.
    pub(super) resent_at: Option<Instant>,
}

pub(super) struct Scoreboard {
    segments: VecDeque<Sent>,
    sacked: u32,
    lost: u32,
    serial: u64,
    /// No segment before this index is in flight for the first time.
    first_original: usize,
    /// No segment before this index is lost.
    first_lost: usize,
    /// The start and serial of each retransmission that may be in flight, oldest first.
    retransmissions: VecDeque<(Seq, u64)>,
    /// Blocks already marked, which the peer goes on repeating.
    known_blocks: [Option<Block>; 4],
    /// The serial and round-trip time of the latest transmission known to have arrived.
    latest: (u64, Nanos),
    highest_delivered: Seq,
    pub(super) reordering_seen: bool,
}

impl Scoreboard {
    pub(super) fn new(next: Seq) -> Self {
        Self {
            segments: VecDeque::with_capacity(SMALL_FLIGHT),
            sacked: 0,
            lost: 0,
            serial: 0,
            first_original: 0,
            first_lost: 0,
            retransmissions: VecDeque::new(),
            known_blocks: [None; 4],
            latest: (0, 0),
            highest_delivered: next,
            reordering_seen: false,
        }
    }

    #[inline]
    pub(super) fn outstanding(&self) -> u32 {
        self.segments.len() as u32
    }

    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.outstanding() - self.sacked - self.lost
    }

    #[inline]
    pub(super) fn sacked(&self) -> u32 {
        self.sacked
    }

    #[inline]
    pub(super) fn lost(&self) -> u32 {
        self.lost
    }

    pub(super) fn visit(&self, visit: crate::footprint::Visit) {
        crate::footprint::queue(&self.segments, visit);
    }

    pub(super) fn retransmissions_in_flight(&self) -> u32 {
        let is_resent = |sent: &&Sent| sent.retransmitted && sent.state == State::InFlight;
        self.segments.iter().filter(is_resent).count() as u32
    }

    /// Whether something has arrived that was sent after a segment still in flight.
    #[inline]
    pub(super) fn is_disordered(&self) -> bool {
        let overtaken = |sent: &Sent| sent.serial < self.latest.0;
        self.sacked > 0
            || !self.retransmissions.is_empty()
            || self.segments.front().is_some_and(overtaken)
    }

    #[inline]
    pub(super) fn push(&mut self, now: Instant, block: Block) {
        self.serial += 1;
        self.segments.push_back(Sent {
            block,
            at: now,
            serial: self.serial,
            state: State::InFlight,
            retransmitted: false,
        });
    }

    /// Drops everything before `ack`.
    #[inline(always)]
    pub(super) fn acknowledge(
        &mut self,
        now: Instant,
        ack: Seq,
        min_rtt: Nanos,
        delivery: &mut Delivery,
    ) {
        // In a conversation, the whole flight is nearly always one segment that arrived first time.
        if self.segments.len() == 1
            && let Some(
                &sent @ Sent {
                    state: State::InFlight,
                    retransmitted: false,
                    ..
                },
            ) = self.segments.front()
            && sent.block.end == ack
        {
            self.segments.clear();
            self.retransmissions.clear();
            (self.first_original, self.first_lost) = (0, 0);
            (self.latest, self.highest_delivered) = ((sent.serial, now.since(sent.at)), ack);
            (delivery.segments, delivery.sent_at) = (1, Some(sent.at));
        } else {
            self.acknowledge_each(now, ack, min_rtt, delivery);
        }
    }

    #[inline(never)]
    fn acknowledge_each(
        &mut self,
        now: Instant,
        ack: Seq,
        min_rtt: Nanos,
        delivery: &mut Delivery,
    ) {
        while let Some(front) = self.segments.front_mut() {
            if front.block.end > ack {
                front.block.start = front.block.start.later(ack);
                return;
            }
            let sent = *front;
            self.segments.pop_front();
            self.first_original = self.first_original.saturating_sub(1);
            self.first_lost = self.first_lost.saturating_sub(1);
            match sent.state {
                State::Sacked => self.sacked -= 1,
                _ => self.deliver(now, &sent, min_rtt, delivery),
            }
        }
        self.retransmissions.clear();
    }

    /// Marks the segments that `block` covers.
    pub(super) fn sack(
        &mut self,
        now: Instant,
        block: Block,
        min_rtt: Nanos,
        delivery: &mut Delivery,
    ) {
        if self.sacked == 0 {
            self.known_blocks = [None; 4];
        }
        let news = self.remember(block);
        let mut index = self.index_of(news);
        while let Some(sent) = self.segments.get(index).copied()
            && sent.block.end <= block.end
        {
            if sent.state != State::Sacked && sent.block.start >= block.start {
                self.deliver(now, &sent, min_rtt, delivery);
                self.segments[index].state = State::Sacked;
                self.sacked += 1;
            }
            index += 1;
        }
    }

    /// Notes `block`, and says where the part of it starts that may be news.
    fn remember(&mut self, block: Block) -> Seq {
        let same_start = |known: &Option<Block>| known.is_some_and(|it| it.start == block.start);
        let slot = self.known_blocks.iter().position(same_start);
        let last = slot.unwrap_or(self.known_blocks.len() - 1);
        self.known_blocks[..=last].rotate_right(1);
        let known = self.known_blocks[0].replace(block);
        slot.and(known).map_or(block.start, |known| known.end)
    }

    /// The index of the segment that holds `seq`, or of the first one after it.
    fn index_of(&self, seq: Seq) -> usize {
        self.segments.partition_point(|sent| sent.block.end <= seq)
    }

    /// RFC 8985, section 6.2, steps 2 and 3.
    #[inline]
    fn deliver(&mut self, now: Instant, sent: &Sent, min_rtt: Nanos, delivery: &mut Delivery) {
        let rtt = now.since(sent.at);
        self.lost -= u32::from(sent.state == State::Lost);
        delivery.segments += 1;
        if sent.retransmitted {
            delivery.resent_at = delivery.resent_at.max(Some(sent.at));
        } else {
            delivery.sent_at.get_or_insert(sent.at);
            self.reordering_seen |= sent.block.end < self.highest_delivered;
        }
        self.highest_delivered = self.highest_delivered.later(sent.block.end);
        // An answer that comes too soon is for an earlier transmission.
        if sent.serial > self.latest.0 && (!sent.retransmitted || rtt >= min_rtt) {
            self.latest = (sent.serial, rtt);
        }
    }

    /// Marks as lost what was overtaken more than `allowance` ago, and says when to look again.
    pub(super) fn detect_losses(&mut self, now: Instant, allowance: Nanos) -> Instant {
        let mut deadline = Instant::NEVER;
        while let Some(sent) = self.segments.get(self.first_original) {
            let is_original = sent.state == State::InFlight && !sent.retransmitted;
            if is_original && !self.judge(now, self.first_original, allowance, &mut deadline) {
                break;
            }
            self.first_original += 1;
        }
        while let Some(&(start, serial)) = self.retransmissions.front() {
            let index = self.index_of(start);
            let is_current = |sent: &Sent| sent.serial == serial && sent.state == State::InFlight;
            if self.segments.get(index).is_some_and(is_current)
                && !self.judge(now, index, allowance, &mut deadline)
            {
                break;
            }
            self.retransmissions.pop_front();
        }
        deadline
    }

    /// Marks one segment if it is lost, or brings `deadline` forward to when it will be.
    fn judge(
        &mut self,
        now: Instant,
        index: usize,
        allowance: Nanos,
        deadline: &mut Instant,
    ) -> bool {
        let (sent, (latest, rtt)) = (self.segments[index], self.latest);
        if sent.serial >= latest {
            return false;
        }
        let due = sent.at.after(rtt + allowance);
        if due > now {
            *deadline = due.min(*deadline);
            return false;
        }
        self.mark_lost(index);
        true
    }

    fn mark_lost(&mut self, index: usize) {
        if let Some(sent) = self.segments.get_mut(index)
            && sent.state == State::InFlight
        {
            sent.state = State::Lost;
            self.lost += 1;
            self.first_lost = self.first_lost.min(index);
        }
    }

    pub(super) fn mark_first_lost(&mut self) {
        self.mark_lost(0);
    }

    pub(super) fn mark_last_lost(&mut self) {
        let in_flight = |sent: &Sent| sent.state == State::InFlight;
        if let Some(index) = self.segments.iter().rposition(in_flight) {
            self.mark_lost(index);
        }
    }

    pub(super) fn mark_lost_if(&mut self, is_lost: impl Fn(Block) -> bool) {
        for index in 0..self.segments.len() {
            if is_lost(self.segments[index].block) {
                self.mark_lost(index);
            }
        }
    }

    /// Whether the peer is waiting for a segment that it once reported (RFC 2018, section 8).
    #[inline]
    pub(super) fn has_reneged(&self) -> bool {
        matches!(self.segments.front(), Some(sent) if sent.state == State::Sacked)
    }

    /// Forgets the SACKs if the peer has reneged.
    pub(super) fn check_reneging(&mut self) {
        if self.has_reneged() {
            self.restore(|sent| sent.state == State::Sacked);
            self.sacked = 0;
        }
    }

    /// Counts segments as in flight again that were marked lost but not yet retransmitted.
    pub(super) fn unmark_losses(&mut self) {
        self.lost -= self.restore(|sent| sent.state == State::Lost && !sent.retransmitted);
    }

    fn restore(&mut self, applies: impl Fn(&Sent) -> bool) -> u32 {
        self.first_original = 0;
        let chosen = self.segments.iter_mut().filter(|sent| applies(sent));
        chosen.map(|sent| sent.state = State::InFlight).count() as u32
    }

    /// The first lost segment.
    pub(super) fn next_lost(&mut self) -> Option<Block> {
        while self.lost > 0 {
            let sent = self.segments.get(self.first_lost)?;
            if sent.state == State::Lost {
                return Some(sent.block);
            }
            self.first_lost += 1;
        }
        None
    }

    /// Records that [`Self::next_lost`] was sent again, as far as `end`.
    ///
    /// Only [`Self::detect_losses`] shortens the queue of retransmissions, and that needs `sack`.
    pub(super) fn resend(&mut self, now: Instant, end: Seq, sack: bool) {
        let index = self.first_lost;
        let mut rest = self.segments[index];
        self.serial += 1;
        if sack {
            self.retransmissions.push_back((end - 1, self.serial));
        }
        self.segments[index] = Sent {
            block: Block { end, ..rest.block },
            at: now,
            serial: self.serial,
            state: State::InFlight,
            retransmitted: true,
        };
        if end == rest.block.end {
            self.lost -= 1;
        } else {
            rest.block.start = end;
            self.segments.insert(index + 1, rest);
        }
    }

    pub(super) fn is_large(&self) -> bool {
        self.segments.capacity() > SMALL_FLIGHT || self.retransmissions.capacity() > 0
    }

    pub(super) fn shrink(&mut self) {
        self.segments.shrink_to(SMALL_FLIGHT);
        self.retransmissions.shrink_to_fit();
    }
}
