//! Keeping the guardian able to finish our connections if the process dies.

use std::os::fd::RawFd;

use sidewire_control::log;
use sidewire_engine::Engine;
use sidewire_guardian::{Guardian, Store};
use sidewire_sys::kernel;

use super::Network;

impl Network {
    pub(super) fn start_guardian(&mut self, engine: &mut Engine) {
        // The death of a namespace's first process kills all the others, so a guardian could do
        // nothing there but show up as a child.
        if kernel::process_id() == 1 {
            return;
        }
        let store = self.store.map_or_else(Store::new, Ok);
        self.store = store.ok();
        match store.and_then(|store| Ok((Guardian::start(store)?, store))) {
            Ok((guardian, store)) => {
                self.guardian = Some(guardian);
                engine.stack.set_store(store);
            }
            Err(errno) => log::say(format_args!(
                "written bytes will be lost, and idle peers not told, if this process is killed: the guardian cannot start ({errno})"
            )),
        }
    }

    /// For whenever a link or a queue has come or gone. With UDP alone, the rules may as well end with
    /// the process.
    pub(super) fn renew_anchors(&mut self) {
        let anchors = self.links.iter().flat_map(|it| it.device().anchors());
        if let Some(guardian) = self.guardian.as_mut().filter(|_| self.has_tcp)
            && let Err(errno) = guardian.hold_rules(&anchors.collect::<Vec<_>>())
        {
            tracing::warn!("a busy peer may be reset if this process is killed: {errno}");
        }
    }

    /// Does `work`, which moves a connection into or out of the kernel socket `fd`. When that ends,
    /// only one of the two may have it.
    pub fn moving<T>(&mut self, fd: RawFd, work: impl FnOnce(&mut Self) -> T) -> T {
        self.guardian.iter().for_each(|it| it.begin_move(fd));
        let result = work(self);
        self.guardian.iter().for_each(Guardian::end_move);
        result
    }

    /// Whether all that has been written would be delivered if the process ended now.
    pub fn is_guarded(&self, engine: &Engine) -> bool {
        self.guardian.as_ref().is_some_and(Guardian::is_alive) && engine.stack.unstored() == 0
    }
}
