//! How a connection enters the tables, and how it leaves them, through TIME-WAIT or at once.

use super::connection::{Connection, Owner};
use super::error::TcpError;
use super::options::TcpOptions;
use super::segment::{Flags, Segment};
use super::seq::Seq;
use super::snapshot::{FinState, Snapshot};
use super::time_wait::{TimeWait, Verdict};
use super::{Entry, Tcp};
use crate::arena::Key;
use crate::counters::DropReason;
use crate::event::Token;
use crate::flow::Flow;
use crate::ip::{self, Packet};
use crate::time::Instant;
use core::net::SocketAddr;

/// A connection that is in no stack's tables.
pub(crate) struct Detached {
    connection: Box<Connection>,
    time_wait: Option<TimeWait>,
}

impl Tcp {
    pub(crate) fn connect(
        &mut self,
        now: Instant,
        (local, remote): (SocketAddr, SocketAddr),
        options: &TcpOptions,
        token: Token,
    ) -> Result<Key, TcpError> {
        let (flow, scope) = check_endpoints(local, remote)?;
        let initial = self.claim(now, &flow)?;

        let shared = &mut self.shared;
        let mut connection = Connection::connect(now, &flow, scope, initial, options, shared);
        connection.give_to(token);
        shared.counters.active_opens += 1;
        let key = self.insert(connection);
        self.settle(now, key);
        Ok(key)
    }

    pub(crate) fn import(
        &mut self,
        now: Instant,
        snapshot: &Snapshot,
        options: &TcpOptions,
        token: Token,
    ) -> Result<Key, TcpError> {
        let (flow, scope) = check_endpoints(snapshot.local, snapshot.remote)?;
        if snapshot.aborted || snapshot.fin_received && snapshot.fin == FinState::Acknowledged {
            return Err(TcpError::NotConnected);
        }
        if let Some(Entry::Connection(_)) = self.flows.get(&flow) {
            return Err(TcpError::AddressInUse);
        }
        self.evict(now, &flow);
        let connection =
            Connection::import(now, snapshot, (scope, token), options, &mut self.shared);
        let key = self.insert(connection);
        self.settle(now, key);
        Ok(key)
    }

    pub(crate) fn forget(&mut self, key: Key) {
        self.release_flow(key);
        if let Some(connection) = self.connections.remove(key)
            && let Owner::Program(token) = connection.owner()
        {
            self.shared.events.forget(token);
        }
    }

    pub(crate) fn detach(&mut self, key: Key) -> Option<(Detached, Token)> {
        let Owner::Program(token) = self.connections.get(key)?.owner() else {
            return None;
        };
        self.release_flow(key);
        let mut connection = self.connections.remove(key)?;
        if connection.leave_queue() {
            self.ready.retain(|other| *other != key);
        }
        connection.leave_stack();
        let time_wait = match self.flows.get(&connection.flow()) {
            Some(Entry::TimeWait(key)) if connection.has_left(&self.time_waits[key]) => {
                self.remove_time_wait(key)
            }
            _ => None,
        };
        Some((
            Detached {
                connection,
                time_wait,
            },
            token,
        ))
    }

    pub(crate) fn attach(&mut self, now: Instant, detached: Detached) -> Key {
        let Detached {
            connection,
            time_wait,
        } = detached;
        let flow = connection.flow();
        if !connection.has_ended() {
            self.evict(now, &flow);
        } else if let Some(mut time_wait) = time_wait
            && self.flows.get(&flow).is_none()
        {
            time_wait.reset_route();
            self.insert_time_wait(time_wait);
        }
        let key = self.insert(connection);
        self.settle(now, key);
        key
    }

    /// Frees `flow` without a word to the peer.
    fn evict(&mut self, now: Instant, flow: &Flow) {
        match self.flows.get(flow) {
            None => {}
            Some(Entry::TimeWait(key)) => drop(self.remove_time_wait(key)),
            Some(Entry::Request(key)) => drop(self.remove_request(key)),
            Some(Entry::Connection(key)) => {
                self.update(now, key, |it, shared| it.fail(TcpError::Reset, shared));
            }
        }
    }

    pub(crate) fn ignore(&mut self, flow: Flow) {
        self.ignored.add(flow);
        self.shared.lingering.add(flow.local_port);
    }

    pub(crate) fn heed(&mut self, flow: Flow) {
        if self.ignored.remove(flow) {
            self.shared.lingering.remove(flow.local_port);
        }
    }

    /// Takes a connection's flow and timer from it, and gives the flow unless it had none.
    fn release_flow(&mut self, key: Key) -> Option<Flow> {
        let connection = self.connections.get_mut(key)?;
        let flow = connection.release_flow()?;
        self.connection_timers.cancel(key);
        self.flows.remove(&flow);
        if connection.is_orphan() {
            self.shared.lingering.remove(flow.local_port);
        }
        Some(flow)
    }

