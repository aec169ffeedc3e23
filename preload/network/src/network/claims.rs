//! The ports and flows that we own, kept steered on every link as the host changes.

use std::mem;
use std::net::{IpAddr, SocketAddr};

use libc::{SKF_AD_IFINDEX, sock_filter};
use sidewire_control::{Reason, log};
use sidewire_drivers::{DeviceError, Flow, FlowId, Protocol};
use sidewire_engine::Holder;
use sidewire_stack::Binding;
use sidewire_sys::address;
use sidewire_sys::filter::{DISCARD, ancillary, only_if, only_to};

use super::Network;

/// The traffic of one socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub protocol: Protocol,
    pub binding: Binding,
    pub remote: Option<SocketAddr>,
}

impl Claim {
    /// A TCP port of one address, or one connection of it.
    pub fn tcp(local: SocketAddr, remote: Option<SocketAddr>) -> Self {
        let binding = Binding {
            address: local,
            v6_only: false,
            interface: None,
        };
        Self {
            protocol: Protocol::Tcp,
            binding,
            remote,
        }
    }

    pub fn covers(&self, address: IpAddr) -> bool {
        let covered = match self.binding.address.ip() {
            bound if !bound.is_unspecified() => bound == address,
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.binding.v6_only,
        };
        covered && address::is_routable(address)
    }

    fn is_wildcard(&self) -> bool {
        self.binding.address.ip().is_unspecified()
    }

    fn applies_on(&self, interface: u32) -> bool {
        self.binding.interface.is_none_or(|only| only == interface)
    }
}

pub(super) struct Steered {
    claim: Claim,
    /// The only interfaces to steer it on, where the firewall has a say.
    entrances: Option<Vec<u32>>,
    rules: Vec<Rule>,
    marked: bool,
    /// The number of the engine whose queues get its frames.
    engine_number: usize,
}

impl Steered {
    pub(super) fn port(&self) -> u16 {
        self.claim.binding.address.port()
    }

    pub(super) fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    pub(super) fn discarding_filter(&self) -> Vec<sock_filter> {
        let discard = |rule: &Rule| {
            let by_address = only_to(rule.flow.local_address, vec![DISCARD]);
            only_if(ancillary(SKF_AD_IFINDEX), rule.interface, by_address)
        };
        self.rules.iter().flat_map(discard).collect()
    }

    pub(super) fn is_on(&self, interface: u32) -> bool {
        self.rules.iter().any(|rule| rule.interface == interface)
    }
}

/// The rules that a claim had before it was steered to another engine.
#[must_use]
#[derive(Default)]
pub struct OldRules(Vec<Rule>);

struct Rule {
    interface: u32,
    flow: Flow,
    id: FlowId,
}

impl Network {
    /// Opens the links that the claim needs, and takes its traffic from the kernel.
    pub fn claim(&mut self, engine: &mut dyn Holder, claim: Claim) -> Result<usize, Reason> {
        self.claim_on(engine, claim, None)
    }

    /// The same, on these interfaces only.
    pub fn claim_on(
        &mut self,
        engine: &mut dyn Holder,
        claim: Claim,
        entrances: Option<Vec<u32>>,
    ) -> Result<usize, Reason> {
        if claim.protocol == Protocol::Tcp {
            self.check_bindable(claim.binding.address.port())?;
        }
        self.open_links_for(engine, &claim)?;
        self.add_claim(engine, claim, entrances, 0)
    }

    pub(super) fn add_claim(
        &mut self,
        engine: &mut dyn Holder,
        claim: Claim,
        entrances: Option<Vec<u32>>,
        engine_number: usize,
    ) -> Result<usize, Reason> {
        let rules = Vec::new();
        let id = self.claims.insert(Steered {
            claim,
            entrances,
            rules,
            marked: false,
            engine_number,
        });
        let reason = match self.steer(engine, id) {
            Ok(()) if !self.claims[id].rules.is_empty() => return Ok(id),
            Ok(()) => Reason::NoAddress,
            Err(error) => Reason::Steering(error),
        };
        self.release(engine, id);
        Err(reason)
    }

    /// Whether this very connection is claimed. Visits every claim.
    pub(super) fn claims_connection(&self, local: SocketAddr, remote: SocketAddr) -> bool {
        let claim = Claim::tcp(local, Some(remote));
        self.claims.iter().any(|(_, it)| it.claim == claim)
    }

    /// Whether some rule takes the flow's frames. Visits every claim.
    pub(super) fn steers(&self, flow: &Flow) -> bool {
        let mut rules = self.claims.iter().flat_map(|(_, it)| &it.rules);
        rules.any(|rule| {
            rule.flow == *flow
                || rule.flow
                    == Flow {
                        remote: None,
                        ..*flow
                    }
        })
    }

    /// Keeps other processes' listeners from steering the claim's port while it lasts.
    pub fn mark_port(&mut self, id: usize) {
        self.claims[id].marked = true;
        self.markers
            .add(self.claims[id].claim.binding.address.port());
    }

    fn unmark_port(&mut self, id: usize) {
        let steered = &mut self.claims[id];
        if mem::take(&mut steered.marked) {
            self.markers.remove(steered.claim.binding.address.port());
        }
    }

    pub(super) fn confine_claim(
        &mut self,
        engine: &mut dyn Holder,
        id: usize,
        entrances: Vec<u32>,
    ) -> Result<(), Reason> {
        if self.claims[id].entrances.as_ref() == Some(&entrances) {
            return Ok(());
        }
        self.claims[id].entrances = Some(entrances);
        self.steer(engine, id).map_err(Reason::Steering)
    }

