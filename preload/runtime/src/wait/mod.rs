//! Blocking: spin on the devices, then arm them and sleep in the kernel.

mod idle;
mod poll;
mod sleep;
mod sleepers;
mod socket;

use std::time::Duration;

use libc::pollfd;
use rustix::io::Errno;

pub(crate) use poll::Rules;
pub(crate) use sleepers::{Bell, Sleepers, doze};
pub(crate) use socket::{Interest, SocketWatch};

use crate::clock::NEVER;
use crate::outcome::{Outcome, Stop};
use crate::runtime::{Pace, Runtime};
use crate::section::Section;
use crate::table::Key;

/// How often a spinning call spends a system call on the kernel's descriptors.
pub(crate) const KERNEL_INTERVAL: Duration = Duration::from_micros(20);

/// A call that may block.
pub(crate) trait Wait {
    type Output;

    /// Tries once. It may leave out what needs a system call, unless told to `ask_kernel`.
    fn attempt(&mut self, runtime: &mut Runtime, ask_kernel: bool)
    -> Outcome<Option<Self::Output>>;

    /// Looks at the devices while spinning. A call that can be served from a frame may end here.
    #[inline(always)]
    fn drive(&mut self, runtime: &mut Runtime) -> Option<Self::Output> {
        runtime.drive_eagerly(Pace::Spinning, &mut ());
        None
    }

    /// Names what should end a sleep.
    fn watch(&mut self, runtime: &mut Runtime, watch: &mut Watch);
}

/// What a sleeping thread waits for.
pub(crate) struct Watch {
    /// Its bit in the files that it waits on.
    bit: u64,
    list: Vec<pollfd>,
    /// Something cannot be slept on, so the sleep must be short.
    restless: bool,
}

impl Watch {
    pub(crate) fn own(&mut self, runtime: &mut Runtime, key: Key) {
        runtime.file(key).sleepers |= self.bit;
    }

    pub(crate) fn kernel(&mut self, entry: pollfd) {
        if entry.fd >= 0 {
            self.list.push(entry);
        }
    }
}

/// How long a call waits, and what a signal does to it.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    timeout: Option<Duration>,
    /// A socket call, as opposed to `poll` and its relatives.
    transfer: bool,
    mask: Option<u64>,
}

impl Patience {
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

    pub(crate) fn is_none(self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    /// signal(7): only a socket call without a timeout is ever restarted.
    fn after_signal(self, restarts: bool) -> Stop {
        match restarts && self.transfer && self.timeout.is_none() {
            true => Stop::Restart,
            false => Errno::INTR.into(),
        }
    }
}

impl Section {
    /// Attempts until that succeeds. `None` means that the time ran out. The caller has driven.
    #[inline]
    pub(crate) fn wait<W: Wait>(
        &mut self,
        patience: Patience,
        wait: &mut W,
    ) -> Outcome<Option<W::Output>> {
        if let Some(done) = wait.attempt(self, true)? {
            return Ok(Some(done));
        }
        self.stack.catch_up();
        self.keep_warm();
        match !patience.is_none() || patience.mask.is_some() {
            true => self.keep_waiting(patience, wait),
            false => Ok(None),
        }
    }

    #[inline(always)]
    fn keep_waiting<W: Wait>(
        &mut self,
        patience: Patience,
        wait: &mut W,
    ) -> Outcome<Option<W::Output>> {
        let thread = self.thread();
        if let Some(mask) = patience.mask {
            thread.borrow_mask(mask);
        }
        let deadline = patience.timeout.map_or(NEVER, |timeout| self.now + timeout);
        let mut next_look = self.now + KERNEL_INTERVAL;
        let mut wake_ups = self.wake_ups;
        let mut futile_sleeps = 0;
        loop {
            if let Some(restarts) = thread.interruption() {
                return Err(patience.after_signal(restarts));
            } else if thread.is_cancelled() {
                return Err(Stop::Restart);
            } else if self.now >= deadline {
                return Ok(None);
            }
            let ask_kernel = if self.may_spin() {
                self.stack.catch_up();
                self.keep_warm();
                self.yield_lock();
                if let Some(done) = wait.drive(self) {
                    return Ok(Some(done));
                }
                self.now >= next_look
            } else {
                self.sleep(wait, deadline, patience.transfer, &mut futile_sleeps)?
            } || self.now >= deadline;
            self.review_if_due();
            if ask_kernel || self.wake_ups != wake_ups {
                if let Some(done) = wait.attempt(self, ask_kernel)? {
                    return Ok(Some(done));
                }
                wake_ups = self.wake_ups;
            }
            if ask_kernel {
                next_look = self.now + KERNEL_INTERVAL;
            }
        }
    }

    /// The budget runs from the thread's last traffic, so an idle event loop goes quiet.
    #[inline]
    fn may_spin(&mut self) -> bool {
        self.note_traffic();
        let since = self.thread().last_traffic.get().as_nanos();
        self.now.as_nanos() < since.saturating_add(self.spin) && self.network.has_links()
    }
}
