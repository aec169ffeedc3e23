//! Segments that belong to no connection: SYN-ACKs, resets, and ACKs from TIME-WAIT.

use super::header::{Envelope, Header};
use super::options::TcpOptions;
use super::segment::{Flags, Offer, Segment};
use super::seq::Seq;
use crate::config::Config;
use crate::counters::{Counters, DropReason};
use crate::time::{Instant, MILLISECOND, Nanos};
use crate::wire::{Busy, Wire};
use std::collections::VecDeque;

const MAX_WAITING: usize = 1024;
/// The room that stays after a burst.
const KEPT: usize = 16;

pub(super) struct Reply {
    pub(super) envelope: Envelope,
    pub(super) header: Header,
    /// For a SYN-ACK. The path may lower its MSS.
    pub(super) offer: Option<Offer>,
}

impl Reply {
    /// The answer to a segment that fits no connection (RFC 9293, section 3.10.7.1).
    pub(super) fn reset(segment: &Segment<'_>, interface: u32, config: &Config) -> Self {
        let (seq, ack, flags) = match segment.has(Flags::ACK) {
            true => (segment.ack, Seq(0), Flags::RST),
            false => (Seq(0), segment.end(), Flags::RST | Flags::ACK),
        };
        Self {
            envelope: Envelope::new(&segment.flow, interface, &TcpOptions::DEFAULT, config),
            header: Header {
                seq,
                ack,
                flags,
                window: 0,
                timestamps: None,
            },
            offer: None,
        }
    }

    fn send(&mut self, wire: &mut impl Wire) -> Result<(), Busy> {
        let path = wire.path(&mut self.envelope.route);
        let Some(mut offer) = self.offer else {
            return self.envelope.send_bare(wire, path, self.header, &[]);
        };
        offer.mss = offer.mss.min(self.envelope.mss(path.mtu));
        self.envelope.send_syn(wire, path, self.header, &offer)
    }
}

#[derive(Default)]
pub(crate) struct Replies(VecDeque<Reply>);

impl Replies {
    pub(super) fn push(&mut self, reply: Reply, counters: &mut Counters) {
        match self.0.len() {
            MAX_WAITING.. => counters.count_drop(DropReason::ReplyQueueFull),
            _ => self.0.push_back(reply),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn transmit(
        &mut self,
        wire: &mut impl Wire,
        counters: &mut Counters,
    ) -> Result<(), Busy> {
        while let Some(reply) = self.0.front_mut() {
            reply.send(wire)?;
            counters.segments_sent += 1;
            counters.resets_sent += u64::from(reply.header.flags.contains(Flags::RST));
            self.0.pop_front();
            if self.0.is_empty() {
                self.0.shrink_to(KEPT);
            }
        }
        Ok(())
    }
}

/// Spaces out the ACKs that answer unacceptable segments, so that two confused ends do not keep
/// each other busy (RFC 5961, section 7). Each flow has its own: a shared one would leak.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Throttle {
    opens: Instant,
}

impl Throttle {
    /// `net.ipv4.tcp_invalid_ratelimit`
    const INTERVAL: Nanos = 500 * MILLISECOND;

    /// Whether to answer `segment`. Data and FINs always get an answer: ACKs do not provoke them.
    pub(super) fn admits(&mut self, now: Instant, segment: &Segment<'_>) -> bool {
        if segment.end() != segment.seq && !segment.has(Flags::SYN | Flags::RST) {
            return true;
        }
        let is_open = now >= self.opens;
        if is_open {
            self.opens = now.after(Self::INTERVAL);
        }
        is_open
    }
}
