//! Takes a segment: checks it (RFC 5961, RFC 7323), trims it, and gives smoltcp what is new.

use super::Connection;
use crate::counters::DropReason;
use crate::event::Readiness;
use crate::tcp::Shared;
use crate::tcp::error::TcpError;
use crate::tcp::info::TcpState;
use crate::tcp::machine::{MAX_PAYLOAD, Placement};
use crate::tcp::recovery::Ack;
use crate::tcp::segment::{Flags, Segment};
use crate::tcp::seq::{Block, Seq};
use crate::time::Instant;

impl Connection {
    #[inline]
    pub(in crate::tcp) fn handle_segment(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        self.totals.segments_received = self.totals.segments_received.wrapping_add(1);
        let state = self.machine.state();
        if state == TcpState::SynSent {
            return self.handle_in_syn_sent(now, segment, shared);
        }
        if state == TcpState::SynReceived && !self.handle_in_syn_received(now, segment, shared)? {
            return Ok(());
        }
        if segment.has(Flags::RST) {
            return self.handle_reset(now, segment, shared);
        }
        if let Err(reason) = self.check(now, segment) {
            self.reject(now, segment);
            return Err(reason);
        }
        self.handle_acceptable(now, segment, shared)
    }

    /// RFC 5961, section 3.2. Like Linux, this also takes a reset numbered as the FIN before it, or
    /// as the end of what we hold beyond a gap.
    #[cold]
    fn handle_reset(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let (seq, next) = (segment.seq, self.machine.receive_next());
        let furthest = self.sacks.iter().fold(next, |end, it| end.later(it.end));
        if seq == next || seq == furthest || self.fin_received && seq == next - 1 {
            let error = match self.state() {
                TcpState::CloseWait => TcpError::BrokenPipe,
                _ => TcpError::Reset,
            };
            self.fail(error, shared);
            return Ok(());
        }
        if !seq.is_within(self.receive_window.acknowledged(), self.window_edge()) {
            return Err(DropReason::OutOfWindow);
        }
        if self.throttle.admits(now, segment) {
            self.acks.send_now();
        }
        Err(DropReason::Unacceptable)
    }

    #[inline]
    pub(super) fn window_edge(&self) -> Seq {
        let next = self.machine.receive_next();
        self.receive_window.edge().later(next)
    }

    #[inline]
    fn check(&self, now: Instant, segment: &Segment<'_>) -> Result<(), DropReason> {
        if let (Some(clock), Some(timestamps)) = (&self.clock, &segment.timestamps)
            && clock.is_stale(now, timestamps.value)
        {
            return Err(DropReason::OldTimestamp);
        }
        if segment.end() < self.receive_window.acknowledged() || segment.seq > self.window_edge() {
            return Err(DropReason::OutOfWindow);
        }
        // RFC 5961, sections 4.2 and 5.2
        let acknowledged = if self.is_imported {
            u64::MAX
        } else {
            self.totals.bytes_acknowledged
        };
        let reach = acknowledged.min(self.send_window.largest as u64) as usize;
        let oldest = self.machine.unacknowledged() - reach;
        let is_plausible = segment.flags & (Flags::SYN | Flags::ACK) == Flags::ACK
            && segment.ack.is_within(oldest, self.machine.send_next());
        is_plausible.then_some(()).ok_or(DropReason::Unacceptable)
    }

    /// Tells the peer where we stand.
    #[cold]
    fn reject(&mut self, now: Instant, segment: &Segment<'_>) {
        let next = self.machine.receive_next();
        // A bare ACK that later segments have overtaken needs no answer.
        let is_overtaken = segment.end() == segment.seq
            && segment.ack < self.machine.unacknowledged()
            && segment.seq == next;
        if !segment.has(Flags::ACK | Flags::SYN)
            || is_overtaken
            || !self.throttle.admits(now, segment)
        {
            return;
        }
        if !segment.has(Flags::SYN) {
            self.note_duplicate(segment);
        }
        self.acks.send_now();
    }

    #[inline]
    fn handle_acceptable(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        self.note_heard(now, segment);
        if segment.has(Flags::URG) || self.urgent.is_some() {
            self.handle_urgent(segment, shared);
        }
        let (state, unacknowledged) = (self.machine.state(), self.machine.unacknowledged());
        let outcome = match segment.payload {
            [] => Ok(()),
            _ => self.handle_data(now, segment, shared),
        };
        if self.has_ended() {
            return outcome;
        }
        if segment.ack > self.machine.unacknowledged() {
            self.machine.receive_ack(&mut shared.engine, segment.ack);
        }
        if segment.ack >= unacknowledged {
            self.handle_ack(now, segment, unacknowledged, shared);
        } else {
            self.handle_old_ack(now, segment);
        }
        if segment.has(Flags::FIN) || self.early_fin.is_some() {
            self.handle_fin(segment, shared);
        }
        if self.machine.state() != state {
            self.note_new_state(shared);
        }
        outcome
    }

