//! An established connection answers first and tells smoltcp afterwards.
//!
//! A trip through smoltcp costs as much as all the rest of a small exchange, and for data in order,
//! a plain ACK or a segment of ours, its outcome is known beforehand. So those only move the numbers
//! that [`Machine`] keeps. smoltcp catches up when the caller has nothing else to do, and before
//! anything whose outcome is smoltcp's to decide.

use super::{Engine, Machine};
use crate::tcp::info::TcpState;
use crate::tcp::segment::Flags;
use crate::tcp::seq::Seq;

/// Room for a few small messages. Every connection has this much, so it is kept small.
const MOST_RECEIVED: usize = 512;
/// Bounds the time that catching up takes.
const MOST_SENT: usize = 4096;

/// What smoltcp has not been told yet.
pub(super) struct Deferred {
    /// The last acknowledgment that it was given.
    pub(super) acknowledged: Seq,
    sent: usize,
    /// How much of `bytes` is filled. While any is, smoltcp holds no received byte.
    received: usize,
    /// How many of those the program has read.
    read: usize,
    bytes: [u8; MOST_RECEIVED],
}

impl Deferred {
    pub(super) fn new(acknowledged: Seq) -> Self {
        Self {
            acknowledged,
            sent: 0,
            received: 0,
            read: 0,
            bytes: [0; MOST_RECEIVED],
        }
    }

    /// If there are any, these are all the unread bytes.
    #[inline]
    pub(super) fn unread(&self) -> &[u8] {
        &self.bytes[self.read..self.received]
    }

    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        self.read += count;
    }
}

impl Machine {
    /// Takes the next bytes of the stream without smoltcp, and says whether it could.
    #[inline]
    pub(super) fn defer_receive(&mut self, ack: Seq, payload: &[u8]) -> bool {
        let deferred = &mut self.deferred;
        let is_plain = self.state == TcpState::Established
            && !self.has_gaps
            && self.unread == deferred.received - deferred.read;
        let place = deferred.received..deferred.received + payload.len();
        let Some(room) = deferred.bytes.get_mut(place).filter(|_| is_plain) else {
            return false;
        };
        room.copy_from_slice(payload);
        deferred.received += payload.len();
        self.receive_next += payload.len();
        self.unread += payload.len();
        self.unacknowledged = ack;
        true
    }

    /// Notes that `length` bytes have left, and says whether smoltcp can do without the news.
    #[inline]
    pub(super) fn defer_send(&mut self, length: usize) -> bool {
        let end = self.send_next + length;
        let can_wait = self.state == TcpState::Established
            && self.deferred.sent < MOST_SENT
            && end.since(self.deferred.acknowledged) <= self.capacity.send;
        if can_wait {
            self.deferred.sent += length;
            self.send_next = end;
        }
        can_wait
    }

    /// Brings smoltcp up to date.
    #[inline]
    pub(in crate::tcp) fn catch_up(&mut self, engine: &mut Engine) {
        let deferred = &self.deferred;
        let is_behind =
            deferred.sent + deferred.received > 0 || deferred.acknowledged != self.unacknowledged;
        // One that was aborted stays behind, with its unread bytes where they are.
        if is_behind && self.state == TcpState::Established {
            self.replay_deferred(engine);
        }
    }

    /// Steps back to where smoltcp is, and goes forward again with it.
    #[inline(never)]
    fn replay_deferred(&mut self, engine: &mut Engine) {
        let (position, ack) = (self.position(), self.unacknowledged);
        let sent = core::mem::take(&mut self.deferred.sent);
        if sent > 0 {
            self.send_next = self.send_next - sent;
            self.send_in_smoltcp(engine, sent, false);
        }
        if self.deferred.received > 0 {
            self.replay_deferred_data(engine);
        } else if self.deferred.acknowledged != ack {
            self.feed(engine, self.receive_next, ack, Flags::ACK, &[]);
        }
        debug_assert_eq!(self.position(), position, "smoltcp has come out elsewhere");
        if self.position() != position {
            self.abort();
        }
    }

    fn replay_deferred_data(&mut self, engine: &mut Engine) {
        let (bytes, deferred) = (self.deferred.bytes, &mut self.deferred);
        let payload = &bytes[..core::mem::take(&mut deferred.received)];
        let mut read = core::mem::take(&mut deferred.read);
        // The data carries the acknowledgment.
        deferred.acknowledged = self.unacknowledged;
        (self.receive_next, self.unread) = (self.receive_next - payload.len(), 0);
        self.replay_received(engine, payload);
        self.read(|run| {
            let dropped = run.len().min(read);
            read -= dropped;
            dropped
        });
    }
}
