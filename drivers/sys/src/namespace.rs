//! Which network namespace a socket is in.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Errno;

use crate::{kernel, syscall};

/// Since Linux 5.14. RHEL 8 lacks it.
const SO_NETNS_COOKIE: libc::c_int = 71;
const SIOCGSKNS: libc::Ioctl = 0x894c;

/// A number that only sockets of one namespace share: its cookie, or else its inode. `EPERM` means
/// that the namespace cannot be named, and is not the calling thread's.
pub fn of(socket: RawFd) -> Result<u64, Errno> {
    let mut cookie = [0; size_of::<u64>()];
    match kernel::option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie) {
        Ok(_) => Ok(u64::from_ne_bytes(cookie)),
        Err(_) => match inode(socket) {
            Err(Errno::PERM) => inode_if_ours(socket),
            result => result,
        },
    }
}

/// It takes `CAP_NET_ADMIN` in that namespace.
fn inode(socket: RawFd) -> Result<u64, Errno> {
    // SAFETY: the request takes no pointer, and gives a new descriptor that nobody else has.
    let file = unsafe { OwnedFd::from_raw_fd(syscall!(SYS_ioctl, socket, SIOCGSKNS)? as RawFd) };
    Ok(rustix::fs::fstat(file)?.st_ino)
}

/// Without the capability, a socket counts as the thread's if it sees the same interfaces with the
/// same IPv4 addresses.
fn inode_if_ours(socket: RawFd) -> Result<u64, Errno> {
    let ours = kernel::own_socket(libc::AF_INET, libc::SOCK_DGRAM, 0)?;
    let is_refused_too = inode(ours.as_raw_fd()) == Err(Errno::PERM);
    match is_refused_too && addresses(socket)? == addresses(ours.as_raw_fd())? {
        true => Ok(rustix::fs::stat(c"/proc/thread-self/ns/net")?.st_ino),
        false => Err(Errno::PERM),
    }
}

fn addresses(socket: RawFd) -> Result<Vec<u8>, Errno> {
    let list = |room: *mut u8, length: usize| {
        let mut request = libc::ifconf {
            ifc_len: length as libc::c_int,
            ifc_ifcu: libc::__c_anonymous_ifc_ifcu {
                ifcu_buf: room.cast(),
            },
        };
        // SAFETY: the kernel writes at most `length` bytes, and only counts if the room is null.
        unsafe { syscall!(SYS_ioctl, socket, libc::SIOCGIFCONF, &raw mut request) }
            .map(|_| request.ifc_len as usize)
    };
    let mut entries = vec![0; list(std::ptr::null_mut(), 0)?];
    let length = list(entries.as_mut_ptr(), entries.len())?;
    entries.truncate(length);
    Ok(entries)
}
