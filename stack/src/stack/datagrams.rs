//! Calls on UDP sockets.

use super::Stack;
use crate::arena::Key;
use crate::binding::Binding;
use crate::event::Token;
use crate::udp::express::DatagramTemplate;
use crate::udp::groups::{Channel, Overhearing, Sources};
use crate::udp::send::{self, DatagramHeader, SendError};
use crate::udp::socket::{Datagram, DatagramQueue};
use crate::wire::{Arrival, Route, Wire};
use core::net::{SocketAddr, SocketAddrV4};
use std::io::{IoSlice, IoSliceMut};

/// Names a UDP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DatagramId(pub(super) Key);

impl Stack {
    pub fn bind_datagram(&mut self, binding: Binding, token: Token) -> DatagramId {
        let buffer = self.tcp.shared.config.datagram_buffer;
        DatagramId(self.udp.bind(binding, buffer, token))
    }

    /// Connects or disconnects a socket. What it has queued stays.
    pub fn rebind_datagram(&mut self, id: DatagramId, binding: Binding, peer: Option<SocketAddr>) {
        self.udp.rebind(id.0, binding, peer);
    }

    /// `SO_RCVBUF`, doubled as Linux reads it back.
    pub fn set_datagram_buffer(&mut self, id: DatagramId, bytes: usize) {
        if let Some(socket) = self.udp.socket_mut(id.0) {
            socket.set_buffer(bytes);
        }
    }

    /// Copies what fits of the oldest datagram, and drops all of it unless `peek`.
    #[inline]
    pub fn receive_datagram(
        &mut self,
        id: DatagramId,
        buffers: &mut [IoSliceMut<'_>],
        peek: bool,
    ) -> Option<Datagram> {
        self.udp.socket_mut(id.0)?.receive(buffers, peek)
    }

    /// The same for one buffer, if the payload fits and lies in one piece. `read` is shown the datagram.
    #[inline(always)]
    pub fn take_datagram<T>(
        &mut self,
        id: DatagramId,
        buffer: &mut [u8],
        read: impl FnOnce(&Datagram) -> T,
    ) -> Option<T> {
        self.udp.socket_mut(id.0)?.take(buffer, read)
    }

    #[inline]
    pub fn next_datagram_length(&self, id: DatagramId) -> Option<usize> {
        self.udp.socket(id.0)?.next_length()
    }

    /// How many of the oldest datagrams came no later than `time`, or came with no stamp.
    pub fn count_datagrams_until(&self, id: DatagramId, time: u64) -> usize {
        let socket = self.udp.socket(id.0);
        socket.map_or(0, |socket| socket.count_until(time))
    }

    /// Has no queued datagram count as having come after `time`.
    pub fn backdate_datagrams(&mut self, id: DatagramId, time: u64) {
        if let Some(socket) = self.udp.socket_mut(id.0) {
            socket.backdate(time);
        }
    }

    /// Shows the memory that the socket's next datagram will touch.
    pub fn visit_datagram_socket(&self, id: DatagramId, visit: crate::Visit) {
        if let Some(socket) = self.udp.socket(id.0) {
            socket.visit(visit);
            self.udp.visit_predictions(id.0, visit);
            self.tcp.shared.events.visit(visit);
        }
    }

    /// The token is free at once.
    pub fn close_datagram(&mut self, id: DatagramId) {
        if let Some(token) = self.udp.close(id.0) {
            self.tcp.shared.events.forget(token);
        }
    }

    /// Sends one datagram in one packet. It needs no socket.
    #[inline]
    pub fn send_datagram(
        &mut self,
        route: &mut Route,
        header: DatagramHeader,
        data: &[IoSlice<'_>],
        wire: &mut impl Wire,
    ) -> Result<(), SendError> {
        self.fragment_id = self.fragment_id.wrapping_add(1);
        send::send(route, header, self.fragment_id, data, wire)?;
        self.tcp.shared.counters.datagrams_sent += 1;
        Ok(())
    }
}

/// Multicast, and moving its datagrams between stacks.
impl Stack {
    /// Joins a channel, or replaces its source filter. Memberships end if the port changes.
    pub fn subscribe(&mut self, id: DatagramId, channel: Channel, sources: Sources) {
        if let Some(bound) = self.udp.address_of(id.0) {
            self.udp
                .groups_mut()
                .subscribe(id.0, bound.port(), channel, sources);
        }
    }

    pub fn unsubscribe(&mut self, id: DatagramId, channel: Channel) {
        if let Some(bound) = self.udp.address_of(id.0) {
            self.udp
                .groups_mut()
                .unsubscribe(id.0, bound.port(), channel);
        }
    }

    /// For a stack that alone gets its groups' datagrams. Until the first call, a socket takes
    /// only the channels that it has joined itself, and is left to get the rest elsewhere.
    pub fn overhear(&mut self, id: DatagramId, overhearing: Overhearing) {
        if let Some(bound) = self.udp.address_of(id.0) {
            let bound = (bound.ip(), bound.port());
            self.udp.groups_mut().overhear(id.0, bound, overhearing);
        }
    }

    /// Shows `keep` each queued datagram from position `first` on, and drops those that it refuses.
    pub fn sift_datagrams(
        &mut self,
        id: DatagramId,
        first: usize,
        keep: impl FnMut(&Datagram, &[u8]) -> bool,
    ) {
        if let Some(socket) = self.udp.socket_mut(id.0) {
            socket.sift(first, keep);
        }
    }

    /// What `SO_RXQ_OVFL` reports with the next datagram.
    pub fn next_drop_count(&self, id: DatagramId) -> u32 {
        let socket = self.udp.socket(id.0);
        socket.map_or(0, |socket| socket.next_drop_count())
    }

    /// Counts datagrams that the socket lost in another stack.
    pub fn add_datagram_drops(&mut self, id: DatagramId, count: u32) {
        if let Some(socket) = self.udp.socket_mut(id.0) {
            socket.add_drops(count);
        }
    }

    pub fn datagram_queue(&self, id: DatagramId) -> DatagramQueue {
        let socket = self.udp.socket(id.0);
        socket.map(|socket| socket.queue()).unwrap_or_default()
    }
}

/// The short way, for IPv4 datagrams that are like the last.
impl Stack {
    /// Takes a packet that is the socket's next datagram and nobody else's, if one like it was
    /// predicted, and gives its source and payload. It raises no event,
    /// and takes no payload longer than `room`.
    #[inline(always)]
    pub fn catch_datagram<'a>(
        &mut self,
        id: DatagramId,
        packet: &'a [u8],
        arrival: Arrival,
        room: usize,
    ) -> Option<(SocketAddrV4, &'a [u8])> {
        let caught = self.udp.catch(id.0, packet, arrival, room)?;
        self.tcp.shared.counters.datagrams_received += 1;
        Some(caught)
    }

    /// Like [`Self::send_datagram`]. Says whether it was sent.
    #[inline(always)]
    pub fn send_by_template(
        &mut self,
        template: &DatagramTemplate,
        payload: &[u8],
        wire: &mut impl Wire,
    ) -> bool {
        let fragment_id = self.fragment_id.wrapping_add(1);
        let is_sent = template.send(fragment_id, payload, wire);
        if is_sent {
            self.fragment_id = fragment_id;
            self.tcp.shared.counters.datagrams_sent += 1;
        }
        is_sent
    }

    /// Sends the next datagram of every flow the general way, through its socket's queue.
    pub fn forget_recent_datagrams(&mut self) {
        self.udp.note_change();
    }
}
