//! One connection's segments, through a raw socket. They pass the host's firewall like any others.

use crate::connection::{Connection, OURS, PEER};
use crate::linux::Errno;
use crate::socket::{self, Instruction, Socket};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const RST: u8 = 0x04;
pub(crate) const PSH: u8 = 0x08;
pub(crate) const ACK: u8 = 0x10;

const HEADER: usize = 20;
const TIMESTAMPS: usize = 12;
/// With its headers it fits IPv6's least MTU, so no path has to be discovered.
pub(crate) const LONGEST_PAYLOAD: usize = 1200;

/// A segment from the peer.
pub(crate) struct Segment {
    pub(crate) seq: u32,
    pub(crate) ack: u32,
    pub(crate) flags: u8,
    pub(crate) window: u16,
    pub(crate) has_data: bool,
}

pub(crate) struct Wire(Socket);

impl Wire {
    /// Binding fails unless the address is the host's own.
    pub(crate) fn open(connection: &Connection) -> Result<Self, Errno> {
        let socket = connection.socket(socket::RAW, None)?;
        let [ours, peers] = [OURS, PEER].map(|end| u16::from_be_bytes(connection.port(end)));
        // IPv4 shows the filter its header too.
        let skip_header = match connection.is_ipv4() {
            true => Instruction(0xb1, [0; 2], 0),
            false => Instruction(0x01, [0; 2], 0),
        };
        socket.filter(&[
            skip_header,
            // Loads both ports, and keeps the packet if they are ours.
            Instruction(0x40, [0; 2], 0),
            Instruction(0x15, [0, 1], u32::from(peers) << 16 | u32::from(ours)),
            Instruction(0x06, [0; 2], u32::MAX),
            Instruction(0x06, [0; 2], 0),
        ])?;
        let _ = socket.set(socket::RECEIVE_BUFFER, 1 << 20);
        socket.bind(&connection.name(OURS, [0; 2]))?;
        socket.connect(&connection.name(PEER, [0; 2]))?;
        Ok(Self(socket))
    }

    pub(crate) fn fd(&self) -> usize {
        self.0.0
    }

    /// `data` has at most [`LONGEST_PAYLOAD`] bytes. A segment that cannot leave is lost.
    pub(crate) fn send(&self, connection: &Connection, numbers: [u32; 2], flags: u8, data: &[u8]) {
        let mut segment = [0; HEADER + TIMESTAMPS + LONGEST_PAYLOAD + 1];
        let mut length = HEADER;
        segment[..2].copy_from_slice(&connection.port(OURS));
        segment[2..4].copy_from_slice(&connection.port(PEER));
        segment[4..12].copy_from_slice(numbers.map(u32::to_be_bytes).as_flattened());
        if let Some(time) = connection.timestamp() {
            segment[HEADER..][..4].copy_from_slice(&[1, 1, 8, 10]);
            segment[HEADER + 4..][..4].copy_from_slice(&time.to_be_bytes());
            length += TIMESTAMPS;
        }
        // The window stays open, so that a peer which writes is heard, and reset.
        segment[12..16].copy_from_slice(&[(length as u8 / 4) << 4, flags, 0x10, 0]);
        segment[length..][..data.len()].copy_from_slice(data);
        length += data.len();
        let protocol_and_length = (socket::TCP << 16 | length) as u32;
        let sum = checksum(&[
            connection.address(OURS),
            connection.address(PEER),
            &protocol_and_length.to_be_bytes(),
            &segment[..length.next_multiple_of(2)],
        ]);
        segment[16..18].copy_from_slice(&sum);
        let _ = self.0.send(&segment[..length]);
    }

    /// Has the peer say where it stands, with a byte that it has acknowledged long ago. Linux would
    /// answer a bare probe only twice a second.
    pub(crate) fn probe(&self, connection: &Connection, acknowledged: u32, expected: u32) {
        self.send(
            connection,
            [acknowledged.wrapping_sub(1), expected],
            ACK,
            &[0],
        );
    }

    /// Its checksum is not checked, since a device that has done so may leave the field unfinished.
    pub(crate) fn receive(&self, connection: &Connection) -> Option<Segment> {
        // The longest headers, and a byte of data.
        let mut room = [0; 60 + 60 + 1];
        loop {
            let length = self.0.read(&mut room).ok()?;
            let skipped = match connection.is_ipv4() {
                true => usize::from(room[0] & 0xf) * 4,
                false => 0,
            };
            let segment = room.get(skipped..length).unwrap_or_default();
            if let [_, seq, ack, [words, flags, high, low], ..] = *segment.as_chunks().0 {
                return Some(Segment {
                    seq: u32::from_be_bytes(seq),
                    ack: u32::from_be_bytes(ack),
                    flags,
                    window: u16::from_be_bytes([high, low]),
                    has_data: segment.len() > usize::from(words >> 4) * 4,
                });
            }
        }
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
