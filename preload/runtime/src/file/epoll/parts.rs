//! The parts of a set that spans shards. Each method that takes two of them needs both locks.

use sidewire_engine::Sleepers;

use super::{Membership, Sets};
use crate::file::File;
use crate::table::{HOME, Key, SetKey};

/// Some shards, by their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShardSet(u64);

impl ShardSet {
    #[inline]
    pub(crate) fn of(shard: usize) -> Self {
        Self(1 << shard)
    }

    #[inline]
    pub(crate) fn with(self, shard: usize, is_in: bool) -> Self {
        Self(self.0 & !(1 << shard) | u64::from(is_in) << shard)
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub(crate) fn has_several(self) -> bool {
        self.0 & self.0.wrapping_sub(1) != 0
    }

    pub(crate) fn contains(self, shard: usize) -> bool {
        self.0 & 1 << shard != 0
    }

    /// The highest, since the home lock is the likeliest to be held.
    #[inline]
    pub(crate) fn preferred(self) -> usize {
        self.0.checked_ilog2().map_or(HOME, |it| it as usize)
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (0..=self.preferred())
            .rev()
            .filter(move |&it| self.contains(it))
    }
}

impl Sets {
    /// The shards on which a waiter has to look. One whose part has gone must ask at home.
    #[inline]
    pub(crate) fn shards(&self, key: SetKey) -> ShardSet {
        let shards = self.0.get(key).map(|it| it.shards);
        (shards.filter(|it| !it.is_empty())).unwrap_or(ShardSet::of(HOME))
    }

    /// Tells this part, and its waiters, which shards the set now spans.
    pub(crate) fn set_shards(&mut self, key: SetKey, shards: ShardSet, sleepers: &mut Sleepers) {
        let part = &mut self.0[key];
        if std::mem::replace(&mut part.shards, shards) != shards {
            sleepers.wake(part.file.take_sleepers());
        }
    }

    #[inline]
    pub(crate) fn has_parts(&self, key: SetKey) -> bool {
        !self.0[key].shards.is_empty()
    }

    pub(crate) fn members(&self, key: SetKey) -> impl Iterator<Item = Key> {
        self.0[key].members.iter().map(|(_, it)| it.key)
    }

    pub(crate) fn count_accelerated(&self, key: SetKey) -> usize {
        self.0[key].accelerated
    }

    /// Keeps its members at home from now on. False if that was so already.
    pub(crate) fn confine(&mut self, key: SetKey) -> bool {
        !std::mem::replace(&mut self.0[key].is_confined, true)
    }

    pub(crate) fn is_confined(&self, key: SetKey) -> bool {
        self.0[key].is_confined
    }

    /// Whether the file may leave this shard. A direct waiter could bring back its tag too late.
    pub(crate) fn lets_go(&self, file: &File) -> bool {
        let mut sets = file.memberships.iter().map(|it| &self.0[it.set]);
        sets.all(|it| !it.is_confined && !it.direct.has_waiters() && !it.file.is_in_a_set())
    }

    /// Moves a file's entries to another shard's parts, which are made if need be.
    pub(crate) fn move_memberships(
        &mut self,
        file: &mut File,
        to: &mut Self,
        sleepers: &mut Sleepers,
    ) {
        for at in &mut file.memberships {
            let Membership { set, index } = *at;
            if !to.contains(set) {
                to.add(set);
                to.file(set).descriptors = vec![self.file(set).fd()];
            }
            let mut member = self.0[set].remove(index);
            let was_queued = std::mem::take(&mut member.queued);
            let part = &mut to.0[set];
            at.index = part.insert(member);
            if was_queued {
                part.enqueue(at.index);
                sleepers.wake(part.file.take_sleepers());
            }
        }
    }

    /// Ends another shard's part, which has no member. The calls that are in it come home.
    pub(crate) fn absorb(&mut self, key: SetKey, from: &mut Self, sleepers: &mut Sleepers) {
        if let Some(mut part) = from.0.remove(key) {
            self.file(key).pins += part.file.pins;
            sleepers.wake(part.file.take_sleepers());
        }
    }
}
