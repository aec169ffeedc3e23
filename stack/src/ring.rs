//! A queue of bytes that grows on demand and can be read anywhere.

use crate::footprint::{self, Visit};

/// A run of bytes in two pieces, either of which may be empty.
pub(crate) type Pieces<'a> = [&'a [u8]; 2];

/// Joins the pieces in `room`, which has just their length.
#[inline]
pub(crate) fn copy([first, second]: Pieces<'_>, room: &mut [u8]) {
    let (front, back) = room.split_at_mut(first.len());
    front.copy_from_slice(first);
    if !second.is_empty() {
        back.copy_from_slice(second);
    }
}

pub(crate) struct Ring {
    /// Its length is a power of two.
    storage: Box<[u8]>,
    head: usize,
    length: usize,
}

impl Ring {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            storage: vec![0; capacity.next_power_of_two()].into(),
            head: 0,
            length: 0,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn capacity(&self) -> usize {
        self.storage.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        let tail = self.head + self.length;
        match self.storage.get_mut(tail..tail + bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => self.write_around(bytes),
        }
        self.length += bytes.len();
    }

    fn write_around(&mut self, bytes: &[u8]) {
        if self.length + bytes.len() > self.capacity() {
            self.grow(self.length + bytes.len());
        }
        let tail = self.wrap(self.head + self.length);
        let (first, second) = bytes.split_at(bytes.len().min(self.capacity() - tail));
        self.storage[tail..tail + first.len()].copy_from_slice(first);
        self.storage[..second.len()].copy_from_slice(second);
    }

    #[cold]
    fn grow(&mut self, capacity: usize) {
        let mut larger = Self::new(capacity);
        for piece in self.get(0, self.length) {
            larger.push(piece);
        }
        *self = larger;
    }

    /// The `length` bytes that lie `offset` from the front.
    #[inline]
    pub(crate) fn get(&self, offset: usize, length: usize) -> Pieces<'_> {
        debug_assert!(offset + length <= self.length);
        let (wrapped, straight) = self.storage.split_at(self.wrap(self.head + offset));
        match straight.get(..length) {
            Some(whole) => [whole, &[]],
            None => [straight, &wrapped[..length - straight.len()]],
        }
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
