//! A TCP socket that the kernel has for now although this process alone holds it: the kernel is
//! shaking hands for it, or the host's rules do not let us carry it at the moment.

use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::clock::{self, NEVER};
use sidewire_repair::Info;
use sidewire_stack::{Instant, TcpState};
use sidewire_sys::kernel;

use super::{Manager, Socket, State};

/// An obstacle that ends unannounced is retried at this many calls, and then at pauses that double.
const EAGER_TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Pending {
    /// The kernel has yet to give `connect` its final answer.
    is_connecting: bool,
    /// The program's first call after this tries to adopt it.
    retry_at: Instant,
    tries: u32,
}

impl Pending {
    fn new(is_connecting: bool) -> Self {
        Self {
            is_connecting,
            retry_at: Instant::default(),
            tries: 0,
        }
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.is_connecting
    }
}

impl Socket {
    fn pending(&mut self) -> Option<&mut Pending> {
        match &mut self.state {
            State::Pending(pending) => Some(pending),
            _ => None,
        }
    }

    /// Whether the kernel is shaking hands for it, so that a call has to look whether that is over.
    #[inline]
    pub(crate) fn is_connecting_in_kernel(&self) -> bool {
        matches!(self.state, State::Pending(it) if it.is_connecting)
    }

    /// Whether it is pending, and it is time to try adopting it.
    pub(crate) fn is_due_for_adoption(&self) -> bool {
        matches!(self.state, State::Pending(it) if self.is_idle() && it.retry_at <= clock::now())
    }

    /// A connection that the program has only just opened is left for its next call: a move would
    /// repeat an edge of `epoll`'s.
    pub(crate) fn is_newly_connecting(&self) -> bool {
        matches!(self.state, State::Pending(it) if it.is_connecting && it.tries == 0)
    }

    /// For a `connect` that is waiting: whether the kernel's handshake has ended. Fails if it has failed.
    pub(crate) fn has_kernel_connected(&self) -> Result<bool, Errno> {
        let fd = self.fd();
        let events = kernel::readiness(fd, libc::POLLOUT);
        // Asking `connect` could start a new attempt, if another thread has shut this one down.
        if events & libc::POLLHUP != 0 && Info::get(fd).is(TcpState::Closed) {
            let error = match kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ERROR) {
                0 => Errno::CONNABORTED,
                error => Errno::from_raw_os_error(error),
            };
            let _ = kernel::disconnect(fd);
            return Err(error);
        }
        Ok(events != 0)
    }

    /// Gives what a non-blocking `connect` would.
    pub(crate) fn connect_in_kernel(&mut self, name: &[u8]) -> Result<(), Errno> {
        let result = match self.nonblocking {
            true => kernel::connect(self.file.fd(), name),
            false => kernel::start_connecting(self.file.fd(), name),
        };
        match (self.pending(), result) {
            (Some(pending), Err(Errno::INPROGRESS | Errno::ALREADY)) => {
                *pending = Pending::new(true)
            }
            (Some(pending), Ok(())) => *pending = Pending::new(false),
            _ => {}
        }
        result
    }
}

impl Manager<'_> {
    /// `connect`, with the handshake left to the kernel.
    pub(super) fn start_kernels_handshake(&mut self, name: &[u8]) -> Result<(), Errno> {
        if self.socket.pending().is_none() {
            self.socket.error = None;
            self.set_state(State::Pending(Pending::new(false)));
        }
        self.socket.connect_in_kernel(name)
    }

    /// Leaves an accepted connection with the kernel until the program's first call on it. Its options
    /// need not be read if they are `known`.
    pub(crate) fn await_first_call(&mut self, known: bool) {
        match known || self.read_options().is_ok() {
            true => _ = self.set_state(State::Pending(Pending::new(false))),
            false => self.share_unknown(),
        }
    }

    /// Leaves the socket with the kernel for as long as `reason` holds.
    pub(crate) fn become_pending(&mut self, reason: Reason) {
        if self.socket.pending().is_none() {
            self.set_state(State::Pending(Pending::new(false)));
        }
        if let Some(pending) = self.socket.pending() {
            pending.tries = pending.tries.saturating_add(1);
            let doublings = pending.tries.checked_sub(EAGER_TRIES);
            let pause = doublings.map(|it| FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(it)));
            pending.retry_at = match reason.ends_unannounced() {
                true => clock::now() + pause.unwrap_or_default().min(LONGEST_PAUSE),
                false => NEVER,
            };
        }
        self.record_reason(reason);
    }

    pub(crate) fn retry_at_next_call(&mut self) {
        if let Some(pending) = self.socket.pending() {
            *pending = Pending::new(pending.is_connecting);
        }
    }
}
