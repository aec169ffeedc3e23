//! One attempt to read or write. `None` means that the call would have to wait.

use std::io::IoSlice;
use std::os::fd::RawFd;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, c_int};
use rustix::io::Errno;
use sidewire_engine::clock;
use sidewire_ring::Moved;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::{HUNG_UP, Input, Output, Ring};
use crate::message::Message;

impl Ring {
    #[inline]
    fn pass_on(&self, moved: Moved) -> usize {
        if moved.must_wake {
            self.channel.wake();
        }
        moved.bytes
    }

    /// Writes what follows the first `skip` bytes of `data`, and reads the clock into `now`. `by_kernel` is the
    /// same write through the kernel's socket.
    #[inline]
    pub(crate) fn send<E: From<Errno>>(
        &mut self,
        (fd, now): (RawFd, &mut Instant),
        (data, skip): (&[IoSlice<'_>], usize),
        by_kernel: impl FnOnce() -> Result<Option<usize>, E>,
    ) -> Result<Option<usize>, E> {
        self.advance(fd);
        if self.output == Output::Ring {
            let wanted = data.iter().map(|it| it.len()).sum::<usize>() - skip;
            // Like Linux, a writer that has filled the buffer waits until a good part of it is free.
            let count = match skip == 0 || self.has_room(fd) {
                true => self.write(fd, (data, skip), wanted),
                false => 0,
            };
            // This comes after the write, so that the peer does not wait for it.
            *now = clock::now();
            match *now >= self.next_look {
                true => self.look_excusing(fd, count),
                false => self.advance(fd),
            }
            if count > 0 || self.output == Output::Ring {
                return Ok((count > 0 || wanted == 0).then_some(count));
            }
        }
        *now = clock::now();
        match (self.take_error(fd), self.output) {
            (Some(errno), _) => Err(errno.into()),
            (None, Output::Resending(_)) => Ok(None),
            (None, _) => by_kernel(),
        }
    }

    #[inline]
    fn write(&mut self, fd: RawFd, (data, skip): (&[IoSlice<'_>], usize), wanted: usize) -> usize {
        let mut count = 0;
        while self.output == Output::Ring {
            let outcome = self.end.write(data, skip + count, self.limit);
            let moved = self.check(fd, outcome);
            count += self.pass_on(moved);
            if count == wanted || !self.has_more_room(fd) {
                break;
            }
        }
        count
    }

    /// For a write that has not fitted. The kernel's queue may have shrunk since the start.
    #[cold]
    fn has_more_room(&mut self, fd: RawFd) -> bool {
        let before = self.limit;
        if before < <super::Mapping as sidewire_ring::Memory>::CAPACITY {
            self.limit = before.max(Self::limit_of(fd));
        }
        self.limit > before || self.note_full(fd)
    }

    /// Reads into what follows the first `skip` bytes of the message. 0 means that nothing more will
    /// come for this call.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        (fd, now): (RawFd, Instant),
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        self.advance(fd);
        if flags & MSG_PEEK != 0 {
            return self.peek((fd, now), message, skip, flags);
        }
        let count = self.take(fd, message, skip, flags)?;
        if count.is_none() && now >= self.next_look {
            self.look(fd);
            return self.take(fd, message, skip, flags);
        }
        Ok(count)
    }

    /// A peek always starts from the first byte.
    #[cold]
    fn peek(
        &mut self,
        (fd, now): (RawFd, Instant),
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        if now >= self.next_look {
            self.look(fd);
        }
        let has_ended =
            !self.is_steady() && kernel::readiness(fd, libc::POLLRDHUP) as u32 & HUNG_UP != 0;
        let count = self.take(fd, message, 0, flags)?;
        Ok(match count {
            Some(count) if count > skip => Some(count - skip),
            _ => (has_ended || message.length() == 0 && count.is_some()).then_some(0),
        })
    }

    #[inline]
    fn take(
        &mut self,
        fd: RawFd,
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        match self.input {
            Input::Ring => self.take_from_ring(fd, message, skip, flags),
            _ => self.take_from_kernel(fd, message, skip, flags),
        }
    }

    #[inline]
    fn take_from_ring(
        &mut self,
        fd: RawFd,
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        let outcome = self.end.unread();
        let unread = self.check(fd, outcome);
        let count = match flags & MSG_TRUNC {
            _ if unread == 0 => return Ok(None),
            0 if message.is_faulty() => return Err(Errno::FAULT),
            0 => self.end.peek(message.buffers(), skip),
            _ => unread.min(message.length() - skip),
        };
        if flags & MSG_PEEK == 0 {
            let moved = self.end.consume(count);
            self.pass_on(moved);
            self.advance(fd);
        }
        Ok(Some(count))
    }

    /// The ring's bytes may follow the kernel's. They come before its end or its error, and a read
    /// that stopped short of them would pass for having taken all.
    #[cold]
    fn take_from_kernel(
        &mut self,
        fd: RawFd,
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        let (was_invited, is_peek) = (self.input == Input::Invited, flags & MSG_PEEK != 0);
        let kernels =
            message.receive_rest_from_kernel(fd, skip, flags & !MSG_WAITALL | MSG_DONTWAIT);
        let count = kernels.unwrap_or(0);
        if was_invited && skip + count < message.length() && kernels != Err(Errno::FAULT) {
            if count == 0 && kernels != Err(Errno::AGAIN) {
                self.look(fd);
            }
            self.advance(fd);
            let is_next =
                self.input == Input::Ring || is_peek && self.unread_in_kernel(fd) == (count, true);
            if is_next && let Ok(Some(more)) = self.take_from_ring(fd, message, skip + count, flags)
            {
                let errno = kernels.err().filter(|&it| it != Errno::AGAIN);
                errno.into_iter().for_each(|it| self.hold(it));
                return Ok(Some(count + more));
            }
        }
        match kernels {
            Ok(1..) | Err(Errno::FAULT) => kernels.map(Some),
            Ok(_) if message.length() == 0 => Ok(Some(0)),
            _ if self.error.is_some() && skip > 0 => Ok(Some(0)),
            _ if self.error.is_some() => self.take_error(fd).map_or(Ok(None), Err),
            Err(Errno::AGAIN) => Ok(None),
            ended => ended.map(Some),
        }
    }
}
