//! Whether and how AF_XDP can serve an interface. Planning leaves the interface
//! alone, whereas attaching a program resets the queues of many NICs.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};
use sidewire_host::{Interface, InterfaceKind, LinkWatch, capabilities};
use sidewire_sys::PrivateFd;

use super::layout::Layout;
use super::nic;
use super::retry::retry;
use crate::{DeviceError, DriverKind, OpenError};

/// A process that was killed a moment ago may not have closed its descriptors yet.
const HOOK_TIMEOUT: Duration = Duration::from_millis(250);

/// Which modes the caller accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Modes {
    Any,
    /// Copy mode is no faster than softnic, which shares an interface better.
    ZeroCopyOnly,
}

pub(super) struct Plan {
    /// As it is now: the caller's copy may be old.
    pub(super) interface: Interface,
    pub(super) watch: LinkWatch,
    pub(super) layout: Layout,
    pub(super) modes: Modes,
    /// The NIC offers it, or the kernel is too old to say.
    pub(super) try_zero_copy: bool,
}

impl Plan {
    pub(super) fn new(interface: &Interface, modes: Modes) -> Result<Self, OpenError> {
        check_kind(interface)?;
        check_capabilities()?;
        check_kernel()?;
        let try_zero_copy = nic::offers_zero_copy(interface);
        let suitable = try_zero_copy || modes == Modes::Any;
        let watch = LinkWatch::open(interface.index).map_err(DeviceError::of("netlink"))?;
        let timeout = if suitable {
            HOOK_TIMEOUT
        } else {
            Duration::ZERO
        };
        let interface = await_free_hook(&watch, timeout)?;
        if !suitable {
            let interface = interface.name;
            return Err(OpenError::NoZeroCopy { interface });
        }
        let queues = nic::receive_queues(watch.as_fd(), &interface.name)
            .map_err(DeviceError::of("counting the receive queues"))?;
        let least = Layout::new(interface.mtu, queues);
        check_locked_memory(least.locked_bytes())?;
        // A ring that cannot be filled still works, and overflows sooner.
        let layout = try_zero_copy
            .then(|| least.filling(nic::receive_ring(watch.as_fd(), &interface.name)))
            .filter(|it| check_locked_memory(it.locked_bytes()).is_ok())
            .unwrap_or(least);
        Ok(Self {
            interface,
            watch,
            layout,
            modes,
            try_zero_copy,
        })
    }
}

/// A macvlan's XDP hook comes after its parent's receive offloads, so it would
/// see segments of up to 64 KiB, and unfinished checksums from its siblings.
fn check_kind(interface: &Interface) -> Result<(), OpenError> {
    match interface.kind {
        InterfaceKind::Physical | InterfaceKind::Veth | InterfaceKind::Tap => Ok(()),
        _ => Err(OpenError::XdpUnsuitable {
            interface: interface.name.clone(),
            kind: interface.kind.name().to_owned(),
        }),
    }
}

fn check_capabilities() -> Result<(), OpenError> {
    let held = capabilities();
    match held.net_raw && held.net_admin && held.bpf {
        true => Ok(()),
        false => Err(missing_capability()),
    }
}

fn check_kernel() -> Result<(), OpenError> {
    net::socket_with(
        AddressFamily::XDP,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )
    .and_then(PrivateFd::new)
    .map(drop)
    .map_err(refused("socket(AF_XDP)"))
}

fn await_free_hook(watch: &LinkWatch, timeout: Duration) -> Result<Interface, OpenError> {
    let taken = |now: &Result<Interface, _>| now.as_ref().is_ok_and(|now| now.has_xdp_program);
    let interface = retry(timeout, || watch.interface(), taken);
    let interface = interface.map_err(DeviceError::of("finding the interface"))?;
    match interface.has_xdp_program {
        true => Err(hook_taken(&interface)),
        false => Ok(interface),
    }
}

fn check_locked_memory(bytes: usize) -> Result<(), OpenError> {
    let limit = getrlimit(Resource::Memlock).current;
    match capabilities().ipc_lock || limit.is_none_or(|limit| limit >= bytes as u64) {
        true => Ok(()),
        false => Err(OpenError::LockedMemory { bytes }),
    }
}

/// Explains the failure of a call that the kernel may lack or forbid.
pub(super) fn refused(call: &'static str) -> impl Fn(Errno) -> OpenError {
    move |errno| match errno {
        Errno::PERM | Errno::NOSYS | Errno::AFNOSUPPORT => OpenError::NoXdp { call, errno },
        errno => DeviceError { call, errno }.into(),
    }
}

fn missing_capability() -> OpenError {
    OpenError::MissingCapability {
        driver: DriverKind::Xdp,
        capabilities: "CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF outside any user namespace",
    }
}

pub(super) fn hook_taken(interface: &Interface) -> OpenError {
    OpenError::XdpHookTaken {
        interface: interface.name.clone(),
    }
}
