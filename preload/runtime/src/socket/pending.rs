//! A TCP socket that the kernel has for now although this process alone holds it: the kernel is
//! shaking hands for it, or the host's rules do not let us carry it at the moment.

use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_repair::Info;
use sidewire_stack::{Instant, TcpState};
use sidewire_sys::kernel;

use super::{Role, Socket};
use crate::clock::{self, NEVER};
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::SocketKey;
use crate::wait::{Interest, Patience};

/// An obstacle that passes unannounced is tried at so many calls, and then at pauses that double.
const EAGER_TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Pending {
    /// The kernel has yet to give `connect` its final answer.
    pub(crate) is_connecting: bool,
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
}

impl Socket {
    fn pending(&mut self) -> Option<&mut Pending> {
        match &mut self.role {
            Role::Pending(pending) => Some(pending),
            _ => None,
        }
    }

    /// Gives what a non-blocking `connect` would.
    fn connect_in_kernel(&mut self, name: &[u8]) -> Result<(), Errno> {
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

impl Runtime {
    /// Leaves the socket with the kernel for as long as `reason` holds.
    pub(crate) fn become_pending(&mut self, key: SocketKey, reason: Reason) {
        if self.sockets[key].pending().is_none() {
            self.set_role(key, Role::Pending(Pending::new(false)));
        }
        let socket = &mut self.sockets[key];
        let fd = socket.file.fd();
        if let Some(pending) = socket.pending() {
            pending.tries = pending.tries.saturating_add(1);
            let doublings = pending.tries.checked_sub(EAGER_TRIES);
            let pause = doublings.map(|it| FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(it)));
            pending.retry_at = match reason.ends_unannounced() {
                true => clock::now() + pause.unwrap_or_default().min(LONGEST_PAUSE),
                false => NEVER,
            };
        }
        self.record_reason(fd, reason);
    }

    pub(crate) fn retry_at_next_call(&mut self, key: SocketKey) {
        if let Some(pending) = self.sockets[key].pending() {
            *pending = Pending::new(pending.is_connecting);
        }
    }

    /// For when what kept sockets with the kernel may have changed. A connection that the program
    /// has only just opened is left for its next call: a move would repeat an edge of `epoll`'s.
    pub(crate) fn reconsider_afresh(&mut self, key: SocketKey) {
        let is_new = |it: &mut Pending| it.is_connecting && it.tries == 0;
        if !self.sockets[key].pending().is_some_and(is_new) {
            self.retry_at_next_call(key);
            self.reconsider(key);
        }
    }

    /// Adopts a pending socket if it is time to try, and it can be. Otherwise it may go to the
    /// kernel for good, after which `key` is valid only if it is pinned.
    #[cold]
    pub(crate) fn reconsider(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        let is_free = socket.lent == 0 && socket.file.fd() >= 0 && self.sharing.spawning == 0;
        if is_free
            && socket
                .pending()
                .is_some_and(|it| it.retry_at <= clock::now())
            && let Err(reason) = self.adopt_pending(key)
        {
            self.refuse_adoption(key, reason);
        }
    }

    /// Reconsiders the pending listeners among `keys` all at once, and gives the other keys.
    pub(crate) fn reconsider_listeners(&mut self, mut keys: Vec<SocketKey>) -> Vec<SocketKey> {
        if self.network.obstacle_to_handshakes().is_some() || self.sharing.spawning > 0 {
            return keys;
        }
        let is_free_listener = |key: &mut SocketKey| {
            let socket = &self.sockets[*key];
            matches!(socket.role, Role::Pending(_))
                && socket.lent == 0
                && Info::get(socket.file.fd()).is(TcpState::Listen)
        };
        let listeners: Vec<_> = keys.extract_if(.., is_free_listener).collect();
        for (key, reason) in self.adopt_listeners(&listeners) {
            self.refuse_adoption(key, reason);
        }
        keys
    }

    /// For a `connect` that is waiting.
    pub(super) fn finish_connecting_in_kernel(
        &mut self,
        key: SocketKey,
        name: &[u8],
    ) -> Outcome<Option<()>> {
        let fd = self.sockets[key].file.fd();
        match kernel::readiness(fd, libc::POLLOUT) {
            0 => return Ok(None),
            // Asking `connect` could start a new attempt, if another thread has shut this one down.
            events if events & libc::POLLHUP != 0 && Info::get(fd).is(TcpState::Closed) => {
                let error = match kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ERROR) {
                    0 => Errno::CONNABORTED,
                    error => Errno::from_raw_os_error(error),
                };
                let _ = kernel::disconnect(fd);
                return Err(error.into());
            }
            _ => {}
        }
        self.reconsider(key);
        match self.sockets[key].role {
            Role::Connection(_) => self.finish_connecting(key),
            _ => match self.sockets[key].connect_in_kernel(name) {
                Err(Errno::ALREADY) => Ok(None),
                // Another thread's call has had the answer.
                Ok(()) | Err(Errno::ISCONN) => Ok(Some(())),
                Err(errno) => Err(errno.into()),
            },
        }
    }
}

impl Section {
    /// `connect`, with the handshake left to the kernel.
    pub(super) fn connect_by_kernel(
        &mut self,
        key: SocketKey,
        name: &[u8],
        patience: Patience,
    ) -> Outcome<()> {
        if self.sockets[key].pending().is_none() {
            self.sockets[key].error = None;
            self.set_role(key, Role::Pending(Pending::new(false)));
        }
        let unfinished = match self.sockets[key].connect_in_kernel(name) {
            Err(errno @ (Errno::INPROGRESS | Errno::ALREADY)) if !patience.is_none() => errno,
            result => return Ok(result?),
        };
        self.traffic = true;
        let attempt = |runtime: &mut Runtime, ask_kernel: bool| match runtime.sockets[key].role {
            Role::Pending(_) if ask_kernel => runtime.finish_connecting_in_kernel(key, name),
            Role::Pending(_) => Ok(None),
            Role::Connection(_) => runtime.finish_connecting(key),
            _ => Err(Stop::Restart),
        };
        let connected = self.block_on(key, patience, Interest::Output, attempt)?;
        connected.ok_or(unfinished.into())
    }
}
