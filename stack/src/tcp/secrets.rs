//! Numbers that nobody off the path can guess: initial sequence numbers and SYN cookies.

use super::segment::{MAX_WINDOW_SHIFT, Offer};
use super::seq::Seq;
use crate::flow::{Flow, Keyed, Purpose};
use crate::time::{Instant, Nanos, SECOND};
use core::hash::BuildHasher;

/// A cookie is good in the period that made it and in the next.
const COOKIE_PERIOD: Nanos = 60 * SECOND;
pub(super) const COOKIE_LIFETIME: Nanos = 2 * COOKIE_PERIOD;
/// A cookie's low bits hold the peer's offer: 2 for the MSS, 4 for the shift and 1 for SACK.
const OFFER_MASK: u32 = 0x7f;
const COOKIE_MSS: [u16; 4] = [536, 1220, 1440, 1460];
const NO_SHIFT: u8 = 15;

pub(crate) struct Secrets {
    sequence: Keyed,
    cookie: Keyed,
}

impl Secrets {
    pub(crate) fn new(secret: &[u8; 16]) -> Self {
        Self {
            sequence: Keyed::new(secret, Purpose::Sequence),
            cookie: Keyed::new(secret, Purpose::Cookie),
        }
    }

    /// RFC 6528, with Linux's clock of 64 ns.
    pub(super) fn initial_sequence(&self, now: Instant, flow: &Flow) -> Seq {
        Seq(self.sequence.hash_one(flow) as u32) + (now.as_nanos() / 64) as usize
    }

    /// Hides the clock, yet keeps timestamps rising from one use of a flow to the next.
    pub(super) fn timestamp_offset(&self, flow: &Flow) -> u32 {
        (self.sequence.hash_one(flow) >> 32) as u32
    }

    /// An initial sequence number from which the SYN numbered `seq` can be recovered.
    pub(super) fn cookie(&self, now: Instant, flow: &Flow, seq: Seq, offer: &Offer) -> Seq {
        let mss = COOKIE_MSS.iter().rposition(|&mss| mss <= offer.mss);
        let shift = offer.window_shift.unwrap_or(NO_SHIFT);
        let bits = (mss.unwrap_or(0) as u32) << 5 | u32::from(shift) << 1 | u32::from(offer.sack);
        self.sign(now.as_nanos() / COOKIE_PERIOD, flow, seq, bits)
    }

    /// The offer in `cookie`, but for its timestamp, if we made it lately for that SYN.
    pub(super) fn redeem(&self, now: Instant, flow: &Flow, seq: Seq, cookie: Seq) -> Option<Offer> {
        let (period, bits) = (now.as_nanos() / COOKIE_PERIOD, cookie.0 & OFFER_MASK);
        let periods = [period, period.wrapping_sub(1)];
        let is_ours = |period| self.sign(period, flow, seq, bits) == cookie;
        periods.into_iter().any(is_ours).then(|| Offer {
            mss: COOKIE_MSS[bits as usize >> 5],
            window_shift: Some((bits >> 1) as u8 & 0xf).filter(|&it| it <= MAX_WINDOW_SHIFT),
            sack: bits & 1 == 1,
            timestamp: None,
        })
    }

    fn sign(&self, period: u64, flow: &Flow, seq: Seq, bits: u32) -> Seq {
        Seq(self.cookie.hash_one((flow, period, seq.0, bits)) as u32 & !OFFER_MASK | bits)
    }
}
