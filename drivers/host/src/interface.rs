//! Network interfaces, their addresses, and which of them we may accelerate.

use std::net::IpAddr;

use libc::{
    ARPHRD_ETHER, ARPHRD_LOOPBACK, IFA_ADDRESS, IFA_F_DADFAILED, IFA_F_OPTIMISTIC, IFA_F_TENTATIVE,
    IFA_LOCAL, IFF_LOWER_UP, IFF_UP, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_KIND, IFLA_LINKINFO,
    IFLA_MASTER, IFLA_MTU, IFLA_XDP, RTM_GETADDR, RTM_GETLINK,
};
use rustix::io::Errno;

use crate::netlink::{self, Message, Request, Socket};

/// The sizes of `struct ifinfomsg` and `struct ifaddrmsg`.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const IFLA_XDP_ATTACHED: u16 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// Zeros on a link that has no Ethernet address.
    pub mac: [u8; 6],
    pub mtu: u32,
    /// Switched on, whether or not it has a carrier.
    pub up: bool,
    pub carrier: bool,
    pub kind: InterfaceKind,
    /// The bridge, bond or VRF that it belongs to.
    pub master: Option<u32>,
    /// Usable unicast addresses, in the kernel's order: primary ones first.
    pub addresses: Vec<IpAddr>,
    /// Some XDP program is attached, in any mode.
    pub has_xdp_program: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InterfaceKind {
    /// An Ethernet NIC, real or a hypervisor's.
    Physical,
    Veth,
    Macvlan,
    Tap,
    Loopback,
    Vlan,
    Bond,
    Bridge,
    /// With the kernel's name for the kind, such as `vxlan`.
    Tunnel(String),
    /// InfiniBand, CAN, PPP and the like.
    NotEthernet,
    /// A virtual Ethernet device that we do not know, with the kernel's name for it.
    Other(String),
}

/// Why an interface's traffic stays with the kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ineligible {
    #[error("it is the loopback interface")]
    Loopback,
    #[error("it is not an Ethernet interface")]
    NotEthernet,
    #[error("it is a VLAN, whose tags the kernel adds and removes")]
    Vlan,
    #[error("it is a bond, and the kernel chooses the link for each frame")]
    Bond,
    #[error("it is a bridge, and the kernel chooses the port for each frame")]
    Bridge,
    #[error("it belongs to a bridge, bond or VRF, which takes its frames")]
    Enslaved,
    #[error("it is a {0} tunnel, whose packets the kernel encapsulates")]
    Tunnel(String),
    #[error("it is a {0} device, which sidewire does not know")]
    Unknown(String),
}

impl Interface {
    /// Whether a plain Ethernet frame on this interface is sure to be the one
    /// that the kernel would have sent. Being down is no obstacle.
    pub fn eligibility(&self) -> Result<(), Ineligible> {
        use InterfaceKind::*;
        match &self.kind {
            Loopback => Err(Ineligible::Loopback),
            NotEthernet => Err(Ineligible::NotEthernet),
            Vlan => Err(Ineligible::Vlan),
            Bond => Err(Ineligible::Bond),
            Bridge => Err(Ineligible::Bridge),
            Tunnel(kind) => Err(Ineligible::Tunnel(kind.clone())),
            Other(kind) => Err(Ineligible::Unknown(kind.clone())),
            Physical | Veth | Macvlan | Tap if self.master.is_some() => Err(Ineligible::Enslaved),
            Physical | Veth | Macvlan | Tap => Ok(()),
        }
    }
}

impl InterfaceKind {
    /// A short name, as `ip link` has it where it has one.
    pub fn name(&self) -> &str {
        match self {
            Self::Physical => "physical",
            Self::Veth => "veth",
            Self::Macvlan => "macvlan",
            Self::Tap => "tap",
            Self::Loopback => "loopback",
            Self::Vlan => "vlan",
            Self::Bond => "bond",
            Self::Bridge => "bridge",
            Self::NotEthernet => "not-ethernet",
            Self::Tunnel(name) | Self::Other(name) => name,
        }
    }

