//! Segmentation offload: many segments go to the device as one packet. All else, and loss
//! recovery above all, still sees them one by one.

use super::Connection;
use super::output::Fresh;
use crate::ip;
use crate::tcp::Shared;
use crate::tcp::segment::{HEADER, TIMESTAMPS_LENGTH};
use crate::time::Instant;
use crate::wire::{Busy, Cut, Path, Route, Wire};

const LONGEST_HEADERS: usize = ip::V6_HEADER + HEADER + TIMESTAMPS_LENGTH;

/// Makes a burst of the one packet that is sent through it.
struct Cutter<'a, W> {
    wire: &'a mut W,
    payload: usize,
    segment: usize,
}

impl<W: Wire> Wire for Cutter<'_, W> {
    fn path(&mut self, route: &mut Route) -> Path {
        self.wire.path(route)
    }

    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let cut = Cut {
            headers: length - self.payload,
            segment: self.segment,
        };
        self.wire.send_burst(route, length, cut, write)
    }
}

impl Connection {
    /// Sends as many whole segments as may go now, unless that is fewer than two, and the short one
    /// behind them.
    #[inline(never)]
    pub(super) fn send_burst(
        &mut self,
        now: Instant,
        wire: &mut impl Wire,
        path: Path,
        shared: &mut Shared,
    ) -> Result<bool, Busy> {
        let longest = wire.longest_burst(&mut self.envelope.route);
        let room = longest.min(ip::MAX_PACKET).saturating_sub(LONGEST_HEADERS);
        let segment = self.size.mss;
        // A FIN goes with the last segment, which therefore leaves by itself.
        let unsent = self.outbox.unsent - usize::from(self.outbox.fin_pending);
        let bytes = room.min(unsent).min(self.room_for_fresh());
        let count = (bytes / segment).min(self.recovery.room() as usize);
        if count < 2 {
            return Ok(false);
        }
        // By itself, the short one would wait for a delayed ACK, and the next write for that.
        let has_tail = bytes == self.outbox.unsent
            && count < self.recovery.room() as usize
            && !self.holds_short_segment();
        let payload = if has_tail { bytes } else { count * segment };
        let mut cutter = Cutter {
            wire,
            payload,
            segment,
        };
        let fresh = Fresh {
            length: payload,
            fin: false,
        };
        self.send_fresh(now, fresh, &mut cutter, path, shared)?;
        Ok(true)
    }

    /// Records all but the last segment of a burst of `length` bytes that has just left.
    #[inline(never)]
    pub(super) fn note_burst(&mut self, now: Instant, length: usize, shared: &mut Shared) {
        let (end, segment) = (self.machine.send_next(), self.size.mss);
        for sent in (segment..length).step_by(segment) {
            self.recovery.on_send(now, end - (length - sent));
            self.count_segment(shared);
        }
        if !length.is_multiple_of(segment) {
            self.outbox.short_segment = Some(end);
        }
    }
}
