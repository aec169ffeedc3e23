//! TCP: finds what a segment is for, and gives each connection its turn on the wire and the clock.

pub(crate) mod connection;
pub(crate) mod error;
mod header;
pub(crate) mod icmp;
pub(crate) mod info;
mod lifecycle;
mod listener;
mod machine;
pub(crate) mod options;
pub(crate) mod record;
mod recovery;
mod replies;
mod request;
mod secrets;
mod segment;
pub(crate) mod send_queue;
pub(crate) mod seq;
pub(crate) mod snapshot;
mod time_wait;
mod timestamps;
mod window;

pub(crate) use lifecycle::Detached;

use crate::arena::{Arena, Key};
use crate::binding::PortTable;
use crate::config::Config;
use crate::counters::{Counters, DropReason};
use crate::event::Events;
use crate::flow::{Flow, FlowTable};
use crate::ip::{self, Packet};
use crate::multiset::Multiset;
use crate::predict::{self, Prediction, Predictions, Signature};
use crate::stamp::Stamp;
use crate::time::Instant;
use crate::timers::Timers;
use crate::wire::{Arrival, Busy, Wire};
use connection::Connection;
use icmp::Report;
use listener::Listener;
use machine::Engine;
use replies::{Replies, Reply};
use request::Request;
use secrets::Secrets;
use segment::{Flags, Segment};
use std::collections::VecDeque;
use time_wait::TimeWait;

/// The parts of a stack that every socket uses, lent to each in turn. UDP borrows them too.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) counters: Counters,
    pub(crate) events: Events,
    /// When the packet in hand arrived, if the caller says.
    pub(crate) arrived: Stamp,
    /// The local ports of flows that no open socket here has, but that cannot be used again yet.
    /// The kernel thinks that they are free.
    pub(crate) lingering: Multiset<u16>,
    pub(crate) store: Option<&'static dyn send_queue::Store>,
    engine: Engine,
    replies: Replies,
    secrets: Secrets,
}

impl Shared {
    fn reply(&mut self, reply: Reply) {
        self.replies.push(reply, &mut self.counters);
    }

    /// Answers a segment that nothing wants with a reset, unless it is one.
    fn refuse(&mut self, segment: &Segment<'_>, interface: u32) -> Result<(), DropReason> {
        if !segment.has(Flags::RST) {
            self.reply(Reply::reset(segment, interface, &self.config));
        }
        Err(DropReason::Unacceptable)
    }
}

/// What holds a flow.
#[derive(Clone, Copy)]
enum Entry {
    Connection(Key),
    Request(Key),
    TimeWait(Key),
}

pub(crate) struct Tcp {
    pub(crate) shared: Shared,
    connections: Arena<Box<Connection>>,
    listeners: Arena<Listener>,
    requests: Arena<Request>,
    time_waits: Arena<TimeWait>,
    flows: FlowTable<Entry>,
    /// A connection keeps its flow for as long as it holds any, so these need no eras.
    predictions: Predictions,
    /// The flows of connections that are in another stack.
    ignored: Multiset<Flow>,
    ports: PortTable,
    connection_timers: Timers,
    request_timers: Timers,
    time_wait_timers: Timers,
    /// Connections that had something to send when they were last touched.
    ready: VecDeque<Key>,
}

