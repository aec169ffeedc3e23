//! Moving channels between the halves of a socket while their feeds run. No single step does that,
//! so for a moment both halves receive, and ours then drops what the kernel's has too.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use rustix::io::Errno;
use sidewire_stack::Channel;

use super::{Channels, filter};
use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::settings::Candidate;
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

    fn held(&self) -> BTreeSet<Channel> {
        self.leases.keys().copied().collect()
    }
}

fn unfiltered(errno: Errno) -> Reason {
    Reason::System("filtering the kernel's copies", errno)
}

impl Runtime {
    /// Leaves every channel to the kernel, which has said `errno` for want of our filter's memory.
    pub(super) fn give_up_filter(&mut self, key: SocketKey, errno: Errno) {
        if let Some(datagram) = self.sockets[key].datagram() {
            for channel in datagram.channels.held() {
                datagram.channels.refuse(channel, unfiltered(errno));
            }
        }
        self.switch_channels(key, &BTreeSet::new());
    }

    /// Has our half receive as many of the `wanted` channels as it can, and no others.
    pub(crate) fn switch_channels(&mut self, key: SocketKey, wanted: &BTreeSet<Channel>) {
        let datagram = self.sockets[key].datagram();
        if datagram.is_some_and(|datagram| !datagram.channels.leases.keys().eq(wanted)) {
            self.change_channels(key, wanted);
        }
    }

    /// The same, and renews the filter even if the channels stay as they are.
    pub(super) fn change_channels(&mut self, key: SocketKey, wanted: &BTreeSet<Channel>) {
        let Some(id) = self.sockets[key].datagram().map(|datagram| datagram.id) else {
            return;
        };
        let overlap = self.begin_overlap(key, id);
        let old = self.sockets[key].datagram().map(|it| it.channels.held());
        let old = old.unwrap_or_default();
        let steered = self.steer_channels(key, wanted);
        let new = self.filter_channels(key, steered, &old);
        self.keep_channels(key, &old, &new);
        self.drive();
        for &channel in old.difference(&new) {
            self.stack.unsubscribe(id, channel);
        }
        self.end_overlap(key, &overlap, &(&old ^ &new));
        if !new.is_subset(&old) {
            self.let_kernel_go_first(key);
        } else if new != old {
            self.let_ours_go_first(key, &overlap);
        }
    }

    /// Gives those that now reach us.
    fn steer_channels(&mut self, key: SocketKey, wanted: &BTreeSet<Channel>) -> BTreeSet<Channel> {
        let Some(datagram) = self.sockets[key].datagram() else {
            return BTreeSet::new();
        };
        let (channels, claim) = (&mut datagram.channels, datagram.claim);
        for &channel in wanted.difference(&channels.held()) {
            let local = SocketAddr::new(channel.group, claim.binding.address.port());
            let remote = claim.remote;
            let chosen =
                (start::settings().selection()).check(Candidate::Datagram { local, remote });
            match chosen.and_then(|()| self.network.claim_group(local, channel.interface)) {
                Ok(lease) => _ = channels.leases.insert(channel, lease),
                Err(reason) => channels.refuse(channel, reason),
            }
        }
        &channels.held() & wanted
    }

    /// Has the kernel socket discard the `steered` channels, or failing that fewer. Gives which.
    fn filter_channels(
        &mut self,
        key: SocketKey,
        steered: BTreeSet<Channel>,
        old: &BTreeSet<Channel>,
    ) -> BTreeSet<Channel> {
        if start::settings().exclusive_multicast() {
            return steered;
        }
        let socket = &self.sockets[key];
        let (fd, was_filtered) = (socket.file.fd(), socket.has_our_filter());
        self.take_over_kernel_drops(key);
        for channel in &steered {
            self.network.mark_fragments_on(channel.interface);
        }
        let (network, Some(datagram)) = (&self.network, self.sockets[key].datagram()) else {
            return steered;
        };
        let mut chosen = steered;
        while !chosen.is_empty() {
            let list: Vec<Channel> = chosen.iter().copied().collect();
            let Err(errno) = filter::attach(fd, &list, |index| network.longest_packet(index))
            else {
                break;
            };
            let fewer = Some(&chosen & old).filter(|fewer| *fewer != chosen);
            let fewer = fewer.unwrap_or_default();
            for &channel in chosen.difference(&fewer) {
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
    fn keep_channels(&mut self, key: SocketKey, old: &BTreeSet<Channel>, new: &BTreeSet<Channel>) {
        let Some(datagram) = self.sockets[key].datagram() else {
            return;
        };
        let channels = &mut datagram.channels;
        for channel in new.difference(old) {
            if let Some(sources) = channels.joined.get(channel) {
                self.stack.subscribe(datagram.id, *channel, sources.clone());
            }
        }
        for channel in channels.held().difference(new) {
            if let Some(lease) = channels.leases.remove(channel) {
                self.network.end_lease(lease);
            }
        }
    }
}
