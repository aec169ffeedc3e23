//! The send queue's accounts. Few sends ask for a completion, and each frees all before it.

use std::num::NonZeroU64;
use std::slice;

use sidewire_sys::clock;

use super::burst::{self, Bursts};
use super::objects::Objects;
use super::rings::{SEND_BATCH, SEND_DEPTH, SendRing};
use crate::headers::SHORTEST_FRAME;
use crate::{Checksums, Cut, DeviceError, TransmitError};

/// One send in this many is signalled.
const SIGNAL_INTERVAL: u64 = 64;
/// In nanoseconds: how long a timed flush looks for its completion.
const WAIT_FOR_TIMESTAMP: u64 = 50_000;

pub(super) struct Sender<Ring> {
    ring: Ring,
    max_frame: usize,
    /// How many frames have been committed, how many of those posted, and how many completed.
    committed: u64,
    posted: u64,
    completed: u64,
    /// Up to this many frames can be committed without a look at the other two counts.
    limit: u64,
    /// Whether the next send has a frame that awaits its `commit`.
    reserved: bool,
    reads_timestamps: bool,
    /// Frames that were too long, or that a reset has dropped before they were posted.
    unsent: u64,
    /// Where the device has segmentation offload.
    bursts: Option<Bursts>,
}

// SAFETY: the bursts' slots are memory that only this sender and the device use.
unsafe impl<Ring: SendRing> Send for Sender<Ring> {}

impl<Ring: SendRing> Sender<Ring> {
    /// # Safety
    /// The ring is that of the objects, which outlive the sender.
    pub(super) unsafe fn new(ring: Ring, objects: &Objects) -> Self {
        Self {
            ring,
            max_frame: objects.shape().max_frame,
            committed: 0,
            posted: 0,
            completed: 0,
            limit: 0,
            reserved: false,
            reads_timestamps: false,
            unsent: 0,
            bursts: objects.burst_slots().map(Bursts::new),
        }
    }

    pub(super) fn ring(&mut self) -> &mut Ring {
        &mut self.ring
    }

    pub(super) fn committed(&self) -> u64 {
        self.committed
    }

    pub(super) fn posted(&self) -> u64 {
        self.posted
    }

    pub(super) fn unsent(&self) -> u64 {
        self.unsent
    }

    pub(super) fn longest_burst(&self) -> usize {
        let queued = (self.committed - self.posted) as usize;
        usize::from(self.bursts.is_some() && self.ring.takes_burst(queued)) * burst::LONGEST
    }

    pub(super) fn start_timestamps(&mut self) {
        self.reads_timestamps = self.ring.start_timestamps();
    }

    /// Whether a frame of this length needs neither padding nor any other care.
    #[inline(always)]
    pub(super) fn has_room_for(&self, length: usize) -> bool {
        (SHORTEST_FRAME..=self.max_frame).contains(&length) && self.committed < self.limit
    }

    /// # Safety
    /// The length fits a slot, and the queue is not full.
    #[inline(always)]
    pub(super) unsafe fn reserve_unchecked(&mut self, length: usize) -> &mut [u8] {
        self.reserved = true;
        // SAFETY: the ring gives so many bytes, and the send that last used them has completed.
        unsafe { slice::from_raw_parts_mut(self.ring.reserve(self.committed, length), length) }
    }

