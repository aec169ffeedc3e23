//! A socket's groups as `sidewire stat` shows them.

use std::collections::BTreeSet;

use sidewire_control::Reason;
use sidewire_control::view::{Group, KernelFlow, Via};
use sidewire_stack::Channel;

use crate::runtime::Runtime;
use crate::socket::Role;
use crate::socket::datagram::Datagram;
use crate::table::SocketKey;

const UNHEARD: &str = "the socket is not bound so as to receive it";

impl Runtime {
    fn our_half(&self, key: SocketKey) -> Option<&Datagram> {
        match &self.sockets[key].role {
            Role::Datagram(datagram) => Some(datagram),
            _ => None,
        }
    }

    /// Its memberships from position `from` on. Only a socket that has our half lists any.
    pub(crate) fn describe_groups(
        &self,
        key: SocketKey,
        from: usize,
    ) -> impl Iterator<Item = Group> {
        self.our_half(key).into_iter().flat_map(move |datagram| {
            datagram
                .channels
                .joined
                .keys()
                .skip(from)
                .map(move |&channel| {
                    let accelerated = datagram.channels.holds(channel);
                    let reason = || {
                        self.refusal(datagram, channel)
                            .map_or(UNHEARD.into(), |it| it.to_string())
                    };
                    Group {
                        address: Some(channel.group),
                        interface: self.network.interface_name(channel.interface),
                        accelerated,
                        reason: (!accelerated).then(reason),
                    }
                })
        })
    }

    /// Why our half receives nothing of a channel that the socket is bound so as to hear.
    fn refusal(&self, datagram: &Datagram, channel: Channel) -> Option<Reason> {
        let binding = &datagram.claim.binding;
        let senders = self
            .senders
            .refused(channel, binding.address.port())
            .map(|(_, reason)| reason);
        let refusal = (datagram
            .channels
            .refused
            .get(&channel)
            .into_iter()
            .chain(senders))
        .next();
        let is_awaited = self.network.screens() && super::hears(binding, &channel);
        refusal.cloned().or(is_awaited.then_some(Reason::Screened))
    }

    /// The senders of its groups whose datagrams the kernel delivers.
    pub(in crate::socket) fn refused_senders(&self, key: SocketKey) -> Vec<KernelFlow> {
        let refused = self.our_half(key).into_iter().flat_map(|datagram| {
            let port = datagram.claim.binding.address.port();
            (datagram.channels.joined.keys()).flat_map(move |&it| self.senders.refused(it, port))
        });
        refused
            .map(|(flow, reason)| KernelFlow::of(flow, reason))
            .collect()
    }

    /// The devices that bring it groups, and the one on the way to the group that it last sent to.
    pub(crate) fn devices_of_groups(&self, key: SocketKey) -> Vec<Via> {
        let Some(datagram) = self.our_half(key) else {
            return Vec::new();
        };
        let route = datagram.route.map(|(_, route)| route);
        let sending = route.filter(|it| it.destination.is_multicast());
        let interfaces: BTreeSet<u32> = (datagram.channels.leases.keys())
            .map(|feed| feed.channel.interface)
            .chain(sending.and_then(|route| route.interface))
            .collect();
        let devices = interfaces.into_iter().map(|it| self.network.device_of(it));
        devices.flatten().collect()
    }

    /// Records why a socket that is bound to a group gets nothing from our devices, if that is so.
    pub(super) fn explain_idle_subscriber(&mut self, key: SocketKey) {
        if let Some(
            datagram @ Datagram {
                claim, channels, ..
            },
        ) = self.our_half(key)
            && claim.binding.address.ip().is_multicast()
            && channels.leases.is_empty()
        {
            let reason = channels
                .joined
                .keys()
                .find_map(|&it| self.refusal(datagram, it));
            let fd = self.sockets[key].file.fd();
            self.reasons.record(fd, &reason.unwrap_or(Reason::Unused));
        }
    }
}
