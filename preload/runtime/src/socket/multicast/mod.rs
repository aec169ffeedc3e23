//! Multicast. The kernel socket joins each group, and our half takes over the channels that it can
//! steer. Whatever is not taken over, the kernel goes on delivering.

mod description;
mod drops;
mod filter;
mod leftovers;
mod memberships;
mod overhearing;
mod senders;
mod sending;
mod switch;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use libc::{SO_REUSEADDR, SO_REUSEPORT, SOL_IP, SOL_IPV6, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::Candidate;
use sidewire_drivers::Protocol;
use sidewire_stack::{Binding, Channel, Overhearing, Sources};
use sidewire_sys::kernel;

use super::datagram::Datagram;
use super::{Role, Socket};
use crate::network::Lease;
use crate::outcome::Outcome;
use crate::runtime::Runtime;
use crate::start;
use crate::table::SocketKey;

pub(crate) use senders::Senders;

/// What a socket that uses multicast, or has overflowed, keeps whichever half is carrying it.
#[derive(Default)]
pub(crate) struct Multicast {
    /// Those that it may have joined. The kernel cannot be asked for a list.
    groups: BTreeSet<IpAddr>,
    sending: sending::Sending,
    drops: drops::Drops,
    leftovers: Option<leftovers::Leftovers>,
}

/// What moves between the halves as one: a channel's datagrams from one sender, or from all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::socket) struct Feed {
    channel: Channel,
    sender: Option<SocketAddr>,
}

/// The memberships of an accelerated socket.
#[derive(Default)]
pub(crate) struct Channels {
    /// As the kernel has them.
    joined: BTreeMap<Channel, Sources>,
    /// What our half receives of them.
    leases: BTreeMap<Feed, Lease>,
    /// Those that it cannot receive, and why.
    refused: BTreeMap<Channel, Reason>,
    /// The kernel socket has a filter of ours.
    filtered: bool,
    overheard: overhearing::Overheard,
}

impl Channels {
    /// Whether our half receives any of the channel.
    fn holds(&self, channel: Channel) -> bool {
        let mut from_there = self.leases.range(
            Feed {
                channel,
                sender: None,
            }..,
        );
        from_there
            .next()
            .is_some_and(|(feed, _)| feed.channel == channel)
    }

    pub(super) fn has_feeds(&self) -> bool {
        !self.leases.is_empty()
    }

    pub(super) fn into_leases(self) -> impl Iterator<Item = Lease> {
        self.leases.into_values()
    }
}

impl Socket {
    pub(super) fn datagram(&mut self) -> Option<&mut Datagram> {
        match &mut self.role {
            Role::Datagram(datagram) => Some(datagram),
            _ => None,
        }
    }

    /// Marks it as a user of multicast.
    pub(super) fn multicast(&mut self) -> &mut Multicast {
        let fd = self.file.fd();
        self.multicast.get_or_insert_with(|| {
            let mut multicast = Box::<Multicast>::default();
            multicast.sending.read(fd);
            multicast
        })
    }

    /// Whether the filter that the kernel would show is not the program's.
    pub(super) fn has_our_filter(&self) -> bool {
        matches!(&self.role, Role::Datagram(datagram) if datagram.channels.filtered)
    }
}

/// Whether the option joins or leaves a group, or says how to send to one.
pub(super) fn is_option(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (
            SOL_IP,
            libc::IP_MULTICAST_IF..=libc::MCAST_MSFILTER | libc::IP_MULTICAST_ALL
        ) | (
            SOL_IPV6,
            libc::IPV6_MULTICAST_IF..=libc::IPV6_DROP_MEMBERSHIP
        ) | (
            SOL_IPV6,
            libc::MCAST_JOIN_GROUP..=libc::MCAST_MSFILTER | libc::IPV6_MULTICAST_ALL
        )
    )
}

/// Whether a socket that is bound so gets the channel's datagrams from the wire.
fn hears(binding: &Binding, channel: &Channel) -> bool {
    let stays_on_the_host =
        matches!(channel.group, IpAddr::V6(group) if group.octets()[1] & 0xf <= 1);
    binding.address.port() != 0
        && binding.takes(&channel.group, channel.interface)
        && !stays_on_the_host
}

