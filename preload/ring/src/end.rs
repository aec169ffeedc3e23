//! One end of the stream.
//!
//! Whoever publishes something that the other may be waiting for, or may be acting without, makes a
//! full fence before it reads the other's words. So at least one of the two sees the other.

use std::io::{IoSlice, IoSliceMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::memory::{Direction, Memory, Word};

/// The peer has published a number that cannot be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broken;

/// What a read or a write has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moved {
    pub bytes: usize,
    /// The peer has asked to be woken for this.
    pub must_wake: bool,
}

pub struct End<M> {
    memory: M,
    tail: u64,
    base: u64,
    /// The peer's head, as last read.
    taken: u64,
    /// How far into the outgoing buffer it has written since the last answer of [`End::take_used`].
    reach: usize,
    /// Where TCP resumes for the outgoing bytes, once we have left.
    resend_from: Option<u64>,
    head: u64,
    /// The peer's tail, as last read.
    given: u64,
    /// Where TCP resumes for the incoming bytes, once that is known.
    resume: Option<u64>,
    /// Our published head then stays, since the writer must not see it pass our proposal.
    has_insisted: bool,
    processor: u64,
}

/// How many of `length` bytes at `offset` lie before the end of a buffer, and how many wrap.
#[inline(always)]
fn pieces(offset: usize, length: usize, capacity: usize) -> (usize, usize) {
    let first = length.min(capacity - offset);
    (first, length - first)
}

#[inline(always)]
fn has_crossed(mark: u64, from: u64, to: u64) -> bool {
    from < mark && mark <= to
}

