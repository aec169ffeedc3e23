//! Calls on a [local](crate::local) connection that the kernel still has. They take no lock, so that a
//! plain peer costs a program next to nothing. They are only counted: to tell when the connection is
//! busy, and when none is left in the kernel that would miss its move.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// As many as the table of descriptors has.
const NUMBERS: usize = 1 << 20;

/// A descriptor's word has, from the lowest bit up: whether calls may go straight to the kernel, a
/// count of those in progress for each [`Kind`], the number of its file, and the calls that remain
/// before one has to look for the peer.
const IS_OPEN: u64 = 1;
const COUNT_BITS: u32 = 13;
const COUNTS: u64 = ((1 << (3 * COUNT_BITS)) - 1) << 1;
const FILE_SHIFT: u32 = 3 * COUNT_BITS + 1;
const REMAINING_SHIFT: u32 = 52;
const FILE: u64 = (1 << REMAINING_SHIFT) - (1 << FILE_SHIFT);
pub(crate) const MOST_REMAINING: u32 = (1 << (u64::BITS - REMAINING_SHIFT)) - 1;

static WORDS: [AtomicU64; NUMBERS] = [const { AtomicU64::new(0) }; NUMBERS];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    /// It may do either, or change what we know of the socket.
    #[default]
    Other,
}

impl Kind {
    pub(crate) const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Other];

    fn unit(self) -> u64 {
        2 << (self as u32 * COUNT_BITS)
    }

    fn count_in(self, word: u64) -> u64 {
        word / self.unit() % (1 << COUNT_BITS)
    }
}

/// A call that is in the kernel. One that never comes back keeps that direction there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalCall {
    fd: RawFd,
    /// Its file's number, and in the lowest byte its kind. Two plain words cost other calls nothing.
    mark: u32,
}

#[inline]
fn word(fd: RawFd) -> Option<&'static AtomicU64> {
    WORDS.get(fd as u32 as usize)
}

#[inline]
fn change(fd: RawFd, how: impl FnMut(u64) -> Option<u64>) -> Option<u64> {
    word(fd)?.fetch_update(SeqCst, Relaxed, how).ok()
}

#[inline]
fn file_in(word: u64) -> u32 {
    ((word & FILE) >> FILE_SHIFT) as u32
}

/// Counts a call that is about to go to the kernel. `None` if it has to take the lock. One that
/// `is_traffic` brings the next look for the peer nearer.
#[inline(never)]
pub(crate) fn begin(fd: RawFd, kind: Kind, is_traffic: bool) -> Option<LocalCall> {
    let before = change(fd, |word| {
        let has_room = word & IS_OPEN != 0 && kind.count_in(word) < (1 << COUNT_BITS) - 1;
        let rest = word.checked_sub(u64::from(is_traffic) << REMAINING_SHIFT);
        rest.filter(|_| has_room).map(|it| it + kind.unit())
    })?;
    let mark = file_in(before) << 8 | kind as u32;
    Some(LocalCall { fd, mark })
}

#[inline]
pub(crate) fn end(LocalCall { fd, mark }: LocalCall) {
    let (file, kind) = (mark >> 8, Kind::ALL[mark as u8 as usize]);
    let is_counted = |word| file_in(word) == file && kind.count_in(word) > 0;
    change(fd, |word| is_counted(word).then(|| word - kind.unit()));
}

/// Lets calls by, of which `remaining` may be traffic.
pub(crate) fn open(fd: RawFd, remaining: u32) {
    let remaining = u64::from(remaining.min(MOST_REMAINING)) << REMAINING_SHIFT;
    change(fd, |word| {
        Some(word & (COUNTS | FILE) | remaining | IS_OPEN)
    });
}

/// Has every later call take the lock.
pub(crate) fn close(fd: RawFd) {
    change(fd, |word| (word & IS_OPEN != 0).then_some(word & !IS_OPEN));
}

/// For a number that no longer names its file.
pub(crate) fn forget(fd: RawFd) {
    let next = |word: u64| word.wrapping_add(1 << FILE_SHIFT) & FILE;
    change(fd, |word| {
        (word & (IS_OPEN | COUNTS) != 0).then(|| next(word))
    });
}

pub(crate) fn is_due(fd: RawFd) -> bool {
    word(fd).is_some_and(|it| it.load(Relaxed) >> REMAINING_SHIFT == 0)
}

/// Whether a call of this kind is in the kernel on any of them.
pub(crate) fn has_any(descriptors: &[RawFd], kind: Kind) -> bool {
    let mut words = descriptors.iter().filter_map(|&fd| word(fd));
    words.any(|it| kind.count_in(it.load(SeqCst)) > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_stops_when_a_look_is_due_and_other_calls_do_not() {
        let fd = 900_001;
        assert_eq!(begin(fd, Kind::Read, true), None);
        open(fd, 2);
        let calls = [Kind::Read, Kind::Write].map(|it| begin(fd, it, true).unwrap());
        assert!(is_due(fd) && begin(fd, Kind::Read, true).is_none());
        end(begin(fd, Kind::Other, false).unwrap());
        close(fd);
        assert_eq!(begin(fd, Kind::Other, false), None);
        end(calls[0]);
        assert_eq!(Kind::ALL.map(|it| has_any(&[fd], it)), [false, true, false]);
    }

    #[test]
    fn the_end_of_a_call_on_an_earlier_file_changes_nothing() {
        let fd = 900_002;
        open(fd, 9);
        let old = begin(fd, Kind::Read, true).unwrap();
        forget(fd);
        assert!(!has_any(&[fd], Kind::Read));
        open(fd, 9);
        begin(fd, Kind::Read, true).unwrap();
        end(old);
        assert!(has_any(&[fd], Kind::Read));
    }
}
