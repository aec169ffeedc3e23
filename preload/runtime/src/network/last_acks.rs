//! Connections in TIME-WAIT keep their flow rules. The kernel does not know them, and
//! would reset a peer that has missed our last ACK and repeats its FIN.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use sidewire_stack::{Instant, Stack, Token};

use super::unsteerable::flow_of_packet;
use super::{Lease, Network};
use crate::clock::{self, NEVER};
use crate::runtime::Runtime;

/// The least that a rule stays. A peer on Linux has repeated its FIN twice by then.
const LAST_ACK: Duration = Duration::from_millis(800);
/// So many stay until TIME-WAIT ends, for peers that are slower. Each rule can delay the handshake of
/// a new connection on its ports, so a process that closes many must not keep them all.
const MOST_LASTING: usize = 64;
const TIME_WAIT: Duration = Duration::from_secs(60);
/// Each takes a flow rule if its listener closes, which the program waits for.
const MOST_ACCEPTED: usize = 64;

/// Our end and the peer's.
type Ends = (SocketAddr, SocketAddr);

#[derive(Default)]
pub(super) struct LastAcks {
    /// In the order of their times to go, which come first.
    claims: VecDeque<(Instant, Closed, usize)>,
    /// Those that have outstayed that time, oldest first. Each is to go at about its own.
    lasting: VecDeque<(Instant, Closed, usize)>,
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
        let last_fin = stack.in_time_wait_since(self.ends)?.max(self.at);
        let until = last_fin + 2 * last_fin.saturating_duration_since(self.at) + LAST_ACK;
        (now < until).then_some(until)
    }

    fn end(self, stack: &mut Stack) -> Option<Instant> {
        Some(stack.in_time_wait_since(self.ends)? + TIME_WAIT)
    }
}

impl Runtime {
    /// Says when to come again.
    pub(crate) fn end_last_acks(&mut self) -> Instant {
        let (network, now) = (&mut self.network, clock::now());
        while let Some((_, closed, id)) = network.last_acks.claims.pop_front_if(|it| it.0 <= now) {
            match closed.needed_until(&mut self.stack, now) {
                Some(until) => network.keep_for_last_ack(id, closed, until),
                None => network.keep_through_time_wait(id, closed, &mut self.stack),
            }
        }
        while let Some((_, closed, id)) = network.last_acks.lasting.pop_front_if(|it| it.0 <= now) {
            match closed.end(&mut self.stack).is_some_and(|end| end > now) {
                true => network.keep_through_time_wait(id, closed, &mut self.stack),
                false => network.release(id),
            }
        }
        let LastAcks {
            claims, lasting, ..
        } = &network.last_acks;
        let next = claims.front().into_iter().chain(lasting.front());
        next.map(|it| it.0).min().unwrap_or(NEVER)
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

    fn keep_for_last_ack(&mut self, claim: usize, closed: Closed, until: Instant) {
        self.unmark_port(claim);
        let position = self.last_acks.claims.partition_point(|it| it.0 <= until);
        if position == 0 {
            self.news().needs_service = true;
        }
        (self.last_acks.claims).insert(position, (until, closed, claim));
    }

    fn keep_through_time_wait(&mut self, claim: usize, closed: Closed, stack: &mut Stack) {
        let Some(end) = closed.end(stack) else {
            return self.release(claim);
        };
        let lasting = &mut self.last_acks.lasting;
        lasting.push_back((end, closed, claim));
        if lasting.len() > MOST_LASTING
            && let Some((.., oldest)) = lasting.pop_front()
        {
            self.release(oldest);
        }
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
            if let Ok(Lease::Claim(id)) = self.claim_connection(local, remote, false) {
                self.keep_for_last_ack(id, closed, until);
            }
        }
        !recent.is_empty()
    }

    /// For a packet that is going to the kernel: it is of a new connection on the same ports.
    pub(crate) fn make_way_for(&mut self, packet: &[u8]) {
        let Some(flow) = flow_of_packet(packet) else {
            return;
        };
        let ends = ((flow.local_address, flow.local_port).into(), flow.remote);
        let is_old = |(_, it, _): &(_, Closed, _)| (it.ends.0, Some(it.ends.1)) == ends;
        let mut old = Vec::new();
        for held in [&mut self.last_acks.claims, &mut self.last_acks.lasting] {
            old.extend(held.iter().filter(|it| is_old(it)).map(|it| it.2));
            held.retain(|it| !is_old(it));
        }
        old.into_iter().for_each(|claim| self.release(claim));
    }
}
