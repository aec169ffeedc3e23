//! The multicast groups that we steer.

use std::net::SocketAddr;

use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_engine::{ETHERNET_HEADER, Holder};
use sidewire_stack::{Binding, Instant};

use super::Network;
use super::claims::Claim;
use super::leases::Lease;

impl Network {
    /// Has a group's datagrams for one port on one interface come to us: one sender's, or all.
    pub fn claim_group(
        &mut self,
        engine: &mut dyn Holder,
        group: SocketAddr,
        index: u32,
        remote: Option<SocketAddr>,
    ) -> Result<Lease, Reason> {
        let binding = Binding {
            address: group,
            v6_only: false,
            interface: Some(index),
        };
        let claim = Claim {
            protocol: Protocol::Udp,
            binding,
            remote,
        };
        self.claim(engine, claim).map(Lease::Claim)
    }

    /// Gets ready to claim what comes by this interface.
    pub fn open_link_on(&mut self, engine: &mut dyn Holder, index: u32) -> Result<(), Reason> {
        self.link(engine, index).map(drop)
    }

    /// Whether a frame may reach both us and the kernel while its flow rule is being made or removed.
    pub fn steers_with_overlap(&self) -> bool {
        self.links
            .iter()
            .any(|link| link.device().gaps().while_steering)
    }

    /// When the kernel has got every datagram that reached a device before `time`, or before one of
    /// our rules took its flow.
    pub fn kernel_catches_up(&self, time: Instant) -> Instant {
        let times = self.links.iter().map(|link| link.kernel_catches_up(time));
        times.max().unwrap_or(time)
    }

    /// Lets a socket's filter tell a reassembled datagram from a copy, for as long as the link lasts.
    pub fn mark_fragments_on(&mut self, index: u32) {
        if let Some(position) = self.position_of(index) {
            self.links[position].mark_fragments();
        }
    }

    pub fn interface_indices(&self) -> impl Iterator<Item = u32> {
        self.routing
            .interfaces
            .iter()
            .map(|interface| interface.index)
    }

    /// Gives its index instead, if the interface has gone.
    pub fn interface_name(&self, index: u32) -> String {
        let interface = self.interface(index);
        interface.map_or_else(|| index.to_string(), |it| it.name.clone())
    }

    /// The longest IP packet that the interface's device brings us.
    pub fn longest_packet(&self, index: u32) -> usize {
        let link = self.position_of(index).map(|at| &self.links[at]);
        link.map_or(0, |link| link.max_frame() - ETHERNET_HEADER)
    }
}
