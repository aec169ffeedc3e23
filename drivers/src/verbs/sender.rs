//! The send queue. Short frames go inline, and few sends ask for a completion.

use std::num::NonZeroU64;
use std::{ptr, slice};

use rdma_sys::{ibv_post_send, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode};

use super::burst::{self, Bursts};
use super::completion::CompletionQueue;
use super::entry_points::check;
use super::pool::Slots;
use super::queue_pair::{QueuePair, SEND_DEPTH as DEPTH};
use crate::headers::SHORTEST_FRAME;
use crate::{Checksums, Cut, DeviceError, TransmitError};

/// One send in this many is signalled. Its completion frees all before it.
const SIGNAL_INTERVAL: u64 = 64;
/// The most frames that wait for one doorbell.
const BATCH: usize = 32;
/// How often a timed flush looks for its completion: for some tens of microseconds.
const POLLS_FOR_TIMESTAMP: u32 = 4096;
const LONGEST_INLINE: usize = 256;

/// A frame that has not been posted yet.
#[repr(C, align(64))]
struct Pending {
    request: ibv_send_wr,
    buffer: ibv_sge,
    /// The device copies an inline frame at once, so those stay in these few
    /// kilobytes, where the pool's slots would be cold.
    inline: [u8; LONGEST_INLINE],
}

pub(super) struct Sender {
    completions: CompletionQueue,
    slots: Slots,
    max_frame: usize,
    max_inline: usize,
    batch: Box<[Pending; BATCH]>,
    /// How many frames are in `batch`.
    waiting: usize,
    /// Whether the next place in `batch` holds a frame that awaits its `commit`.
    reserved: bool,
    /// How many frames have been posted, and how many of those have completed.
    posted: u64,
    completed: u64,
    too_long: u64,
    /// Where the device has segmentation offload.
    bursts: Option<Bursts>,
}

// SAFETY: the requests point only at memory that this sender and the device use.
unsafe impl Send for Sender {}

impl Sender {
    /// # Safety
    /// There are `DEPTH` slots, of at least `max_frame` and `SHORTEST_FRAME` bytes, which outlive the sender.
    pub(super) unsafe fn new(
        completions: CompletionQueue,
        slots: Slots,
        max_frame: usize,
        max_inline: usize,
        bursts: Option<Bursts>,
    ) -> Self {
        // SAFETY: a `Pending` is numbers and raw pointers.
        let mut batch: Box<[Pending; BATCH]> = unsafe { Box::new_zeroed().assume_init() };
        for pending in batch.iter_mut() {
            pending.request.opcode = ibv_wr_opcode::IBV_WR_SEND;
            pending.request.num_sge = 1;
            pending.buffer.lkey = slots.key;
        }
        Self {
            completions,
            slots,
            max_frame,
            max_inline: max_inline.min(LONGEST_INLINE),
            batch,
            waiting: 0,
            reserved: false,
            posted: 0,
            completed: 0,
            too_long: 0,
            bursts,
        }
    }

    #[inline]
    pub(super) fn posted(&self) -> u64 {
        self.posted
    }

    #[inline]
    pub(super) fn too_long(&self) -> u64 {
        self.too_long
    }

    #[inline]
    pub(super) fn longest_burst(&self) -> usize {
        self.bursts.as_ref().map_or(0, |_| burst::LONGEST)
    }

    pub(super) fn start_timestamps(&mut self) {
        self.completions.start_timestamps();
    }

    /// Where a datagram queue pair's frames go from now on.
    pub(super) fn address_to(&mut self, destination: rdma_sys::ud_t) {
        for pending in self.batch.iter_mut() {
            pending.request.wr.ud = destination;
        }
    }

    #[inline]
    pub(super) fn reserve(
        &mut self,
        pair: &QueuePair,
        length: usize,
    ) -> Result<&mut [u8], TransmitError> {
        self.reserved = false;
        if length > self.max_frame {
            self.too_long += 1;
            return Err(TransmitError::TooLong);
        }
        if self.waiting == BATCH || self.is_full() {
            self.make_room(pair)?;
        }
        let padded = length.max(SHORTEST_FRAME);
        let sequence = self.next_sequence() as usize;
        let slot = self.slots.address(sequence % DEPTH);
        let pending = &mut self.batch[sequence % BATCH];
        let (start, flags) = match padded <= self.max_inline {
            true => (
                pending.inline.as_mut_ptr(),
                ibv_send_flags::IBV_SEND_INLINE.0,
            ),
            false => (slot, 0),
        };
        pending.request.send_flags = flags;
        pending.buffer.addr = start.expose_provenance() as u64;
        pending.buffer.length = padded as u32;
        self.reserved = true;
        // SAFETY: either place has room for `padded` bytes. The queue is not
        // full, so the send that last used the slot has completed.
        unsafe {
            if length < SHORTEST_FRAME {
                start.write_bytes(0, SHORTEST_FRAME);
            }
            Ok(slice::from_raw_parts_mut(start, length))
        }
    }

