//! An episode of loss: how it starts, how the window falls, and how it ends or proves a mistake.

use super::cubic::Cubic;
use super::scoreboard::Delivery;
use super::{Ack, DUPLICATE_THRESHOLD, Recovery};
use crate::tcp::info::CongestionState;
use crate::tcp::seq::{Block, Seq};
use crate::time::{Instant, MILLISECOND, Nanos};

/// How many episodes a widened allowance for reordering lasts (RFC 8985, section 6.2, step 4).
const REORDERING_LIFETIME: u8 = 16;

#[derive(Default)]
pub(super) struct Episode {
    /// It ends when everything that was outstanding at its start is acknowledged.
    span: Block,
    /// The window to go back to if nothing was lost after all.
    before: Option<Cubic>,
    initial_window: u32,
    delivered: u32,
    sent: u32,
    /// When the first retransmission left, until an ACK shows whether it was needed.
    first_retransmission: Option<Instant>,
    retransmissions: u32,
    /// Retransmissions that the peer reports having had already.
    needless: u32,
}

impl Episode {
    #[inline]
    pub(super) fn note_transmission(&mut self) {
        self.sent = self.sent.wrapping_add(1);
    }

    pub(super) fn note_retransmission(&mut self, now: Instant) {
        if self.retransmissions == 0 {
            self.first_retransmission = Some(now);
        }
        self.retransmissions = self.retransmissions.saturating_add(1);
    }
}

impl Recovery {
    #[inline(never)]
    pub(super) fn on_unusual_ack(
        &mut self,
        now: Instant,
        ack: &Ack<'_>,
        advanced: bool,
        delivery: &mut Delivery,
    ) {
        let repeated = self.read_blocks(now, ack, delivery);
        self.measure(now, ack, delivery);
        let mut delivered = delivery.segments;
        if !self.sack {
            delivered = self.count_duplicates(ack, advanced, delivered);
        }
        self.settle_probe(ack, advanced, repeated.is_some());
        if self.was_mistaken(now, ack, advanced, repeated) {
            self.undo();
        }
        let was_recovering = self.state == CongestionState::Recovery;
        if self.state != CongestionState::Open && ack.number >= self.episode.span.end {
            self.end_episode();
        }
        match self.sack {
            true => self.detect_losses(now),
            false => self.infer_loss(advanced),
        }
        match self.state {
            CongestionState::Recovery => self.reduce_window(delivered),
            _ if was_recovering || !advanced => {}
            _ => self.grow(now, delivered),
        }
    }

    /// Marks what was selectively acknowledged, and returns what arrived twice (RFC 2883).
    fn read_blocks(
        &mut self,
        now: Instant,
        ack: &Ack<'_>,
        delivery: &mut Delivery,
    ) -> Option<Block> {
        let mut blocks = ack.blocks.iter();
        let first = blocks.next().filter(|_| self.sack)?;
        let repeated = first.end <= ack.number || blocks.next().is_some_and(|it| it.covers(first));
        let mut sorted = [Block::default(); 4];
        let valid = ack.blocks.iter().filter(|it| self.flight.covers(*it));
        let count = sorted
            .iter_mut()
            .zip(valid)
            .map(|(to, it)| *to = it)
            .count();
        // Out of order, the blocks of one ACK would look like reordering in the network.
        sorted[..count].sort_unstable_by_key(|block| block.start.since(ack.number));
        for &block in &sorted[..count] {
            self.scoreboard
                .sack(now, block, self.rtt.minimum(), delivery);
        }
        repeated.then_some(first)
    }

    /// Returns how many segments the ACK of a peer without SACK newly accounts for.
    fn count_duplicates(&mut self, ack: &Ack<'_>, advanced: bool, acknowledged: u32) -> u32 {
        let most = self.scoreboard.outstanding().saturating_sub(1);
        if !advanced {
            let counts = ack.is_bare && self.duplicates < most;
            self.duplicates += u32::from(counts);
            return counts.into();
        }
        let counted = self.duplicates.min(acknowledged.saturating_sub(1));
        self.duplicates = match self.state {
            CongestionState::Recovery => (self.duplicates - counted).min(most),
            _ => 0,
        };
        acknowledged - counted
    }

    /// NewReno (RFC 6582).
    fn infer_loss(&mut self, advanced: bool) {
        let is_lost = match self.state {
            CongestionState::Open => self.duplicates >= DUPLICATE_THRESHOLD,
            CongestionState::Recovery => advanced,
            CongestionState::Loss => false,
        };
        if is_lost {
            self.scoreboard.mark_first_lost();
            self.start_recovery();
        }
    }

    pub(super) fn detect_losses(&mut self, now: Instant) {
        let lost = self.scoreboard.lost();
        self.reordering_at = self.scoreboard.detect_losses(now, self.allowance());
        if self.scoreboard.lost() > lost {
            self.start_recovery();
        }
    }