impl<M: Memory> End<M> {
    /// The memory is new.
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            tail: 0,
            base: 0,
            taken: 0,
            reach: 0,
            resend_from: None,
            head: 0,
            given: 0,
            resume: None,
            has_insisted: false,
            processor: 0,
        }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// How many bytes have been written in all.
    #[inline]
    pub fn written(&self) -> u64 {
        self.tail
    }

    /// How many bytes have been consumed in all.
    #[inline]
    pub fn consumed(&self) -> u64 {
        self.head
    }

    #[inline(always)]
    fn announce(&self, word: Word, value: u64) {
        self.memory.store(word, value, Release);
        self.memory.fence(SeqCst);
    }

    #[inline(always)]
    fn is_set(&self, word: Word) -> bool {
        self.memory.load(word, Acquire) != 0
    }

    pub fn invite(&self) {
        self.announce(Word::Invites, 1);
    }

    pub fn is_invited(&self) -> bool {
        self.is_set(Word::Invites)
    }

    /// Comes before the first write. TCP has been given `before` bytes.
    pub fn start(&self, before: u64) {
        self.announce(Word::Start, before.saturating_add(1));
    }

    /// How many bytes come by TCP before those of the ring, if the peer has started.
    pub fn peers_start(&self) -> Option<u64> {
        self.memory.load(Word::Start, Acquire).checked_sub(1)
    }

    /// Publishes our processor, and says whether the peer last ran on the same.
    #[inline]
    pub fn shares_processor(&mut self, number: u32) -> bool {
        let ours = u64::from(number) + 1;
        if std::mem::replace(&mut self.processor, ours) != ours {
            self.memory.store(Word::Processor, ours, Relaxed);
        }
        self.memory.load(Word::Processor, Relaxed) == ours
    }

    /// No fewer than the written bytes that the peer has yet to consume. It reads nothing shared.
    #[inline]
    pub fn most_outstanding(&self) -> usize {
        (self.tail - self.taken) as usize
    }

    /// The written bytes that the peer has yet to consume.
    #[inline]
    pub fn outstanding(&mut self) -> Result<usize, Broken> {
        let taken = self.memory.load(Word::Head, Acquire);
        if !(self.taken..=self.tail).contains(&taken) {
            return Err(Broken);
        }
        self.taken = taken;
        Ok(self.most_outstanding())
    }

    /// Writes what follows the first `skip` bytes of `data`, while no more than `limit` are
    /// outstanding. The caller must then look whether the peer [has left](Self::has_peer_left).
    #[inline]
    pub fn write(
        &mut self,
        data: &[IoSlice<'_>],
        mut skip: usize,
        limit: usize,
    ) -> Result<Moved, Broken> {
        debug_assert!(self.resend_from.is_none(), "a write after leaving");
        let (limit, before) = (limit.min(M::CAPACITY), self.tail);
        let total = (data.iter()).fold(0_usize, |sum, it| sum.saturating_add(it.len()));
        let (wanted, offset) = (total.saturating_sub(skip), self.offset(before));
        // Rewinding keeps a quiet stream within one page, and a lively one in the caches.
        let needs_page = offset % M::PAGE == 0 || wanted > M::PAGE - offset % M::PAGE;
        if needs_page || wanted > limit.saturating_sub(self.most_outstanding()) {
            self.outstanding()?;
            self.rewind_if_empty();
        }
        let mut room = wanted.min(limit.saturating_sub(self.most_outstanding()));
        let mut published = before;
        for buffer in data {
            let skipped = skip.min(buffer.len());
            let length = room.min(buffer.len() - skipped);
            (skip, room) = (skip - skipped, room - length);
            for piece in buffer[skipped..][..length].chunks(M::PIECE) {
                if self.tail - published >= M::PIECE as u64 {
                    self.memory.store(Word::Tail, self.tail, Release);
                    published = self.tail;
                }
                self.append(piece);
            }
        }
        if self.tail == before {
            return Ok(Moved::default());
        }
        self.announce(Word::Tail, self.tail);
        Ok(Moved {
            bytes: (self.tail - before) as usize,
            must_wake: has_crossed(self.memory.load(Word::DataMark, Relaxed), before, self.tail),
        })
    }

    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        (position - self.base) as usize % M::CAPACITY
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) {
        let offset = self.offset(self.tail);
        let (first, second) = pieces(offset, bytes.len(), M::CAPACITY);
        self.memory.write(offset, &bytes[..first]);
        if second > 0 {
            self.memory.write(0, &bytes[first..]);
        }
        self.tail += bytes.len() as u64;
        self.reach = self.reach.max(offset + first);
    }

    /// The reader looks at the base only while it has something to read.
    #[inline(always)]
    fn rewind_if_empty(&mut self) {
        if self.taken == self.tail && self.base != self.tail {
            self.base = self.tail;
            self.memory.store(Word::Base, self.base, Relaxed);
        }
    }

    /// If nothing is outstanding, says how much of the outgoing buffer has been used since the last
    /// such answer. The caller may free that memory. An end that has left needs it for resending.
    pub fn take_used(&mut self) -> Result<Option<usize>, Broken> {
        if self.resend_from.is_some() {
            return Ok(None);
        }
        let is_empty = self.outstanding()? == 0;
        self.rewind_if_empty();
        Ok(is_empty.then(|| std::mem::take(&mut self.reach)))
    }

    /// Asks to be woken when no more than `bytes` are outstanding, and says how many are now.
    pub fn await_room(&mut self, bytes: usize) -> Result<usize, Broken> {
        self.announce(Word::RoomMark, self.tail.saturating_sub(bytes as u64));
        self.outstanding()
    }

    /// The bytes that can be read now.
    #[inline]
    pub fn unread(&mut self) -> Result<usize, Broken> {
        let given = self.memory.load(Word::Tail, Acquire);
        if given < self.given || given - self.head > M::CAPACITY as u64 {
            return Err(Broken);
        }
        self.given = given;
        Ok((given - self.head) as usize)
    }

    /// How many bytes had come in all, at the last look.
    #[inline]
    pub fn arrived(&self) -> u64 {
        self.given
    }

    /// Asks to be woken by the next byte, and says whether any has come since the last look.
    pub fn await_data(&mut self) -> Result<bool, Broken> {
        let seen = self.given;
        self.announce(Word::DataMark, seen.saturating_add(1));
        self.unread().map(|_| self.given != seen)
    }

    /// Copies unread bytes into what follows the first `skip` bytes of `buffers`, and says how
    /// many. It sees those of the last look at [`End::unread`], and consumes none.
    #[inline]
    pub fn peek(&self, buffers: &mut [IoSliceMut<'_>], mut skip: usize) -> usize {
        let (mut position, base) = (self.head, self.memory.load(Word::Base, Relaxed));
        for buffer in buffers {
            let skipped = skip.min(buffer.len());
            let length = (buffer.len() - skipped).min((self.given - position) as usize);
            let offset = position.wrapping_sub(base) as usize % M::CAPACITY;
            self.copy(
                Direction::Incoming,
                offset,
                &mut buffer[skipped..][..length],
            );
            (skip, position) = (skip - skipped, position + length as u64);
        }
        (position - self.head) as usize
    }

    #[inline(always)]
    fn copy(&self, direction: Direction, offset: usize, room: &mut [u8]) {
        let (first, second) = pieces(offset, room.len(), M::CAPACITY);
        self.memory.read(direction, offset, &mut room[..first]);
        if second > 0 {
            self.memory.read(direction, 0, &mut room[first..]);
        }
    }

    /// Gives up to `bytes` of those that the last look has seen back to the writer.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> Moved {
        let (before, bytes) = (self.head, bytes.min((self.given - self.head) as usize));
        self.head += bytes as u64;
        if self.has_insisted {
            let must_wake = false;
            return Moved { bytes, must_wake };
        }
        self.announce(Word::Head, self.head);
        let mark = self.memory.load(Word::RoomMark, Relaxed);
        let must_wake = has_crossed(mark, before, self.head);
        Moved { bytes, must_wake }
    }

    /// Ends our writing, and asks the peer to end its own. Gives the position from which our
    /// bytes must be sent again, which is the same each time.
    pub fn leave(&mut self) -> Result<u64, Broken> {
        if let Some(position) = self.resend_from {
            return Ok(position);
        }
        self.announce(Word::Left, 1);
        self.outstanding()?;
        let agreed = self.memory.agree(Direction::Outgoing, self.taken + 1);
        let is_possible = |position: &u64| (self.taken..=self.tail).contains(position);
        self.resend_from = agreed.checked_sub(1).filter(is_possible);
        self.resend_from.ok_or(Broken)
    }

    #[inline]
    pub fn has_peer_left(&self) -> bool {
        self.is_set(Word::Left)
    }

    /// Copies our bytes from `position` on, and says how many. It is none before that of
    /// [`End::leave`].
    pub fn copy_written(&self, position: u64, room: &mut [u8]) -> usize {
        let length = room.len().min((self.tail - position) as usize);
        let offset = self.offset(position);
        self.copy(Direction::Outgoing, offset, &mut room[..length]);
        length
    }

    pub fn note_resent(&self) {
        self.announce(Word::Resent, 1);
    }

    pub fn has_peer_resent(&self) -> bool {
        self.is_set(Word::Resent)
    }

    /// How many of the bytes that we have consumed will come by TCP too, if it is agreed where that
    /// resumes.
    pub fn duplicates(&mut self) -> Result<Option<u64>, Broken> {
        if self.resume.is_none() {
            let agreed = self.memory.agreed(Direction::Incoming, Acquire);
            self.resume = agreed.checked_sub(1);
        }
        let behind = |resume| self.head.checked_sub(resume).ok_or(Broken);
        self.resume.map(behind).transpose()
    }

    /// The same, for an end that has left and cannot wait for the peer to propose a position. It
    /// may still read on, which adds to the duplicates.
    pub fn insist_on_duplicates(&mut self) -> Result<u64, Broken> {
        if self.resume.is_none() {
            self.has_insisted = true;
            let agreed = self.memory.agree(Direction::Incoming, self.head + 1);
            self.resume = agreed.checked_sub(1);
        }
        self.duplicates()?.ok_or(Broken)
    }
}