    /// Steers the claim to another engine too, and adds its rules so far to `old`.
    pub(super) fn redirect(
        &mut self,
        engine: &mut dyn Holder,
        id: usize,
        engine_number: usize,
        old: &mut OldRules,
    ) -> Result<(), Reason> {
        self.claims[id].engine_number = engine_number;
        old.0.append(&mut self.claims[id].rules);
        self.steer(engine, id).map_err(Reason::Steering)
    }

    pub fn release_old(&mut self, engine: &mut dyn Holder, OldRules(rules): OldRules) {
        if !rules.is_empty() {
            engine.lend(|| rules.into_iter().for_each(|rule| self.remove_rule(rule)));
        }
    }

    pub(super) fn release(&mut self, engine: &mut dyn Holder, id: usize) {
        self.unmark_port(id);
        let rules = self.claims.remove(id).rules;
        self.release_old(engine, OldRules(rules));
    }

    /// Succeeds if any interface that the claim covers has a link.
    pub fn open_links_for(&mut self, engine: &mut dyn Holder, claim: &Claim) -> Result<(), Reason> {
        match (
            address::specified(claim.binding.address.ip()),
            claim.binding.interface,
        ) {
            (Some(group), Some(index)) if group.is_multicast() => {
                return self.link(engine, index).map(drop);
            }
            (Some(address), _) => return self.open_link_of(engine, address),
            (None, _) => {}
        }
        let covered: Vec<u32> = (self.routing.interfaces.iter())
            .filter(|interface| interface.up && claim.applies_on(interface.index))
            .filter(|interface| {
                interface
                    .addresses
                    .iter()
                    .any(|&address| claim.covers(address))
            })
            .map(|interface| interface.index)
            .filter(|&index| self.usable_interface(index).is_ok())
            .collect();
        let outcomes = covered
            .into_iter()
            .map(|index| self.link(engine, index).map(drop));
        let outcome = outcomes.reduce(Result::or);
        outcome.unwrap_or_else(|| Err(self.unavailability().unwrap_or(Reason::NoAddress)))
    }

    /// Opens links on the interfaces that claims have come to cover.
    pub(super) fn open_claimed_links(&mut self, engine: &mut dyn Holder) {
        let claims = self.claims.iter().map(|(_, steered)| steered.claim);
        for claim in claims.collect::<Vec<_>>() {
            let _ = self.open_links_for(engine, &claim);
        }
    }

    /// Brings every claim's rules into line with the links and the host's addresses.
    pub(super) fn resteer(&mut self, engine: &mut dyn Holder) {
        let ids: Vec<usize> = self.claims.iter().map(|(id, _)| id).collect();
        let outcomes = ids.into_iter().map(|id| self.steer(engine, id));
        if let Some(Err(error)) = outcomes.reduce(Result::and) {
            log::say(format_args!(
                "the kernel gets some accelerated flows: {error}"
            ));
        }
    }

    pub(super) fn forget_rules(&mut self, interface: u32) {
        for (_, steered) in &mut self.claims {
            steered.rules.retain(|rule| rule.interface != interface);
        }
    }

    fn steer(&mut self, engine: &mut dyn Holder, id: usize) -> Result<(), DeviceError> {
        let (mut missing, mut stale) = (self.flows_of(&self.claims[id].claim), OldRules::default());
        if let Some(entrances) = &self.claims[id].entrances {
            missing.retain(|&(link, _)| entrances.contains(&self.links[link].interface().index));
        }
        for rule in mem::take(&mut self.claims[id].rules) {
            let is_rule = |&(link, flow): &(usize, Flow)| {
                self.links[link].interface().index == rule.interface && flow == rule.flow
            };
            match missing.iter().position(is_rule) {
                Some(position) => {
                    missing.swap_remove(position);
                    self.claims[id].rules.push(rule);
                }
                None => stale.0.push(rule),
            }
        }
        self.release_old(engine, stale);
        if missing.is_empty() {
            return Ok(());
        }
        for (_, flow) in &missing {
            // A group is subscribed to first. Other datagrams that we get already may be another
            // socket's, and must not fall behind those in its kernel half.
            if flow.protocol == Protocol::Tcp
                || !flow.local_address.is_multicast() && !self.steers(flow)
            {
                engine.park(*flow);
            }
        }
        engine.lend(|| self.add_rules(id, missing))
    }

    fn add_rules(&mut self, id: usize, flows: Vec<(usize, Flow)>) -> Result<(), DeviceError> {
        for (link, flow) in flows {
            let link = &mut self.links[link];
            let rule = Rule {
                interface: link.interface().index,
                flow,
                id: link.steer(&flow, self.claims[id].engine_number)?,
            };
            self.claims[id].rules.push(rule);
        }
        Ok(())
    }

    /// Linux takes a packet for any of the host's addresses on any interface, so each address is
    /// steered on every link.
    fn flows_of(&self, claim: &Claim) -> Vec<(usize, Flow)> {
        let mut addresses: Vec<IpAddr> = (self.routing.interfaces.iter())
            .filter(|owner| !claim.is_wildcard() || self.position_of(owner.index).is_some())
            .flat_map(|owner| owner.addresses.iter().copied())
            .filter(|&address| claim.covers(address))
            .chain(Some(claim.binding.address.ip()).filter(IpAddr::is_multicast))
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        let flow = |local_address| Flow {
            protocol: claim.protocol,
            local_address,
            local_port: claim.binding.address.port(),
            remote: claim.remote,
        };
        (0..self.links.len())
            .filter(|&link| claim.applies_on(self.links[link].interface().index))
            .flat_map(|link| addresses.iter().map(move |&address| (link, flow(address))))
            .collect()
    }

    fn remove_rule(&mut self, rule: Rule) {
        if let Some(position) = self.position_of(rule.interface) {
            self.links[position].release(rule.id);
        }
    }
}
