//! What timestamps need: when data arrived, and how far what was written has come.

use super::{ConnectionId, Stack};
use crate::stamp::{Progress, Stamp};
use crate::time::Instant;
use crate::udp::send::{self, DatagramHeader};
use crate::wire::{Route, Wire};
use core::ops::Range;
use std::io::IoSlice;

impl Stack {
    /// Says when the packets that follow arrived. Until the first call, no connection keeps track.
    #[inline]
    pub fn stamp_arrivals(&mut self, stamp: Stamp) {
        self.tcp.shared.arrived = stamp;
    }

    /// When the last byte read became readable, or the last of `peeked` more.
    pub fn arrival(&self, id: ConnectionId, peeked: usize) -> Stamp {
        self.connection(id)
            .and_then(|it| it.arrival(peeked))
            .unwrap_or_default()
    }

    pub fn progress(&self, id: ConnectionId) -> Progress {
        self.connection(id)
            .map_or_else(Progress::default, |it| it.progress())
    }

    /// Writes the datagram that was last sent once more, given the same arguments, uncounted.
    pub fn copy_datagram(
        &self,
        route: &mut Route,
        header: DatagramHeader,
        data: &[IoSlice<'_>],
        wire: &mut impl Wire,
    ) {
        let _ = send::send(route, header, self.fragment_id, data, wire);
    }

    /// Writes a packet with the end of `bytes`, as much as is in flight and fits a segment. The
    /// connection does not count it as sent.
    pub fn copy_segment(
        &self,
        now: Instant,
        id: ConnectionId,
        bytes: Range<u64>,
        wire: &mut impl Wire,
    ) {
        if let Some(connection) = self.connection(id) {
            connection.copy_segment(now, bytes, wire);
        }
    }
}
