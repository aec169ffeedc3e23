//! Making and entering namespaces.

use std::fs::{self, File};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType, UnshareFlags};

use crate::error::{During, Error};

/// Makes sure that this process may build labs: unless it has the capabilities
/// already, it becomes root of a new user namespace. Linux allows that only
/// while the process has one thread.
pub fn become_privileged() -> Result<(), Error> {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    let held = thread::capabilities(None).during("read this process's capabilities")?;
    if held.effective.contains(needed) {
        return Ok(());
    }
    enter_user_namespace().map_err(|cause| Error::Forbidden {
        kind: "user",
        cause,
    })
}

fn enter_user_namespace() -> std::io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}

/// Moves the calling thread into a new network namespace, and returns that.
pub(crate) fn create() -> Result<OwnedFd, Error> {
    unshare(UnshareFlags::NEWNET).map_err(|errno| Error::Forbidden {
        kind: "network",
        cause: errno.into(),
    })?;
    show_own_interfaces_in_sysfs();
    current()
}

/// The calling thread's network namespace.
pub(crate) fn current() -> Result<OwnedFd, Error> {
    let file = File::open("/proc/thread-self/ns/net").during("open the network namespace")?;
    Ok(file.into())
}

/// Moves the calling thread into `namespace`.
pub(crate) fn enter(namespace: BorrowedFd<'_>) -> Result<(), Errno> {
    thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?;
    show_own_interfaces_in_sysfs();
    Ok(())
}

/// `/sys/class/net` lists the interfaces of whoever mounted it, so mount it
/// afresh for this thread alone, as `ip netns exec` does. Some containers
/// forbid that, and a lab works without it.
fn show_own_interfaces_in_sysfs() {
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let _ = unshare(UnshareFlags::NEWNS)
        .and_then(|()| mount_change("/", one_way))
        .and_then(|()| mount("sysfs", "/sys", "sysfs", flags, None));
}

fn unshare(flags: UnshareFlags) -> Result<(), Errno> {
    // SAFETY: only `UnshareFlags::FILES` can invalidate descriptors, and no
    // caller in this file passes it.
    unsafe { thread::unshare_unsafe(flags) }
}
