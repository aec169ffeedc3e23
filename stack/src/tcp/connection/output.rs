//! Decides what leaves, and writes it to the wire.

use super::{Actions, Connection, roomy};
use crate::tcp::Shared;
use crate::tcp::error::TcpError;
use crate::tcp::header::{Header, OptionBytes};
use crate::tcp::machine::Capacity;
use crate::tcp::segment::Flags;
use crate::tcp::seq::{Block, Seq};
use crate::time::Instant;
use crate::wire::{Busy, Path, Wire};

/// A segment that has not been sent before.
#[derive(Clone, Copy)]
pub(super) struct Fresh {
    pub(super) length: usize,
    pub(super) fin: bool,
}

impl Connection {
    #[inline]
    pub(in crate::tcp) fn has_output(&mut self) -> bool {
        self.acks.is_due()
            || !self.actions.is_empty()
            || (self.outbox.has_pending() || self.recovery.has_losses()) && self.has_data_output()
    }

    fn has_data_output(&mut self) -> bool {
        !self.has_ended()
            && self.recovery.may_send()
            && match self.recovery.has_losses() {
                true => self.next_lost().is_some(),
                false => self.next_fresh().is_some(),
            }
    }

    pub(in crate::tcp) fn transmit(
        &mut self,
        now: Instant,
        wire: &mut impl Wire,
        shared: &mut Shared,
    ) -> Result<(), Busy> {
        let path = wire.path(&mut self.envelope.route);
        self.note_mtu(now, path.mtu);
        self.envelope.prepare(path, self.size.mtu);
        if !self.actions.is_empty() {
            self.run_actions(now, wire, path, shared)?;
        }
        // Data has no room for SACK blocks, and does not count as a duplicate ACK.
        while self.acks.is_due() && (!self.sacks.is_empty() || self.acks.has_duplicates()) {
            self.send_ack(now, wire, path, shared)?;
        }
        while self.recovery.may_send() && !self.has_ended() {
            if self.recovery.has_losses() {
                let Some(block) = self.next_lost() else { break };
                self.resend(now, block, wire, path, shared)?;
            } else {
                let Some(fresh) = self.next_fresh() else {
                    break;
                };
                if self.outbox.unsent == fresh.length
                    || !self.send_burst(now, wire, path, shared)?
                {
                    self.send_fresh(now, fresh, wire, path, shared)?;
                }
            }
        }
        if self.acks.is_due() {
            self.send_ack(now, wire, path, shared)?;
        }
        Ok(())
    }

    #[cold]
    fn run_actions(
        &mut self,
        now: Instant,
        wire: &mut impl Wire,
        path: Path,
        shared: &mut Shared,
    ) -> Result<(), Busy> {
        self.actions -= Actions::READ_PATH;
        for action in self.actions {
            if action == Actions::SYN {
                self.send_syn(now, wire, path, &shared.config)?;
                self.count_segment(shared);
            } else {
                // An old sequence number makes the peer answer (RFC 1122, section 4.2.3.6).
                let header = match action {
                    Actions::PROBE => {
                        self.header(now, self.machine.unacknowledged() - 1, Flags::ACK)
                    }
                    Actions::CLOSE_WINDOW => Header {
                        window: 0,
                        ..self.header(now, self.bare_seq(), Flags::ACK)
                    },
                    _ => self.header(now, self.bare_seq(), Flags::RST | Flags::ACK),
                };
                self.envelope.send_bare(wire, path, header, &[])?;
                self.count_segment(shared);
                self.note_window(&header);
                shared.counters.resets_sent += u64::from(action == Actions::RESET);
            }
            self.actions -= action;
        }
        Ok(())
    }

    /// The number for a segment without data: one that a shrunken window still admits.
    pub(super) fn bare_seq(&self) -> Seq {
        let (next, window) = (self.machine.send_next(), &self.send_window);
        match next.since(window.end) < 1 << window.shift.unwrap_or(0) {
            true => next,
            false => window.end.later(self.machine.unacknowledged()),
        }
    }