impl Tcp {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            connections: Arena::new(),
            listeners: Arena::new(),
            requests: Arena::new(),
            time_waits: Arena::new(),
            flows: FlowTable::new(&config.secret),
            predictions: Predictions::new(),
            ignored: Multiset::new(),
            ports: PortTable::default(),
            connection_timers: Timers::default(),
            request_timers: Timers::default(),
            time_wait_timers: Timers::default(),
            ready: VecDeque::new(),
            shared: Shared {
                counters: Counters::default(),
                events: Events::new(),
                arrived: Stamp::default(),
                lingering: Multiset::new(),
                store: None,
                engine: Engine::new(config.set_apart),
                replies: Replies::default(),
                secrets: Secrets::new(&config.secret),
                config,
            },
        }
    }

    #[inline]
    pub(crate) fn connection(&self, key: Key) -> Option<&Connection> {
        self.connections.get(key).map(Box::as_ref)
    }

    /// After a change that may give it output or a deadline, call [`Self::settle`].
    #[inline]
    pub(crate) fn connection_mut(&mut self, key: Key) -> Option<&mut Connection> {
        self.connections.get_mut(key).map(Box::as_mut)
    }

    pub(crate) fn has_connection(&mut self, flow: &Flow) -> bool {
        matches!(self.flows.get(flow), Some(Entry::Connection(_)))
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = (Key, &Connection)> {
        self.connections.iter().map(|(key, it)| (key, &**it))
    }

    #[inline]
    pub(crate) fn catch_up(&mut self, key: Key) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.catch_up(&mut self.shared);
        }
    }

    pub(crate) fn visit_predictions(&self, key: Key, visit: crate::Visit) {
        self.predictions.visit(key, visit);
    }

    #[inline(never)]
    pub(crate) fn handle_predicted(
        &mut self,
        now: Instant,
        packet: &[u8],
        arrival: Arrival,
    ) -> Prediction {
        let predicted = packet.first_chunk().and_then(|start| {
            let signature = Signature::of_packet(start, ip::TCP, arrival)?;
            let key = self.predictions.get(signature, 0);
            let key = key.or_else(|| self.learn(signature))?;
            Some((key, Segment::parse_plain(packet)?))
        });
        let Some((key, segment)) = predicted.filter(|_| predict::is_intact(packet, arrival)) else {
            return Prediction::Missed;
        };
        let Some(connection) = self
            .connections
            .get_mut(key)
            .filter(|it| it.hears(arrival.interface))
        else {
            // Another connection may have the flow by now.
            self.predictions.forget(key);
            return Prediction::Missed;
        };
        let prediction = connection.handle_predicted(now, &segment, &mut self.shared);
        if prediction != Prediction::Missed {
            self.shared.counters.segments_received += 1;
            if connection.join_queue() {
                self.ready.push_back(key);
            }
            if let Some(deadline) = connection.earlier_deadline(now) {
                self.connection_timers.schedule(key, deadline);
            }
        }
        prediction
    }

    /// A connection's addresses have passed the general way's checks, in its handshake.
    #[cold]
    fn learn(&mut self, signature: Signature) -> Option<Key> {
        let Entry::Connection(key) = self.flows.get(&signature.flow())? else {
            return None;
        };
        self.predictions.learn(signature, key, 0);
        Some(key)
    }

    /// The caller answers for a segment that fails with [`DropReason::NoSocket`].
    #[inline(always)]
    pub(crate) fn handle_packet(
        &mut self,
        now: Instant,
        packet: &Packet<'_>,
        arrival: Arrival,
    ) -> Result<(), DropReason> {
        let segment = &Segment::parse(packet, arrival.checksums_verified)?;
        self.shared.counters.segments_received += 1;
        let interface = arrival.interface;
        match self.flows.get(&segment.flow) {
            Some(Entry::Connection(key)) if self.connections[key].hears(interface) => {
                self.handle_connection(now, key, segment)
            }
            entry => self.handle_unconnected(now, entry, segment, interface),
        }
    }

    /// Takes a segment that is for no connection of this stack.
    #[inline(never)]
    fn handle_unconnected(
        &mut self,
        now: Instant,
        entry: Option<Entry>,
        segment: &Segment<'_>,
        interface: u32,
    ) -> Result<(), DropReason> {
        match entry {
            _ if self.ignored.contains(&segment.flow) => Ok(()),
            Some(Entry::Connection(_)) => Err(DropReason::Unacceptable),
            Some(Entry::Request(key)) => self.handle_request(now, key, segment, interface),
            Some(Entry::TimeWait(key)) => self.handle_time_wait(now, key, segment, interface),
            None => self.handle_unknown_flow(now, segment, interface),
        }
    }

    pub(crate) fn is_opening(packet: &Packet<'_>) -> bool {
        Segment::parse(packet, true).is_ok_and(|segment| segment.is_opening())
    }

    pub(crate) fn refuse(&mut self, packet: &Packet<'_>, interface: u32) {
        if let Ok(segment) = Segment::parse(packet, true) {
            let _ = self.shared.refuse(&segment, interface);
        }
    }

    fn handle_connection(
        &mut self,
        now: Instant,
        key: Key,
        segment: &Segment<'_>,
    ) -> Result<(), DropReason> {
        self.update(now, key, |connection, shared| {
            connection.handle_segment(now, segment, shared)
        })
        .unwrap_or(Ok(()))
    }

    pub(crate) fn handle_report(&mut self, now: Instant, report: Report) -> Result<(), DropReason> {
        match self.flows.get(&report.flow) {
            Some(Entry::Connection(key)) => self
                .update(now, key, |connection, shared| {
                    connection.handle_report(now, &report, shared)
                })
                .unwrap_or(Ok(())),
            Some(Entry::Request(key)) if self.requests[key].handshake().initial == report.seq => {
                if report.ends_request {
                    self.remove_request(key);
                }
                Ok(())
            }
            Some(_) => Err(DropReason::Unacceptable),
            // A raw socket sees the errors of every program on the host.
            None => Ok(()),
        }
    }

    /// Runs `change` on a connection, then queues its output, and sets its timer or retires it.
    #[inline(always)]
    pub(crate) fn update<R>(
        &mut self,
        now: Instant,
        key: Key,
        change: impl FnOnce(&mut Connection, &mut Shared) -> R,
    ) -> Option<R> {
        let connection = self.connections.get_mut(key)?;
        let outcome = change(connection, &mut self.shared);
        if connection.join_queue() {
            self.ready.push_back(key);
        }
        if connection.has_ended() {
            self.retire(now, key);
        } else if let Some(deadline) = connection.earlier_deadline(now) {
            self.connection_timers.schedule(key, deadline);
        }
        Some(outcome)
    }

    /// The second half of [`Self::update`], for a connection that was changed without it.
    #[inline(never)]
    pub(crate) fn settle(&mut self, now: Instant, key: Key) {
        self.update(now, key, |_, _| {});
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        !self.ready.is_empty() || !self.shared.replies.is_empty()
    }

    /// Gives each waiting connection one turn. One that fills the wire goes to the back.
    pub(crate) fn transmit(&mut self, now: Instant, wire: &mut impl Wire) -> Result<(), Busy> {
        let shared = &mut self.shared;
        shared.replies.transmit(wire, &mut shared.counters)?;
        for _ in 0..self.ready.len() {
            let Some(key) = self.ready.pop_front() else {
                break;
            };
            self.update(now, key, |connection, shared| {
                connection.leave_queue();
                connection.transmit(now, wire, shared)
            })
            .transpose()?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn next_deadline(&self) -> Instant {
        let others = self.request_timers.next().min(self.time_wait_timers.next());
        self.connection_timers.next().min(others)
    }

    pub(crate) fn handle_timeouts(&mut self, now: Instant) {
        while let Some(key) = self.connection_timers.pop(now) {
            self.update(now, key, |connection, shared| {
                connection.handle_timeouts(now, shared);
            });
        }
        self.expire_requests(now);
        self.expire_time_waits(now);
    }
}
