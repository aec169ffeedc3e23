//! Notice of changes to the host's tables.

use std::net::IpAddr;

use libc::{
    RTM_DELADDR, RTM_DELLINK, RTM_DELNEIGH, RTM_DELROUTE, RTM_DELRULE, RTM_NEWADDR, RTM_NEWLINK,
    RTM_NEWNEIGH, RTM_NEWROUTE, RTM_NEWRULE, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE,
    RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE, RTNLGRP_LINK,
    RTNLGRP_NEIGH, RTNLGRP_NEXTHOP,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::neighbour::{self, Neighbour};
use crate::netlink::{Message, Socket};
use crate::route::{self, TunedRoute};

const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;

pub(crate) const GROUPS: &[u32] = &[
    RTNLGRP_LINK,
    RTNLGRP_NEIGH,
    RTNLGRP_IPV4_IFADDR,
    RTNLGRP_IPV4_ROUTE,
    RTNLGRP_IPV4_RULE,
    RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV6_ROUTE,
    RTNLGRP_IPV6_RULE,
    RTNLGRP_NEXTHOP,
];

/// Linux drops IPv4 routes with their link or address and announces only the
/// cause, so `Links` and `Addresses` also put routes in doubt. A learned path
/// MTU or a redirect is never announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Links,
    Addresses,
    /// Routes, policy rules or next hops.
    Routes,
    /// The same, where the change is a new route with metrics.
    TunedRoute(TunedRoute),
    Neighbour {
        interface: u32,
        address: IpAddr,
        neighbour: Option<Neighbour>,
    },
    /// Notices were lost: anything may have changed.
    Overflow,
}

pub(crate) fn drain(socket: &Socket, report: &mut dyn FnMut(Change)) {
    // Most calls find nothing, and those must not allocate. A peek would clear `ENOBUFS`.
    let mut entry = [PollFd::new(socket, PollFlags::IN)];
    if poll(&mut entry, Some(&Timespec::default())) == Ok(0) {
        return;
    }
    let overflowed =
        socket.read_notices(|message| parse(message).into_iter().for_each(&mut *report));
    // The kernel reports a loss ahead of the older notices that it did queue. We report it last, or
    // the caller would read the tables again and then apply those stale notices to them.
    if overflowed {
        report(Change::Overflow);
    }
}

pub(crate) fn parse(message: Message<'_>) -> Option<Change> {
    match message.kind {
        RTM_NEWLINK | RTM_DELLINK => Some(Change::Links),
        RTM_NEWADDR | RTM_DELADDR => Some(Change::Addresses),
        RTM_NEWROUTE => {
            Some(route::parse_tuned(message).map_or(Change::Routes, Change::TunedRoute))
        }
        RTM_DELROUTE | RTM_NEWRULE | RTM_DELRULE => Some(Change::Routes),
        RTM_NEWNEXTHOP | RTM_DELNEXTHOP => Some(Change::Routes),
        RTM_NEWNEIGH | RTM_DELNEIGH => neighbour::parse(message).map(|entry| Change::Neighbour {
            interface: entry.interface,
            address: entry.address,
            neighbour: entry.neighbour,
        }),
        _ => None,
    }
}
