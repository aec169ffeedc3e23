//! The unicast that a UDP socket receives, and all that it sends, where flows are screened. The
//! kernel carries each flow's first datagram in each direction, and we take the rest if we may.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::net::{IpAddr, SocketAddr};

use sidewire_control::{Reason, view};
use sidewire_drivers::Protocol;
use sidewire_engine::{Limit, clock};
use sidewire_host::firewall::{self, Objection, Transport};
use sidewire_network::{Claim, Doubts, Lease, Network, Pass};
use sidewire_stack::{Datagram, Instant, Route};

use super::sighting::Sightings;
use super::{Manager, Socket, State};
use crate::socket::kernel_half::queued_memory;

/// The most flows that one socket steers. Each takes a flow rule.
const MOST_STEERED: usize = 64;
/// The most flows that one socket keeps track of, whichever half carries them.
const MOST_FLOWS: usize = 1024;

/// Our end and the peer's.
type Ends = (SocketAddr, SocketAddr);

#[derive(Default)]
pub(crate) struct Flows {
    /// Whether flows were screened when the socket last claimed its traffic.
    is_screened: bool,
    table: HashMap<Ends, Flow>,
    /// The destination and sender of the last datagram, whose flow is known to be active.
    last_heard: Option<(IpAddr, SocketAddr)>,
    sightings: Sightings,
}

struct Flow {
    pass: Pass,
    /// The interface of its last datagram out.
    way_out: Option<u32>,
    /// `None` until the kernel's verdict on that datagram has been asked for.
    sending: Option<Result<(), Reason>>,
    /// `None` until the kernel has delivered a datagram of it.
    receiving: Option<Result<Lease, Reason>>,
    /// It has had a datagram since the last renewal.
    is_active: bool,
}

impl Flow {
    fn lease(&self) -> Option<&Lease> {
        self.receiving.as_ref()?.as_ref().ok()
    }

    fn is_ours(&self) -> bool {
        self.sending == Some(Ok(())) || self.lease().is_some()
    }

    fn refusal(&self) -> Option<&Reason> {
        let sending = self.sending.as_ref().and_then(|it| it.as_ref().err());
        sending.or(self.receiving.as_ref()?.as_ref().err())
    }
}

impl Flows {
    pub(super) fn new(is_screened: bool) -> Self {
        Self {
            is_screened,
            ..Self::default()
        }
    }

    /// When the socket next needs an audit, if it has any flows.
    pub(super) fn next_renewal(&self) -> Option<Instant> {
        self.table.values().map(|it| it.pass.next_renewal()).min()
    }

    /// For a datagram from our half.
    #[inline(always)]
    pub(super) fn note_heard(&mut self, datagram: &Datagram, port: impl FnOnce() -> u16) {
        if !self.table.is_empty() {
            self.mark_active(datagram.destination, port(), datagram.source);
        }
    }

    fn mark_active(&mut self, local: IpAddr, port: u16, remote: SocketAddr) {
        if self.last_heard.replace((local, remote)) != Some((local, remote))
            && let Some(flow) = self.table.get_mut(&((local, port).into(), remote))
        {
            flow.is_active = true;
        }
    }

    pub(super) fn take_leases(&mut self) -> impl Iterator<Item = Lease> + use<> {
        let flows = mem::take(&mut self.table).into_values();
        flows.filter_map(|flow| flow.receiving?.ok())
    }

    /// For a socket that now has this claim. Gives the leases of the flows that it no longer gets.
    pub(super) fn narrow_to(&mut self, claim: &Claim) -> Vec<Lease> {
        let lost = self
            .table
            .iter_mut()
            .filter(|(ends, _)| !takes(claim, **ends));
        lost.filter_map(|(_, flow)| flow.receiving.take()?.ok())
            .collect()
    }

    pub(super) fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.table.values().filter_map(Flow::lease)
    }

    /// Gives what it was before.
    pub(super) fn set_screened(&mut self, is_screened: bool) -> bool {
        mem::replace(&mut self.is_screened, is_screened)
    }

    pub(super) fn sightings(&mut self) -> &mut Sightings {
        &mut self.sightings
    }
}

fn takes(claim: &Claim, (local, remote): Ends) -> bool {
    claim.covers(local.ip())
        && claim.binding.address.port() == local.port()
        && claim.remote.is_none_or(|it| it == remote)
}

/// Whether the flow was refused only for lack of a conntrack entry, which its next datagram may make.
fn awaits_entry<T>(verdict: &Result<T, Reason>) -> bool {
    matches!(verdict, Err(Reason::Firewall(Objection::Untracked)))
}

