//! What every holder of a socket must know and `/proc` does not show. A mark is a lock on a byte
//! that no program has a reason to lock. It belongs to the open file, and ends with it.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rustix::io::Errno;
use sidewire_sys::{kernel, syscall};

use super::processes::{self, Pid, Process};

const FIRST: i64 = 1 << 62;
/// The bytes below this one say who passed the socket on, and when.
const KERNEL_ONLY: i64 = 0x7369_6465_7769_7265;
const PID_BITS: u32 = 22;
const ACCEPTED: i64 = 1 << 60;

static HAS_PASSED: AtomicBool = AtomicBool::new(false);

/// Whether this process may hold a socket that it has marked as passed.
#[inline]
pub(crate) fn has_passed() -> bool {
    HAS_PASSED.load(Relaxed)
}

/// Tells every process that has or gets this socket to leave it with the kernel.
pub(crate) fn mark_kernel_only(fd: RawFd) {
    mark(fd, KERNEL_ONLY);
}

/// For a socket that no other process has ever held, and that is about to be passed to one. Only
/// that one may adopt it, and only until it is passed again.
pub(crate) fn mark_passed(fd: RawFd, accepted: bool) {
    HAS_PASSED.store(true, Relaxed);
    let when_and_who = (processes::now() << PID_BITS) as i64 | i64::from(kernel::process_id());
    match is_marked(fd) {
        true => mark_kernel_only(fd),
        false => mark(
            fd,
            FIRST | if accepted { ACCEPTED } else { 0 } | when_and_who,
        ),
    }
}

pub(crate) fn is_marked(fd: RawFd) -> bool {
    find(fd, FIRST, 0) != Ok(None)
}

pub(crate) fn is_kernel_only(fd: RawFd) -> bool {
    find(fd, KERNEL_ONLY, 1) != Ok(None)
}

/// The process that has passed `fd` straight to this one by `channel`, if [`mark_passed`] says so,
/// and whether it came from `accept`. Its other holders are then that process, and any that started
/// later than this one.
pub(crate) fn sender(fd: RawFd, channel: RawFd) -> Option<(Pid, bool)> {
    let mark = find(fd, FIRST, KERNEL_ONLY - FIRST).ok()?? - FIRST;
    let (time, sender) = (
        ((mark & !ACCEPTED) >> PID_BITS) as u64,
        (mark & ((1 << PID_BITS) - 1)) as Pid,
    );
    let peer = kernel::int_option(channel, libc::SOL_SOCKET, libc::SO_PEERCRED) as Pid;
    let us = Process::current()
        .ok()
        .filter(|us| us.pid == kernel::process_id() as Pid)?;
    (peer == sender && sender != us.pid && us.start < time && !is_kernel_only(fd))
        .then_some((sender, mark & ACCEPTED != 0))
}

fn mark(fd: RawFd, byte: i64) {
    if let Err(errno) = lock(fd, libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1) {
        tracing::debug!("could not mark socket {fd}: {errno}");
    }
}

/// Asks as a process, since an open file's own locks are no obstacle to it.
fn find(fd: RawFd, start: i64, length: i64) -> Result<Option<i64>, Errno> {
    let found = lock(fd, libc::F_GETLK, libc::F_WRLCK, start, length)?;
    Ok((c_int::from(found.l_type) != libc::F_UNLCK).then_some(found.l_start))
}

fn lock(
    fd: RawFd,
    command: c_int,
    kind: c_int,
    start: i64,
    length: i64,
) -> Result<libc::flock, Errno> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start,
        l_len: length,
        l_pid: 0,
    };
    // SAFETY: these commands read and write one `flock`.
    unsafe { syscall!(SYS_fcntl, fd, command, &raw mut lock) }?;
    Ok(lock)
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::AsRawFd;

    use super::*;

    fn socket() -> UdpSocket {
        UdpSocket::bind("127.0.0.1:0").unwrap()
    }

    #[test]
    fn a_mark_belongs_to_the_open_file() {
        let (marked, other) = (socket(), socket());
        let copy = marked.try_clone().unwrap();
        mark_kernel_only(marked.as_raw_fd());
        drop(marked);
        assert!(is_kernel_only(copy.as_raw_fd()) && is_marked(copy.as_raw_fd()));
        assert!(!is_marked(other.as_raw_fd()));
    }

    #[test]
    fn a_socket_that_is_passed_twice_is_the_kernels() {
        let socket = socket();
        mark_passed(socket.as_raw_fd(), false);
        assert!(is_marked(socket.as_raw_fd()) && !is_kernel_only(socket.as_raw_fd()));
        mark_passed(socket.as_raw_fd(), false);
        assert!(is_kernel_only(socket.as_raw_fd()));
    }
}
