//! Bytes that never repeat, so that a misplaced one shows.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

pub(crate) const EXCHANGED_BYTES: usize = 100_000_000;
const BLOCK: usize = 100_000;

pub(crate) struct Payload(u64);

impl Payload {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed << 40)
    }

    pub(crate) fn bytes(seed: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.next_multiple_of(8)];
        Self::new(seed as u64).fill(&mut bytes);
        bytes.truncate(length);
        bytes
    }

    /// The block's length is a multiple of 8.
    pub(crate) fn fill(&mut self, block: &mut [u8]) {
        for word in block.as_chunks_mut().0 {
            self.0 += 1;
            *word = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
        }
    }
}

/// The hashes of what went each way.
pub(crate) struct Exchanged {
    sent: u64,
    received: u64,
}

impl Exchanged {
    /// What the other end should report.
    pub(crate) fn mirrored(&self) -> Self {
        Self {
            sent: self.received,
            received: self.sent,
        }
    }

    pub(crate) fn parse(output: &str) -> Self {
        let mut hashes = output
            .split_whitespace()
            .filter_map(|word| word.parse().ok());
        Self {
            sent: hashes.next().unwrap(),
            received: hashes.next().unwrap(),
        }
    }
}

impl fmt::Display for Exchanged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sent {} received {}", self.sent, self.received)
    }
}

/// Sends `EXCHANGED_BYTES` while receiving as many.
pub(crate) fn exchange(stream: &TcpStream) -> io::Result<Exchanged> {
    thread::scope(|scope| {
        let sender = scope.spawn(|| send(stream));
        let received = receive(stream)?;
        let sent = sender.join().unwrap()?;
        Ok(Exchanged { sent, received })
    })
}

fn send(mut stream: &TcpStream) -> io::Result<u64> {
    let mut payload = Payload::new(stream.local_addr()?.port().into());
    let (mut block, mut hasher) = (vec![0; BLOCK], DefaultHasher::new());
    for _ in 0..EXCHANGED_BYTES / BLOCK {
        payload.fill(&mut block);
        hasher.write(&block);
        stream.write_all(&block)?;
    }
    stream.shutdown(Shutdown::Write)?;
    Ok(hasher.finish())
}

fn receive(mut stream: &TcpStream) -> io::Result<u64> {
    let (mut block, mut hasher) = (vec![0; BLOCK], DefaultHasher::new());
    for _ in 0..EXCHANGED_BYTES / BLOCK {
        stream.read_exact(&mut block)?;
        hasher.write(&block);
    }
    assert_eq!(stream.read(&mut block)?, 0, "more came than was sent");
    Ok(hasher.finish())
}
