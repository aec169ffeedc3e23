//! Exact matching of frames against patterns: one hash lookup for each distinct mask.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::pattern::{Key, Pattern};

/// A pattern may be in it more than once.
#[derive(Default)]
pub(super) struct FlowTable {
    masks: Vec<(Key, FxHashMap<Key, usize>)>,
}

impl FlowTable {
    #[inline]
    pub(super) fn matches(&self, frame: &Key) -> bool {
        self.masks
            .iter()
            .any(|(mask, values)| values.contains_key(&(frame & mask)))
    }

    pub(super) fn contains(&self, pattern: &Pattern) -> bool {
        self.position(pattern)
            .is_some_and(|index| self.masks[index].1.contains_key(&pattern.value))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.masks.is_empty()
    }

    pub(super) fn insert(&mut self, pattern: &Pattern) {
        let index = self.position(pattern).unwrap_or_else(|| {
            self.masks.push((pattern.mask, FxHashMap::default()));
            self.masks.len() - 1
        });
        *self.masks[index].1.entry(pattern.value).or_default() += 1;
    }

    pub(super) fn remove(&mut self, pattern: &Pattern) {
        let Some(index) = self.position(pattern) else {
            return;
        };
        if let Entry::Occupied(mut copies) = self.masks[index].1.entry(pattern.value) {
            *copies.get_mut() -= 1;
            if *copies.get() == 0 {
                copies.remove();
            }
        }
        self.masks.retain(|(_, values)| !values.is_empty());
    }

    fn position(&self, pattern: &Pattern) -> Option<usize> {
        self.masks
            .iter()
            .position(|(mask, _)| *mask == pattern.mask)
    }
}
