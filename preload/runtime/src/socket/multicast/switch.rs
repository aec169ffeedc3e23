//! Moving feeds between the halves of a socket while they run. No single step does that,
//! so for a moment both halves receive, and ours then drops what the kernel's has too.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use rustix::io::Errno;
use sidewire_control::{Reason, log, settings};
use sidewire_stack::Channel;

use super::{Channels, Feed, Feeds, channel_of, filter};
use crate::socket::overlap::Overlap;
use crate::socket::{Manager, Socket};

impl Channels {
    pub(super) fn refuse(&mut self, channel: Channel, reason: Reason) {
        if let Reason::Unavailable(cause) = &reason {
            log::warn_unavailable(cause, settings::current().strict());
        }
        tracing::info!("the group {} is not accelerated: {reason}", channel.group);
        self.refused.insert(channel, reason);
    }

    pub(super) fn held(&self) -> BTreeSet<Feed> {
        self.leases.keys().copied().collect()
    }
}

fn channels_of<'a>(feeds: impl IntoIterator<Item = &'a Feed>) -> BTreeSet<Channel> {
    feeds.into_iter().map(|feed| feed.channel).collect()
}

fn unfiltered(errno: Errno) -> Reason {
    Reason::System("filtering the kernel's copies", errno)
}

/// A change of feeds that is under way.
pub(crate) struct Switch {
    old: Feeds,
    new: Feeds,
}

impl Socket {
    pub(crate) fn needs_switch_to(&self, wanted: &Feeds) -> bool {
        self.our_half()
            .is_some_and(|it| !it.channels.leases.keys().eq(wanted))
    }
}

impl Manager<'_> {
    /// Has our half receive as many of the `wanted` feeds as it can, and no others.
    pub(in crate::socket) fn switch_feeds(&mut self, wanted: Feeds) {
        if self.socket.needs_switch_to(&wanted) {
            self.change_feeds(&wanted);
        }
    }

    /// The same, and renews the filter even if the feeds stay as they are.
    pub(super) fn change_feeds(&mut self, wanted: &Feeds) {
        let overlap = self.begin_overlap();
        let switch = self.begin_switch(wanted);
        self.engine.drive();
        self.end_switch(switch, &overlap);
    }

    pub(crate) fn begin_switch(&mut self, wanted: &Feeds) -> Switch {
        let old = self
            .socket
            .datagram()
            .map(|it| it.channels.held())
            .unwrap_or_default();
        let steered = self.steer_feeds(wanted);
        let new = self.filter_feeds(steered, &old);
        self.keep_feeds(&old, &new);
        Switch { old, new }
    }

    /// The caller has driven since [`Manager::begin_switch`].
    pub(crate) fn end_switch(&mut self, Switch { old, new }: Switch, overlap: &Overlap) {
        let Some(id) = self.socket.datagram().map(|datagram| datagram.id) else {
            return;
        };
        for &channel in channels_of(&old).difference(&channels_of(&new)) {
            self.engine.stack.unsubscribe(id, channel);
        }
        let moved = &old ^ &new;
        self.end_overlap(overlap, |datagram| {
            let channel = channel_of(datagram);
            let senders = [None, Some(datagram.source)].into_iter();
            senders
                .map(|sender| Feed { channel, sender })
                .any(|feed| moved.contains(&feed))
        });
        if !new.is_subset(&old) {
            self.order_after_taking(overlap);
        } else if new != old {
            self.order_after_returning(overlap);
        }
    }

    /// Leaves every channel to the kernel, which has said `errno` for want of our filter's memory.
    pub(super) fn give_up_filter(&mut self, errno: Errno) {
        if let Some(datagram) = self.socket.datagram() {
            for channel in channels_of(&datagram.channels.held()) {
                datagram.channels.refuse(channel, unfiltered(errno));
            }
        }
        self.switch_feeds(BTreeSet::new());
    }

    /// Steers the `wanted` feeds, and gives those of them that now reach us.
    fn steer_feeds(&mut self, wanted: &BTreeSet<Feed>) -> BTreeSet<Feed> {
        let Some(datagram) = self.socket.datagram() else {
            return BTreeSet::new();
        };
        let (channels, port) = (
            &mut datagram.channels,
            datagram.claim.binding.address.port(),
        );
        for &feed in wanted.difference(&channels.held()) {
            let group = SocketAddr::new(feed.channel.group, port);
            match self
                .network
                .claim_group(self.engine, group, feed.channel.interface, feed.sender)
            {
                Ok(lease) => _ = channels.leases.insert(feed, lease),
                Err(reason) => channels.refuse(feed.channel, reason),
            }
        }
        &channels.held() & wanted
    }

    /// Has the kernel socket discard the `steered` feeds, or failing that fewer. Gives which.
    fn filter_feeds(&mut self, steered: BTreeSet<Feed>, old: &BTreeSet<Feed>) -> BTreeSet<Feed> {
        if settings::current().exclusive_multicast() {
            return steered;
        }
        let (fd, was_filtered) = (self.socket.file.fd(), self.socket.has_our_filter());
        self.socket.take_over_kernel_drops(self.engine);
        for feed in &steered {
            self.network.mark_fragments_on(feed.channel.interface);
        }
        let (network, Some(datagram)) = (&self.network, self.socket.datagram()) else {
            return steered;
        };
        let mut chosen = steered;
        while !chosen.is_empty() {
            let list = chosen.iter().copied().collect();
            let Err(errno) = filter::attach(fd, list, |index| network.longest_packet(index)) else {
                break;
            };
            let fewer = Some(&chosen & old).filter(|fewer| *fewer != chosen);
            let fewer = fewer.unwrap_or_default();
            for channel in channels_of(chosen.difference(&fewer)) {
                datagram.channels.refuse(channel, unfiltered(errno));
            }
            chosen = fewer;
            // That filter is still there, and replacing it would take room for two.
            if chosen == *old {
                break;
            }
        }
        datagram.channels.filtered = !chosen.is_empty();
        if was_filtered && chosen.is_empty() {
            filter::detach(fd);
            self.socket.forget_discards();
        }
        chosen
    }

    /// Subscribes to those that are `new`, and stops steering all others.
    fn keep_feeds(&mut self, old: &BTreeSet<Feed>, new: &BTreeSet<Feed>) {
        let Some(datagram) = self.socket.datagram() else {
            return;
        };
        let channels = &mut datagram.channels;
        for channel in channels_of(new.difference(old)) {
            if let Some(sources) = channels.joined.get(&channel) {
                self.engine
                    .stack
                    .subscribe(datagram.id, channel, sources.clone());
            }
        }
        for feed in channels.held().difference(new) {
            if let Some(lease) = channels.leases.remove(feed) {
                self.network.end_lease(lease);
            }
        }
    }
}
