//! The calls and the signal that go with urgent data from the peer.

use std::os::fd::RawFd;

use libc::{MSG_OOB, MSG_PEEK, MSG_TRUNC, SIGURG, c_int};
use sidewire_stack::{ConnectionId, Token};

use crate::kernel::syscall;
use crate::message::Message;
use crate::outcome::Outcome;
use crate::runtime::Runtime;

const F_SETOWN_EX: c_int = 15;
const F_GETOWN_EX: c_int = 16;

/// `struct f_owner_ex`: who gets a socket's signals.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Owner {
    kind: c_int,
    id: libc::pid_t,
}

impl Owner {
    const THREAD: c_int = 0;
    const GROUP: c_int = 2;

    pub(crate) fn of(fd: RawFd) -> Option<Self> {
        let mut owner = Self::default();
        // SAFETY: the kernel writes one `struct f_owner_ex`.
        unsafe { syscall!(SYS_fcntl, fd, F_GETOWN_EX, &raw mut owner) }.ok()?;
        (owner.id > 0).then_some(owner)
    }

    /// Keeps the kernel from signalling the owner while `work` runs.
    pub(crate) fn spare<T>(fd: RawFd, work: impl FnOnce() -> T) -> T {
        let set = |owner: Self| {
            // SAFETY: the kernel reads one `struct f_owner_ex`.
            let _ = unsafe { syscall!(SYS_fcntl, fd, F_SETOWN_EX, &raw const owner) };
        };
        let owner = Self::of(fd).inspect(|_| set(Self::default()));
        let result = work();
        owner.map(set);
        result
    }

    fn signal(self) {
        // SAFETY: these calls take no pointer.
        let _ = unsafe {
            match self.kind {
                Self::THREAD => syscall!(SYS_tkill, self.id, SIGURG),
                // To `kill`, -1 means every process.
                Self::GROUP if self.id == 1 => match syscall!(SYS_getpgid, 0) {
                    Ok(1) => syscall!(SYS_kill, 0, SIGURG),
                    other => other,
                },
                Self::GROUP => syscall!(SYS_kill, -self.id, SIGURG),
                _ => syscall!(SYS_kill, self.id, SIGURG),
            }
        };
    }
}

impl Runtime {
    #[cold]
    pub(crate) fn signal_urgent_data(&mut self, token: Token) {
        let key = self.endpoints.get(token.0 as usize).and_then(|it| it.owner);
        if let Some(owner) = key.and_then(|key| Owner::of(self.sockets[key].file.fd())) {
            owner.signal();
        }
    }

    /// `MSG_OOB`, which never waits.
    #[cold]
    pub(super) fn receive_urgent(
        &mut self,
        id: ConnectionId,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        self.drive();
        let byte = self.stack.receive_urgent(id, flags & MSG_PEEK != 0)?;
        let (length, reported) = match byte {
            None => (0, 0),
            Some(_) if message.length == 0 => (0, MSG_OOB | MSG_TRUNC),
            Some(_) if flags & MSG_TRUNC != 0 => (1, MSG_OOB),
            Some(byte) => (message.fill(&[byte])?, MSG_OOB),
        };
        message.header.msg_namelen = 0;
        message.set_control(reported, |_| {});
        Ok(length)
    }
}
