//! Multicast groups: those that we steer, and those that anyone on the host has joined.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags};
use sidewire_control::Reason;
use sidewire_control::view::Via;
use sidewire_drivers::{FragmentMarker, Protocol};
use sidewire_host::netlink::{Message, Request, Socket};
use sidewire_stack::{Binding, Channel};
use sidewire_sys::kernel;

use super::wire::ETHERNET_HEADER;
use super::{Claim, Lease, Network};

/// `RTNLGRP_IPV4_MCADDR` and `RTNLGRP_IPV6_MCADDR`, which older kernels refuse.
const NOTICES: [u32; 2] = [37, 38];
const RTM_GETMULTICAST: u16 = 58;
const IFA_MULTICAST: u16 = 7;

#[derive(Default)]
pub(super) struct Groups {
    /// Opened for the first datagram that may have to be looped back.
    subscribers: Option<Option<Subscribers>>,
}

/// The host's memberships, read again whenever the kernel has announced a change.
struct Subscribers {
    queries: Socket,
    notices: Socket,
    channels: Option<BTreeSet<Channel>>,
}

impl Subscribers {
    fn open() -> Result<Self, Errno> {
        let notices = Socket::open(None)?;
        net::bind(&notices, &SocketAddrNetlink::new(0, 0))?;
        let (fd, add) = (notices.as_fd().as_raw_fd(), libc::NETLINK_ADD_MEMBERSHIP);
        for group in NOTICES {
            kernel::set_option(fd, libc::SOL_NETLINK, add, &group.to_ne_bytes())?;
        }
        let mut subscribers = Self {
            queries: Socket::open(None)?,
            notices,
            channels: None,
        };
        subscribers.channels = Some(subscribers.list()?);
        Ok(subscribers)
    }

    /// The notices are read now, not by the service thread: a program that has joined must get
    /// the very next datagram.
    fn may_have(&mut self, channel: Channel) -> bool {
        let take = || net::recv(&self.notices, &mut [0; 1], RecvFlags::DONTWAIT);
        while let Ok(_) | Err(Errno::NOBUFS) = take() {
            self.channels = None;
        }
        if self.channels.is_none() {
            self.channels = self.list().ok();
        }
        (self.channels.as_ref()).is_none_or(|channels| channels.contains(&channel))
    }

    fn list(&self) -> Result<BTreeSet<Channel>, Errno> {
        let mut channels = BTreeSet::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let request = Request::dump(RTM_GETMULTICAST, &[family as u8, 0, 0, 0, 0, 0, 0, 0]);
            channels.extend(self.queries.request(&request, parse)?);
        }
        Ok(channels)
    }
}

fn parse(message: Message<'_>) -> Option<Channel> {
    let (&[_, _, _, _, index @ ..], attributes) = message.split::<8>()?;
    let address = attributes.bytes(IFA_MULTICAST)?;
    let group = <[u8; 4]>::try_from(address).map(IpAddr::from);
    let group = group.or_else(|_| <[u8; 16]>::try_from(address).map(IpAddr::from));
    Some(Channel {
        interface: u32::from_ne_bytes(index),
        group: group.ok()?,
    })
}

fn mark_fragments(interface: &str) -> Option<FragmentMarker> {
    let explain = |errno: &_| {
        tracing::warn!(
            "fragmented multicast that fits the MTU of {interface} will be lost: nftables says \
             {errno}; grant CAP_NET_ADMIN, or use --exclusive-multicast"
        );
    };
    FragmentMarker::new(interface).inspect_err(explain).ok()
}

impl Network {
    /// Has a group's datagrams for one port on one interface come to us: one sender's, or all.
    pub(crate) fn claim_group(
        &mut self,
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
        self.claim(claim).map(Lease::Claim)
    }

    /// Gets ready to claim what comes by this interface.
    pub(crate) fn open_link_on(&mut self, index: u32) -> Result<(), Reason> {
        self.link(index).map(drop)
    }

    /// Whether a frame may reach both us and the kernel while its flow rule is being made or removed.
    pub(crate) fn steers_with_overlap(&self) -> bool {
        self.links
            .iter()
            .any(|link| link.driver.gaps().while_steering)
    }

    /// Lets a socket's filter tell a reassembled datagram from a copy, for as long as the link lasts.
    pub(crate) fn mark_fragments_on(&mut self, index: u32) {
        if let Some(position) = self.position_of(index) {
            let link = &mut self.links[position];
            (link.fragment_marker).get_or_insert_with(|| mark_fragments(&link.interface.name));
        }
    }

    /// True also if the kernel will not say.
    pub(crate) fn has_subscriber(&mut self, channel: Channel) -> bool {
        if self.groups.subscribers.is_none() {
            let opened = self.check_namespace().ok().map(|()| Subscribers::open());
            self.groups.subscribers = opened.map(Result::ok);
        }
        let subscribers = self.groups.subscribers.as_mut().and_then(Option::as_mut);
        subscribers.is_none_or(|subscribers| subscribers.may_have(channel))
    }

    /// For a group, the interface's first IPv4 address. Linux asks the route back to the sender,
    /// which nearly always gives that.
    pub(crate) fn answering_address(&self, destination: IpAddr, index: u32) -> Option<Ipv4Addr> {
        let interface = destination.is_multicast().then(|| self.interface(index))?;
        let mut addresses = interface.into_iter().flat_map(|it| &it.addresses);
        let first = addresses.find_map(|address| match address {
            IpAddr::V4(address) => Some(*address),
            IpAddr::V6(_) => None,
        });
        first.or(Some(Ipv4Addr::UNSPECIFIED))
    }

    pub(crate) fn interface_indices(&self) -> impl Iterator<Item = u32> {
        self.interfaces.iter().map(|interface| interface.index)
    }

    /// Its number, once it has gone.
    pub(crate) fn interface_name(&self, index: u32) -> String {
        let interface = self.interface(index);
        interface.map_or_else(|| index.to_string(), |it| it.name.clone())
    }

    pub(crate) fn device_of(&self, index: u32) -> Option<Via> {
        let link = &self.links[self.position_of(index)?];
        Some(Via {
            interface: link.interface.name.clone(),
            driver: link.kind.name().into(),
        })
    }

    /// The longest IP packet that the interface's device brings us.
    pub(crate) fn longest_packet(&self, index: u32) -> usize {
        let link = self.position_of(index).map(|at| &self.links[at]);
        link.map_or(0, |link| link.offloads.max_frame - ETHERNET_HEADER)
    }
}
