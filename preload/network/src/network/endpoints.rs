//! What ties a socket of the stack's to the program's socket, and to its flow rules. The
//! stack's `Token` is the key of its endpoint.

use std::net::SocketAddr;

use sidewire_control::Reason;
use sidewire_engine::{Engine, Holder, SocketKey, key_of, token_of};
use sidewire_stack::{ConnectionId, Token};
use sidewire_sys::PrivateFd;

use super::Network;
use super::last_acks::Closed;
use super::leases::Lease;
use super::passes::Pass;

/// A socket of the stack's. A connection outlives the program's socket until it has closed.
pub(super) struct Endpoint {
    pub(super) owner: Option<SocketKey>,
    pub(super) lease: Lease,
    /// For a connection that we have taken from a kernel that has rules.
    pub(super) pass: Option<Box<Pass>>,
    /// Its frozen kernel socket, if the program has closed that with bytes still to deliver.
    pub(super) frozen: Option<PrivateFd>,
    /// It is a closed listener's, whose flow rule some connections cannot do without.
    pub(super) awaits_connections: bool,
    pub(super) connection: Option<Opened>,
    /// The claim that takes an accepted connection from its listener's queue to another.
    pub(super) diversion: Option<usize>,
}

/// What is still needed of a connection once it has ended.
#[derive(Clone, Copy)]
pub(super) struct Opened {
    /// Ours and the peer's.
    pub(super) ends: (SocketAddr, SocketAddr),
    pub(super) was_accepted: bool,
}

impl Network {
    pub fn add_endpoint(
        &mut self,
        engine: &mut Engine,
        owner: Option<SocketKey>,
        lease: Lease,
    ) -> Token {
        let token = token_of(self.endpoints.insert(Endpoint {
            owner,
            lease,
            pass: None,
            frozen: None,
            awaits_connections: false,
            connection: None,
            diversion: None,
        }));
        engine.set_owner(token, owner);
        token
    }

    pub fn endpoint_count(&self) -> usize {
        self.endpoints.len()
    }

    pub fn owner(&self, token: Token) -> Option<SocketKey> {
        self.endpoints.get(key_of(token))?.owner
    }

    /// For when the program's socket has closed, or become something else.
    pub fn disown(&mut self, engine: &mut Engine, token: Token) {
        self.endpoints[key_of(token)].owner = None;
        engine.set_owner(token, None);
    }

    pub fn lease(&self, token: Token) -> &Lease {
        &self.endpoints[key_of(token)].lease
    }

    pub fn lease_mut(&mut self, token: Token) -> &mut Lease {
        &mut self.endpoints[key_of(token)].lease
    }

    pub fn pass(&self, token: Token) -> Option<&Pass> {
        self.endpoints[key_of(token)].pass.as_deref()
    }

    pub fn grant_pass(&mut self, token: Token, mut pass: Pass) {
        self.renew(&mut pass);
        self.endpoints[key_of(token)].pass = Some(Box::new(pass));
    }

    pub fn keep_frozen_socket(&mut self, token: Token, socket: Option<PrivateFd>) {
        self.endpoints[key_of(token)].frozen = socket;
    }

    /// For a connection that has just become ours.
    pub fn open_connection(
        &mut self,
        engine: &mut Engine,
        token: Token,
        ends: (SocketAddr, SocketAddr),
        was_accepted: bool,
    ) {
        self.make_way_between(engine, ends);
        self.endpoints[key_of(token)].connection = Some(Opened { ends, was_accepted });
    }

    /// Frees the ports of a connection that has ended while the program still has its socket.
    pub fn release_ended(&mut self, engine: &mut dyn Holder, token: Token) {
        self.end_pass(token);
        let endpoint = &mut self.endpoints[key_of(token)];
        if let (Lease::Claim(id), connection) = (&endpoint.lease, endpoint.connection) {
            let lease = Lease::Claim(*id);
            endpoint.lease = Lease::None;
            self.end_lease_of(engine, lease, connection);
        }
    }

