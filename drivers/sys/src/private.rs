//! The registry of descriptors that are ours and not the program's. It is
//! constant statics and atomics only, so it works in a signal handler, before
//! constructors have run, and in the child of a threaded process.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

/// Four times Linux's traditional ceiling. Untouched pages cost no memory.
const NUMBERS: usize = 1 << 22;
const SLOTS: usize = 1 << 16;

/// Where our descriptors start if the limit allows: past `FD_SETSIZE`, and low
/// enough that the kernel's table, which `fork` copies, stays at 64 KiB. The
/// table doubles, so the first of ours makes room for 4,095 more, and a threaded
/// process waits for an RCU grace period just once.
const PREFERRED_FLOOR: RawFd = 4096;
/// The room first taken under a lower limit, of which it is a quarter at most.
/// It doubles whenever it is full.
const FIRST_BAND: RawFd = 64;
const FIRST_AFTER_STDIO: RawFd = 3;

/// One bit for each descriptor number.
static OURS: [AtomicU64; NUMBERS / 64] = [const { AtomicU64::new(0) }; NUMBERS / 64];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

static MOVABLE: [Slot; SLOTS] =
    [const { Slot(AtomicI32::new(Slot::FREE), AtomicPtr::new(null_mut())) }; SLOTS];
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);
/// Where the search for a free slot starts. Any value is correct.
static LIKELY_FREE: AtomicUsize = AtomicUsize::new(0);

/// Whether the descriptor is ours.
#[inline]
pub fn contains(fd: RawFd) -> bool {
    word_and_bit(fd).is_some_and(|(word, bit)| word.load(Acquire) & bit != 0)
}

/// The lowest of our descriptors that is at least `fd`.
pub fn first_at_or_after(fd: RawFd) -> Option<RawFd> {
    let start = fd.max(0) as usize;
    let mut mask = u64::MAX << (start % 64);
    (start / 64..WORDS_USED.load(Acquire)).find_map(|index| {
        let bits = OURS[index].load(Acquire) & std::mem::replace(&mut mask, u64::MAX);
        (bits != 0).then(|| (index * 64) as RawFd + bits.trailing_zeros() as RawFd)
    })
}

/// Frees the number `fd` by moving our descriptor to another; its `PrivateFd`
/// follows. Gives `EBUSY` for a pinned one, and does nothing to the program's.
///
/// No other thread may use or drop the owner meanwhile. An epoll set keeps
/// reporting the moved descriptor, but knows it by its old number.
pub fn relocate(fd: RawFd) -> Result<(), Errno> {
    if !contains(fd) {
        return Ok(());
    }
    let slot = used_slots()
        .iter()
        .find(|slot| slot.number() == fd)
        .ok_or(Errno::BUSY)?;
    // SAFETY: the slot's owner keeps the descriptor open.
    let old = unsafe { BorrowedFd::borrow_raw(fd) };
    let new = duplicate_high(old, FIRST_AFTER_STDIO).ok_or(Errno::MFILE)?;
    slot.0.store(Slot::encode(record_owned(new)?), Release);
    slot.update_copy();
    erase_and_close(fd);
    Ok(())
}

/// Closes all our descriptors but those that are `kept`, pinned ones too, in the child of a `fork`.
/// Their owners must be forgotten; a `PrivateFd` used anyway gives `EBADF`.
pub fn close_all_in_child(kept: &[RawFd]) {
    let is_closed = |slot: &&Slot| !slot.is_free() && !kept.contains(&slot.number());
    for slot in used_slots().iter().filter(is_closed) {
        slot.0.store(Slot::encode(Slot::ORPHANED), Release);
    }
    let mut next = 0;
    while let Some(fd) = first_at_or_after(next) {
        if !kept.contains(&fd) {
            erase_and_close(fd);
        }
        next = fd + 1;
    }
}

/// Holds the current number of a descriptor that may move, and where a library keeps a copy of it.
#[derive(Debug)]
pub(crate) struct Slot(AtomicI32, AtomicPtr<RawFd>);

impl Slot {
    /// Zero, so that the table takes no room in the library's file.
    const FREE: i32 = 0;
    /// A number that Linux never gives out.
    const ORPHANED: RawFd = RawFd::MAX;

