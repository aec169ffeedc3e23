//! A set with no accelerated member is waited on by the C library, directly.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL};
use sidewire_engine::{Bell, clock};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::{Sets, TAG};
use crate::events;
use crate::table::SetKey;

/// A waiter that was cancelled, or that left by `siglongjmp`, never answers the bell.
const LONGEST_RECALL: Duration = Duration::from_secs(1);

/// The threads that are in the kernel's own `epoll_wait` on a set.
#[derive(Default)]
pub(super) struct Direct {
    waiters: u32,
    /// Rings in the kernel's set until all of them are back, or until this time.
    bell: Option<(Bell, Instant)>,
}

/// What a direct waiter shows when it comes back.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    set: SetKey,
}

impl Direct {
    pub(super) fn has_waiters(&self) -> bool {
        self.waiters > 0
    }

    /// Brings the waiters back, since the set now has members that the kernel cannot see.
    pub(super) fn recall(&mut self, set: RawFd) {
        if self.waiters > 0
            && self.bell.is_none()
            && let Some(bell) = Bell::new()
        {
            bell.ring();
            let _ = kernel::epoll_control(
                set,
                EPOLL_CTL_ADD,
                bell.entry().fd,
                events::READABLE,
                TAG | u64::from(u32::MAX),
            );
            self.bell = Some((bell, clock::now() + LONGEST_RECALL));
        }
    }

    pub(super) fn end_recall_if_done(&mut self, set: RawFd) {
        let waiters = self.waiters;
        if let Some((bell, _)) = self
            .bell
            .take_if(|(_, until)| waiters == 0 || clock::now() > *until)
        {
            let _ = kernel::epoll_control(set, EPOLL_CTL_DEL, bell.entry().fd, 0, 0);
            self.waiters = 0;
        }
    }
}

impl Sets {
    /// Lets the caller wait in the kernel, if the set has no accelerated member.
    #[inline]
    pub(crate) fn wait_directly(&mut self, key: SetKey) -> Option<Ticket> {
        let set = &mut self.0[key];
        (set.accelerated == 0 && set.shards.is_empty()).then(|| {
            set.direct.waiters = set.direct.waiters.saturating_add(1);
            Ticket { set: key }
        })
    }

    /// Gives the set, if it is still there.
    pub(crate) fn return_from_kernel(&mut self, ticket: Ticket) -> Option<SetKey> {
        let set = self.0.get_mut(ticket.set)?;
        set.direct.waiters = set.direct.waiters.saturating_sub(1);
        set.direct.end_recall_if_done(set.file.fd());
        Some(ticket.set)
    }
}
