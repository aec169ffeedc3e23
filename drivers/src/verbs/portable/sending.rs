//! Sending by `ibv_post_send`.

use std::ptr;

use rdma_sys::{
    ibv_post_send, ibv_qp, ibv_send_flags as Flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, tso_t,
    ud_t,
};

use super::polling::Poller;
use crate::verbs::entry_points::check;
use crate::verbs::mlx5dv::QueuePairLayout;
use crate::verbs::objects::Objects;
use crate::verbs::pool::Slots;
use crate::verbs::queue_pair::LONGEST_INLINE;
use crate::verbs::rings::{Burst, Departure, SEND_BATCH as BATCH, SendRing};
use crate::{Checksums, DeviceError};

/// A frame that has not been posted yet.
#[repr(C, align(64))]
struct Pending {
    request: ibv_send_wr,
    buffer: ibv_sge,
    /// The device copies an inline frame at once, so those stay in these few
    /// kilobytes, where the pool's slots would be cold.
    inline: [u8; LONGEST_INLINE],
}

pub(crate) struct Sends {
    pair: *mut ibv_qp,
    completions: Poller,
    slots: Slots,
    max_inline: usize,
    batch: Box<[Pending; BATCH]>,
    /// Where the provider is libmlx5.
    mlx5_ring: Option<QueuePairLayout>,
}

// SAFETY: the requests point only at memory that this ring and the device use.
unsafe impl Send for Sends {}

impl Sends {
    pub(super) fn new(objects: &Objects) -> Self {
        let slots = objects.send_slots();
        // SAFETY: a `Pending` is numbers and raw pointers.
        let mut batch: Box<[Pending; BATCH]> = unsafe { Box::new_zeroed().assume_init() };
        for pending in batch.iter_mut() {
            pending.request.opcode = ibv_wr_opcode::IBV_WR_SEND;
            pending.request.num_sge = 1;
            pending.buffer.lkey = slots.key();
        }
        Self {
            pair: objects.pair(),
            completions: Poller::new(objects, objects.send_completions()),
            slots,
            max_inline: objects.max_inline().min(LONGEST_INLINE),
            batch,
            // SAFETY: the queue pair is live, and this provider's.
            mlx5_ring: (objects.context().mlx5())
                .and_then(|it| unsafe { it.queue_pair(objects.pair()) }.ok()),
        }
    }

    /// Where a datagram queue pair's frames go from now on.
    pub(in crate::verbs) fn address_to(&mut self, destination: ud_t) {
        for pending in self.batch.iter_mut() {
            pending.request.wr.ud = destination;
        }
    }
}

impl SendRing for Sends {
    #[inline(always)]
    fn reserve(&mut self, number: u64, length: usize) -> *mut u8 {
        let pending = &mut self.batch[number as usize % BATCH];
        let (start, flags) = match length <= self.max_inline {
            true => (pending.inline.as_mut_ptr(), Flags::IBV_SEND_INLINE.0),
            false => (self.slots.address(number), 0),
        };
        pending.request.send_flags = flags;
        pending.buffer.addr = start.expose_provenance() as u64;
        pending.buffer.length = length as u32;
        start
    }

    #[inline(always)]
    fn commit(&mut self, number: u64, is_signalled: bool, checksums: Checksums) {
        let request = &mut self.batch[number as usize % BATCH].request;
        request.wr_id = number + 1;
        if is_signalled {
            request.send_flags |= Flags::IBV_SEND_SIGNALED.0;
        }
        if checksums == Checksums::Device {
            request.send_flags |= Flags::IBV_SEND_IP_CSUM.0;
        }
    }

    fn signal(&mut self, number: u64) {
        self.batch[number as usize % BATCH].request.send_flags |= Flags::IBV_SEND_SIGNALED.0;
    }

    #[inline(always)]
    fn post(&mut self, first: u64, count: usize) -> Result<(), DeviceError> {
        let batch = self.batch.as_mut_ptr();
        // SAFETY: the `count` places from `first` on hold frames, which stay put during the call.
        let code = unsafe {
            let link = |index: usize, next| {
                let pending = batch.add((first as usize + index) % BATCH);
                (*pending).request.sg_list = &raw mut (*pending).buffer;
                (*pending).request.next = next;
                &raw mut (*pending).request
            };
            let mut chain = ptr::null_mut();
            for index in (1..count).rev() {
                std::hint::cold_path();
                chain = link(index, chain);
            }
            ibv_post_send(self.pair, link(0, chain), &mut ptr::null_mut())
        };
        check("ibv_post_send", code)
    }

    /// libmlx5 misplaces the payload of a burst whose headers wrap round its ring, and the adapter
    /// would then follow a stale pointer: `set_tso_eth_seg` in its `qp.c` steps 32 bytes too far.
    fn takes_burst(&self, queued: usize) -> bool {
        const MOST_BLOCKS: u32 = 4;
        self.mlx5_ring.as_ref().is_none_or(|ring| {
            // SAFETY: the record is this queue pair's, and only our own calls write it.
            let posted = u32::from_be(unsafe { (*ring.record)[1] });
            let left = ring.sends.entries - posted % ring.sends.entries;
            left > MOST_BLOCKS * queued as u32 + 2
        })
    }

    fn post_burst(&mut self, number: u64, burst: Burst) -> Result<(), DeviceError> {
        let headers = usize::from(burst.cut.headers);
        let mut payload = ibv_sge {
            addr: burst.start.wrapping_add(headers).expose_provenance() as u64,
            length: (burst.length - headers) as u32,
            lkey: self.slots.key(),
        };
        // SAFETY: a request is numbers and raw pointers.
        let mut request: ibv_send_wr = unsafe { std::mem::zeroed() };
        request.wr_id = number + 1;
        request.opcode = ibv_wr_opcode::IBV_WR_TSO;
        (request.sg_list, request.num_sge) = (&raw mut payload, 1);
        request.send_flags = (Flags::IBV_SEND_SIGNALED | Flags::IBV_SEND_IP_CSUM).0;
        request.bind_mw_tso_union.tso = tso_t {
            hdr: burst.start.cast(),
            hdr_sz: burst.cut.headers,
            mss: burst.cut.segment,
        };
        // SAFETY: the request describes a buffer that stays put until its completion.
        let code = unsafe { ibv_post_send(self.pair, &mut request, &mut ptr::null_mut()) };
        check("ibv_post_send", code)
    }

    #[inline]
    fn poll(&mut self) -> Result<Option<Departure>, DeviceError> {
        self.completions.poll(|queue, timestamp| Departure {
            // SAFETY: the queue is at a completion.
            count: unsafe { (*queue).wr_id },
            timestamp,
        })
    }

    fn start_timestamps(&mut self) -> bool {
        self.completions.start_timestamps()
    }
}
