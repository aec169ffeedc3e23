//! The segment that gets a dead process's peer reset.
//!
//! A reset counts only at the exact sequence number, which died with the process. But a peer
//! answers a segment outside its window with an acknowledgment (RFC 9293, 3.10.7.4), and our
//! kernel, which has no such connection, answers that with a reset at the right number.
//!
//! The probe is a FIN. Linux limits its answers to bare ACKs and SYNs to two a second, and a byte
//! of data could land in the window and be read.

use crate::contract::{End, Entry};

const TCP: u8 = 6;
const TCP_HEADER: u8 = 20;
const FIN_AND_ACK: u8 = 0x11;
const HOPS: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// A packet or a socket address.
pub(crate) struct Bytes {
    room: [u8; 60],
    length: usize,
}

impl Bytes {
    fn of(parts: &[&[u8]]) -> Self {
        let (mut room, mut length) = ([0; 60], 0);
        for (place, byte) in room.iter_mut().zip(parts.iter().copied().flatten()) {
            *place = *byte;
            length += 1;
        }
        Self { room, length }
    }

    pub(crate) fn as_slice(&self) -> &[u8] {
        &self.room[..self.length]
    }
}

impl Entry {
    /// The kernel fills in an IPv4 header's length, identifier and checksum.
    pub(crate) fn probe(&self, sequence: u32) -> Bytes {
        let (source, destination) = (self.address(&self.local), self.address(&self.remote));
        let header: &[u8] = match self.version {
            4 => &[0x45, 0, 0, 0, 0, 0, DONT_FRAGMENT, 0, HOPS, TCP, 0, 0],
            _ => &[0x60, 0, 0, 0, 0, TCP_HEADER, TCP, HOPS],
        };
        let number = sequence.to_be_bytes();
        let rest = [(TCP_HEADER / 4) << 4, FIN_AND_ACK, 0, 0];
        let start = Bytes::of(&[&self.local.port, &self.remote.port, &number, &number, &rest]);
        let start = start.as_slice();
        let sum = checksum(&[source, destination, &[0, TCP, 0, TCP_HEADER], start]);
        Bytes::of(&[header, source, destination, start, &sum, &[0, 0]])
    }

    /// One end as a raw socket names it, without a port.
    pub(crate) fn name(&self, end: &End) -> Bytes {
        match self.version {
            4 => Bytes::of(&[&AF_INET.to_ne_bytes(), &[0; 2], self.address(end), &[0; 8]]),
            _ => Bytes::of(&[&AF_INET6.to_ne_bytes(), &[0; 6], self.address(end), &[0; 4]]),
        }
    }

    fn address<'a>(&self, end: &'a End) -> &'a [u8] {
        &end.address[if self.version == 4 { 12 } else { 0 }..]
    }
}

/// RFC 1071, over parts of even length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let words = parts.iter().flat_map(|part| part.as_chunks().0);
    let sum = words.fold(0_u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carry)
    });
    (!sum).to_be_bytes()
}
