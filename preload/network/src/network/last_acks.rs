//! The connections in TIME-WAIT whose peers may have missed our last ACK. The kernel does not know
//! them, and would reset a repeated FIN, so it is told of each before its flow rule goes.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use sidewire_engine::Engine;
use sidewire_engine::clock::NEVER;
use sidewire_stack::{Instant, Stack};

use super::Network;
use super::leases::Lease;
use super::unsteerable::flow_of_packet;

/// How long a connection keeps a flow rule of its own. A peer on a short path has repeated its FIN
/// by then, even if it waits RFC 6298's whole second, so it is served even if the kernel cannot be told.
/// It cannot be all of TIME-WAIT: a rule keeps other processes from its ports while ours is stopped.
const LAST_ACK: Duration = Duration::from_millis(1500);
/// The program waits while the kernel is told of those that a port's rule covers.
const MOST_COVERED: usize = 256;
/// The kernel would wait a full minute anew, so it is not told of a peer that is silent this long.
const CONTENT: Duration = Duration::from_secs(10);

/// Our end and the peer's.
type Ends = (SocketAddr, SocketAddr);

#[derive(Clone, Copy)]
pub(super) struct Closed {
    pub(super) ends: Ends,
    pub(super) was_accepted: bool,
    pub(super) at: Instant,
}

#[derive(Default)]
pub(super) struct LastAcks {
    /// Those with a rule of their own: the time of its review, and its claim.
    claims: HashMap<Ends, (Instant, Closed, usize)>,
    /// In the order of their times. A claim may have gone meanwhile, or made way for another.
    reviews: VecDeque<(Instant, Ends)>,
    /// The latest of those that a whole port's rule covers, oldest first.
    covered: VecDeque<Closed>,
}

impl Closed {
    pub(super) fn may_be_repeated(self, stack: &mut Stack, now: Instant) -> bool {
        let last_fin = stack.time_wait(self.ends).map(|it| it.0.max(self.at));
        last_fin.is_some_and(|it| now < it + CONTENT)
    }

    /// Until when its rule must stay, if at all. A peer doubles its pause at each repeat.
    fn needed_until(self, stack: &mut Stack, now: Instant) -> Option<Instant> {
        let (last_fin, timeout) = stack.time_wait(self.ends)?;
        let last_fin = last_fin.max(self.at);
        let first_pause = LAST_ACK.max(4 * timeout);
        let until = last_fin + 2 * last_fin.saturating_duration_since(self.at) + first_pause;
        (now < until).then_some(until)
    }
}

impl Network {
    /// [`Network::end_lease`] for a connection that has just entered TIME-WAIT.
    pub(super) fn end_lease_after_last_ack(
        &mut self,
        engine: &mut Engine,
        lease: Lease,
        closed: Closed,
    ) {
        if let Lease::Claim(id) = lease {
            return self.keep_for_last_ack(engine, id, closed, closed.at + LAST_ACK);
        }
        let covered = &mut self.last_acks.covered;
        if covered.len() == MOST_COVERED {
            covered.pop_front();
        }
        covered.push_back(closed);
        self.end_lease(engine, lease);
    }

    /// A port that was marked stays so. Otherwise another process's listener would answer a SYN
    /// that we also pass on to its kernel half.
    fn keep_for_last_ack(
        &mut self,
        engine: &mut Engine,
        claim: usize,
        closed: Closed,
        until: Instant,
    ) {
        let position = self.last_acks.reviews.partition_point(|it| it.0 <= until);
        if position == 0 {
            sidewire_engine::service::nudge();
        }
        (self.last_acks.reviews).insert(position, (until, closed.ends));
        self.make_way_between(engine, closed.ends);
        self.last_acks
            .claims
            .insert(closed.ends, (until, closed, claim));
    }

    /// A connection that has had its own rule for long enough. The lease is the caller's to end.
    pub(super) fn take_expired_last_ack(&mut self, engine: &mut Engine) -> Option<(Closed, Lease)> {
        let now = engine.now;
        while let Some((due, ends)) = self.last_acks.reviews.pop_front_if(|it| it.0 <= now) {
            let (_, closed, id) = match self.last_acks.claims.entry(ends) {
                Entry::Occupied(held) if held.get().0 == due => held.remove(),
                _ => continue,
            };
            match closed.needed_until(&mut engine.stack, now) {
                Some(until) => self.keep_for_last_ack(engine, id, closed, until),
                None => return Some((closed, Lease::Claim(id))),
            }
        }
        None
    }

    pub(super) fn next_last_ack(&self) -> Instant {
        self.last_acks.reviews.front().map_or(NEVER, |it| it.0)
    }

    /// Those that the rule for `port` covers, newest first.
    pub(super) fn take_last_acks_on(&mut self, port: u16) -> Vec<Closed> {
        let mut taken = Vec::new();
        self.last_acks.covered.retain(|closed| {
            let is_on = closed.ends.0.port() == port;
            taken.extend(is_on.then_some(*closed));
            !is_on
        });
        newest_first(taken)
    }

    /// All of them, newest first, and the leases that are the caller's to end.
    pub(super) fn take_last_acks(&mut self) -> (Vec<Closed>, Vec<Lease>) {
        let claims = self.last_acks.claims.drain();
        let (mut taken, leases): (Vec<_>, _) = claims
            .map(|(_, (_, closed, id))| (closed, Lease::Claim(id)))
            .unzip();
        taken.extend(self.last_acks.covered.drain(..));
        (newest_first(taken), leases)
    }

    /// For a packet that is going to the kernel: it is of a new connection on the same ports.
    pub(super) fn make_way_for(&mut self, engine: &mut Engine, packet: &[u8]) {
        if let Some(flow) = flow_of_packet(packet)
            && let Some(remote) = flow.remote
        {
            self.make_way_between(
                engine,
                ((flow.local_address, flow.local_port).into(), remote),
            );
        }
    }

    /// For a new connection. An old one's rule would take its segments if it went to the kernel.
    pub(super) fn make_way_between(&mut self, engine: &mut Engine, ends: Ends) {
        if let Some((.., claim)) = self.last_acks.claims.remove(&ends) {
            self.release(engine, claim);
        }
    }
}

/// Each pair of ends comes once, however often it was used.
fn newest_first(mut list: Vec<Closed>) -> Vec<Closed> {
    let mut seen = HashSet::new();
    list.sort_by_key(|it| std::cmp::Reverse(it.at));
    list.retain(|it| seen.insert(it.ends));
    list
}
