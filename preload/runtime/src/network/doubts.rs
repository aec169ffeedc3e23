//! What the next audit has to look at again, and when.

use std::collections::HashSet;
use std::net::IpAddr;

use sidewire_host::firewall::Flow;
use sidewire_stack::Instant;

use super::Network;

#[derive(Default)]
pub(crate) struct Doubts {
    /// The rules, the routes or the interfaces have changed.
    pub(crate) everything: bool,
    /// Their entries in conntrack may have changed or gone.
    flows: HashSet<Flow>,
    /// Our address and a peer's, between which packets have come by another way.
    pub(super) hosts: HashSet<(IpAddr, IpAddr)>,
    /// The last audit left something undone, so the next is of everything.
    pub(crate) retry: bool,
    /// When an entry next has to be renewed.
    pub(crate) due: Option<Instant>,
}

impl Doubts {
    /// Either end of each may be ours.
    pub(super) fn add_flows(&mut self, flows: impl IntoIterator<Item = Flow>) {
        self.flows.extend(flows);
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.everything && self.flows.is_empty() && self.hosts.is_empty()
    }

    pub(crate) fn cover(&self, flow: &Flow) -> bool {
        let reversed = Flow {
            local: flow.remote,
            remote: flow.local,
            ..*flow
        };
        self.everything
            || self.flows.contains(flow)
            || self.flows.contains(&reversed)
            || self.hosts.contains(&(flow.local.ip(), flow.remote.ip()))
    }
}

impl Network {
    pub(crate) fn doubt_everything(&mut self) {
        self.doubts.everything = true;
        self.news().needs_service = true;
    }

    /// Has the service thread audit the sockets at `time` or before.
    pub(crate) fn plan_audit(&mut self, time: Instant) {
        if self.doubts.due.is_none_or(|due| time < due) {
            self.doubts.due = Some(time);
            self.news().needs_service = true;
        }
    }
}
