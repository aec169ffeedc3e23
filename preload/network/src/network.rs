//! The [`Network`] itself. Each module below adds one concern to it. A method's `engine` is always
//! the process's first engine, which has a queue on every device.

mod audit;
mod changes;
mod claims;
mod description;
mod detours;
mod devices;
mod doubts;
mod endpoints;
mod failures;
mod firewall;
mod groups;
mod guarding;
mod last_acks;
mod leases;
mod link;
mod metrics;
mod occupancy;
mod orphans;
mod passes;
mod ports;
mod queues;
mod senders;
mod stop;
mod strays;
mod sysctl;
mod time_wait;
mod unsteerable;

use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rustix::io::Errno;
use sidewire_control::{Reason, Unavailable};
use sidewire_drivers::{DeviceError, OpenError};
use sidewire_engine::{Engine, Holder, Incidents, Links, RawSender, Routing, namespace_of};
use sidewire_guardian::{Guardian, Store};
use sidewire_host::{Host, Interface, Selectors};
use sidewire_sys::{kernel, namespace};
use slab::Slab;
use slotmap::{DefaultKey, SlotMap};

pub use changes::Changes;
pub use claims::{Claim, OldRules};
pub use devices::check_descriptors;
pub use doubts::Doubts;
pub use firewall::FIREWALL_POLL_INTERVAL;
pub use leases::Lease;
pub use occupancy::has_other_udp_socket;
pub use orphans::Answer;
pub use passes::{Pass, check_plain};
pub use ports::reserve_any_port;
pub use senders::Place;

use crate::icmp::IcmpErrors;
use crate::markers::Markers;
use crate::reasons::Reasons;

/// What the network needs of the layers above it.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Starts the service thread, unless it is running. No device stays open without it.
    pub start_service: fn() -> Result<(), Errno>,
    /// Whether buffers may grow by so many bytes.
    pub has_room: fn(usize) -> bool,
    /// See [`sidewire_stack::Config::set_apart`].
    pub set_apart: fn(bool),
}

#[derive(Default)]
pub struct Network {
    hooks: Option<Hooks>,
    /// Opened for the first socket that may be accelerated.
    host: Option<Host>,
    /// The original of each engine's copy.
    routing: Routing,
    /// The routing rules look at users.
    routes_by_user: bool,
    firewall: firewall::Firewall,
    udp_timeouts: passes::UdpTimeouts,
    detours: detours::Detours,
    unsteerable: unsteerable::Unsteerable,
    doubts: Doubts,
    links: Vec<link::Link>,
    /// Interfaces that gave us no device. They are tried again when the host's links change.
    refused: HashMap<u32, Reason>,
    /// Opened with the first link.
    raw: Option<(Arc<RawSender>, IcmpErrors)>,
    guardian: Option<Guardian>,
    /// Made for the first guardian, and kept for any later one.
    store: Option<&'static Store>,
    claims: Slab<claims::Steered>,
    /// By token.
    endpoints: SlotMap<DefaultKey, endpoints::Endpoint>,
    last_acks: last_acks::LastAcks,
    markers: Markers,
    pools: HashMap<IpAddr, ports::Pool>,
    senders: senders::Senders,
    strays: strays::Strays,
    tuned: metrics::TunedRoutes,
    sysctls: sysctl::Sysctls,
    changes: Changes,
    second_look: Option<changes::SecondLook>,
    failures: failures::Failures,
    incidents: Incidents,
    reasons: Reasons,
    has_dropped_privileges: bool,
    has_tcp: bool,
}

fn too_few_descriptors(errno: Errno) -> Unavailable {
    let call = "finding descriptors for a device";
    OpenError::from(DeviceError { call, errno }).into()
}

/// Repair mode and flow rules need both.
pub fn is_permitted() -> bool {
    let capabilities = sidewire_host::capabilities();
    capabilities.net_admin && capabilities.net_raw
}

impl Network {
    pub fn new(hooks: Hooks) -> Self {
        Self {
            hooks: Some(hooks),
            ..Self::default()
        }
    }

    /// Starts again with nothing open, and gives what it had.
    pub fn reset(&mut self) -> Self {
        let new = Self {
            hooks: self.hooks,
            reasons: mem::take(&mut self.reasons),
            has_dropped_privileges: self.has_dropped_privileges,
            ..Self::default()
        };
        mem::replace(self, new)
    }

    /// Closes everything, in a process that may open it again.
    pub fn close(&mut self) {
        self.store = self.reset().store;
    }

    pub fn note_dropped_privileges(&mut self) {
        self.has_dropped_privileges = true;
    }

    /// For after the last move.
    pub fn demote_guardian(&self) {
        self.guardian.iter().for_each(Guardian::demote);
    }

