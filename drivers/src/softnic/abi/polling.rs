//! Completion queues, polled in the old way or the extended one.

use std::ffi::{c_int, c_uint};
use std::mem::zeroed;

use rdma_sys::{
    ibv_context, ibv_cq, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_create_cq_wc_flags as Fields,
    ibv_poll_cq_attr, ibv_wc, ibv_wc_opcode,
};
use rustix::io::Errno;

use super::context::nic;
use super::{code, free, object};
use crate::softnic::completion::{Completion, CompletionQueue, MAX_ENTRIES};
use crate::softnic::queue_pair::number_of;

#[repr(C, align(128))]
struct Queue {
    public: ibv_cq_ex,
    current: Completion,
    /// Between a `start_poll` that succeeded and its `end_poll`.
    polling: bool,
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attributes: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the context is open, the attributes are readable, and their channel is null or live.
    unsafe {
        let attributes = &*attributes;
        let queue = object(describe(context, attributes));
        if let Some(Queue { public, .. }) = queue.as_mut() {
            let addresses = (
                queue.expose_provenance(),
                attributes.channel.expose_provenance(),
            );
            let entries = CompletionQueue::new(public.cqe as usize, addresses.0, addresses.1);
            public.handle = nic(context).add_queue(entries) as u32;
            if let Some(channel) = attributes.channel.as_mut() {
                channel.refcnt += 1;
            }
        }
        queue.cast()
    }
}

/// As on an mlx5, a field that was not asked for has no reader.
fn describe(context: *mut ibv_context, attributes: &ibv_cq_init_attr_ex) -> Result<Queue, Errno> {
    if !(1..=MAX_ENTRIES).contains(&attributes.cqe) || attributes.comp_vector != 0 {
        return Err(Errno::INVAL);
    }
    let (length, pair, time) = (
        Fields::IBV_WC_EX_WITH_BYTE_LEN,
        Fields::IBV_WC_EX_WITH_QP_NUM,
        Fields::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    );
    if attributes.wc_flags & !u64::from((length | pair | time).0) != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    let wants = |field: Fields| attributes.wc_flags & u64::from(field.0) != 0;
    let public = ibv_cq_ex {
        context,
        channel: attributes.channel,
        cq_context: attributes.cq_context,
        cqe: ((attributes.cqe + 1).next_power_of_two() - 1) as c_int,
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: Some(read_opcode),
        read_wc_flags: Some(read_wc_flags),
        read_vendor_err: Some(read_vendor_err),
        read_byte_len: wants(length).then_some(read_byte_len),
        read_qp_num: wants(pair).then_some(read_qp_num),
        read_completion_wallclock_ns: wants(time).then_some(read_wallclock),
        // SAFETY: the other fields are numbers and optional functions.
        ..unsafe { zeroed() }
    };
    Ok(Queue {
        public,
        current: Completion::default(),
        polling: false,
    })
}

pub(super) unsafe extern "C" fn destroy_cq(queue: *mut ibv_cq) -> c_int {
    // SAFETY: the queue is live, and so is its channel if it has one.
    unsafe {
        let destroyed = nic((*queue).context).destroy_queue((*queue).handle as usize);
        if let (Ok(()), Some(channel)) = (destroyed, (*queue).channel.as_mut()) {
            channel.refcnt -= 1;
        }
        free(queue.cast::<Queue>(), destroyed)
    }
}

pub(super) unsafe extern "C" fn poll_cq(
    queue: *mut ibv_cq,
    room: c_int,
    entries: *mut ibv_wc,
) -> c_int {
    // SAFETY: the queue is live.
    let (nic, handle) = unsafe { (nic((*queue).context), (*queue).handle as usize) };
    for count in 0..room {
        match nic.poll(handle) {
            // SAFETY: the caller has room for this many.
            Ok(Some(completion)) => unsafe {
                entries.add(count as usize).write(entry(&completion))
            },
            Ok(None) => return count,
            Err(errno) => return -errno.raw_os_error(),
        }
    }
    room
}

fn entry(completion: &Completion) -> ibv_wc {
    ibv_wc {
        wr_id: completion.id,
        status: completion.status,
        opcode: completion.opcode,
        byte_len: completion.length,
        qp_num: number_of(completion.pair),
        wc_flags: completion.flags,
        // SAFETY: the other fields are numbers.
        ..unsafe { zeroed() }
    }
}

unsafe extern "C" fn start_poll(queue: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the queue is live, and the attributes are readable.
    let (queue, mask) = unsafe { (&mut *queue.cast::<Queue>(), (*attributes).comp_mask) };
    // An mlx5 holds the queue's lock from the start of a batch to its end.
    if queue.polling {
        return libc::EDEADLK;
    }
    if mask != 0 {
        return libc::EINVAL;
    }
    let result = advance(queue);
    queue.polling = result.is_ok();
    code(result)
}

unsafe extern "C" fn next_poll(queue: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the queue is live.
    let queue = unsafe { &mut *queue.cast::<Queue>() };
    code(if queue.polling {
        advance(queue)
    } else {
        Err(Errno::INVAL)
    })
}

unsafe extern "C" fn end_poll(queue: *mut ibv_cq_ex) {
    // SAFETY: the queue is live.
    unsafe { (*queue.cast::<Queue>()).polling = false }
}

#[inline]
fn advance(queue: &mut Queue) -> Result<(), Errno> {
    let public = &mut queue.public;
    // SAFETY: a queue's context outlives it.
    queue.current = unsafe { nic(public.context) }
        .poll(public.handle as usize)?
        .ok_or(Errno::NOENT)?;
    (public.wr_id, public.status) = (queue.current.id, queue.current.status);
    Ok(())
}

macro_rules! readers {
    ($($name:ident -> $kind:ty = |$completion:pat_param| $value:expr;)*) => {$(
        unsafe extern "C" fn $name(queue: *mut ibv_cq_ex) -> $kind {
            // SAFETY: the queue is live.
            let $completion = unsafe { &(*queue.cast::<Queue>()).current };
            $value
        }
    )*};
}

readers! {
    read_opcode -> ibv_wc_opcode::Type = |completion| completion.opcode;
    read_wc_flags -> c_uint = |completion| completion.flags;
    read_vendor_err -> u32 = |_completion| 0;
    read_byte_len -> u32 = |completion| completion.length;
    read_qp_num -> u32 = |completion| number_of(completion.pair);
    read_wallclock -> u64 = |completion| completion.nanoseconds();
}
