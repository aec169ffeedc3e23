//! Whether a call blocks.

use std::time::Duration;

use libc::c_int;
use rustix::io::Errno;
use sidewire_sys::kernel;

use super::{Socket, State};
use crate::outcome::Stop;

/// How long a call waits, and what a signal does to it.
#[derive(Clone, Copy)]
pub(crate) struct Blocking {
    timeout: Option<Duration>,
    /// A socket call, as opposed to `poll` and its relatives.
    transfer: bool,
    mask: Option<u64>,
}

impl Blocking {
    pub(crate) fn of_socket(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            transfer: true,
            mask: None,
        }
    }

    pub(crate) fn of_poll(timeout: Option<Duration>, mask: Option<u64>) -> Self {
        Self {
            timeout,
            transfer: false,
            mask,
        }
    }

    #[inline]
    pub(crate) fn timeout(self) -> Option<Duration> {
        self.timeout
    }

    #[inline]
    pub(crate) fn mask(self) -> Option<u64> {
        self.mask
    }

    #[inline]
    pub(crate) fn is_transfer(self) -> bool {
        self.transfer
    }

    pub(crate) fn is_none(self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    /// signal(7): only a socket call without a timeout is ever restarted.
    pub(crate) fn after_signal(self, restarts: bool) -> Stop {
        match restarts && self.transfer && self.timeout.is_none() {
            true => Stop::Restart,
            false => Errno::INTR.into(),
        }
    }
}

impl Socket {
    #[inline]
    pub(crate) fn blocking_of_input(&self, flags: c_int) -> Blocking {
        self.blocking(flags, self.options.receive_timeout())
    }

    #[inline]
    pub(crate) fn blocking_of_output(&self, flags: c_int) -> Blocking {
        self.blocking(flags, self.options.send_timeout())
    }

    #[inline]
    fn blocking(&self, flags: libc::c_int, timeout: Option<Duration>) -> Blocking {
        // Another process may change the mode of a socket that it shares.
        let nonblocking = match self.state {
            State::Shared => kernel::is_nonblocking(self.file.fd()),
            _ => self.nonblocking,
        };
        let waits = !nonblocking && flags & libc::MSG_DONTWAIT == 0;
        Blocking::of_socket(if waits { timeout } else { Some(Duration::ZERO) })
    }
}
