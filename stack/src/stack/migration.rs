//! Calls that move a live socket, whole, between stacks that share a secret and a clock.

use super::{ConnectionId, DatagramId, Stack};
use crate::arena::Key;
use crate::event::Event;
use crate::flow::Flow;
use crate::time::Instant;
use crate::{tcp, udp};
use core::net::SocketAddr;

/// A connection between two stacks, with the events that have yet to be polled for it.
#[must_use]
pub struct MovedConnection(Option<(tcp::Detached, Vec<Event>)>);

/// A UDP socket between two stacks, with the events that have yet to be polled for it.
#[must_use]
pub struct MovedDatagramSocket(Option<(udp::Detached, Vec<Event>)>);

/// A socket that is in another stack, though some of its packets may still come to this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Absent {
    /// The local and the remote endpoint.
    Connection(SocketAddr, SocketAddr),
    DatagramPort(u16),
}

impl Stack {
    /// Takes out a connection that the program has open, in any state, with its TIME-WAIT if it
    /// has reached that. Any other id gives a value whose new id names nothing either.
    pub fn take_connection(&mut self, id: ConnectionId) -> MovedConnection {
        self.recent.forget(id.0);
        let detached = self.tcp.detach(id.0);
        MovedConnection(detached.map(|(it, token)| (it, self.tcp.shared.events.take(token))))
    }

    /// Carries on a connection. If it has not ended, it displaces whatever has its endpoints here.
    pub fn put_connection(&mut self, now: Instant, moved: MovedConnection) -> ConnectionId {
        ConnectionId(moved.0.map_or(Key::NONE, |(detached, events)| {
            self.tcp.shared.events.extend(events);
            self.tcp.attach(now, detached)
        }))
    }

    /// Takes out a UDP socket, with its queue and its memberships.
    pub fn take_datagram_socket(&mut self, id: DatagramId) -> MovedDatagramSocket {
        let detached = self.udp.detach(id.0);
        MovedDatagramSocket(detached.map(|(it, token)| (it, self.tcp.shared.events.take(token))))
    }

    /// Carries on a UDP socket. Among sockets with equal bindings it counts as the newest.
    pub fn put_datagram_socket(&mut self, moved: MovedDatagramSocket) -> DatagramId {
        DatagramId(moved.0.map_or(Key::NONE, |(detached, events)| {
            self.tcp.shared.events.extend(events);
            self.udp.attach(detached)
        }))
    }

    /// Discards packets for `absent` that no connection or UDP socket here takes, without an answer
    /// or a count, until [`Self::heed`] has been called as often as this. An ignored connection's
    /// endpoints are in use for [`Self::connect`], and its port [lingers](Self::lingers_on).
    pub fn ignore(&mut self, absent: Absent) {
        match absent {
            Absent::Connection(local, remote) => self.tcp.ignore(Flow::new(local, remote)),
            Absent::DatagramPort(port) => self.ignored_ports.add(port),
        }
    }

    /// Undoes one [`Self::ignore`], if there was one.
    pub fn heed(&mut self, absent: Absent) {
        match absent {
            Absent::Connection(local, remote) => self.tcp.heed(Flow::new(local, remote)),
            Absent::DatagramPort(port) => drop(self.ignored_ports.remove(port)),
        }
    }
}