    #[inline(always)]
    pub(super) fn note_heard(&mut self, now: Instant, segment: &Segment<'_>) {
        self.timers.note_heard(now);
        self.soft_error = None;
        if let (Some(clock), Some(timestamps)) = (&mut self.clock, &segment.timestamps)
            && segment.seq <= self.receive_window.acknowledged()
        {
            clock.record(now, timestamps.value);
        }
    }

    /// `before` is what SND.UNA was before this segment.
    #[inline(always)]
    pub(super) fn handle_ack(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        before: Seq,
        shared: &mut Shared,
    ) {
        let acknowledged = segment.ack.since(before);
        let window_changed = self.update_send_window(segment, acknowledged > 0);
        let blocks = segment.sack_blocks();
        if self.recovery.is_settled() && blocks.is_empty() {
            return;
        }
        let stamps = self.clock.as_ref().zip(segment.timestamps);
        let ack = Ack {
            number: segment.ack,
            blocks,
            echo_age: stamps.and_then(|(clock, timestamps)| clock.age(now, timestamps.echo)),
            is_bare: segment.end() == segment.seq && !window_changed,
        };
        self.recovery.on_ack(now, &ack);
        if acknowledged > 0 {
            self.release(segment.ack, acknowledged, shared);
        }
    }

    #[cold]
    fn handle_old_ack(&mut self, now: Instant, segment: &Segment<'_>) {
        let ack = Ack {
            number: segment.ack,
            blocks: segment.sack_blocks(),
            echo_age: None,
            is_bare: false,
        };
        self.recovery.on_old_ack(now, &ack);
    }

    /// RFC 9293, section 3.10.7.4. Says whether the size changed.
    #[inline(always)]
    fn update_send_window(&mut self, segment: &Segment<'_>, advances: bool) -> bool {
        let window = &mut self.send_window;
        let size = usize::from(segment.window) << window.shift.unwrap_or(0);
        let is_current = advances
            || segment.seq > window.updated_by
            || segment.seq == window.updated_by && (size > window.size || size == 0);
        if !is_current {
            return false;
        }
        window.updated_by = segment.seq;
        window.end = segment.ack + size;
        let before = core::mem::replace(&mut window.size, size);
        if size > window.largest {
            window.largest = size;
            self.size_segments();
        }
        if before == 0 && size > 0 {
            self.timers.note_progress();
            if !advances {
                self.resend_refused(segment.ack);
            }
        }
        size != before
    }

    /// What was in flight when the window closed has been thrown away. Each flight is repeated
    /// whole only once, or a window that keeps closing would multiply it without end.
    #[cold]
    fn resend_refused(&mut self, ack: Seq) {
        let until = &mut self.send_window.resent_until;
        let is_first_time = until.is_none_or(|end| ack >= end);
        if is_first_time {
            *until = Some(self.machine.send_next());
        }
        (self.recovery).resend_if(|block| is_first_time || block.start == ack);
    }

    /// Frees what the peer has acknowledged.
    #[inline(always)]
    fn release(&mut self, ack: Seq, count: usize, shared: &mut Shared) {
        let outbox = &mut self.outbox;
        outbox.bytes.release(count.min(outbox.in_flight()), ack);
        outbox.short_segment.take_if(|end| *end <= ack);
        outbox.more = false;
        self.totals.bytes_acknowledged += count as u64;
        self.timers.note_progress();
        self.size_send_buffer(&shared.config);
        self.offer_room(shared);
    }

    #[inline]
    fn handle_data(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let next = self.machine.receive_next();
        let is_plain = segment.seq == next
            && !self.receive_shut
            && !self.machine.has_gaps()
            && next + segment.payload.len() <= self.receive_window.edge()
            && segment.payload.len() <= MAX_PAYLOAD;
        let (seq, payload) = match is_plain {
            true => (next, segment.payload),
            false => self.trim(segment, shared)?,
        };
        let end = seq + payload.len();
        if !self.machine.has_room(&mut shared.engine, end) {
            self.make_room(end, payload.len(), shared)?;
        }
        let engine = &mut shared.engine;
        let placement = self.machine.receive_data(engine, seq, segment.ack, payload);
        let readable = self.machine.receive_next().since(next);
        if readable > 0 {
            self.note_in_order(now, payload.len(), readable, shared);
            if self.is_readable() {
                self.wake(Readiness::IN | Readiness::PRI, shared);
            }
        }
        match placement {
            Placement::InOrder => Ok(()),
            _ => self.note_disorder(placement, readable > 0),
        }
    }

