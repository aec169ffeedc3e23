//! The table through which the driver calls verbs, and C's ways of failing.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::NonNull;

use rdma_sys::{
    ibv_ah, ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_gid, ibv_mr,
    ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_init_attr,
};
use rustix::io::Errno;

use super::mlx5dv::Mlx5;
use crate::{Clock, DeviceError, Gaps};

/// The kernel's frames wait for an interrupt, which Linux's adaptive moderation delays by up to
/// 256 µs (`lib/dim/net_dim.c`), and then for their turn on a processor.
const KERNEL_LAG: std::time::Duration = std::time::Duration::from_millis(1);

/// `struct ibv_async_event`. Its type is a plain number, since newer libraries
/// send values that rdma-sys's enum lacks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AsyncEvent {
    pub element: usize,
    pub kind: u32,
}

/// Frames that a port dropped without a completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortDrops {
    pub out_of_buffer: u64,
    pub receive_errors: u64,
    pub transmit_errors: u64,
}

macro_rules! entry_points {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions that libibverbs exports, each without its `ibv_` prefix.
        /// The rest of verbs is reached through the context that `open_device` returns.
        #[derive(Clone, Copy)]
        pub struct EntryPoints {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
            /// Since rdma-core 35.
            pub(crate) is_fork_initialized: Option<unsafe extern "C" fn() -> c_uint>,
            /// libmlx5's own interface, if libibverbs has loaded that provider.
            pub(crate) mlx5: Option<Mlx5>,
            /// Verbs has no call for this: a kernel driver publishes it in sysfs.
            pub port_drops: unsafe fn(*mut ibv_context, u8) -> PortDrops,
            /// Where timestamps come from. Verbs takes them all to be the hardware's.
            pub(crate) clock: Clock,
            /// Only softnic needs this: hardware does not care what its interface is called.
            pub(crate) follow_rename: unsafe fn(*mut ibv_context, &str) -> Result<(), Errno>,
            /// Only softnic has any: a NIC's flow rule takes effect between two frames.
            pub(crate) gaps: unsafe fn(*mut ibv_context) -> Gaps,
            /// The descriptors that a context's flow rules end with.
            pub(crate) anchors: unsafe fn(*mut ibv_context) -> Vec<c_int>,
        }

        impl EntryPoints {
            /// Fails with the name of a function that `find` does not have.
            ///
            /// # Safety
            /// `find` gives libibverbs' function of that name, or `None`.
            pub(super) unsafe fn resolve(
                find: impl Fn(&CStr) -> Option<NonNull<c_void>>,
                port_drops: unsafe fn(*mut ibv_context, u8) -> PortDrops,
            ) -> Result<Self, &'static str> {
                let required = |name: &'static str| {
                    let symbol = CStr::from_bytes_with_nul(name.as_bytes()).ok();
                    symbol.and_then(&find).ok_or(name.trim_end_matches('\0'))
                };
                // SAFETY: each type is that of the function's declaration in verbs.h.
                unsafe {
                    Ok(Self {
                        $($name: std::mem::transmute::<
                            NonNull<c_void>,
                            unsafe extern "C" fn($($parameter),*) $(-> $result)?,
                        >(required(concat!("ibv_", stringify!($name), "\0"))?),)*
                        is_fork_initialized: std::mem::transmute::<
                            Option<NonNull<c_void>>,
                            Option<unsafe extern "C" fn() -> c_uint>,
                        >(find(c"ibv_is_fork_initialized")),
                        mlx5: None,
                        port_drops,
                        clock: Clock::Hardware,
                        follow_rename: |_, _| Ok(()),
                        gaps: |_| Gaps {
                            lag: KERNEL_LAG,
                            ..Gaps::default()
                        },
                        // The kernel destroys a context's objects at the last close of this file.
                        anchors: |context| vec![(*context).cmd_fd],
                    })
                }
            }
        }
    };
}

entry_points! {
    fork_init() -> c_int;
    get_device_list(*mut c_int) -> *mut *mut ibv_device;
    free_device_list(*mut *mut ibv_device);
    open_device(*mut ibv_device) -> *mut ibv_context;
    close_device(*mut ibv_context) -> c_int;
    query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    get_async_event(*mut ibv_context, *mut AsyncEvent) -> c_int;
    ack_async_event(*mut AsyncEvent);
    alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    dealloc_pd(*mut ibv_pd) -> c_int;
    reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    dereg_mr(*mut ibv_mr) -> c_int;
    create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ack_cq_events(*mut ibv_cq, c_uint);
    destroy_cq(*mut ibv_cq) -> c_int;
    create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    destroy_qp(*mut ibv_qp) -> c_int;
    create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    destroy_ah(*mut ibv_ah) -> c_int;
}

/// A slot of the `verbs_context` around a context, or `EOPNOTSUPP`. rdma-sys's
/// own wrappers never find one on a 64-bit machine.
macro_rules! extended {
    ($context:expr, $slot:ident) => {{
        let context: *mut rdma_sys::ibv_context = $context;
        let outer = context
            .wrapping_byte_sub(std::mem::offset_of!(rdma_sys::verbs_context, context))
            .cast::<rdma_sys::verbs_context>();
        // The structure grows at its start, so an older library's is shorter.
        let needed = size_of::<rdma_sys::verbs_context>()
            - std::mem::offset_of!(rdma_sys::verbs_context, $slot);
        let present = (*context).abi_compat.addr() == usize::MAX && (*outer).sz >= needed;
        let slot = if present { (*outer).$slot } else { None };
        slot.ok_or($crate::DeviceError {
            call: stringify!($slot),
            errno: rustix::io::Errno::OPNOTSUPP,
        })
    }};
}
pub(super) use extended;

/// A verbs object, destroyed on drop. Its owner drops it before whatever it was made from.
pub(super) struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: no verbs object is tied to the thread that made it.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what `call` has just returned, or its errno.
    ///
    /// # Safety
    /// `object` is null, or a new object that `destroy` frees.
    pub(super) unsafe fn new(
        call: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self, DeviceError> {
        let object = NonNull::new(object).ok_or_else(|| last_error(call))?;
        Ok(Self { object, destroy })
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and this is its last use.
        let code = unsafe { (self.destroy)(self.as_ptr()) };
        if let Err(error) = check(std::any::type_name::<T>(), code) {
            tracing::debug!(%error, "cannot destroy a verbs object");
        }
    }
}

/// Most calls return an errno. Some negate it, and some return -1 and set `errno`.
#[inline]
pub(super) fn check(call: &'static str, code: c_int) -> Result<(), DeviceError> {
    match code {
        0 => Ok(()),
        -1 => Err(last_error(call)),
        _ => Err(error(call, code.saturating_abs())),
    }
}

#[cold]
pub(super) fn last_error(call: &'static str) -> DeviceError {
    error(
        call,
        std::io::Error::last_os_error().raw_os_error().unwrap_or(0),
    )
}

#[cold]
fn error(call: &'static str, code: c_int) -> DeviceError {
    let errno = match code {
        1..4096 => Errno::from_raw_os_error(code),
        _ => Errno::IO,
    };
    DeviceError { call, errno }
}
