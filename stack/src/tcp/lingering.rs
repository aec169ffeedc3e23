//! The local ports of connections that the program has closed, but whose flow cannot be used again
//! yet. The kernel thinks that they are free.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

#[derive(Default)]
pub(crate) struct Lingering(BTreeMap<u16, u32>);

impl Lingering {
    pub(super) fn add(&mut self, port: u16) {
        *self.0.entry(port).or_default() += 1;
    }

    pub(super) fn remove(&mut self, port: u16) {
        match self.0.entry(port) {
            Entry::Occupied(last) if *last.get() == 1 => drop(last.remove()),
            Entry::Occupied(mut several) => *several.get_mut() -= 1,
            Entry::Vacant(_) => debug_assert!(false, "nothing lingers on port {port}"),
        }
    }

    pub(crate) fn contains(&self, port: u16) -> bool {
        self.0.contains_key(&port)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
