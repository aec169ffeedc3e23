//! Decides what to send again and how much may be in flight: RACK and the tail probe (RFC 8985),
//! the retransmission timeout (RFC 6298) and proportional rate reduction (RFC 6937).

mod cubic;
mod episode;
pub(super) mod rtt;
mod scoreboard;

use super::info::{CongestionState, TcpInfo};
use super::segment::SackBlocks;
use super::seq::{Block, Seq};
use crate::config::Config;
use crate::time::{self, Instant, MILLISECOND, Nanos};
use core::time::Duration;
use cubic::Cubic;
use episode::Episode;
use rtt::Rtt;
use scoreboard::{Delivery, Scoreboard};

const DUPLICATE_THRESHOLD: u32 = 3;
/// Linux sends one probe, and none during recovery, so one more loss costs it a whole timeout.
const MAX_PROBES: u8 = 4;
const PROBE_MARGIN: Nanos = 2 * MILLISECOND;
/// What a peer gets to answer a lone segment in, before an early probe.
const EARLY_MARGIN: Nanos = MILLISECOND;
/// The least that Linux waits for a peer to acknowledge what it seems to have dropped.
const RENEGING_WAIT: Nanos = 10 * MILLISECOND;

/// What a segment from the peer says about ours.
pub(super) struct Ack<'a> {
    pub(super) number: Seq,
    pub(super) blocks: SackBlocks<'a>,
    /// How long ago we sent the timestamp that it echoes, to the millisecond below.
    pub(super) echo_age: Option<u32>,
    /// It carries no data and leaves the window as it was.
    pub(super) is_bare: bool,
}

/// Which timer has fired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    Reordering,
    Probe,
    Timeout,
}

pub(super) struct Recovery {
    rtt: Rtt,
    scoreboard: Scoreboard,
    cubic: Cubic,
    state: CongestionState,
    episode: Episode,
    /// What is outstanding.
    flight: Block,
    sack: bool,
    /// Duplicate ACKs from a peer without SACK, each of which stands for a segment delivered.
    duplicates: u32,
    /// The largest flight of this round trip, and where the round trip ends.
    peak: (u32, Seq),
    /// Quarters of the least round-trip time that a segment may be late.
    reordering_steps: u8,
    /// Episodes of real loss until that falls back to one quarter.
    reordering_lifetime: u8,
    /// The next segment may go even if the congestion window is full.
    exempt: bool,
    /// Tail probes since the last delivery.
    probes: u8,
    /// The end of the flight when a probe repeated a segment, until we learn if that was lost.
    probed: Option<Seq>,
    max_probes: u8,
    early_probes: bool,
    /// The probe in `probed` did not wait for a delayed ACK.
    probed_early: bool,
    /// The peer has been seen to report a duplicate (RFC 2883).
    reports_duplicates: bool,
    /// Timeouts since the last progress.
    timeouts: u8,
    last_sent: Instant,
    slow_start_after_idle: bool,
    reordering_at: Instant,
    probe_at: Instant,
    timeout_at: Instant,
}

impl Recovery {
    pub(super) fn new(now: Instant, next: Seq, config: &Config) -> Self {
        Self {
            rtt: Rtt::new(time::nanos(config.min_retransmission_timeout)),
            scoreboard: crate::config::apart(config.set_apart, || Scoreboard::new(next)),
            cubic: Cubic::new(),
            state: CongestionState::Open,
            episode: Episode::default(),
            flight: Block {
                start: next,
                end: next,
            },
            sack: false,
            duplicates: 0,
            peak: (0, next),
            reordering_steps: 1,
            reordering_lifetime: 0,
            exempt: false,
            probes: 0,
            probed: None,
            max_probes: if config.tail_probes { MAX_PROBES } else { 0 },
            early_probes: config.early_probes,
            probed_early: false,
            reports_duplicates: false,
            timeouts: 0,
            last_sent: now,
            slow_start_after_idle: config.slow_start_after_idle,
            reordering_at: Instant::NEVER,
            probe_at: Instant::NEVER,
            timeout_at: Instant::NEVER,
        }
    }

