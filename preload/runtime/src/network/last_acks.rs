//! Connections in TIME-WAIT keep their flow rules for a moment. The kernel does not know them, and
//! would reset a peer that has missed our last ACK and repeats its FIN.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use sidewire_stack::{Instant, Token};

use super::unsteerable::flow_of_packet;
use super::{Lease, Network};
use crate::clock::NEVER;

/// A peer has repeated its FIN twice by then. One whose SYN for the same ports we could not pass
/// on has yet to repeat that.
const LAST_ACK: Duration = Duration::from_millis(800);
/// Each takes a flow rule if its listener closes, which the program waits for.
const MOST_ACCEPTED: usize = 64;

/// Our end and the peer's.
type Ends = (SocketAddr, SocketAddr);

/// Oldest first, each with its time to go.
#[derive(Default)]
pub(super) struct LastAcks {
    claims: VecDeque<(Instant, Ends, usize)>,
    /// Those that a listener's rule covers.
    accepted: VecDeque<(Instant, Ends, Token)>,
}

impl Network {
    /// [`Network::end_lease`] for a connection that has just entered TIME-WAIT.
    pub(crate) fn end_lease_after_last_ack(&mut self, lease: Lease, ends: Ends, now: Instant) {
        match lease {
            Lease::Claim(id) => self.keep_for_last_ack(id, ends, now),
            Lease::Accepted { listener, .. } => {
                let accepted = &mut self.last_acks.accepted;
                if accepted.len() == MOST_ACCEPTED {
                    accepted.pop_front();
                }
                accepted.push_back((now + LAST_ACK, ends, listener));
            }
            Lease::Port(_) | Lease::None => self.end_lease(lease),
        }
    }

    fn keep_for_last_ack(&mut self, claim: usize, ends: Ends, now: Instant) {
        self.unmark_port(claim);
        if self.last_acks.claims.is_empty() {
            self.news().needs_service = true;
        }
        (self.last_acks.claims).push_back((now + LAST_ACK, ends, claim));
    }

    /// For a listener whose flow rule is about to go. Says whether it had any such connection.
    pub(crate) fn keep_last_acks_of(&mut self, listener: Token, now: Instant) -> bool {
        let mut recent = Vec::new();
        self.last_acks.accepted.retain(|&(until, ends, of)| {
            recent.extend((of == listener && now < until).then_some(ends));
            of != listener
        });
        for &(local, remote) in &recent {
            if let Ok(Lease::Claim(id)) = self.claim_connection(local, remote, false) {
                self.keep_for_last_ack(id, (local, remote), now);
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
        let is_old = |it: &(_, Ends, _)| (it.1.0, Some(it.1.1)) == ends;
        while let Some(position) = self.last_acks.claims.iter().position(is_old) {
            let old = self.last_acks.claims.remove(position);
            old.into_iter().for_each(|it| self.release(it.2));
        }
    }

    /// Says when to come again.
    pub(crate) fn end_last_acks(&mut self, now: Instant) -> Instant {
        while let Some((.., id)) = self.last_acks.claims.pop_front_if(|it| it.0 <= now) {
            self.release(id);
        }
        self.last_acks.claims.front().map_or(NEVER, |it| it.0)
    }
}
