//! Completion channels, which are epoll sets of packet sockets, and asynchronous
//! events, which come from the kernel's notices about links.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::ptr;

use rdma_sys::{ibv_comp_channel, ibv_context, ibv_cq, ibv_event_type};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netdevice};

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
        nic.shared.queues[handle].armed = true;
        code(borrow(channel.fd).and_then(|set| nic.watch(handle, set)))
    }
}

/// Wakes the channel of a queue that a posting call has just made fire.
#[inline]
pub(super) fn signal_if_fired(nic: &Nic, handle: usize) {
    let queue = &nic.shared.queues[handle];
    if queue.fired {
        let channel = ptr::with_exposed_provenance::<ibv_comp_channel>(queue.channel);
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
            .and_then(|set| wait_for(set, || next_fired(nic, set, channel.addr())));
        status(event.map(|handle| {
            *queue = ptr::with_exposed_provenance_mut(nic.shared.queues[handle].address);
            *context = (**queue).cq_context;
        }))
    }
}

fn next_fired(nic: &mut Nic, set: BorrowedFd<'_>, channel: usize) -> Result<Option<usize>, Errno> {
    let mut buffer = [MaybeUninit::<epoll::Event>::uninit()];
    let (&mut [event], _) = epoll::wait(set, &mut buffer, Some(&Timespec::default()))? else {
        return Ok(None);
    };
    let fired = nic.take_event({ event.data }.u64() as usize, event.flags, channel);
    // The socket's one shot is spent, and something else may be waiting on it.
    for (handle, queue) in &nic.shared.queues {
        if queue.channel == channel && (queue.fired || (queue.armed && Some(handle) != fired)) {
            nic.watch(handle, set)?;
        }
    }
    Ok(fired)
}

pub(super) unsafe extern "C" fn ack_cq_events(queue: *mut ibv_cq, count: c_uint) {
    // SAFETY: the queue is live.
    let queue = unsafe { &mut nic((*queue).context).shared.queues[(*queue).handle as usize] };
    queue.unacknowledged = queue.unacknowledged.saturating_sub(count);
}

/// A socket that is readable when any link changes.
pub(super) fn link_notices() -> Result<OwnedFd, Errno> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    net::bind(
        &socket,
        &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32),
    )?;
    Ok(socket)
}

pub(super) unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    event: *mut AsyncEvent,
) -> c_int {
    // SAFETY: the context is open, and the result is writable.
    unsafe {
        let nic = nic(context);
        let next = borrow((*context).async_fd)
            .and_then(|notices| wait_for(notices, || next_event(nic, notices)));
        status(next.map(|next| *event = next))
    }
}

fn next_event(nic: &mut Nic, notices: BorrowedFd<'_>) -> Result<Option<AsyncEvent>, Errno> {
    let mut queues = nic.shared.queues.iter_mut();
    if let Some((_, queue)) = queues.find(|(_, queue)| queue.ruined && !queue.ruin_reported) {
        queue.ruin_reported = true;
        let kind = ibv_event_type::IBV_EVENT_CQ_ERR as u32;
        return Ok(Some(AsyncEvent {
            element: queue.address,
            kind,
        }));
    }
    // Asking is surer than reading the notices, some of which an overflow loses.
    while let Ok(_) | Err(Errno::NOBUFS) = net::recv(notices, &mut [0], RecvFlags::DONTWAIT) {}
    if netdevice::index_to_name(notices, nic.interface.index) != Err(Errno::NODEV) {
        return Ok(None);
    }
    if std::mem::replace(&mut nic.removal_reported, true) {
        return Err(Errno::IO);
    }
    let kind = ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32;
    Ok(Some(AsyncEvent { element: 0, kind }))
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
        // SAFETY: the caller says so.
        _ => Ok(unsafe { BorrowedFd::borrow_raw(fd) }),
    }
}
