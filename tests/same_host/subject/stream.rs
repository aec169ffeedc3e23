//! Sending the tape through a socket, and checking what comes against it.

use std::mem::ManuallyDrop;

use sidewire_tests::conformance::kit::*;
use sidewire_tests::tape_from;

/// How an order ends if all went as asked.
pub(crate) const DONE: &str = "done";
pub(super) const END: &str = "EOF";
/// The bytes in each message of a round trip.
pub(crate) const MESSAGE: u64 = 64;

/// Why a transfer stopped short: the name of an error, [`END`], or what was wrong with its bytes.
pub(super) type Progress = Result<(), String>;

pub(super) struct Stream {
    pub(super) socket: ManuallyDrop<Descriptor>,
    /// Where on the tape each direction is.
    pub(super) sent: u64,
    pub(super) received: u64,
}

impl Stream {
    pub(super) fn new(socket: ManuallyDrop<Descriptor>, sent: u64, received: u64) -> Self {
        Self {
            socket,
            sent,
            received,
        }
    }

    /// `count` is of bytes for `write`, `fill` and `read`, and otherwise of messages.
    pub(super) fn perform(mut self, verb: &str, count: u64) -> String {
        let mut messages = 0..count;
        let progress = match verb {
            "write" => self.write(count, 0),
            "fill" => self.write(count, MSG_DONTWAIT),
            "read" => self.read(count),
            "write-each" => messages.try_for_each(|_| self.write(MESSAGE, 0)),
            "read-each" => messages.try_for_each(|_| self.read(MESSAGE)),
            "ask" => messages.try_for_each(|_| {
                self.write(MESSAGE, 0)?;
                self.read(MESSAGE)
            }),
            "reply" => messages.try_for_each(|_| {
                self.read(MESSAGE)?;
                self.write(MESSAGE, 0)
            }),
            _ => panic!("unknown verb {verb:?}"),
        };
        self.answer(progress)
    }

    /// The new positions, and how the order ended.
    pub(super) fn answer(&self, progress: Progress) -> String {
        let ending = progress.err().unwrap_or(DONE.into());
        format!("{} {} {ending}", self.sent, self.received)
    }

    pub(super) fn write(&mut self, count: u64, flags: c_int) -> Progress {
        let end = self.sent + count;
        while self.sent < end {
            self.write_once(end - self.sent, flags)?;
        }
        Ok(())
    }

    pub(super) fn read(&mut self, count: u64) -> Progress {
        let end = self.received + count;
        while self.received < end {
            self.read_once(end - self.received, 0)?;
        }
        Ok(())
    }

    pub(super) fn write_once(&mut self, most: u64, flags: c_int) -> Progress {
        let piece = piece(self.sent, most);
        self.sent += (self.socket.send(piece, flags | MSG_NOSIGNAL)).map_err(named)? as u64;
        Ok(())
    }

    pub(super) fn read_once(&mut self, most: u64, flags: c_int) -> Progress {
        let room = piece(self.received, most).len();
        self.check(&self.socket.recv(room, flags).map_err(named)?.0)
    }

    /// Takes what a read gave.
    pub(super) fn check(&mut self, bytes: &[u8]) -> Progress {
        let count = bytes.len() as u64;
        if count == 0 {
            return Err(END.into());
        }
        if bytes != piece(self.received, count) {
            return Err(format!("a wrong byte among the next {count}"));
        }
        self.received += count;
        Ok(())
    }
}

/// Up to `most` bytes of the tape.
pub(super) fn piece(position: u64, most: u64) -> &'static [u8] {
    let rest = tape_from(position);
    &rest[..rest.len().min(most as usize)]
}

pub(super) fn named(errno: Errno) -> String {
    format!("{errno:?}")
}
