//! Calls on TCP connections.

use super::Stack;
use crate::arena::Key;
use crate::event::{Readiness, Token};
use crate::tcp::connection::{Connection, ReceiveMode};
use crate::tcp::error::TcpError;
use crate::tcp::info::{TcpInfo, TcpState};
use crate::tcp::options::TcpOptions;
use crate::time::Instant;
use crate::wire::Wire;
use core::net::{Ipv4Addr, SocketAddr};
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

/// Names a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub(super) Key);

impl Stack {
    #[inline]
    pub(super) fn connection(&self, id: ConnectionId) -> Option<&Connection> {
        self.tcp.connection(id.0)
    }

    /// Starts a handshake. A flow in TIME-WAIT is taken over if it had timestamps.
    pub fn connect(
        &mut self,
        now: Instant,
        local: SocketAddr,
        remote: SocketAddr,
        options: &TcpOptions,
        token: Token,
    ) -> Result<ConnectionId, TcpError> {
        let key = self.tcp.connect(now, (local, remote), options, token)?;
        Ok(ConnectionId(key))
    }

    /// Whether a closed or ignored connection could still make [`Self::connect`] from this port fail.
    pub fn lingers_on(&self, port: u16) -> bool {
        self.tcp.shared.lingering.contains(&port)
    }

    /// Whether that is so for any port.
    pub fn has_lingering_ports(&self) -> bool {
        !self.tcp.shared.lingering.is_empty()
    }

    /// The local and the remote endpoint.
    pub fn endpoints(&self, id: ConnectionId) -> (SocketAddr, SocketAddr) {
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        self.connection(id)
            .map_or((nowhere, nowhere), Connection::endpoints)
    }

    #[inline]
    pub fn state(&self, id: ConnectionId) -> TcpState {
        self.connection(id)
            .map_or(TcpState::Closed, Connection::state)
    }

    /// What `poll` reports. As on Linux, finding no room to write asks for an event once there is.
    #[inline]
    pub fn readiness(&self, id: ConnectionId) -> Readiness {
        self.connection(id)
            .map_or(Readiness::HUP, Connection::readiness)
    }

    /// Queues what fits of `data` after its first `skip` bytes, and sends what may go at once.
    ///
    /// With a `skip`, the call has already moved bytes, so an error stays pending for the next.
    #[inline]
    pub fn send(
        &mut self,
        now: Instant,
        id: ConnectionId,
        data: &[IoSlice<'_>],
        skip: usize,
        more: bool,
        wire: &mut impl Wire,
    ) -> Result<usize, TcpError> {
        let outcome = self.tcp.update(now, id.0, |connection, shared| {
            connection.send(now, (data, skip), more, wire, shared)
        });
        self.recent.note(id.0);
        outcome.unwrap_or(Err(TcpError::BrokenPipe))
    }

    /// [`Self::send`], if all of `data` leaves at once in one segment. If not, it takes none.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        now: Instant,
        id: ConnectionId,
        data: &[u8],
        wire: &mut impl Wire,
    ) -> bool {
        let is_sent = self.tcp.update(
            now,
            id.0,
            #[inline(always)]
            |connection, shared| connection.send_at_once(now, data, wire, shared),
        );
        self.recent.note(id.0);
        is_sent == Some(true)
    }

    /// [`Self::receive`], if small segments have brought all that is unread, and there is some.
    #[inline(always)]
    pub fn receive_held(
        &mut self,
        now: Instant,
        id: ConnectionId,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let connection = self.tcp.connection_mut(id.0)?;
        let count = connection.receive_held(now, buffer)?;
        if connection.is_unsettled_by_reading() {
            self.tcp.settle(now, id.0);
        }
        self.recent.note(id.0);
        Some(count)
    }

    /// How many bytes [`Self::send`] would take, if the connection is open for sending.
    pub fn send_room(&self, id: ConnectionId) -> usize {
        self.connection(id).map_or(0, Connection::send_room)
    }

