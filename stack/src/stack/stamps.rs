//! What timestamps need: when data arrived, and how far what was written has come.

use super::{ConnectionId, Stack};
use crate::time::Instant;
use crate::udp::send::{self, DatagramHeader};
use crate::wire::{Route, Wire};
use core::ops::Range;
use std::io::IoSlice;

/// A moment, in nanoseconds by clocks that only the caller knows. Zero means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub software: u64,
    pub hardware: u64,
    /// The earliest that an arrival can have been, by the clock of `software`, which may be only when
    /// it was noticed.
    pub earliest: u64,
}

/// Positions in a connection's outgoing stream, each just past a byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub written: u64,
    pub sent: u64,
    pub acknowledged: u64,
}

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
