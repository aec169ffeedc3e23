//! What an engine knows of its host. It is a copy, which is replaced when the host changes.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_host::firewall::Transport;
use sidewire_host::{Interface, Metrics, Route, sysctl};
use sidewire_sys::{kernel, namespace};

#[derive(Clone, Default, PartialEq)]
pub struct Routing {
    /// What [`namespace_of`] gives for our sockets.
    pub namespace: u64,
    pub interfaces: Arc<[Interface]>,
    pub has_ipsec: bool,
    /// The routing rules look at ports.
    pub by_port: bool,
    /// The kernel has to start each flow, for the firewall to judge it.
    pub screens: bool,
    /// A packet's priority changes how it leaves.
    pub heeds_priority: bool,
    pub default_ttl: u8,
    pub default_hop_limit: u8,
    /// `ip_no_pmtu_disc`
    pub allows_fragments: bool,
}

pub fn namespace_of(socket: RawFd) -> Result<u64, Reason> {
    namespace::of(socket).map_err(|errno| match errno {
        Errno::PERM => Reason::Namespace,
        errno => Reason::System("finding its network namespace", errno),
    })
}

impl Routing {
    /// Whatever the calling thread opens is of its own namespace, which may not be ours.
    pub fn check_namespace(&self) -> Result<(), Reason> {
        let probe = kernel::own_socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0)
            .map_err(|errno| Reason::System("socket", errno))?;
        let is_ours = namespace_of(probe.as_raw_fd())? == self.namespace;
        is_ours.then_some(()).ok_or(Reason::Namespace)
    }

    pub fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|it| it.index == index)
    }

    /// The first of the metrics that only the kernel can honour.
    pub fn foreign_metric(&self, metrics: &Metrics, of: Transport) -> Option<&'static str> {
        metrics.foreign(of, [self.default_ttl, self.default_hop_limit])
    }

    /// The same for one destination, to which IPv6 also applies a setting of the route's interface.
    pub(crate) fn foreign_metric_to(
        &self,
        destination: IpAddr,
        route: &Route,
        of: Transport,
    ) -> Option<&'static str> {
        self.foreign_metric(&route.metrics, of).or_else(|| {
            let applies = destination.is_ipv6() && !destination.is_multicast();
            let name = &self.interface(route.interface).filter(|_| applies)?.name;
            let limit = sysctl::number(&format!("ipv6/conf/{name}/hop_limit"))?;
            (limit != u64::from(self.default_hop_limit))
                .then_some("an interface with a hop_limit of its own")
        })
    }

    /// For a group, the interface's first IPv4 address. Linux asks the route back to the sender,
    /// which nearly always gives that.
    pub fn answering_address(&self, destination: IpAddr, index: u32) -> Option<Ipv4Addr> {
        let interface = destination.is_multicast().then(|| self.interface(index))?;
        let mut addresses = interface.into_iter().flat_map(|it| &it.addresses);
        let first = addresses.find_map(|address| match address {
            IpAddr::V4(address) => Some(*address),
            IpAddr::V6(_) => None,
        });
        first.or(Some(Ipv4Addr::UNSPECIFIED))
    }
}
