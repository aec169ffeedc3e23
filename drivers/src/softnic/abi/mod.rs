//! softnic as C sees it: the structures and calling conventions of libibverbs.
//!
//! Each function has the contract of its namesake there: its pointers are live
//! objects of this device, or memory of the type that it declares.
//!
//! Contexts, queue pairs and completion queues are aligned to 128 bytes, so that those of two
//! threads share no cache line.

mod context;
mod events;
mod polling;
mod queue_pair;

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr;

use rdma_sys::verbs_context;
use rustix::io::Errno;

use crate::Clock;
use crate::verbs::EntryPoints;

/// softnic in place of libibverbs.
pub const ENTRY_POINTS: EntryPoints = EntryPoints {
    fork_init: context::fork_init,
    mlx5: None,
    is_fork_initialized: Some(context::is_fork_initialized),
    get_device_list: context::get_device_list,
    free_device_list: context::free_device_list,
    open_device: context::open_device,
    close_device: context::close_device,
    query_gid: context::query_gid,
    alloc_pd: context::alloc_pd,
    dealloc_pd: context::dealloc_pd,
    reg_mr: context::reg_mr,
    dereg_mr: context::dereg_mr,
    port_drops: context::port_drops,
    clock: Clock::System,
    follow_rename: context::follow_rename,
    gaps: context::gaps,
    anchors: context::anchors,
    get_async_event: events::get_async_event,
    ack_async_event: events::ack_async_event,
    create_comp_channel: events::create_comp_channel,
    destroy_comp_channel: events::destroy_comp_channel,
    get_cq_event: events::get_cq_event,
    ack_cq_events: events::ack_cq_events,
    destroy_cq: polling::destroy_cq,
    create_qp: queue_pair::create_qp,
    modify_qp: queue_pair::modify_qp,
    query_qp: queue_pair::query_qp,
    destroy_qp: queue_pair::destroy_qp,
    create_ah: queue_pair::create_ah,
    destroy_ah: queue_pair::destroy_ah,
};

/// A real extended context, in which callers find the slots as they do in a provider's.
fn operations() -> verbs_context {
    // SAFETY: the structure is numbers, raw pointers and optional functions.
    let mut verbs: verbs_context = unsafe { zeroed() };
    verbs.sz = size_of::<verbs_context>();
    verbs.query_device_ex = Some(context::query_device_ex);
    verbs.query_port = Some(context::query_port);
    verbs.create_cq_ex = Some(polling::create_cq_ex);
    verbs.create_qp_ex = Some(queue_pair::create_qp_ex);
    verbs.ibv_create_flow = Some(queue_pair::create_flow);
    verbs.ibv_destroy_flow = Some(queue_pair::destroy_flow);
    let public = &mut verbs.context;
    public.abi_compat = ptr::without_provenance_mut(usize::MAX);
    public.cmd_fd = -1;
    public.num_comp_vectors = 1;
    public.ops.post_send = Some(queue_pair::post_send);
    public.ops.post_recv = Some(queue_pair::post_recv);
    public.ops.poll_cq = Some(polling::poll_cq);
    public.ops.req_notify_cq = Some(events::req_notify_cq);
    verbs
}

/// For a call that returns zero or an errno.
#[inline]
fn code(result: Result<(), Errno>) -> c_int {
    result.map_or_else(Errno::raw_os_error, |()| 0)
}

/// For a call that returns zero, or -1 with `errno` set.
fn status(result: Result<(), Errno>) -> c_int {
    result.inspect_err(set_errno).map_or(-1, |()| 0)
}

/// For a call that returns a new object, or null with `errno` set.
fn object<T>(result: Result<T, Errno>) -> *mut T {
    result
        .inspect_err(set_errno)
        .map_or(ptr::null_mut(), |new| Box::into_raw(Box::new(new)))
}

/// Frees what `object` made, if the device has let go of it.
///
/// # Safety
/// `object` is live, and is not used again after a success.
unsafe fn free<T>(object: *mut T, released: Result<(), Errno>) -> c_int {
    // SAFETY: it came from `Box::into_raw`.
    code(released.map(|()| drop(unsafe { Box::from_raw(object) })))
}

fn set_errno(errno: &Errno) {
    // SAFETY: each thread has an `errno` of its own.
    unsafe { *libc::__errno_location() = errno.raw_os_error() }
}

/// Closes a descriptor that the caller may have taken over, leaving -1.
///
/// # Safety
/// `fd` is ours, or negative.
unsafe fn close(fd: c_int) {
    if fd >= 0 {
        // SAFETY: the descriptor is ours, and nothing uses it again.
        unsafe { rustix::io::close(fd) }
    }
}
