//! Sockets that were made inline before the first scan. A client on smol makes all of its sockets
//! so, and only asks the C library about one afterwards. That question is the cue for the scan, and
//! tells the program's socket from those that the C library has for itself.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use sidewire_sys::kernel;

/// A bit for each low number whose file, if it has one, came neither through us nor, as far as we
/// know, from a parent.
static UNEXPLAINED: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

static MAY_BE_PASSED: AtomicBool = AtomicBool::new(false);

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

/// For a process whose inline calls can send or receive descriptors.
pub(crate) fn suspect_passing() {
    MAY_BE_PASSED.store(true, Relaxed);
}

pub(crate) fn may_be_passed() -> bool {
    MAY_BE_PASSED.load(Relaxed)
}

/// For a process that has no inline calls.
pub(crate) fn expect_none() {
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
}

#[inline]
pub(crate) fn is_unexplained(fd: RawFd) -> bool {
    word_and_bit(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}
