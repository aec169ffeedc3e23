//! Giving each direction back to the kernel. Only the writer can put bytes in the reader's socket, so
//! a reader with unread bytes needs the peer's help, or else a relay.

use std::io::IoSliceMut;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_ring::Broken;
use sidewire_sys::kernel;

use super::{HUNG_UP, Input, Output, Ring};
use crate::identity;
use crate::local::kernel_stream::{self, Incoming};
use crate::local::meeting;

const CHUNK: usize = 64 << 10;

/// What a ring holds that the kernel's socket lacks.
#[derive(Default)]
pub(crate) struct Remains {
    /// So many of the kernel's bytes come before `unread`.
    pub(crate) after: u64,
    pub(crate) unread: Vec<u8>,
    /// So many of the kernel's bytes after those must be dropped.
    pub(crate) duplicates: u64,
    pub(crate) unsent: Vec<u8>,
    pub(crate) is_reset: bool,
}

impl Ring {
    /// Sends our unread bytes through the kernel, and asks the peer to do the same.
    #[cold]
    pub(crate) fn leave(&mut self, fd: RawFd, cause: &'static str) {
        if self.cause.is_some() || !identity::is_owner() {
            return;
        }
        self.give_back_options(fd, cause);
        let outcome = self.end.leave().and_then(|position| {
            self.output = Output::Resending(position);
            self.finish(fd)
        });
        self.channel.hang_up();
        self.check(fd, outcome);
    }

    fn give_back_options(&mut self, fd: RawFd, cause: &'static str) {
        (self.cause, self.has_changed) = (self.cause.or(Some(cause)), true);
        self.probes.take().into_iter().for_each(|it| it.stop(fd));
        if std::mem::take(&mut self.is_tagged) {
            meeting::untag(fd);
        }
    }

    /// Resets the connection, and drops what the ring holds.
    #[cold]
    pub(crate) fn abort(&mut self, fd: RawFd) {
        if !identity::is_owner() {
            return;
        }
        self.give_back_options(fd, "its shared memory was spoilt");
        kernel_stream::reset(fd);
        self.channel.hang_up();
        (self.input, self.output, self.error) = (Input::Over, Output::Over, None);
    }

    /// The channel or the kernel's connection has ended. Linux resets a connection whose holder dies
    /// with bytes unread, and the peer's kernel has not known of those in the ring.
    pub(super) fn outlive_peer(&mut self, fd: RawFd, excused: usize) {
        if self.end.has_peer_left() || !identity::is_owner() {
            return;
        }
        let outcome = self.end.outstanding();
        let has_failed = kernel::readiness(fd, 0) & libc::POLLHUP != 0;
        if self.check(fd, outcome) > excused && !has_failed {
            self.error = Some(Errno::CONNRESET);
        }
        self.leave(fd, "its peer has gone");
    }

    /// Goes on with both directions, once we have left.
    pub(super) fn finish(&mut self, fd: RawFd) -> Result<(), Broken> {
        if let Output::Resending(position) = self.output {
            self.output = self.resend(fd, position);
        }
        if self.cause.is_some() && self.input != Input::Over && self.is_input_over(fd)? {
            self.input = Input::Over;
        }
        Ok(())
    }

    fn resend(&mut self, fd: RawFd, mut position: u64) -> Output {
        // A send would take the kernel's error from the program.
        let has_any =
            position < self.end.written() && kernel::readiness(fd, 0) & libc::POLLHUP == 0;
        let send = || {
            let mut chunk = vec![0; CHUNK.min((self.end.written() - position) as usize)];
            while let length @ 1.. = self.end.copy_written(position, &mut chunk) {
                position += kernel_stream::send(fd, &chunk[..length])? as u64;
            }
            Ok(())
        };
        match has_any.then(|| kernel_stream::sending_at_once(fd, send)) {
            Some(Err(Errno::AGAIN | Errno::NOMEM | Errno::NOBUFS)) => {
                return Output::Resending(position);
            }
            Some(Err(errno)) => self.hold(errno),
            Some(Ok(())) => {}
            None if position < self.end.written() => return Output::Over,
            None => {}
        }
        if position == self.end.written() {
            self.end.note_resent();
        }
        Output::Over
    }

