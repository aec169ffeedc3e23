//! The epoll calls.

use std::time::Duration;

use libc::{c_int, epoll_event, sigset_t};
use rustix::io::Errno;

use super::opened;
use super::poll::{Timeout, mask_at};
use super::sockets::may_track;
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Key, SetKey};
use crate::wait::Patience;
use crate::{clock, memory, section};

/// `EP_MAX_EVENTS`
const MOST_EVENTS: usize = c_int::MAX as usize / size_of::<epoll_event>();

/// Starts following a set that the kernel has made.
pub fn opened_set(fd: c_int) -> c_int {
    if may_track(opened(fd)) {
        section::visit(|runtime| _ = runtime.add_set(fd));
    }
    fd
}

pub unsafe fn epoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *const epoll_event,
) -> Outcome<()> {
    let wanted = match operation {
        libc::EPOLL_CTL_DEL => (0, 0),
        // SAFETY: see the module.
        _ => unsafe { memory::read(event) }.map(|event| (event.events, event.u64))?,
    };
    section::run_hot(|runtime| runtime.epoll_control(set, operation, fd, wanted))
}

fn set_at(fd: c_int) -> Outcome<SetKey> {
    match table::get(fd) {
        Some(Key::Set(set)) => Ok(set),
        _ => Err(Stop::Kernel),
    }
}

/// `real` is the same call in the C library, or the kernel.
pub unsafe fn epoll_wait(
    fd: c_int,
    room: *mut epoll_event,
    count: c_int,
    timeout: Timeout,
    mask: *const sigset_t,
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    let count = usize::try_from(count)
        .ok()
        .filter(|count| (1..=MOST_EVENTS).contains(count));
    // SAFETY: see the module.
    let (room, timeout, mask) = unsafe {
        (
            memory::slice_mut(room, count.ok_or(Stop::Kernel)?)?,
            timeout.read()?,
            mask_at(mask)?,
        )
    };
    // Unlike `ppoll`, a wait of no length takes no notice of signals.
    let patience =
        |timeout| Patience::of_poll(timeout, mask.filter(|_| timeout != Some(Duration::ZERO)));
    let first = section::run_hot(|section| {
        section.review_if_due();
        let set = set_at(fd)?;
        match section.wait_directly(set) {
            Some(ticket) => Ok(Err(ticket)),
            None => section.epoll_wait(set, room, patience(timeout)).map(Ok),
        }
    });
    let ticket = match first? {
        Ok(count) => return Ok(count),
        Err(ticket) => ticket,
    };
    let deadline = timeout.map(|timeout| clock::now() + timeout);
    let result = real();
    section::run_hot(|section| {
        match (
            section.return_from_kernel(ticket, &mut room[..result.unwrap_or(0)]),
            result?,
        ) {
            (0, 1..) => {
                let left =
                    deadline.map(|deadline| deadline.saturating_duration_since(clock::now()));
                section.epoll_wait(set_at(fd)?, room, patience(left))
            }
            (kept, _) => Ok(kept),
        }
    })
}
