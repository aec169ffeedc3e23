//! `poll` and `select` over any mix of our descriptors and the kernel's.

use std::time::Duration;

use libc::pollfd;
use sidewire_sys::kernel;

use super::{Patience, Wait, Watch};
use crate::events;
use crate::outcome::Outcome;
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{self, Key};

/// Which events end the wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rules {
    Poll,
    /// Only those asked for: a hang-up does not make a descriptor writable.
    Select,
}

struct Poll<'a> {
    entries: &'a mut [pollfd],
    rules: Rules,
    /// The entries as the kernel gets them.
    kernels: Vec<pollfd>,
}

impl Section {
    /// Fills in the entries, and counts those that are ready.
    pub(crate) fn poll(
        &mut self,
        entries: &mut [pollfd],
        rules: Rules,
        patience: Patience,
    ) -> Outcome<usize> {
        let kernels = self.spare_lists.pop().unwrap_or_default();
        let mut poll = Poll {
            entries,
            rules,
            kernels,
        };
        self.review_if_due();
        self.drive();
        let outcome = self.wait(patience, &mut poll);
        self.spare_lists.push(poll.kernels);
        Ok(outcome?.unwrap_or(0))
    }
}

/// A connection's kernel socket is only a placeholder.
fn kernels_view(runtime: &Runtime, entry: &pollfd) -> pollfd {
    let ours = matches!(table::get(entry.fd), Some(Key::Socket(key)) if runtime.sockets[key].is_connection());
    kernel::poll_entry(if ours { -1 } else { entry.fd }, entry.events)
}

impl Poll<'_> {
    fn ask_kernel(&mut self, runtime: &Runtime) -> Outcome<()> {
        self.kernels.extend(
            self.entries
                .iter()
                .map(|entry| kernels_view(runtime, entry)),
        );
        if self.kernels.iter().all(|entry| entry.fd < 0) {
            return Ok(());
        }
        match kernel::poll(&mut self.kernels, Some(Duration::ZERO)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Wait for Poll<'_> {
    type Output = usize;

    fn attempt(&mut self, runtime: &mut Runtime, ask_kernel: bool) -> Outcome<Option<usize>> {
        self.kernels.clear();
        if ask_kernel {
            self.ask_kernel(runtime)?;
        }
        let mut ready = 0;
        for (index, entry) in self.entries.iter_mut().enumerate() {
            entry.revents = self.kernels.get(index).map_or(0, |entry| entry.revents);
            if let Some(key) = table::get(entry.fd) {
                runtime.note_kernel_readiness(key, entry.revents as u32);
                let own =
                    runtime.own_readiness(key) as i16 & (entry.events | events::UNASKED as i16);
                runtime.traffic |= own != 0;
                entry.revents |= own;
            }
            let counted = match self.rules {
                Rules::Poll => !0,
                Rules::Select => entry.events | libc::POLLNVAL,
            };
            ready += usize::from(entry.revents & counted != 0);
        }
        Ok((ready > 0).then_some(ready))
    }

    fn watch(&mut self, runtime: &mut Runtime, watch: &mut Watch) {
        for entry in self.entries.iter() {
            if let Some(key) = table::get(entry.fd) {
                watch.own(runtime, key);
            }
            // An event that did not count would end every sleep at once.
            if entry.revents == 0 {
                watch.kernel(kernels_view(runtime, entry));
            }
        }
    }
}
