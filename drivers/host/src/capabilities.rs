//! What the calling thread may really do. A capability bit alone does not say:
//! it counts only over what the thread's user namespace owns.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;
use sidewire_sys::private::close;
use sidewire_sys::valgrind;

/// `PROC_USER_INIT_INO`, the fixed inode of the initial user namespace.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// `CAP_NET_RAW` over the thread's network namespace.
    pub net_raw: bool,
    /// `CAP_NET_ADMIN` over the thread's network namespace.
    pub net_admin: bool,
    /// `CAP_BPF` or `CAP_SYS_ADMIN`. Linux honours it in the initial user namespace only.
    pub bpf: bool,
    /// `CAP_IPC_LOCK`. Linux honours it in the initial user namespace only.
    pub ipc_lock: bool,
}

/// The calling thread's effective capabilities. Without `/proc`, the bits are
/// taken at their word.
pub fn capabilities() -> Capabilities {
    let effective =
        rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let over_network = owns_network_namespace();
    let over_host = rustix::fs::stat(c"/proc/thread-self/ns/user")
        .map_or(true, |namespace| namespace.st_ino == INITIAL_USER_NAMESPACE);
    Capabilities {
        net_raw: over_network && effective.contains(CapabilitySet::NET_RAW),
        net_admin: over_network && effective.contains(CapabilitySet::NET_ADMIN),
        bpf: over_host && effective.intersects(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ipc_lock: over_host && effective.contains(CapabilitySet::IPC_LOCK),
    }
}

/// Linux names a namespace's owner only to that user namespace and its ancestors.
fn owns_network_namespace() -> bool {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let Ok(namespace) = rustix::fs::open(c"/proc/thread-self/ns/net", flags, Mode::empty()) else {
        return true;
    };
    const NS_GET_USERNS: usize = 0xb701;
    let arguments = [namespace.as_raw_fd() as usize, NS_GET_USERNS, 0, 0, 0, 0];
    // SAFETY: the request takes no argument, and gives a new descriptor.
    let owner = unsafe {
        valgrind::unobserved_call(libc::SYS_ioctl, arguments)
            .map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
    };
    close(namespace);
    owner.map(close) != Err(Errno::PERM)
}
