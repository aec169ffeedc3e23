//! Sockets that were made inline before the first scan. A client on smol makes all of its sockets
//! so, and only asks the C library about one afterwards. That question is the cue for the scan, and
//! tells the program's socket from those that the C library has for itself.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sidewire_sys::{kernel, private};

use super::{unseen_sharing, waiters};
use crate::hand_over::holders::Holders;
use crate::runtime::Runtime;
use crate::socket::Socket;
use crate::{process, section, start, table};

/// A bit for each low number whose file, if it has one, came neither through us nor, as far as we
/// know, from a parent.
static UNEXPLAINED: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

#[inline]
fn word_and_bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((UNEXPLAINED.get(fd as u32 as usize / 64)?, 1 << (fd & 63)))
}

/// For a new process. Other processes may hold whatever it has open, which is seldom beyond the
/// numbers that one cheap call can ask about.
pub(crate) fn note_inherited() {
    if super::has_scanned() {
        return expect_none();
    }
    let mut low: [_; 64] = std::array::from_fn(|fd| kernel::poll_entry(fd as RawFd, 0));
    let _ = kernel::poll(&mut low, Some(Duration::ZERO));
    UNEXPLAINED
        .iter()
        .for_each(|word| word.store(u64::MAX, Relaxed));
    let open = low
        .iter()
        .filter(|it| it.revents != libc::POLLNVAL || it.fd <= libc::STDERR_FILENO);
    open.for_each(|it| note_opened(it.fd));
}

/// For a process that has no inline calls.
pub(super) fn expect_none() {
    UNEXPLAINED.iter().for_each(|word| word.store(0, Relaxed));
}

#[inline]
pub(crate) fn note_opened(fd: RawFd) {
    if let Some((word, bit)) = word_and_bit(fd).filter(|_| is_unexplained(fd)) {
        word.fetch_and(!bit, Relaxed);
    }
}

#[inline]
pub(crate) fn note_closed(fd: RawFd) {
    if let Some((word, bit)) =
        word_and_bit(fd).filter(|_| fd > libc::STDERR_FILENO && !super::has_scanned())
    {
        word.fetch_or(bit, Relaxed);
    }
    unseen_sharing::note_closing(fd);
}

#[inline]
fn is_unexplained(fd: RawFd) -> bool {
    word_and_bit(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

/// [`table::is_socket`], for a call that only sockets take.
#[inline]
pub(crate) fn is_or_becomes_socket(fd: RawFd) -> bool {
    table::is_socket(fd) || is_unexplained(fd) && meet(fd)
}

#[cold]
fn meet(fd: RawFd) -> bool {
    let is_remote = !private::contains(fd)
        && kernel::local_address(fd).is_ok_and(|local| !local.ip().is_loopback());
    if is_remote && start::is_enabled() && process::is_owner() {
        section::visit(|runtime| runtime.take_in(fd));
    }
    note_opened(fd);
    table::is_socket(fd)
}

impl Runtime {
    fn take_in(&mut self, fd: RawFd) {
        let Some(socket) = Socket::of_kernel(fd).filter(|_| self.check_room_to_scan(fd).is_ok())
        else {
            return;
        };
        self.scan_once();
        if !is_unexplained(fd) || table::is_tracked(fd) {
            return;
        }
        // It may have been passed to us unseen, or be in a ring, or in a call that we do not know of.
        let is_free = || {
            self.rings.descriptors().next().is_none()
                && !waiters::may_wait_on(fd)
                && Holders::of_anyone().alone(&[fd]) == [fd]
        };
        if self.sharing.ruled_out.is_some() || is_free() {
            let key = self.add_socket(fd, socket);
            self.find_duplicates(&kernel::open_descriptors().unwrap_or_default());
            let sets: Vec<RawFd> = self.sets.iter().map(|(_, set)| set.file.fd()).collect();
            sets.into_iter().for_each(|set| self.import_members(set));
            self.share_unknown(key);
            self.review_now();
        }
    }
}
