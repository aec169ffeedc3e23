//! Copies of frames on their way from the hot path to `sidewire dump`.
//!
//! A frame goes into the queue as a header and its bytes, cut into pieces of one size. So a small
//! frame costs one push, a burst of 64 KiB fits too, and nothing is allocated.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use crossbeam_queue::ArrayQueue;
use rustix::io::Errno;
use sidewire_sys::{Lock, kernel};

use super::channel::{Address, Channel};
use super::protocol::answer;

const PIECE: usize = 256;
/// 8 MiB.
const PIECES: usize = 32 << 10;
const PIECES_IN_AN_ANSWER: usize = 256;
/// The time (8 bytes), captures dropped so far (8), length (4), direction (1), and interface.
const HEADER: usize = 21 + libc::IFNAMSIZ - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Received,
    Sent,
}

/// A captured Ethernet frame.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// Since 1970.
    pub time: Duration,
    /// How many captures had been dropped before this one.
    pub dropped: u64,
    pub direction: Direction,
    pub interface: &'a str,
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    fn header(&self) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        header[..8].copy_from_slice(&(self.time.as_nanos() as u64).to_le_bytes());
        header[8..16].copy_from_slice(&self.dropped.to_le_bytes());
        header[16..20].copy_from_slice(&(self.bytes.len() as u32).to_le_bytes());
        header[20] = u8::from(self.direction == Direction::Sent);
        let name = header[21..].iter_mut().zip(self.interface.bytes());
        name.for_each(|(place, byte)| *place = byte);
        header
    }

    /// Takes a frame from the front of `stream`, if a whole one is there.
    pub fn take(stream: &mut &'a [u8]) -> Option<Self> {
        let (time, rest) = stream.split_first_chunk()?;
        let (dropped, rest) = rest.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (&sent, rest) = rest.split_first()?;
        let (name, rest) = rest.split_at_checked(libc::IFNAMSIZ - 1)?;
        let bytes = rest.get(..u32::from_le_bytes(*length) as usize)?;
        *stream = stream.get(pieces_for(bytes) * PIECE..)?;
        Some(Self {
            time: Duration::from_nanos(u64::from_le_bytes(*time)),
            dropped: u64::from_le_bytes(*dropped),
            direction: [Direction::Received, Direction::Sent][usize::from(sent != 0)],
            interface: str::from_utf8(name).map_or("", |name| name.trim_end_matches('\0')),
            bytes,
        })
    }
}

fn pieces_for(bytes: &[u8]) -> usize {
    (HEADER + bytes.len()).div_ceil(PIECE)
}

/// Only one thread at a time pops.
struct Queue {
    pieces: ArrayQueue<[u8; PIECE]>,
    dropped: AtomicU64,
    /// Keeps the pieces of two engines' frames apart.
    pushing: Lock,
}

impl Queue {
    fn new(pieces: usize) -> Self {
        Self {
            pieces: ArrayQueue::new(pieces),
            dropped: AtomicU64::new(0),
            pushing: Lock::new(),
        }
    }

    fn push(&self, direction: Direction, interface: &str, bytes: &[u8]) {
        let push = || self.push_alone(direction, interface, bytes);
        self.pushing.hold(kernel::thread_id() as u32, push);
    }

