//! Our side of the host's network: the devices that we have open, the flows that we have taken
//! from the kernel, and the way to each destination.

mod changes;
mod claims;
mod description;
mod detours;
mod doorbell;
mod doubts;
mod firewall;
mod groups;
mod incidents;
mod last_acks;
mod links;
mod lookout;
mod markers;
mod metrics;
mod mirror;
mod passes;
mod paths;
mod ports;
mod raw;
mod stamping;
mod sysctl;
mod unsteerable;
mod wire;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rustix::io::Errno;
use sidewire_control::view::Capture;
use sidewire_control::{Reason, Unavailable};
use sidewire_drivers::{DeviceError, OpenError};
use sidewire_guardian::{Guarded, Guardian};
use sidewire_host::{Host, Interface, Selectors};
use sidewire_sys::kernel;
use slab::Slab;

use crate::runtime::Runtime;

pub(crate) use claims::{Claim, Lease};
pub(crate) use doubts::Doubts;
pub(crate) use incidents::Limit;
pub(crate) use last_acks::Closed;
pub(crate) use links::{Received, check_descriptors};
pub(crate) use mirror::HOSTS;
pub(crate) use passes::{Pass, flow_of};
pub(crate) use paths::connection_query;
pub(crate) use ports::reserve_any_port;
pub(crate) use raw::Reinjection;
pub(crate) use stamping::Copier;

const SO_NETNS_COOKIE: i32 = 71;

#[derive(Default)]
pub(crate) struct Network {
    /// Opened for the first socket that may be accelerated.
    host: Option<Host>,
    namespace: u64,
    interfaces: Vec<Interface>,
    policy: Policy,
    firewall: firewall::Firewall,
    udp_timeouts: passes::UdpTimeouts,
    detours: detours::Detours,
    unsteerable: unsteerable::Unsteerable,
    pub(crate) doubts: Doubts,
    pub(crate) doorbell: doorbell::Doorbell,
    pub(crate) lookout: lookout::Lookout,
    links: Vec<links::Link>,
    /// Interfaces that gave us no device. They are tried again when the host's links change.
    refused: HashMap<u32, Reason>,
    /// Opened with the first link.
    raw: Option<raw::RawSockets>,
    guardian: Option<Guardian>,
    claims: Slab<claims::Steered>,
    last_acks: last_acks::LastAcks,
    pub(crate) markers: markers::Markers,
    pools: HashMap<IpAddr, ports::Pool>,
    paths: paths::Paths,
    tuned: metrics::TunedRoutes,
    pub(crate) incidents: incidents::Incidents,
    /// Set while `sidewire dump` runs.
    pub(crate) capture: Option<Arc<Capture>>,
    groups: groups::Groups,
    /// Some link has frames to flush.
    unflushed: bool,
    stamping: stamping::Stamping,
    /// Something in `news` awaits the runtime.
    has_news: bool,
    news: changes::News,
    /// Counts ICMP errors, any of which may have left an error on a kernel socket.
    pub(crate) icmp_errors: u64,
    pub(crate) sysctls: sysctl::Sysctls,
    pub(crate) default_ttl: u8,
    pub(crate) default_hop_limit: u8,
}

fn namespace_of(socket: RawFd) -> u64 {
    u64::from_ne_bytes(kernel::option_bytes(
        socket,
        libc::SOL_SOCKET,
        SO_NETNS_COOKIE,
    ))
}

fn too_few_descriptors(errno: Errno) -> Unavailable {
    let call = "finding descriptors for a device";
    OpenError::from(DeviceError { call, errno }).into()
}

/// What the host's routing depends on, beyond its routes.
#[derive(Clone, Copy, Default)]
struct Policy {
    ipsec: bool,
    selectors: Selectors,
}

impl Policy {
    /// Where the kernel cannot be asked, as without a free descriptor, the last answer stands.
    fn revise(&mut self, ipsec: Result<bool, Errno>, selectors: Result<Selectors, Errno>) {
        self.ipsec = ipsec.unwrap_or(self.ipsec);
        self.selectors = selectors.unwrap_or(self.selectors);
    }

    fn check(self) -> Result<(), Reason> {
        if self.ipsec {
            Err(Reason::Ipsec)
        } else {
            Ok(())
        }
    }
}

