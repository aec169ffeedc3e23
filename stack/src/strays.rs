//! Packets for sockets that have moved to another stack, kept until the caller passes them on.

use crate::counters::DropReason;
use crate::ip;
use std::collections::VecDeque;

const MAX_WAITING: usize = 4096;

/// What becomes of a SYN that no listener of ours takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Openings {
    #[default]
    Refused,
    /// Another stack's listener may want it.
    Diverted,
    /// The same, but that stack must get it from the wire, when the peer repeats it.
    Dropped,
}

#[derive(Default)]
pub(crate) struct Strays {
    pub(crate) openings: Openings,
    /// Every packet for no socket is a stray.
    pub(crate) diverting: bool,
    /// So is a segment for a listener's port that belongs to no connection.
    pub(crate) shares_listeners: bool,
    packets: VecDeque<Vec<u8>>,
}

impl Strays {
    /// A device may vouch for checksums that were never filled in, so they are computed afresh.
    pub(crate) fn push(&mut self, packet: &[u8]) -> Result<(), DropReason> {
        if self.packets.len() == MAX_WAITING {
            return Err(DropReason::NoSocket);
        }
        self.packets.push_back(ip::sealed(packet)?);
        Ok(())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Vec<u8>> {
        self.packets.pop_front()
    }
}