    /// Takes over `fd`, lifting it out of the low numbers if it can.
    pub(crate) fn claim(fd: OwnedFd) -> Result<&'static Slot, Errno> {
        let number = record_owned(lift(fd)?)?;
        let start = LIKELY_FREE.load(Relaxed);
        for index in (start..SLOTS).chain(0..start) {
            let slot = &MOVABLE[index];
            if slot
                .0
                .compare_exchange(Self::FREE, Self::encode(number), AcqRel, Relaxed)
                .is_ok()
            {
                SLOTS_USED.fetch_max(index + 1, AcqRel);
                LIKELY_FREE.store(index + 1, Relaxed);
                return Ok(slot);
            }
        }
        erase_and_close(number);
        Err(Errno::MFILE)
    }

    #[inline]
    pub(crate) fn number(&self) -> RawFd {
        !self.0.load(Acquire)
    }

    /// # Safety
    /// `field` stays valid until the slot is freed.
    pub(crate) unsafe fn copy_to(&self, field: *mut RawFd) {
        self.1.store(field, Release);
        self.update_copy();
    }

    fn update_copy(&self) {
        // SAFETY: a field that is set is valid, and nobody uses a descriptor while it moves.
        if let Some(field) = unsafe { self.1.load(Acquire).as_mut() } {
            *field = self.number();
        }
    }

    /// Frees the slot, and gives the descriptor unless a `fork` has closed it.
    pub(crate) fn release(&self) -> Option<OwnedFd> {
        self.1.store(null_mut(), Release);
        let number = !self.0.swap(Self::FREE, AcqRel);
        LIKELY_FREE.fetch_min(MOVABLE.element_offset(self).unwrap_or(0), Relaxed);
        // SAFETY: the registry owned the descriptor, and has just given it up.
        (number != Self::ORPHANED)
            .then(|| (erase(number), unsafe { OwnedFd::from_raw_fd(number) }).1)
    }

    fn is_free(&self) -> bool {
        self.0.load(Acquire) == Self::FREE
    }

    fn encode(number: RawFd) -> i32 {
        !number
    }
}

fn used_slots() -> &'static [Slot] {
    &MOVABLE[..SLOTS_USED.load(Acquire)]
}

#[inline]
fn word_and_bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    let number = fd as u32 as usize;
    Some((OURS.get(number / 64)?, 1 << (number % 64)))
}

/// Marks a number as ours, unless it is beyond the registry.
pub(crate) fn record(fd: RawFd) -> bool {
    let Some((word, bit)) = word_and_bit(fd) else {
        return false;
    };
    WORDS_USED.fetch_max(fd as usize / 64 + 1, AcqRel);
    word.fetch_or(bit, AcqRel);
    true
}

fn record_owned(fd: OwnedFd) -> Result<RawFd, Errno> {
    if record(fd.as_raw_fd()) {
        return Ok(fd.into_raw_fd());
    }
    close(fd);
    Err(Errno::MFILE)
}

pub(crate) fn erase(fd: RawFd) {
    if let Some((word, bit)) = word_and_bit(fd) {
        word.fetch_and(!bit, AcqRel);
    }
}

/// In this order, since the kernel may give the number out again at once.
fn erase_and_close(fd: RawFd) {
    erase(fd);
    // SAFETY: the registry owned the descriptor, and has just given it up.
    unsafe { rustix::io::close(fd) }
}

/// Closes without passing through the C library, whose `close` we interpose.
pub fn close(fd: OwnedFd) {
    // SAFETY: we own the descriptor.
    unsafe { rustix::io::close(fd.into_raw_fd()) }
}

fn lift(fd: OwnedFd) -> Result<OwnedFd, Errno> {
    match duplicate_high(fd.as_fd(), fd.as_raw_fd() + 1) {
        Some(lifted) => {
            close(fd);
            Ok(lifted)
        }
        None => rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC).map(|()| fd),
    }
}

/// Duplicates into the highest band with a free number, and never below `lowest`.
fn duplicate_high(fd: BorrowedFd<'_>, lowest: RawFd) -> Option<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let top = limit.min((PREFERRED_FLOOR + FIRST_BAND) as u64) as RawFd;
    let mut band = (top / 4).clamp(1, FIRST_BAND);
    loop {
        let floor = (top - band).max(lowest);
        match fcntl_dupfd_cloexec(fd, floor) {
            Ok(duplicate) => return Some(duplicate),
            Err(_) if floor == lowest => return None,
            Err(_) => band *= 2,
        }
    }
}
