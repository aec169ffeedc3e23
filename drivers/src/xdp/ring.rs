//! The single-producer, single-consumer rings of an AF_XDP socket. Positions
//! count up and wrap; the capacity is a power of two.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::Errno;
use rustix::net::xdp::{XdpRingFlags, XdpRingOffset};

use crate::mapping::Mapping;

pub(super) struct Ring<T> {
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    flags: *const AtomicU32,
    entries: *mut T,
    mask: u32,
    _mapping: Mapping,
}

// SAFETY: the pointers lead into the mapping, which moves with them.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T: Copy> Ring<T> {
    /// # Safety
    /// `page` must name a ring of the socket that has `capacity` entries of
    /// type `T`, and `layout` must be the kernel's for it.
    pub(super) unsafe fn map(
        socket: BorrowedFd<'_>,
        page: u64,
        layout: XdpRingOffset,
        capacity: u32,
    ) -> Result<Self, Errno> {
        let length = layout.desc as usize + capacity as usize * size_of::<T>();
        Self::within(Mapping::shared(socket, page, length)?, layout, capacity)
    }

    fn within(mapping: Mapping, layout: XdpRingOffset, capacity: u32) -> Result<Self, Errno> {
        Ok(Self {
            producer: mapping.at(layout.producer),
            consumer: mapping.at(layout.consumer),
            flags: mapping.at(layout.flags.ok_or(Errno::OPNOTSUPP)?),
            entries: mapping.at(layout.desc),
            mask: capacity - 1,
            _mapping: mapping,
        })
    }

    #[inline]
    fn word(&self, word: *const AtomicU32) -> &AtomicU32 {
        // SAFETY: only our own three pointers are passed, and the mapping lives.
        unsafe { &*word }
    }

    #[inline]
    fn read(&self, position: u32) -> T {
        // SAFETY: the masked position is inside the ring.
        unsafe { self.entries.add((position & self.mask) as usize).read() }
    }

    #[inline]
    fn write(&mut self, position: u32, entry: T) {
        // SAFETY: the masked position is inside the ring.
        unsafe {
            self.entries
                .add((position & self.mask) as usize)
                .write(entry)
        }
    }
}

/// Our end of a ring that the kernel reads. It has no check for room: each is
/// as long as the number of chunks that can be in it.
pub(super) struct Producer<T> {
    ring: Ring<T>,
    next: u32,
}

impl<T: Copy> Producer<T> {
    pub(super) fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.producer).load(Relaxed);
        Self { ring, next }
    }

    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        self.ring.write(self.next, entry);
        self.next = self.next.wrapping_add(1);
    }

    /// Lets the kernel see what was pushed.
    #[inline]
    pub(super) fn publish(&mut self) {
        self.ring.word(self.ring.producer).store(self.next, Release);
    }

    /// The entries that the kernel has not taken yet, oldest first.
    #[inline]
    pub(super) fn waiting(&self) -> impl ExactSizeIterator<Item = T> {
        let first = self.ring.word(self.ring.consumer).load(Acquire);
        (0..self.next.wrapping_sub(first)).map(move |n| self.ring.read(first.wrapping_add(n)))
    }

    /// Whether the NIC's driver has stopped looking at this ring.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        let flags = self.ring.word(self.ring.flags).load(Relaxed);
        flags & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }
}

#[cfg(test)]
impl<T: Copy> Producer<T> {
    /// Does what a NIC's driver would.
    pub(super) fn set_needs_wakeup(&self, needs: bool) {
        let flags = u32::from(needs) * XdpRingFlags::XDP_RING_NEED_WAKEUP.bits();
        self.ring.word(self.ring.flags).store(flags, Relaxed);
    }
}

/// Our end of a ring that the kernel writes.
pub(super) struct Consumer<T> {
    ring: Ring<T>,
    next: u32,
}

impl<T: Copy> Consumer<T> {
    pub(super) fn new(ring: Ring<T>) -> Self {
        let next = ring.word(ring.consumer).load(Relaxed);
        Self { ring, next }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<T> {
        if self.ring.word(self.ring.producer).load(Acquire) == self.next {
            return None;
        }
        let entry = self.ring.read(self.next);
        self.next = self.next.wrapping_add(1);
        self.ring.word(self.ring.consumer).store(self.next, Release);
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYOUT: XdpRingOffset = XdpRingOffset {
        producer: 0,
        consumer: 64,
        flags: Some(128),
        desc: 192,
    };

    /// Both ends of one ring of four entries, with its positions at `start`.
    fn ends(start: u32) -> (Producer<u64>, Consumer<u64>) {
        let file = rustix::fs::memfd_create(c"ring", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 4096).unwrap();
        let view = || {
            let mapping = Mapping::shared(std::os::fd::AsFd::as_fd(&file), 0, 4096).unwrap();
            Ring::within(mapping, LAYOUT, 4).unwrap()
        };
        let ring = view();
        ring.word(ring.producer).store(start, Relaxed);
        ring.word(ring.consumer).store(start, Relaxed);
        (Producer::new(ring), Consumer::new(view()))
    }

    #[test]
    fn entries_keep_their_order_while_positions_wrap() {
        let (mut producer, mut consumer) = ends(u32::MAX - 5);
        for batch in [0..3, 3..7, 7..8, 8..12] {
            batch.clone().for_each(|entry| producer.push(entry));
            assert_eq!(consumer.pop(), None, "nothing is published yet");
            producer.publish();
            assert!(producer.waiting().eq(batch.clone()));
            assert!(std::iter::from_fn(|| consumer.pop()).eq(batch));
            assert_eq!(producer.waiting().len(), 0);
        }
    }
}
