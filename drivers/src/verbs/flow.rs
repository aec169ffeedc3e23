//! Flow rules: an attribute, and directly after it one specification for each layer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rdma_sys::ibv_flow_spec_type::{
    IBV_FLOW_SPEC_ETH, IBV_FLOW_SPEC_IPV4, IBV_FLOW_SPEC_IPV6, IBV_FLOW_SPEC_TCP, IBV_FLOW_SPEC_UDP,
};
use rdma_sys::{
    ibv_flow, ibv_flow_attr, ibv_flow_attr_type, ibv_flow_flags, ibv_flow_spec_eth,
    ibv_flow_spec_ipv4, ibv_flow_spec_ipv6, ibv_flow_spec_tcp_udp,
};
use rustix::io::Errno;

use super::entry_points::{Owned, extended};
use super::objects::Objects;
use crate::headers::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, group_mac};
use crate::{DeviceError, Flow, Protocol};

/// The lower number wins.
const CONNECTION_PRIORITY: u16 = 0;
const PORT_PRIORITY: u16 = 1;

#[repr(C)]
struct Rule<Network> {
    attribute: ibv_flow_attr,
    ethernet: ibv_flow_spec_eth,
    network: Network,
    transport: ibv_flow_spec_tcp_udp,
}

// The device steps from one specification to the next by its size, so there is no gap.
const _: () = assert!(size_of::<Rule<ibv_flow_spec_ipv4>>() == 20 + 40 + 24 + 16);
const _: () = assert!(size_of::<Rule<ibv_flow_spec_ipv6>>() == 20 + 40 + 88 + 16);

/// Sends `flow`, on the interface with the address `mac`, to the queue pair. The kernel gets
/// a `shared` one too.
pub(super) fn attach(
    objects: &Objects,
    mac: [u8; 6],
    flow: &Flow,
    shared: bool,
) -> Result<Owned<ibv_flow>, DeviceError> {
    let port = objects.context().port().number;
    match (flow.local_address, flow.remote.map(|remote| remote.ip())) {
        (IpAddr::V4(local), None) => Rule::new(flow, mac, port, shared)
            .ipv4(local, None)
            .create(objects),
        (IpAddr::V6(local), None) => Rule::new(flow, mac, port, shared)
            .ipv6(local, None)
            .create(objects),
        (IpAddr::V4(local), Some(IpAddr::V4(remote))) => Rule::new(flow, mac, port, shared)
            .ipv4(local, Some(remote))
            .create(objects),
        (IpAddr::V6(local), Some(IpAddr::V6(remote))) => Rule::new(flow, mac, port, shared)
            .ipv6(local, Some(remote))
            .create(objects),
        _ => Err(DeviceError::of("ibv_create_flow")(Errno::AFNOSUPPORT)),
    }
}

/// A specification of plain numbers.
trait Specification {}
impl Specification for ibv_flow_spec_ipv4 {}
impl Specification for ibv_flow_spec_ipv6 {}

impl<Network: Specification> Rule<Network> {
    /// Boxed, since a move need not keep padding zero, and the kernel reads it as part of the mask.
    fn new(flow: &Flow, mac: [u8; 6], port: u8, shared: bool) -> Box<Self> {
        // SAFETY: every field is a plain number.
        let mut rule: Box<Self> = unsafe { Box::new_zeroed().assume_init() };
        rule.describe(flow, port, shared);
        rule.ethernet.type_ = IBV_FLOW_SPEC_ETH;
        rule.ethernet.size = size_of_val(&rule.ethernet) as u16;
        rule.ethernet.val.dst_mac = group_mac(flow.local_address).unwrap_or(mac);
        rule.ethernet.mask.dst_mac = [0xff; 6];
        rule.ethernet.mask.ether_type = u16::MAX;
        rule.match_ports(flow);
        rule
    }

    fn describe(&mut self, flow: &Flow, port: u8, shared: bool) {
        let attribute = &mut self.attribute;
        attribute.type_ = ibv_flow_attr_type::IBV_FLOW_ATTR_NORMAL;
        attribute.size = size_of::<Self>() as u16;
        attribute.priority = flow.remote.map_or(PORT_PRIORITY, |_| CONNECTION_PRIORITY);
        attribute.num_of_specs = 3;
        attribute.port = port;
        if shared {
            // The host's other subscribers to a group keep receiving it.
            attribute.flags = ibv_flow_flags::IBV_FLOW_ATTR_FLAGS_DONT_TRAP.0;
        }
    }

    fn match_ports(&mut self, flow: &Flow) {
        let transport = &mut self.transport;
        transport.type_ = match flow.protocol {
            Protocol::Tcp => IBV_FLOW_SPEC_TCP,
            Protocol::Udp => IBV_FLOW_SPEC_UDP,
        };
        transport.size = size_of_val(transport) as u16;
        transport.val.dst_port = flow.local_port.to_be();
        transport.mask.dst_port = u16::MAX;
        if let Some(remote) = flow.remote {
            transport.val.src_port = remote.port().to_be();
            transport.mask.src_port = u16::MAX;
        }
    }

    fn create(&mut self, objects: &Objects) -> Result<Owned<ibv_flow>, DeviceError> {
        let context = objects.context().as_ptr();
        // SAFETY: the queue pair is live, and the attribute is followed by its three specifications.
        unsafe {
            let destroy = extended!(context, ibv_destroy_flow)?;
            let create = extended!(context, ibv_create_flow)?;
            let flow = create(objects.pair(), std::ptr::from_mut(self).cast());
            Owned::new("ibv_create_flow", flow, destroy)
        }
    }
}

impl Rule<ibv_flow_spec_ipv4> {
    fn ipv4(&mut self, local: Ipv4Addr, remote: Option<Ipv4Addr>) -> &mut Self {
        self.ethernet.val.ether_type = ETHER_TYPE_IPV4.to_be();
        let network = &mut self.network;
        network.type_ = IBV_FLOW_SPEC_IPV4;
        network.size = size_of_val(network) as u16;
        (network.val.dst_ip, network.mask.dst_ip) = (local.to_bits().to_be(), u32::MAX);
        if let Some(remote) = remote {
            (network.val.src_ip, network.mask.src_ip) = (remote.to_bits().to_be(), u32::MAX);
        }
        self
    }
}

impl Rule<ibv_flow_spec_ipv6> {
    fn ipv6(&mut self, local: Ipv6Addr, remote: Option<Ipv6Addr>) -> &mut Self {
        self.ethernet.val.ether_type = ETHER_TYPE_IPV6.to_be();
        let network = &mut self.network;
        network.type_ = IBV_FLOW_SPEC_IPV6;
        network.size = size_of_val(network) as u16;
        (network.val.dst_ip, network.mask.dst_ip) = (local.octets(), [0xff; 16]);
        if let Some(remote) = remote {
            (network.val.src_ip, network.mask.src_ip) = (remote.octets(), [0xff; 16]);
        }
        self
    }
}