impl Runtime {
    /// Gets ready to accelerate the kernel socket `fd`, with the host's tables up to date.
    pub(crate) fn join_network(&mut self, fd: RawFd) -> Result<(), Reason> {
        if self.sharing.privileges_dropped
            && (self.service.is_losing_privileges() || !crate::hand_over::is_permitted())
        {
            return Err(Reason::NotPermitted);
        }
        self.check_calls_are_seen(fd)?;
        self.check_memory()?;
        let namespace = namespace_of(fd);
        let network = &mut self.network;
        // A socket that is bound to a group is in the stack before any device is open.
        let is_unused = network.raw.is_none() && self.endpoints.is_empty();
        if network.host.is_none() || network.namespace != namespace && is_unused {
            network.open()?;
            self.start_stack();
        }
        self.follow_changes();
        if self.network.namespace != namespace {
            return Err(Reason::Namespace);
        }
        self.network.policy.check()?;
        self.network.check_owner(fd)?;
        self.network.check_firewall()?;
        self.network.check_priority(fd)
    }
}

impl Network {
    fn open(&mut self) -> Result<(), Unavailable> {
        let host = Host::open().map_err(|errno| match errno {
            Errno::MFILE | Errno::NFILE => too_few_descriptors(errno),
            _ => Unavailable::Tables(errno),
        })?;
        self.interfaces = host.interfaces().map_err(Unavailable::Tables)?;
        let ipsec = host.has_ipsec_policies();
        // The sysctls, which are read next, would need a descriptor too.
        if let Err(errno @ (Errno::MFILE | Errno::NFILE)) = ipsec {
            return Err(too_few_descriptors(errno));
        }
        self.policy = Policy::default();
        self.policy.revise(ipsec, host.routing_selectors());
        self.namespace = namespace_of(host.changes_descriptor().as_raw_fd());
        self.host = Some(host);
        self.firewall = firewall::Firewall::default();
        self.refused.clear();
        self.paths.clear();
        Ok(())
    }

    fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces
            .iter()
            .find(|interface| interface.index == index)
    }

    fn owner_of(&self, address: IpAddr) -> Option<&Interface> {
        let mut interfaces = self.interfaces.iter();
        interfaces.find(|interface| interface.addresses.contains(&address))
    }

    pub(crate) fn is_ours(&self, address: IpAddr) -> bool {
        self.owner_of(address).is_some()
    }

    /// The path cache has one user's routes.
    pub(crate) fn check_owner(&self, fd: RawFd) -> Result<(), Reason> {
        match self
            .host
            .as_ref()
            .filter(|_| self.policy.selectors.user)
            .map(Host::user)
        {
            Some(user) if kernel::socket_owner(fd).is_none_or(|owner| owner.0 != user) => {
                Err(Reason::OtherUser(user))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn routes_by_port(&self) -> bool {
        self.policy.selectors.ports
    }

    /// Why the kernel has to open every connection, if it has.
    pub(crate) fn obstacle_to_handshakes(&self) -> Option<Reason> {
        let by_port = self.routes_by_port().then_some(Reason::PortRules);
        let unsteerable = (self.unsteerable.has_tcp_ports()).then_some(Reason::UnsteerableSegments);
        (self.screens().then_some(Reason::Screened).or(by_port)).or(unsteerable)
    }

    pub(crate) fn guard(&mut self, local: SocketAddr, remote: SocketAddr) -> Option<Guarded> {
        Some(self.guardian.as_mut()?.guard(local, remote))
    }

    pub(crate) fn unguard(&mut self, guarded: Option<Guarded>) {
        if let (Some(guardian), Some(guarded)) = (&mut self.guardian, guarded) {
            guardian.unguard(guarded);
        }
    }

    fn news(&mut self) -> &mut changes::News {
        self.has_news = true;
        &mut self.news
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.has_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_not_forgotten_when_the_kernel_cannot_be_asked() {
        let mut policy = Policy::default();
        let by_port = Selectors {
            ports: true,
            user: false,
        };
        policy.revise(Ok(true), Ok(by_port));
        policy.revise(Err(Errno::MFILE), Err(Errno::NOBUFS));
        assert_eq!(policy.check(), Err(Reason::Ipsec));
        policy.revise(Ok(false), Err(Errno::NOBUFS));
        assert_eq!((policy.check(), policy.selectors), (Ok(()), by_port));
        policy.revise(Err(Errno::PERM), Ok(Selectors::default()));
        assert_eq!(
            (policy.check(), policy.selectors),
            (Ok(()), Selectors::default())
        );
    }
}
