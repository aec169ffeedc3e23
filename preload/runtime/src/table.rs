//! Which descriptors are ours to handle. Every hook reads this before anything else, so it needs
//! no lock, allocation or constructor. It is written under the home lock, but for the notes.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use sidewire_engine::SocketKey;
use slotmap::{Key as _, KeyData};

/// Linux's default `fs.nr_open`. Only the pages that are written take memory.
const NUMBERS: usize = 1 << 20;
/// A slot has the kind of file in its lowest bits, then the number of the shard that has it, and
/// then its key: the index, and in the upper half the generation.
const SOCKET: u64 = 1;
const SET: u64 = 2;
/// An io_uring, which has no key.
const RING: u64 = 4;
/// With `SOCKET` or `SET`, a file that is borrowed. Its key is that of an ancestor, whose depth takes
/// the highest bits.
const BORROWED: u64 = RING;
/// A local connection of which there is only a [`Note`], in place of a key.
const NOTED: u64 = SOCKET | SET;
/// A note that is being made a socket. Whoever would clear it has to wait for the lock.
const HELD: u64 = u64::MAX << INDEX_SHIFT | NOTED;
const KIND: u64 = SOCKET | SET | RING;
const DEPTH_SHIFT: u32 = 58;
/// The depth of a file that came through `exec`, and has no key.
const UNKNOWN: usize = 63;
const SHARD_SHIFT: u32 = 3;
const INDEX_SHIFT: u32 = 9;
/// How many shards a process may have.
pub(crate) const MOST_SHARDS: usize = 1 << (INDEX_SHIFT - SHARD_SHIFT);
/// The number of the first shard, whose lock also guards the process.
pub(crate) const HOME: usize = 0;

static SLOTS: [AtomicU64; NUMBERS] = [const { AtomicU64::new(0) }; NUMBERS];
static FILLED: AtomicUsize = AtomicUsize::new(0);
static HOW_MANY_BORROWED: AtomicUsize = AtomicUsize::new(0);
/// No slot from here on has ever been filled.
static END: AtomicUsize = AtomicUsize::new(0);

slotmap::new_key_type! {
    pub(crate) struct SetKey;
}

/// What a descriptor refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    Socket(SocketKey),
    Set(SetKey),
}

/// What is known of a borrowed file: which ancestor had it, and under which key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Borrowed {
    pub(crate) depth: usize,
    pub(crate) key: Option<Key>,
}

/// All that is kept of a young local connection, until something but a read or a write needs more. Most
/// never do, and are spared the lock and a `Socket`.
#[derive(Clone, Copy)]
pub(crate) struct Note {
    pub(crate) is_accepted: bool,
    /// The process's count of births when it was made.
    pub(crate) births: u32,
    /// When that was, in the lowest [`Note::TIME_BITS`] of some count.
    pub(crate) time: u32,
}

impl Note {
    pub(crate) const TIME_BITS: u32 = u32::BITS - INDEX_SHIFT - 1;
}

/// For a number that refers to nothing.
pub(crate) fn set_note(fd: RawFd, note: Note) {
    let low = (note.time << 1 | u32::from(note.is_accepted)) << INDEX_SHIFT;
    store(fd, u64::from(note.births) << 32 | u64::from(low) | NOTED);
}

#[inline]
pub(crate) fn note(fd: RawFd) -> Option<Note> {
    note_in(slot(fd))
}

/// For a caller with the home lock, which then fills the slot.
pub(crate) fn hold_note(fd: RawFd) -> Option<Note> {
    replace_note(fd, HELD).and_then(note_in)
}

#[inline]
fn replace_note(fd: RawFd, new: u64) -> Option<u64> {
    let replace = |slot| (slot & KIND == NOTED && slot != HELD).then_some(new);
    SLOTS
        .get(fd as u32 as usize)?
        .fetch_update(Relaxed, Relaxed, replace)
        .ok()
}

#[inline]
fn note_in(slot: u64) -> Option<Note> {
    let slot = Some(slot).filter(|it| it & KIND == NOTED)?;
    let low = slot as u32 >> INDEX_SHIFT;
    Some(Note {
        is_accepted: low & 1 != 0,
        births: (slot >> 32) as u32,
        time: low >> 1,
    })
}

/// Says whether there was one.
#[inline]
pub(crate) fn clear_note(fd: RawFd) -> bool {
    let had_one = replace_note(fd, 0).is_some();
    if had_one {
        crate::local_calls::forget(fd);
        FILLED.fetch_sub(1, Relaxed);
    }
    had_one
}

pub(crate) fn all_noted() -> impl Iterator<Item = RawFd> {
    (0..=highest()).filter(|&fd| note(fd).is_some())
}

#[inline]
fn slot(fd: RawFd) -> u64 {
    SLOTS
        .get(fd as u32 as usize)
        .map_or(0, |slot| slot.load(Relaxed))
}

/// Whether `fd` is a socket, an epoll set or an io_uring that we follow.
#[inline]
pub fn is_tracked(fd: RawFd) -> bool {
    slot(fd) != 0
}

/// Whether `fd` is a socket that is accelerated, or that may yet be.
#[inline]
pub fn is_socket(fd: RawFd) -> bool {
    slot(fd) & SOCKET != 0
}

#[inline]
pub(crate) fn is_empty() -> bool {
    FILLED.load(Relaxed) == 0
}

pub(crate) fn has_room_for(fd: RawFd) -> bool {
    (fd as u32 as usize) < NUMBERS
}

