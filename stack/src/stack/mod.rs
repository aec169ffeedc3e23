//! The stack's interface: packets and time in; packets, events and the next deadline out.

mod connections;
mod datagrams;
mod hand_over;
mod idle;
mod listeners;
mod migration;
mod stamps;

pub use connections::ConnectionId;
pub use datagrams::DatagramId;
pub use listeners::ListenerId;
pub use migration::{Absent, MovedConnection, MovedDatagramSocket};

use crate::config::Config;
use crate::counters::{Counters, DropReason};
use crate::event::{Event, Readiness, Token};
use crate::ip::{self, Packet};
use crate::multiset::Multiset;
use crate::predict::Prediction;
use crate::strays::Strays;
use crate::tcp::Tcp;
use crate::tcp::icmp::{self, Report};
use crate::time::Instant;
use crate::udp::Udp;
use crate::wire::{Arrival, Busy, Wire};

/// TCP and UDP for any number of addresses and interfaces.
///
/// Only [`Stack::send`] and [`Stack::send_datagram`] write to the wire themselves. After any other
/// call, [`Stack::transmit`] while [`Stack::has_output`], and drain [`Stack::poll_event`].
///
/// An id that has been closed names nothing: calls on it do no harm.
pub struct Stack {
    tcp: Tcp,
    udp: Udp,
    strays: Strays,
    divert: hand_over::Divert,
    /// The ports of UDP sockets that are in another stack.
    ignored_ports: Multiset<u16>,
    recent: idle::Recent,
    /// The IPv4 identification of the last datagram.
    fragment_id: u16,
}

impl Stack {
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            udp: Udp::new(&config.secret),
            tcp: Tcp::new(config),
            strays: Strays::default(),
            divert: hand_over::Divert::default(),
            ignored_ports: Multiset::new(),
            recent: idle::Recent::default(),
            fragment_id: now.as_nanos() as u16,
        }
    }

    pub fn config(&self) -> &Config {
        &self.tcp.shared.config
    }

    /// Changes every setting but the secret. A connection keeps what its handshake agreed.
    pub fn reconfigure(&mut self, config: Config) {
        let present = &mut self.tcp.shared.config;
        *present = Config {
            secret: present.secret,
            ..config
        };
    }

    /// Takes an IP packet, which may end in padding.
    pub fn handle_packet(&mut self, now: Instant, packet: &[u8], arrival: Arrival) {
        match self.handle_predicted(now, packet, arrival) {
            Prediction::Missed => self.handle_unpredicted(now, packet, arrival),
            Prediction::Taken => {}
            Prediction::Readable(token, edges) => self.announce(token, edges),
        }
    }

    /// The first step of [`Self::handle_packet`], for a caller that can do without the event.
    #[inline(always)]
    pub fn handle_predicted(
        &mut self,
        now: Instant,
        packet: &[u8],
        arrival: Arrival,
    ) -> Prediction {
        match packet.get(9) {
            Some(&ip::TCP) => self.tcp.handle_predicted(now, packet, arrival),
            Some(&ip::UDP) => {
                let shared = &mut self.tcp.shared;
                (self.udp).handle_predicted(&shared.arrived, packet, arrival, &mut shared.counters)
            }
            _ => Prediction::Missed,
        }
    }

    /// Raises an event, such as the one that [`Prediction::Readable`] stands for.
    #[inline]
    pub fn announce(&mut self, token: Token, edges: Readiness) {
        self.tcp.shared.events.wake(token, edges);
    }

    /// The general way, which takes any packet.
    #[inline(never)]
    pub fn handle_unpredicted(&mut self, now: Instant, packet: &[u8], arrival: Arrival) {
        // With a call for each family, the compiler knows which it is in all that follows.
        let outcome = match packet.first().map(|byte| byte >> 4) {
            Some(4) => self.dispatch(
                now,
                Packet::parse_v4(packet, arrival.checksums_verified),
                arrival,
            ),
            Some(6) => self.dispatch(now, Packet::parse_v6(packet), arrival),
            _ => Err(DropReason::Malformed),
        };
        let outcome = match outcome {
            Err(DropReason::NoSocket) => self.handle_unclaimed(packet, arrival),
            other => other,
        };
        self.count(outcome);
    }

    #[inline(always)]
    fn dispatch(
        &mut self,
        now: Instant,
        parsed: Result<Packet<'_>, DropReason>,
        arrival: Arrival,
    ) -> Result<(), DropReason> {
        let packet = parsed?;
        match packet.protocol {
            ip::TCP => self.tcp.handle_packet(now, &packet, arrival),
            ip::UDP => {
                let shared = &mut self.tcp.shared;
                let (events, counters) = (&mut shared.events, &mut shared.counters);
                self.udp
                    .handle_packet(shared.arrived, &packet, arrival, events, counters)
            }
            _ => Err(DropReason::Unsupported),
        }
    }

    /// Takes an ICMP message with its IPv4 header, as a raw socket gives it.
    pub fn handle_icmp(&mut self, now: Instant, packet: &[u8]) {
        self.handle_report(now, icmp::parse_v4(packet));
    }

    /// Takes an ICMPv6 message without its IPv6 header, as a raw socket gives it.
    pub fn handle_icmpv6(&mut self, now: Instant, message: &[u8]) {
        self.handle_report(now, icmp::parse_v6(message));
    }

    fn handle_report(&mut self, now: Instant, parsed: Result<Option<Report>, DropReason>) {
        let outcome = parsed.and_then(|report| match report {
            Some(report) => self.tcp.handle_report(now, report),
            None => Ok(()),
        });
        self.count(outcome);
    }

    #[inline]
    fn count(&mut self, outcome: Result<(), DropReason>) {
        if let Err(reason) = outcome {
            self.tcp.shared.counters.count_drop(reason);
        }
    }

    /// Runs the timers that are due. Give the stack the packets that have arrived first.
    #[inline]
    pub fn handle_timeouts(&mut self, now: Instant) {
        if self.tcp.next_deadline() <= now {
            self.tcp.handle_timeouts(now);
        }
    }

    /// Sends what is waiting, until the wire is busy.
    #[inline]
    pub fn transmit(&mut self, now: Instant, wire: &mut impl Wire) {
        if self.has_output() {
            let (Ok(()) | Err(Busy)) = self.tcp.transmit(now, wire);
        }
    }

    /// Whether [`Self::transmit`] may have something to send.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.tcp.has_output()
    }

    /// When to call [`Self::handle_timeouts`]. It may turn out that nothing is due by then.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        Some(self.tcp.next_deadline()).filter(|&deadline| deadline != Instant::NEVER)
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.tcp.shared.events.pop()
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.tcp.shared.events.is_empty()
    }

    pub fn counters(&self) -> &Counters {
        &self.tcp.shared.counters
    }

    pub fn has_connections(&self) -> bool {
        self.tcp.connections().next().is_some()
    }

    /// Whether the stack could vanish without loss to any peer. Visits every connection.
    pub fn is_flushed(&self) -> bool {
        !self.has_output() && self.unflushed() == 0
    }

    /// Bytes and FINs that peers have yet to acknowledge. Visits every connection.
    pub fn unflushed(&self) -> usize {
        let connections = self.tcp.connections();
        connections.map(|(_, it)| it.unacknowledged()).sum()
    }
}
