//! Moving feeds between the halves of a socket while they run. No single step does that,
//! so for a moment both halves receive, and ours then drops what the kernel's has too.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use rustix::io::Errno;
use sidewire_control::{Reason, log, settings};
use sidewire_engine::clock;
use sidewire_stack::{Channel, Instant};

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
    /// Those that were wanted in vain, of which our half may have got some datagrams all the same.
    refused: Feeds,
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
        let mut switch = self.begin_switch(wanted);
        self.commit_switch(&mut switch, &overlap);
        self.engine.drive();
        self.end_switch(switch, &overlap, clock::now());
    }

    /// Adds the flow rules.
    pub(crate) fn begin_switch(&mut self, wanted: &Feeds) -> Switch {
        let old = self
            .socket
            .datagram()
            .map(|it| it.channels.held())
            .unwrap_or_default();
        self.subscribe(wanted.difference(&old));
        let new = self.steer_feeds(wanted);
        let refused = wanted - &old;
        Switch { old, new, refused }
    }

    /// Changes the filter, and releases the rules that are left over.
    pub(crate) fn commit_switch(&mut self, switch: &mut Switch, overlap: &Overlap) {
        if switch.new != switch.old {
            // The old filter must judge the copies of all that our half has had, and the
            // datagrams that only the kernel was given.
            self.await_kernel_at(overlap);
        }
        switch.new = self.filter_feeds(std::mem::take(&mut switch.new), &switch.old);
        self.release_feeds_but(&switch.new);
        switch.refused = &switch.refused - &switch.new;
    }

    /// The caller has `driven` since [`Manager::commit_switch`].
    pub(crate) fn end_switch(&mut self, switch: Switch, overlap: &Overlap, driven: Instant) {
        let Switch { old, new, refused } = switch;
        let Some(id) = self.socket.datagram().map(|datagram| datagram.id) else {
            return;
        };
        for &channel in channels_of(old.union(&refused)).difference(&channels_of(&new)) {
            self.engine.stack.unsubscribe(id, channel);
        }
        let moved = &(&old ^ &new) | &refused;
        self.end_overlap(overlap, driven, |datagram| {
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

    /// Comes before the flow rules, since another thread may take their first frames.
    fn subscribe<'a>(&mut self, feeds: impl Iterator<Item = &'a Feed>) {
        let Some(datagram) = self.socket.datagram() else {
            return;
        };
        for channel in channels_of(feeds) {
            if let Some(sources) = datagram.channels.joined.get(&channel) {
                (self.engine.stack).subscribe(datagram.id, channel, sources.clone());
            }
        }
    }

    /// Steers the `wanted` feeds, and gives those of them that now reach us.
    fn steer_feeds(&mut self, wanted: &Feeds) -> Feeds {
        let Some(datagram) = self.socket.datagram() else {
            return Feeds::new();
        };
        let (held, port) = (
            datagram.channels.held(),
            datagram.claim.binding.address.port(),
        );
        let mut steered = &held & wanted;
        for &feed @ Feed { channel, sender } in wanted.difference(&held) {
            let group = SocketAddr::new(channel.group, port);
            let claimed = self.slowly(|network, engine| {
                network.claim_group(engine, group, channel.interface, sender)
            });
            match (claimed, self.socket.datagram()) {
                (Ok(lease), Some(datagram)) => {
                    datagram.channels.leases.insert(feed, lease);
                    steered.insert(feed);
                }
                (Err(reason), Some(datagram)) => datagram.channels.refuse(channel, reason),
                (_, None) => unreachable!("a loan changes no socket's state"),
            }
        }
        steered
    }

    /// Has the kernel socket discard the `steered` feeds, or failing that fewer. Gives which.
    fn filter_feeds(&mut self, steered: BTreeSet<Feed>, old: &BTreeSet<Feed>) -> BTreeSet<Feed> {
        if settings::current().exclusive_multicast() {
            return steered;
        }
        let (fd, was_filtered) = (self.socket.file.fd(), self.socket.has_our_filter());
        self.socket.take_over_kernel_drops(self.engine);
        self.lending(|network| {
            (steered.iter()).for_each(|feed| network.mark_fragments_on(feed.channel.interface));
        });
        let (mut chosen, mut refusals) = (steered, Vec::new());
        while !chosen.is_empty() {
            let list = chosen.iter().copied().collect();
            let attached =
                self.lending(|it| filter::attach(fd, list, |index| it.longest_packet(index)));
            let Err(errno) = attached else {
                break;
            };
            let fewer = Some(&chosen & old).filter(|fewer| *fewer != chosen);
            let fewer = fewer.unwrap_or_default();
            refusals.push((channels_of(chosen.difference(&fewer)), errno));
            chosen = fewer;
            // That filter is still there, and replacing it would take room for two.
            if chosen == *old {
                break;
            }
        }
        if let Some(datagram) = self.socket.datagram() {
            for (channels, errno) in refusals {
                (channels.into_iter())
                    .for_each(|it| datagram.channels.refuse(it, unfiltered(errno)));
            }
            datagram.channels.filtered = !chosen.is_empty();
        }
        if was_filtered && chosen.is_empty() {
            self.lending(|_| filter::detach(fd));
            self.socket.forget_discards();
        }
        chosen
    }

    fn release_feeds_but(&mut self, kept: &Feeds) {
        let Some(datagram) = self.socket.datagram() else {
            return;
        };
        let others = (datagram.channels.leases).extract_if(.., |feed, _| !kept.contains(feed));
        for (_, lease) in others.collect::<Vec<_>>() {
            self.end_lease(lease);
        }
    }
}
