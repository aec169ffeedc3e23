//! What ties a socket of the stack's to the program's socket, to its flow rules and to the
//! guardian. The stack's `Token` is the index of its endpoint.

use std::net::SocketAddr;

use sidewire_guardian::Guarded;
use sidewire_stack::Token;
use sidewire_sys::PrivateFd;

use super::Runtime;
use crate::network::{Closed, Lease, Pass};
use crate::table::SocketKey;

/// A socket of the stack's. A connection outlives the program's socket until it has closed.
pub(crate) struct Endpoint {
    pub(crate) owner: Option<SocketKey>,
    pub(crate) lease: Lease,
    /// For a connection that we have taken from a kernel that has rules.
    pub(crate) pass: Option<Box<Pass>>,
    /// Its frozen kernel socket, if the program has closed that with bytes still to deliver.
    pub(crate) frozen: Option<PrivateFd>,
    /// It is a closed listener's, whose flow rule some connections cannot do without.
    pub(crate) awaits_connections: bool,
    pub(crate) connection: Option<Opened>,
    guarded: Option<Guarded>,
}

/// What is still needed of a connection once it has ended.
#[derive(Clone, Copy)]
pub(crate) struct Opened {
    /// Ours and the peer's.
    ends: (SocketAddr, SocketAddr),
    pub(crate) was_accepted: bool,
}

impl Runtime {
    pub(crate) fn add_endpoint(&mut self, owner: Option<SocketKey>, lease: Lease) -> Token {
        Token(self.endpoints.insert(Endpoint {
            owner,
            lease,
            pass: None,
            frozen: None,
            awaits_connections: false,
            connection: None,
            guarded: None,
        }) as u32)
    }

    /// For a connection that has just become ours. Has the peer told if the process dies.
    pub(crate) fn guard(&mut self, token: Token, local: SocketAddr, remote: SocketAddr) {
        self.network.make_way_between((local, remote));
        let endpoint = &mut self.endpoints[token.0 as usize];
        endpoint.guarded = self.network.guard(local, remote);
        endpoint.connection = Some(Opened {
            ends: (local, remote),
            was_accepted: endpoint.owner.is_some_and(|key| self.sockets[key].accepted),
        });
    }

    pub(crate) fn unguard(&mut self, token: Token) {
        let endpoint = self.endpoints.get_mut(token.0 as usize);
        self.network
            .unguard(endpoint.and_then(|endpoint| endpoint.guarded.take()));
    }

    /// The listener whose flow rule brings us the packets of a connection with this lease.
    pub(crate) fn covering_listener(&self, lease: &Lease) -> Option<SocketKey> {
        match lease {
            Lease::Accepted { listener, .. } => self.endpoints[listener.0 as usize].owner,
            _ => None,
        }
    }

    /// Tells conntrack that the connection is over.
    pub(crate) fn end_pass(&mut self, token: Token) {
        let endpoint = self.endpoints.get_mut(token.0 as usize);
        if let Some(pass) = endpoint.and_then(|endpoint| endpoint.pass.take()) {
            self.network.close_entry(&pass);
        }
    }

    /// For a closed connection with nothing left to deliver, as the process is about to go.
    pub(crate) fn write_off(&mut self, token: Token) {
        self.unguard(token);
        self.end_pass(token);
    }

    /// Frees the token. The lease is the caller's to end.
    pub(crate) fn take_endpoint(&mut self, token: Token) -> Lease {
        self.unguard(token);
        let endpoint = self.endpoints.try_remove(token.0 as usize);
        let lease = endpoint.map_or(Lease::None, |endpoint| endpoint.lease);
        if let Lease::Accepted { listener, .. } = lease
            && self.endpoints[listener.0 as usize].awaits_connections
            && self.accepted_by(listener).next().is_none()
        {
            self.remove_endpoint(listener);
            return Lease::None;
        }
        lease
    }

    /// The connections that a listener's flow rule covers. Visits every endpoint.
    pub(crate) fn accepted_by(&self, token: Token) -> impl Iterator<Item = Token> {
        self.endpoints.iter().filter_map(move |(index, it)| {
            matches!(it.lease, Lease::Accepted { listener, .. } if listener == token)
                .then_some(Token(index as u32))
        })
    }

    pub(crate) fn remove_endpoint(&mut self, token: Token) {
        // Once the flow rule has gone, the entry may come to be a new connection's.
        self.end_pass(token);
        let endpoint = self.endpoints.get(token.0 as usize);
        let connection = endpoint.and_then(|it| it.connection);
        let lease = self.take_endpoint(token);
        self.end_lease(lease, connection);
    }

    /// Ends a lease, but not at once if its connection may yet have to acknowledge a FIN.
    pub(crate) fn end_lease(&mut self, lease: Lease, connection: Option<Opened>) {
        let is_waiting = |it: &Opened| self.stack.time_wait(it.ends).is_some();
        match (connection.filter(is_waiting), lease) {
            (None, lease) | (_, lease @ Lease::None) => self.network.end_lease(lease),
            (Some(Opened { ends, was_accepted }), lease) => {
                if matches!(lease, Lease::Claim(_)) {
                    self.stack.divert_openings();
                }
                let closed = Closed {
                    ends,
                    was_accepted,
                    at: self.now,
                };
                self.network.end_lease_after_last_ack(lease, closed);
            }
        }
    }
}
