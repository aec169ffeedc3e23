//! Which sockets take a multicast datagram, by Linux's rules.

use crate::arena::Key;
use crate::flow::Flow;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use rustc_hash::FxBuildHasher;
use std::collections::HashMap;

/// A multicast group on one interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    pub interface: u32,
    pub group: IpAddr,
}

/// A membership's source filter (RFC 3678).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sources {
    Only(Vec<IpAddr>),
    Except(Vec<IpAddr>),
}

impl Sources {
    #[inline]
    pub fn admit(&self, source: &IpAddr) -> bool {
        match self {
            Self::Only(listed) => listed.contains(source),
            Self::Except(listed) => !listed.contains(source),
        }
    }
}

/// `IP_MULTICAST_ALL` and `IPV6_MULTICAST_ALL`: whether a socket takes the groups that only other
/// sockets have joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overhearing {
    pub ipv4: bool,
    pub ipv6: bool,
}

struct Member {
    key: Key,
    interface: u32,
    sources: Sources,
}

/// An address and a port.
type Place = (IpAddr, u16);
/// The program chooses the places, so the hash needs no key.
type Table<T> = HashMap<Place, Vec<T>, FxBuildHasher>;

/// One socket's part of [`Groups`].
pub(super) struct Subscriptions {
    members: Vec<(Place, Member)>,
    non_members: Vec<(Place, (Key, Overhearing))>,
    exclusive: bool,
}

#[derive(Default)]
pub(crate) struct Groups {
    /// By group, oldest first.
    members: Table<Member>,
    /// By the address that each is bound to.
    non_members: Table<(Key, Overhearing)>,
    /// No other stack gets the groups' datagrams.
    exclusive: bool,
}

impl Groups {
    pub(crate) fn subscribe(&mut self, key: Key, port: u16, channel: Channel, sources: Sources) {
        let Channel { interface, group } = channel;
        let members = self.members.entry((group, port)).or_default();
        match members.iter_mut().find(|it| it.is(key, interface)) {
            Some(member) => member.sources = sources,
            None => members.push(Member {
                key,
                interface,
                sources,
            }),
        }
    }

    pub(crate) fn unsubscribe(&mut self, key: Key, port: u16, channel: Channel) {
        let place = (channel.group, port);
        if let Some(members) = self.members.get_mut(&place) {
            members.retain(|member| !member.is(key, channel.interface));
            if members.is_empty() {
                self.members.remove(&place);
            }
        }
    }

    pub(crate) fn overhear(&mut self, key: Key, bound: (IpAddr, u16), overhearing: Overhearing) {
        self.exclusive = true;
        remove(&mut self.non_members, |&(other, _)| other == key);
        if overhearing != Overhearing::default() {
            let non_members = self.non_members.entry(bound).or_default();
            non_members.push((key, overhearing));
        }
    }

    pub(super) fn take(&mut self, key: Key) -> Subscriptions {
        Subscriptions {
            members: remove(&mut self.members, |member| member.key == key),
            non_members: remove(&mut self.non_members, |&(other, _)| other == key),
            exclusive: self.exclusive,
        }
    }

    pub(super) fn put(&mut self, key: Key, subscriptions: Subscriptions) {
        self.exclusive |= subscriptions.exclusive;
        for (place, member) in subscriptions.members {
            let members = self.members.entry(place).or_default();
            members.push(Member { key, ..member });
        }
        for (place, (_, overhearing)) in subscriptions.non_members {
            let non_members = self.non_members.entry(place).or_default();
            non_members.push((key, overhearing));
        }
    }

    /// Names each socket that has asked for a datagram, once. Its binding may yet refuse it.
    #[inline]
    pub(crate) fn each_taker(&self, flow: &Flow, interface: u32, mut take: impl FnMut(Key)) {
        let Some(members) = self.members.get(&(flow.local, flow.local_port)) else {
            return;
        };
        let mut admitted = false;
        for member in members {
            if member.interface == interface && member.sources.admit(&flow.remote) {
                admitted = true;
                take(member.key);
            }
        }
        // An interface takes only what some membership of its own admits.
        if self.exclusive && admitted {
            self.each_non_member(members, flow, interface, take);
        }
    }

    fn each_non_member(
        &self,
        members: &[Member],
        flow: &Flow,
        interface: u32,
        mut take: impl FnMut(Key),
    ) {
        let ipv6 = flow.local.is_ipv6();
        let joined_here = |key| members.iter().any(|member| member.is(key, interface));
        // Linux judges an IPv6 datagram by a socket's newest membership, on whatever interface.
        let newest = |key| members.iter().rfind(|member| ipv6 && member.key == key);
        for member in members.iter().filter(|it| it.interface != interface) {
            let is_newest = newest(member.key).is_some_and(|it| core::ptr::eq(it, member));
            if is_newest && !joined_here(member.key) && member.sources.admit(&flow.remote) {
                take(member.key);
            }
        }
        if self.non_members.is_empty() {
            return;
        }
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let bound = wildcards.into_iter().chain([flow.local]);
        let lists = bound.filter_map(|address| self.non_members.get(&(address, flow.local_port)));
        for &(key, hears) in lists.flatten() {
            let hears = if ipv6 { hears.ipv6 } else { hears.ipv4 };
            if hears && !joined_here(key) && newest(key).is_none() {
                take(key);
            }
        }
    }
}

impl Member {
    fn is(&self, key: Key, interface: u32) -> bool {
        self.key == key && self.interface == interface
    }
}

fn remove<T>(table: &mut Table<T>, is_gone: impl Fn(&T) -> bool) -> Vec<(Place, T)> {
    let mut removed = Vec::new();
    table.retain(|&place, entries| {
        removed.extend(
            entries
                .extract_if(.., |it| is_gone(it))
                .map(|it| (place, it)),
        );
        !entries.is_empty()
    });
    removed
}
