//! A socket's groups as `sidewire stat` shows them.

use std::collections::BTreeSet;

use sidewire_control::Reason;
use sidewire_control::view::{Group, KernelFlow, Via};
use sidewire_engine::Engine;
use sidewire_network::Network;
use sidewire_stack::Channel;

use crate::socket::{Datagram, Manager, Socket, State};

const UNHEARD: &str = "the socket is not bound so as to receive it";

impl Socket {
    pub(in crate::socket) fn our_half(&self) -> Option<&Datagram> {
        match &self.state {
            State::Datagram(datagram) => Some(datagram),
            _ => None,
        }
    }

    /// Its memberships from position `from` on. Only a socket that has our half lists any.
    pub(crate) fn describe_groups(
        &self,
        engine: &Engine,
        network: &Network,
        from: usize,
    ) -> impl Iterator<Item = Group> {
        self.our_half().into_iter().flat_map(move |datagram| {
            datagram
                .channels
                .joined
                .keys()
                .skip(from)
                .map(move |&channel| {
                    let accelerated = datagram.channels.holds(channel);
                    let reason = || {
                        self.refusal(engine, network, datagram, channel)
                            .map_or(UNHEARD.into(), |it| it.to_string())
                    };
                    Group {
                        address: Some(channel.group),
                        interface: network.interface_name(channel.interface),
                        accelerated,
                        reason: (!accelerated).then(reason),
                    }
                })
        })
    }

    /// Why our half receives nothing of a channel that the socket is bound so as to hear.
    fn refusal(
        &self,
        engine: &Engine,
        network: &Network,
        datagram: &Datagram,
        channel: Channel,
    ) -> Option<Reason> {
        let binding = &datagram.claim.binding;
        let senders = network.senders((channel, binding.address.port()));
        let senders = senders.filter_map(|it| it.1.as_ref().err());
        let refusal = (datagram
            .channels
            .refused
            .get(&channel)
            .into_iter()
            .chain(senders))
        .next();
        let is_awaited = engine.links.routing().screens && super::hears(binding, &channel);
        refusal.cloned().or(is_awaited.then_some(Reason::Screened))
    }

    /// The senders of its groups whose datagrams the kernel delivers.
    pub(in crate::socket) fn refused_senders(&self, network: &Network) -> Vec<KernelFlow> {
        let senders = self.places().flat_map(|it| network.senders(it));
        (senders.filter_map(|(flow, verdict)| Some(KernelFlow::of(flow, verdict.as_ref().err()?))))
            .collect()
    }

    /// The devices that bring it groups, and the one on the way to the group that it last sent to.
    pub(crate) fn devices_of_groups(&self, network: &Network) -> Vec<Via> {
        let Some(datagram) = self.our_half() else {
            return Vec::new();
        };
        let route = datagram.route.map(|(_, route)| route);
        let sending = route.filter(|it| it.destination.is_multicast());
        let interfaces: BTreeSet<u32> = (datagram.channels.leases.keys())
            .map(|feed| feed.channel.interface)
            .chain(sending.and_then(|route| route.interface))
            .collect();
        let devices = interfaces.into_iter().map(|it| network.device_of(it));
        devices.flatten().collect()
    }
}

impl Manager<'_> {
    /// Records why a socket that is bound to a group gets nothing from our devices, if that is so.
    pub(super) fn explain_idle_subscriber(&mut self) {
        if let Some(
            datagram @ Datagram {
                claim, channels, ..
            },
        ) = self.socket.our_half()
            && claim.binding.address.ip().is_multicast()
            && channels.leases.is_empty()
        {
            let reason = channels
                .joined
                .keys()
                .find_map(|&it| self.socket.refusal(self.engine, self.network, datagram, it));
            let fd = self.socket.file.fd();
            self.network
                .reasons_mut()
                .record(fd, &reason.unwrap_or(Reason::Unused));
        }
    }
}