    /// How late a segment may be before it counts as lost (RFC 8985, section 6.2, step 4).
    fn allowance(&self) -> Nanos {
        let is_evident =
            self.state != CongestionState::Open || self.scoreboard.sacked() >= DUPLICATE_THRESHOLD;
        if is_evident && !self.scoreboard.reordering_seen {
            return 0;
        }
        (self.rtt.minimum() / 4 * Nanos::from(self.reordering_steps)).min(self.rtt.smoothed())
    }

    fn start_recovery(&mut self) {
        if self.state == CongestionState::Open {
            self.start_episode();
            self.state = CongestionState::Recovery;
        }
    }

    fn start_episode(&mut self) {
        self.episode = Episode {
            span: self.flight,
            before: Some(self.cubic),
            initial_window: self.cubic.window,
            ..Episode::default()
        };
        self.probed = None;
        self.cubic.back_off();
    }

    fn end_episode(&mut self) {
        if self.state == CongestionState::Recovery {
            self.cubic.window = self.cubic.threshold;
        }
        self.state = CongestionState::Open;
        self.duplicates = 0;
        self.reordering_lifetime = self.reordering_lifetime.saturating_sub(1);
        if self.reordering_lifetime == 0 {
            self.reordering_steps = 1;
        }
    }

    /// Proportional rate reduction, with the slow-start bound.
    pub(super) fn reduce_window(&mut self, delivered: u32) {
        if self.state != CongestionState::Recovery {
            return;
        }
        let (in_flight, threshold) = (self.in_flight(), self.cubic.threshold);
        let episode = &mut self.episode;
        episode.delivered = episode.delivered.saturating_add(delivered);
        let allowed = if in_flight > threshold {
            let share = u64::from(episode.delivered) * u64::from(threshold);
            (share.div_ceil(episode.initial_window.into()) as u32).saturating_sub(episode.sent)
        } else {
            let owed = episode.delivered.saturating_sub(episode.sent);
            (owed.max(delivered) + 1).min(threshold - in_flight)
        };
        self.cubic.window = (in_flight + allowed.max(u32::from(episode.sent == 0))).max(1);
    }

    pub(super) fn time_out(&mut self, now: Instant) {
        if self.state == CongestionState::Open {
            self.start_episode();
        }
        self.state = CongestionState::Loss;
        self.episode.span.end = self.flight.end;
        self.cubic.collapse();
        self.scoreboard.check_reneging();
        self.scoreboard.mark_lost_if(|_| true);
        self.duplicates = 0;
        self.timeouts = self.timeouts.saturating_add(1);
        self.reordering_at = Instant::NEVER;
        self.probe_at = Instant::NEVER;
        self.restart_timeout(now);
    }

    /// A probe that repaired a loss is a sign of congestion too (RFC 8985, section 7.4).
    fn settle_probe(&mut self, ack: &Ack<'_>, advanced: bool, repeated: bool) {
        self.reports_duplicates |= repeated;
        let Some(end) = self.probed.filter(|end: &Seq| ack.number >= *end) else {
            return;
        };
        // Most early probes repeat a segment that was not lost. So one counts as a loss only if
        // the peer is known to report duplicates, and has not reported this one.
        let proves_nothing = self.probed_early && !self.reports_duplicates;
        if repeated || proves_nothing || !advanced && ack.is_bare && ack.blocks.is_empty() {
            self.probed = None;
        } else if ack.number > end {
            self.probed = None;
            self.episode.before = None;
            self.cubic.back_off();
            self.cubic.window = self.cubic.threshold;
        }
    }

    /// Whether the peer had everything that we sent again: by its timestamp (RFC 3522) or by its
    /// reports of duplicates (RFC 3708).
    fn was_mistaken(
        &mut self,
        now: Instant,
        ack: &Ack<'_>,
        advanced: bool,
        repeated: Option<Block>,
    ) -> bool {
        let episode = &mut self.episode;
        if episode.before.is_none() {
            return false;
        }
        if repeated.is_some_and(|block| episode.span.touches(block)) {
            episode.needless += 1;
            if episode.needless == episode.retransmissions {
                self.scoreboard.reordering_seen = true;
                self.reordering_steps = self.reordering_steps.saturating_add(1);
                self.reordering_lifetime = REORDERING_LIFETIME;
                return true;
            }
        }
        let first = episode.first_retransmission.take_if(|_| advanced);
        first
            .zip(ack.echo_age)
            .is_some_and(|(first, age)| Nanos::from(age) > now.since(first).div_ceil(MILLISECOND))
    }

    fn undo(&mut self) {
        if let Some(before) = self.episode.before.take() {
            let window = self.cubic.window.max(before.window);
            self.cubic = before;
            self.cubic.window = window;
            self.scoreboard.unmark_losses();
            self.state = CongestionState::Open;
        }
    }
}
