//! Which descriptors are ours to handle. Every hook reads this before anything else, so it needs
//! no lock, allocation or constructor. It is written under the home lock.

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
const SHARD_SHIFT: u32 = 3;
const INDEX_SHIFT: u32 = 9;
/// How many shards a process may have.
pub(crate) const MOST_SHARDS: usize = 1 << (INDEX_SHIFT - SHARD_SHIFT);
/// The number of the first shard, whose lock also guards the process.
pub(crate) const HOME: usize = 0;

static SLOTS: [AtomicU64; NUMBERS] = [const { AtomicU64::new(0) }; NUMBERS];
static FILLED: AtomicUsize = AtomicUsize::new(0);

slotmap::new_key_type! {
    pub(crate) struct SetKey;
}

/// What a descriptor refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    Socket(SocketKey),
    Set(SetKey),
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
pub(crate) fn get(fd: RawFd) -> Option<Key> {
    let slot = slot(fd);
    match slot & (SOCKET | SET) {
        SOCKET => Some(Key::Socket(key_in(slot).into())),
        SET => Some(Key::Set(key_in(slot).into())),
        _ => None,
    }
}

#[inline]
pub(crate) fn socket(fd: RawFd) -> Option<SocketKey> {
    let slot = slot(fd);
    (slot & SOCKET != 0).then(|| key_in(slot).into())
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
        let [came, went] = [value, old].map(|it| usize::from(it != 0));
        FILLED.store(FILLED.load(Relaxed) + came - went, Relaxed);
    }
}
