//! Moving feeds between the halves of a socket while they run. No single step does that,
//! so for a moment both halves receive, and ours then drops what the kernel's has too.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_stack::Channel;

use super::{Channels, Feed, channel_of, filter};
use crate::runtime::Runtime;
use crate::start;
use crate::table::SocketKey;

impl Channels {
    pub(super) fn refuse(&mut self, channel: Channel, reason: Reason) {
        if let Reason::Unavailable(cause) = &reason {
            start::warn_unavailable(cause, start::settings().strict());
        }
        tracing::info!("the group {} is not accelerated: {reason}", channel.group);
        self.refused.insert(channel, reason);
    }

    fn held(&self) -> BTreeSet<Feed> {
        self.leases.keys().copied().collect()
    }
}

fn channels_of<'a>(feeds: impl IntoIterator<Item = &'a Feed>) -> BTreeSet<Channel> {
    feeds.into_iter().map(|feed| feed.channel).collect()
}

fn unfiltered(errno: Errno) -> Reason {
    Reason::System("filtering the kernel's copies", errno)
}

impl Runtime {
    /// Leaves every channel to the kernel, which has said `errno` for want of our filter's memory.
    pub(super) fn give_up_filter(&mut self, key: SocketKey, errno: Errno) {
        if let Some(datagram) = self.sockets[key].datagram() {
            for channel in channels_of(&datagram.channels.held()) {
                datagram.channels.refuse(channel, unfiltered(errno));
            }
        }
        self.switch_feeds(key, BTreeSet::new());
    }

    /// Has our half receive as many of the `wanted` feeds as it can, and no others.
    pub(in crate::socket) fn switch_feeds(&mut self, key: SocketKey, wanted: BTreeSet<Feed>) {
        self.switch_feeds_together(vec![(key, wanted)]);
    }

    /// The same for several sockets, any of which may get frames by another's flow rule.
    pub(super) fn switch_feeds_together(&mut self, mut wishes: Vec<(SocketKey, BTreeSet<Feed>)>) {
        wishes.retain(|(key, wanted)| {
            let datagram = self.sockets[*key].datagram();
            datagram.is_some_and(|datagram| !datagram.channels.leases.keys().eq(wanted))
        });
        if !wishes.is_empty() {
            self.change_feeds(&wishes);
        }
    }

    /// The same, and renews the filters even if the feeds stay as they are.
    pub(super) fn change_feeds(&mut self, wishes: &[(SocketKey, BTreeSet<Feed>)]) {
        let overlaps: Vec<_> = wishes
            .iter()
            .map(|&(key, _)| self.begin_overlap(key))
            .collect();
        let mut changes = Vec::new();
        for &(key, ref wanted) in wishes {
            let old = self.sockets[key].datagram().map(|it| it.channels.held());
            let old = old.unwrap_or_default();
            let steered = self.steer_feeds(key, wanted);
            let new = self.filter_feeds(key, steered, &old);
            self.keep_feeds(key, &old, &new);
            changes.push((key, old, new));
        }
        self.drive();
        for ((key, old, new), overlap) in changes.into_iter().zip(overlaps) {
            let Some(id) = self.sockets[key].datagram().map(|datagram| datagram.id) else {
                continue;
            };
            for &channel in channels_of(&old).difference(&channels_of(&new)) {
                self.stack.unsubscribe(id, channel);
            }
            let moved = &old ^ &new;
            self.end_overlap(key, &overlap, |datagram| {
                let channel = channel_of(datagram);
                let senders = [None, Some(datagram.source)].into_iter();
                senders
                    .map(|sender| Feed { channel, sender })
                    .any(|feed| moved.contains(&feed))
            });
            if !new.is_subset(&old) {
                self.order_after_taking(key, &overlap);
            } else if new != old {
                self.order_after_returning(key, &overlap);
            }
        }
    }

    /// Gives those that now reach us.
    fn steer_feeds(&mut self, key: SocketKey, wanted: &BTreeSet<Feed>) -> BTreeSet<Feed> {
        let Some(datagram) = self.sockets[key].datagram() else {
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
                .claim_group(group, feed.channel.interface, feed.sender)
            {
                Ok(lease) => _ = channels.leases.insert(feed, lease),
                Err(reason) => channels.refuse(feed.channel, reason),
            }
        }
        &channels.held() & wanted
    }

    /// Has the kernel socket discard the `steered` feeds, or failing that fewer. Gives which.
    fn filter_feeds(
        &mut self,
        key: SocketKey,
        steered: BTreeSet<Feed>,
        old: &BTreeSet<Feed>,
    ) -> BTreeSet<Feed> {
        if start::settings().exclusive_multicast() {
            return steered;
        }
        let socket = &self.sockets[key];
        let (fd, was_filtered) = (socket.file.fd(), socket.has_our_filter());
        self.take_over_kernel_drops(key);
        for feed in &steered {
            self.network.mark_fragments_on(feed.channel.interface);
        }
        let (network, Some(datagram)) = (&self.network, self.sockets[key].datagram()) else {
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
            self.sockets[key].forget_discards();
        }
        chosen
    }

    /// Subscribes to those that are `new`, and stops steering all others.
    fn keep_feeds(&mut self, key: SocketKey, old: &BTreeSet<Feed>, new: &BTreeSet<Feed>) {
        let Some(datagram) = self.sockets[key].datagram() else {
            return;
        };
        let channels = &mut datagram.channels;
        for channel in channels_of(new.difference(old)) {
            if let Some(sources) = channels.joined.get(&channel) {
                self.stack.subscribe(datagram.id, channel, sources.clone());
            }
        }
        for feed in channels.held().difference(new) {
            if let Some(lease) = channels.leases.remove(feed) {
                self.network.end_lease(lease);
            }
        }
    }
}
