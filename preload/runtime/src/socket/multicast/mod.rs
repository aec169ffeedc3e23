//! Multicast. The kernel socket joins each group, and our half takes over the channels that it can
//! steer. Whatever is not taken over, the kernel goes on delivering.

mod description;
mod drops;
mod filter;
mod gate;
mod kernel_queue;
mod leftover;
mod leftovers;
mod memberships;
mod overhearing;
mod returning;
mod sending;
mod singling;
mod switch;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use libc::{SO_REUSEADDR, SO_REUSEPORT, SOL_IP, SOL_IPV6, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::{self, Candidate};
use sidewire_drivers::Protocol;
use sidewire_network::{Lease, Place};
use sidewire_stack::{Binding, Channel, Overhearing, Sources};
use sidewire_sys::kernel;

use super::{Socket, State, options};
use crate::socket::{Datagram, Manager, Refusal};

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
pub(crate) struct Feed {
    channel: Channel,
    sender: Option<SocketAddr>,
}

pub(crate) type Feeds = BTreeSet<Feed>;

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

    pub(super) fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases.values()
    }

    pub(super) fn into_leases(self) -> impl Iterator<Item = Lease> {
        self.leases.into_values()
    }
}

impl Socket {
    pub(super) fn datagram(&mut self) -> Option<&mut Datagram> {
        match &mut self.state {
            State::Datagram(datagram) => Some(datagram),
            _ => None,
        }
    }

    /// The channels that our half has joined, each with its port.
    pub(crate) fn places(&self) -> impl Iterator<Item = Place> {
        self.our_half().into_iter().flat_map(|datagram| {
            let port = datagram.claim.binding.address.port();
            datagram.channels.joined.keys().map(move |&it| (it, port))
        })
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
        matches!(&self.state, State::Datagram(datagram) if datagram.channels.filtered)
    }
}

/// Whether a socket that is bound so gets the channel's datagrams from the wire.
fn hears(binding: &Binding, channel: &Channel) -> bool {
    let stays_on_the_host =
        matches!(channel.group, IpAddr::V6(group) if group.octets()[1] & 0xf <= 1);
    binding.address.port() != 0
        && binding.takes(&channel.group, channel.interface)
        && !stays_on_the_host
}

fn channel_of(datagram: &sidewire_stack::Datagram) -> Channel {
    Channel {
        interface: datagram.interface,
        group: datagram.destination,
    }
}

