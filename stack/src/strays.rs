//! Packets for sockets that have moved to another stack, kept until the caller passes them on.

use crate::counters::DropReason;
use crate::ip::{self, Packet};
use crate::tcp::Tcp;
use core::net::SocketAddr;
use std::collections::VecDeque;

const MAX_WAITING: usize = 4096;

/// A packet that may start a flow: a SYN, or any UDP datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opening {
    pub is_tcp: bool,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Opening {
    /// Reads an IP packet, without checking its checksums.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let packet = Packet::parse_checked(bytes).ok()?;
        let is_tcp = packet.protocol == ip::TCP && Tcp::is_opening(&packet);
        let &[a, b, c, d] = packet.payload.first_chunk()?;
        (is_tcp || packet.protocol == ip::UDP).then(|| Self {
            is_tcp,
            source: (packet.source, u16::from_be_bytes([a, b])).into(),
            destination: (packet.destination, u16::from_be_bytes([c, d])).into(),
        })
    }
}

/// Our end and the peer's of an incoming TCP or UDP packet, whose checksums are not checked.
pub fn ends_of(bytes: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let packet = Packet::parse_checked(bytes).ok()?;
    let &[a, b, c, d] = packet.payload.first_chunk()?;
    let local = (packet.destination, u16::from_be_bytes([c, d])).into();
    Some((local, (packet.source, u16::from_be_bytes([a, b])).into()))
}

#[derive(Default)]
pub(crate) struct Strays(VecDeque<Vec<u8>>);

impl Strays {
    /// A device may vouch for checksums that were never filled in, so they are computed afresh.
    pub(crate) fn push(&mut self, packet: &[u8]) -> Result<(), DropReason> {
        if self.0.len() == MAX_WAITING {
            return Err(DropReason::NoSocket);
        }
        self.0.push_back(ip::sealed(packet)?);
        Ok(())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Vec<u8>> {
        self.0.pop_front()
    }
}
