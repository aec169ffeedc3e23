//! Waiting on peers with the lock held, while the sockets are in no state for others to see.

use sidewire_stack::Instant;
use sidewire_sys::kernel;

use crate::clock;
use crate::runtime::Runtime;

impl Runtime {
    /// Runs the stack until `done`, and says whether that came before `deadline`.
    pub(crate) fn idle_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) -> bool {
        let mut list = Vec::new();
        while !done(self) {
            if self.now >= deadline || !self.network.has_links() {
                return false;
            }
            let host_due = self.follow_host();
            list.clear();
            self.network.arm(&mut list);
            self.drive();
            if !done(self) {
                self.network.watch_host(&mut list);
                let until = deadline.min(host_due).min(self.deadline());
                let _ = kernel::poll(
                    &mut list,
                    Some(until.saturating_duration_since(clock::now())),
                );
                self.drive();
            }
        }
        true
    }
}