impl Manager<'_> {
    /// After the links have changed: the kernel takes over the channels that have lost theirs.
    pub(crate) fn review_channels(&mut self) {
        let channels = self.socket.datagram().map(|it| &mut it.channels);
        let Some(channels) = channels.filter(|it| !it.leases.is_empty()) else {
            return;
        };
        let lost = channels
            .leases
            .iter()
            .filter(|it| !self.network.is_steered(it.1));
        for channel in lost.map(|(feed, _)| feed.channel).collect::<Vec<_>>() {
            channels.refuse(channel, Reason::System("its device", Errno::NETDOWN));
        }
        let mut kept = channels.held();
        kept.retain(|it| !channels.refused.contains_key(&it.channel));
        self.change_feeds(&kept);
        self.explain_idle_subscriber();
    }

    /// For a datagram that the kernel's half has delivered. The kernel does not say by which
    /// interface it came, so it stands for each on which the socket has joined the group. Gives
    /// the places at which its sender is news.
    pub(super) fn hear_sender(&mut self, group: SocketAddr, sender: SocketAddr) -> Vec<Place> {
        let (fd, half) = (self.socket.fd(), self.socket.our_half());
        let is_refused =
            |it: &Channel| half.is_none_or(|half| half.channels.refused.contains_key(it));
        let places = self
            .socket
            .places()
            .filter(|it| (it.0.group, it.1) == (group.ip(), group.port()));
        let places = places.filter(|it| !is_refused(&it.0));
        places
            .filter(|&it| self.network.hear_sender(fd, it, sender))
            .collect()
    }

    /// Sets an option of a UDP socket that bears on multicast. False if it is some other.
    pub(super) fn set_multicast_option(
        &mut self,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Result<bool, Refusal> {
        let fd = self.socket.file.fd();
        match (level, name) {
            _ if self.socket.protocol != Protocol::Udp => return Ok(false),
            _ if options::is_for_multicast(level, name) => {
                // What has arrived so far is judged by the old memberships.
                self.engine.drive();
                match self.lending(|_| kernel::set_option(fd, level, name, value)) {
                    Err(errno @ (Errno::NOBUFS | Errno::NOMEM))
                        if self.socket.has_our_filter()
                            && filter::may_crowd_out(fd, value.len()) =>
                    {
                        self.give_up_filter(errno);
                        self.lending(|_| kernel::set_option(fd, level, name, value))?;
                    }
                    outcome => outcome?,
                }
                self.follow_option(level, name, value)?;
                self.reconsider_overhearing();
            }
            // They share out unicast only, which is then left to the kernel.
            (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT)
                if name == SO_REUSEADDR && self.socket.is_ours()
                    || name == SO_REUSEPORT
                        && (!self.socket.is_ours() || self.socket.multicast.is_some()) =>
            {
                kernel::set_option(fd, level, name, value)?;
                if let Some(claim) = self.socket.datagram().map(|it| it.claim) {
                    self.move_datagram_socket(claim);
                }
            }
            (SOL_SOCKET, _) if filter::is_option(name) && self.socket.has_our_filter() => {
                self.switch_feeds(BTreeSet::new());
                let outcome = self.set_option(level, name, value);
                if !matches!(outcome, Err(Refusal::Leave(..))) {
                    self.follow_groups(None);
                }
                outcome?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn follow_option(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<(), Refusal> {
        let fd = self.socket.file.fd();
        let group = memberships::group_named(level, name, value);
        let multicast = self.socket.multicast();
        match group {
            Some(group) => _ = multicast.groups.insert(group),
            None => multicast.sending.follow(fd, level, name, value),
        }
        match self.socket.state {
            State::Fresh => self.follow_naming(true),
            _ if group.is_some() => {
                self.follow_groups(group);
                Ok(self.insist_on_devices(group)?)
            }
            _ => {
                self.follow_overhearing();
                Ok(())
            }
        }
    }

    /// Under `--strict`, fails if the device for this group, or for any, is unavailable.
    pub(super) fn insist_on_devices(&mut self, group: Option<IpAddr>) -> Result<(), Errno> {
        let datagram = self.socket.datagram();
        let mut refused = datagram.iter().flat_map(|it| &it.channels.refused);
        let is_lacking = |(channel, reason): (&Channel, &Reason)| {
            group.is_none_or(|it| it == channel.group) && matches!(reason, Reason::Unavailable(_))
        };
        match settings::current().strict() && refused.any(is_lacking) {
            true => Err(Errno::NODEV),
            false => Ok(()),
        }
    }

    /// For a socket that has just got our half. Another process may have changed its options.
    pub(super) fn take_on_groups(&mut self) {
        if let Some(multicast) = &mut self.socket.multicast {
            multicast.sending.read(self.socket.file.fd());
        }
        self.socket.take_over_kernel_drops(self.engine);
        self.let_kernel_go_first(0);
        self.follow_groups(None);
    }

    /// Brings our half into line with the kernel's memberships of one group, or of all.
    pub(super) fn follow_groups(&mut self, changed: Option<IpAddr>) {
        let State::Datagram(_) = &self.socket.state else {
            return;
        };
        let all = self
            .socket
            .multicast
            .iter()
            .flat_map(|it| &it.groups)
            .copied();
        let groups = changed.map_or_else(|| all.collect(), |group| vec![group]);
        if !groups.is_empty() {
            let obstacle = self.join_network().err();
            for group in groups {
                self.read_memberships(group, obstacle.as_ref());
            }
            let wanted = self.wanted_feeds();
            self.switch_feeds(wanted);
        }
        if changed.is_none() {
            self.follow_overhearing();
        }
        self.explain_idle_subscriber();
    }

    fn read_memberships(&mut self, group: IpAddr, obstacle: Option<&Reason>) {
        let fd = self.socket.file.fd();
        let joined: Vec<_> = self.lending(|network| {
            let channels =
                (network.interface_indices()).map(|interface| Channel { interface, group });
            (channels.filter_map(|it| Some((it, memberships::sources(fd, it)?)))).collect()
        });
        let (Some(multicast), State::Datagram(datagram)) =
            (&mut self.socket.multicast, &mut self.socket.state)
        else {
            return;
        };
        let channels = &mut datagram.channels;
        channels.joined.retain(|channel, _| channel.group != group);
        channels.refused.retain(|channel, _| channel.group != group);
        if joined.is_empty() {
            multicast.groups.remove(&group);
        }
        for (channel, sources) in joined {
            if channels.holds(channel) {
                self.engine
                    .stack
                    .subscribe(datagram.id, channel, sources.clone());
            } else if let Some(reason) = obstacle {
                channels.refuse(channel, reason.clone());
            }
            channels.joined.insert(channel, sources);
        }
    }

    /// Refuses the channels that our half may not receive, and gives what it may of the others.
    pub(crate) fn wanted_feeds(&mut self) -> BTreeSet<Feed> {
        let mut wanted = BTreeSet::new();
        let Some(Datagram {
            channels, claim, ..
        }) = self.socket.datagram()
        else {
            return wanted;
        };
        let (port, remote) = (claim.binding.address.port(), claim.remote);
        let mut joined: Vec<Channel> = channels.joined.keys().copied().collect();
        joined.retain(|it| hears(&claim.binding, it) && !channels.refused.contains_key(it));
        let unsteerable: Vec<IpAddr> = self.network.unsteerable_on(port).collect();
        let (overheard, mut refused) = (channels.overheard.group(), Vec::new());
        for channel in joined {
            let local = SocketAddr::new(channel.group, port);
            let chosen =
                (settings::current().selection()).check(Candidate::Datagram { local, remote });
            let chosen = match overheard {
                Some(group) => Err(Reason::Overhears(group)),
                None if unsteerable.contains(&channel.group) => Err(Reason::UnsteerableDatagrams),
                None => chosen,
            };
            let open =
                |()| self.slowly(|network, engine| network.open_link_on(engine, channel.interface));
            match chosen.and_then(open) {
                Err(reason) => refused.push((channel, reason)),
                Ok(()) if self.network.screens() => {
                    let allowed = self
                        .network
                        .senders((channel, port))
                        .filter(|it| it.1.is_ok());
                    wanted.extend(allowed.map(|(flow, _)| Feed {
                        channel,
                        sender: Some(flow.remote),
                    }));
                }
                Ok(()) => {
                    _ = wanted.insert(Feed {
                        channel,
                        sender: None,
                    })
                }
            }
        }
        if let Some(datagram) = self.socket.datagram() {
            (refused.into_iter()).for_each(|(it, reason)| datagram.channels.refuse(it, reason));
        }
        wanted
    }

    /// Where the kernel gets the groups too, it serves those who have not joined them.
    fn follow_overhearing(&mut self) {
        if let State::Datagram(datagram) = &self.socket.state
            && settings::current().exclusive_multicast()
        {
            let is_on = |level, name| kernel::int_option(self.socket.file.fd(), level, name) != 0;
            let overhearing = Overhearing {
                ipv4: is_on(SOL_IP, libc::IP_MULTICAST_ALL),
                ipv6: is_on(SOL_IPV6, libc::IPV6_MULTICAST_ALL),
            };
            self.engine.stack.overhear(datagram.id, overhearing);
        }
    }
}
