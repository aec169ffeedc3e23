//! One attempt to read or write a connection, by whichever transport carries it at that moment.

use std::io::IoSlice;
use std::os::fd::RawFd;

use libc::{MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, c_int};
use rustix::io::Errno;
use sidewire_engine::Engine;
use sidewire_stack::{ConnectionId, Readiness, ReceiveMode, Stack, TcpError};
use sidewire_sys::kernel;

use super::Socket;
use super::info::SIOCATMARK;
use crate::local::Ring;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::thread::Thread;

/// What carries a connection. It may change whenever the lock is given up, so it is asked for anew
/// at each attempt.
pub(crate) enum Stream<'a> {
    Ours(ConnectionId),
    Kernel(RawFd),
    /// With the kernel's socket.
    Ring(&'a mut Ring, RawFd),
}

impl Stream<'_> {
    /// Sends what follows the first `skip` bytes, as far as there is room. `None` if there is none.
    #[inline(always)]
    fn send(
        self,
        engine: &mut Engine,
        data: &[IoSlice<'_>],
        skip: usize,
        more: bool,
    ) -> Outcome<Option<usize>> {
        let has_room =
            |id| (engine.stack.readiness(id)).intersects(Readiness::OUT | Readiness::ERR);
        match self {
            // Like Linux, a writer that has filled the buffer waits until a good part of it is free.
            Self::Ours(id) if skip > 0 && !has_room(id) => Ok(None),
            Self::Ours(id) => unless_blocked(push(engine, id, data, skip, more)),
            Self::Kernel(fd) => send_by_kernel(fd, data, skip, more),
            Self::Ring(ring, fd) => send_by_ring((ring, fd), engine, data, skip, more),
        }
    }

    /// Takes what has arrived, into what follows the first `skip` bytes. `None` means that nothing
    /// has, and 0 that nothing more will for this call.
    #[inline]
    fn receive(
        self,
        engine: &mut Engine,
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Outcome<Option<usize>> {
        match self {
            Self::Ours(id) => pull(engine, id, message, skip, flags),
            Self::Kernel(fd) => receive_from_kernel(fd, message, skip, flags),
            Self::Ring(ring, fd) => receive_from_ring((ring, fd), engine, message, skip, flags),
        }
    }

    /// The unread bytes, and one for the peer's FIN.
    pub(crate) fn queued_input(self, stack: &Stack) -> usize {
        let has_ended = |fd| kernel::readiness(fd, libc::POLLRDHUP) & libc::POLLRDHUP != 0;
        match self {
            Self::Ours(id) => stack.queued_input(id),
            Self::Ring(ring, fd) => {
                ring.unread(fd) + usize::from(!ring.is_steady() && has_ended(fd))
            }
            Self::Kernel(fd) => {
                kernel::queue_length(fd, libc::FIONREAD) as usize + usize::from(has_ended(fd))
            }
        }
    }

    /// How much a send would take now, if that can be told.
    pub(crate) fn room(self, stack: &Stack) -> Option<usize> {
        match self {
            Self::Ours(id) => Some(stack.send_room(id)),
            Self::Kernel(_) => None,
            Self::Ring(ring, _) => ring.room(),
        }
    }
}

impl Socket {
    #[inline]
    pub(crate) fn stream(&mut self) -> Stream<'_> {
        match (self.connection(), self.fd()) {
            (Some(id), _) => Stream::Ours(id),
            (None, fd) => self
                .ring()
                .map_or(Stream::Kernel(fd), |(ring, fd)| Stream::Ring(ring, fd)),
        }
    }

    /// Goes on with a send that has `sent` so much, and says whether any more was taken.
    #[inline(always)]
    pub(crate) fn send_more(
        &mut self,
        engine: &mut Engine,
        data: &[IoSlice<'_>],
        sent: &mut usize,
        more: bool,
    ) -> Outcome<bool> {
        self.check_error(*sent)?;
        let taken = self.stream().send(engine, data, *sent, more);
        self.refer_ring(engine);
        let taken = taken.inspect_err(|&stop| self.keep_unreported(stop, *sent))?;
        *sent += taken.unwrap_or(0);
        Ok(taken.is_some())
    }

    /// Goes on with a read that has `received` so much, and says whether it is over.
    #[inline]
    pub(crate) fn receive_more(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        (received, enough): (&mut usize, usize),
        flags: c_int,
    ) -> Outcome<bool> {
        loop {
            self.check_error(*received)?;
            let more = self.stream().receive(engine, message, *received, flags);
            self.refer_ring(engine);
            let more = match more {
                Err(Stop::Restart) => return (*received = 0, Err(Stop::Restart)).1,
                more => more.inspect_err(|&stop| self.keep_unreported(stop, *received))?,
            };
            *received += more.unwrap_or(0);
            if more.is_none_or(|more| more == 0 || *received >= enough) {
                return Ok(more.is_some());
            }
        }
    }

    /// The kernel has cleared its error, so one that this call will not report is kept for the next.
    #[cold]
    fn keep_unreported(&mut self, stop: Stop, moved: usize) {
        if let (None, Stop::Errno(errno), 1..) = (self.connection(), stop, moved)
            && errno != Errno::PIPE
        {
            self.error = Some(errno);
            self.stop_calls();
        }
    }
}

#[inline]
pub(super) fn unless_blocked(result: Result<usize, TcpError>) -> Outcome<Option<usize>> {
    match result {
        Err(TcpError::WouldBlock) => Ok(None),
        moved => Ok(Some(moved?)),
    }
}

/// Gives the stack what it has room for.
#[inline]
pub(super) fn push(
    engine: &mut Engine,
    id: ConnectionId,
    data: &[IoSlice<'_>],
    skip: usize,
    more: bool,
) -> Result<usize, TcpError> {
    let result = (engine.stack).send(engine.now, id, data, skip, more, &mut engine.links);
    engine.transmit();
    engine.note_traffic(result.is_ok());
    result
}

#[inline]
fn pull(
    engine: &mut Engine,
    id: ConnectionId,
    message: &mut Message,
    skip: usize,
    flags: c_int,
) -> Outcome<Option<usize>> {
    let (wanted, stack) = (message.length() - skip, &mut engine.stack);
    let mode = match (flags & MSG_PEEK != 0, flags & MSG_TRUNC != 0) {
        (false, true) => ReceiveMode::Discard(wanted),
        (true, true) if stack.readable(id) > skip => {
            return Ok(Some(wanted.min(stack.readable(id) - skip)));
        }
        _ if message.is_faulty() && stack.readable(id) > 0 => return Err(Errno::FAULT.into()),
        (true, _) => ReceiveMode::Peek,
        (false, false) => ReceiveMode::Consume,
    };
    let result = stack.receive(engine.now, id, message.buffers(), skip, mode);
    if result.is_ok() {
        engine.note_traffic(true);
        engine.transmit();
    }
    unless_blocked(result)
}

#[inline(never)]
fn send_by_ring(
    (ring, fd): (&mut Ring, RawFd),
    engine: &mut Engine,
    data: &[IoSlice<'_>],
    skip: usize,
    more: bool,
) -> Outcome<Option<usize>> {
    let by_kernel = || send_by_kernel(fd, data, skip, more);
    let sent = ring.send((fd, &mut engine.now), (data, skip), by_kernel)?;
    note_ring_traffic(ring, engine, sent);
    Ok(sent)
}

#[inline(never)]
fn receive_from_ring(
    (ring, fd): (&mut Ring, RawFd),
    engine: &mut Engine,
    message: &mut Message,
    skip: usize,
    flags: c_int,
) -> Outcome<Option<usize>> {
    let received = ring.receive((fd, engine.now), message, skip, flags)?;
    note_ring_traffic(ring, engine, received);
    Ok(received)
}

#[inline]
fn note_ring_traffic(ring: &mut Ring, engine: &mut Engine, moved: Option<usize>) {
    if moved.is_some() {
        engine.note_traffic(true);
        (Thread::current().spinning()).note_peer(ring.shares_processor(), engine.now);
    }
}

#[cold]
fn send_by_kernel(
    fd: RawFd,
    data: &[IoSlice<'_>],
    skip: usize,
    more: bool,
) -> Outcome<Option<usize>> {
    let mut list = data.to_vec();
    let mut rest = list.as_mut_slice();
    IoSlice::advance_slices(&mut rest, skip);
    let flags = MSG_DONTWAIT | MSG_NOSIGNAL | if more { MSG_MORE } else { 0 };
    unless_again(kernel::send(fd, rest, &[], &[], flags))
}

#[cold]
fn receive_from_kernel(
    fd: RawFd,
    message: &mut Message,
    skip: usize,
    flags: c_int,
) -> Outcome<Option<usize>> {
    match skip {
        // The kernel cannot go on from the middle of a peek.
        1.. if flags & MSG_PEEK != 0 => Err(Stop::Restart),
        // Nor does it know that a call which has read up to urgent data is over.
        1.. if kernel::queue_length(fd, SIOCATMARK) == 1 => Ok(Some(0)),
        _ => unless_again(message.receive_rest_from_kernel(
            fd,
            skip,
            flags & !MSG_WAITALL | MSG_DONTWAIT,
        )),
    }
}

fn unless_again(result: Result<usize, Errno>) -> Outcome<Option<usize>> {
    match result {
        Err(Errno::AGAIN) => Ok(None),
        moved => Ok(Some(moved?)),
    }
}
