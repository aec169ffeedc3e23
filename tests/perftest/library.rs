//! For tests and benchmarks: preloaded, it stands in for libibverbs with softnic behind it.
//!
//! A C program compiled against rdma-core's headers then holds softnic's
//! structures, contexts and flow specifications to the real ones.

// Each function has the contract of its namesake in libibverbs.
#![allow(clippy::missing_safety_doc)]

mod stopwatch;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::{offset_of, zeroed};
use std::ptr;

use rdma_sys::{
    ibv_ah, ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_cq_init_attr_ex, ibv_device,
    ibv_device_attr, ibv_gid, ibv_mr, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_init_attr, verbs_context,
};
use sidewire_drivers::AsyncEvent;
use sidewire_drivers::softnic::ENTRY_POINTS;

macro_rules! forward {
    ($($name:ident = $entry:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) $(-> $result)? {
            // SAFETY: perftest's arguments suit this verb, and its objects all came from softnic.
            unsafe { (ENTRY_POINTS.$entry)($($argument),*) }
        }
    )*};
}

forward! {
    ibv_get_device_list = get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list = free_device_list(list: *mut *mut ibv_device);
    ibv_fork_init = fork_init() -> c_int;
    ibv_get_async_event = get_async_event(context: *mut ibv_context, event: *mut AsyncEvent) -> c_int;
    ibv_ack_async_event = ack_async_event(event: *mut AsyncEvent);
    ibv_create_ah = create_ah(domain: *mut ibv_pd, attributes: *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah = destroy_ah(handle: *mut ibv_ah) -> c_int;
    ibv_close_device = close_device(context: *mut ibv_context) -> c_int;
    ibv_query_gid = query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> c_int;
    ibv_alloc_pd = alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd = dealloc_pd(domain: *mut ibv_pd) -> c_int;
    ibv_reg_mr = reg_mr(domain: *mut ibv_pd, start: *mut c_void, length: usize, access: c_int) -> *mut ibv_mr;
    ibv_dereg_mr = dereg_mr(region: *mut ibv_mr) -> c_int;
    ibv_create_comp_channel = create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel = destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    ibv_get_cq_event = get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, context: *mut *mut c_void) -> c_int;
    ibv_ack_cq_events = ack_cq_events(queue: *mut ibv_cq, count: c_uint);
    ibv_destroy_cq = destroy_cq(queue: *mut ibv_cq) -> c_int;
    ibv_create_qp = create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp = modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
    ibv_query_qp = query_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int, initial: *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp = destroy_qp(pair: *mut ibv_qp) -> c_int;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: `device` is from softnic's list, and the context is null or new and unused.
    unsafe {
        let context = (ENTRY_POINTS.open_device)(device);
        if !context.is_null() {
            stopwatch::attach(context);
        }
        context
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the device is live.
    unsafe { (*device).name.as_ptr() }
}

/// The header calls this in place of `ibv_reg_mr` when the access flags are not constant.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    address: u64,
    access: c_int,
) -> *mut ibv_mr {
    assert_eq!(
        address,
        start.addr() as u64,
        "softnic has no other address space"
    );
    // SAFETY: `domain` is softnic's, and perftest keeps `length` bytes at `start` while registered.
    unsafe { ibv_reg_mr(domain, start, length, access) }
}

/// As in libibverbs, the old attributes are the start of the extended ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attributes: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the context is open, and softnic writes no more than the size given.
    unsafe {
        let query = (*extended(context))
            .query_device_ex
            .expect("softnic has this slot");
        query(
            context,
            ptr::null(),
            attributes.cast(),
            size_of::<ibv_device_attr>(),
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the context is open, and an extended queue starts as a plain one does.
    unsafe {
        let (cqe, comp_vector) = (entries as u32, vector as u32);
        let mut attributes = ibv_cq_init_attr_ex {
            cqe,
            cq_context,
            channel,
            comp_vector,
            ..zeroed()
        };
        (*extended(context))
            .create_cq_ex
            .expect("softnic has this slot")(context, &mut attributes)
        .cast()
    }
}

unsafe fn extended(context: *mut ibv_context) -> *mut verbs_context {
    // SAFETY: softnic's contexts lie inside a whole `verbs_context`.
    unsafe { context.byte_sub(offset_of!(verbs_context, context)).cast() }
}
