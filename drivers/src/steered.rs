//! The flows that a driver has steered. One steered twice to the same queue has a single rule.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::{DeviceError, Flow, FlowId, QueueId};

pub(crate) struct Steered<Rule> {
    flows: Slab<(Flow, QueueId)>,
    /// With the number of `FlowId`s that name it.
    rules: FxHashMap<(Flow, QueueId), (Rule, usize)>,
}

impl<Rule> Steered<Rule> {
    pub(crate) fn new() -> Self {
        Self {
            flows: Slab::new(),
            rules: FxHashMap::default(),
        }
    }

    /// Calls `install` unless the flow has a rule for this queue already.
    pub(crate) fn add(
        &mut self,
        flow: &Flow,
        queue: QueueId,
        install: impl FnOnce() -> Result<Rule, DeviceError>,
    ) -> Result<FlowId, DeviceError> {
        match self.rules.entry((*flow, queue)) {
            Entry::Occupied(entry) => entry.into_mut().1 += 1,
            Entry::Vacant(entry) => _ = entry.insert((install()?, 1)),
        }
        Ok(FlowId(self.flows.insert((*flow, queue))))
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.values().map(|(rule, _)| rule)
    }

    /// Gives the rule back if this was its last use.
    pub(crate) fn remove(&mut self, id: FlowId) -> Option<Rule> {
        let flow = self.flows.try_remove(id.0)?;
        let (_, uses) = self.rules.get_mut(&flow)?;
        *uses -= 1;
        if *uses > 0 {
            return None;
        }
        self.rules.remove(&flow).map(|(rule, _)| rule)
    }
}
