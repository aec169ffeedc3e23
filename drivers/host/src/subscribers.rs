//! The multicast groups that anyone on the host has joined.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rustix::io::Errno;

use crate::netlink::{Message, Request, Socket};

/// `RTNLGRP_IPV4_MCADDR` and `RTNLGRP_IPV6_MCADDR`, which older kernels refuse.
const NOTICES: &[u32] = &[37, 38];
const RTM_GETMULTICAST: u16 = 58;
const IFA_MULTICAST: u16 = 7;

/// The memberships of the network namespace in which it was opened. They are read again whenever
/// the kernel has announced a change.
#[derive(Debug)]
pub struct Subscribers {
    queries: Socket,
    notices: Socket,
    /// Pairs of interface and group, or `None` if the last reading failed.
    memberships: Option<BTreeSet<(u32, IpAddr)>>,
}

impl Subscribers {
    /// Fails on a kernel that does not announce memberships.
    pub fn open() -> Result<Self, Errno> {
        let notices = Socket::subscribed(NOTICES)?;
        let queries = Socket::open(None)?;
        Ok(Self {
            memberships: Some(list(&queries)?),
            queries,
            notices,
        })
    }

    /// Whether the group is joined on the interface, and true also if the kernel will not say.
    /// Each call checks for notices, since a program that has joined must get the next datagram.
    pub fn may_have(&mut self, interface: u32, group: IpAddr) -> bool {
        if self.notices.discard_notices() || self.memberships.is_none() {
            self.memberships = list(&self.queries).ok();
        }
        (self.memberships.as_ref()).is_none_or(|all| all.contains(&(interface, group)))
    }
}

fn list(socket: &Socket) -> Result<BTreeSet<(u32, IpAddr)>, Errno> {
    let mut memberships = BTreeSet::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let request = Request::dump(RTM_GETMULTICAST, &[family as u8, 0, 0, 0, 0, 0, 0, 0]);
        memberships.extend(socket.request(&request, parse)?);
    }
    Ok(memberships)
}

fn parse(message: Message<'_>) -> Option<(u32, IpAddr)> {
    let (&[_, _, _, _, index @ ..], attributes) = message.split::<8>()?;
    let group = attributes.address(IFA_MULTICAST)?;
    Some((u32::from_ne_bytes(index), group))
}
