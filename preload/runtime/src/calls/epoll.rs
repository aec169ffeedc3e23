//! The epoll calls.

use std::time::Duration;

use libc::{c_int, epoll_event, sigset_t};
use rustix::io::Errno;
use sidewire_engine::clock;

use super::opened;
use super::poll::{Timeout, mask_at};
use super::sockets::may_track;
use crate::file::epoll::{Tags, Ticket, take_tags};
use crate::outcome::{Outcome, Stop};
use crate::section::{self, Section};
use crate::socket::Blocking;
use crate::table::{self, HOME, Key, SetKey};
use crate::{identity, memory, watch};

/// `EP_MAX_EVENTS`
const MOST_EVENTS: usize = c_int::MAX as usize / size_of::<epoll_event>();

/// Starts following a set that the kernel has made.
pub fn opened_set(fd: c_int) -> c_int {
    if may_track(opened(fd)) {
        section::visit(|process| {
            let key = process.add_set(fd);
            *process.sets.made(key) = identity::births();
        });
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
        // SAFETY: for any other operation, `event` points to the program's `epoll_event`.
        _ => unsafe { memory::read(event) }.map(|event| (event.events, event.u64))?,
    };
    let shard = table::socket(fd).map_or(HOME, |_| table::shard(fd));
    section::run_hot(shard, |section| match (table::get(set), table::get(fd)) {
        // The other parts of a set have to hear of a change to the home one.
        (Some(Key::Set(set)), Some(key @ Key::Socket(socket)))
            if section.has(key)
                && !section.withholds(socket)
                && section.sets.contains(set)
                && !section.sets.is_shared(set)
                && !(section.number() == HOME && section.sets.has_parts(set)) =>
        {
            section.epoll_control(set, operation, (key, fd), wanted)
        }
        _ => section.process().epoll_control(set, operation, fd, wanted),
    })
}

/// Goes to a shard that has a part of it.
#[inline]
fn set_at(section: &mut Section, fd: c_int) -> Outcome<SetKey> {
    loop {
        match table::get(fd) {
            Some(Key::Set(set)) if section.sets.contains(set) => return Ok(set),
            Some(Key::Set(_)) => section.switch(HOME),
            None if table::borrowed(fd).is_some() && identity::is_owner() => {
                section.process().claim(fd)
            }
            _ => return Err(Stop::Kernel),
        }
    }
}

/// `real` is the same call in the C library, or the kernel.
#[inline(always)]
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
    // SAFETY: the program lends `count` events at `room`; `timeout` and `mask` are null or its own.
    let (room, timeout, mask) = unsafe {
        (
            memory::slice_mut(room, count.ok_or(Stop::Kernel)?)?,
            timeout.read()?,
            mask_at(mask)?,
        )
    };
    // Unlike `ppoll`, a wait of no length takes no notice of signals.
    let blocking =
        |timeout| Blocking::of_poll(timeout, mask.filter(|_| timeout != Some(Duration::ZERO)));
    match wait_here(fd, room, blocking(timeout))? {
        Ok(count) => Ok(count),
        Err(ticket) => wait_in_kernel((fd, ticket), room, (timeout, blocking), real),
    }
}

/// Gives a ticket if the kernel's own call will do.
#[inline(never)]
fn wait_here(
    fd: c_int,
    room: &mut [epoll_event],
    blocking: Blocking,
) -> Outcome<Result<usize, Ticket>> {
    section::run_hot(
        table::shard(fd),
        #[inline(always)]
        |section| {
            section.review_if_due();
            let set = set_at(section, fd)?;
            // While sockets are shared, any member may become accelerated by adoption.
            match (!watch::has(watch::REVIEW))
                .then(|| section.sets.wait_directly(set))
                .flatten()
            {
                Some(ticket) => Ok(Err(ticket)),
                None => section.epoll_wait(set, room, blocking).map(Ok),
            }
        },
    )
}

#[inline(never)]
fn wait_on(
    section: &mut Section,
    fd: c_int,
    room: &mut [epoll_event],
    blocking: Blocking,
) -> Outcome<usize> {
    let set = set_at(section, fd)?;
    section.epoll_wait(set, room, blocking)
}

#[inline(never)]
fn wait_in_kernel(
    (fd, ticket): (c_int, Ticket),
    room: &mut [epoll_event],
    (timeout, blocking): (Option<Duration>, impl Fn(Option<Duration>) -> Blocking),
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    let deadline = timeout.map(|timeout| clock::now() + timeout);
    let result = real();
    section::run_hot(HOME, |section| {
        let mut tags = Tags::new();
        let kept = take_tags(&mut room[..result.unwrap_or(0)], &mut tags);
        if let Some(set) = section.sets.return_from_kernel(ticket) {
            section.follow_tags(set, &mut tags);
        }
        match (kept, result?) {
            (0, 1..) => {
                let left =
                    deadline.map(|deadline| deadline.saturating_duration_since(clock::now()));
                wait_on(section, fd, room, blocking(left))
            }
            (kept, _) => Ok(kept),
        }
    })
}
