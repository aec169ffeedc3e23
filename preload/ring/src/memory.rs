//! The shared memory, as one end sees it.

use std::sync::atomic::Ordering;

/// Each end has one of each, which only that end writes. All start at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Tail,
    /// The position that lies at the start of its outgoing buffer.
    Base,
    Head,
    /// It has invited the other end to write.
    Invites,
    /// One more than the count of bytes that it gave TCP before it started.
    Start,
    Left,
    /// TCP has taken all that it had to send again.
    Resent,
    /// It wants waking when the other's tail reaches this.
    DataMark,
    /// The same for the other's head.
    RoomMark,
    /// One more than the number of the processor that it last ran on.
    Processor,
}

impl Word {
    pub const COUNT: usize = Self::Processor as usize + 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Incoming,
    Outgoing,
}

/// The words of both ends, a buffer for each direction, and for each direction one more word that
/// both may write.
pub trait Memory {
    /// The size of each buffer, a power of two.
    const CAPACITY: usize;
    /// The unit in which the buffers take up memory.
    const PAGE: usize;
    /// A long write is published in pieces of this size, so that the reader can copy meanwhile.
    const PIECE: usize;

    /// Writes our word.
    fn store(&self, word: Word, value: u64, order: Ordering);
    /// Reads the peer's word.
    fn load(&self, word: Word, order: Ordering) -> u64;
    /// Changes the direction's common word from 0 to `value`, in one step with the ordering
    /// `AcqRel`. Gives what it holds afterwards.
    fn agree(&self, direction: Direction, value: u64) -> u64;
    /// Reads the direction's common word.
    fn agreed(&self, direction: Direction, order: Ordering) -> u64;
    fn fence(&self, order: Ordering);
    /// Copies into the outgoing buffer. The range lies within it.
    fn write(&self, offset: usize, bytes: &[u8]);
    /// Copies from a buffer. The range lies within it.
    fn read(&self, direction: Direction, offset: usize, room: &mut [u8]);
}
