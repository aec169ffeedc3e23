//! Epoll sets whose members are on several shards.

use crate::file::epoll::ShardSet;
use crate::process::Process;
use crate::shard::{Guard, Shard};
use crate::table::{HOME, Key, SetKey};

impl Process {
    /// Keeps a set and its members at home for good: it is about to be waited on as a file, or to
    /// change its descriptors.
    pub(crate) fn confine(&mut self, set: SetKey) {
        if !self.sets.confine(set) {
            return;
        }
        let parts = self.others.parts.get(set).copied().unwrap_or_default();
        for number in parts.iter() {
            // Its thread may add a member until the part has gone.
            loop {
                let mut other = Guard::other(number);
                let Some(Key::Socket(key)) = other.sets.members(set).next() else {
                    let Shard { sets, engine, .. } = &mut *other;
                    break self.home.sets.absorb(set, sets, &mut engine.sleepers);
                };
                drop(other);
                self.bring_home(key);
            }
        }
        self.others.parts.remove(set);
        let Shard { sets, engine, .. } = &mut *self.home;
        sets.set_shards(set, ShardSet::default(), &mut engine.sleepers);
        self.sets.file(set).direct_calls_to(Key::Set(set), HOME);
    }

    /// Tells each part of a set which shards a waiter has to look at, where that has changed.
    pub(in crate::process) fn publish_spans(&mut self) {
        let is_all = std::mem::take(&mut self.others.has_new_spans);
        for (set, &parts) in &self.others.parts {
            let home = &mut *self.home;
            let shards = parts.with(HOME, home.sets.count_accelerated(set) > 0);
            if is_all || home.sets.shards(set) != shards {
                for number in parts.iter() {
                    let Shard { sets, engine, .. } = &mut *Guard::other(number);
                    sets.set_shards(set, shards, &mut engine.sleepers);
                }
                home.sets.set_shards(set, shards, &mut home.engine.sleepers);
                home.sets
                    .file(set)
                    .direct_calls_to(Key::Set(set), shards.preferred());
            }
        }
    }
}
