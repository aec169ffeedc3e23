//! Reading, writing and setting options.

use super::Connection;
use crate::config::Config;
use crate::event::Readiness;
use crate::tcp::Shared;
use crate::tcp::error::TcpError;
use crate::tcp::header::Envelope;
use crate::tcp::options::TcpOptions;
use crate::tcp::window::MAX_BUFFER;
use crate::time::Instant;
use crate::vectored;
use crate::wire::{Busy, Wire};
use std::io::{IoSlice, IoSliceMut};

/// What a send buffer may hold, however short memory is.
const ASSURED_SEND_BUFFER: usize = 16_384;
/// What Linux adds to `SO_SNDBUF` for each segment of the congestion window, on Ethernet.
const SEND_BUFFER_PER_SEGMENT: usize = 8704;

/// What `receive` does with the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveMode {
    Consume,
    /// `MSG_PEEK`. With a `skip`, it goes on that far into the stream.
    Peek,
    /// `MSG_TRUNC`: drops up to this many without copying them.
    Discard(usize),
}

impl Connection {
    #[inline]
    pub(crate) fn send(
        &mut self,
        now: Instant,
        (data, skip): (&[IoSlice<'_>], usize),
        more: bool,
        wire: &mut impl Wire,
        shared: &mut Shared,
    ) -> Result<usize, TcpError> {
        if self.send_shut || self.has_ended() {
            return Err(self.report_error(skip).unwrap_or(TcpError::BrokenPipe));
        }
        if self.is_opening() {
            return Err(TcpError::WouldBlock);
        }
        let room = self.send_room();
        let (taken, is_cut) = self.send_up_to(room, now, (data, skip), more, wire, shared);
        if !is_cut {
            return Ok(taken);
        }
        match taken + self.send_rest(now, (data, skip + taken), more, wire, shared) {
            0 => Err(TcpError::WouldBlock),
            taken => Ok(taken),
        }
    }

    /// Takes at most `room` bytes of a write. Says how many, and whether any are left.
    #[inline(always)]
    fn send_up_to(
        &mut self,
        room: usize,
        now: Instant,
        (data, skip): (&[IoSlice<'_>], usize),
        more: bool,
        wire: &mut impl Wire,
        shared: &mut Shared,
    ) -> (usize, bool) {
        let outbox = &mut self.outbox;
        let taken = vectored::gather(data, skip, room, |bytes| outbox.bytes.push(bytes));
        let is_cut = taken == room && vectored::total_length(data) > skip + taken;
        outbox.unsent += taken;
        outbox.more = more && !is_cut;
        // What the wire has no room for waits for the next `transmit`.
        let (Ok(()) | Err(Busy)) = self.transmit(now, wire, shared);
        (taken, is_cut)
    }

    /// Under `TCP_NOTSENT_LOWAT`, what has just left makes room for more of the same write.
    #[inline(never)]
    fn send_rest(
        &mut self,
        now: Instant,
        (data, skip): (&[IoSlice<'_>], usize),
        more: bool,
        wire: &mut impl Wire,
        shared: &mut Shared,
    ) -> usize {
        let mut taken = 0;
        while !self.has_ended()
            && let room @ 1.. = self.send_room()
        {
            let rest = (data, skip + taken);
            let (added, is_cut) = self.send_up_to(room, now, rest, more, wire, shared);
            taken += added;
            if !is_cut {
                return taken;
            }
        }
        self.outbox.awaited.set(true);
        taken
    }

    /// A call that has already moved bytes returns their count, and leaves the error for the next.
    fn report_error(&mut self, moved: usize) -> Option<TcpError> {
        match moved {
            0 => self.error.take(),
            _ => self.error,
        }
    }

    pub(crate) fn take_error(&mut self) -> Option<TcpError> {
        self.error.take().or_else(|| self.soft_error.take())
    }

    #[inline]
    pub(crate) fn send_room(&self) -> usize {
        let outbox = &self.outbox;
        let room = outbox.limit.saturating_sub(outbox.bytes.len());
        match self.options.unsent_low_water {
            None => room,
            Some(limit) => room.min(self.most_unsent(limit).saturating_sub(outbox.unsent)),
        }
    }

    /// Linux checks `TCP_NOTSENT_LOWAT` only when it needs another buffer. One holds whole
    /// segments, up to 64 KiB or half of the peer's largest window.
    #[inline(never)]
    fn most_unsent(&self, low_water: usize) -> usize {
        let segments = (self.send_window.largest / 2).min(64 << 10) / self.size.mss;
        let buffer = segments.max(1) * self.size.mss;
        low_water.max(1).div_ceil(buffer).saturating_mul(buffer)
    }

    #[inline]
    pub(super) fn size_send_buffer(&mut self, config: &Config) {
        let limit = match self.options.send_buffer {
            Some(limit) => limit,
            None if self.is_opening() => config.send_buffer.min(ASSURED_SEND_BUFFER),
            None => {
                let wanted = self.recovery.window() as usize * SEND_BUFFER_PER_SEGMENT;
                match wanted.max(config.send_buffer).min(config.max_send_buffer) {
                    wanted if wanted <= self.outbox.limit => self.outbox.limit,
                    wanted if (config.may_grow)(wanted) => wanted,
                    wanted => self.outbox.limit.max(wanted.min(ASSURED_SEND_BUFFER)),
                }
            }
        };
        self.outbox.limit = limit.clamp(1, MAX_BUFFER);
    }

    /// Wakes a writer that found no room, once there is enough.
    #[inline]
    pub(super) fn offer_room(&mut self, shared: &mut Shared) {
        if self.outbox.awaited.get() && self.is_writable() {
            self.outbox.awaited.set(false);
            self.wake(Readiness::OUT, shared);
        }
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        now: Instant,
        buffers: &mut [IoSliceMut<'_>],
        skip: usize,
        mode: ReceiveMode,
    ) -> Result<usize, TcpError> {
        if self.urgent.is_some() {
            let unread = self.machine.unread();
            let outcome = self.receive_to_mark(buffers, skip, mode);
            self.note_read(now, unread - self.machine.unread());
            return outcome;
        }
        let seen = if mode == ReceiveMode::Peek { skip } else { 0 };
        if self.machine.unread() <= seen {
            return self.explain_emptiness(skip);
        }
        let mut count = 0;
        let count = match mode {
            ReceiveMode::Peek => return Ok(self.peek(buffers, skip)),
            ReceiveMode::Consume => self.machine.read(|bytes| {
                let copied = vectored::scatter(buffers, skip + count, bytes);
                count += copied;
                copied
            }),
            ReceiveMode::Discard(limit) => self.discard(limit),
        };
        self.note_read(now, count);
        Ok(count)
    }

    /// Drops up to `limit` unread bytes, and says how many.
    pub(super) fn discard(&mut self, mut limit: usize) -> usize {
        self.machine.read(|bytes| {
            let dropped = bytes.len().min(limit);
            limit -= dropped;
            dropped
        })
    }

    fn peek(&mut self, buffers: &mut [IoSliceMut<'_>], skip: usize) -> usize {
        let limit = buffers.iter().map(|buffer| buffer.len()).sum();
        self.machine.peek(limit, |bytes| {
            vectored::scatter(buffers, skip, bytes.get(skip..).unwrap_or_default())
        })
    }

    /// The order is Linux's: the end of the stream hides an error that came after it.
    #[inline]
    pub(super) fn explain_emptiness(&mut self, moved: usize) -> Result<usize, TcpError> {
        if self.fin_received {
            Ok(0)
        } else if let Some(error) = self.report_error(moved) {
            Err(error)
        } else if self.receive_shut {
            Ok(0)
        } else if self.has_ended() {
            Err(TcpError::NotConnected)
        } else {
            Err(TcpError::WouldBlock)
        }
    }

    #[inline(always)]
    pub(super) fn note_read(&mut self, now: Instant, count: usize) {
        self.record_unread();
        let rtt = self.recovery.rtt().smoothed();
        self.receive_window.note_read(now, count, rtt);
        // No answer is likely to carry the ACK, and Nagle's algorithm may be holding the peer up.
        let is_drained = self.machine.unread() == 0;
        if is_drained && self.acks.is_delayed() && !self.acks.interactive {
            self.acks.send_now();
        }
        self.announce_room();
    }

    /// Tells the peer if the window can double.
    #[inline]
    fn announce_room(&mut self) {
        let promised = self.receive_window.promised(self.machine.receive_next());
        if 2 * promised <= self.receive_window.space()
            && !self.fin_received
            && !self.has_ended()
            && !self.is_opening()
            && self.offer() >= (2 * promised).max(1)
        {
            self.acks.send_now();
        }
    }

    pub(crate) fn options(&self) -> &TcpOptions {
        &self.options
    }

    pub(crate) fn set_options(&mut self, now: Instant, new: &TcpOptions, shared: &mut Shared) {
        let (was_readable, old) = (self.is_readable(), self.options.clone());
        self.options = new.under(&shared.config);
        self.envelope = Envelope::new(&self.flow(), self.scope, new, &shared.config);
        self.record_settings();
        if new.no_delay && !old.no_delay || old.cork && !new.cork {
            self.push();
        }
        if new.keep_alive && !old.keep_alive {
            self.timers.keep_alive_from = now;
        }
        self.receive_window.configure(new, &shared.config);
        self.size_send_buffer(&shared.config);
        self.announce_room();
        self.offer_room(shared);
        if self.is_readable() && !was_readable {
            self.wake(Readiness::IN | Readiness::PRI, shared);
        }
    }

    pub(crate) fn push(&mut self) {
        self.outbox.more = false;
        self.outbox.push = self.options.no_delay && self.outbox.unsent > 0;
    }

    pub(crate) fn set_quick_ack(&mut self, enabled: bool) {
        self.acks.interactive = !enabled;
        if enabled && self.acks.is_delayed() {
            self.acks.send_now();
        }
    }

    pub(crate) fn is_quick_ack(&self) -> bool {
        !self.acks.interactive
    }
}