    fn push_alone(&self, direction: Direction, interface: &str, bytes: &[u8]) {
        // One place stays free. A push would wait for the one that a pop has begun to empty.
        if self.pieces.len() + pieces_for(bytes) >= self.pieces.capacity() {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        let frame = Frame {
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            dropped: self.dropped.load(Relaxed),
            direction,
            interface,
            bytes,
        };
        let (first, rest) = bytes.split_at(bytes.len().min(PIECE - HEADER));
        self.push_piece(&frame.header(), first);
        rest.chunks(PIECE)
            .for_each(|chunk| self.push_piece(&[], chunk));
    }

    fn push_piece(&self, header: &[u8], bytes: &[u8]) {
        let mut piece = [0; PIECE];
        piece[..header.len()].copy_from_slice(header);
        piece[header.len()..][..bytes.len()].copy_from_slice(bytes);
        let _ = self.pieces.push(piece);
    }

    fn fill(&self, answer: &mut Vec<[u8; PIECE]>) {
        let room = PIECES_IN_AN_ANSWER - answer.len();
        answer.extend(std::iter::from_fn(|| self.pieces.pop()).take(room));
    }
}

pub struct Capture {
    queue: Queue,
    channel: Arc<Channel>,
    reader: Address,
    /// Taken from the queue, and not yet sent.
    unsent: Mutex<Vec<[u8; PIECE]>>,
}

impl Capture {
    pub fn new(channel: Arc<Channel>, reader: Address) -> Self {
        Self {
            queue: Queue::new(PIECES),
            channel,
            reader,
            unsent: Mutex::new(Vec::with_capacity(PIECES_IN_AN_ANSWER)),
        }
    }

    /// Copies a frame, or counts it if the reader is too far behind.
    #[cold]
    #[inline(never)]
    pub fn record(&self, direction: Direction, interface: &str, frame: &[u8]) {
        self.queue.push(direction, interface, frame);
    }

    /// Sends the reader one answer, and says whether there is more for it. `ended` says that no
    /// more frames will be recorded.
    pub fn send(&self, ended: bool) -> Result<bool, Errno> {
        let mut unsent = self.unsent.lock().unwrap_or_else(PoisonError::into_inner);
        self.queue.fill(&mut unsent);
        let more = !self.queue.pieces.is_empty();
        let kind = match ended && !more {
            true => answer::LAST_FRAMES,
            false => answer::FRAMES,
        };
        let dropped = self.queue.dropped.load(Relaxed).to_le_bytes();
        let parts = [&[kind], &dropped[..], unsent.as_flattened()];
        self.channel.post(&self.reader, &parts)?;
        unsent.clear();
        Ok(more)
    }

    /// At exit, gives the reader as much as its socket takes at once.
    pub fn finish(&self) {
        while self.send(true) == Ok(true) {}
    }

    pub fn has_lost_its_reader(&self) -> bool {
        self.channel.finds_nobody_at(&self.reader)
    }

    pub fn reader(&self) -> &Address {
        &self.reader
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &Queue) -> Vec<u8> {
        std::iter::from_fn(|| queue.pieces.pop())
            .flatten()
            .collect()
    }

    #[test]
    fn a_frame_of_any_length_comes_out_as_it_went_in() {
        let queue = Queue::new(512);
        for length in (0..3 * PIECE).chain([65_549]) {
            let bytes: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            queue.push(Direction::Sent, "fifteen-letters", &bytes);
            let stream = drain(&queue);
            assert_eq!(Frame::take(&mut &stream[..stream.len() - PIECE]), None);
            let mut rest = &stream[..];
            let frame = Frame::take(&mut rest).unwrap();
            assert_eq!((frame.bytes, rest), (&bytes[..], &[][..]));
            assert_eq!(frame.interface, "fifteen-letters");
            assert_eq!(frame.direction, Direction::Sent);
        }
    }

    #[test]
    fn a_frame_that_does_not_fit_is_dropped_whole_and_counted() {
        let queue = Queue::new(4);
        for length in [300, 300, 60, 60] {
            queue.push(Direction::Received, "eth0", &vec![7; length]);
        }
        let stream = drain(&queue);
        let mut rest = &stream[..];
        let frames = std::iter::from_fn(|| Frame::take(&mut rest));
        let kept: Vec<_> = frames.map(|it| (it.bytes.len(), it.dropped)).collect();
        assert_eq!(kept, [(300, 0), (60, 1)]);
        assert_eq!(queue.dropped.load(Relaxed), 2);
    }
}