impl Runtime {
    /// Sets an option of a UDP socket that bears on multicast. False if it is some other.
    pub(super) fn set_multicast_option(
        &mut self,
        key: SocketKey,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Outcome<bool> {
        let socket = &self.sockets[key];
        let fd = socket.file.fd();
        match (level, name) {
            _ if socket.protocol != Protocol::Udp => return Ok(false),
            _ if is_option(level, name) => {
                // What has arrived so far is judged by the old memberships.
                self.drive();
                match kernel::set_option(fd, level, name, value) {
                    Err(errno @ (Errno::NOBUFS | Errno::NOMEM))
                        if self.sockets[key].has_our_filter()
                            && filter::may_crowd_out(fd, value.len()) =>
                    {
                        self.give_up_filter(key, errno);
                        kernel::set_option(fd, level, name, value)?;
                    }
                    outcome => outcome?,
                }
                self.follow_option(key, level, name, value)?;
                self.reconsider_overhearing(key);
            }
            // They share out unicast only, which is then left to the kernel.
            (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT)
                if name == SO_REUSEADDR && socket.is_ours()
                    || name == SO_REUSEPORT
                        && (!socket.is_ours() || socket.multicast.is_some()) =>
            {
                kernel::set_option(fd, level, name, value)?;
                if let Some(claim) = self.sockets[key].datagram().map(|it| it.claim) {
                    self.move_datagram_socket(key, claim);
                }
            }
            (SOL_SOCKET, _) if filter::is_option(name) && socket.has_our_filter() => {
                self.switch_feeds(key, BTreeSet::new());
                let outcome = self.set_option(key, level, name, value);
                if self.sockets.contains(key) {
                    self.follow_groups(key, None);
                }
                outcome?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn follow_option(
        &mut self,
        key: SocketKey,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Outcome<()> {
        let socket = &mut self.sockets[key];
        let fd = socket.file.fd();
        let group = memberships::group_named(level, name, value);
        let multicast = socket.multicast();
        match group {
            Some(group) => _ = multicast.groups.insert(group),
            None => multicast.sending.follow(fd, level, name, value),
        }
        match socket.role {
            Role::Fresh => self.name_datagram_socket(key, |_| Ok(())),
            _ if group.is_some() => {
                self.follow_groups(key, group);
                Ok(self.insist_on_devices(key, group)?)
            }
            _ => {
                self.follow_overhearing(key);
                Ok(())
            }
        }
    }

    /// Under `--strict`, fails if the device for this group, or for any, is unavailable.
    pub(super) fn insist_on_devices(
        &mut self,
        key: SocketKey,
        group: Option<IpAddr>,
    ) -> Result<(), Errno> {
        let datagram = self.sockets.get_mut(key).and_then(Socket::datagram);
        let mut refused = datagram.iter().flat_map(|it| &it.channels.refused);
        let is_lacking = |(channel, reason): (&Channel, &Reason)| {
            group.is_none_or(|it| it == channel.group) && matches!(reason, Reason::Unavailable(_))
        };
        match start::settings().strict() && refused.any(is_lacking) {
            true => Err(Errno::NODEV),
            false => Ok(()),
        }
    }

    /// For a socket that has just got our half. Another process may have changed its options.
    pub(super) fn take_on_groups(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        if let Some(multicast) = &mut socket.multicast {
            multicast.sending.read(socket.file.fd());
        }
        self.take_over_kernel_drops(key);
        self.let_kernel_go_first(key, 0);
        self.follow_groups(key, None);
    }

    /// Brings our half into line with the kernel's memberships of one group, or of all.
    pub(super) fn follow_groups(&mut self, key: SocketKey, changed: Option<IpAddr>) {
        let socket = &self.sockets[key];
        let (fd, Role::Datagram(_)) = (socket.file.fd(), &socket.role) else {
            return;
        };
        let all = socket.multicast.iter().flat_map(|it| &it.groups).copied();
        let groups = changed.map_or_else(|| all.collect(), |group| vec![group]);
        if !groups.is_empty() {
            let obstacle = self.join_network(fd).err();
            for group in groups {
                self.read_memberships(key, group, obstacle.as_ref());
            }
            let wanted = self.wanted_feeds(key);
            self.switch_feeds(key, wanted);
        }
        if changed.is_none() {
            self.follow_overhearing(key);
        }
        self.explain_idle_subscriber(key);
    }

    fn read_memberships(&mut self, key: SocketKey, group: IpAddr, obstacle: Option<&Reason>) {
        let socket = &mut self.sockets[key];
        let (fd, Some(multicast), Role::Datagram(datagram)) =
            (socket.file.fd(), &mut socket.multicast, &mut socket.role)
        else {
            return;
        };
        let channels = &mut datagram.channels;
        channels.joined.retain(|channel, _| channel.group != group);
        channels.refused.retain(|channel, _| channel.group != group);
        let before = channels.joined.len();
        for interface in self.network.interface_indices() {
            let channel = Channel { interface, group };
            let Some(sources) = memberships::sources(fd, channel) else {
                continue;
            };
            if channels.holds(channel) {
                self.stack.subscribe(datagram.id, channel, sources.clone());
            } else if let Some(reason) = obstacle {
                channels.refuse(channel, reason.clone());
            }
            channels.joined.insert(channel, sources);
        }
        if channels.joined.len() == before {
            multicast.groups.remove(&group);
        }
    }

    /// Refuses the channels that our half may not receive, and gives what it may of the others.
    fn wanted_feeds(&mut self, key: SocketKey) -> BTreeSet<Feed> {
        let mut wanted = BTreeSet::new();
        let Some(Datagram {
            channels, claim, ..
        }) = self.sockets[key].datagram()
        else {
            return wanted;
        };
        let (port, remote) = (claim.binding.address.port(), claim.remote);
        let mut joined: Vec<Channel> = channels.joined.keys().copied().collect();
        joined.retain(|it| hears(&claim.binding, it) && !channels.refused.contains_key(it));
        let unsteerable: Vec<IpAddr> = self.network.unsteerable_on(port).collect();
        for channel in joined {
            let local = SocketAddr::new(channel.group, port);
            let chosen =
                (start::settings().selection()).check(Candidate::Datagram { local, remote });
            let chosen = match channels.overheard.group {
                Some(group) => Err(Reason::Overhears(group)),
                None if unsteerable.contains(&channel.group) => Err(Reason::UnsteerableDatagrams),
                None => chosen,
            };
            match chosen.and_then(|()| self.network.open_link_on(channel.interface)) {
                Err(reason) => channels.refuse(channel, reason),
                Ok(()) if self.network.screens() => {
                    wanted.extend(self.senders.allowed(channel, port))
                }
                Ok(()) => {
                    _ = wanted.insert(Feed {
                        channel,
                        sender: None,
                    })
                }
            }
        }
        wanted
    }

    /// Where the kernel gets the groups too, it serves those who have not joined them.
    fn follow_overhearing(&mut self, key: SocketKey) {
        let socket = &self.sockets[key];
        if let Role::Datagram(datagram) = &socket.role
            && start::settings().exclusive_multicast()
        {
            let is_on = |level, name| kernel::int_option(socket.file.fd(), level, name) != 0;
            let overhearing = Overhearing {
                ipv4: is_on(SOL_IP, libc::IP_MULTICAST_ALL),
                ipv6: is_on(SOL_IPV6, libc::IPV6_MULTICAST_ALL),
            };
            self.stack.overhear(datagram.id, overhearing);
        }
    }

    /// After the links have changed: the kernel takes over the channels that have lost theirs.
    pub(crate) fn review_channels(&mut self) {
        for key in self.socket_keys() {
            let datagram = self.sockets.get_mut(key).and_then(Socket::datagram);
            let channels = datagram.map(|datagram| &mut datagram.channels);
            let Some(channels) = channels.filter(|it| !it.leases.is_empty()) else {
                continue;
            };
            let leases = channels.leases.iter();
            let lost = leases.filter(|(_, lease)| !self.network.is_steered(lease));
            for channel in lost.map(|(feed, _)| feed.channel).collect::<Vec<_>>() {
                channels.refuse(channel, Reason::System("its device", Errno::NETDOWN));
            }
            let held = channels.leases.keys().copied();
            let kept = held.filter(|it| !channels.refused.contains_key(&it.channel));
            let kept = kept.collect();
            self.change_feeds(&[(key, kept)]);
            self.explain_idle_subscriber(key);
        }
    }
}

fn channel_of(datagram: &sidewire_stack::Datagram) -> Channel {
    Channel {
        interface: datagram.interface,
        group: datagram.destination,
    }
}
