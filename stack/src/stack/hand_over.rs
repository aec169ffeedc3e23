//! Calls that move sockets between this stack and another, unseen by their peers.

use super::{ConnectionId, ListenerId, Stack};
use crate::counters::DropReason;
use crate::event::Token;
use crate::flow::Flow;
use crate::ip::{self, Packet};
use crate::tcp::Tcp;
use crate::tcp::error::TcpError;
use crate::tcp::options::TcpOptions;
use crate::tcp::send_queue::Store;
use crate::tcp::snapshot::{Deadlines, Snapshot};
use crate::time::Instant;
use crate::wire::Arrival;
use core::net::SocketAddr;
use core::time::Duration;

/// Which packets are kept as strays when no socket takes them.
#[derive(Default)]
pub(super) struct Divert {
    /// Every one but broadcast and multicast.
    all: bool,
    /// Every SYN.
    openings: bool,
    /// Every segment for the port of one of our listeners.
    on_listening_ports: bool,
    /// Every such segment that is no SYN.
    for_predecessors: bool,
}

impl Stack {
    pub fn has_connection(&mut self, (local, remote): (SocketAddr, SocketAddr)) -> bool {
        self.tcp.has_connection(&Flow::new(local, remote))
    }

    /// Describes a connection, even one that has ended, and leaves it as it is. There is no
    /// snapshot of one that is still opening.
    pub fn snapshot(&mut self, now: Instant, id: ConnectionId) -> Option<Snapshot> {
        let connection = self.tcp.connection_mut(id.0)?;
        (!connection.is_opening()).then(|| connection.snapshot(now))
    }

    /// For a connection whose snapshot another stack is about to take on.
    pub fn deadlines(&self, id: ConnectionId) -> Option<Deadlines> {
        self.tcp.connection(id.0)?.deadlines(&self.tcp.shared)
    }

    /// Makes up for a retransmission timer that the other stack will start afresh.
    pub fn resend_if_overdue(&mut self, now: Instant, id: ConnectionId) {
        self.tcp
            .update(now, id.0, |it, _| it.resend_if_overdue(now));
    }

    /// Has connections from now on keep there what another process needs to finish them.
    pub fn set_store(&mut self, store: &'static dyn Store) {
        self.tcp.shared.store = Some(store);
    }

    /// The written bytes that are not in the store. Visits every connection.
    pub fn unstored(&self) -> usize {
        self.tcp.connections().map(|(_, it)| it.unstored()).sum()
    }

    /// For just before another stack goes on with the connection, and may send all that it holds.
    pub fn record_all_as_sent(&self, id: ConnectionId) {
        if let Some(connection) = self.tcp.connection(id.0) {
            connection.record_all_as_sent();
        }
    }

    /// For one that has been imported, and was opened from this host.
    pub fn record_as_outgoing(&self, id: ConnectionId) {
        (self.tcp.connection(id.0).into_iter()).for_each(|it| it.record_as_outgoing());
    }

    /// Takes a connection out of the store, so that nobody finishes it for us.
    pub fn drop_record(&mut self, id: ConnectionId) {
        if let Some(connection) = self.tcp.connection_mut(id.0) {
            connection.drop_record();
        }
    }

    /// Drops a connection without a word to the peer or an event. Its token is free at once.
    pub fn forget(&mut self, id: ConnectionId) {
        self.tcp.forget(id.0);
    }

    /// Carries on a connection that has not ended. Its readiness comes with no event.
    pub fn import(
        &mut self,
        now: Instant,
        snapshot: &Snapshot,
        options: &TcpOptions,
        token: Token,
    ) -> Result<ConnectionId, TcpError> {
        self.tcp
            .import(now, snapshot, options, token)
            .map(ConnectionId)
    }

    /// The connections that have been closed and have not finished. Visits every connection.
    pub fn orphans(&self) -> Vec<(ConnectionId, Token)> {
        let connections = self.tcp.connections();
        connections
            .filter_map(|(key, it)| Some((ConnectionId(key), it.orphan_token()?)))
            .collect()
    }

