//! A socket's groups as `sidewire stat` shows them.

use std::collections::BTreeSet;

use sidewire_stack::Channel;

use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::socket::Role;
use crate::socket::datagram::Datagram;
use crate::table::SocketKey;
use crate::view::{Group, Via};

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
        let channels = self.our_half(key).map(|datagram| &*datagram.channels);
        channels.into_iter().flat_map(move |channels| {
            channels.joined.keys().skip(from).map(move |channel| {
                let accelerated = channels.leases.contains_key(channel);
                let refusal = channels.refused.get(channel).map(Reason::to_string);
                Group {
                    address: Some(channel.group),
                    interface: self.network.interface_name(channel.interface),
                    accelerated,
                    reason: (!accelerated).then(|| refusal.unwrap_or(UNHEARD.into())),
                }
            })
        })
    }

    /// The devices that bring it groups, and the one on the way to the group that it last sent to.
    pub(crate) fn devices_of_groups(&self, key: SocketKey) -> Vec<Via> {
        let Some(datagram) = self.our_half(key) else {
            return Vec::new();
        };
        let route = datagram.route.map(|(_, route)| route);
        let sending = route.filter(|it| it.destination.is_multicast());
        let interfaces: BTreeSet<u32> = (datagram.channels.leases.keys())
            .map(|&Channel { interface, .. }| interface)
            .chain(sending.and_then(|route| route.interface))
            .collect();
        let devices = interfaces.into_iter().map(|it| self.network.device_of(it));
        devices.flatten().collect()
    }

    /// Records why a socket that is bound to a group gets nothing from our devices, if that is so.
    pub(super) fn explain_idle_subscriber(&mut self, key: SocketKey) {
        if let Some(Datagram {
            claim, channels, ..
        }) = self.our_half(key)
            && claim.binding.address.ip().is_multicast()
            && channels.leases.is_empty()
        {
            let reason = channels.refused.values().next().cloned();
            let fd = self.sockets[key].file.fd();
            self.reasons.record(fd, &reason.unwrap_or(Reason::Unused));
        }
    }
}
