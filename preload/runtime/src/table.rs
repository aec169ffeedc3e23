//! Which descriptors are ours to handle. Every hook reads this before anything else, so it needs
//! no lock, allocation or constructor. It is written under the runtime's lock.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// Linux's default `fs.nr_open`. Only the pages that are written take memory.
const NUMBERS: usize = 1 << 20;
const SOCKET: u32 = 1;
const SET: u32 = 2;
const KIND_BITS: u32 = 2;
/// An io_uring, which has no key.
const RING: u32 = 1 << KIND_BITS;

static SLOTS: [AtomicU32; NUMBERS] = [const { AtomicU32::new(0) }; NUMBERS];
static FILLED: AtomicUsize = AtomicUsize::new(0);
static SOCKETS: AtomicUsize = AtomicUsize::new(0);

pub(crate) type SocketKey = usize;
pub(crate) type SetKey = usize;

/// What a descriptor refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    Socket(SocketKey),
    Set(SetKey),
}

#[inline]
fn slot(fd: RawFd) -> u32 {
    SLOTS
        .get(fd as u32 as usize)
        .map_or(0, |slot| slot.load(Relaxed))
}

/// Whether `fd` is a socket, an epoll set or an io_uring that the runtime follows.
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

#[inline]
pub(crate) fn has_sockets() -> bool {
    SOCKETS.load(Relaxed) > 0
}

pub(crate) fn has_room_for(fd: RawFd) -> bool {
    (fd as u32 as usize) < NUMBERS
}

#[inline]
pub(crate) fn get(fd: RawFd) -> Option<Key> {
    let slot = slot(fd);
    let index = (slot >> KIND_BITS) as usize;
    match slot & (SOCKET | SET) {
        SOCKET => Some(Key::Socket(index)),
        SET => Some(Key::Set(index)),
        _ => None,
    }
}

pub(crate) fn socket(fd: RawFd) -> Option<SocketKey> {
    match get(fd)? {
        Key::Socket(key) => Some(key),
        Key::Set(_) => None,
    }
}

pub(crate) fn set(fd: RawFd, key: Option<Key>) {
    let value = match key {
        Some(Key::Socket(index)) => (index as u32) << KIND_BITS | SOCKET,
        Some(Key::Set(index)) => (index as u32) << KIND_BITS | SET,
        None => 0,
    };
    store(fd, value);
}

pub(crate) fn set_ring(fd: RawFd) {
    store(fd, RING);
}

fn store(fd: RawFd, value: u32) {
    if let Some(slot) = SLOTS.get(fd as u32 as usize) {
        let old = slot.swap(value, Relaxed);
        for (count, kinds) in [(&FILLED, !0), (&SOCKETS, SOCKET)] {
            let [came, went] = [value, old].map(|it| usize::from(it & kinds != 0));
            count.store(count.load(Relaxed) + came - went, Relaxed);
        }
    }
}