    /// When the peer's FIN last came, and the path's retransmission timeout, if the connection has
    /// ended and has yet to answer a repeat.
    pub fn time_wait(
        &mut self,
        (local, remote): (SocketAddr, SocketAddr),
    ) -> Option<(Instant, Duration)> {
        Some(self.tcp.time_wait(&Flow::new(local, remote))?.last_fin())
    }

    /// Describes such a connection, and leaves it as it is.
    pub fn snapshot_of_time_wait(
        &mut self,
        now: Instant,
        (local, remote): (SocketAddr, SocketAddr),
    ) -> Option<Snapshot> {
        let state = self.tcp.time_wait(&Flow::new(local, remote))?;
        Some(state.snapshot(now, local, remote))
    }

    /// Whether one of [`Self::orphans`] is still there.
    pub fn is_orphan(&self, id: ConnectionId, token: Token) -> bool {
        let connection = self.tcp.connection(id.0);
        connection.is_some_and(|it| it.orphan_token() == Some(token))
    }

    /// While on, a unicast packet that no socket takes is kept for [`Self::poll_stray`] and gets no
    /// answer. Once 4096 wait, more are dropped as [`DropReason::NoSocket`].
    pub fn divert_strays(&mut self, on: bool) {
        self.divert.all = on;
    }

    /// While on, another stack may have connections on our listeners' ports. A segment for such a
    /// port that belongs to none of ours is diverted, and not reset.
    pub fn share_listeners(&mut self, on: bool) {
        self.divert.on_listening_ports = on;
    }

    /// From now on, a SYN that no listener of ours takes is diverted, and not refused.
    pub fn divert_openings(&mut self) {
        self.divert.openings = true;
    }

    /// From now on, so is any other segment for a listener's port that belongs to no connection of
    /// ours. Another stack has closed connections there.
    pub fn divert_for_predecessors(&mut self) {
        self.divert.for_predecessors = true;
    }

    #[inline]
    pub fn has_strays(&self) -> bool {
        !self.strays.is_empty()
    }

    /// The oldest packet that was diverted: a whole IP packet with correct checksums.
    #[inline]
    pub fn poll_stray(&mut self) -> Option<Vec<u8>> {
        self.strays.pop()
    }

    /// Diverts what is new to a listener. Handshakes under way finish, whatever the backlog or
    /// `TCP_DEFER_ACCEPT`.
    pub fn pause_listener(&mut self, id: ListenerId) {
        self.tcp.pause_listener(id.0);
    }

    /// How many handshakes a listener has under way.
    pub fn half_open(&self, id: ListenerId) -> usize {
        self.tcp.listener(id.0).map_or(0, |it| it.half_open())
    }

    /// Diverts or refuses a sound packet that no socket has taken.
    #[cold]
    pub(super) fn handle_unclaimed(
        &mut self,
        bytes: &[u8],
        arrival: Arrival,
    ) -> Result<(), DropReason> {
        let packet = Packet::parse_checked(bytes)?;
        if packet.protocol == ip::UDP
            && let Some(&[_, _, high, low]) = packet.payload.first_chunk()
            && self
                .ignored_ports
                .contains(&u16::from_be_bytes([high, low]))
        {
            return Ok(());
        }
        // Whoever else has joined a group gets its own copy.
        let diverts = self.divert.all && !ip::is_group(&packet.destination);
        let is_tcp = packet.protocol == ip::TCP;
        if is_tcp
            && (self.divert.openings && Tcp::is_opening(&packet)
                || self.tcp.answers_a_successor(&packet))
        {
            return self.strays.push(bytes);
        }
        let listener = is_tcp.then(|| self.tcp.is_listener_paused(&packet, arrival.interface));
        let shared = |paused| {
            paused
                || self.divert.on_listening_ports
                || self.divert.for_predecessors && !Tcp::is_opening(&packet)
        };
        if diverts || listener.flatten().is_some_and(shared) {
            return self.strays.push(bytes);
        }
        if is_tcp {
            self.tcp.refuse(&packet, arrival.interface);
        }
        Err(DropReason::NoSocket)
    }
}