#[inline]
fn key_in(slot: u64) -> KeyData {
    KeyData::from_ffi(slot & !u64::from(u32::MAX) | u64::from(slot as u32 >> INDEX_SHIFT))
}

#[inline]
fn key_of(slot: u64) -> Option<Key> {
    match slot & KIND {
        SOCKET => Some(Key::Socket(key_in(slot).into())),
        SET => Some(Key::Set(key_in(slot).into())),
        _ => None,
    }
}

/// `None` for a file that is borrowed, too.
#[inline]
pub(crate) fn get(fd: RawFd) -> Option<Key> {
    key_of(slot(fd))
}

#[inline]
pub(crate) fn socket(fd: RawFd) -> Option<SocketKey> {
    let slot = slot(fd);
    (slot & KIND == SOCKET).then(|| {
        // SAFETY: only `set` writes such a slot, with a key of a slot map, whose generation is odd.
        unsafe { std::hint::assert_unchecked(slot & 1 << 32 != 0) };
        key_in(slot).into()
    })
}

#[inline]
fn is_borrowed(slot: u64) -> bool {
    slot & KIND > BORROWED
}

#[inline]
pub(crate) fn borrowed(fd: RawFd) -> Option<Borrowed> {
    let slot = Some(slot(fd)).filter(|&it| is_borrowed(it))?;
    let depth = (slot >> DEPTH_SHIFT) as usize;
    let key = key_of(slot & !BORROWED & !(u64::MAX << DEPTH_SHIFT)).filter(|_| depth != UNKNOWN);
    Some(Borrowed { depth, key })
}

#[inline]
pub(crate) fn has_borrowed() -> bool {
    HOW_MANY_BORROWED.load(Relaxed) > 0
}

pub(crate) fn highest() -> RawFd {
    END.load(Relaxed) as RawFd - 1
}

pub(crate) fn all_borrowed() -> impl Iterator<Item = RawFd> {
    let end = if has_borrowed() { highest() } else { -1 };
    (0..=end).filter(|&fd| is_borrowed(slot(fd)))
}

/// In the child of a `fork`, whose parent is the ancestor of this depth.
pub(crate) fn borrow_all(depth: usize) {
    let shard_bits = (MOST_SHARDS as u64 - 1) << SHARD_SHIFT;
    let mark = (depth.min(UNKNOWN) as u64) << DEPTH_SHIFT | BORROWED;
    let mut count = HOW_MANY_BORROWED.load(Relaxed);
    for place in &SLOTS[..END.load(Relaxed)] {
        let slot = place.load(Relaxed);
        if let SOCKET | SET = slot & KIND {
            place.store(
                slot & !shard_bits & !(u64::MAX << DEPTH_SHIFT) | mark,
                Relaxed,
            );
            count += 1;
        }
    }
    HOW_MANY_BORROWED.store(count, Relaxed);
}

/// For a number that a new program may have inherited a socket or an epoll set at.
pub(crate) fn borrow_unknown(fd: RawFd) {
    store(fd, (UNKNOWN as u64) << DEPTH_SHIFT | BORROWED | SOCKET);
}

/// Empties the slot of a borrowed file, and those that are known to have the same. Gives them all.
/// They are `among` these, if that is known.
pub(crate) fn unborrow_with_duplicates(fd: RawFd, among: Option<&[RawFd]>) -> Vec<RawFd> {
    let (value, mut all) = (slot(fd), vec![fd]);
    let is_duplicate = |&other: &RawFd| other != fd && slot(other) == value;
    match among {
        Some(numbers) => all.extend(numbers.iter().copied().filter(is_duplicate)),
        None if (value >> DEPTH_SHIFT) as usize == UNKNOWN => {}
        None => all.extend((0..=highest()).filter(is_duplicate)),
    }
    all.iter().copied().for_each(clear);
    all
}

/// The shard that has the socket, or on which a wait for the epoll set starts. Without that
/// shard's lock, it may change at any moment.
#[inline]
pub(crate) fn shard(fd: RawFd) -> usize {
    (slot(fd) >> SHARD_SHIFT) as usize % MOST_SHARDS
}

pub(crate) fn set(fd: RawFd, key: Key, shard: usize) {
    let (key, kind) = match key {
        Key::Socket(key) => (key.data().as_ffi(), SOCKET),
        Key::Set(key) => (key.data().as_ffi(), SET),
    };
    let low = u64::from((key as u32) << INDEX_SHIFT) | (shard as u64) << SHARD_SHIFT | kind;
    store(fd, key & !u64::from(u32::MAX) | low);
}

pub(crate) fn clear(fd: RawFd) {
    crate::local_calls::forget(fd);
    store(fd, 0);
}

pub(crate) fn set_ring(fd: RawFd) {
    store(fd, RING);
}

fn store(fd: RawFd, value: u64) {
    if let Some(slot) = SLOTS.get(fd as u32 as usize) {
        if fd == libc::STDERR_FILENO {
            sidewire_control::log::note_stderr_taken(value != 0);
        }
        let old = slot.swap(value, Relaxed);
        let recount = |count: &AtomicUsize, counts: fn(u64) -> bool| {
            let [came, went] = [value, old].map(|it| usize::from(counts(it)));
            if came != went {
                count.fetch_add(came.wrapping_sub(went), Relaxed);
            }
        };
        recount(&FILLED, |it| it != 0);
        recount(&HOW_MANY_BORROWED, is_borrowed);
        END.fetch_max(fd as usize + 1, Relaxed);
    }
}
