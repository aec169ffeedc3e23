//! Queue pairs, their work requests and their flows.

use std::ffi::c_int;
use std::mem::zeroed;
use std::slice;

use rdma_sys::{
    ibv_ah, ibv_ah_attr, ibv_context, ibv_flow, ibv_flow_attr, ibv_flow_attr_type, ibv_flow_flags,
    ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_init_attr, ibv_qp_init_attr_ex,
    ibv_qp_init_attr_mask as Extras, ibv_qp_type, ibv_recv_wr, ibv_send_flags, ibv_send_wr,
    ibv_wr_opcode,
};
use rustix::io::Errno;

use super::context::{nic, steering};
use super::events::signal_if_fired;
use super::{code, free, object};
use crate::softnic::PORT;
use crate::softnic::flow_table::{Action, Rule};
use crate::softnic::nic::require_net_raw;
use crate::softnic::pattern::Pattern;
use crate::softnic::queue_pair::{Options, Parents, QueuePair, Send, Shared, grant, number_of};

const LAST_PRIORITY: u16 = 7;

#[repr(C, align(128))]
struct Pair {
    public: ibv_qp,
    /// A copy of its wire's number, for `create_flow`, which may not touch the context.
    wire: u8,
}

#[repr(C)]
struct Flow {
    public: ibv_flow,
    rule: Rule,
}

pub(super) unsafe extern "C" fn create_qp(
    domain: *mut ibv_pd,
    attributes: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the domain is live, and the attributes are writable.
    object(unsafe { new_pair(domain, &mut *attributes, 0) }).cast()
}

pub(super) unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    attributes: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    let known = Extras::IBV_QP_INIT_ATTR_PD | Extras::IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
    // SAFETY: the attributes are writable, start with the plain ones, and name a live domain.
    unsafe {
        if (*attributes).comp_mask != known.0 {
            return object(Err(Errno::INVAL));
        }
        let (domain, headers) = ((*attributes).pd, (*attributes).max_tso_header);
        object(new_pair(domain, &mut *attributes.cast(), headers)).cast()
    }
}

unsafe fn new_pair(
    pd: *mut ibv_pd,
    attributes: &mut ibv_qp_init_attr,
    longest_burst_headers: u16,
) -> Result<Pair, Errno> {
    let &mut ibv_qp_init_attr {
        qp_context,
        send_cq,
        recv_cq,
        qp_type,
        ..
    } = attributes;
    if qp_type != ibv_qp_type::IBV_QPT_RAW_PACKET || !attributes.srq.is_null() {
        return Err(Errno::OPNOTSUPP);
    }
    let limits = grant(&attributes.cap)?;
    // SAFETY: the domain is live, the queues are live or null, and an `ibv_qp` may be zero.
    unsafe {
        let ibv_pd {
            context,
            handle: domain,
        } = *pd;
        let parents = Parents {
            domain,
            send_queue: send_cq.as_ref().ok_or(Errno::INVAL)?.handle as usize,
            receive_queue: recv_cq.as_ref().ok_or(Errno::INVAL)?.handle as usize,
        };
        let options = Options {
            limits,
            signal_all: attributes.sq_sig_all != 0,
            longest_burst_headers,
        };
        let (handle, wire) = nic(context).create_pair(parents, options)?;
        attributes.cap = limits;
        let (handle, qp_num) = (handle as u32, number_of(handle));
        let public = ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            handle,
            qp_num,
            qp_type,
            ..zeroed()
        };
        Ok(Pair { public, wire })
    }
}

/// Works on a queue pair, then wakes whoever waits for a completion that it made.
#[inline]
unsafe fn with_pair(
    pair: *mut ibv_qp,
    work: impl FnOnce(&mut QueuePair, &mut Shared) -> Result<(), Errno>,
) -> c_int {
    // SAFETY: the queue pair is live.
    let (nic, handle) = unsafe { (nic((*pair).context), (*pair).handle as usize) };
    let (pair, shared) = nic.pair(handle);
    let Parents {
        send_queue,
        receive_queue,
        ..
    } = pair.parents();
    let had_fired = shared.queues[receive_queue].has_fired();
    let result = work(pair, shared);
    if send_queue != receive_queue {
        signal_if_fired(nic, send_queue);
    }
    if !had_fired {
        signal_if_fired(nic, receive_queue);
    }
    code(result)
}