impl Socket {
    /// The devices that carry a UDP socket's flows, and the flows that the kernel carries in one
    /// direction or both.
    pub(crate) fn describe_flows(
        &self,
        network: &Network,
    ) -> (Vec<view::Via>, Vec<view::KernelFlow>) {
        let (mut via, mut refused) = (Vec::new(), self.refused_senders(network));
        if let State::Datagram(datagram) = &self.state {
            for flow in datagram.flows.table.values() {
                via.extend(
                    flow.lease()
                        .and_then(|it| network.devices_of(it))
                        .unwrap_or_default(),
                );
                let way_out = flow.way_out.filter(|_| flow.sending == Some(Ok(())));
                via.extend(way_out.and_then(|it| network.device_of(it)));
                refused.extend(
                    flow.refusal()
                        .map(|it| view::KernelFlow::of(flow.pass.flow(), it)),
                );
            }
        }
        refused.sort_by_key(|flow| (flow.local, flow.peer));
        (via, refused)
    }
}

impl Manager<'_> {
    /// Takes a flow out of the socket's table, or makes one if there is room for it.
    fn take_flow(&mut self, (local, remote): Ends) -> Option<Flow> {
        let (fd, flows) = (self.socket.file.fd(), &mut self.socket.datagram()?.flows);
        if let Some(known) = flows.table.remove(&(local, remote)) {
            return Some(known);
        } else if flows.table.len() == MOST_FLOWS {
            self.network.incidents().reach(Limit::UdpFlows);
            return None;
        }
        let mut pass = Pass::new(fd, firewall::Flow::new(Transport::Udp, (local, remote)));
        self.network.prolong(&mut pass);
        Some(Flow {
            pass,
            way_out: None,
            sending: None,
            receiving: None,
            is_active: true,
        })
    }

    fn keep_flow(&mut self, flow: Flow) {
        if let Some(datagram) = self.socket.datagram() {
            let ends = (flow.pass.flow().local, flow.pass.flow().remote);
            datagram.flows.table.insert(ends, flow);
        }
    }

    /// Whether we may send a datagram on this route. If not, the kernel is going to.
    pub(super) fn may_send(&mut self, route: &Route, ports: [u16; 2]) -> bool {
        let ends = (
            (route.source, ports[0]).into(),
            (route.destination, ports[1]).into(),
        );
        let way_out = self.engine.links.interface_of(route);
        let Some(mut flow) = self.take_flow(ends) else {
            return false;
        };
        let last = mem::replace(&mut flow.way_out, way_out);
        if last.is_some() && (last != way_out || flow.sending.as_ref().is_none_or(awaits_entry)) {
            flow.sending = Some(Ok(()));
            self.judge_flow(&mut flow);
        }
        flow.is_active = true;
        let is_allowed = flow.sending == Some(Ok(()));
        self.keep_flow(flow);
        is_allowed
    }

    /// For a datagram that the kernel's half has delivered. Says whether its flow was news.
    pub(super) fn hear_flow(&mut self, ends: Ends) -> bool {
        // It may have been queued before the socket was connected to another peer.
        let is_wanted = self
            .socket
            .datagram()
            .is_some_and(|it| takes(&it.claim, ends));
        if !is_wanted || self.socket.unicast_obstacle.is_some() || self.has_long_kernel_queue() {
            return false;
        }
        let Some(mut flow) = self.take_flow(ends) else {
            return false;
        };
        let is_news = flow.receiving.is_none();
        if is_news || flow.receiving.as_ref().is_some_and(awaits_entry) {
            flow.receiving = Some(Err(Objection::Untracked.into()));
            self.judge_flow(&mut flow);
        }
        flow.is_active = true;
        self.keep_flow(flow);
        is_news
    }

    /// Judges each direction that has started. An answer changes what the rules see of both.
    fn judge_flow(&mut self, flow: &mut Flow) {
        let entry = self.network.consult_conntrack(&mut flow.pass);
        if let (Some(sending), Some(way_out)) = (&mut flow.sending, flow.way_out) {
            *sending =
                (entry.clone()).and_then(|()| self.network.judge_departure(&flow.pass, way_out));
            if let Some(datagram) = self.socket.datagram() {
                datagram.forget_last_send();
            }
        }
        if let Some(old) = flow.receiving.take() {
            let way_out = self.network.way_back(flow.pass.flow());
            let entrances = entry.and_then(|()| self.network.entrances(&flow.pass, way_out));
            flow.receiving = Some(self.steer_flow(&flow.pass, old.ok(), entrances));
        }
        if flow.is_ours() && flow.is_active {
            self.network.renew(&mut flow.pass);
        }
    }

    fn steer_flow(
        &mut self,
        pass: &Pass,
        lease: Option<Lease>,
        entrances: Result<Vec<u32>, Reason>,
    ) -> Result<Lease, Reason> {
        if let Some(lease) = lease {
            return match entrances.and_then(|links| {
                self.slowly(|network, engine| network.confine(engine, &lease, links))
            }) {
                Ok(()) => Ok(lease),
                Err(reason) => {
                    self.return_unicast(lease);
                    Err(reason)
                }
            };
        }
        let (entrances, datagram) = (entrances?, self.socket.datagram());
        let datagram = datagram.ok_or(Reason::Unused)?;
        if datagram.flows.leases().count() == MOST_STEERED {
            self.network.incidents().reach(Limit::UdpFlows);
            return Err(Reason::TooManyFlows(MOST_STEERED));
        }
        let mut claim = Claim {
            protocol: Protocol::Udp,
            remote: Some(pass.flow().remote),
            ..datagram.claim
        };
        claim.binding.address = pass.flow().local;
        let overlap = self.begin_unicast_overlap();
        let lease = self.slowly(|network, engine| network.claim_on(engine, claim, Some(entrances)));
        self.end_unicast_overlap(&overlap);
        self.order_after_taking(&overlap);
        lease.map(Lease::Claim)
    }

    /// Gives some of a socket's unicast to its kernel half, behind what ours holds.
    pub(super) fn return_unicast(&mut self, lease: Lease) {
        let overlap = self.begin_unicast_overlap();
        self.end_lease(lease);
        self.end_unicast_overlap(&overlap);
        self.order_after_returning(&overlap);
    }

    /// Whether some of the unicast in our half might be dropped or overtaken, if it were given to the
    /// kernel.
    pub(super) fn has_unreturnable_unicast(&mut self) -> bool {
        let fd = self.socket.file.fd();
        let Some(datagram) = self.socket.datagram() else {
            return false;
        };
        let claim = datagram.claim;
        let (port, mut flows) = (claim.binding.address.port(), HashSet::new());
        self.engine
            .stack
            .sift_datagrams(datagram.id, 0, |unread, _| {
                let ends = ((unread.destination, port).into(), unread.source);
                flows.insert(firewall::Flow::new(Transport::Udp, ends));
                true
            });
        flows.retain(|flow| !flow.local.ip().is_multicast());
        let is_behind = !flows.is_empty() && queued_memory(fd) > 0;
        is_behind
            || !flows.into_iter().all(|flow| {
                takes(&claim, (flow.local, flow.remote))
                    && (!self.network.screens()
                        || self.network.passes_loopback(Pass::new(fd, flow)))
            })
    }

    pub(crate) fn audit_datagram_socket(&mut self, doubts: &Doubts) {
        let Some(datagram) = self.socket.datagram() else {
            return;
        };
        if datagram.flows.is_screened != self.network.screens() {
            let claim = datagram.claim;
            return self.move_datagram_socket(claim);
        }
        datagram.flows.sightings = Sightings::default();
        let now = clock::now();
        let mut due = Vec::new();
        for (&ends, flow) in &datagram.flows.table {
            match flow.pass.next_renewal() <= now || doubts.cover(flow.pass.flow()) {
                true => due.push(ends),
                false => self.network.plan_audit(flow.pass.next_renewal()),
            }
        }
        if !due.is_empty() {
            // The short ways note no activity, so the next datagrams take the general ones.
            datagram.forget_last_send();
            self.engine.stack.forget_recent_datagrams();
            let port = datagram.claim.binding.address.port();
            self.engine
                .stack
                .sift_datagrams(datagram.id, 0, |unread, _| {
                    datagram.flows.note_heard(unread, || port);
                    true
                });
            datagram.flows.last_heard = None;
        }
        due.into_iter().for_each(|ends| self.audit_flow(ends));
    }

    /// An idle flow is forgotten as its entry lapses, so that the rules judge its next datagram.
    fn audit_flow(&mut self, ends: Ends) {
        let Some(mut flow) = self.take_flow(ends) else {
            return;
        };
        self.judge_flow(&mut flow);
        let datagram = self.socket.datagram();
        let has_room = datagram.is_some_and(|it| it.flows.table.len() + 1 < MOST_STEERED);
        let is_free_to_keep = flow.is_ours() && !flow.pass.is_tracked() && has_room;
        let now = clock::now();
        if mem::take(&mut flow.is_active) || is_free_to_keep {
            if !flow.is_ours() || is_free_to_keep {
                self.network.prolong(&mut flow.pass);
            }
        } else if let Some(end) = flow.pass.let_run_out(now) {
            self.network.plan_audit(end);
        } else {
            if let Some(Ok(lease)) = flow.receiving {
                self.return_unicast(lease);
            }
            return;
        }
        self.keep_flow(flow);
    }
}
