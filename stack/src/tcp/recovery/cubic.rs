//! The congestion window, in segments: CUBIC (RFC 9438), Linux's default.

use crate::time::{Instant, Nanos, SECOND};

/// RFC 6928
pub(super) const INITIAL_WINDOW: u32 = 10;
/// What Linux reports before the first loss.
const NO_THRESHOLD: u32 = i32::MAX as u32;
const BETA: f64 = 0.7;
const C: f64 = 0.4;
/// The growth per round trip that matches Reno's throughput (section 4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Clone, Copy)]
pub(crate) struct Cubic {
    pub(crate) window: u32,
    pub(crate) threshold: u32,
    /// The window at the last loss.
    plateau: f64,
    epoch: Option<Epoch>,
}

/// A stretch of congestion avoidance.
#[derive(Clone, Copy)]
struct Epoch {
    start: Instant,
    /// Seconds from the start to the plateau.
    rise: f64,
    reno_window: f64,
    /// Growth that does not yet amount to a segment.
    credit: f64,
}

impl Cubic {
    pub(super) fn new() -> Self {
        Self {
            window: INITIAL_WINDOW,
            threshold: NO_THRESHOLD,
            plateau: 0.0,
            epoch: None,
        }
    }

    /// Whether a flight of `peak` segments shows that the window is what limits the sender.
    #[inline]
    pub(super) fn is_limiting(&self, peak: u32) -> bool {
        match self.window < self.threshold {
            true => self.window < 2 * peak,
            false => self.window <= peak,
        }
    }

    pub(super) fn grow(&mut self, now: Instant, delivered: u32, rtt: Nanos) {
        let slow_start = delivered.min(self.threshold.saturating_sub(self.window));
        self.window += slow_start;
        if delivered > slow_start {
            self.avoid_congestion(now, f64::from(delivered - slow_start), rtt);
        }
    }

    fn avoid_congestion(&mut self, now: Instant, delivered: f64, rtt: Nanos) {
        let window = f64::from(self.window);
        let epoch = self.epoch.get_or_insert_with(|| {
            self.plateau = self.plateau.max(window);
            Epoch {
                start: now,
                rise: ((self.plateau - window) / C).cbrt(),
                reno_window: window,
                credit: 0.0,
            }
        });
        let time = (now.since(epoch.start) + rtt) as f64 / SECOND as f64 - epoch.rise;
        let alpha = if window < self.plateau { ALPHA } else { 1.0 };
        epoch.reno_window += alpha * delivered / window;
        let target = (C * time * time * time + self.plateau).clamp(window, 1.5 * window);
        epoch.credit += (target - window) * delivered / window;
        let whole = epoch.credit as u32;
        epoch.credit -= f64::from(whole);
        self.window = (self.window + whole).max(epoch.reno_window as u32);
    }

    /// Lowers the threshold after a loss. The caller brings the window down to it.
    pub(super) fn back_off(&mut self) {
        let window = f64::from(self.window);
        // Section 4.7: a flow that is losing ground makes room sooner.
        self.plateau = match window < self.plateau {
            true => window * (1.0 + BETA) / 2.0,
            false => window,
        };
        self.threshold = ((window * BETA) as u32).max(2);
        self.epoch = None;
    }

    /// Starts from one segment, after a retransmission timeout.
    pub(super) fn collapse(&mut self) {
        (self.window, self.plateau, self.epoch) = (1, 0.0, None);
    }

    /// Halves the window for each of `timeouts` spent idle (RFC 2861).
    pub(super) fn decay(&mut self, timeouts: u64) {
        self.threshold = self.threshold.max(self.window / 4 * 3);
        let floor = self.window.min(INITIAL_WINDOW);
        self.window = (self.window >> timeouts.min(31)).max(floor);
    }

    /// Keeps time spent idle from counting as time spent probing for bandwidth.
    #[inline]
    pub(super) fn skip(&mut self, now: Instant, idle: Nanos) {
        if let Some(epoch) = &mut self.epoch {
            epoch.start = epoch.start.after(idle).min(now);
        }
    }
}
