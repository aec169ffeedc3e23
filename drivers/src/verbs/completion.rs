//! Completion queues, and the channel on which one wakes a sleeper.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use rdma_sys::{
    ibv_comp_channel, ibv_cq, ibv_cq_init_attr_ex, ibv_cq_init_attr_mask, ibv_create_cq_attr_flags,
    ibv_create_cq_wc_flags as Fields,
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

    /// Takes and acknowledges the event that the last `arm` asked for, and says whether it had come.
    pub(super) fn clear(&self, verbs: &EntryPoints) -> Result<bool, DeviceError> {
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
            Err(error) if error.errno == Errno::AGAIN => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Lets the library see the descriptor during a call.
    pub(super) fn with<T>(&self, call: impl FnOnce(*mut ibv_comp_channel) -> T) -> T {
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

/// What a queue's completions are stamped with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stamps {
    Cycles,
    TimeOfDay,
    None,
}

/// Makes an extended queue, since only those carry timestamps.
pub(super) fn create(
    device: &Context,
    entries: usize,
    channel: Option<&Channel>,
    stamps: Stamps,
) -> Result<Owned<ibv_cq>, DeviceError> {
    let fields = Fields::IBV_WC_EX_WITH_BYTE_LEN
        | match stamps {
            Stamps::Cycles => Fields::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
            Stamps::TimeOfDay => Fields::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
            Stamps::None => Fields(0),
        };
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

/// An error completion. `EMSGSIZE` stands for a frame that has overflowed its buffer.
pub(super) fn failed_request(errno: Errno) -> DeviceError {
    DeviceError::of("a work request")(errno)
}