    /// Frees `flow` for a new connection, and gives its initial sequence number.
    fn claim(&mut self, now: Instant, flow: &Flow) -> Result<Seq, TcpError> {
        match self.flows.get(flow) {
            _ if self.ignored.contains(flow) => Err(TcpError::AddressInUse),
            None => Ok(self.shared.secrets.initial_sequence(now, flow)),
            Some(Entry::TimeWait(key)) if self.time_waits[key].is_reusable() => {
                let initial = self.time_waits[key].successor();
                self.remove_time_wait(key);
                Ok(initial)
            }
            Some(_) => Err(TcpError::AddressInUse),
        }
    }

    pub(super) fn insert(&mut self, connection: impl Into<Box<Connection>>) -> Key {
        self.shared.engine.prepare();
        let connection = crate::config::apart(self.shared.config.set_apart, || connection.into());
        let key = self.connections.insert(connection);
        let connection = &self.connections[key];
        if !connection.has_ended() {
            self.flows.insert(connection.flow(), Entry::Connection(key));
        }
        self.connection_timers.admit(key);
        self.ready.reserve(self.connections.len());
        key
    }

    /// Takes the flow from a connection that has ended, and drops the connection once neither the
    /// program nor the wire needs it.
    #[cold]
    pub(super) fn retire(&mut self, now: Instant, key: Key) {
        if self.release_flow(key).is_some()
            && let Some(time_wait) = self.connections[key].time_wait(now)
        {
            self.insert_time_wait(time_wait);
        }
        let connection = &mut self.connections[key];
        if let Owner::Nobody(token) = connection.owner()
            && !connection.has_output()
        {
            self.connections.remove(key);
            if let Some(token) = token {
                self.shared.events.finish(token);
            }
        }
    }

    pub(crate) fn time_wait(&mut self, flow: &Flow) -> Option<&TimeWait> {
        match self.flows.get(flow)? {
            Entry::TimeWait(key) => Some(&self.time_waits[key]),
            _ => None,
        }
    }

    /// Whether it is a SYN-ACK for a flow in TIME-WAIT, which another stack has then opened again.
    pub(crate) fn answers_a_successor(&mut self, packet: &Packet<'_>) -> bool {
        Segment::parse(packet, true)
            .is_ok_and(|it| is_syn_ack(&it) && self.time_wait(&it.flow).is_some())
    }

    pub(super) fn handle_time_wait(
        &mut self,
        now: Instant,
        key: Key,
        segment: &Segment<'_>,
        interface: u32,
    ) -> Result<(), DropReason> {
        if is_syn_ack(segment) {
            return Err(DropReason::NoSocket);
        }
        match self.time_waits[key].handle_segment(now, segment, &mut self.shared) {
            Verdict::Stay => Err(DropReason::OutOfWindow),
            Verdict::End => {
                self.remove_time_wait(key);
                Ok(())
            }
            Verdict::Reopen => {
                let Some(listener) = self.find_listener(&segment.flow, interface) else {
                    return Err(DropReason::NoSocket);
                };
                let initial = self.time_waits[key].successor();
                self.remove_time_wait(key);
                self.handle_syn(now, listener, segment, interface, Some(initial))
            }
        }
    }

    pub(super) fn expire_time_waits(&mut self, now: Instant) {
        while let Some(key) = self.time_wait_timers.pop(now) {
            match self.time_waits[key].expires() {
                expires if expires > now => self.time_wait_timers.schedule(key, expires),
                _ => drop(self.remove_time_wait(key)),
            }
        }
    }

    fn insert_time_wait(&mut self, time_wait: TimeWait) {
        if self.time_waits.len() >= self.shared.config.max_time_wait {
            return;
        }
        let (flow, expires) = (time_wait.flow(), time_wait.expires());
        if !time_wait.is_reusable() {
            self.shared.lingering.add(flow.local_port);
        }
        let key = self.time_waits.insert(time_wait);
        self.flows.insert(flow, Entry::TimeWait(key));
        self.time_wait_timers.schedule(key, expires);
    }

    fn remove_time_wait(&mut self, key: Key) -> Option<TimeWait> {
        let time_wait = self.time_waits.remove(key)?;
        self.time_wait_timers.cancel(key);
        let flow = time_wait.flow();
        self.flows.remove(&flow);
        if !time_wait.is_reusable() {
            self.shared.lingering.remove(flow.local_port);
        }
        Some(time_wait)
    }
}

fn is_syn_ack(segment: &Segment<'_>) -> bool {
    segment.has(Flags::SYN) && segment.has(Flags::ACK)
}

/// The flow, and the interface of a link-local peer.
fn check_endpoints(local: SocketAddr, remote: SocketAddr) -> Result<(Flow, u32), TcpError> {
    if !is_unicast(local) || !is_unicast(remote) || local.is_ipv4() != remote.is_ipv4() {
        return Err(TcpError::InvalidAddress);
    }
    Ok((
        Flow::new(local, remote),
        scope(remote).or(scope(local)).unwrap_or(0),
    ))
}

fn is_unicast(endpoint: SocketAddr) -> bool {
    let address = endpoint.ip();
    endpoint.port() != 0
        && !address.is_unspecified()
        && !ip::is_group(&address)
        && address == address.to_canonical()
}

fn scope(endpoint: SocketAddr) -> Option<u32> {
    match endpoint {
        SocketAddr::V6(endpoint) if endpoint.scope_id() != 0 => Some(endpoint.scope_id()),
        _ => None,
    }
}
