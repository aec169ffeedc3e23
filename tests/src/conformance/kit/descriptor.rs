//! A descriptor, with the calls that work on any kind.

use super::errno::call;
use super::outcome::{Bytes, Outcome};
use super::raw::{HIDDEN, hidden_copy, system_call};
use libc::*;

pub const SIOCATMARK: Ioctl = 0x8905;

pub struct Descriptor {
    pub fd: c_int,
    /// Driven by raw system calls, so that the preload never learns of it.
    pub(super) hidden: bool,
}

impl std::fmt::Debug for Descriptor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a descriptor")
    }
}

/// Makes a call on a descriptor: through libc, or by number if the descriptor is hidden.
macro_rules! dispatch {
    ($descriptor:expr, $number:expr, $function:ident($($argument:expr),* $(,)?)) => {
        if $descriptor.hidden {
            $crate::conformance::kit::raw::system_call!($number, $descriptor.fd $(, $argument)*)
        } else {
            $crate::conformance::kit::call!($function($descriptor.fd $(, $argument)*))
        }
    };
}
pub(super) use dispatch;

impl Descriptor {
    /// Takes over a descriptor that libc returned.
    pub fn own(fd: i64) -> Self {
        Self {
            fd: fd as c_int,
            hidden: false,
        }
    }

    /// Takes over a descriptor that a raw system call returned.
    pub(super) fn hide(fd: i64) -> Self {
        let hidden = Self::hidden_copy(fd as c_int);
        system_call!(SYS_close, fd).unwrap();
        hidden
    }

    /// A duplicate that the preload does not know of.
    pub fn hidden_copy(fd: c_int) -> Self {
        Self {
            fd: hidden_copy(fd),
            hidden: true,
        }
    }

    /// Moves it among the hidden numbers, where the preload still knows of it.
    pub(super) fn set_aside(self) -> Self {
        Self::own(self.fcntl(F_DUPFD_CLOEXEC, HIDDEN.start).unwrap())
    }

    /// Whether it is hidden or set aside.
    pub(super) fn is_aside(&self) -> bool {
        self.hidden || (super::is_case_on_rings() && HIDDEN.contains(&self.fd))
    }

    /// Gives up the number without closing it.
    pub fn release(self) -> c_int {
        std::mem::ManuallyDrop::new(self).fd
    }

    pub fn close(self) -> Outcome<i64> {
        self.before_close();
        let descriptor = std::mem::ManuallyDrop::new(self);
        dispatch!(descriptor, SYS_close, close())
    }

    /// Closes it without the preload knowing, and returns its number.
    pub fn close_unseen(self) -> c_int {
        system_call!(SYS_close, self.fd).unwrap();
        self.release()
    }

    pub fn duplicate(&self) -> Self {
        Self::own(call!(dup(self.fd)).unwrap())
    }

    pub fn read(&self, length: usize) -> Outcome<Bytes> {
        filled(length, |buffer| {
            dispatch!(self, SYS_read, read(buffer, length))
        })
    }

    pub fn write(&self, data: &[u8]) -> Outcome<i64> {
        let start = data.as_ptr().cast::<c_void>();
        dispatch!(self, SYS_write, write(start, data.len()))
    }

    pub fn read_exactly(&self, length: usize) -> Bytes {
        let mut data = Vec::new();
        while data.len() < length {
            let piece = self.read((length - data.len()).min(1 << 16)).unwrap();
            assert!(
                !piece.0.is_empty(),
                "the stream ended after {} bytes",
                data.len()
            );
            data.extend(piece.0);
        }
        Bytes(data)
    }

    pub fn read_to_end(&self) -> Outcome<Bytes> {
        let mut data = Vec::new();
        loop {
            match self.read(1 << 16)?.0 {
                piece if piece.is_empty() => return Ok(Bytes(data)),
                piece => data.extend(piece),
            }
        }
    }

    pub fn fcntl(&self, command: c_int, argument: c_int) -> Outcome<i64> {
        dispatch!(self, SYS_fcntl, fcntl(command, argument))
    }

    pub fn nonblocking(self) -> Self {
        self.fcntl(F_SETFL, O_NONBLOCK).unwrap();
        self
    }

    /// An `ioctl` that reads or writes one integer.
    pub fn ioctl(&self, request: Ioctl, mut value: c_int) -> Outcome<c_int> {
        let pointer = &raw mut value;
        dispatch!(self, SYS_ioctl, ioctl(request, pointer)).map(|_| value)
    }

    pub fn unread(&self) -> Outcome<c_int> {
        self.ioctl(FIONREAD, -1)
    }

    /// `SIOCOUTQ`, which shares its number with the terminal's request.
    pub fn unacknowledged(&self) -> Outcome<c_int> {
        self.ioctl(TIOCOUTQ, -1)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.before_close();
        dispatch!(self, SYS_close, close()).unwrap();
    }
}

/// Gives a call a buffer, and returns as much of it as the call says it filled.
pub fn filled(length: usize, fill: impl FnOnce(*mut c_void) -> Outcome<i64>) -> Outcome<Bytes> {
    let mut buffer = vec![0u8; length];
    let count = fill(buffer.as_mut_ptr().cast())?;
    buffer.resize(count as usize, 0);
    Ok(Bytes(buffer))
}

/// The reading and the writing end of a new pipe.
pub fn new_pipe() -> (Descriptor, Descriptor) {
    let mut ends = [0; 2];
    call!(pipe(ends.as_mut_ptr())).unwrap();
    (
        Descriptor::own(ends[0].into()),
        Descriptor::own(ends[1].into()),
    )
}

/// A file in memory, positioned at its start.
pub fn file_holding(data: &[u8]) -> Descriptor {
    let file = Descriptor::own(call!(memfd_create(c"case".as_ptr(), 0)).unwrap());
    file.write(data).unwrap();
    call!(lseek(file.fd, 0, SEEK_SET)).unwrap();
    file
}
