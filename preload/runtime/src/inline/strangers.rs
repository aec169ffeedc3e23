//! Sockets that were made inline before the first scan. A client on smol makes all of its sockets
//! so, and only asks the C library about one afterwards. That question is the cue for the scan.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::socket::Socket;
use crate::{kernel, process, section, table};

/// A bit for each low number whose file, if it has one, came neither through us nor from a parent.
static UNEXPLAINED: AtomicU64 = AtomicU64::new(0);

#[inline]
fn bit(fd: RawFd) -> u64 {
    1_u64.checked_shl(fd as u32).unwrap_or(0)
}

/// For a new process. Other processes may hold whatever it has open.
pub(crate) fn note_inherited() {
    if !super::has_scanned() {
        let mut all: [_; 64] = std::array::from_fn(|fd| kernel::poll_entry(fd as RawFd, 0));
        let _ = kernel::poll(&mut all, Some(Duration::ZERO));
        let free = all[3..].iter().filter(|it| it.revents == libc::POLLNVAL);
        UNEXPLAINED.store(free.fold(0, |all, it| all | bit(it.fd)), Relaxed);
    }
}

#[inline]
pub(crate) fn note_opened(fd: RawFd) {
    if UNEXPLAINED.load(Relaxed) & bit(fd) != 0 {
        UNEXPLAINED.fetch_and(!bit(fd), Relaxed);
    }
}

#[inline]
pub(crate) fn note_closed(fd: RawFd) {
    if fd > libc::STDERR_FILENO && !super::has_scanned() {
        UNEXPLAINED.fetch_or(bit(fd), Relaxed);
    }
}

/// [`table::is_socket`], for a call that only sockets take.
#[inline]
pub(crate) fn is_or_becomes_socket(fd: RawFd) -> bool {
    table::is_socket(fd) || UNEXPLAINED.load(Relaxed) & bit(fd) != 0 && meet(fd)
}

#[cold]
fn meet(fd: RawFd) -> bool {
    if !super::has_scanned()
        && examine(fd).is_some()
        && crate::start::is_enabled()
        && process::is_owner()
    {
        section::visit(|runtime| {
            runtime.scan_once();
            runtime.review_now();
        });
    }
    note_opened(fd);
    table::is_socket(fd)
}

fn examine(fd: RawFd) -> Option<Socket> {
    let socket = Socket::of_kernel(fd)?;
    let local = kernel::local_address(fd).ok()?;
    (!local.ip().is_loopback()).then_some(socket)
}

/// All of them. From now on the program's sockets are made in our sight, or not at all ours.
pub(super) fn take() -> Vec<(RawFd, Socket)> {
    let numbers = UNEXPLAINED.swap(0, Relaxed);
    let numbers =
        (0..u64::BITS as RawFd).filter(|&fd| numbers & bit(fd) != 0 && !table::is_tracked(fd));
    numbers.filter_map(|fd| Some((fd, examine(fd)?))).collect()
}
