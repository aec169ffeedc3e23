//! `select` and `pselect`, by way of `poll`.

use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, c_int, fd_set, pollfd, sigset_t, timeval};
use rustix::io::Errno;
use sidewire_engine::clock;
use sidewire_sys::{kernel, private};

use super::poll::{Timeout, is_mask, mask_at, tracks_any};
use crate::outcome::{Outcome, Stop};
use crate::section::{self, Rules};
use crate::socket::Blocking;
use crate::thread::Inside;
use crate::{memory, table};

const WORD: usize = u64::BITS as usize;
/// What makes a descriptor count in each of the three sets.
const EVENTS: [i16; 3] = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI];

/// The sets for reading, writing and exceptions. The program may pass one set twice.
struct Sets {
    words: [*mut u64; 3],
    count: usize,
}

impl Sets {
    unsafe fn new(count: c_int, sets: [*mut fd_set; 3]) -> Option<Self> {
        let count = usize::try_from(count).ok()?;
        let words = sets.map(<*mut fd_set>::cast::<u64>);
        let usable =
            |set: &*mut u64| set.is_null() || memory::is_plausible(*set, count.div_ceil(WORD));
        words.iter().all(usable).then_some(Self { words, count })
    }

    fn word(&self, set: usize, index: usize) -> u64 {
        let set = self.words[set];
        if set.is_null() {
            0
        } else {
            // SAFETY: the set is not null, and `index` is within the `count` bits that were lent.
            unsafe { set.add(index).read_unaligned() }
        }
    }

    fn set_word(&mut self, set: usize, index: usize, word: u64) {
        if !self.words[set].is_null() {
            // SAFETY: `index` is within `count` bits, and the program lent its sets to be written.
            unsafe { self.words[set].add(index).write_unaligned(word) };
        }
    }

    fn entries(&self) -> impl Iterator<Item = pollfd> {
        let members = (0..self.count.div_ceil(WORD)).flat_map(|index| {
            let words = [0, 1, 2].map(|set| self.word(set, index));
            let mut any = words[0] | words[1] | words[2];
            std::iter::from_fn(move || {
                let bit = (any != 0).then(|| any.trailing_zeros() as usize)?;
                any &= any - 1;
                let events = (0..3)
                    .filter(|&set| words[set] >> bit & 1 != 0)
                    .fold(0, |all, set| all | EVENTS[set]);
                Some(kernel::poll_entry((index * WORD + bit) as c_int, events))
            })
        });
        members.take_while(|entry| (entry.fd as usize) < self.count)
    }

    /// Leaves the ready descriptors in the sets, and counts them.
    fn report(&mut self, entries: &[pollfd]) -> Result<usize, Errno> {
        if entries
            .iter()
            .any(|entry| entry.revents & libc::POLLNVAL != 0)
        {
            return Err(Errno::BADF);
        }
        let mut ready = 0;
        for (set, events) in EVENTS.into_iter().enumerate() {
            (0..self.count.div_ceil(WORD)).for_each(|index| self.set_word(set, index, 0));
            for entry in entries
                .iter()
                .filter(|entry| entry.events & events == events && entry.revents & events != 0)
            {
                let (index, bit) = (entry.fd as usize / WORD, entry.fd as usize % WORD);
                self.set_word(set, index, self.word(set, index) | 1 << bit);
                ready += 1;
            }
        }
        Ok(ready)
    }
}

/// The last argument of `pselect6`.
#[repr(C)]
pub struct SizedMask(pub *const sigset_t, pub usize);

/// Whether the sets may name a descriptor that we track, or need to be [`trimmed`].
#[inline]
pub fn may_select_ours(count: c_int) -> bool {
    tracks_any() || count > libc::FD_SETSIZE as c_int
}

/// The count to go by. Linux reads no further than its table of descriptors reaches, so programs
/// get away with passing the limit on open files beside an ordinary `fd_set`. Our own descriptors
/// have made that table longer.
#[cold]
fn trimmed(count: c_int) -> c_int {
    let is_programs = |fd| !private::contains(fd) && kernel::readiness(fd, 0) != libc::POLLNVAL;
    if private::first_at_or_after(0).is_none() || is_programs(count - 1) {
        return count;
    }
    let _inside = Inside::enter();
    let Some(open) = kernel::open_descriptors() else {
        return count;
    };
    let highest = open
        .into_iter()
        .filter(|&fd| !private::contains(fd))
        .max()
        .unwrap_or(0);
    count.min((highest + 1).max(libc::FD_SETSIZE as c_int))
}

unsafe fn wait(
    count: c_int,
    sets: [*mut fd_set; 3],
    blocking: impl FnOnce() -> Result<Blocking, Errno>,
) -> Outcome<usize> {
    let real_count = match count > libc::FD_SETSIZE as c_int {
        true => trimmed(count),
        false => count,
    };
    // SAFETY: each set is null or the program's, with the bits that Linux would read of it.
    let sets = unsafe { Sets::new(real_count, sets) };
    let lists_ours = |sets: &Sets| sets.entries().any(|entry| table::is_tracked(entry.fd));
    let sets = sets.filter(|sets| real_count != count || tracks_any() && lists_ours(sets));
    let (mut sets, blocking) = (sets.ok_or(Stop::Kernel)?, blocking()?);
    section::run_hot(section::shards_of(sets.entries()).preferred(), |section| {
        let (lender, mut entries) = (section.number(), section.take_list());
        entries.extend(sets.entries());
        let outcome = section.poll(&mut entries, Rules::Select, blocking);
        let outcome = outcome.and_then(|_| Ok(sets.report(&entries)?));
        section.switch(lender);
        section.return_list(entries);
        outcome
    })
}

pub unsafe fn pselect(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: Timeout,
    mask: *const SizedMask,
) -> Outcome<usize> {
    // SAFETY: `mask`, the set that it names, `timeout` and `sets` are each null or the program's.
    unsafe {
        let mask = match memory::read_optional(mask)? {
            Some(SizedMask(mask, size)) if is_mask(mask, size) => mask,
            Some(_) => return Err(Errno::INVAL.into()),
            None => std::ptr::null(),
        };
        wait(count, sets, || {
            Ok(Blocking::of_poll(timeout.read()?, mask_at(mask)?))
        })
    }
}

/// Leaves the time that remains in `timeout`.
pub unsafe fn select(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: *mut timeval,
) -> Outcome<usize> {
    let mut deadline = None;
    // SAFETY: `sets` and `timeout` are null or the program's, and `select` may write to them.
    unsafe {
        let outcome = wait(count, sets, || {
            let limit = memory::read_optional(timeout)?
                .map(duration_of)
                .transpose()?;
            deadline = limit.map(|limit| clock::now() + limit);
            Ok(Blocking::of_poll(limit, None))
        });
        if let Some(left) =
            deadline.map(|deadline| deadline.saturating_duration_since(clock::now()))
        {
            let (tv_sec, tv_usec) = (left.as_secs() as _, left.subsec_micros().into());
            memory::write(timeout, timeval { tv_sec, tv_usec })?;
        }
        outcome
    }
}

fn duration_of(time: timeval) -> Result<Duration, Errno> {
    match (u64::try_from(time.tv_sec), u64::try_from(time.tv_usec)) {
        (Ok(seconds), Ok(microseconds)) => {
            Ok(Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds)))
        }
        _ => Err(Errno::INVAL),
    }
}
