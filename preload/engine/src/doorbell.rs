//! Learning without a system call that the kernel's half of a UDP socket has got a datagram.
//!
//! The halves sit in an epoll set, which an AIO request polls. The kernel completes that request as
//! it queues the datagram, in a ring that is mapped into the process.

use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLIN, EPOLLONESHOT, epoll_event};
use rustix::io::Errno;
use sidewire_sys::valgrind::unobserved_call;
use sidewire_sys::{PrivateFd, kernel, padded, syscall};
use slotmap::{Key, KeyData};

use crate::keys::SocketKey;

const IOCB_CMD_POLL: u16 = 5;
/// Where `struct aio_ring` has its tail. A context is named by the address of its ring.
const TAIL: usize = 12;

static SILENT: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Doorbell {
    /// In the ring of `parts`, if it has any.
    tail: &'static AtomicU32,
    answered: u32,
    /// `None` until they are opened, and `Some(None)` if the kernel has refused them.
    parts: Option<Option<Parts>>,
}

struct Parts {
    set: PrivateFd,
    context: usize,
}

/// `struct iocb`
#[repr(C)]
#[derive(Default)]
struct Request {
    _before: [u64; 2],
    command: u16,
    _priority: i16,
    descriptor: RawFd,
    events: u64,
    _after: [u64; 4],
}

impl Default for Doorbell {
    fn default() -> Self {
        Self {
            tail: &SILENT,
            answered: 0,
            parts: None,
        }
    }
}

impl Parts {
    fn open() -> Result<Self, Errno> {
        let set = kernel::own_epoll_set()?;
        let mut context = 0_usize;
        // SAFETY: the kernel writes the context.
        unsafe { syscall!(SYS_io_setup, 1, &raw mut context) }?;
        let parts = Self { set, context };
        parts.submit().map(|()| parts)
    }

    fn submit(&self) -> Result<(), Errno> {
        let mut request = Request {
            command: IOCB_CMD_POLL,
            descriptor: self.set.as_raw_fd(),
            events: libc::POLLIN as u64,
            ..Request::default()
        };
        let requests = [&raw mut request];
        // SAFETY: the kernel uses the request during this call only.
        unsafe {
            unobserved_call(
                libc::SYS_io_submit,
                padded([self.context, 1, requests.as_ptr() as usize]),
            )
        }
        .map(drop)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        // SAFETY: the ring goes with the doorbell, which alone refers to it.
        let _ = unsafe { syscall!(SYS_io_destroy, self.context) };
    }
}

impl Doorbell {
    /// Until this has succeeded, the doorbell never rings.
    pub(crate) fn open(&mut self) {
        if self.parts.is_some() {
            return;
        }
        match Parts::open() {
            Ok(parts) => {
                let tail = ptr::with_exposed_provenance_mut(parts.context + TAIL);
                // SAFETY: the ring stays mapped as long as the parts, which last as long as `self`.
                self.tail = unsafe { AtomicU32::from_ptr(tail) };
                self.parts = Some(Some(parts));
            }
            Err(Errno::MFILE | Errno::NFILE) => {}
            Err(errno) => self.do_without(errno),
        }
    }

    fn parts(&self) -> Option<&Parts> {
        self.parts.as_ref()?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn is_ringing(&self) -> bool {
        self.tail.load(Relaxed) != self.answered
    }

    /// Has it ring once, as soon as the socket is readable or has an error. False if it will not.
    pub(crate) fn watch(&self, socket: RawFd, key: SocketKey) -> bool {
        self.parts().is_some_and(|Parts { set, .. }| {
            let events = (EPOLLIN | EPOLLONESHOT) as u32;
            let control = |it| {
                kernel::epoll_control(set.as_raw_fd(), it, socket, events, key.data().as_ffi())
            };
            (control(EPOLL_CTL_MOD).or_else(|_| control(EPOLL_CTL_ADD))).is_ok()
        })
    }

    /// It does not ring again before [`Doorbell::take_callers`].
    pub(crate) fn silence(&mut self) {
        if let Some(parts) = self.parts() {
            let mut event = [0_u64; 4];
            // SAFETY: the kernel writes one `struct io_event`, and waits for none.
            let _ = unsafe {
                unobserved_call(
                    libc::SYS_io_getevents,
                    padded([parts.context, 0, 1, &raw mut event as usize]),
                )
            };
        }
        self.answered = self.tail.load(Relaxed);
    }

    /// The sockets that it has rung for. `None` if it will never ring again.
    pub(crate) fn take_callers(&mut self) -> Option<Vec<SocketKey>> {
        let (mut keys, mut room) = (Vec::new(), [epoll_event { events: 0, u64: 0 }; 64]);
        let parts = self.parts()?;
        while let count @ 1.. = kernel::epoll_events(parts.set.as_raw_fd(), &mut room) {
            keys.extend(
                room[..count]
                    .iter()
                    .map(|event| SocketKey::from(KeyData::from_ffi(event.u64))),
            );
            if count < room.len() {
                break;
            }
        }
        let outcome = parts.submit().inspect_err(|&errno| self.do_without(errno));
        outcome.ok().map(|()| keys)
    }

    fn do_without(&mut self, errno: Errno) {
        tracing::warn!("each accelerated datagram costs a system call, since AIO says {errno}");
        (self.tail, self.answered) = (&SILENT, 0);
        self.parts = Some(None);
    }
}
