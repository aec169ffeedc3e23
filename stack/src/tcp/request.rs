//! A connection that a peer has asked for and not yet confirmed. It has no socket and no buffers.

use super::Shared;
use super::header::{Envelope, Header};
use super::options::TcpOptions;
use super::recovery::rtt::{self, INITIAL_TIMEOUT};
use super::replies::{Reply, Throttle};
use super::segment::{Flags, Offer, Segment};
use super::seq::Seq;
use super::timestamps::TimestampClock;
use super::window::ReceiveWindow;
use crate::arena::Key;
use crate::time::{self, Instant, Nanos};

/// The part of a SYN that outlives it.
#[derive(Clone, Copy)]
pub(super) struct Syn {
    pub(super) seq: Seq,
    pub(super) offer: Offer,
    pub(super) interface: u32,
}

/// What a request passes on to its connection.
pub(super) struct Handshake {
    pub(super) listener: Key,
    pub(super) envelope: Envelope,
    pub(super) syn: Syn,
    /// Our initial sequence number.
    pub(super) initial: Seq,
    pub(super) window: ReceiveWindow,
    pub(super) clock: Option<TimestampClock>,
    pub(super) max_segment: u16,
    /// Known once the only SYN-ACK is acknowledged, or the timestamp of any is echoed.
    pub(super) rtt: Option<Nanos>,
}

pub(super) struct Request {
    handshake: Handshake,
    /// When the SYN-ACK left, if there has been just one.
    answered: Option<Instant>,
    retransmissions: u8,
    max_retransmissions: u8,
    /// `TCP_DEFER_ACCEPT`: until then only data completes the connection.
    deferred_until: Instant,
    acknowledged: bool,
    throttle: Throttle,
}

/// What a segment means for a request.
pub(super) enum Verdict {
    Wait,
    Confirmed,
    Withdrawn,
    /// It acknowledges something that we never sent.
    Stray,
    Unacceptable,
}

impl Request {
    pub(super) fn new(
        now: Instant,
        (listener, options): (Key, &TcpOptions),
        segment: &Segment<'_>,
        syn: Syn,
        initial: Seq,
        shared: &Shared,
    ) -> Self {
        let (flow, config) = (&segment.flow, &shared.config);
        let mut window = ReceiveWindow::new(options, config);
        window.start(now, syn.seq + 1, syn.offer.window_shift.is_some());
        let clock =
            |recent| TimestampClock::new(now, shared.secrets.timestamp_offset(flow), recent);
        let handshake = Handshake {
            listener,
            envelope: Envelope::new(flow, syn.interface, options, config),
            syn,
            initial,
            window,
            clock: syn.offer.timestamp.map(clock),
            max_segment: options.max_segment.unwrap_or(u16::MAX),
            rtt: None,
        };
        Self {
            handshake,
            answered: segment.is_opening().then_some(now),
            retransmissions: 0,
            max_retransmissions: options.syn_retries.unwrap_or(config.syn_ack_retries),
            deferred_until: now.after(options.defer_accept.map_or(0, time::nanos)),
            acknowledged: false,
            throttle: Throttle::default(),
        }
    }

    pub(super) fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    pub(super) fn syn_ack(&self, now: Instant) -> Reply {
        Reply {
            envelope: self.handshake.envelope,
            header: Header {
                seq: self.handshake.initial,
                ack: self.handshake.syn.seq + 1,
                flags: Flags::SYN | Flags::ACK,
                window: self.handshake.window.initial(),
                timestamps: self.handshake.clock.map(|clock| clock.stamp(now)),
            },
            offer: Some(Offer {
                mss: self.handshake.max_segment,
                window_shift: self
                    .handshake
                    .syn
                    .offer
                    .window_shift
                    .map(|_| self.handshake.window.shift()),
                ..self.handshake.syn.offer
            }),
        }
    }

    fn challenge(&self, now: Instant) -> Reply {
        let mut reply = self.syn_ack(now);
        reply.header.seq += 1;
        reply.header.flags = Flags::ACK;
        reply.header.window >>= self.handshake.window.shift();
        reply.offer = None;
        reply
    }

    pub(super) fn handle_segment(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Verdict {
        let next = self.handshake.syn.seq + 1;
        if segment.has(Flags::RST) {
            return match segment.seq == next {
                true => Verdict::Withdrawn,
                false => Verdict::Unacceptable,
            };
        }
        if segment.is_opening() && segment.seq == self.handshake.syn.seq {
            self.repeat(now, segment, shared);
            return Verdict::Wait;
        }
        if segment.has(Flags::ACK) && segment.ack != self.handshake.initial + 1 {
            return Verdict::Stray;
        }
        let in_window = segment.seq.is_within(next, self.handshake.window.edge());
        if !in_window || segment.flags & (Flags::SYN | Flags::ACK) != Flags::ACK {
            if self.throttle.admits(now, segment) {
                shared.reply(self.challenge(now));
            }
            return Verdict::Unacceptable;
        }
        self.acknowledged = true;
        self.measure(now, segment);
        match now < self.deferred_until && segment.end() == next {
            true => Verdict::Wait,
            false => Verdict::Confirmed,
        }
    }

    /// Takes the round-trip time from the first ACK. Without one, a loss would cost a second.
    pub(super) fn measure(&mut self, now: Instant, ack: &Segment<'_>) {
        self.handshake.rtt = self.handshake.rtt.or_else(|| match self.answered {
            Some(at) => Some(now.since(at)),
            None => self.handshake.clock?.round_trip(now, ack.timestamps),
        });
    }

    fn repeat(&mut self, now: Instant, syn: &Segment<'_>, shared: &mut Shared) {
        if let Some((clock, timestamps)) = self.handshake.clock.as_mut().zip(syn.timestamps)
            && clock.is_newer(timestamps.value)
        {
            clock.record(now, timestamps.value);
        }
        if self.throttle.admits(now, syn) {
            self.retransmit(now, shared);
        }
    }

    fn retransmit(&mut self, now: Instant, shared: &mut Shared) {
        self.answered = None;
        shared.counters.retransmissions += 1;
        shared.reply(self.syn_ack(now));
    }

    /// Says whether the peer has answered already, and so needs another SYN-ACK to answer again.
    pub(super) fn stop_deferring(&mut self) -> bool {
        self.deferred_until = Instant::default();
        self.acknowledged
    }

    /// Says when to call again, or `None` to give up.
    pub(super) fn handle_timeout(&mut self, now: Instant, shared: &mut Shared) -> Option<Instant> {
        if self.acknowledged && now < self.deferred_until {
            return Some(self.deferred_until);
        }
        if self.retransmissions >= self.max_retransmissions {
            return None;
        }
        self.retransmissions += 1;
        self.retransmit(now, shared);
        Some(now.after(rtt::back_off(INITIAL_TIMEOUT, self.retransmissions)))
    }
}