    #[inline]
    pub(super) fn offer(&self) -> usize {
        let storage = match self.machine.has_gaps() {
            true => self.machine.capacity().receive / 8 * 7,
            false => usize::MAX,
        };
        let (next, unread) = (self.machine.receive_next(), self.machine.unread());
        self.receive_window
            .offer(next, unread, storage, self.acks.peer_mss)
    }

    #[inline(always)]
    pub(super) fn header(&self, now: Instant, seq: Seq, flags: Flags) -> Header {
        Header {
            seq,
            ack: self.machine.receive_next(),
            flags,
            window: (self.offer() >> self.receive_window.shift()) as u16,
            timestamps: self.clock.as_ref().map(|clock| clock.stamp(now)),
        }
    }

    #[inline]
    fn note_window(&mut self, header: &Header) {
        let window = usize::from(header.window) << self.receive_window.shift();
        self.receive_window.note_sent(header.ack, window);
    }

    #[inline]
    pub(super) fn count_segment(&mut self, shared: &mut Shared) {
        self.totals.segments_sent = self.totals.segments_sent.wrapping_add(1);
        shared.counters.segments_sent += 1;
    }

    #[inline]
    fn note_sent(&mut self, header: &Header, shared: &mut Shared) {
        self.note_window(header);
        self.acks.on_segment_sent();
        self.count_segment(shared);
    }

    #[inline(never)]
    fn send_ack(
        &mut self,
        now: Instant,
        wire: &mut impl Wire,
        path: Path,
        shared: &mut Shared,
    ) -> Result<(), Busy> {
        let header = self.header(now, self.bare_seq(), Flags::ACK);
        self.sacks
            .duplicate
            .take_if(|_| !shared.config.duplicate_sack);
        let options = OptionBytes::of_sack(self.sacks.iter());
        self.envelope
            .send_bare(wire, path, header, options.as_slice())?;
        self.sacks.duplicate = None;
        self.note_sent(&header, shared);
        Ok(())
    }

    /// How much of the peer's window is unused.
    #[inline]
    pub(super) fn window_room(&self) -> usize {
        self.send_window.end.since(self.machine.send_next())
    }

    /// The same, as far as smoltcp's buffer can hold it.
    #[inline]
    pub(super) fn room_for_fresh(&self) -> usize {
        let window = self.window_room();
        match self.machine.can_resize() {
            true => window,
            false => window.min(self.machine.capacity().send - self.outbox.in_flight()),
        }
    }

    /// The next segment of new data, if the peer's window and Nagle's algorithm let it go.
    #[inline]
    pub(super) fn next_fresh(&self) -> Option<Fresh> {
        let outbox = &self.outbox;
        if !outbox.has_pending() {
            return None;
        }
        let (window, room) = (self.window_room(), self.room_for_fresh());
        let length = outbox.unsent.min(self.size.mss);
        if length > room {
            // RFC 9293, section 3.8.6.2.1: a silly window is filled only after a timeout.
            let is_due = length <= window || outbox.overdue == Some(self.machine.send_next());
            let (length, fin) = (room, false);
            return (is_due && room > 0 && self.recovery.is_idle())
                .then_some(Fresh { length, fin });
        }
        let fin = outbox.fin_pending && length == outbox.unsent && window > length;
        let goes = match length {
            0 => fin,
            _ => length == self.size.mss || !self.holds_short_segment(),
        };
        goes.then_some(Fresh { length, fin })
    }

    /// Corking, and Nagle's algorithm in Minshall's form: only a short segment holds up another.
    #[inline]
    pub(super) fn holds_short_segment(&self) -> bool {
        let (outbox, options) = (&self.outbox, &self.options);
        let is_held =
            options.cork || outbox.more || !options.no_delay && outbox.short_segment.is_some();
        is_held && !outbox.push && !outbox.fin_pending
    }

