//! The round-trip time, and the retransmission timeout that follows from it (RFC 6298).

use crate::time::{Instant, MILLISECOND, Nanos, SECOND};

pub(crate) const INITIAL_TIMEOUT: Nanos = SECOND;
pub(crate) const MAX_TIMEOUT: Nanos = 120 * SECOND;
/// What [`total_timeout`] starts from after the handshake, whatever `net.ipv4.tcp_rto_min_us` is.
pub(crate) const NOMINAL_TIMEOUT: Nanos = 200 * MILLISECOND;
/// `net.ipv4.tcp_min_rtt_wlen`
const MINIMUM_LIFETIME: Nanos = 300 * SECOND;

pub(crate) struct Rtt {
    /// Zero until the first sample.
    smoothed: Nanos,
    variance: Nanos,
    minimum: Nanos,
    minimum_expires: Instant,
    /// As on Linux, this bounds the allowance for variance rather than the whole timeout.
    floor: Nanos,
}

impl Rtt {
    pub(super) fn new(floor: Nanos) -> Self {
        Self {
            smoothed: 0,
            variance: 0,
            minimum: 0,
            minimum_expires: Instant::default(),
            floor,
        }
    }

    #[inline]
    pub(crate) fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    #[inline]
    pub(crate) fn variance(&self) -> Nanos {
        self.variance
    }

    #[inline]
    pub(crate) fn minimum(&self) -> Nanos {
        self.minimum
    }

    #[inline]
    pub(crate) fn floor(&self) -> Nanos {
        self.floor
    }

    #[inline]
    pub(super) fn sample(&mut self, now: Instant, rtt: Nanos) {
        let rtt = rtt.clamp(1, MAX_TIMEOUT);
        if self.smoothed == 0 {
            (self.smoothed, self.variance) = (rtt, rtt / 2);
        } else {
            self.variance = (3 * self.variance + self.smoothed.abs_diff(rtt)) / 4;
            self.smoothed = (7 * self.smoothed + rtt) / 8;
        }
        if rtt <= self.minimum || now >= self.minimum_expires {
            self.minimum = rtt;
            self.minimum_expires = now.after(MINIMUM_LIFETIME);
        }
    }

    #[inline]
    pub(crate) fn timeout(&self) -> Nanos {
        match self.smoothed {
            0 => INITIAL_TIMEOUT,
            smoothed => (smoothed + self.floor.max(4 * self.variance)).min(MAX_TIMEOUT),
        }
    }
}

/// `timeout`, doubled `times` times.
#[inline]
pub(crate) fn back_off(timeout: Nanos, times: u8) -> Nanos {
    (timeout.min(MAX_TIMEOUT) << times.min(24)).min(MAX_TIMEOUT)
}

/// How long `retries` retransmissions take to go unanswered, starting from `timeout`. Linux turns
/// its limits on retries into limits on time in this way.
pub(crate) fn total_timeout(timeout: Nanos, retries: u8) -> Nanos {
    (0..=retries).map(|times| back_off(timeout, times)).sum()
}
