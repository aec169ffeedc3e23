//! What the next audit has to look at again, and when.

use std::collections::HashSet;
use std::net::IpAddr;

use sidewire_engine::clock::NEVER;
use sidewire_host::firewall::Flow;
use sidewire_stack::Instant;

use super::Network;

#[derive(Default)]
pub struct Doubts {
    /// The rules, the routes or the interfaces have changed.
    everything: bool,
    /// Their entries in conntrack may have changed or gone.
    flows: HashSet<Flow>,
    /// Our address and a peer's, between which packets have come by another way.
    hosts: HashSet<(IpAddr, IpAddr)>,
    /// The last audit left something undone, so the next is of everything.
    retry: bool,
    /// When an entry next has to be renewed.
    due: Option<Instant>,
}

impl Doubts {
    /// Either end of each may be ours.
    pub(super) fn add_flows(&mut self, flows: impl IntoIterator<Item = Flow>) {
        self.flows.extend(flows);
    }

    pub fn cover_everything(&self) -> bool {
        self.everything
    }

    pub fn is_empty(&self) -> bool {
        !self.everything && self.flows.is_empty() && self.hosts.is_empty()
    }

    pub fn cover(&self, flow: &Flow) -> bool {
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

    pub(super) fn add_hosts(&mut self, hosts: impl IntoIterator<Item = (IpAddr, IpAddr)>) {
        self.hosts.extend(hosts);
    }
}

impl Network {
    /// When the next audit is due: at once, if anything is in doubt.
    pub fn audit_due(&self) -> Instant {
        match self.doubts.is_empty() {
            true => self.doubts.due.unwrap_or(NEVER),
            false => Instant::default(),
        }
    }

    pub fn take_doubts(&mut self) -> Doubts {
        let mut doubts = std::mem::take(&mut self.doubts);
        doubts.everything |= doubts.retry;
        doubts
    }

    /// For an audit that has left something undone.
    pub fn repeat_audit(&mut self, time: Instant) {
        self.doubts.retry = true;
        self.plan_audit(time);
    }

    pub(super) fn doubt_everything(&mut self) {
        self.doubts.everything = true;
        sidewire_engine::service::nudge();
    }

    /// Has the service thread audit the sockets at `time` or before.
    pub fn plan_audit(&mut self, time: Instant) {
        if self.doubts.due.is_none_or(|due| time < due) {
            self.doubts.due = Some(time);
            sidewire_engine::service::nudge();
        }
    }
}