    /// Keeps an error that a call of our own has taken from the kernel.
    pub(super) fn hold(&mut self, errno: Errno) {
        self.error = self.error.or(Some(errno).filter(|&it| it != Errno::PIPE));
    }

    fn is_input_over(&mut self, fd: RawFd) -> Result<bool, Broken> {
        if self.input == Input::Uninvited {
            return Ok(true);
        }
        let (is_resent, is_empty) = (self.end.has_peer_resent(), self.end.unread()? == 0);
        let duplicates = match is_empty {
            true => Some(self.end.insist_on_duplicates()?),
            false => self.end.duplicates()?,
        };
        let Some(duplicates) = duplicates else {
            return Ok(false);
        };
        let mut has_ended = false;
        while self.discarded < duplicates && !has_ended {
            match kernel_stream::discard(fd, duplicates - self.discarded) {
                Ok(0) => has_ended = true,
                Ok(count) => self.discarded += count as u64,
                Err(Errno::AGAIN) => return Ok(false),
                Err(errno) => has_ended = (self.hold(errno), true).1,
            }
        }
        // A reset may have cut short what was sent again, and the ring has all of it.
        let unread = self.end.unread()? as u64;
        let is_whole = || {
            kernel::readiness(fd, 0) & libc::POLLHUP == 0
                || kernel::queue_length(fd, libc::FIONREAD) >= unread
        };
        Ok(is_empty || is_resent && !has_ended && is_whole())
    }

    /// Whether waiting may yet make it [over](Self::is_over).
    pub(crate) fn may_finish(&self, fd: RawFd) -> bool {
        let has_ended = || kernel::readiness(fd, libc::POLLRDHUP) as u32 & HUNG_UP != 0;
        !self.is_over() && self.error.is_none() && !has_ended()
    }

    /// For the program's last `close`. With bytes unread that is a reset, and nothing remains.
    pub(crate) fn close(&mut self, fd: RawFd) {
        self.look(fd);
        self.leave(fd, "it is closing");
        let has_unread = self.input != Input::Over && self.end.unread() != Ok(0);
        if has_unread {
            kernel_stream::reset_at_close(fd);
        }
        if has_unread || self.error.is_some() {
            (self.input, self.output, self.error) = (Input::Over, Output::Over, None);
        }
    }

    /// How many are yet to come, if nothing else keeps a closed one from being over.
    pub(crate) fn awaited_duplicates(&mut self, fd: RawFd) -> Option<u64> {
        self.advance(fd);
        let is_all =
            self.input == Input::Ring && self.output == Output::Over && self.may_finish(fd);
        let duplicates = is_all.then(|| self.end.duplicates())?.ok()??;
        duplicates
            .checked_sub(self.discarded)
            .filter(|&it| it > 0 && self.end.unread() == Ok(0))
    }

    /// For when another will drop them.
    pub(crate) fn forget_duplicates(&mut self) {
        self.input = Input::Over;
    }

    /// Takes what keeps one that has left from being over.
    pub(crate) fn take_remains(&mut self, fd: RawFd) -> Result<Remains, Broken> {
        let mut remains = Remains {
            is_reset: self.error.is_some() || kernel::readiness(fd, 0) & libc::POLLERR != 0,
            ..Remains::default()
        };
        if let Output::Resending(position) = self.output {
            remains.unsent = vec![0; (self.end.written() - position) as usize];
            self.end.copy_written(position, &mut remains.unsent);
        }
        if let (Input::Invited, Some(start)) = (self.input, self.end.peers_start()) {
            let incoming = Incoming::of(fd);
            remains.after = start.saturating_sub(incoming.position());
            // After a reset the count may include a FIN.
            if incoming.has_ended && self.end.duplicates()?.is_none() {
                remains.after = remains.after.max(incoming.unread as u64);
            }
            self.skip_resent(incoming.position().saturating_sub(start))?;
        }
        if self.input != Input::Over {
            let duplicates = self.end.insist_on_duplicates()?;
            remains.unread = vec![0; self.end.unread()?];
            (self.end).peek(&mut [IoSliceMut::new(&mut remains.unread)], 0);
            let owed = duplicates.saturating_sub(self.discarded);
            remains.duplicates = owed + remains.unread.len() as u64;
        }
        Ok(remains)
    }
}
