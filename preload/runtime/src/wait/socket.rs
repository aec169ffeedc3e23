//! Waiting on one socket, in whichever half has it.

use libc::pollfd;
use sidewire_sys::kernel;

use super::{Patience, Wait, Watch};
use crate::outcome::Outcome;
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{Key, SocketKey};

impl Section {
    /// [`Section::wait`] for one socket, which stays open meanwhile.
    #[inline]
    pub(crate) fn block_on<T>(
        &mut self,
        key: SocketKey,
        patience: Patience,
        interest: Interest,
        attempt: impl FnMut(&mut Runtime, bool) -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let watch = SocketWatch::new(key, interest);
        self.wait_pinned(key, patience, &mut OnSocket { watch, attempt })
    }

    #[inline]
    pub(crate) fn wait_pinned<W: Wait>(
        &mut self,
        key: SocketKey,
        patience: Patience,
        wait: &mut W,
    ) -> Outcome<Option<W::Output>> {
        self.pin(Key::Socket(key));
        let outcome = self.wait(patience, wait);
        self.unpin(Key::Socket(key));
        outcome
    }
}

/// What a call on a socket waits for in the kernel.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    Input,
    Output,
    /// Some other descriptor.
    Other(pollfd),
}

struct OnSocket<F> {
    watch: SocketWatch,
    attempt: F,
}

impl<T, F: FnMut(&mut Runtime, bool) -> Outcome<Option<T>>> Wait for OnSocket<F> {
    type Output = T;

    #[inline]
    fn attempt(&mut self, runtime: &mut Runtime, ask_kernel: bool) -> Outcome<Option<T>> {
        (self.attempt)(runtime, ask_kernel)
    }

    fn watch(&mut self, runtime: &mut Runtime, watch: &mut Watch) {
        self.watch.add_to(runtime, watch);
    }
}

/// What ends the sleep of a call on one socket.
pub(crate) struct SocketWatch {
    key: SocketKey,
    interest: Interest,
    has_slept: bool,
}

impl SocketWatch {
    #[inline]
    pub(crate) fn new(key: SocketKey, interest: Interest) -> Self {
        Self {
            key,
            interest,
            has_slept: false,
        }
    }

    pub(crate) fn add_to(&mut self, runtime: &mut Runtime, watch: &mut Watch) {
        watch.own(runtime, Key::Socket(self.key));
        let socket = &runtime.sockets[self.key];
        let half = |events| {
            kernel::poll_entry(
                if socket.is_connection() {
                    -1
                } else {
                    socket.file.fd()
                },
                events,
            )
        };
        // An unread error queue makes the kernel's half ready for ever.
        let slept_in_vain = std::mem::replace(&mut self.has_slept, true);
        if slept_in_vain && half(0).fd >= 0 && kernel::readiness(half(0).fd, 0) & libc::POLLERR != 0
        {
            watch.restless = true;
            return;
        }
        watch.kernel(match self.interest {
            Interest::Input => half(libc::POLLIN),
            Interest::Output => half(libc::POLLOUT),
            Interest::Other(entry) => entry,
        });
    }
}
