//! Exact matching of frames against flow rules: one hash lookup for each distinct mask.

use rustc_hash::FxHashMap;

use super::pattern::{Key, Pattern};

/// One `ibv_flow`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Rule {
    pub(super) pattern: Pattern,
    pub(super) action: Action,
}

/// What a rule does with the frames that match it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Action {
    /// The queue pair that gets them, by its number among the device's wires.
    pub(super) wire: u8,
    /// The lower number comes first.
    pub(super) priority: u16,
    /// They go no further: neither to a later rule nor to the kernel.
    pub(super) trap: bool,
}

impl Action {
    /// The order in which an mlx5 tries rules (`ib_prio_to_core_prio` in Linux). A frame goes to
    /// every rule that it matches, up to and including all of the first rank that traps it.
    pub(super) fn rank(self) -> u16 {
        2 * self.priority + u16::from(self.trap)
    }
}

/// A rule may be in it more than once.
#[derive(Clone, Default)]
pub(super) struct FlowTable {
    masks: Vec<(Key, FxHashMap<Key, Vec<Action>>)>,
}

impl FlowTable {
    #[inline]
    pub(super) fn matches(&self, frame: &Key) -> bool {
        let mut masks = self.masks.iter();
        masks.any(|(mask, values)| values.contains_key(&(frame & mask)))
    }

    /// Those of the rules that the frame matches.
    pub(super) fn actions(&self, frame: &Key) -> impl Iterator<Item = Action> {
        let masks = self.masks.iter();
        let found = masks.filter_map(move |(mask, values)| values.get(&(frame & mask)));
        found.flatten().copied()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.masks.is_empty()
    }

    pub(super) fn insert(&mut self, Rule { pattern, action }: &Rule) {
        let index = self.position(pattern).unwrap_or_else(|| {
            self.masks.push((pattern.mask, FxHashMap::default()));
            self.masks.len() - 1
        });
        let values = &mut self.masks[index].1;
        values.entry(pattern.value).or_default().push(*action);
    }

    pub(super) fn remove(&mut self, Rule { pattern, action }: &Rule) {
        let Some(index) = self.position(pattern) else {
            return;
        };
        let values = &mut self.masks[index].1;
        if let Some(actions) = values.get_mut(&pattern.value) {
            actions.extract_if(.., |it| it == action).next();
            if actions.is_empty() {
                values.remove(&pattern.value);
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
