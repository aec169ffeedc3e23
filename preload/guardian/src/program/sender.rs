//! A connection that the kernel cannot be given, for lack of `CAP_NET_ADMIN` or of buffer space, or
//! because a child of the process holds its frozen socket. We deliver its bytes ourselves, with the
//! least of TCP: slow start, and going back to the first unacknowledged byte after a loss.

use crate::connection::{Connection, OURS, PEER, distance};
use crate::linux::{self, Errno};
use crate::record::Record;
use crate::socket::{self, Instruction, Socket, SocketOption, TCP};
use crate::wire::{ACK, FIN, LONGEST_PAYLOAD, PSH, RST, Segment, Wire};

const LEAST_TTL: SocketOption = (0, 21);
const LEAST_HOP_LIMIT: SocketOption = (41, 73);
const SIGNATURE: SocketOption = (TCP, 14);
const SYN_RETRIES: SocketOption = (TCP, 7);
const FAST_OPEN_CONNECT: SocketOption = (TCP, 30);
const FAST_OPEN_NO_COOKIE: SocketOption = (TCP, 34);

/// In segments.
const FIRST_FLIGHT: usize = 10;
const LARGEST_FLIGHT: usize = 64;
/// In milliseconds. The first probe is soon repeated, since a flow rule may have taken its answer.
const FIRST_PAUSE: u64 = 5;
const TIMEOUT: u64 = 200;
const LONGEST_TIMEOUT: u64 = 3000;
/// How long a peer may take nothing: about as long as Linux allows a closed connection's, and
/// hardly at all if it is to be reset.
const LONGEST_STALL: u64 = 120_000;
const STALL: u64 = 1000;

