//! One UDP socket and the datagrams that wait in it.

use super::queue::Queue;
use crate::binding::Binding;
use crate::counters::{Counters, DropReason};
use crate::event::{Events, Readiness, Token};
use crate::flow::Flow;
use crate::footprint::{self, Visit};
use crate::ring::Ring;
use crate::stamp::Stamp;
use crate::{ip, vectored};
use core::net::{IpAddr, SocketAddr};
use std::io::IoSliceMut;

/// What is known about a received datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// The whole payload's length, even if less was copied.
    pub length: usize,
    pub source: SocketAddr,
    pub destination: IpAddr,
    pub interface: u32,
    pub ttl: u8,
    pub tos: u8,
    pub arrived: Stamp,
    /// How many the socket had dropped before this one, as `SO_RXQ_OVFL` reports.
    pub dropped: u32,
}

/// What a UDP socket holds, and its totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DatagramQueue {
    pub datagrams: usize,
    /// What they count against `SO_RCVBUF`.
    pub charged: usize,
    pub received: u64,
    pub dropped: u32,
}

pub(crate) struct Socket {
    pub(super) binding: Binding,
    pub(super) peer: Option<SocketAddr>,
    pub(super) token: Token,
    /// `SO_RCVBUF`
    buffer: usize,
    charged: usize,
    pub(super) received: u64,
    dropped: u32,
    datagrams: Queue<Datagram>,
    payloads: Ring,
}

impl Socket {
    pub(super) fn new(binding: Binding, buffer: usize, token: Token) -> Self {
        Self {
            binding,
            peer: None,
            token,
            buffer,
            charged: 0,
            received: 0,
            dropped: 0,
            datagrams: Queue::with_capacity(32),
            payloads: Ring::new(4096),
        }
    }

    pub(crate) fn set_buffer(&mut self, bytes: usize) {
        self.buffer = bytes;
    }

    /// The flow, if that alone decides what the socket takes.
    pub(super) fn flow(&self) -> Option<Flow> {
        let flow = Flow::new(self.binding.address, self.peer?);
        let exact = !flow.local.is_unspecified() && !ip::is_group(&flow.local);
        (exact && flow.remote_port != 0 && self.binding.interface.is_none()).then_some(flow)
    }

    #[inline]
    pub(super) fn fit(&self, flow: &Flow, interface: u32) -> Option<u8> {
        if let Some(peer) = &self.peer
            && (peer.ip() != flow.remote || ![0, flow.remote_port].contains(&peer.port()))
        {
            return None;
        }
        let connected = self.peer.is_some();
        self.binding.fit(&flow.local, interface, connected)
    }

    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        datagram: Datagram,
        payload: &[u8],
        events: &mut Events,
        counters: &mut Counters,
    ) {
        if self.enqueue(datagram, payload, counters) {
            events.wake(self.token, Readiness::IN);
        }
    }

    /// Says whether there was room.
    #[inline(always)]
    pub(super) fn enqueue(
        &mut self,
        datagram: Datagram,
        payload: &[u8],
        counters: &mut Counters,
    ) -> bool {
        let charged = self.charged + charge(payload.len());
        if charged > self.buffer && self.charged > 0 {
            self.dropped = self.dropped.wrapping_add(1);
            counters.count_drop(DropReason::ReceiveBufferFull);
            return false;
        }
        self.charged = charged;
        self.received += 1;
        self.datagrams.push_back(
            #[inline(always)]
            || Datagram {
                dropped: self.dropped,
                ..datagram
            },
        );
        self.payloads.push(payload);
        counters.datagrams_received += 1;
        true
    }

    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        buffers: &mut [IoSliceMut<'_>],
        peek: bool,
    ) -> Option<Datagram> {
        let datagram = *self.datagrams.front()?;
        let [first, second] = self.payloads.get(0, datagram.length);
        vectored::scatter(buffers, 0, first);
        if !second.is_empty() {
            vectored::scatter(buffers, first.len(), second);
        }
        if !peek {
            self.drop_first(datagram.length);
        }
        Some(datagram)
    }

    #[inline(always)]
    pub(crate) fn take<T>(
        &mut self,
        buffer: &mut [u8],
        read: impl FnOnce(&Datagram) -> T,
    ) -> Option<T> {
        let datagram = self.datagrams.front()?;
        let length = datagram.length;
        let (room, payload) = (buffer.get_mut(..length)?, self.payloads.straight(length)?);
        let result = read(datagram);
        room.copy_from_slice(payload);
        self.drop_first(length);
        Some(result)
    }

    #[inline(always)]
    fn drop_first(&mut self, length: usize) {
        self.datagrams.drop_front();
        self.payloads.consume(length);
        self.charged -= charge(length);
    }

    pub(crate) fn sift(&mut self, first: usize, mut keep: impl FnMut(&Datagram, &[u8]) -> bool) {
        if first >= self.datagrams.len() {
            return;
        }
        let mut position = 0;
        self.datagrams.retain(|datagram| {
            let payload = self.payloads.get(0, datagram.length).concat();
            self.payloads.consume(datagram.length);
            position += 1;
            let kept = position <= first || keep(datagram, &payload);
            match kept {
                true => self.payloads.push(&payload),
                false => self.charged -= charge(datagram.length),
            }
            kept
        });
    }

    pub(crate) fn queue(&self) -> DatagramQueue {
        DatagramQueue {
            datagrams: self.datagrams.len(),
            charged: self.charged,
            received: self.received,
            dropped: self.dropped,
        }
    }

    pub(crate) fn count_until(&self, time: u64) -> usize {
        let datagrams = self.datagrams.iter();
        (datagrams.take_while(|it| it.arrived.earliest <= time)).count()
    }

    pub(crate) fn backdate(&mut self, time: u64) {
        for datagram in self.datagrams.iter_mut() {
            datagram.arrived.earliest = datagram.arrived.earliest.min(time);
        }
    }

    pub(crate) fn next_drop_count(&self) -> u32 {
        self.datagrams.front().map_or(self.dropped, |it| it.dropped)
    }

    pub(crate) fn add_drops(&mut self, count: u32) {
        self.dropped = self.dropped.wrapping_add(count);
    }

    pub(crate) fn visit(&self, visit: Visit) {
        footprint::value(self, visit);
        self.datagrams.visit(visit);
        self.payloads.visit(visit);
    }

    #[inline]
    pub(crate) fn next_length(&self) -> Option<usize> {
        self.datagrams.front().map(|datagram| datagram.length)
    }
}

/// What a datagram counts against `SO_RCVBUF`. Linux charges the memory that holds it, so a buffer
/// of the default size takes 256 small datagrams or 92 large ones.
#[inline]
fn charge(length: usize) -> usize {
    match length {
        ..=192 => 832,
        193..=640 => 1280,
        641..=1664 => 2304,
        _ => length + 832,
    }
}
