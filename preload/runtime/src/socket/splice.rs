//! `sendfile` and `splice` on a connection. The kernel cannot reach our buffers, so we copy.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::{POLLHUP, POLLIN, POLLOUT};
use rustix::io::Errno;
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags};
use sidewire_stack::{ConnectionId, Readiness, ReceiveMode, TcpError};
use sidewire_sys::kernel;

use crate::outcome::{Outcome, Stop, progress_or};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{Key, SocketKey};
use crate::wait::{Interest, Patience};

/// A pipe's usual capacity.
const CHUNK: usize = 64 << 10;
/// What is read from a file when the connection has no room, to wait with or to fail with.
const SMALLEST_CHUNK: usize = 4096;

impl Section {
    /// Sends up to `count` bytes of `file`, from `offset` on.
    pub(crate) fn send_file(
        &mut self,
        key: SocketKey,
        file: BorrowedFd,
        offset: u64,
        count: usize,
    ) -> Outcome<usize> {
        let socket = &self.sockets[key];
        let patience = socket.patience(0, socket.options.send_timeout);
        let mut buffer = vec![0; count.min(CHUNK)];
        let mut sent = 0;
        self.pin(Key::Socket(key));
        let ending = loop {
            let room = (count - sent).min(buffer.len());
            match self.send_chunk(
                key,
                (file, offset + sent as u64),
                &mut buffer[..room],
                patience,
            ) {
                Ok((taken, whole)) => {
                    sent += taken;
                    if !whole || taken == 0 || sent == count {
                        break Ok(Some(()));
                    }
                }
                Err(stop) => break Err(stop),
            }
        };
        self.unpin(Key::Socket(key));
        progress_or(sent, ending)
    }

    /// Says how much went, and whether that was all that was read.
    fn send_chunk(
        &mut self,
        key: SocketKey,
        (file, offset): (BorrowedFd, u64),
        buffer: &mut [u8],
        patience: Patience,
    ) -> Outcome<(usize, bool)> {
        let room = self.sockets[key]
            .connection()
            .map_or(CHUNK, |id| self.stack.send_room(id));
        let room = room.max(SMALLEST_CHUNK).min(buffer.len());
        let length = match self.unlocked(|| rustix::io::pread(file, &mut buffer[..room], offset)) {
            Ok(0) => return Ok((0, true)),
            Err(Errno::SPIPE | Errno::ISDIR) => return Err(Errno::INVAL.into()),
            length => length?,
        };
        self.drive();
        let taken = self.send_all(
            key,
            (&[IoSlice::new(&buffer[..length])], length),
            false,
            patience,
        )?;
        Ok((taken, taken == length))
    }

    /// Takes from the pipe only what the connection has room for, so that nothing is lost.
    pub(crate) fn splice_from_pipe(
        &mut self,
        key: SocketKey,
        id: ConnectionId,
        pipe: Pipe,
        count: usize,
        more: bool,
    ) -> Outcome<usize> {
        self.pin(Key::Socket(key));
        let outcome = self.await_pipe(key, pipe, POLLIN).and_then(|()| {
            let socket = &self.sockets[key];
            let patience = socket.patience(0, socket.options.send_timeout);
            let moved = self.block_on(key, patience, Interest::Output, |runtime, _| {
                runtime.check_connection(key, id)?;
                runtime.drain_pipe(id, pipe.fd, count, more)
            });
            moved?.ok_or(Errno::AGAIN.into())
        });
        self.unpin(Key::Socket(key));
        outcome
    }

    /// Takes from the connection only what the pipe accepted.
    pub(crate) fn splice_to_pipe(
        &mut self,
        key: SocketKey,
        id: ConnectionId,
        pipe: Pipe,
        count: usize,
    ) -> Outcome<usize> {
        self.pin(Key::Socket(key));
        let outcome = self.await_pipe(key, pipe, POLLOUT).and_then(|()| {
            let socket = &self.sockets[key];
            let patience = socket.patience(0, socket.options.receive_timeout);
            let moved = self.block_on(key, patience, Interest::Input, |runtime, _| {
                runtime.check_connection(key, id)?;
                if runtime.stack.is_at_mark(id) && runtime.stack.unread(id) > 0 {
                    // Linux does not splice past urgent data, and does not wait at it.
                    let is_shut = runtime.stack.readiness(id).contains(Readiness::RDHUP);
                    return Ok((is_shut || !patience.is_none()).then_some(0));
                }
                runtime.fill_pipe(id, pipe.fd, count)
            });
            moved?.ok_or(Errno::AGAIN.into())
        });
        self.unpin(Key::Socket(key));
        outcome
    }

    fn await_pipe(&mut self, key: SocketKey, pipe: Pipe, events: i16) -> Outcome<()> {
        let entry = kernel::poll_entry(pipe.fd.as_raw_fd(), events);
        let patience = Patience::of_socket(pipe.nonblocking.then_some(Duration::ZERO));
        self.drive();
        let ready = self.block_on(key, patience, Interest::Other(entry), |_, ask_kernel| {
            Ok((ask_kernel && kernel::readiness(entry.fd, events) != 0).then_some(()))
        });
        ready?.ok_or(Errno::AGAIN.into())
    }
}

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

impl Runtime {
    /// Checks, in the middle of a call, that the socket is still that connection and in order.
    fn check_connection(&mut self, key: SocketKey, id: ConnectionId) -> Outcome<()> {
        let socket = &mut self.sockets[key];
        socket.take_error()?;
        (socket.connection() == Some(id))
            .then_some(())
            .ok_or(Stop::Restart)
    }

    fn drain_pipe(
        &mut self,
        id: ConnectionId,
        pipe: BorrowedFd,
        count: usize,
        more: bool,
    ) -> Outcome<Option<usize>> {
        if kernel::readiness(pipe.as_raw_fd(), POLLIN) == POLLHUP {
            return Ok(Some(0));
        }
        // An empty write finds out whether the connection has failed.
        match self.push(id, &[], 0, true) {
            Err(TcpError::WouldBlock) => return Ok(None),
            result => result?,
        };
        let room = self.stack.send_room(id).min(count);
        if room == 0 && !self.stack.readiness(id).contains(Readiness::OUT) {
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
        Ok(Some(self.push(id, &[data], 0, more)?))
    }

    fn fill_pipe(
        &mut self,
        id: ConnectionId,
        pipe: BorrowedFd,
        count: usize,
    ) -> Outcome<Option<usize>> {
        let mut buffer = vec![0; count.min(CHUNK).min(self.stack.unread(id).max(1))];
        let length = match self.stack.receive(
            self.now,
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
        self.stack
            .receive(self.now, id, &mut [], 0, ReceiveMode::Discard(moved))?;
        self.traffic = true;
        self.pump();
        Ok(Some(moved))
    }
}

/// Only `splice` can be told not to block on the program's pipe, so the bytes go through another.
fn write_without_blocking(pipe: BorrowedFd, bytes: &[u8]) -> Result<usize, Errno> {
    let (output, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let length = rustix::io::write(&input, bytes)?;
    rustix::pipe::splice(&output, None, pipe, None, length, SpliceFlags::NONBLOCK)
}