/// A socket for the same ends that never opens. Without it the kernel would reset the peer. Fast Open
/// keeps it from sending a SYN, and where the host forbids that, the SYN gets past no router.
///
/// A filter would take `CAP_NET_ADMIN`. So it drops what is not signed, or has passed a router or
/// begun with less than the greatest time to live.
pub(crate) fn shelter(connection: &Connection) -> Result<Socket, Errno> {
    let socket = connection.socket(socket::STREAM, Some(1))?;
    // `struct tcp_md5sig`, with a key of one byte.
    let mut signature = [0_u8; 216];
    signature[..size_of::<socket::Name>()].copy_from_slice(&connection.name(PEER, [0; 2]));
    signature[130..132].copy_from_slice(&1_u16.to_ne_bytes());
    let _ = socket.set(SIGNATURE, signature);
    for (option, value) in [
        (LEAST_TTL, 255),
        (LEAST_HOP_LIMIT, 255),
        (socket::REUSE_ADDRESS, 1),
        (socket::REUSE_PORT, 1),
        (FAST_OPEN_CONNECT, 1),
        (FAST_OPEN_NO_COOKIE, 1),
        (SYN_RETRIES, 127),
    ] {
        let _ = socket.set(option, value);
    }
    // Only in repair mode can it be bound beside a listener that a child or a successor has.
    let _ = socket.set(socket::REPAIR, socket::ON);
    socket.bind(&connection.name(OURS, connection.port(OURS)))?;
    let _ = socket.set(socket::REPAIR, socket::OFF_SILENTLY);
    let _ = socket.set(socket::REUSE_ADDRESS, 1);
    match socket.connect(&connection.name(PEER, connection.port(PEER))) {
        Ok(()) | Err(linux::EINPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

/// A listener that drops every segment, for the moment between another socket's close and our shelter.
/// On a server's port it would take clients from its children, or keep its successor out.
fn cover(connection: &Connection) -> Option<Socket> {
    const DROP: Instruction = Instruction(6, [0; 2], 0);
    (connection.get(|it| &it.is_outgoing) != 0).then_some(())?;
    let socket = connection.socket(socket::STREAM, None).ok()?;
    (socket.filter(&[DROP]))
        .and_then(|()| socket.set(socket::REPAIR, socket::ON))
        .and_then(|()| socket.bind(&connection.name(OURS, connection.port(OURS))))
        .and_then(|()| socket.listen())
        .map(|()| socket)
        .ok()
}

pub(crate) struct Sender {
    wire: Wire,
    /// `None` while another socket has those ends.
    shelter: Option<Socket>,
    cover: Option<Socket>,
    /// Positions in the stream, where the FIN takes one.
    acknowledged: usize,
    next: usize,
    furthest: usize,
    /// Where the peer's window ends. `None` until it has spoken.
    edge: Option<usize>,
    /// How many segments may be on their way.
    flight: usize,
    repeats: u8,
    /// The peer's next sequence number.
    expected: u32,
    has_peer_ended: bool,
    resets: bool,
    last_progress: u64,
    /// When to go back, and the pause that led there.
    timer: (u64, u64),
}

impl Sender {
    pub(crate) fn new(connection: &Connection, shelter: Option<Socket>) -> Result<Self, Errno> {
        Ok(Self {
            wire: Wire::open(connection)?,
            cover: shelter.is_none().then(|| cover(connection)).flatten(),
            shelter,
            acknowledged: 0,
            next: 0,
            furthest: connection.sent,
            edge: None,
            flight: FIRST_FLIGHT,
            repeats: 0,
            expected: connection.expected(),
            has_peer_ended: connection.has(Record::FIN_RECEIVED),
            resets: connection.resets(),
            last_progress: linux::now(),
            timer: (0, FIRST_PAUSE),
        })
    }

    pub(crate) fn fd(&self) -> usize {
        self.wire.fd()
    }

    pub(crate) fn is_sheltered(&self) -> bool {
        self.shelter.is_some()
    }

    /// Says whether there is more to do.
    pub(crate) fn tend(&mut self, connection: &Connection, now: u64) -> bool {
        self.shelter = self.shelter.take().or_else(|| shelter(connection).ok());
        self.cover.take_if(|_| self.shelter.is_some());
        while let Some(segment) = self.wire.receive(connection) {
            if segment.flags & RST != 0 && segment.seq == self.expected {
                return false;
            } else if segment.flags & (ACK | RST) == ACK {
                self.hear(connection, &segment, now);
            }
        }
        let length = connection.length * usize::from(connection.is_whole());
        // A FIN that may have left has to be acknowledged, or the reset would have the wrong number.
        let end = length + usize::from(!self.resets || self.furthest > connection.length);
        let is_delivered =
            self.edge.is_some() && (self.acknowledged >= end || !connection.is_whole());
        let is_brief = self.resets || is_delivered;
        let is_late = now > self.last_progress + if is_brief { STALL } else { LONGEST_STALL };
        if is_delivered && !self.resets {
            // The peer's FIN is worth a moment, since the kernel would answer it with a reset.
            return !is_late && !self.has_peer_ended;
        } else if is_late || is_delivered {
            self.send(connection, self.acknowledged, RST | ACK, &[]);
            return false;
        }
        if now >= self.timer.0 {
            self.time_out(connection, now);
        }
        if connection.is_whole() {
            self.transmit(connection, end);
        }
        true
    }

    fn hear(&mut self, connection: &Connection, segment: &Segment, now: u64) {
        let position = segment.ack.wrapping_sub(connection.start) as usize;
        if !(self.acknowledged..=self.furthest).contains(&position) {
            return;
        }
        let is_new = distance(segment.seq, self.expected) == 0;
        self.resets |= segment.has_data && is_new;
        if segment.flags & FIN != 0 && !segment.has_data && segment.seq == self.expected {
            (self.expected, self.has_peer_ended) = (self.expected.wrapping_add(1), true);
            self.send(connection, self.next.max(position), ACK, &[]);
        }
        let shift = (connection.get(|it| &it.shifts) & 0xf).min(14);
        let edge = Some(position + (usize::from(segment.window) << shift));
        if position > self.acknowledged || self.edge.is_none() {
            (self.acknowledged, self.next) = (position, self.next.max(position));
            (self.flight, self.repeats) = ((self.flight + 1).min(LARGEST_FLIGHT), 0);
            (self.last_progress, self.timer) = (now, (now + TIMEOUT, TIMEOUT));
        } else if self.next > position && edge == self.edge {
            self.repeats = self.repeats.saturating_add(1);
            if self.repeats == 3 {
                (self.next, self.flight) = (position, (self.flight / 2).max(2));
            }
        }
        self.edge = edge;
    }

    fn time_out(&mut self, connection: &Connection, now: u64) {
        let pause = (2 * self.timer.1).min(LONGEST_TIMEOUT);
        (self.timer, self.next) = ((now + pause, pause), self.acknowledged);
        if self.edge.is_some() {
            self.flight = 2;
        }
        let acknowledged = connection.start.wrapping_add(self.acknowledged as u32);
        self.wire.probe(connection, acknowledged, self.expected);
    }

    /// The first flight does not wait for a window: with no shelter, the answer would end it all.
    fn transmit(&mut self, connection: &Connection, end: usize) {
        let size = (connection.get(|it| &it.mss) as usize).saturating_sub(12);
        let size = size.clamp(1, LONGEST_PAYLOAD);
        let reach = self.acknowledged + self.flight * size;
        let reach = reach.min(self.edge.unwrap_or(usize::MAX)).min(end);
        while self.next < reach {
            let data = connection.bytes(
                self.next,
                reach.min(self.next + size).min(connection.length),
            );
            let flags = if data.is_empty() { FIN } else { PSH };
            self.send(connection, self.next, flags | ACK, data);
            self.next += data.len().max(1);
            self.furthest = self.furthest.max(self.next);
        }
    }

    fn send(&self, connection: &Connection, position: usize, flags: u8, data: &[u8]) {
        let seq = connection.start.wrapping_add(position as u32);
        (self.wire).send(connection, [seq, self.expected], flags, data);
    }
}
