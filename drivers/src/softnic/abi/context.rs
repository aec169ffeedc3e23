//! Devices, contexts, protection domains and memory regions.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::{offset_of, zeroed};
use std::os::fd::{IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use rdma_sys::{
    ibv_access_flags, ibv_context, ibv_device, ibv_device_attr_ex, ibv_device_cap_flags, ibv_gid,
    ibv_mr, ibv_mtu, ibv_node_type, ibv_pd, ibv_port_attr, ibv_port_state, ibv_qp_type,
    ibv_query_device_ex_input, ibv_transport_type, verbs_context,
};
use rustix::io::Errno;
use sidewire_host::{Host, Interface, netlink};

use super::{close, code, free, object, operations, set_errno, status};
use crate::Gaps;
use crate::softnic::completion::MAX_ENTRIES;
use crate::softnic::nic::Nic;
use crate::softnic::queue_pair::{LONGEST_BURST, MAX_WORK_REQUESTS};
use crate::softnic::wire::Steering;
use crate::softnic::{PORT, device_name, lock};
use crate::verbs::PortDrops;

const FORK_UNNEEDED: c_uint = 2;
const LINK_LAYER_ETHERNET: u8 = 2;

/// Counted, since a context keeps its device after the list is freed.
#[repr(C)]
struct Device {
    public: ibv_device,
    interface: Interface,
    steering: Arc<Mutex<Steering>>,
}

#[repr(C, align(128))]
struct Context {
    verbs: verbs_context,
    nic: Nic,
}

/// # Safety
/// `context` is one of softnic's, and no other call on it is under way.
#[inline]
pub(super) unsafe fn nic<'a>(context: *mut ibv_context) -> &'a mut Nic {
    // SAFETY: softnic's contexts lie inside a `Context`, and no other call has borrowed its `Nic`.
    unsafe { &mut (*outer(context)).nic }
}

/// The device's flow rules. Unlike `nic`, they may be used during another thread's call.
///
/// # Safety
/// `context` is one of softnic's, and stays open while the guard lives.
pub(super) unsafe fn steering<'a>(context: *mut ibv_context) -> MutexGuard<'a, Steering> {
    // SAFETY: an open context keeps its device, and that field never changes.
    lock(unsafe { &(*(*context).device.cast::<Device>()).steering })
}

#[inline]
fn outer(context: *mut ibv_context) -> *mut Context {
    context
        .wrapping_byte_sub(offset_of!(verbs_context, context))
        .cast()
}

pub(super) extern "C" fn fork_init() -> c_int {
    0
}

/// softnic pins no memory.
pub(super) extern "C" fn is_fork_initialized() -> c_uint {
    FORK_UNNEEDED
}

/// One device for each Ethernet interface of the calling thread's network namespace.
pub(super) unsafe extern "C" fn get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let Ok(interfaces) = Host::open()
        .and_then(|host| host.interfaces())
        .inspect_err(set_errno)
    else {
        return ptr::null_mut();
    };
    let ethernet = interfaces
        .into_iter()
        .filter(|interface| interface.mac != [0; 6]);
    let list: Box<[_]> = ethernet.map(new_device).chain([ptr::null_mut()]).collect();
    // SAFETY: `count` is null or writable.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = list.len() as c_int - 1;
    }
    Box::into_raw(list).cast()
}

fn new_device(interface: Interface) -> *mut ibv_device {
    // SAFETY: the structure is numbers and optional functions.
    let mut public: ibv_device = unsafe { zeroed() };
    public.node_type = ibv_node_type::IBV_NODE_CA;
    public.transport_type = ibv_transport_type::IBV_TRANSPORT_IB;
    for (place, byte) in public
        .name
        .iter_mut()
        .zip(device_name(&interface.name).bytes())
    {
        *place = byte as c_char;
    }
    let steering = Arc::new(Mutex::new(Steering::new(&interface)));
    Arc::into_raw(Arc::new(Device {
        public,
        interface,
        steering,
    }))
    .cast_mut()
    .cast()
}

pub(super) unsafe extern "C" fn free_device_list(list: *mut *mut ibv_device) {
    let mut count = 0;
    // SAFETY: the list is a boxed slice of counted devices, which ends in null.
    unsafe {
        while !(*list.add(count)).is_null() {
            Arc::decrement_strong_count((*list.add(count)).cast::<Device>());
            count += 1;
        }
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(
            list,
            count + 1,
        )));
    }
}

pub(super) unsafe extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    let Ok(notices) = link_notices().inspect_err(set_errno) else {
        return ptr::null_mut();
    };
    let mut verbs = operations();
    verbs.context.device = device;
    verbs.context.async_fd = notices.into_raw_fd();
    // SAFETY: the device is live, and stays so by the count that the context now holds.
    unsafe {
        Arc::increment_strong_count(device.cast::<Device>());
        let device = &*device.cast::<Device>();
        let nic = Nic::new(device.interface.clone(), Arc::clone(&device.steering));
        &raw mut (*Box::into_raw(Box::new(Context { verbs, nic })))
            .verbs
            .context
    }
}

/// A socket that is readable when any link changes.
fn link_notices() -> Result<OwnedFd, Errno> {
    let socket = netlink::Socket::open_ordinary(None)?;
    socket.subscribe(&[libc::RTNLGRP_LINK])?;
    Ok(socket.into_fd())
}

