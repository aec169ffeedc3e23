//! `poll` and `ppoll`, and the timeouts and masks of every waiting call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{c_int, nfds_t, pollfd, sigset_t, timespec};
use rustix::io::Errno;
use sidewire_engine::clock;

use crate::local_calls::{self, Kind};
use crate::outcome::{Outcome, Stop};
use crate::section::{self, Rules};
use crate::socket::Blocking;
use crate::thread::stacks;
use crate::{events, memory, table};

/// The longest list so far that the limit on descriptors allowed.
static LONGEST_ALLOWED: AtomicU64 = AtomicU64::new(0);

/// How long a call waits, as its caller put it.
#[derive(Clone, Copy)]
pub enum Timeout {
    /// A negative count waits for ever.
    Milliseconds(c_int),
    /// A null pointer waits for ever.
    At(*const timespec),
}

impl Timeout {
    pub(super) unsafe fn read(self) -> Result<Option<Duration>, Errno> {
        match self {
            Self::Milliseconds(count) => Ok(u64::try_from(count).ok().map(Duration::from_millis)),
            // SAFETY: `time` is null or the timeout that the program passed to this call.
            Self::At(time) => unsafe { memory::read_optional(time) }?
                .map(duration_of)
                .transpose(),
        }
    }
}

pub(super) fn duration_of(time: timespec) -> Result<Duration, Errno> {
    match (u64::try_from(time.tv_sec), u32::try_from(time.tv_nsec)) {
        (Ok(seconds), Ok(nanoseconds @ ..1_000_000_000)) => Ok(Duration::new(seconds, nanoseconds)),
        _ => Err(Errno::INVAL),
    }
}

pub(super) fn timespec_of(duration: Duration) -> timespec {
    timespec {
        tv_sec: duration.as_secs() as _,
        tv_nsec: duration.subsec_nanos().into(),
    }
}

/// Does `wait`, and leaves the time that remains in `timeout`.
pub unsafe fn counting_down(
    timeout: *mut timespec,
    wait: impl FnOnce(Timeout) -> Outcome<usize>,
) -> Outcome<usize> {
    // SAFETY: `timeout` is null or points to the program's `timespec`.
    let limit = unsafe { Timeout::At(timeout).read() }?.filter(|limit| !limit.is_zero());
    let start = limit.map(|limit| (limit, clock::now()));
    let outcome = wait(Timeout::At(timeout));
    if let Some((limit, start)) = start.filter(|_| outcome != Err(Stop::Kernel)) {
        let left = limit.saturating_sub(clock::now().saturating_duration_since(start));
        // SAFETY: `timeout` was read above, and the system call is meant to update it.
        unsafe { memory::write(timeout, timespec_of(left)) }?;
    }
    outcome
}

/// The size of the kernel's signal sets.
pub const MASK_SIZE: usize = size_of::<u64>();

/// The kernel refuses any other size.
#[inline]
pub fn is_mask(mask: *const sigset_t, size: usize) -> bool {
    mask.is_null() || size == MASK_SIZE
}

/// The kernel looks at the first word of a set.
pub(super) unsafe fn mask_at(mask: *const sigset_t) -> Result<Option<u64>, Errno> {
    // SAFETY: `mask` is null or the program's signal set, which is at least a word long.
    unsafe { memory::read_optional(mask.cast()) }
}

/// A list that is longer than any limit on descriptors is refused by the kernel unread.
unsafe fn entries_at<'a>(entries: *mut pollfd, count: nfds_t) -> Option<&'a mut [pollfd]> {
    if count > LONGEST_ALLOWED.load(Relaxed) {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        LONGEST_ALLOWED.store(
            Some(count).filter(|&count| limit.is_none_or(|limit| count <= limit))?,
            Relaxed,
        );
    }
    // SAFETY: the program lends `count` entries at `entries` for the call.
    unsafe { memory::slice_mut(entries, count as usize) }.ok()
}

/// Whether the table of descriptors has any entry.
#[inline]
pub fn tracks_any() -> bool {
    !table::is_empty()
}

/// Whether the list may name a descriptor that we track.
#[inline(always)]
pub unsafe fn may_list_ours(entries: *const pollfd, count: nfds_t) -> bool {
    if !tracks_any() || !memory::is_plausible(entries, 0) {
        return false;
    }
    // SAFETY: `index` is below `count`, and the program's list has that many entries.
    let is_ours = |index| table::is_tracked(unsafe { (*entries.add(index)).fd });
    count > LONGEST_ALLOWED.load(Relaxed) || (0..count as usize).any(is_ours)
}

/// Makes the call itself if the few entries that we track are all local connections, which the kernel has.
#[inline]
pub unsafe fn poll_locally(
    entries: *mut pollfd,
    count: nfds_t,
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Option<Outcome<usize>> {
    stacks::has_local_calls().then_some(())?;
    // SAFETY: `entries` and `count` are the program's list, which is borrowed only until the call.
    let entries = unsafe { entries_at(entries, count) }?;
    let mut tracked = entries.iter().filter(|it| table::is_tracked(it.fd));
    let mut calls = [None; 16];
    let begin = |entry: &pollfd| {
        let has = |events| entry.events as u32 & events != 0;
        let kind = match (has(events::READABLE), has(events::WRITABLE)) {
            (true, true) => Kind::Other,
            (false, true) => Kind::Write,
            (_, false) => Kind::Read,
        };
        local_calls::begin(entry.fd, kind, false)
    };
    let are_local = (calls.iter_mut().zip(&mut tracked)).all(|(call, entry)| {
        *call = begin(entry);
        call.is_some()
    });
    let result = (are_local && tracked.next().is_none()).then(real);
    calls.into_iter().flatten().for_each(local_calls::end);
    result.map(|it| Ok(it?))
}

pub unsafe fn poll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Timeout,
    mask: *const sigset_t,
) -> Outcome<usize> {
    // SAFETY: `entries` and `count` are the program's list, which is borrowed only here.
    let entries = unsafe { entries_at(entries, count) };
    let entries = entries.filter(|entries| entries.iter().any(|entry| table::is_tracked(entry.fd)));
    let entries = entries.ok_or(Stop::Kernel)?;
    // SAFETY: `timeout` and `mask` hold the program's pointers, each null or readable.
    let blocking = unsafe { Blocking::of_poll(timeout.read()?, mask_at(mask)?) };
    section::run_hot(
        section::shards_of(entries.iter().copied()).preferred(),
        |section| section.poll(entries, Rules::Poll, blocking),
    )
}
