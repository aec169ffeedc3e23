//! The senders of each group, where flows are screened. The kernel delivers a sender's first
//! datagram, and we take the rest if we may. A flow rule serves every socket of the process, so
//! they all share these verdicts.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use sidewire_control::Reason;
use sidewire_engine::{Limit, clock};
use sidewire_host::firewall::{Flow, Objection, Transport};
use sidewire_stack::{Channel, Instant};

use super::Network;
use super::doubts::Doubts;
use super::passes::Pass;

/// Of one group on one port and interface.
const MOST_SENDERS: usize = 64;
/// Nothing tells us that a sender has ended. The oldest makes room for a new one, but only at this
/// age, so that a crowd does not move a flow rule with each datagram.
const LEAST_AGE: Duration = Duration::from_secs(30);

/// A channel, and a port on it.
pub type Place = (Channel, u16);

#[derive(Default)]
pub(super) struct Senders(BTreeMap<Place, BTreeMap<SocketAddr, Sender>>);

struct Sender {
    pass: Pass,
    verdict: Result<(), Reason>,
    since: Instant,
}

impl Network {
    /// The verdict on each known sender.
    pub fn senders(&self, place: Place) -> impl Iterator<Item = (&Flow, &Result<(), Reason>)> {
        let known = self
            .senders
            .0
            .get(&place)
            .into_iter()
            .flat_map(BTreeMap::values);
        known.map(|it| (it.pass.flow(), &it.verdict))
    }

    /// For a datagram that the kernel socket `fd` has delivered. Says whether its sender was news.
    pub fn hear_sender(&mut self, fd: RawFd, place: Place, sender: SocketAddr) -> bool {
        if !self.make_room_for(place, sender) {
            return false;
        }
        let group = SocketAddr::new(place.0.group, place.1);
        let mut pass = Pass::new(fd, Flow::new(Transport::Udp, (group, sender)));
        let (verdict, since) = (self.judge_sender(place, &mut pass), clock::now());
        let is_news = verdict != Err(Objection::Untracked.into());
        if is_news {
            let known = self.senders.0.entry(place).or_default();
            known.insert(
                sender,
                Sender {
                    pass,
                    verdict,
                    since,
                },
            );
        }
        is_news
    }

    /// False if the sender is known already, or there is no room.
    fn make_room_for(&mut self, place: Place, sender: SocketAddr) -> bool {
        let known = self.senders.0.entry(place).or_default();
        if known.contains_key(&sender) {
            return false;
        } else if known.len() == MOST_SENDERS {
            self.incidents.reach(Limit::UdpFlows);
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
        let verdict = self.consult_conntrack(pass).and_then(|()| {
            let way_out = self.way_back(pass.flow());
            self.judge_arrival(pass, channel.interface, way_out)
        });
        match verdict {
            Ok(()) => self.renew(pass),
            Err(_) => _ = self.prolong(pass),
        }
        verdict
    }

    /// Forgets the places that are no longer `joined`, and gives those at which a verdict has changed.
    pub fn audit_senders(
        &mut self,
        doubts: &Doubts,
        joined: impl FnOnce() -> BTreeSet<Place>,
    ) -> BTreeSet<Place> {
        if self.senders.0.is_empty() || !self.screens() {
            self.senders.0.clear();
            return BTreeSet::new();
        }
        let (joined, now) = (joined(), clock::now());
        let (mut all, mut changed) = (mem::take(&mut self.senders.0), BTreeSet::new());
        all.retain(|place, _| joined.contains(place));
        for (&place, known) in &mut all {
            known.retain(|_, sender| {
                if now < sender.pass.next_renewal() && !doubts.cover(sender.pass.flow()) {
                    self.plan_audit(sender.pass.next_renewal());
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
        changed
    }
}