/// Gives only the state.
pub(super) unsafe extern "C" fn query_qp(
    public: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    _mask: c_int,
    _initial: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the queue pair is live, and the attributes are writable.
    unsafe {
        with_pair(public, |pair, _| {
            (*attributes).qp_state = pair.state();
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn modify_qp(
    public: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the queue pair is live, and the attributes are readable.
    unsafe {
        with_pair(public, |pair, shared| {
            let (state, port) = ((*attributes).qp_state, (*attributes).port_num);
            pair.modify(shared, state, ibv_qp_attr_mask(mask as u32), port)?;
            (*public).state = state;
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn destroy_qp(pair: *mut ibv_qp) -> c_int {
    // SAFETY: the queue pair is live.
    unsafe {
        free(
            pair.cast::<Pair>(),
            nic((*pair).context).destroy_pair((*pair).handle as usize),
        )
    }
}

pub(super) unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair is live, and each request's buffers are readable.
    unsafe {
        with_pair(pair, |pair, shared| {
            while let Some(request) = next.as_ref() {
                let send = || Send {
                    id: request.wr_id,
                    flags: ibv_send_flags(request.send_flags),
                    buffer: *request.sg_list,
                };
                let posted = match (request.opcode, request.num_sge) {
                    (ibv_wr_opcode::IBV_WR_SEND, 1) => pair.post_send(shared, &send()),
                    (ibv_wr_opcode::IBV_WR_TSO, 1) => {
                        let cut = request.bind_mw_tso_union.tso;
                        let headers = slice::from_raw_parts(cut.hdr.cast(), cut.hdr_sz.into());
                        pair.post_burst(shared, &send(), headers, cut.mss)
                    }
                    (ibv_wr_opcode::IBV_WR_SEND | ibv_wr_opcode::IBV_WR_TSO, 2..) => {
                        Err(Errno::NOMEM)
                    }
                    _ => Err(Errno::INVAL),
                };
                posted.inspect_err(|_| *refused = next)?;
                next = request.next;
            }
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn post_recv(
    pair: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair is live, and each request's list of buffers is readable.
    unsafe {
        with_pair(pair, |pair, shared| {
            while let Some(request) = next.as_ref() {
                let posted = match request.num_sge {
                    1 => pair.post_receive(shared, request.wr_id, *request.sg_list),
                    _ => Err(Errno::INVAL),
                };
                posted.inspect_err(|_| *refused = next)?;
                next = request.next;
            }
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn create_flow(
    pair: *mut ibv_qp,
    attribute: *mut ibv_flow_attr,
) -> *mut ibv_flow {
    // SAFETY: the queue pair is live, and the attribute is followed by its specifications.
    let flow = require_net_raw().and_then(|()| unsafe {
        let (context, handle) = ((*pair).context, (*pair).handle);
        let rule = read_rule(attribute, (*pair.cast::<Pair>()).wire)?;
        steering(context).attach(&rule)?;
        Ok(Flow {
            public: ibv_flow {
                comp_mask: 0,
                context,
                handle,
            },
            rule,
        })
    });
    #[cfg(feature = "inject-faults")]
    crate::softnic::faults::rules::after_change();
    object(flow).cast()
}

unsafe fn read_rule(attribute: *const ibv_flow_attr, wire: u8) -> Result<Rule, Errno> {
    // SAFETY: the attribute is readable.
    let head = unsafe { *attribute };
    let action = Action {
        wire,
        priority: head.priority,
        trap: check_attribute(&head)?,
    };
    let mut pattern = Pattern::ANYTHING;
    let mut next = attribute.wrapping_add(1).cast::<u8>();
    for _ in 0..head.num_of_specs {
        // SAFETY: a specification starts with its type and size, and is that long.
        let (kind, specification) = unsafe {
            let size = next.add(size_of::<u32>()).cast::<u16>().read_unaligned();
            (
                next.cast::<u32>().read_unaligned(),
                slice::from_raw_parts(next, size.into()),
            )
        };
        if specification.len() != Pattern::size_of(kind)? {
            return Err(Errno::INVAL);
        }
        pattern.add(kind, specification)?;
        next = next.wrapping_add(specification.len());
    }
    Ok(Rule { pattern, action })
}

/// Says whether the flow takes its frames from the kernel.
fn check_attribute(attribute: &ibv_flow_attr) -> Result<bool, Errno> {
    let dont_trap = ibv_flow_flags::IBV_FLOW_ATTR_FLAGS_DONT_TRAP.0;
    if attribute.comp_mask != 0 || attribute.port != PORT || attribute.flags & !dont_trap != 0 {
        return Err(Errno::INVAL);
    }
    if attribute.priority > LAST_PRIORITY {
        return Err(Errno::NOMEM);
    }
    if attribute.type_ != ibv_flow_attr_type::IBV_FLOW_ATTR_NORMAL {
        return Err(Errno::OPNOTSUPP);
    }
    Ok(attribute.flags & dont_trap == 0)
}

pub(super) unsafe extern "C" fn destroy_flow(flow: *mut ibv_flow) -> c_int {
    let flow = flow.cast::<Flow>();
    // SAFETY: the flow is live, and keeps its queue pair so.
    unsafe {
        steering((*flow).public.context).detach(&(*flow).rule);
        #[cfg(feature = "inject-faults")]
        crate::softnic::faults::rules::after_change();
        free(flow, Ok(()))
    }
}

/// Only datagram queue pairs have address handles.
pub(super) extern "C" fn create_ah(_: *mut ibv_pd, _: *mut ibv_ah_attr) -> *mut ibv_ah {
    object(Err(Errno::OPNOTSUPP))
}

pub(super) extern "C" fn destroy_ah(_: *mut ibv_ah) -> c_int {
    libc::EINVAL
}
