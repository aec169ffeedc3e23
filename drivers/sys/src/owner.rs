//! The owner of a socket, who gets its `SIGURG`.

use std::os::fd::RawFd;

use libc::{SIGURG, c_int};

use crate::syscall;

const F_SETOWN_EX: c_int = 15;
const F_GETOWN_EX: c_int = 16;

/// `struct f_owner_ex`: who gets a socket's signals.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Owner {
    kind: c_int,
    id: libc::pid_t,
}

impl Owner {
    const THREAD: c_int = 0;
    const GROUP: c_int = 2;

    pub fn of(fd: RawFd) -> Option<Self> {
        let mut owner = Self::default();
        // SAFETY: the kernel writes one `struct f_owner_ex`.
        unsafe { syscall!(SYS_fcntl, fd, F_GETOWN_EX, &raw mut owner) }.ok()?;
        (owner.id > 0).then_some(owner)
    }

    /// Keeps the kernel from signalling the owner while `work` runs.
    pub fn spare<T>(fd: RawFd, work: impl FnOnce() -> T) -> T {
        let set = |owner: Self| {
            // SAFETY: the kernel reads one `struct f_owner_ex`.
            let _ = unsafe { syscall!(SYS_fcntl, fd, F_SETOWN_EX, &raw const owner) };
        };
        let owner = Self::of(fd).inspect(|_| set(Self::default()));
        let result = work();
        owner.map(set);
        result
    }

    /// Sends it `SIGURG`.
    pub fn signal(self) {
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