pub(super) unsafe extern "C" fn close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the context is open, and owns its descriptor and a count of its device.
    unsafe {
        close((*context).async_fd);
        Arc::decrement_strong_count((*context).device.cast::<Device>());
        free(outer(context), Ok(()))
    }
}

pub(super) unsafe extern "C" fn query_device_ex(
    _: *mut ibv_context,
    _: *const ibv_query_device_ex_input,
    attributes: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    // SAFETY: the structure is plain numbers.
    let mut all: ibv_device_attr_ex = unsafe { zeroed() };
    all.tso_caps.max_tso = LONGEST_BURST;
    all.tso_caps.supported_qpts = 1 << ibv_qp_type::IBV_QPT_RAW_PACKET;
    let device = &mut all.orig_attr;
    device.device_cap_flags = (ibv_device_cap_flags::IBV_DEVICE_RAW_IP_CSUM
        | ibv_device_cap_flags::IBV_DEVICE_MANAGED_FLOW_STEERING)
        .0;
    device.max_mr_size = u64::MAX;
    device.max_qp_wr = MAX_WORK_REQUESTS as c_int;
    device.max_cqe = MAX_ENTRIES as c_int;
    (device.max_qp, device.max_cq, device.max_mr, device.max_pd) =
        (1 << 16, 1 << 16, 1 << 16, 1 << 16);
    (device.max_sge, device.phys_port_cnt) = (1, PORT);
    // SAFETY: the caller has `size` bytes of room.
    unsafe { answer(&all, attributes, size) };
    0
}

pub(super) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attributes: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    if port != PORT {
        return code(Err(Errno::INVAL));
    }
    // SAFETY: the context is open, the structure is plain numbers, and the caller has `size` bytes of room.
    unsafe {
        let all = ibv_port_attr {
            state: match nic(context).interface().carrier {
                true => ibv_port_state::IBV_PORT_ACTIVE,
                false => ibv_port_state::IBV_PORT_DOWN,
            },
            max_mtu: ibv_mtu::IBV_MTU_4096,
            active_mtu: ibv_mtu::IBV_MTU_1024,
            link_layer: LINK_LAYER_ETHERNET,
            ..zeroed()
        };
        answer(&all, attributes, size);
    }
    0
}

/// The caller's version of a structure may be longer or shorter than ours.
unsafe fn answer<T>(value: &T, place: *mut T, size: usize) {
    // SAFETY: `place` has `size` bytes.
    unsafe {
        place.cast::<u8>().write_bytes(0, size);
        place
            .cast::<u8>()
            .copy_from(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

/// Like a ConnectX with RoCE switched off, softnic has no GIDs.
pub(super) extern "C" fn query_gid(_: *mut ibv_context, _: u8, _: c_int, _: *mut ibv_gid) -> c_int {
    status(Err(Errno::INVAL))
}

pub(super) unsafe fn port_drops(context: *mut ibv_context, _: u8) -> PortDrops {
    // SAFETY: the context is open.
    unsafe { nic(context) }.drops()
}

pub(super) unsafe fn follow_rename(context: *mut ibv_context, name: &str) -> Result<(), Errno> {
    // SAFETY: the context is open.
    unsafe { steering(context) }.follow_rename(name)
}

pub(super) unsafe fn anchors(context: *mut ibv_context) -> Vec<c_int> {
    // SAFETY: the context is open.
    unsafe { steering(context) }.anchors()
}

pub(super) unsafe fn gaps(context: *mut ibv_context) -> Gaps {
    // SAFETY: the context is open.
    unsafe { steering(context) }.gaps()
}

pub(super) unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the context is open.
    let handle = unsafe { nic(context) }.alloc_domain();
    object(Ok(ibv_pd { context, handle }))
}

pub(super) unsafe extern "C" fn dealloc_pd(domain: *mut ibv_pd) -> c_int {
    // SAFETY: the domain is live.
    unsafe { free(domain, nic((*domain).context).free_domain((*domain).handle)) }
}

pub(super) unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let start = addr.expose_provenance() as u64;
    let writable = access as u32 & ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 != 0;
    object(require_mapped(addr, length).map(|()| {
        // SAFETY: the domain is live, and the caller keeps the memory until it deregisters it.
        let (context, key) = unsafe {
            let regions = nic((*pd).context).regions();
            (
                (*pd).context,
                regions.register((*pd).handle, start..start + length as u64, writable),
            )
        };
        ibv_mr {
            context,
            pd,
            addr,
            length,
            handle: key,
            lkey: key,
            rkey: key,
        }
    }))
}

fn require_mapped(start: *mut c_void, length: usize) -> Result<(), Errno> {
    let into_page = start.addr() % rustix::param::page_size();
    let span = length
        .checked_add(into_page)
        .filter(|_| length > 0)
        .ok_or(Errno::INVAL)?;
    // SAFETY: an asynchronous `msync` only checks that the range is mapped.
    unsafe {
        rustix::mm::msync(
            start.wrapping_byte_sub(into_page),
            span,
            rustix::mm::MsyncFlags::ASYNC,
        )
    }
    .map_err(|_| Errno::FAULT)
}

pub(super) unsafe extern "C" fn dereg_mr(region: *mut ibv_mr) -> c_int {
    // SAFETY: the region is live.
    unsafe {
        nic((*region).context).regions().deregister((*region).lkey);
        free(region, Ok(()))
    }
}
