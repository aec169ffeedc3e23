//! `sendfile` and `splice` on a connection. The kernel cannot reach our buffers, so we copy.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{POLLHUP, POLLIN};
use rustix::io::Errno;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags};
use sidewire_engine::Engine;
use sidewire_stack::{ConnectionId, Readiness, ReceiveMode, TcpError};
use sidewire_sys::kernel;

use super::Socket;
use super::stream::push;
use crate::outcome::{Outcome, Stop};

/// A pipe's usual capacity.
pub(crate) const CHUNK: usize = 64 << 10;

/// One end of a pipe, open in the right direction.
#[derive(Clone, Copy)]
pub(crate) struct Pipe<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) nonblocking: bool,
}

/// Another thread got to the pipe first.
fn start_again(errno: Errno) -> Stop {
    if errno == Errno::AGAIN {
        Stop::Restart
    } else {
        errno.into()
    }
}

/// Only `splice` can be told not to block on the program's pipe, so the bytes go through another.
fn write_without_blocking(pipe: BorrowedFd, bytes: &[u8]) -> Result<usize, Errno> {
    let (output, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let length = rustix::io::write(&input, bytes)?;
    rustix::pipe::splice(&output, None, pipe, None, length, SpliceFlags::NONBLOCK)
}

impl Socket {
    /// Checks, in the middle of a call, that the socket is still a connection of ours and in order.
    fn spliced_connection(&mut self) -> Outcome<ConnectionId> {
        self.take_error()?;
        self.connection().ok_or(Stop::Restart)
    }

    pub(crate) fn drain_pipe(
        &mut self,
        engine: &mut Engine,
        pipe: BorrowedFd,
        count: usize,
        more: bool,
    ) -> Outcome<Option<usize>> {
        let id = self.spliced_connection()?;
        if kernel::readiness(pipe.as_raw_fd(), POLLIN) == POLLHUP {
            return Ok(Some(0));
        }
        // An empty write finds out whether the connection has failed.
        match push(engine, id, &[], 0, true) {
            Err(TcpError::WouldBlock) => return Ok(None),
            result => result?,
        };
        let room = engine.stack.send_room(id).min(count);
        if room == 0 && !engine.stack.readiness(id).contains(Readiness::OUT) {
            return Ok(None);
        }
        let held = rustix::io::ioctl_fionread(pipe)? as usize;
        let mut buffer = vec![0; room.min(held.max(1))];
        // SAFETY: the descriptor is a pipe's reading end, so the kernel writes to the buffer.
        let length = unsafe {
            rustix::pipe::vmsplice(
                pipe,
                &[IoSliceRaw::from_slice_mut(&mut buffer)],
                SpliceFlags::NONBLOCK,
            )
        };
        let data = IoSlice::new(&buffer[..length.map_err(start_again)?]);
        Ok(Some(push(engine, id, &[data], 0, more)?))
    }

    pub(crate) fn fill_pipe(
        &mut self,
        engine: &mut Engine,
        pipe: BorrowedFd,
        count: usize,
        waits: bool,
    ) -> Outcome<Option<usize>> {
        let id = self.spliced_connection()?;
        if engine.stack.is_at_mark(id) && engine.stack.unread(id) > 0 {
            // Linux does not splice past urgent data, and does not wait at it.
            let is_shut = engine.stack.readiness(id).contains(Readiness::RDHUP);
            return Ok((is_shut || waits).then_some(0));
        }
        let mut buffer = vec![0; count.min(CHUNK).min(engine.stack.unread(id).max(1))];
        let length = match engine.stack.receive(
            engine.now,
            id,
            &mut [IoSliceMut::new(&mut buffer)],
            0,
            ReceiveMode::Peek,
        ) {
            Ok(0) => return Ok(Some(0)),
            Err(TcpError::WouldBlock) => return Ok(None),
            length => length?,
        };
        let moved = write_without_blocking(pipe, &buffer[..length]).map_err(start_again)?;
        engine
            .stack
            .receive(engine.now, id, &mut [], 0, ReceiveMode::Discard(moved))?;
        engine.note_traffic(true);
        engine.transmit();
        Ok(Some(moved))
    }
}