    pub(super) fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        self.check_room(length)?;
        // SAFETY: there is room, and every slot holds the shortest frame.
        let padded = unsafe { self.reserve_unchecked(length.max(SHORTEST_FRAME)) };
        let (frame, padding) = padded.split_at_mut(length);
        padding.fill(0);
        Ok(frame)
    }

    fn check_room(&mut self, length: usize) -> Result<(), TransmitError> {
        self.reserved = false;
        if length > self.max_frame {
            self.unsent += 1;
            return Err(TransmitError::TooLong);
        }
        self.raise_limit();
        match self.committed < self.limit {
            true => Ok(()),
            false => self.make_room(),
        }
    }

    fn make_room(&mut self) -> Result<(), TransmitError> {
        self.flush()?;
        self.reap()?;
        (self.committed < self.limit)
            .then_some(())
            .ok_or(TransmitError::Full)
    }

    #[inline(always)]
    fn raise_limit(&mut self) {
        self.limit = (self.posted + SEND_BATCH as u64).min(self.completed + SEND_DEPTH as u64);
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, checksums: Checksums) {
        if std::mem::take(&mut self.reserved) {
            let number = self.committed;
            self.committed += 1;
            let is_signalled = self.committed.is_multiple_of(SIGNAL_INTERVAL);
            self.ring.commit(number, is_signalled, checksums);
        }
    }

    /// `commit` and `flush`, if the reserved frame is the only one and is not to be signalled.
    #[inline(always)]
    pub(super) fn send_alone(&mut self, checksums: Checksums) -> Option<Result<(), DeviceError>> {
        let (number, next) = (self.committed, self.committed + 1);
        if !self.reserved || number != self.posted || next.is_multiple_of(SIGNAL_INTERVAL) {
            return None;
        }
        let sent = self.ring.send_alone(number, checksums);
        (self.reserved, self.committed, self.posted) = (false, next, next);
        self.raise_limit();
        Some(sent)
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) -> Result<(), DeviceError> {
        let (first, end) = (self.posted, self.committed);
        if first == end {
            return Ok(());
        }
        let posted = self.ring.post(first, (end - first) as usize);
        self.posted = end;
        self.raise_limit();
        posted
    }

    pub(super) fn flush_timed(&mut self) -> Result<Option<NonZeroU64>, DeviceError> {
        if self.posted == self.committed || !self.reads_timestamps {
            return self.flush().map(|()| None);
        }
        self.ring.signal(self.committed - 1);
        self.flush()?;
        let deadline = clock::monotonic() + WAIT_FOR_TIMESTAMP;
        loop {
            let is_late = clock::monotonic() > deadline;
            while let Some(departure) = self.ring.poll()? {
                self.completed = departure.count;
                if self.completed == self.posted {
                    return Ok(departure.timestamp);
                }
            }
            if is_late {
                return Ok(None);
            }
        }
    }

    pub(super) fn reserve_burst(
        &mut self,
        length: usize,
        cut: Cut,
    ) -> Result<&mut [u8], TransmitError> {
        self.reserved = false;
        self.make_room()?;
        while self.reap_one()? {}
        let headers = usize::from(cut.headers);
        let fits = (headers + 1..=burst::LONGEST).contains(&length)
            && cut.headers <= burst::LONGEST_HEADERS
            && headers + usize::from(cut.segment) <= self.max_frame;
        let Some(bursts) = self.bursts.as_mut().filter(|_| fits) else {
            self.unsent += 1;
            return Err(TransmitError::TooLong);
        };
        let start = (self.ring.takes_burst(0)).then(|| bursts.reserve(self.completed, length, cut));
        let start = start.flatten().ok_or(TransmitError::Full)?;
        // SAFETY: the slot has room for the longest burst, and its last one has completed.
        Ok(unsafe { slice::from_raw_parts_mut(start, length) })
    }

    pub(super) fn commit_burst(&mut self) -> Result<(), DeviceError> {
        self.flush()?;
        let number = self.committed;
        let Some(burst) = self.bursts.as_mut().and_then(|it| it.take(number)) else {
            return Ok(());
        };
        (self.committed, self.posted) = (number + 1, number + 1);
        self.ring.post_burst(number, burst)
    }

    /// Forgets the sends that a reset of the queue pair has cleared.
    pub(super) fn restart(&mut self) {
        self.ring.restart();
        self.unsent += self.committed - self.posted;
        (self.committed, self.completed, self.reserved) = (self.posted, self.posted, false);
        self.raise_limit();
    }

    /// Frees the slots of completed sends, if a completion is due.
    #[inline(always)]
    pub(super) fn reap_if_due(&mut self) -> Result<(), DeviceError> {
        match self.posted - self.completed >= SIGNAL_INTERVAL {
            true => self.reap(),
            false => Ok(()),
        }
    }

    /// A send that fails gives a completion, whether or not it was signalled.
    #[inline(never)]
    pub(super) fn reap(&mut self) -> Result<(), DeviceError> {
        while self.reap_one()? {}
        self.raise_limit();
        Ok(())
    }

    fn reap_one(&mut self) -> Result<bool, DeviceError> {
        let departure = self.ring.poll()?;
        Ok(departure.map(|it| self.completed = it.count).is_some())
    }
}
