//! The senders of each group, where flows are screened. The kernel delivers a sender's first
//! datagram, and we take the rest if we may. A flow rule serves every socket of the process, so
//! they all share these verdicts.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use sidewire_control::Reason;
use sidewire_host::firewall::{Flow, Objection, Transport};
use sidewire_stack::{Channel, Instant};

use super::Feed;
use crate::clock;
use crate::network::{Doubts, Limit, Pass};
use crate::runtime::Runtime;
use crate::socket::Role;
use crate::table::SocketKey;

/// Of one group on one port and interface.
const MOST_SENDERS: usize = 64;
/// Nothing tells us that a sender has ended. The oldest makes room for a new one, but only at this
/// age, so that a crowd does not move a flow rule with each datagram.
const LEAST_AGE: Duration = Duration::from_secs(30);

/// A channel, and a port on it.
type Place = (Channel, u16);

#[derive(Default)]
pub(crate) struct Senders(BTreeMap<Place, BTreeMap<SocketAddr, Sender>>);

struct Sender {
    pass: Pass,
    verdict: Result<(), Reason>,
    since: Instant,
}

impl Senders {
    fn of(&self, place: Place) -> impl Iterator<Item = &Sender> {
        self.0.get(&place).into_iter().flat_map(BTreeMap::values)
    }

    pub(super) fn allowed(&self, channel: Channel, port: u16) -> impl Iterator<Item = Feed> {
        let allowed = self.of((channel, port)).filter(|it| it.verdict.is_ok());
        allowed.map(move |it| Feed {
            channel,
            sender: Some(it.pass.flow.remote),
        })
    }

    /// The flows on a channel that stay with the kernel, and why.
    pub(super) fn refused(
        &self,
        channel: Channel,
        port: u16,
    ) -> impl Iterator<Item = (&Flow, &Reason)> {
        let senders = self.of((channel, port));
        senders.filter_map(|it| Some((&it.pass.flow, it.verdict.as_ref().err()?)))
    }
}

impl Runtime {
    /// For a datagram that the kernel's half has delivered. The kernel does not say by which
    /// interface it came, so it stands for each on which the socket has joined the group.
    /// Says whether its sender was news.
    pub(in crate::socket) fn hear_sender(
        &mut self,
        key: SocketKey,
        group: SocketAddr,
        sender: SocketAddr,
    ) -> bool {
        let socket = &mut self.sockets[key];
        let (fd, Some(datagram)) = (socket.file.fd(), socket.datagram()) else {
            return false;
        };
        let channels = &datagram.channels;
        let places: Vec<Place> = (self.network.interface_indices())
            .map(|interface| Channel {
                interface,
                group: group.ip(),
            })
            .filter(|it| channels.joined.contains_key(it) && !channels.refused.contains_key(it))
            .map(|channel| (channel, group.port()))
            .collect();
        let mut changed = BTreeSet::new();
        for place in places {
            if !self.make_room_for(place, sender) {
                continue;
            }
            let mut pass = Pass::new(fd, Flow::new(Transport::Udp, (group, sender)));
            let verdict = self.judge_sender(place, &mut pass);
            if verdict != Err(Objection::Untracked.into()) {
                let since = clock::now();
                let known = self.senders.0.entry(place).or_default();
                known.insert(
                    sender,
                    Sender {
                        pass,
                        verdict,
                        since,
                    },
                );
                changed.insert(place);
            }
        }
        self.follow_senders(&changed);
        !changed.is_empty()
    }

    /// False if the sender is known already, or there is no room.
    fn make_room_for(&mut self, place: Place, sender: SocketAddr) -> bool {
        let known = self.senders.0.entry(place).or_default();
        if known.contains_key(&sender) {
            return false;
        } else if known.len() == MOST_SENDERS {
            self.network.incidents.reach(Limit::UdpFlows);
            let ages = known.iter().map(|(&address, it)| (it.since, address));
            let oldest = ages
                .min()
                .filter(|&(since, _)| since + LEAST_AGE <= clock::now());
            return oldest.is_some_and(|(_, address)| known.remove(&address).is_some());
        }
        true
    }

    /// Nothing answers a group's datagram, so its entry admits nothing that the rules would not.
    /// It is therefore renewed even while the feed is quiet, and the next tick is not a slow one.
    fn judge_sender(&mut self, (channel, _): Place, pass: &mut Pass) -> Result<(), Reason> {
        let verdict = self.network.consult_conntrack(pass).and_then(|()| {
            let way_out = self.network.way_back(&pass.flow);
            self.network.judge_arrival(pass, channel.interface, way_out)
        });
        match verdict {
            Ok(()) => self.network.renew(pass),
            Err(_) => _ = self.network.prolong(pass),
        }
        verdict
    }

    /// The places at which each socket listens.
    fn subscriptions(&self) -> impl Iterator<Item = (SocketKey, impl Iterator<Item = Place>)> {
        self.sockets
            .iter()
            .filter_map(|(key, socket)| match &socket.role {
                Role::Datagram(datagram) => {
                    let port = datagram.claim.binding.address.port();
                    Some((
                        key,
                        datagram.channels.joined.keys().map(move |&it| (it, port)),
                    ))
                }
                _ => None,
            })
    }

    fn follow_senders(&mut self, changed: &BTreeSet<Place>) {
        if !changed.is_empty() {
            let keys: Vec<SocketKey> = (self.subscriptions())
                .filter_map(|(key, mut places)| {
                    places.any(|it| changed.contains(&it)).then_some(key)
                })
                .collect();
            let wishes = keys.into_iter().map(|key| (key, self.wanted_feeds(key)));
            let wishes = wishes.collect();
            self.switch_feeds_together(wishes);
        }
    }

    pub(crate) fn audit_senders(&mut self, doubts: &Doubts) {
        if self.senders.0.is_empty() || !self.network.screens() {
            return self.senders.0.clear();
        }
        let joined: BTreeSet<Place> = self
            .subscriptions()
            .flat_map(|(_, places)| places)
            .collect();
        let (mut all, mut changed) = (mem::take(&mut self.senders.0), BTreeSet::new());
        all.retain(|place, _| joined.contains(place));
        for (&place, known) in &mut all {
            known.retain(|_, sender| {
                if self.now < sender.pass.next_renewal && !doubts.cover(&sender.pass.flow) {
                    self.network.plan_audit(sender.pass.next_renewal);
                    return true;
                }
                let verdict = self.judge_sender(place, &mut sender.pass);
                if verdict.is_ok() != sender.verdict.is_ok() {
                    changed.insert(place);
                }
                sender.verdict = verdict;
                sender.verdict != Err(Objection::Untracked.into())
            });
        }
        self.senders.0 = all;
        self.follow_senders(&changed);
    }
}
