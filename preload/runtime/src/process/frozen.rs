//! What the process does for the connections' frozen kernel sockets.

use std::collections::HashMap;
use std::os::fd::RawFd;

use libc::pollfd;
use sidewire_repair as repair;
use sidewire_stack::{Instant, Token};

use crate::process::Process;
use crate::socket::private_copy;

impl Process {
    /// Does what is due, after a sleep from which `ready` descriptors woke. Says when to come again.
    pub(crate) fn tend_frozen_sockets(&mut self, ready: impl Fn(RawFd) -> bool) -> Instant {
        for key in self.frozen.take_killed(ready) {
            self.bring_home(key);
            if self.sockets.contains_key(key) {
                self.manage(key).end_if_killed();
            }
        }
        while let Some((key, token)) = self.frozen.take_due(self.home.engine.now) {
            self.bring_home(key);
            if (self.sockets.get(key)).is_some_and(|it| it.is_frozen() && it.token() == Some(token))
            {
                self.manage(key).freeze_empty();
            }
        }
        self.frozen.next_due()
    }

    pub(crate) fn watch_frozen_sockets(&self, list: &mut Vec<pollfd>) {
        self.frozen.watch(list);
    }

    /// At the exit, keeps the shelters of the closed connections that still have something to deliver.
    pub(crate) fn keep_shelters(&mut self, mut frozen: HashMap<Token, RawFd>) {
        for (id, token) in self.engine.stack.orphans() {
            if self.engine.stack.unacknowledged(id) > 0
                && self.network.needs_shelters()
                && let Some(copy) = frozen.get(&token).and_then(|&fd| private_copy(fd))
            {
                frozen.remove(&token);
                self.network.keep_frozen_socket(token, Some(copy));
            }
        }
        // Left frozen, they would keep other kernel sockets from taking their connections.
        frozen.into_values().for_each(repair::thaw);
    }
}
