//! Moving each direction onto the ring.

use std::os::fd::RawFd;

use sidewire_ring::Broken;
use sidewire_sys::kernel;

use super::{Input, Output, Ring};
use crate::local::kernel_stream::{self, Incoming};
use crate::local::{meeting, probes};

const SIOCATMARK: libc::Ioctl = 0x8905;

impl Ring {
    /// Whether a direction still waits for [`Ring::note_calls`].
    #[inline]
    pub(crate) fn awaits_calls(&self) -> bool {
        self.is_clear != [true; 2]
    }

    /// Says whether calls from before the meeting's end are still reading, and writing, in the kernel.
    pub(crate) fn note_calls(&mut self, [reads, writes]: [bool; 2]) {
        self.is_clear = [!reads, !writes];
    }

    pub(super) fn start(&mut self, fd: RawFd) -> Result<(), Broken> {
        if self.cause.is_none() && (self.invite() | self.start_writing(fd)) {
            self.channel.wake();
        }
        match (self.input, self.end.peers_start()) {
            (Input::Invited, Some(start)) => self.start_reading(fd, start),
            _ => Ok(()),
        }
    }

    /// Says whether it has done so now.
    fn invite(&mut self) -> bool {
        let is_due = self.input == Input::Uninvited && self.is_clear[0];
        if is_due {
            self.end.invite();
            self.input = Input::Invited;
        }
        is_due
    }

    /// Says whether it has done so now.
    fn start_writing(&mut self, fd: RawFd) -> bool {
        if self.output != Output::NotStarted || !self.end.is_invited() {
            return false;
        }
        if std::mem::take(&mut self.is_tagged) {
            meeting::untag(fd);
        }
        // A writer that the kernel has turned away is owed the kernel's own edge first.
        let may_start = self.is_clear[1]
            && kernel::readiness(fd, libc::POLLOUT) == libc::POLLOUT
            && !probes::is_silent(fd);
        let arrived = || self.ends.received_by_peer();
        let before = may_start.then(|| kernel_stream::written(fd, self.is_accepted, arrived));
        let Some(before) = before.flatten() else {
            return false;
        };
        self.end.start(before);
        (self.output, self.limit) = (Output::Ring, Self::limit_of(fd).max(1));
        true
    }

    /// The ring's bytes follow the first `start` of the kernel's.
    fn start_reading(&mut self, fd: RawFd, start: u64) -> Result<(), Broken> {
        let incoming = Incoming::of(fd);
        if incoming.unread > 0 {
            return Ok(());
        } else if kernel::queue_length(fd, SIOCATMARK) != 0 {
            // The count of unread bytes stops at urgent data, and so proves nothing.
            self.leave(fd, "it had urgent data");
            return Ok(());
        }
        let Some(beyond) = incoming.received.checked_sub(start) else {
            if incoming.has_ended {
                // A reset has cost it bytes that came before the ring's.
                self.leave(fd, "it was reset");
                self.input = Input::Over;
            }
            return Ok(());
        };
        self.input = Input::Ring;
        self.skip_resent(beyond)
    }

    /// For bytes beyond the start that the program has read from the kernel. The peer has then left,
    /// and they are the ring's first.
    pub(super) fn skip_resent(&mut self, beyond: u64) -> Result<(), Broken> {
        if self.end.duplicates()?.is_some() {
            let count = beyond.min(self.end.unread()? as u64);
            self.discarded = self.end.consume(count as usize).bytes as u64;
            // The kernel has even gone past the ring's end.
            if count < beyond {
                self.input = Input::Over;
            }
        }
        Ok(())
    }
}