    #[inline]
    pub(super) fn send_fresh(
        &mut self,
        now: Instant,
        Fresh { length, fin }: Fresh,
        wire: &mut impl Wire,
        path: Path,
        shared: &mut Shared,
    ) -> Result<(), Busy> {
        let offset = self.outbox.in_flight();
        if offset + length > self.machine.capacity().send {
            self.make_send_room(offset + length, shared);
        }
        let is_last = length > 0 && length == self.outbox.unsent;
        // At the end of a burst, PSH tells the peer's GRO to wait for no more.
        let flags = data_flags(is_last || length > self.size.mss, fin);
        let header = self.header(now, self.machine.send_next(), flags);
        self.record_sent(header.seq + length + usize::from(fin));
        let data = self.outbox.bytes.get(offset, length);
        self.envelope.send(wire, path, header, &[], data)?;
        if is_last {
            // Nothing follows it, so it need not wait for the bookkeeping.
            wire.flush();
        }
        self.note_first_transmission(now, &header, Fresh { length, fin }, shared);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn note_first_transmission(
        &mut self,
        now: Instant,
        header: &Header,
        Fresh { length, fin }: Fresh,
        shared: &mut Shared,
    ) {
        let is_sound = self.machine.send(&mut shared.engine, length, fin);
        debug_assert!(is_sound, "smoltcp did not send what it was given");
        self.note_sent(header, shared);
        match is_sound {
            true => self.note_fresh(now, Fresh { length, fin }, shared),
            false => self.fail(TcpError::Reset, shared),
        }
    }

    #[cold]
    fn make_send_room(&mut self, needed: usize, shared: &mut Shared) {
        let capacity = Capacity {
            send: roomy(needed),
            ..self.machine.capacity()
        };
        self.resize(capacity, shared);
    }

    #[inline]
    fn note_fresh(&mut self, now: Instant, Fresh { length, fin }: Fresh, shared: &mut Shared) {
        let (outbox, end) = (&mut self.outbox, self.machine.send_next());
        outbox.unsent -= length;
        outbox.fin_pending &= !fin;
        outbox.push &= outbox.unsent > 0;
        if length < self.size.mss {
            outbox.short_segment = Some(end);
        } else if length > self.size.mss {
            self.note_burst(now, length, shared);
        }
        self.totals.bytes_sent += length as u64;
        self.timers.retry_at = Instant::NEVER;
        self.recovery.on_send(now, end);
        self.acks.on_data_sent(now);
        self.offer_room(shared);
    }

    /// The next segment to send again. The oldest goes even into a closed window, as a probe.
    fn next_lost(&mut self) -> Option<Block> {
        let mut block = self.recovery.next_lost()?;
        let data_end = self.machine.unacknowledged() + self.outbox.in_flight();
        if block.end.earlier(data_end).since(block.start) > self.size.mss {
            block.end = block.start + self.size.mss;
        }
        let is_oldest = block.start == self.machine.unacknowledged();
        (is_oldest || block.start < self.send_window.end).then_some(block)
    }

    #[inline(never)]
    fn resend(
        &mut self,
        now: Instant,
        block: Block,
        wire: &mut impl Wire,
        path: Path,
        shared: &mut Shared,
    ) -> Result<(), Busy> {
        let offset = block.start.since(self.machine.unacknowledged());
        let rest = self.outbox.in_flight() - offset;
        let length = block.len().min(rest);
        let flags = data_flags(length > 0 && length == rest, block.len() > rest);
        let header = self.header(now, block.start, flags);
        let data = self.outbox.bytes.get(offset, length);
        self.envelope.send(wire, path, header, &[], data)?;
        self.note_sent(&header, shared);
        self.recovery.on_resend(now, block);
        self.totals.bytes_sent += length as u64;
        self.totals.bytes_retransmitted += length as u64;
        self.totals.retransmissions = self.totals.retransmissions.wrapping_add(1);
        shared.counters.retransmissions += 1;
        Ok(())
    }
}

#[inline]
fn data_flags(push: bool, fin: bool) -> Flags {
    let mut flags = Flags::ACK;
    flags.set(Flags::PSH, push);
    flags.set(Flags::FIN, fin);
    flags
}
