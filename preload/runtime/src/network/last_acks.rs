//! Connections in TIME-WAIT keep their flow rules for a moment. The kernel does not know them, and
//! would reset a peer that has missed our last ACK and repeats its FIN.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use sidewire_stack::{Instant, Stack, Token};

use super::unsteerable::flow_of_packet;
use super::{Lease, Network};
use crate::clock::{self, NEVER};
use crate::runtime::Runtime;

/// A peer on a short path has repeated its FIN by then, even if it waits RFC 6298's whole second.
/// It cannot be all of TIME-WAIT: a rule keeps other processes from its ports while ours is stopped.
const LAST_ACK: Duration = Duration::from_millis(1500);
/// Each takes a flow rule if its listener closes, which the program waits for.
const MOST_ACCEPTED: usize = 64;

/// Our end and the peer's.
type Ends = (SocketAddr, SocketAddr);

#[derive(Default)]
pub(super) struct LastAcks {
    /// Each with the time of its review.
    claims: HashMap<Ends, (Instant, Closed, usize)>,
    /// In the order of their times. A claim may have gone meanwhile, or made way for another.
    reviews: VecDeque<(Instant, Ends)>,
    /// Those that a listener's rule covers, oldest first.
    accepted: VecDeque<(Closed, Token)>,
}

#[derive(Clone, Copy)]
struct Closed {
    ends: Ends,
    at: Instant,
}

impl Closed {
    /// Its time to go, unless that has come. A peer doubles its pause at each repeat.
    fn needed_until(self, stack: &mut Stack, now: Instant) -> Option<Instant> {
        let (last_fin, timeout) = stack.time_wait(self.ends)?;
        let last_fin = last_fin.max(self.at);
        let first_pause = LAST_ACK.max(4 * timeout);
        let until = last_fin + 2 * last_fin.saturating_duration_since(self.at) + first_pause;
        (now < until).then_some(until)
    }
}

impl Runtime {
    /// Says when to come again.
    pub(crate) fn end_last_acks(&mut self) -> Instant {
        let (network, now) = (&mut self.network, clock::now());
        while let Some((due, ends)) = network.last_acks.reviews.pop_front_if(|it| it.0 <= now) {
            let (_, closed, id) = match network.last_acks.claims.entry(ends) {
                Entry::Occupied(held) if held.get().0 == due => held.remove(),
                _ => continue,
            };
            match closed.needed_until(&mut self.stack, now) {
                Some(until) => network.keep_for_last_ack(id, closed, until),
                None => network.release(id),
            }
        }
        network.last_acks.reviews.front().map_or(NEVER, |it| it.0)
    }
}

impl Network {
    /// [`Network::end_lease`] for a connection that has just entered TIME-WAIT.
    pub(crate) fn end_lease_after_last_ack(&mut self, lease: Lease, ends: Ends, now: Instant) {
        let closed = Closed { ends, at: now };
        match lease {
            Lease::Claim(id) => self.keep_for_last_ack(id, closed, now + LAST_ACK),
            Lease::Accepted { listener, .. } => {
                let accepted = &mut self.last_acks.accepted;
                if accepted.len() == MOST_ACCEPTED {
                    accepted.pop_front();
                }
                accepted.push_back((closed, listener));
            }
            Lease::Port(_) | Lease::None => self.end_lease(lease),
        }
    }

    /// A port that was marked stays so. Another process's listener would else answer a SYN that we
    /// pass on to its kernel half too.
    fn keep_for_last_ack(&mut self, claim: usize, closed: Closed, until: Instant) {
        let position = self.last_acks.reviews.partition_point(|it| it.0 <= until);
        if position == 0 {
            self.news().needs_service = true;
        }
        (self.last_acks.reviews).insert(position, (until, closed.ends));
        self.make_way_between(closed.ends);
        self.last_acks
            .claims
            .insert(closed.ends, (until, closed, claim));
    }

    /// For a listener whose flow rule is about to go. Says whether it had any such connection.
    pub(crate) fn keep_last_acks_of(
        &mut self,
        listener: Token,
        stack: &mut Stack,
        now: Instant,
    ) -> bool {
        let mut recent = Vec::new();
        self.last_acks.accepted.retain(|&(closed, of)| {
            if of == listener {
                recent.extend(closed.needed_until(stack, now).map(|until| (closed, until)));
            }
            of != listener
        });
        for &(closed, until) in &recent {
            let (local, remote) = closed.ends;
            if let Ok(Lease::Claim(id)) = self.claim_connection(local, remote, true) {
                self.keep_for_last_ack(id, closed, until);
            }
        }
        !recent.is_empty()
    }

    /// For a packet that is going to the kernel: it is of a new connection on the same ports.
    pub(crate) fn make_way_for(&mut self, packet: &[u8]) {
        if let Some(flow) = flow_of_packet(packet)
            && let Some(remote) = flow.remote
        {
            self.make_way_between(((flow.local_address, flow.local_port).into(), remote));
        }
    }

    /// For a new connection. An old one's rule would take its segments if it went to the kernel.
    pub(crate) fn make_way_between(&mut self, ends: Ends) {
        if let Some((.., claim)) = self.last_acks.claims.remove(&ends) {
            self.release(claim);
        }
    }
}
