//! Matching frames in user space, for a wire whose kernel filter admits more than its flows.
//!
//! Rules change on one thread while another receives, so each wire has its own copy of them and
//! is sent the changes. A NIC matches a frame when it arrives, not when it is read. So a change
//! names the first slot of the ring that it applies to.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::offload::VIRTIO_HEADER;
use super::ring::Slot;
use crate::headers::Headers;
use crate::softnic::flow_table::{FlowTable, Rule};
use crate::softnic::lock;
use crate::softnic::pattern::{Field, Key, OWN_MAC};

pub(super) enum Change {
    /// The kernel's filter is no longer exact. These are all of the device's rules.
    Start(FlowTable),
    Insert(Rule),
    Remove(Rule),
}

/// The changes that a wire has yet to apply. Aligned so that it has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Changes {
    /// Whether there are any, so that the receiver need not lock to find out.
    is_pending: AtomicBool,
    /// Oldest first, each with the number of its first slot.
    list: Mutex<VecDeque<(u32, Change)>>,
}

impl Changes {
    pub(super) fn post(&self, first_slot: u32, change: Change) {
        let mut list = lock(&self.list);
        // A rule that came and went between two frames is forgotten, or the list of a wire that
        // gets no frames would grow for ever.
        if let Change::Remove(rule) = &change
            && let Some(index) = list.iter().rposition(|(slot, earlier)| {
                *slot == first_slot && matches!(earlier, Change::Insert(it) if it == rule)
            })
        {
            list.remove(index);
        } else {
            list.push_back((first_slot, change));
        }
        self.is_pending.store(!list.is_empty(), Release);
    }
}

pub(super) struct Matcher {
    wire: u8,
    /// `None` while the kernel's filter admits just this wire's frames.
    rules: Option<FlowTable>,
    /// Whether another wire has ever had a rule, so that ranks count.
    has_rivals: bool,
    changes: Arc<Changes>,
}

impl Matcher {
    pub(super) fn new(wire: u8, changes: Arc<Changes>) -> Self {
        Self {
            wire,
            rules: None,
            has_rivals: false,
            changes,
        }
    }

    /// Whether the frame in the ring's slot of this number is for our wire.
    #[inline]
    pub(super) fn wants(&mut self, slot: &Slot<'_>, number: u32) -> bool {
        if self.changes.is_pending.load(Acquire) {
            self.apply_changes(number);
        }
        let Some(rules) = &self.rules else {
            return true;
        };
        let frame = slot.packet.get(VIRTIO_HEADER..).unwrap_or_default();
        let Some(key) = Key::of(frame, Headers::parse(frame).as_ref()) else {
            return false;
        };
        // A rule may name the interface's address either as it is, or as `OWN_MAC`.
        let mut own = key;
        own.set(Field::DestinationMac, &OWN_MAC);
        if !self.has_rivals {
            return (slot.is_for_own_mac && rules.matches(&own))
                || (key != own && rules.matches(&key));
        }
        let keys = [
            slot.is_for_own_mac.then_some(&own),
            (key != own).then_some(&key),
        ];
        let (mut ours, mut first_trap) = (None, u16::MAX);
        for action in keys.into_iter().flatten().flat_map(|it| rules.actions(it)) {
            if action.wire == self.wire {
                ours = Some(action.rank().min(ours.unwrap_or(u16::MAX)));
            }
            if action.trap {
                first_trap = first_trap.min(action.rank());
            }
        }
        ours.is_some_and(|rank| rank <= first_trap)
    }

    #[cold]
    fn apply_changes(&mut self, slot: u32) {
        let mut list = lock(&self.changes.list);
        // Slot numbers wrap.
        let is_due = |(first, _): &mut (u32, Change)| slot.wrapping_sub(*first) as i32 >= 0;
        while let Some((_, change)) = list.pop_front_if(is_due) {
            let rules = self.rules.get_or_insert_default();
            match change {
                Change::Start(all) => {
                    self.has_rivals = !all.is_empty();
                    *rules = all;
                }
                Change::Insert(rule) => {
                    self.has_rivals |= rule.action.wire != self.wire;
                    rules.insert(&rule);
                }
                Change::Remove(rule) => rules.remove(&rule),
            }
        }
        self.changes.is_pending.store(!list.is_empty(), Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::softnic::flow_table::Action;
    use crate::softnic::pattern::Pattern;

    #[test]
    fn a_rule_that_no_frame_met_leaves_no_change_behind() {
        let rule = Rule {
            pattern: Pattern::ANYTHING,
            action: Action {
                wire: 0,
                priority: 0,
                trap: true,
            },
        };
        let changes = Changes::default();
        for (slots, left) in [([7, 7], 0), ([7, 8], 2)] {
            changes.post(slots[0], Change::Insert(rule));
            changes.post(slots[1], Change::Remove(rule));
            assert_eq!(lock(&changes.list).len(), left);
        }
    }
}
