//! One sleep in the kernel, on the thread's bell, the call's kernel descriptors and the devices.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use libc::pollfd;
use rustix::io::Errno;
use sidewire_stack::Instant;

use super::{Wait, Watch, doze};
use crate::clock;
use crate::outcome::Outcome;
use crate::section::Section;

/// Every frame wakes each thread that watches the devices. The others rely on their bells.
const MOST_WATCHERS: u32 = 4;
/// A watcher that is woken this often in a row for another thread's traffic stands down.
const MOST_FUTILE_SLEEPS: u32 = 4;
/// How often a thread looks up when something that it waits for cannot wake it.
const NAP: Duration = Duration::from_millis(1);

impl Section {
    /// Sleeps once and drives. Says whether one of the kernel's descriptors may be ready.
    #[cold]
    pub(super) fn sleep(
        &mut self,
        wait: &mut impl Wait,
        deadline: Instant,
        transfer: bool,
        futile_sleeps: &mut u32,
    ) -> Outcome<bool> {
        let (seat, mut watch) = self.sleepers.seat();
        wait.watch(self, &mut watch);
        let kernels = watch.list.len();
        let deadline = if watch.restless {
            deadline.min(self.now + NAP)
        } else {
            deadline
        };
        let watching =
            *futile_sleeps < MOST_FUTILE_SLEEPS && self.sleepers.watchers < MOST_WATCHERS;
        let wake_ups = self.wake_ups;
        if watching {
            self.network.arm(&mut watch.list);
            self.drive();
        }
        self.settle();
        let mut woken = Ok(0);
        if self.wake_ups == wake_ups {
            let drives = self.drives;
            woken = self.lie_down(seat, &mut watch.list, deadline, watching);
            *futile_sleeps = if self.drives == drives {
                0
            } else {
                *futile_sleeps + 1
            };
            self.drive();
        }
        let Watch { list, restless, .. } = watch;
        let kernel_ready = restless || list[..kernels].iter().any(|entry| entry.revents != 0);
        self.sleepers.vacate(seat, list);
        match woken {
            // A handler that is not wrapped, such as the C library's own, has run.
            Err(Errno::INTR) if !transfer && self.thread().interruption().is_none() => {
                Err(Errno::INTR.into())
            }
            Ok(_) | Err(Errno::INTR) => Ok(kernel_ready),
            Err(errno) => Err(errno.into()),
        }
    }

    fn lie_down(
        &mut self,
        seat: usize,
        list: &mut Vec<pollfd>,
        mut deadline: Instant,
        watching: bool,
    ) -> Result<usize, Errno> {
        deadline = deadline.min(self.sharing.next_review);
        if watching {
            deadline = deadline.min(self.deadline());
        } else {
            let now = self.now;
            self.service.stand_in(now);
        }
        let thread = self.thread();
        match self.sleepers.fall_asleep(seat, watching) {
            Some(bell) => {
                thread.bell.store(bell.fd, Relaxed);
                list.push(bell);
            }
            None => deadline = deadline.min(self.now + NAP),
        }
        // From here a signal rings the bell.
        compiler_fence(SeqCst);
        if thread.interruption().is_some() {
            deadline = self.now;
        }
        let woken = doze(self, || {
            let timeout = (deadline != clock::NEVER)
                .then(|| deadline.saturating_duration_since(clock::now()));
            let woken = sidewire_sys::kernel::poll(list, timeout);
            thread.bell.store(-1, Relaxed);
            woken
        });
        let heard = list.last().is_some_and(|bell| bell.revents != 0);
        self.sleepers.wake_up(seat, watching, heard);
        woken
    }
}
