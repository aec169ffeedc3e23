//! An established connection answers first and tells smoltcp afterwards.
//!
//! A trip through smoltcp costs as much as all the rest of a small exchange, and for data in order,
//! a plain ACK or a segment of ours, its outcome is known beforehand. So those only move the numbers
//! that [`Machine`] keeps. smoltcp catches up before anything whose outcome is smoltcp's to decide,
//! and when the caller has nothing else to do: at once if such things keep coming, and otherwise
//! once half of the room for being behind is used.

use super::{Engine, Machine};
use crate::tcp::info::TcpState;
use crate::tcp::segment::Flags;
use crate::tcp::seq::Seq;

/// Room for a few small messages. Every connection has this much, so it is kept small.
const MOST_RECEIVED: usize = 512;
/// Bounds the time that catching up takes.
const MOST_SENT: usize = 4096;
const MOST_FORGOTTEN: usize = 4096;
/// For so many lulls after data that only smoltcp could take, it is kept up to date.
const PROMPT_LULLS: u8 = 64;

/// What smoltcp has not been told yet.
pub(super) struct Deferred {
    /// The last acknowledgment that it was given.
    pub(super) acknowledged: Seq,
    sent: usize,
    /// Received bytes before `bytes`, which have been read. smoltcp needs only their number.
    forgotten: usize,
    prompt_lulls: u8,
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
            forgotten: 0,
            prompt_lulls: 0,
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
        if self.read == self.received {
            self.forgotten += self.received;
            (self.read, self.received) = (0, 0);
        }
    }

    pub(super) fn expect_more_for_smoltcp(&mut self) {
        self.prompt_lulls = PROMPT_LULLS;
    }
}

impl Machine {
    /// [`Self::receive_data`] for the next bytes of the stream, if that needs nothing of smoltcp.
    #[inline(always)]
    pub(in crate::tcp) fn receive_if_small(&mut self, ack: Seq, payload: &[u8]) -> bool {
        self.surely_has_room(self.receive_next + payload.len()) && self.defer_receive(ack, payload)
    }

    /// `None` unless there are unread bytes, and smoltcp holds none of them.
    #[inline(always)]
    pub(in crate::tcp) fn read_held(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let held = Some(self.deferred.unread()).filter(|it| !it.is_empty())?;
        let count = held.len().min(buffer.len());
        buffer[..count].copy_from_slice(&held[..count]);
        self.deferred.consume(count);
        self.unread -= count;
        Some(count)
    }

    /// Takes the next bytes of the stream without smoltcp, and says whether it could.
    #[inline(always)]
    pub(super) fn defer_receive(&mut self, ack: Seq, payload: &[u8]) -> bool {
        let deferred = &mut self.deferred;
        let is_plain = self.state == TcpState::Established
            && !self.has_gaps
            && deferred.forgotten <= MOST_FORGOTTEN - MOST_RECEIVED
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

    /// For when the caller has nothing else to do.
    #[inline]
    pub(in crate::tcp) fn use_lull(&mut self, engine: &mut Engine) {
        let (deferred, capacity) = (&mut self.deferred, self.capacity);
        let is_prompt = deferred.prompt_lulls > 0;
        deferred.prompt_lulls = deferred.prompt_lulls.saturating_sub(1);
        let is_far_behind = deferred.sent > capacity.send.min(MOST_SENT) / 2
            || self.send_next.since(deferred.acknowledged) > capacity.send / 2
            || deferred.forgotten > MOST_FORGOTTEN / 2
            || deferred.received > MOST_RECEIVED / 2;
        if is_prompt || is_far_behind || self.has_stale_edge() {
            self.catch_up(engine);
            if self.has_stale_edge() {
                self.announce_window(engine);
            }
        }
    }

    /// Whether smoltcp could announce a window of twice the size.
    #[inline]
    fn has_stale_edge(&self) -> bool {
        self.edge.since(self.receive_next) < self.capacity.receive / 2
            && self.unread == 0
            && !self.has_gaps
            && self.state == TcpState::Established
    }

    /// Brings smoltcp up to date.
    #[inline]
    pub(in crate::tcp) fn catch_up(&mut self, engine: &mut Engine) {
        let deferred = &self.deferred;
        let is_behind = deferred.sent + deferred.received + deferred.forgotten > 0
            || deferred.acknowledged != self.unacknowledged;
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
        if self.deferred.received + self.deferred.forgotten > 0 {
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
        static FORGOTTEN: [u8; MOST_FORGOTTEN] = [0; MOST_FORGOTTEN];
        let (bytes, deferred) = (self.deferred.bytes, &mut self.deferred);
        let payload = &bytes[..core::mem::take(&mut deferred.received)];
        let forgotten = &FORGOTTEN[..core::mem::take(&mut deferred.forgotten)];
        let mut read = forgotten.len() + core::mem::take(&mut deferred.read);
        // The data carries the acknowledgment.
        deferred.acknowledged = self.unacknowledged;
        self.receive_next = self.receive_next - (forgotten.len() + payload.len());
        self.unread = 0;
        self.replay_received(engine, forgotten);
        self.replay_received(engine, payload);
        self.read(|run| {
            let dropped = run.len().min(read);
            read -= dropped;
            dropped
        });
    }
}
