//! The short ways of a conversation: a small segment that is next in order, a read of what such
//! segments brought, and a write that leaves at once in one segment. Each does what the general way
//! would, or declines before it has changed anything.

use super::output::Fresh;
use super::{Connection, Owner};
use crate::event::Readiness;
use crate::predict::Prediction;
use crate::tcp::Shared;
use crate::tcp::info::TcpState;
use crate::tcp::segment::{Flags, Segment};
use crate::time::Instant;
use crate::wire::{Busy, Wire};

impl Connection {
    /// For a segment with data, no flag but ACK and PSH, and no option but timestamps.
    #[inline(always)]
    pub(in crate::tcp) fn handle_predicted(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Prediction {
        let (machine, length) = (&self.machine, segment.payload.len());
        let (next, unacknowledged) = (machine.receive_next(), machine.unacknowledged());
        let is_stale = |clock: &super::TimestampClock| {
            (segment.timestamps).is_some_and(|it| clock.is_stale(now, it.value))
        };
        let is_plain = segment.seq == next
            && segment.ack.is_within(unacknowledged, machine.send_next())
            && next + length <= self.receive_window.edge()
            && self.holds_flow
            && !self.receive_shut
            && self.urgent.is_none()
            && self.early_fin.is_none()
            && !self.clock.as_ref().is_some_and(is_stale);
        if !is_plain || !self.machine.receive_if_small(segment.ack, segment.payload) {
            return Prediction::Missed;
        }
        self.totals.segments_received = self.totals.segments_received.wrapping_add(1);
        self.note_heard(now, segment);
        self.note_in_order(now, length, length, shared);
        let readable = match self.owner {
            Owner::Program(token) if self.is_readable() => {
                Prediction::Readable(token, Readiness::IN | Readiness::PRI)
            }
            _ => Prediction::Taken,
        };
        self.handle_ack(now, segment, unacknowledged, shared);
        readable
    }

    /// `None` unless small segments have brought all that is unread, and there is some.
    #[inline(always)]
    pub(crate) fn receive_held(&mut self, now: Instant, buffer: &mut [u8]) -> Option<usize> {
        let count = (self.urgent.is_none()).then(|| self.machine.read_held(buffer))??;
        self.note_read(now, count);
        Some(count)
    }

    /// Says whether it has taken all of `data`. If not, it has taken none.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        now: Instant,
        data: &[u8],
        wire: &mut impl Wire,
        shared: &mut Shared,
    ) -> bool {
        let (outbox, options, length) = (&self.outbox, &self.options, data.len());
        let in_flight = outbox.bytes.len();
        let is_plain = self.machine.state() == TcpState::Established
            && !self.send_shut
            && !outbox.has_pending()
            && (1..self.size.mss).contains(&length)
            && length <= self.window_room()
            && in_flight + length <= outbox.limit.min(self.machine.capacity().send)
            && options.unsent_low_water.is_none()
            && !options.cork
            && (options.no_delay || outbox.short_segment.is_none())
            && self.actions.is_empty()
            && !self.acks.is_due()
            && self.recovery.may_send()
            && !self.recovery.has_losses()
            && self.envelope.is_prepared();
        if !is_plain {
            return false;
        }
        self.outbox.bytes.push(data);
        (self.outbox.unsent, self.outbox.more) = (length, false);
        let header = self.header(now, self.machine.send_next(), Flags::ACK | Flags::PSH);
        self.record_sent(header.seq + length);
        let data = self.outbox.bytes.get(in_flight, length);
        if self.envelope.send_prepared(wire, header, data) {
            self.note_first_transmission(now, &header, Fresh { length, fin: false }, shared);
        } else {
            core::hint::cold_path();
            let (Ok(()) | Err(Busy)) = self.transmit(now, wire, shared);
        }
        true
    }
}
