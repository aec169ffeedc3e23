//! The bytes that the peer has not acknowledged, in memory that outlives the process if the stack has
//! been given a [`Store`].

use super::record::Record;
use super::seq::Seq;
use crate::footprint::{self, Visit};
use crate::ring::{Pieces, Ring};
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

/// Memory that another process reads once this one has died.
pub trait Store: Sync {
    /// One that is not live.
    fn record(&self) -> Option<&'static Record>;
    fn free_record(&self, record: &'static Record);
    /// `size` is a power of two, and at least a page.
    fn block(&self, size: usize) -> Option<Block>;
    fn free_block(&self, block: Block);
}

/// A piece of a [`Store`]'s file.
#[derive(Default)]
pub struct Block {
    pub bytes: &'static mut [u8],
    pub offset: u64,
}

/// Stands in where there is no record, so that keeping one up takes no branch.
static UNREAD: Record = Record {
    front: AtomicU64::new(0),
    written: AtomicU32::new(0),
    sent: AtomicU32::new(0),
    received: AtomicU32::new(0),
    unread: AtomicU32::new(0),
    block: AtomicU64::new(0),
    flags: AtomicU32::new(0),
    addresses: [const { [const { AtomicU32::new(0) }; 4] }; 2],
    ports: [const { AtomicU32::new(0) }; 2],
    interface: AtomicU32::new(0),
    tos: AtomicU32::new(0),
    ttl: AtomicU32::new(0),
    mss: AtomicU32::new(0),
    shifts: AtomicU32::new(0),
    timestamp_offset: AtomicU32::new(0),
    is_outgoing: AtomicU32::new(0),
};

/// With this layout both variants have their bytes in one place, and reading them takes no branch.
#[repr(C)]
enum Storage {
    Own(Box<[u8]>),
    Stored(&'static mut [u8], u64, &'static dyn Store),
}

impl Storage {
    fn new(size: usize, store: Option<&'static dyn Store>) -> Self {
        match store.and_then(|store| Some((store.block(size)?, store))) {
            Some((Block { bytes, offset }, store)) => Self::Stored(bytes, offset, store),
            None => Self::Own(vec![0; size].into()),
        }
    }

    /// For [`Record::block`].
    fn place(&self) -> u64 {
        match self {
            Self::Own(_) => 0,
            Self::Stored(bytes, offset, _) => offset | u64::from(bytes.len().ilog2()),
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Self::Stored(bytes, offset, store) = self {
            let (bytes, offset) = (core::mem::take(bytes), *offset);
            store.free_block(Block { bytes, offset });
        }
    }
}

impl Deref for Storage {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Stored(bytes, ..) => bytes,
        }
    }
}

impl DerefMut for Storage {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Stored(bytes, ..) => bytes,
        }
    }
}

/// It keeps the record's `front`, `written` and `block` true. The connection sees to the rest.
pub(super) struct SendQueue {
    ring: Ring<Storage>,
    record: &'static Record,
    store: Option<&'static dyn Store>,
}

impl SendQueue {
    pub(super) const SMALL: usize = 4096;

    pub(super) fn new(store: Option<&'static dyn Store>) -> Self {
        let (record, store) = store.and_then(|it| Some((it.record()?, it))).unzip();
        let queue = Self {
            ring: Ring::over(Storage::new(Self::SMALL, store)),
            record: record.unwrap_or(&UNREAD),
            store,
        };
        queue.publish_block();
        queue
    }

    /// For a connection that has ended.
    pub(super) fn none() -> Self {
        Self {
            ring: Ring::over(Storage::new(1, None)),
            record: &UNREAD,
            store: None,
        }
    }

    #[inline(always)]
    pub(super) fn record(&self) -> &'static Record {
        self.record
    }

    /// Whether its bytes would outlive the process.
    pub(super) fn is_stored(&self) -> bool {
        self.ring.storage().place() != 0
    }

    /// Gives up the record, so that nobody finishes the connection for us.
    pub(super) fn drop_record(&mut self) {
        let record = core::mem::replace(&mut self.record, &UNREAD);
        if let Some(store) = self.store.take() {
            record.flags.store(0, Release);
            store.free_record(record);
        }
    }

    /// Gives its first byte a sequence number. The record is not live yet.
    pub(super) fn number_from(&self, start: Seq) {
        self.publish_front(start);
        self.record.written.store((start + self.len()).0, Release);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ring.len()
    }

    pub(super) fn capacity(&self) -> usize {
        self.ring.capacity()
    }

    #[inline]
    pub(super) fn get(&self, offset: usize, length: usize) -> Pieces<'_> {
        self.ring.get(offset, length)
    }

    #[inline]
    pub(super) fn push(&mut self, bytes: &[u8]) {
        if !self.ring.push_straight(bytes) {
            self.push_around(bytes);
        }
        let written = Seq(self.record.written.load(Relaxed)) + bytes.len();
        self.record.written.store(written.0, Release);
    }

    #[inline(never)]
    fn push_around(&mut self, bytes: &[u8]) {
        let needed = self.len() + bytes.len();
        if needed > self.capacity() {
            self.move_to(needed.next_power_of_two());
        }
        self.ring.push_around(bytes);
    }

    /// Drops `count` bytes, now that the peer has acknowledged all before `ack`.
    #[inline]
    pub(super) fn release(&mut self, count: usize, ack: Seq) {
        self.ring.consume(count);
        self.publish_front(ack);
    }

    /// For one that is empty.
    pub(super) fn shrink(&mut self) {
        if self.capacity() > Self::SMALL {
            self.move_to(Self::SMALL);
        }
    }

    /// The old block is freed only once the record names the new one.
    #[cold]
    fn move_to(&mut self, size: usize) {
        let _old = self.ring.move_to(Storage::new(size, self.store));
        self.publish_block();
    }

    fn publish_block(&self) {
        (self.record.block).store(self.ring.storage().place(), Release);
    }

    #[inline]
    fn publish_front(&self, start: Seq) {
        let front = u64::from(start.0) << 32 | self.ring.head() as u64;
        self.record.front.store(front, Release);
    }

    pub(super) fn visit(&self, visit: Visit) {
        footprint::value(self.record, visit);
        self.ring.visit(visit);
    }
}

/// The record ends before its block can be another's.
impl Drop for SendQueue {
    fn drop(&mut self) {
        self.drop_record();
    }
}
