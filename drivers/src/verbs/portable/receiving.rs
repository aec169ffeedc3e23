//! Receiving by `ibv_post_recv`.

use std::mem::MaybeUninit;
use std::ptr;

use rdma_sys::{
    ibv_post_recv, ibv_qp, ibv_recv_wr, ibv_req_notify_cq, ibv_sge, ibv_wc_flags,
    ibv_wc_read_byte_len, ibv_wc_read_wc_flags,
};

use super::polling::Poller;
use crate::DeviceError;
use crate::verbs::entry_points::check;
use crate::verbs::objects::Objects;
use crate::verbs::pool::Slots;
use crate::verbs::rings::{Arrival, RECEIVE_BATCH as BATCH, ReceiveRing};

pub(crate) struct Receives {
    pair: *mut ibv_qp,
    completions: Poller,
    slots: Slots,
}

// SAFETY: no verbs object is tied to the thread that made it.
unsafe impl Send for Receives {}

impl Receives {
    pub(super) fn new(objects: &Objects) -> Self {
        Self {
            pair: objects.pair(),
            completions: Poller::new(objects, objects.receive_completions()),
            slots: objects.receive_slots(),
        }
    }
}

impl ReceiveRing for Receives {
    #[inline(always)]
    fn poll(&mut self) -> Result<Option<Arrival>, DeviceError> {
        // SAFETY: the queue is at a completion, and was made to give its length.
        self.completions.poll(|queue, timestamp| unsafe {
            Arrival {
                length: ibv_wc_read_byte_len(queue) as usize,
                checksums_verified: ibv_wc_read_wc_flags(queue) & ibv_wc_flags::IBV_WC_IP_CSUM_OK.0
                    != 0,
                timestamp,
            }
        })
    }

    #[inline(never)]
    fn post(&mut self, first: u64) -> Result<(), DeviceError> {
        let mut buffers: [ibv_sge; BATCH] = std::array::from_fn(|index| ibv_sge {
            addr: self.slots.address(first + index as u64).expose_provenance() as u64,
            length: self.slots.size() as u32,
            lkey: self.slots.key(),
        });
        let mut requests = MaybeUninit::<[ibv_recv_wr; BATCH]>::uninit();
        let (chain, buffers) = (
            requests.as_mut_ptr().cast::<ibv_recv_wr>(),
            buffers.as_mut_ptr(),
        );
        // SAFETY: both arrays have `BATCH` elements, and each request is written before the call.
        let code = unsafe {
            for index in 0..BATCH {
                chain.add(index).write(ibv_recv_wr {
                    wr_id: 0,
                    next: if index + 1 < BATCH {
                        chain.add(index + 1)
                    } else {
                        ptr::null_mut()
                    },
                    sg_list: buffers.add(index),
                    num_sge: 1,
                });
            }
            ibv_post_recv(self.pair, chain, &mut ptr::null_mut())
        };
        check("ibv_post_recv", code)
    }

    fn arm(&mut self, _events: u32) -> Result<(), DeviceError> {
        // SAFETY: the queue is live.
        let code = unsafe { ibv_req_notify_cq(self.completions.as_ptr(), 0) };
        check("ibv_req_notify_cq", code)
    }

    fn start_timestamps(&mut self) -> bool {
        self.completions.start_timestamps()
    }
}
