//! When each unread byte arrived, and how far the written ones have come.

use super::Connection;
use crate::stamp::{Progress, Stamp};
use crate::tcp::segment::Flags;
use crate::time::Instant;
use crate::wire::{Busy, Wire};
use core::ops::Range;
use std::collections::VecDeque;

/// Beyond this many unread segments the newest share a stamp, as those that Linux joins do.
const MOST_ARRIVALS: usize = 1024;

/// Runs of the incoming stream, oldest first, each with the time at which it became readable.
#[derive(Default)]
pub(super) struct Arrivals(VecDeque<(Range<u64>, Stamp)>);

impl Arrivals {
    pub(super) fn visit(&self, visit: crate::footprint::Visit) {
        crate::footprint::queue(&self.0, visit);
    }
}

impl Connection {
    /// How many bytes have become readable so far.
    fn stream_received(&self) -> u64 {
        (self.totals.bytes_received).saturating_sub(self.fin_received.into())
    }

    /// Notes when the last `count` readable bytes came.
    #[inline(never)]
    pub(super) fn note_arrival(&mut self, count: usize, stamp: Stamp) {
        let end = self.stream_received();
        let read = end.saturating_sub(self.machine.unread() as u64);
        let Arrivals(runs) = &mut **self.arrivals.get_or_insert_default();
        while runs.pop_front_if(|(run, _)| run.end < read).is_some() {}
        let is_full = runs.len() == MOST_ARRIVALS;
        let joined = runs.pop_back_if(|_| is_full);
        let start = joined.map_or(end - count as u64, |(run, _)| run.start);
        runs.push_back((start..end, stamp));
    }

    pub(crate) fn arrival(&self, peeked: usize) -> Option<Stamp> {
        let later = self.machine.unread().checked_sub(peeked)? as u64;
        let byte = self.stream_received().checked_sub(later + 1)?;
        let Arrivals(runs) = self.arrivals.as_deref()?;
        let (run, stamp) = runs.get(runs.partition_point(|(run, _)| run.end <= byte))?;
        run.contains(&byte).then_some(*stamp)
    }

    /// A SYN takes a place in the stream.
    pub(crate) fn progress(&self) -> Progress {
        let acknowledged = self.totals.bytes_acknowledged;
        let start = acknowledged + u64::from(self.is_opening());
        Progress {
            written: start + self.outbox.bytes.len() as u64,
            sent: start + self.outbox.in_flight() as u64,
            acknowledged,
        }
    }

    pub(crate) fn copy_segment(&self, now: Instant, bytes: Range<u64>, wire: &mut impl Wire) {
        let offset_of = |position: u64| {
            let offset = position.saturating_sub(self.totals.bytes_acknowledged);
            offset.min(self.outbox.in_flight() as u64) as usize
        };
        let end = offset_of(bytes.end);
        let start = offset_of(bytes.start).clamp(end.saturating_sub(self.size.mss), end);
        let seq = self.machine.unacknowledged() + start;
        let header = self.header(now, seq, Flags::ACK | Flags::PSH);
        let pieces = self.outbox.bytes.get(start, end - start);
        let mut envelope = self.envelope;
        let path = wire.path(&mut envelope.route);
        let (Ok(()) | Err(Busy)) = envelope.send(wire, path, header, &[], pieces);
    }
}
