//! The ports and flows that we own, kept steered on every link as the host changes.

use std::mem;
use std::net::{IpAddr, SocketAddr};

use libc::{SKF_AD_IFINDEX, sock_filter};
use sidewire_control::Reason;
use sidewire_drivers::{DeviceError, Flow, FlowId, Protocol};
use sidewire_stack::{Binding, Token};
use sidewire_sys::address;
use sidewire_sys::filter::{DISCARD, KEEP, ancillary, only_if, only_to};

use super::Network;
use super::ports::Port;
use crate::{log, start};

/// The traffic of one socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub(crate) protocol: Protocol,
    pub(crate) binding: Binding,
    pub(crate) remote: Option<SocketAddr>,
}

impl Claim {
    /// A TCP port of one address, or one connection of it.
    pub(crate) fn tcp(local: SocketAddr, remote: Option<SocketAddr>) -> Self {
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

    pub(crate) fn covers(&self, address: IpAddr) -> bool {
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

/// What brings an endpoint its frames.
pub(crate) enum Lease {
    /// Nothing: they all go to the kernel.
    None,
    Claim(usize),
    Port(Port),
    /// The claim of the listener that accepted it.
    Accepted {
        listener: Token,
        local: SocketAddr,
        remote: SocketAddr,
    },
}

pub(super) struct Steered {
    claim: Claim,
    /// The only interfaces to steer it on, where the firewall has a say.
    entrances: Option<Vec<u32>>,
    rules: Vec<Rule>,
    marked: bool,
}

impl Steered {
    pub(super) fn is_on(&self, interface: u32) -> bool {
        self.rules.iter().any(|rule| rule.interface == interface)
    }
}

struct Rule {
    interface: u32,
    flow: Flow,
    id: FlowId,
}

impl Network {
    /// Opens the links that the claim needs, and takes its traffic from the kernel.
    pub(crate) fn claim(&mut self, claim: Claim) -> Result<usize, Reason> {
        self.claim_on(claim, None)
    }

    /// The same, on these interfaces only.
    pub(crate) fn claim_on(
        &mut self,
        claim: Claim,
        entrances: Option<Vec<u32>>,
    ) -> Result<usize, Reason> {
        self.open_links_for(&claim)?;
        let rules = Vec::new();
        let id = self.claims.insert(Steered {
            claim,
            entrances,
            rules,
            marked: false,
        });
        let reason = match self.steer(id) {
            Ok(()) if !self.claims[id].rules.is_empty() => return Ok(id),
            Ok(()) => Reason::NoAddress,
            Err(error) => Reason::Steering(error),
        };
        self.release(id);
        Err(reason)
    }

    /// Claims one connection. If it was `accepted`, a listener may come to want its port.
    pub(crate) fn claim_connection(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
        accepted: bool,
    ) -> Result<Lease, Reason> {
        let id = self.claim(Claim::tcp(local, Some(remote)))?;
        if accepted {
            self.mark_port(id);
        }
        Ok(Lease::Claim(id))
    }

    /// Visits every claim.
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

    pub(crate) fn port_of(&self, lease: &Lease) -> Option<u16> {
        match *lease {
            Lease::Claim(id) => Some(self.claims[id].claim.binding.address.port()),
            _ => None,
        }
    }

    /// For a socket on the lease's port: discards what has got past the flow rules.
    pub(crate) fn filter_like(&self, lease: &Lease) -> Vec<sock_filter> {
        let rules = match *lease {
            Lease::Claim(id) => &self.claims[id].rules[..],
            _ => &[],
        };
        let discard = |rule: &Rule| {
            let by_address = only_to(rule.flow.local_address, vec![DISCARD]);
            only_if(ancillary(SKF_AD_IFINDEX), rule.interface, by_address)
        };
        rules.iter().flat_map(discard).chain([KEEP]).collect()
    }

    /// Keeps other processes' listeners from steering the claim's port while it lasts.
    pub(crate) fn mark_port(&mut self, id: usize) {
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

    /// Changes the interfaces on which a flow is steered.
    pub(crate) fn confine(&mut self, lease: &Lease, entrances: Vec<u32>) -> Result<(), Reason> {
        match *lease {
            Lease::Claim(id) if self.claims[id].entrances.as_ref() != Some(&entrances) => {
                self.claims[id].entrances = Some(entrances);
                self.steer(id).map_err(Reason::Steering)
            }
            _ => Ok(()),
        }
    }

    /// False once its interface has lost its device.
    pub(crate) fn is_steered(&self, lease: &Lease) -> bool {
        matches!(lease, Lease::Claim(id) if !self.claims[*id].rules.is_empty())
    }

    pub(crate) fn end_lease(&mut self, lease: Lease) {
        match lease {
            Lease::Claim(id) => self.release(id),
            Lease::Port(port) => self.return_port(port),
            Lease::None | Lease::Accepted { .. } => {}
        }
    }

    /// Ends a lease whose traffic goes on in the kernel, so that its port cannot be used again.
    pub(crate) fn retire_lease(&mut self, lease: Lease) {
        match lease {
            Lease::Port(port) => self.retire_port(port),
            lease => self.end_lease(lease),
        }
    }

    pub(super) fn release(&mut self, id: usize) {
        self.unmark_port(id);
        let rules = self.claims.remove(id).rules;
        rules.into_iter().for_each(|rule| self.remove_rule(rule));
    }

    /// Succeeds if any interface that the claim covers has a link.
    pub(crate) fn open_links_for(&mut self, claim: &Claim) -> Result<(), Reason> {
        match (
            address::specified(claim.binding.address.ip()),
            claim.binding.interface,
        ) {
            (Some(group), Some(index)) if group.is_multicast() => {
                return self.link(index).map(drop);
            }
            (Some(address), _) => return self.open_link_of(address),
            (None, _) => {}
        }
        let covered: Vec<u32> = (self.interfaces.iter())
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
        let outcomes = covered.into_iter().map(|index| self.link(index).map(drop));
        let outcome = outcomes.reduce(Result::or);
        outcome.unwrap_or_else(|| Err(self.unavailability().unwrap_or(Reason::NoAddress)))
    }

    /// Opens links on the interfaces that claims have come to cover.
    pub(super) fn open_claimed_links(&mut self) {
        let claims = self.claims.iter().map(|(_, steered)| steered.claim);
        for claim in claims.collect::<Vec<_>>() {
            let _ = self.open_links_for(&claim);
        }
    }

    /// Brings every claim's rules into line with the links and the host's addresses.
    pub(super) fn resteer(&mut self) {
        let ids: Vec<usize> = self.claims.iter().map(|(id, _)| id).collect();
        let outcomes = ids.into_iter().map(|id| self.steer(id));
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

    fn steer(&mut self, id: usize) -> Result<(), DeviceError> {
        let mut missing = self.flows_of(&self.claims[id].claim);
        if let Some(entrances) = &self.claims[id].entrances {
            missing.retain(|&(link, _)| entrances.contains(&self.links[link].interface.index));
        }
        for rule in mem::take(&mut self.claims[id].rules) {
            let is_rule = |&(link, flow): &(usize, Flow)| {
                self.links[link].interface.index == rule.interface && flow == rule.flow
            };
            match missing.iter().position(is_rule) {
                Some(position) => {
                    missing.swap_remove(position);
                    self.claims[id].rules.push(rule);
                }
                None => self.remove_rule(rule),
            }
        }
        for (link, flow) in missing {
            let link = &mut self.links[link];
            let exclusive =
                flow.local_address.is_multicast() && start::settings().exclusive_multicast();
            let rule = Rule {
                interface: link.interface.index,
                flow,
                id: match exclusive {
                    true => link.driver.steer_exclusively(&flow)?,
                    false => link.driver.steer(&flow)?,
                },
            };
            self.claims[id].rules.push(rule);
        }
        Ok(())
    }

    /// Linux takes a packet for any of the host's addresses on any interface, so each address is
    /// steered on every link.
    fn flows_of(&self, claim: &Claim) -> Vec<(usize, Flow)> {
        let mut addresses: Vec<IpAddr> = (self.interfaces.iter())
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
            .filter(|&link| claim.applies_on(self.links[link].interface.index))
            .flat_map(|link| addresses.iter().map(move |&address| (link, flow(address))))
            .collect()
    }

    fn remove_rule(&mut self, rule: Rule) {
        if let Some(position) = self.position_of(rule.interface) {
            self.links[position].driver.release(rule.id);
        }
    }
}
