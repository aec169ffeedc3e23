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
use std::ptr;

use rustix::io::Errno;

use crate::Clock;
use crate::verbs::EntryPoints;

/// softnic in place of libibverbs.
pub const ENTRY_POINTS: EntryPoints = EntryPoints {
    fork_init: context::fork_init,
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
    get_async_event: events::get_async_event,
    ack_async_event: events::ack_async_event,
    create_comp_channel: events::create_comp_channel,
    destroy_comp_channel: events::destroy_comp_channel,
    get_cq_event: events::get_cq_event,
    ack_cq_events: events::ack_cq_events,
    destroy_cq: polling::destroy_cq,
    create_qp: queue_pair::create_qp,
    modify_qp: queue_pair::modify_qp,
    destroy_qp: queue_pair::destroy_qp,
    create_ah: queue_pair::create_ah,
    destroy_ah: queue_pair::destroy_ah,
};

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
        // SAFETY: the caller says so.
        unsafe { rustix::io::close(fd) }
    }
}
