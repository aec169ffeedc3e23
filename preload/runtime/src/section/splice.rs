//! `sendfile` and `splice` on a connection, where they may wait.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::{POLLIN, POLLOUT};
use rustix::io::Errno;
use sidewire_engine::SocketKey;
use sidewire_sys::kernel;

use super::Section;
use super::wait::Interest;
use crate::outcome::{Outcome, progress_or};
use crate::socket::{Blocking, CHUNK, Pipe};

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
        let blocking = self.sockets[key].blocking_of_output(0);
        let mut buffer = vec![0; count.min(CHUNK)];
        let mut sent = 0;
        let ending = self.pinning(key, |section| {
            loop {
                let room = (count - sent).min(buffer.len());
                let (taken, whole) = section.send_chunk(
                    key,
                    (file, offset + sent as u64),
                    &mut buffer[..room],
                    blocking,
                )?;
                sent += taken;
                if !whole || taken == 0 || sent == count {
                    break Ok(Some(()));
                }
            }
        });
        progress_or(sent, ending)
    }

    /// Says how much went, and whether that was all that was read.
    fn send_chunk(
        &mut self,
        key: SocketKey,
        (file, offset): (BorrowedFd, u64),
        buffer: &mut [u8],
        blocking: Blocking,
    ) -> Outcome<(usize, bool)> {
        let (socket, engine) = self.socket(key);
        let room = socket.stream().room(&engine.stack).unwrap_or(CHUNK);
        let room = room.max(SMALLEST_CHUNK).min(buffer.len());
        let length =
            match self.unlocked_on(key, || rustix::io::pread(file, &mut buffer[..room], offset)) {
                Ok(0) => return Ok((0, true)),
                Err(Errno::SPIPE | Errno::ISDIR) => return Err(Errno::INVAL.into()),
                length => length?,
            };
        self.drive();
        let taken = self.send_all(
            key,
            (&[IoSlice::new(&buffer[..length])], length),
            false,
            blocking,
        )?;
        Ok((taken, taken == length))
    }

    /// Takes from the pipe only what the connection has room for, so that nothing is lost.
    pub(crate) fn splice_from_pipe(
        &mut self,
        key: SocketKey,
        pipe: Pipe,
        count: usize,
        more: bool,
    ) -> Outcome<usize> {
        self.pinning(key, |section| {
            section.await_pipe(key, pipe, POLLIN)?;
            let blocking = section.sockets[key].blocking_of_output(0);
            let moved = section.block_on(key, blocking, Interest::Output, |section, _| {
                let (socket, engine) = section.socket(key);
                socket.drain_pipe(engine, pipe.fd, count, more)
            });
            moved?.ok_or(Errno::AGAIN.into())
        })
    }

    /// Takes from the connection only what the pipe accepted.
    pub(crate) fn splice_to_pipe(
        &mut self,
        key: SocketKey,
        pipe: Pipe,
        count: usize,
    ) -> Outcome<usize> {
        self.pinning(key, |section| {
            section.await_pipe(key, pipe, POLLOUT)?;
            let blocking = section.sockets[key].blocking_of_input(0);
            let moved = section.block_on(key, blocking, Interest::Input, |section, _| {
                let (socket, engine) = section.socket(key);
                socket.fill_pipe(engine, pipe.fd, count, !blocking.is_none())
            });
            moved?.ok_or(Errno::AGAIN.into())
        })
    }

    fn await_pipe(&mut self, key: SocketKey, pipe: Pipe, events: i16) -> Outcome<()> {
        let entry = kernel::poll_entry(pipe.fd.as_raw_fd(), events);
        let blocking = Blocking::of_socket(pipe.nonblocking.then_some(Duration::ZERO));
        self.drive();
        let ready = self.block_on(key, blocking, Interest::Other(entry), |_, ask_kernel| {
            Ok((ask_kernel && kernel::readiness(entry.fd, events) != 0).then_some(()))
        });
        ready?.ok_or(Errno::AGAIN.into())
    }
}
