//! A queue of bytes that grows on demand and can be read anywhere.

use crate::footprint::{self, Visit};
use core::ops::DerefMut;

/// A run of bytes in two pieces, either of which may be empty.
pub(crate) type Pieces<'a> = [&'a [u8]; 2];

/// Joins the pieces in `room`, which has just their length.
#[inline(always)]
pub(crate) fn copy([first, second]: Pieces<'_>, room: &mut [u8]) {
    let (front, back) = room.split_at_mut(first.len());
    front.copy_from_slice(first);
    if !second.is_empty() {
        back.copy_from_slice(second);
    }
}

pub(crate) struct Ring<S = Box<[u8]>> {
    /// Its length is a power of two.
    storage: S,
    head: usize,
    length: usize,
}

impl Ring {
    pub(crate) fn new(capacity: usize) -> Self {
        Self::over(vec![0; capacity.next_power_of_two()].into())
    }

    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        if !self.push_straight(bytes) {
            self.push_growing(bytes);
        }
    }

    fn push_growing(&mut self, bytes: &[u8]) {
        let needed = self.length + bytes.len();
        if needed > self.capacity() {
            self.move_to(vec![0; needed.next_power_of_two()].into());
        }
        self.push_around(bytes);
    }
}

impl<S: DerefMut<Target = [u8]>> Ring<S> {
    pub(crate) fn over(storage: S) -> Self {
        Self {
            storage,
            head: 0,
            length: 0,
        }
    }

    pub(crate) fn storage(&self) -> &S {
        &self.storage
    }

    /// Where the first byte lies in the storage.
    #[inline]
    pub(crate) fn head(&self) -> usize {
        self.head
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn capacity(&self) -> usize {
        self.storage.len()
    }

    /// Says whether the bytes had room before the end of the storage. If not, nothing has changed.
    #[inline(always)]
    pub(crate) fn push_straight(&mut self, bytes: &[u8]) -> bool {
        let tail = self.head + self.length;
        let Some(room) = self.storage.get_mut(tail..tail + bytes.len()) else {
            return false;
        };
        room.copy_from_slice(bytes);
        self.length += bytes.len();
        true
    }

    /// For bytes that fit its capacity.
    pub(crate) fn push_around(&mut self, bytes: &[u8]) {
        let tail = self.wrap(self.head + self.length);
        let (first, second) = bytes.split_at(bytes.len().min(self.capacity() - tail));
        self.storage[tail..tail + first.len()].copy_from_slice(first);
        self.storage[..second.len()].copy_from_slice(second);
        self.length += bytes.len();
    }

    /// Gives the old storage, unchanged. The head stays where it is, so the new one is larger unless
    /// the ring is empty.
    #[cold]
    pub(crate) fn move_to(&mut self, storage: S) -> S {
        let mut new = Self {
            head: self.head,
            ..Self::over(storage)
        };
        for piece in self.get(0, self.length) {
            new.push_around(piece);
        }
        core::mem::replace(self, new).storage
    }

    /// The `length` bytes that lie `offset` from the front.
    #[inline(always)]
    pub(crate) fn get(&self, offset: usize, length: usize) -> Pieces<'_> {
        debug_assert!(offset + length <= self.length);
        let (wrapped, straight) = self.storage.split_at(self.wrap(self.head + offset));
        match straight.get(..length) {
            Some(whole) => [whole, &[]],
            None => [straight, &wrapped[..length - straight.len()]],
        }
    }

    /// The first `length` bytes, unless they go round the end of the storage.
    #[inline(always)]
    pub(crate) fn straight(&self, length: usize) -> Option<&[u8]> {
        self.storage.get(self.head..)?.get(..length)
    }

    /// Drops `count` bytes from the front. An empty ring starts over, to stay in the cache.
    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.length -= count;
        self.head = match self.length {
            0 => 0,
            _ => self.wrap(self.head + count),
        };
    }

    /// Shows where the next bytes will go.
    pub(crate) fn visit(&self, visit: Visit) {
        let tail = &self.storage[self.wrap(self.head + self.length)..];
        visit(tail.as_ptr(), tail.len().min(footprint::MESSAGE));
    }

    #[inline]
    fn wrap(&self, position: usize) -> usize {
        position & (self.storage.len() - 1)
    }
}