    /// Gets ready to accelerate the kernel socket `fd`, with the host's tables up to date.
    pub fn join(&mut self, engine: &mut dyn Holder, fd: RawFd) -> Result<(), Reason> {
        self.check_privileges()?;
        let namespace = namespace_of(fd)?;
        if self.host.is_none() || self.routing.namespace != namespace && self.is_unused() {
            self.open(engine)?;
        }
        self.follow_changes(engine);
        if self.routing.namespace != namespace {
            return Err(Reason::Namespace);
        } else if self.routing.has_ipsec {
            return Err(Reason::Ipsec);
        }
        self.check_owner(fd)?;
        let checked = self.check_firewall();
        self.publish_routing(engine);
        checked.and_then(|()| self.check_priority(fd))
    }

    /// A socket that is bound to a group is in the stack before any device is open.
    pub fn is_unused(&self) -> bool {
        self.raw.is_none() && self.endpoints.is_empty()
    }

    pub fn check_privileges(&self) -> Result<(), Reason> {
        let has_lost_them = self.has_dropped_privileges && !is_permitted();
        (!has_lost_them).then_some(()).ok_or(Reason::NotPermitted)
    }

    fn open(&mut self, engine: &mut Engine) -> Result<(), Unavailable> {
        let explain = |errno| match errno {
            Errno::MFILE | Errno::NFILE => too_few_descriptors(errno),
            _ => Unavailable::Tables(errno),
        };
        let host = Host::open().map_err(explain)?;
        let links = Links::new(Host::without_changes().map_err(explain)?);
        let interfaces = host.interfaces().map_err(Unavailable::Tables)?;
        let ipsec = host.has_ipsec_policies();
        // The sysctls, which are read next, would need a descriptor too.
        if let Err(errno @ (Errno::MFILE | Errno::NFILE)) = ipsec {
            return Err(too_few_descriptors(errno));
        }
        self.routing = Routing {
            namespace: namespace::of(host.changes_descriptor().as_raw_fd()).map_err(explain)?,
            interfaces: interfaces.into(),
            ..Routing::default()
        };
        self.revise_policy(ipsec, host.routing_selectors());
        self.host = Some(host);
        self.firewall = firewall::Firewall::default();
        self.refused.clear();
        engine.links = links;
        self.start_stack(engine);
        Ok(())
    }

    /// Where the kernel cannot be asked, as without a free descriptor, the last answer stands.
    fn revise_policy(&mut self, ipsec: Result<bool, Errno>, selectors: Result<Selectors, Errno>) {
        self.routing.has_ipsec = ipsec.unwrap_or(self.routing.has_ipsec);
        if let Ok(Selectors { ports, user }) = selectors {
            (self.routing.by_port, self.routes_by_user) = (ports, user);
        }
    }

    fn interface(&self, index: u32) -> Option<&Interface> {
        self.routing.interface(index)
    }

    fn owner_of(&self, address: IpAddr) -> Option<&Interface> {
        let mut interfaces = self.routing.interfaces.iter();
        interfaces.find(|interface| interface.addresses.contains(&address))
    }

    pub fn is_ours(&self, address: IpAddr) -> bool {
        self.owner_of(address).is_some()
    }

    /// Fails if routes depend on the user and `fd` is another's: the path cache has only one user's.
    pub fn check_owner(&self, fd: RawFd) -> Result<(), Reason> {
        let host = self.host.as_ref().filter(|_| self.routes_by_user);
        match host.map(Host::user) {
            Some(user) if kernel::socket_owner(fd).is_none_or(|owner| owner.0 != user) => {
                Err(Reason::OtherUser(user))
            }
            _ => Ok(()),
        }
    }

    /// Why the kernel has to open every connection, if it has.
    pub fn obstacle_to_handshakes(&self) -> Option<Reason> {
        let by_port = self.routing.by_port.then_some(Reason::PortRules);
        let unsteerable = (self.unsteerable.has_tcp_ports()).then_some(Reason::UnsteerableSegments);
        (self.screens().then_some(Reason::Screened).or(by_port)).or(unsteerable)
    }

    pub fn incidents(&mut self) -> &mut Incidents {
        &mut self.incidents
    }

    pub fn reasons(&self) -> &Reasons {
        &self.reasons
    }

    pub fn reasons_mut(&mut self) -> &mut Reasons {
        &mut self.reasons
    }

    /// Keeps, for the log and for `sidewire stat`, why a descriptor's traffic is the kernel's.
    #[cold]
    pub fn record_reason(&mut self, fd: RawFd, reason: &Reason) {
        tracing::info!("descriptor {fd} is not accelerated: {reason}");
        self.incidents.note_reason(reason);
        self.reasons.record(fd, reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_not_forgotten_when_the_kernel_cannot_be_asked() {
        let mut network = Network::default();
        let mut revise = |ipsec, ports: Result<bool, Errno>| {
            network.revise_policy(ipsec, ports.map(|ports| Selectors { ports, user: false }));
            (network.routing.has_ipsec, network.routing.by_port)
        };
        revise(Ok(true), Ok(true));
        assert_eq!(revise(Err(Errno::MFILE), Err(Errno::NOBUFS)), (true, true));
        assert_eq!(revise(Ok(false), Err(Errno::NOBUFS)), (false, true));
        assert_eq!(revise(Err(Errno::PERM), Ok(false)), (false, false));
    }
}
