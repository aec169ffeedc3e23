//! A context, which is an open device, and its protection domain.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use rdma_sys::{
    ibv_context, ibv_device, ibv_device_attr_ex, ibv_device_cap_flags, ibv_event_type, ibv_pd,
    ibv_qp_type,
};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use sidewire_sys::{FieldFd, PrivateFd};

use super::discovery::Port;
use super::entry_points::{Owned, check, extended, last_error};
use super::mlx5dv::Mlx5;
use super::{AsyncEvent, EntryPoints, PortDrops, mappings};
use crate::{DeviceError, Gaps, OpenError};

/// `IBV_FORK_UNNEEDED`: the kernel copies pinned pages at a fork.
const FORK_UNNEEDED: u32 = 2;

/// The events after which no frame will pass again.
const FATAL_EVENTS: [u32; 5] = [
    ibv_event_type::IBV_EVENT_CQ_ERR as u32,
    ibv_event_type::IBV_EVENT_QP_FATAL as u32,
    ibv_event_type::IBV_EVENT_QP_REQ_ERR as u32,
    ibv_event_type::IBV_EVENT_QP_ACCESS_ERR as u32,
    ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32,
];

pub(crate) struct Context {
    verbs: EntryPoints,
    port: Port,
    domain: Owned<ibv_pd>,
    /// softnic has no such descriptor.
    _commands: Option<FieldFd>,
    context: Owned<ibv_context>,
    events: LibraryFd,
}

// SAFETY: verbs allows calls on a context from several threads, and only its queue's reads its events.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn open(verbs: &EntryPoints, port: Port) -> Result<Self, OpenError> {
        prepare_for_fork(verbs);
        let context = open_by_name(verbs, &port.device)?;
        Ok(Self::new(verbs, port, context)?)
    }

    /// A second context on the same device. It shares the device's flow tables, but has its own
    /// doorbells and its own stream of events.
    pub(super) fn open_another(&self) -> Result<Self, DeviceError> {
        let verbs = &self.verbs;
        // SAFETY: an open context keeps its device, and that field never changes.
        let context = unsafe {
            let context = (verbs.open_device)((*self.context.as_ptr()).device);
            Owned::new("ibv_open_device", context, verbs.close_device)
        }?;
        Self::new(verbs, self.port.clone(), context)
    }

    fn new(
        verbs: &EntryPoints,
        port: Port,
        context: Owned<ibv_context>,
    ) -> Result<Self, DeviceError> {
        let raw = context.as_ptr();
        // SAFETY: the context is open. Its fields are public, and nothing has copied them.
        let (commands, events, domain) = unsafe {
            (
                ((*raw).cmd_fd >= 0)
                    .then(|| FieldFd::new(&raw mut (*raw).cmd_fd))
                    .transpose()
                    .map_err(DeviceError::of("fcntl"))?,
                LibraryFd::take(&raw mut (*raw).async_fd)?,
                Owned::new("ibv_alloc_pd", (verbs.alloc_pd)(raw), verbs.dealloc_pd)?,
            )
        };
        Ok(Self {
            verbs: *verbs,
            port,
            domain,
            _commands: commands,
            context,
            events,
        })
    }

    #[inline]
    pub(super) fn verbs(&self) -> &EntryPoints {
        &self.verbs
    }

    #[inline]
    pub(super) fn port(&self) -> &Port {
        &self.port
    }

    #[inline]
    pub(super) fn domain(&self) -> *mut ibv_pd {
        self.domain.as_ptr()
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    /// libmlx5's own interface, if that is this device's provider.
    pub(super) fn mlx5(&self) -> Option<&Mlx5> {
        // SAFETY: an open context keeps its device.
        (self.verbs.mlx5.as_ref()).filter(|it| unsafe { it.drives((*self.as_ptr()).device) })
    }

    /// A provider may map further pages for each queue pair, so call this after making one.
    pub(super) fn keep_mappings_from_children(&self) -> Result<(), DeviceError> {
        // SAFETY: the context is open, and so is its descriptor if it has one.
        let commands = match unsafe { (*self.as_ptr()).cmd_fd } {
            ..0 => return Ok(()),
            // SAFETY: as above.
            fd => unsafe { BorrowedFd::borrow_raw(fd) },
        };
        mappings::keep_from_children(commands).map_err(DeviceError::of("reading /proc/self/maps"))
    }

    pub(super) fn has(&self, capability: ibv_device_cap_flags) -> Result<bool, DeviceError> {
        Ok(self.attributes()?.orig_attr.device_cap_flags & capability.0 != 0)
    }

    /// Whether a raw-packet queue pair can cut a TCP packet of `length` bytes into frames.
    pub(super) fn cuts(&self, length: usize) -> Result<bool, DeviceError> {
        let offload = self.attributes()?.tso_caps;
        Ok(
            offload.supported_qpts & 1 << ibv_qp_type::IBV_QPT_RAW_PACKET != 0
                && offload.max_tso as usize >= length
                && self.has(ibv_device_cap_flags::IBV_DEVICE_RAW_IP_CSUM)?,
        )
    }

    fn attributes(&self) -> Result<ibv_device_attr_ex, DeviceError> {
        let context = self.context.as_ptr();
        // SAFETY: the context is open, and the attributes are plain numbers of the size given.
        unsafe {
            let mut attributes: ibv_device_attr_ex = std::mem::zeroed();
            let query = extended!(context, query_device_ex)?;
            let code = query(
                context,
                ptr::null(),
                &mut attributes,
                size_of_val(&attributes),
            );
            check("ibv_query_device_ex", code).map(|()| attributes)
        }
    }

    /// Readable when `check_events` has something to read.
    pub(super) fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Acknowledges every waiting event, and fails if one of them is fatal.
    pub(super) fn check_events(&self) -> Result<(), DeviceError> {
        while let Some(kind) = self.next_event()? {
            if FATAL_EVENTS.contains(&kind) {
                tracing::warn!(
                    device = self.port.device,
                    event = kind,
                    "the device has failed"
                );
                return Err(DeviceError::of("the device")(Errno::NODEV));
            }
        }
        Ok(())
    }

    fn next_event(&self) -> Result<Option<u32>, DeviceError> {
        let context = self.context.as_ptr();
        let mut event = AsyncEvent::default();
        // SAFETY: the context is open, and the descriptor came from that field.
        let read = unsafe {
            self.events.lend(&raw mut (*context).async_fd, || {
                check(
                    "ibv_get_async_event",
                    (self.verbs.get_async_event)(context, &mut event),
                )
            })
        };
        match read {
            // SAFETY: the library has just given us this event.
            Ok(()) => unsafe { (self.verbs.ack_async_event)(&mut event) },
            Err(error) if error.errno == Errno::AGAIN => return Ok(None),
            Err(error) => return Err(error),
        }
        Ok(Some(event.kind))
    }

    /// Whether the kernel still offers the device. One that cannot disown its
    /// users, such as rxe, sends no event when it is removed, and waits for them to leave.
    pub(crate) fn is_present(&self) -> bool {
        // SAFETY: an open context keeps its device, whose path ends in a zero.
        let path = unsafe {
            CStr::from_ptr((&raw const (*(*self.context.as_ptr()).device).dev_path).cast())
        };
        rustix::fs::stat(path).err() != Some(Errno::NOENT)
    }

    pub(super) fn follow_rename(&self, name: &str) -> Result<(), DeviceError> {
        // SAFETY: the context is open.
        unsafe { (self.verbs.follow_rename)(self.context.as_ptr(), name) }
            .map_err(DeviceError::of("following a renamed interface"))
    }

    pub(super) fn anchors(&self) -> Vec<RawFd> {
        // SAFETY: the context is open.
        unsafe { (self.verbs.anchors)(self.context.as_ptr()) }
    }

    pub(super) fn gaps(&self) -> Gaps {
        // SAFETY: the context is open.
        unsafe { (self.verbs.gaps)(self.context.as_ptr()) }
    }

    pub(super) fn drops(&self) -> PortDrops {
        // SAFETY: the context is open.
        unsafe { (self.verbs.port_drops)(self.context.as_ptr(), self.port.number) }
    }
}