    #[inline]
    pub(super) fn commit(&mut self, checksums: Checksums) {
        if !std::mem::take(&mut self.reserved) {
            return;
        }
        let sent = self.next_sequence() + 1;
        let request = &mut self.batch[(sent - 1) as usize % BATCH].request;
        request.wr_id = sent;
        if sent.is_multiple_of(SIGNAL_INTERVAL) {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        if checksums == Checksums::Device {
            request.send_flags |= ibv_send_flags::IBV_SEND_IP_CSUM.0;
        }
        self.waiting += 1;
    }

    #[inline(always)]
    pub(super) fn flush(&mut self, pair: &QueuePair) -> Result<(), DeviceError> {
        if self.waiting == 0 {
            return Ok(());
        }
        let count = std::mem::take(&mut self.waiting);
        let batch = self.batch.as_mut_ptr();
        // SAFETY: the `count` places after the last one posted hold frames, which stay put during the call.
        let code = unsafe {
            let link = |index: usize, next| {
                let pending = batch.add((self.posted as usize + index) % BATCH);
                (*pending).request.sg_list = &raw mut (*pending).buffer;
                (*pending).request.next = next;
                &raw mut (*pending).request
            };
            let mut chain = ptr::null_mut();
            for index in (1..count).rev() {
                std::hint::cold_path();
                chain = link(index, chain);
            }
            let chain = link(0, chain);
            ibv_post_send(pair.as_ptr(), chain, &mut ptr::null_mut())
        };
        self.posted += count as u64;
        check("ibv_post_send", code)
    }

    pub(super) fn flush_timed(
        &mut self,
        pair: &QueuePair,
    ) -> Result<Option<NonZeroU64>, DeviceError> {
        if self.waiting == 0 || !self.completions.reads_timestamps() {
            return self.flush(pair).map(|()| None);
        }
        let last = &mut self.batch[(self.next_sequence() - 1) as usize % BATCH];
        last.request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        self.flush(pair)?;
        for _ in 0..POLLS_FOR_TIMESTAMP {
            if let Some(completion) = self.completions.poll()? {
                self.completed = completion.id;
                if self.completed == self.posted {
                    return Ok(completion.timestamp);
                }
            }
        }
        Ok(None)
    }

    pub(super) fn reserve_burst(
        &mut self,
        pair: &QueuePair,
        length: usize,
        cut: Cut,
    ) -> Result<&mut [u8], TransmitError> {
        self.reserved = false;
        self.make_room(pair)?;
        while self.reap_one()? {}
        let headers = usize::from(cut.headers);
        let fits = (headers + 1..=burst::LONGEST).contains(&length)
            && cut.headers <= burst::LONGEST_HEADERS
            && headers + usize::from(cut.segment) <= self.max_frame;
        let Some(bursts) = self.bursts.as_mut().filter(|_| fits) else {
            self.too_long += 1;
            return Err(TransmitError::TooLong);
        };
        let start = bursts
            .reserve(self.completed, length, cut)
            .ok_or(TransmitError::Full)?;
        // SAFETY: the slot has room for the longest burst, and its last one has completed.
        Ok(unsafe { slice::from_raw_parts_mut(start, length) })
    }

    pub(super) fn commit_burst(&mut self, pair: &QueuePair) -> Result<(), DeviceError> {
        self.flush(pair)?;
        let sent = self.posted + 1;
        let Some((mut request, mut payload)) = self.bursts.as_mut().and_then(|it| it.take(sent))
        else {
            return Ok(());
        };
        request.sg_list = &raw mut payload;
        self.posted = sent;
        // SAFETY: the request describes a slot that stays put until its completion.
        let code = unsafe { ibv_post_send(pair.as_ptr(), &mut request, &mut ptr::null_mut()) };
        check("ibv_post_send", code)
    }

    /// Forgets the sends that a reset of the queue pair has cleared.
    pub(super) fn restart(&mut self) {
        self.completed = self.posted;
    }

    /// Frees the slots of completed sends, if a completion is due.
    #[inline]
    pub(super) fn reap(&mut self) -> Result<(), DeviceError> {
        while self.posted - self.completed >= SIGNAL_INTERVAL && self.reap_one()? {}
        Ok(())
    }

    #[inline]
    fn reap_one(&mut self) -> Result<bool, DeviceError> {
        let completion = self.completions.poll()?;
        Ok(completion.map(|it| self.completed = it.id).is_some())
    }

    #[inline]
    pub(super) fn next_sequence(&self) -> u64 {
        self.posted + self.waiting as u64
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.next_sequence() - self.completed >= DEPTH as u64
    }

    #[cold]
    fn make_room(&mut self, pair: &QueuePair) -> Result<(), TransmitError> {
        self.flush(pair)?;
        self.reap()?;
        match self.is_full() {
            true => Err(TransmitError::Full),
            false => Ok(()),
        }
    }
}
