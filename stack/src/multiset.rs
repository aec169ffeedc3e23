//! A set that keeps a value until it has been removed as often as it was added.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

pub(crate) struct Multiset<T>(BTreeMap<T, u32>);

impl<T: Ord> Multiset<T> {
    pub(crate) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(crate) fn add(&mut self, value: T) {
        *self.0.entry(value).or_default() += 1;
    }

    /// Says whether the value was there.
    pub(crate) fn remove(&mut self, value: T) -> bool {
        match self.0.entry(value) {
            Entry::Occupied(last) if *last.get() == 1 => drop(last.remove()),
            Entry::Occupied(mut several) => *several.get_mut() -= 1,
            Entry::Vacant(_) => return false,
        }
        true
    }

    pub(crate) fn contains(&self, value: &T) -> bool {
        self.0.contains_key(value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
