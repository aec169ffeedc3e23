//! Completion channels, which are epoll sets of packet sockets, and asynchronous
//! events, which come from the kernel's notices about links.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::ptr;

use rdma_sys::{ibv_comp_channel, ibv_context, ibv_cq};
use rustix::event::{PollFd, PollFlags, epoll, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use super::context::nic;
use super::{close, code, free, object, status};
use crate::softnic::nic::Nic;
use crate::verbs::AsyncEvent;

pub(super) extern "C" fn create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    object(
        epoll::create(epoll::CreateFlags::CLOEXEC).map(|set| ibv_comp_channel {
            context,
            fd: set.into_raw_fd(),
            refcnt: 0,
        }),
    )
}

pub(super) unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the channel is live, and owns its descriptor.
    unsafe {
        if (*channel).refcnt > 0 {
            return libc::EBUSY;
        }
        close((*channel).fd);
        free(channel, Ok(()))
    }
}

pub(super) unsafe extern "C" fn req_notify_cq(queue: *mut ibv_cq, _solicited_only: c_int) -> c_int {
    // SAFETY: the queue is live, and so is its channel if it has one.
    unsafe {
        let (nic, handle) = (nic((*queue).context), (*queue).handle as usize);
        let Some(channel) = (*queue).channel.as_ref() else {
            return 0;
        };
        nic.queue(handle).arm();
        code(borrow(channel.fd).and_then(|set| nic.watch(handle, set)))
    }
}

/// Wakes the channel of a queue that a posting call has just made fire.
#[inline]
pub(super) fn signal_if_fired(nic: &mut Nic, handle: usize) {
    let queue = nic.queue(handle);
    if queue.has_fired() {
        let channel = ptr::with_exposed_provenance::<ibv_comp_channel>(queue.channel());
        // SAFETY: only a queue with a channel is ever armed, and the channel outlives it.
        let _ = unsafe { borrow((*channel).fd) }.and_then(|set| nic.watch(handle, set));
    }
}

pub(super) unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    queue: *mut *mut ibv_cq,
    context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the channel is live, the results are writable, and a queue's address is its `ibv_cq`.
    unsafe {
        let nic = nic((*channel).context);
        let event = borrow((*channel).fd)
            .and_then(|set| wait_for(set, || nic.next_fired(set, channel.addr())));
        status(event.map(|handle| {
            *queue = ptr::with_exposed_provenance_mut(nic.queue(handle).address());
            *context = (**queue).cq_context;
        }))
    }
}

pub(super) unsafe extern "C" fn ack_cq_events(queue: *mut ibv_cq, count: c_uint) {
    // SAFETY: the queue is live.
    unsafe { nic((*queue).context).queue((*queue).handle as usize) }.acknowledge(count);
}

pub(super) unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    event: *mut AsyncEvent,
) -> c_int {
    // SAFETY: the context is open, and the result is writable.
    unsafe {
        let nic = nic(context);
        let next = borrow((*context).async_fd)
            .and_then(|notices| wait_for(notices, || nic.next_event(notices)));
        status(next.map(|next| *event = next))
    }
}

pub(super) extern "C" fn ack_async_event(_: *mut AsyncEvent) {}

/// Behaves as a `read` of `fd` would: it blocks unless the caller has said not to.
fn wait_for<T>(
    fd: BorrowedFd<'_>,
    mut next: impl FnMut() -> Result<Option<T>, Errno>,
) -> Result<T, Errno> {
    loop {
        if let Some(event) = next()? {
            return Ok(event);
        }
        if fcntl_getfl(fd)?.contains(OFlags::NONBLOCK) {
            return Err(Errno::AGAIN);
        }
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], None)?;
    }
}

/// # Safety
/// `fd` is negative, or open for as long as the result is used.
unsafe fn borrow<'a>(fd: c_int) -> Result<BorrowedFd<'a>, Errno> {
    match fd {
        ..0 => Err(Errno::BADF),
        // SAFETY: it is not negative, so the caller keeps it open.
        _ => Ok(unsafe { BorrowedFd::borrow_raw(fd) }),
    }
}