    /// Reads into `buffers` after their first `skip` bytes. `Ok(0)` is the end of the stream.
    ///
    /// With a `skip`, the call has already moved bytes, so an error stays pending for the next.
    #[inline]
    pub fn receive(
        &mut self,
        now: Instant,
        id: ConnectionId,
        buffers: &mut [IoSliceMut<'_>],
        skip: usize,
        mode: ReceiveMode,
    ) -> Result<usize, TcpError> {
        let connection = self.tcp.connection_mut(id.0);
        let connection = connection.ok_or(TcpError::NotConnected)?;
        let outcome = connection.receive(now, buffers, skip, mode);
        if connection.is_unsettled_by_reading() {
            self.tcp.settle(now, id.0);
        }
        if outcome.is_ok() {
            self.recent.note(id.0);
        }
        outcome
    }

    /// `MSG_OOB`. `None` means that the stream has ended before the byte came.
    pub fn receive_urgent(&mut self, id: ConnectionId, peek: bool) -> Result<Option<u8>, TcpError> {
        let connection = self.tcp.connection_mut(id.0);
        connection.map_or(Err(TcpError::NotConnected), |it| it.receive_urgent(peek))
    }

    /// `SIOCATMARK`
    pub fn is_at_mark(&self, id: ConnectionId) -> bool {
        self.connection(id).is_some_and(Connection::is_at_mark)
    }

    pub fn shutdown(
        &mut self,
        now: Instant,
        id: ConnectionId,
        how: Shutdown,
    ) -> Result<(), TcpError> {
        self.tcp
            .update(now, id.0, |it, shared| it.shutdown(how, shared))
            .unwrap_or(Err(TcpError::NotConnected))
    }

    /// Lets go of the connection. [`crate::Event::Finished`] follows, exactly once.
    pub fn close(&mut self, now: Instant, id: ConnectionId) {
        self.tcp
            .update(now, id.0, |it, shared| it.close(now, shared));
    }

    /// Resets the connection. The id stays valid until `close`.
    pub fn abort(&mut self, now: Instant, id: ConnectionId) {
        self.tcp.update(now, id.0, Connection::abort);
    }

    /// What `ss --kill` does: resets the connection, and leaves its unread bytes to be read.
    pub fn kill(&mut self, now: Instant, id: ConnectionId) {
        self.tcp.update(now, id.0, Connection::kill);
    }

    /// `SO_ERROR`
    pub fn take_error(&mut self, id: ConnectionId) -> Option<TcpError> {
        self.tcp.connection_mut(id.0)?.take_error()
    }

    pub fn options(&self, id: ConnectionId) -> &TcpOptions {
        self.connection(id)
            .map_or(&TcpOptions::DEFAULT, Connection::options)
    }

    pub fn set_options(&mut self, now: Instant, id: ConnectionId, options: &TcpOptions) {
        self.tcp
            .update(now, id.0, |it, shared| it.set_options(now, options, shared));
    }

    /// What setting `TCP_NODELAY` or clearing `TCP_CORK` does, even if that changes neither: ends
    /// the wait that `MSG_MORE` began, and with `TCP_NODELAY` a cork's too.
    pub fn push(&mut self, now: Instant, id: ConnectionId) {
        self.tcp.update(now, id.0, |it, _| it.push());
    }

    /// `TCP_QUICKACK`
    pub fn quick_ack(&mut self, now: Instant, id: ConnectionId, enabled: bool) {
        self.tcp
            .update(now, id.0, |it, _| it.set_quick_ack(enabled));
    }

    /// What `TCP_QUICKACK` reads.
    pub fn is_quick_ack(&self, id: ConnectionId) -> bool {
        self.connection(id).is_none_or(Connection::is_quick_ack)
    }

    /// How many bytes one [`Self::receive`] could give.
    pub fn readable(&self, id: ConnectionId) -> usize {
        self.connection(id).map_or(0, Connection::readable)
    }

    /// `FIONREAD`, which stops at the mark of urgent data that is not inline.
    pub fn readable_before_mark(&self, id: ConnectionId) -> usize {
        self.connection(id)
            .map_or(0, Connection::readable_before_mark)
    }

    /// All the bytes that wait for the program, an urgent one included.
    #[inline]
    pub fn unread(&self, id: ConnectionId) -> usize {
        self.connection(id).map_or(0, Connection::unread)
    }

    /// `TCP_INQ`: the same, and one more once the peer's FIN has come.
    pub fn queued_input(&self, id: ConnectionId) -> usize {
        self.connection(id).map_or(0, Connection::queued_input)
    }

    /// `SIOCOUTQ`: what was written and is not acknowledged, sent or not. A FIN counts as one.
    pub fn unacknowledged(&self, id: ConnectionId) -> usize {
        self.connection(id).map_or(0, Connection::unacknowledged)
    }

    /// `SIOCOUTQNSD`
    pub fn unsent(&self, id: ConnectionId) -> usize {
        self.connection(id).map_or(0, Connection::unsent)
    }

    /// `TCP_INFO`
    pub fn info(&self, now: Instant, id: ConnectionId) -> TcpInfo {
        self.connection(id)
            .map_or_else(TcpInfo::default, |it| it.info(now))
    }
}