/// It fails if the program has registered memory already. Our own pool is kept
/// from children either way.
fn prepare_for_fork(verbs: &EntryPoints) {
    // SAFETY: neither call has a precondition.
    unsafe {
        if verbs
            .is_fork_initialized
            .is_none_or(|status| status() != FORK_UNNEEDED)
        {
            (verbs.fork_init)();
        }
    }
}

fn open_by_name(verbs: &EntryPoints, name: &str) -> Result<Owned<ibv_context>, OpenError> {
    let unreachable = || OpenError::DeviceUnreachable {
        device: name.to_owned(),
    };
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed, and an open one outlives it.
    let opened = unsafe {
        let list = (verbs.get_device_list)(&mut count);
        if list.is_null() {
            let error = last_error("ibv_get_device_list");
            return Err(if error.is_exhaustion() {
                error.into()
            } else {
                unreachable()
            });
        }
        let mut devices = (0..count as usize).map(|index| *list.add(index));
        let opened = devices
            .find(|&device| device_name(device) == name)
            .map(|device| {
                Owned::new(
                    "ibv_open_device",
                    (verbs.open_device)(device),
                    verbs.close_device,
                )
            });
        (verbs.free_device_list)(list);
        opened
    };
    opened
        .ok_or_else(unreachable)?
        .map_err(|error| match error.errno {
            Errno::ACCESS | Errno::PERM | Errno::NOENT => unreachable(),
            _ => error.into(),
        })
}

/// # Safety
/// `device` is in a live device list, or belongs to an open context.
pub(super) unsafe fn device_name(device: *mut ibv_device) -> String {
    // SAFETY: a device's name ends in a zero.
    let name = unsafe { CStr::from_ptr((&raw const (*device).name).cast()) };
    name.to_string_lossy().into_owned()
}

/// A descriptor that the library opened and that we have taken over, so that it
/// can move out of the program's way. The library sees it only during `lend`.
pub(super) struct LibraryFd(PrivateFd);

impl LibraryFd {
    /// Also makes it non-blocking.
    ///
    /// # Safety
    /// `field` is where the library keeps the descriptor, and its only copy.
    pub(super) unsafe fn take(field: *mut c_int) -> Result<Self, DeviceError> {
        // SAFETY: the library will close -1 in its place.
        let fd = unsafe {
            match field.replace(-1) {
                ..0 => return Err(DeviceError::of("fcntl")(Errno::BADF)),
                fd => OwnedFd::from_raw_fd(fd),
            }
        };
        let fd = PrivateFd::new(fd).map_err(DeviceError::of("fcntl"))?;
        fcntl_setfl(&fd, OFlags::NONBLOCK).map_err(DeviceError::of("fcntl"))?;
        Ok(Self(fd))
    }

    /// # Safety
    /// `field` is the one that the descriptor was taken from.
    pub(super) unsafe fn lend<T>(&self, field: *mut c_int, call: impl FnOnce() -> T) -> T {
        // SAFETY: the field is valid, and the descriptor stays open throughout.
        unsafe {
            *field = self.0.as_raw_fd();
            let result = call();
            *field = -1;
            result
        }
    }
}

impl AsFd for LibraryFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
