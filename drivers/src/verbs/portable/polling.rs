//! Polling an extended completion queue.

use std::num::NonZeroU64;

use rdma_sys::{
    ibv_cq, ibv_cq_ex, ibv_end_poll, ibv_poll_cq_attr, ibv_start_poll, ibv_wc_read_completion_ts,
    ibv_wc_read_completion_wallclock_ns, ibv_wc_status,
};
use rustix::io::Errno;

use crate::DeviceError;
use crate::verbs::clock::CycleClock;
use crate::verbs::completion::{Stamps, failed_request};
use crate::verbs::entry_points::check;
use crate::verbs::objects::Objects;

pub(super) struct Poller {
    queue: *mut ibv_cq_ex,
    has_timestamps: bool,
    reads_timestamps: bool,
    /// Where timestamps count cycles.
    clock: Option<CycleClock>,
}

impl Poller {
    pub(super) fn new(objects: &Objects, queue: *mut ibv_cq) -> Self {
        let (queue, clock) = (queue.cast::<ibv_cq_ex>(), objects.cycle_clock());
        let has_timestamps = match objects.stamps() {
            Stamps::Cycles => clock.is_some(),
            // SAFETY: the queue is an extended one, and has this slot since it took the field.
            Stamps::TimeOfDay => unsafe { (*queue).read_completion_wallclock_ns.is_some() },
            Stamps::None => false,
        };
        Self {
            queue,
            has_timestamps,
            reads_timestamps: false,
            clock,
        }
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.queue.cast()
    }

    pub(super) fn start_timestamps(&mut self) -> bool {
        self.reads_timestamps = self.has_timestamps;
        self.reads_timestamps
    }

    /// Takes one completion, and lets `read` look at it.
    ///
    /// Each has a batch to itself: in rdma-core 44, rxe's `end_poll` skips an
    /// entry after a `next_poll` that found none.
    #[inline(always)]
    pub(super) fn poll<T>(
        &mut self,
        read: impl FnOnce(*mut ibv_cq_ex, Option<NonZeroU64>) -> T,
    ) -> Result<Option<T>, DeviceError> {
        let queue = self.queue;
        // SAFETY: the queue is an extended one, and is read between a start and an end.
        unsafe {
            match ibv_start_poll(queue, &mut ibv_poll_cq_attr { comp_mask: 0 }) {
                libc::ENOENT => return Ok(None),
                code => check("ibv_start_poll", code)?,
            }
            let completion = match (*queue).status {
                ibv_wc_status::IBV_WC_SUCCESS => {
                    let timestamp = match (self.reads_timestamps, &mut self.clock) {
                        (false, _) => None,
                        (true, Some(clock)) => clock.time_of(ibv_wc_read_completion_ts(queue)),
                        (true, None) => NonZeroU64::new(ibv_wc_read_completion_wallclock_ns(queue)),
                    };
                    Ok(Some(read(queue, timestamp)))
                }
                status => Err(failure(status)),
            };
            ibv_end_poll(queue);
            completion
        }
    }
}

#[cold]
fn failure(status: ibv_wc_status::Type) -> DeviceError {
    failed_request(match status {
        ibv_wc_status::IBV_WC_LOC_LEN_ERR => Errno::MSGSIZE,
        ibv_wc_status::IBV_WC_LOC_PROT_ERR => Errno::FAULT,
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => Errno::CANCELED,
        _ => Errno::IO,
    })
}