    fn classify(hardware: u16, kind: Option<&str>) -> Self {
        match (hardware, kind) {
            (ARPHRD_LOOPBACK, _) => Self::Loopback,
            (ARPHRD_ETHER, None) => Self::Physical,
            (ARPHRD_ETHER, Some("veth")) => Self::Veth,
            (ARPHRD_ETHER, Some("macvlan")) => Self::Macvlan,
            (ARPHRD_ETHER, Some("tun")) => Self::Tap,
            (_, Some("vlan")) => Self::Vlan,
            (_, Some("bond" | "team")) => Self::Bond,
            (_, Some("bridge" | "openvswitch")) => Self::Bridge,
            (_, Some(kind)) if TUNNELS.contains(&kind) => Self::Tunnel(kind.to_owned()),
            (ARPHRD_ETHER, Some(kind)) => Self::Other(kind.to_owned()),
            _ => Self::NotEthernet,
        }
    }
}

#[rustfmt::skip]
const TUNNELS: &[&str] = &[
    "bareudp", "erspan", "geneve", "gre", "gretap", "ip6erspan", "ip6gre", "ip6gretap", "ip6tnl",
    "ipip", "macsec", "sit", "tun", "vti", "vti6", "vxlan", "wireguard", "xfrm",
];

pub(crate) fn list(socket: &Socket) -> Result<Vec<Interface>, Errno> {
    let mut links = socket.request(&Request::dump(RTM_GETLINK, &[0; LINK_HEADER]), parse_link)?;
    links.sort_by_key(|link| link.index);
    let addresses = Request::dump(RTM_GETADDR, &[0; ADDRESS_HEADER]);
    for (index, address) in socket.request(&addresses, parse_address)? {
        if let Ok(position) = links.binary_search_by_key(&index, |link| link.index) {
            let known = &mut links[position].addresses;
            // One address may be assigned twice, with different prefixes.
            if !known.contains(&address) {
                known.push(address);
            }
        }
    }
    Ok(links)
}

pub(crate) fn look_up(socket: &Socket, index: u32) -> Result<Interface, Errno> {
    let mut header = [0; LINK_HEADER];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    socket.request_one(&Request::new(RTM_GETLINK, &header), parse_link)
}

pub(crate) fn parse_link(message: Message<'_>) -> Option<Interface> {
    let (header, attributes) = message.split::<LINK_HEADER>()?;
    let hardware = u16::from_ne_bytes(*header[2..].first_chunk()?);
    let flags = i32::from_ne_bytes(*header[8..].first_chunk()?);
    let kind = attributes
        .nested(IFLA_LINKINFO)
        .and_then(|info| info.string(IFLA_INFO_KIND));
    let xdp = attributes
        .nested(IFLA_XDP)
        .and_then(|xdp| xdp.array(IFLA_XDP_ATTACHED));
    Some(Interface {
        index: u32::from_ne_bytes(*header[4..].first_chunk()?),
        name: attributes.string(IFLA_IFNAME)?,
        mac: attributes
            .bytes(IFLA_ADDRESS)
            .and_then(|mac| mac.try_into().ok())
            .unwrap_or_default(),
        mtu: attributes.u32(IFLA_MTU)?,
        up: flags & IFF_UP != 0,
        carrier: flags & IFF_LOWER_UP != 0,
        kind: InterfaceKind::classify(hardware, kind.as_deref()),
        master: attributes.u32(IFLA_MASTER).filter(|&master| master != 0),
        addresses: Vec::new(),
        has_xdp_program: xdp.is_some_and(|[mode]| mode != 0),
    })
}

pub(crate) fn parse_address(message: Message<'_>) -> Option<(u32, IpAddr)> {
    let (&[family, _, flags, _, index @ ..], attributes) = message.split::<ADDRESS_HEADER>()?;
    // On a point-to-point link, `IFA_ADDRESS` is the other end's.
    let address = attributes
        .address(IFA_LOCAL)
        .or(attributes.address(IFA_ADDRESS))?;
    let flags = u32::from(flags);
    let unproven = flags & (IFA_F_TENTATIVE | IFA_F_OPTIMISTIC) == IFA_F_TENTATIVE;
    let usable = !unproven && flags & IFA_F_DADFAILED == 0 && !address.is_multicast();
    (usable && family == netlink::family(address)).then_some((u32::from_ne_bytes(index), address))
}