    #[inline]
    pub(super) fn rtt(&self) -> &Rtt {
        &self.rtt
    }

    #[inline]
    pub(super) fn has_sack(&self) -> bool {
        self.sack
    }

    #[inline]
    pub(super) fn last_sent(&self) -> Instant {
        self.last_sent
    }

    pub(super) fn set_sack(&mut self, sack: bool) {
        self.sack = sack;
    }

    pub(super) fn on_syn_sent(&mut self, now: Instant) {
        self.last_sent = now;
    }

    /// Takes a round-trip time that was measured by a handshake, or in another stack.
    pub(super) fn sample_rtt(&mut self, now: Instant, rtt: Nanos) {
        self.rtt.sample(now, rtt);
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.scoreboard.outstanding() == 0
    }

    /// Whether nothing is outstanding and no probe awaits its outcome.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.is_idle() && self.probed.is_none()
    }

    #[inline]
    pub(super) fn window(&self) -> u32 {
        self.cubic.window
    }

    #[inline]
    fn in_flight(&self) -> u32 {
        self.scoreboard.in_flight().saturating_sub(self.duplicates)
    }

    /// How many more segments the congestion window admits.
    pub(super) fn room(&self) -> u32 {
        self.cubic.window.saturating_sub(self.in_flight())
    }

    /// Whether the congestion window has room for a segment.
    #[inline]
    pub(super) fn may_send(&self) -> bool {
        self.in_flight() < self.cubic.window || self.exempt
    }

    #[inline]
    pub(super) fn has_losses(&self) -> bool {
        self.scoreboard.lost() > 0
    }

    pub(super) fn next_lost(&mut self) -> Option<Block> {
        self.scoreboard.next_lost()
    }

    /// Records a new segment, which ends at `end`.
    #[inline]
    pub(super) fn on_send(&mut self, now: Instant, end: Seq) {
        if self.is_idle() {
            self.resume(now);
        }
        let start = core::mem::replace(&mut self.flight.end, end);
        self.scoreboard.push(now, Block { start, end });
        let outstanding = self.scoreboard.outstanding();
        if outstanding >= self.peak.0 || self.flight.start >= self.peak.1 {
            self.peak = (outstanding, end);
        }
        self.note_transmission(now);
    }

    #[inline]
    fn resume(&mut self, now: Instant) {
        let (idle, timeout) = (now.since(self.last_sent), self.rtt.timeout());
        if idle > timeout && self.slow_start_after_idle {
            self.cubic.decay(idle / timeout);
        }
        self.cubic.skip(now, idle);
        self.timeout_at = now.after(timeout);
    }

    /// Records that [`Self::next_lost`] was sent again, or the start of it.
    pub(super) fn on_resend(&mut self, now: Instant, block: Block) {
        self.scoreboard.resend(now, block.end, self.sack);
        self.episode.note_retransmission(now);
        if block.start == self.flight.start && self.probes == 0 {
            self.restart_timeout(now);
        }
        self.note_transmission(now);
    }

    #[inline]
    fn note_transmission(&mut self, now: Instant) {
        self.last_sent = now;
        self.exempt = false;
        self.episode.note_transmission();
        self.restart_probe(now);
    }

    #[inline]
    fn restart_timeout(&mut self, now: Instant) {
        self.timeout_at = now.after(rtt::back_off(self.rtt.timeout(), self.timeouts));
    }

    /// RFC 8985, section 7.2.
    #[inline]
    fn restart_probe(&mut self, now: Instant) {
        self.probe_at = match self.probe_wait() {
            Some(wait) if self.timeouts == 0 && self.rtt.smoothed() > 0 => now.after(wait),
            _ => Instant::NEVER,
        };
    }

    #[inline]
    fn probe_wait(&self) -> Option<Nanos> {
        let round_trips = 2 * self.rtt.smoothed();
        if self.probes_early() {
            // The smoothed time has the peer's delays in it, which are not to be waited for.
            return Some(round_trips.min(2 * self.rtt.minimum() + EARLY_MARGIN) + EARLY_MARGIN);
        }
        // The peer may hold back its ACK of a lone segment, for 40 ms if it is Linux.
        let (margin, doublings) = match self.is_lone() {
            true => (
                self.rtt.floor() / 4,
                self.probes - u8::from(self.early_probes),
            ),
            false => (PROBE_MARGIN, self.probes),
        };
        (self.sack && self.probes < self.max_probes).then(|| (round_trips + margin) << doublings)
    }

    #[inline]
    fn is_lone(&self) -> bool {
        self.scoreboard.outstanding() == 1 && self.state == CongestionState::Open
    }

    /// Only the first probe is early, so a peer that is merely slow gets one duplicate.
    #[inline]
    fn probes_early(&self) -> bool {
        self.early_probes && self.probes == 0 && self.is_lone()
    }

    /// Takes an ACK whose number lies within what is outstanding.
    #[inline(always)]
    pub(super) fn on_ack(&mut self, now: Instant, ack: &Ack<'_>) {
        let mut delivery = Delivery::default();
        let advanced = ack.number != self.flight.start;
        if advanced {
            self.flight.start = ack.number;
            self.timeouts = 0;
            self.scoreboard
                .acknowledge(now, ack.number, self.rtt.minimum(), &mut delivery);
        }
        let is_plain = advanced
            && ack.blocks.is_empty()
            && self.state == CongestionState::Open
            && self.duplicates == 0
            && self.probed.is_none()
            && !self.scoreboard.is_disordered();
        if is_plain {
            self.measure(now, ack, &delivery);
            self.grow(now, delivery.segments);
        } else {
            self.on_unusual_ack(now, ack, advanced, &mut delivery);
        }
        self.restart_timers(now, advanced, delivery.segments > 0);
    }

    /// Takes an ACK that a later one has overtaken. Its blocks may still be news.
    #[cold]
    pub(super) fn on_old_ack(&mut self, now: Instant, ack: &Ack<'_>) {
        if self.sack && !ack.blocks.is_empty() {
            let mut delivery = Delivery::default();
            self.on_unusual_ack(now, ack, false, &mut delivery);
            self.restart_timers(now, false, delivery.segments > 0);
        }
    }

    #[inline]
    fn measure(&mut self, now: Instant, ack: &Ack<'_>, delivery: &Delivery) {
        match (delivery.sent_at, delivery.resent_at) {
            (_, Some(at)) => self.measure_roughly(now, ack, now.since(at)),
            (Some(at), None) => self.rtt.sample(now, now.since(at)),
            (None, None) => {}
        }
    }

    /// The ACK of a retransmission may be for any transmission, yet a path that has become slow
    /// gives no other kind. It raises the estimate, by a bounded step: an echoed timestamp is far
    /// too old whenever an ACK was lost.
    #[cold]
    fn measure_roughly(&mut self, now: Instant, ack: &Ack<'_>, at_least: Nanos) {
        let was_timed = self.state == CongestionState::Loss || self.probed.is_some();
        let at_most = match ack.echo_age {
            Some(age) if ack.blocks.is_empty() => Nanos::from(age.saturating_sub(1)) * MILLISECOND,
            None if was_timed && self.is_idle() => Nanos::MAX,
            _ => 0,
        };
        let rtt = at_most.min(4 * self.rtt.smoothed()).max(at_least);
        if rtt > self.rtt.smoothed() {
            self.rtt.sample(now, rtt);
        }
    }

    #[inline]
    fn grow(&mut self, now: Instant, delivered: u32) {
        if self.cubic.is_limiting(self.peak.0) {
            self.cubic.grow(now, delivered, self.rtt.minimum());
        }
    }

    #[inline]
    fn restart_timers(&mut self, now: Instant, advanced: bool, delivered: bool) {
        if self.is_idle() {
            self.probes = 0;
            self.exempt = false;
            self.reordering_at = Instant::NEVER;
            self.probe_at = Instant::NEVER;
            self.timeout_at = Instant::NEVER;
            return;
        }
        if advanced {
            self.restart_timeout(now);
            if self.scoreboard.has_reneged() {
                self.timeout_at = now.after(RENEGING_WAIT.max(self.rtt.smoothed() / 2));
            }
        }
        if delivered {
            self.probes = 0;
            self.restart_probe(now);
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Instant {
        self.reordering_at.min(self.probe_at).min(self.timeout_at)
    }

    /// Acts on a timer that is due. `has_new_data` says that a probe need not repeat anything.
    pub(super) fn on_deadline(&mut self, now: Instant, has_new_data: bool) -> Option<Timer> {
        if self.timeout_at <= now {
            self.time_out(now);
            Some(Timer::Timeout)
        } else if self.reordering_at <= now {
            self.detect_losses(now);
            self.reduce_window(0);
            Some(Timer::Reordering)
        } else if self.probe_at <= now {
            self.probe(now, has_new_data);
            Some(Timer::Probe)
        } else {
            None
        }
    }

    /// RFC 8985, section 7.3.
    fn probe(&mut self, now: Instant, has_new_data: bool) {
        let is_early = self.probes_early();
        // The probes that Linux would not send do not put the timeout off.
        if self.probes == 0 && self.state == CongestionState::Open && !self.scoreboard.has_reneged()
        {
            self.restart_timeout(now);
        }
        self.probes += 1;
        self.probe_at = Instant::NEVER;
        self.exempt = true;
        if !has_new_data && !self.has_losses() {
            self.scoreboard.mark_last_lost();
            if self.state == CongestionState::Open {
                (self.probed, self.probed_early) = (Some(self.flight.end), is_early);
            }
        }
    }

    /// Sends again, without taking it for congestion, what the path or the peer could not take.
    pub(super) fn resend_if(&mut self, was_refused: impl Fn(Block) -> bool) {
        self.scoreboard.mark_lost_if(was_refused);
    }

    pub(super) fn resend_oldest(&mut self) {
        let oldest = self.flight.start;
        self.resend_if(|block| block.start <= oldest);
        self.exempt = true;
    }

    pub(super) fn timeout_at(&self) -> Instant {
        self.timeout_at
    }

    pub(super) fn visit(&self, visit: crate::footprint::Visit) {
        self.scoreboard.visit(visit);
    }

    pub(super) fn is_large(&self) -> bool {
        self.scoreboard.is_large()
    }

    pub(super) fn shrink(&mut self) {
        self.scoreboard.shrink();
    }

    pub(super) fn describe(&self, info: &mut TcpInfo) {
        let timeout = rtt::back_off(self.rtt.timeout(), self.timeouts);
        info.congestion_state = self.state;
        info.retransmits = self.timeouts;
        info.backoff = self.timeouts;
        info.sack = self.sack;
        info.retransmission_timeout = Duration::from_nanos(timeout);
        info.unacknowledged_segments = self.scoreboard.outstanding();
        info.sacked_segments = self.scoreboard.sacked() + self.duplicates;
        info.retransmitted_segments = self.scoreboard.retransmissions_in_flight();
        info.lost_segments = self.scoreboard.lost() + info.retransmitted_segments;
        info.rtt = Duration::from_nanos(self.rtt.smoothed());
        info.rtt_variance = Duration::from_nanos(self.rtt.variance());
        info.min_rtt = Duration::from_nanos(self.rtt.minimum());
        info.slow_start_threshold = self.cubic.threshold;
        info.congestion_window = self.cubic.window;
    }
}