    /// Gives a connection a flow rule of its own, if it has been covered by a listener's. Gives its
    /// local address then.
    pub fn steer_alone(
        &mut self,
        engine: &mut dyn Holder,
        token: Token,
    ) -> Result<Option<SocketAddr>, Reason> {
        let lease = self.endpoints.get(key_of(token)).map(|it| &it.lease);
        let Some(&Lease::Accepted { local, remote, .. }) = lease else {
            return Ok(None);
        };
        self.endpoints[key_of(token)].lease = self.claim_connection(engine, local, remote, true)?;
        Ok(Some(local))
    }

    /// For a listener that has closed. Gives its lease, unless connections still need that.
    pub fn end_listener(&mut self, engine: &mut Engine, token: Token) -> Lease {
        if self.accepted_by(token).next().is_none() {
            return self.take_endpoint(engine, token);
        }
        self.endpoints[key_of(token)].awaits_connections = true;
        Lease::None
    }

    /// The listener whose flow rule brings us the packets of a connection with this lease.
    pub fn covering_listener(&self, lease: &Lease) -> Option<SocketKey> {
        match lease {
            Lease::Accepted { listener, .. } => self.endpoints[key_of(*listener)].owner,
            _ => None,
        }
    }

    /// Tells conntrack that the connection is over.
    pub(super) fn end_pass(&mut self, token: Token) {
        let endpoint = self.endpoints.get_mut(key_of(token));
        if let Some(pass) = endpoint.and_then(|endpoint| endpoint.pass.take()) {
            self.close_entry(&pass);
        }
    }

    /// For a closed connection with nothing left to deliver, as the process is about to go.
    pub fn write_off(&mut self, engine: &mut Engine, id: ConnectionId, token: Token) {
        engine.stack.drop_record(id);
        self.end_pass(token);
    }

    /// Frees the token. The lease is the caller's to end.
    pub fn take_endpoint(&mut self, engine: &mut Engine, token: Token) -> Lease {
        engine.set_owner(token, None);
        let endpoint = self.endpoints.remove(key_of(token));
        let lease = endpoint.map_or(Lease::None, |endpoint| endpoint.lease);
        if let Lease::Accepted { listener, .. } = lease
            && self.endpoints[key_of(listener)].awaits_connections
            && self.accepted_by(listener).next().is_none()
        {
            self.remove_endpoint(engine, listener);
            return Lease::None;
        }
        lease
    }

    /// The connections that a listener's flow rule covers. Visits every endpoint.
    pub fn accepted_by(&self, token: Token) -> impl Iterator<Item = Token> {
        self.endpoints.iter().filter_map(move |(index, it)| {
            matches!(it.lease, Lease::Accepted { listener, .. } if listener == token)
                .then_some(token_of(index))
        })
    }

    pub fn remove_endpoint(&mut self, engine: &mut dyn Holder, token: Token) {
        // Once the flow rule has gone, the entry may come to be a new connection's.
        self.end_pass(token);
        let endpoint = self.endpoints.get(key_of(token));
        let connection = endpoint.and_then(|it| it.connection);
        let lease = self.take_endpoint(engine, token);
        self.end_lease_of(engine, lease, connection);
    }

    /// Ends a lease, but not at once if its connection may yet have to acknowledge a FIN.
    fn end_lease_of(&mut self, engine: &mut dyn Holder, lease: Lease, connection: Option<Opened>) {
        let is_waiting = |it: &Opened| engine.stack.time_wait(it.ends).is_some();
        match (connection.filter(is_waiting), lease) {
            (None, lease) | (_, lease @ Lease::None) => self.end_lease(engine, lease),
            (Some(Opened { ends, was_accepted }), lease) => {
                if matches!(lease, Lease::Claim(_)) {
                    engine.stack.divert_openings();
                }
                let closed = Closed {
                    ends,
                    was_accepted,
                    at: engine.now,
                };
                self.end_lease_after_last_ack(engine, lease, closed);
            }
        }
    }
}
