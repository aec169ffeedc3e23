//! Completion queues, and the channel on which one wakes a sleeper.

use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use rdma_sys::{
    ibv_comp_channel, ibv_cq, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_cq_init_attr_mask,
    ibv_create_cq_attr_flags, ibv_create_cq_wc_flags, ibv_end_poll, ibv_poll_cq_attr,
    ibv_req_notify_cq, ibv_start_poll, ibv_wc_flags, ibv_wc_read_byte_len,
    ibv_wc_read_completion_wallclock_ns, ibv_wc_read_wc_flags, ibv_wc_status,
};
use rustix::io::Errno;

use super::EntryPoints;
use super::context::{Context, LibraryFd};
use super::entry_points::{Owned, check, extended};
use crate::DeviceError;

pub(super) struct Channel {
    channel: Owned<ibv_comp_channel>,
    fd: LibraryFd,
}

impl Channel {
    pub(super) fn new(device: &Context) -> Result<Self, DeviceError> {
        let verbs = device.verbs();
        // SAFETY: the context is open, and only the new channel knows its descriptor.
        unsafe {
            let channel = (verbs.create_comp_channel)(device.as_ptr());
            let channel = Owned::new(
                "ibv_create_comp_channel",
                channel,
                verbs.destroy_comp_channel,
            )?;
            let fd = LibraryFd::take(&raw mut (*channel.as_ptr()).fd)?;
            Ok(Self { channel, fd })
        }
    }

    /// Takes and acknowledges the event that the last `arm` asked for, if it has come.
    pub(super) fn clear(&self, verbs: &EntryPoints) -> Result<(), DeviceError> {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the results have somewhere to go.
        let read = self.with(|channel| unsafe {
            check(
                "ibv_get_cq_event",
                (verbs.get_cq_event)(channel, &mut queue, &mut context),
            )
        });
        match read {
            // SAFETY: the library has just named this queue.
            Ok(()) => unsafe { (verbs.ack_cq_events)(queue, 1) },
            Err(error) if error.errno == Errno::AGAIN => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Asks for one event, at the queue's next completion.
    pub(super) fn arm(&self, queue: &CompletionQueue) -> Result<(), DeviceError> {
        // SAFETY: the queue is live.
        let code = self.with(|_| unsafe { ibv_req_notify_cq(queue.as_ptr(), 0) });
        check("ibv_req_notify_cq", code)
    }

    fn with<T>(&self, call: impl FnOnce(*mut ibv_comp_channel) -> T) -> T {
        let channel = self.channel.as_ptr();
        // SAFETY: the descriptor came from this field.
        unsafe { self.fd.lend(&raw mut (*channel).fd, || call(channel)) }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A work request that succeeded.
pub(super) struct Completion {
    pub(super) id: u64,
    pub(super) length: usize,
    pub(super) checksums_verified: bool,
    pub(super) timestamp: Option<NonZeroU64>,
}

/// The right to poll a completion queue. It is an extended one, since only those carry timestamps.
pub(super) struct CompletionQueue {
    queue: *mut ibv_cq,
    has_timestamps: bool,
    reads_timestamps: bool,
}

impl CompletionQueue {
    /// Timestamps cannot be added later, so they are asked for from the start.
    ///
    /// # Safety
    /// The caller keeps the owner that is returned for as long as it uses the queue.
    pub(super) unsafe fn new(
        device: &Context,
        entries: usize,
        channel: Option<&Channel>,
    ) -> Result<(Self, Owned<ibv_cq>), DeviceError> {
        let length = ibv_create_cq_wc_flags::IBV_WC_EX_WITH_BYTE_LEN;
        let time = ibv_create_cq_wc_flags::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        let create = |fields| Self::create(device, entries, channel, fields);
        let timed = create(length | time);
        // SAFETY: the queue is an extended one, and has this slot since it took the field.
        let has_timestamps = timed.as_ref().is_ok_and(|queue| unsafe {
            let queue = queue.as_ptr().cast::<ibv_cq_ex>();
            (*queue).read_completion_wallclock_ns.is_some()
        });
        let owner = timed.or_else(|_| create(length))?;
        let queue = Self {
            queue: owner.as_ptr(),
            has_timestamps,
            reads_timestamps: false,
        };
        Ok((queue, owner))
    }

    fn create(
        device: &Context,
        entries: usize,
        channel: Option<&Channel>,
        fields: ibv_create_cq_wc_flags,
    ) -> Result<Owned<ibv_cq>, DeviceError> {
        let context = device.as_ptr();
        // SAFETY: the context and the channel are live, and zero means "none" in every field.
        let create = |channel| unsafe {
            let mut attributes = ibv_cq_init_attr_ex {
                cqe: entries as u32,
                channel,
                wc_flags: fields.0.into(),
                comp_mask: ibv_cq_init_attr_mask::IBV_CQ_INIT_ATTR_MASK_FLAGS.0,
                flags: ibv_create_cq_attr_flags::IBV_CREATE_CQ_ATTR_SINGLE_THREADED.0,
                ..std::mem::zeroed()
            };
            let queue = extended!(context, create_cq_ex)?(context, &mut attributes);
            Owned::new("ibv_create_cq_ex", queue.cast(), device.verbs().destroy_cq)
        };
        channel.map_or_else(|| create(ptr::null_mut()), |channel| channel.with(create))
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.queue
    }

    /// Says whether completions will have timestamps.
    pub(super) fn start_timestamps(&mut self) -> bool {
        self.reads_timestamps = self.has_timestamps;
        self.reads_timestamps
    }

    pub(super) fn reads_timestamps(&self) -> bool {
        self.reads_timestamps
    }

    /// Takes one completion. A failed one has put the queue pair in the error state.
    ///
    /// Each has a batch to itself: in rdma-core 44, rxe's `end_poll` skips an
    /// entry after a `next_poll` that found none.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<Option<Completion>, DeviceError> {
        let queue = self.as_ptr().cast::<ibv_cq_ex>();
        // SAFETY: the queue is an extended one, and is read between a start and an end.
        unsafe {
            match ibv_start_poll(queue, &mut ibv_poll_cq_attr { comp_mask: 0 }) {
                libc::ENOENT => return Ok(None),
                code => check("ibv_start_poll", code)?,
            }
            let completion = match (*queue).status {
                ibv_wc_status::IBV_WC_SUCCESS => Ok(Some(Completion {
                    id: (*queue).wr_id,
                    length: ibv_wc_read_byte_len(queue) as usize,
                    checksums_verified: ibv_wc_read_wc_flags(queue)
                        & ibv_wc_flags::IBV_WC_IP_CSUM_OK.0
                        != 0,
                    timestamp: match self.reads_timestamps {
                        true => NonZeroU64::new(ibv_wc_read_completion_wallclock_ns(queue)),
                        false => None,
                    },
                })),
                status => Err(failure(status)),
            };
            ibv_end_poll(queue);
            completion
        }
    }
}

#[cold]
fn failure(status: ibv_wc_status::Type) -> DeviceError {
    DeviceError::of("a work request")(match status {
        ibv_wc_status::IBV_WC_LOC_LEN_ERR => Errno::MSGSIZE,
        ibv_wc_status::IBV_WC_LOC_PROT_ERR => Errno::FAULT,
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => Errno::CANCELED,
        _ => Errno::IO,
    })
}
