//! The part of libmlx5's own interface that we use, as `<infiniband/mlx5dv.h>` declares it.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ptr::NonNull;

use rdma_sys::{ibv_context, ibv_cq, ibv_device, ibv_qp};

use rustix::io::Errno;

use crate::DeviceError;

/// Its calls fail because the clock is being updated, or because they do not apply.
fn check(call: &'static str, code: c_int) -> Result<(), DeviceError> {
    match code {
        0 => Ok(()),
        libc::EBUSY => Err(DeviceError::of(call)(Errno::BUSY)),
        _ => Err(DeviceError::of(call)(Errno::OPNOTSUPP)),
    }
}

#[repr(C)]
pub(super) struct Ring {
    pub(super) start: *mut u8,
    pub(super) entries: u32,
    pub(super) stride: u32,
}

/// `struct mlx5dv_qp`
#[repr(C)]
pub(super) struct QueuePairLayout {
    /// The doorbell record: how many receives, and how many blocks of sends, have been posted.
    pub(super) record: *mut [u32; 2],
    pub(super) sends: Ring,
    pub(super) receives: Ring,
    /// The BlueFlame register, and the size of each of its two halves. With 0 it only takes doorbells.
    pub(super) register: *mut u8,
    pub(super) half: u32,
    /// A mask of further fields that are wanted, and room for them.
    pub(super) unused: [u64; 5],
}

/// `struct mlx5dv_cq`
#[repr(C)]
pub(super) struct CompletionLayout {
    pub(super) start: *mut u8,
    /// The doorbell record: how many entries have been taken, and the request for an event.
    pub(super) record: *mut [u32; 2],
    pub(super) entries: u32,
    pub(super) stride: u32,
    pub(super) doorbell_page: *mut u8,
    pub(super) number: u32,
    pub(super) unused: u64,
}

/// `struct mlx5dv_clock_info`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct ClockPage {
    pub(super) nanoseconds: u64,
    pub(super) cycles: u64,
    pub(super) fraction: u64,
    pub(super) multiplier: u32,
    pub(super) shift: u32,
    pub(super) mask: u64,
}

/// `struct mlx5dv_obj`: for each kind of object, one of verbs' and where to describe it.
type Query = [[*mut c_void; 2]; 7];

type IsSupported = unsafe extern "C" fn(*mut ibv_device) -> bool;
type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *mut [u64; 64]) -> c_int;
type InitObj = unsafe extern "C" fn(*mut Query, u64) -> c_int;
type GetClockInfo = unsafe extern "C" fn(*mut ibv_context, *mut ClockPage) -> c_int;

#[derive(Clone, Copy)]
pub(crate) struct Mlx5 {
    is_supported: IsSupported,
    query_device: QueryDevice,
    init_obj: InitObj,
    get_clock_info: GetClockInfo,
}

impl Mlx5 {
    /// # Safety
    /// `find` gives libmlx5's function of that name, or `None`.
    pub(super) unsafe fn resolve(find: impl Fn(&CStr) -> Option<NonNull<c_void>>) -> Option<Self> {
        type Found = NonNull<c_void>;
        // SAFETY: each type is that of the function's declaration.
        unsafe {
            Some(Self {
                is_supported: transmute::<Found, IsSupported>(find(c"mlx5dv_is_supported")?),
                query_device: transmute::<Found, QueryDevice>(find(c"mlx5dv_query_device")?),
                init_obj: transmute::<Found, InitObj>(find(c"mlx5dv_init_obj")?),
                get_clock_info: transmute::<Found, GetClockInfo>(find(c"mlx5dv_get_clock_info")?),
            })
        }
    }

    /// # Safety
    /// The device is live.
    pub(super) unsafe fn drives(&self, device: *mut ibv_device) -> bool {
        // SAFETY: the caller's device is live.
        unsafe { (self.is_supported)(device) }
    }

    /// Whether completions can bear the adapter's real-time clock.
    ///
    /// # Safety
    /// The context is open, and this provider's.
    pub(super) unsafe fn has_real_time(&self, context: *mut ibv_context) -> bool {
        const REAL_TIME_TS: u64 = 1 << 7;
        // `struct mlx5dv_context`: a version, the flags, and a mask of further fields that are wanted.
        let mut answer = [0; 64];
        // SAFETY: the caller's context is open, and no further field is wanted.
        let code = unsafe { (self.query_device)(context, &mut answer) };
        code == 0 && answer[1] & REAL_TIME_TS != 0
    }

    /// # Safety
    /// The queue pair is live, and this provider's.
    pub(super) unsafe fn queue_pair(
        &self,
        pair: *mut ibv_qp,
    ) -> Result<QueuePairLayout, DeviceError> {
        // SAFETY: queue pairs are the first kind, and that is their description.
        unsafe { self.describe(0, pair.cast()) }
    }

    /// The provider leaves the queue's entries to the caller from now on, even at a reset.
    ///
    /// # Safety
    /// The queue is live, and this provider's.
    pub(super) unsafe fn completions(
        &self,
        queue: *mut ibv_cq,
    ) -> Result<CompletionLayout, DeviceError> {
        // SAFETY: completion queues are the second kind, and that is their description.
        unsafe { self.describe(1, queue.cast()) }
    }

    /// # Safety
    /// `object` is of that kind, and `T` is its description, which is numbers and raw pointers.
    unsafe fn describe<T>(&self, kind: usize, object: *mut c_void) -> Result<T, DeviceError> {
        // SAFETY: only the named pair of the query is used, and both its pointers are valid.
        unsafe {
            let (mut layout, mut query) = (zeroed::<T>(), zeroed::<Query>());
            query[kind] = [object, (&raw mut layout).cast()];
            check("mlx5dv_init_obj", (self.init_obj)(&mut query, 1 << kind)).map(|()| layout)
        }
    }

    /// Fails with `EBUSY` while the kernel is updating it.
    ///
    /// # Safety
    /// The context is open, and this provider's.
    pub(super) unsafe fn clock_page(
        &self,
        context: *mut ibv_context,
    ) -> Result<ClockPage, DeviceError> {
        let mut page = ClockPage::default();
        // SAFETY: the caller's context is open, and the page has somewhere to go.
        let code = unsafe { (self.get_clock_info)(context, &mut page) };
        check("mlx5dv_get_clock_info", code).map(|()| page)
    }
}