    /// The part of a segment's data that is new and within the window.
    #[inline(never)]
    fn trim<'a>(
        &mut self,
        segment: &Segment<'a>,
        shared: &mut Shared,
    ) -> Result<(Seq, &'a [u8]), DropReason> {
        let next = self.machine.receive_next();
        let seq = segment.seq.later(next);
        let new = segment.payload.get(seq.since(segment.seq)..);
        let new = new.filter(|_| !self.fin_received).unwrap_or_default();
        if !new.is_empty() && self.receive_shut && self.send_shut {
            // RFC 1122, section 4.2.2.13: nobody will ever read it.
            self.reset(TcpError::Reset, shared);
            return Err(DropReason::Unacceptable);
        }
        self.note_duplicate(segment);
        let room = self.window_edge().since(seq).min(MAX_PAYLOAD);
        let payload = &new[..new.len().min(room)];
        if payload.len() < segment.payload.len() {
            self.acks.send_now();
        }
        if payload.is_empty() {
            return Err(DropReason::OutOfWindow);
        }
        if seq != next {
            self.prepare_for_gap(shared);
        }
        Ok((seq, payload))
    }

    fn note_duplicate(&mut self, segment: &Segment<'_>) {
        let (start, next) = (segment.seq, self.machine.receive_next());
        let end = segment.end();
        if !self.recovery.has_sack() || start == end {
            return;
        }
        if start < next {
            let end = end.earlier(next);
            self.sacks.duplicate = Some(Block { start, end });
        } else if let Some(held) = self.sacks.overlap(Block { start, end }) {
            self.sacks.duplicate = Some(held);
        }
    }

    /// A segment of `length` bytes has added `count` to those that can be read.
    #[inline(always)]
    pub(super) fn note_in_order(
        &mut self,
        now: Instant,
        length: usize,
        count: usize,
        shared: &Shared,
    ) {
        self.totals.bytes_received += count as u64;
        if shared.arrived.software != 0 {
            self.note_arrival(count, shared.arrived);
        }
        let next = self.machine.receive_next();
        self.record_received(next);
        let unacknowledged = next.since(self.receive_window.acknowledged());
        let length = length.min(self.size.mtu);
        self.acks
            .on_data(now, length, unacknowledged, self.recovery.rtt());
    }

    /// RFC 5681, section 4.2: whatever opens, widens or fills a gap is acknowledged at once.
    #[inline(never)]
    fn note_disorder(&mut self, placement: Placement, advanced: bool) -> Result<(), DropReason> {
        match advanced || self.recovery.has_sack() {
            true => self.acks.send_now(),
            false => self.acks.send_duplicate(),
        }
        self.sacks.advance(self.machine.receive_next());
        match placement {
            Placement::Reassembled(Some(block)) if self.recovery.has_sack() => {
                self.sacks.add(block)
            }
            Placement::Refused => return Err(DropReason::TooManyGaps),
            _ => {}
        }
        Ok(())
    }

    /// smoltcp forgets a FIN that comes early, and takes one whose data was cut off. So it is given
    /// the FIN alone, once everything before it is in.
    #[inline(never)]
    fn handle_fin(&mut self, segment: &Segment<'_>, shared: &mut Shared) {
        let next = self.machine.receive_next();
        if segment.has(Flags::FIN) {
            self.acks.send_now();
            self.note_fin(segment);
        }
        self.sacks.advance(next);
        if self.early_fin.take_if(|end| *end <= next) == Some(next) && !self.has_ended() {
            self.machine.receive_fin(&mut shared.engine);
            self.totals.bytes_received += 1;
            (self.fin_received, self.receive_shut) = (true, true);
            self.record_settings();
            self.acks.send_now();
        }
    }

    fn note_fin(&mut self, segment: &Segment<'_>) {
        let (start, end) = (segment.end() - 1, segment.end());
        if self.fin_received {
            return self.note_duplicate(segment);
        }
        let next = self.machine.receive_next();
        if start.is_within(next, self.window_edge()) {
            self.early_fin = Some(start);
            if self.recovery.has_sack() && start != next {
                self.sacks.add(Block { start, end });
            }
        }
    }
}
