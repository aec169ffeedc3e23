//! A connection that the kernel finishes, in a socket that `TCP_REPAIR` has made.

use crate::connection::{Connection, OURS, PEER};
use crate::linux::{self, Errno};
use crate::record::Record;
use crate::socket::{self, NO_DELAY, OFF, OFF_SILENTLY, ON, REPAIR, Socket, SocketOption, TCP};
use crate::wire::{self, Wire};

const LONGEST_SEGMENT: SocketOption = (TCP, 2);
const WAIT_FOR_FIN: SocketOption = (TCP, 8);
const QUEUE: SocketOption = (TCP, 20);
const QUEUE_START: SocketOption = (TCP, 21);
const AGREED: SocketOption = (TCP, 22);
const TIMESTAMP: SocketOption = (TCP, 24);
const UNSENT_LOW_WATER: SocketOption = (TCP, 25);

const NO_QUEUE: i32 = 0;
const RECEIVE_QUEUE: i32 = 1;
const SEND_QUEUE: i32 = 2;

/// A peer that takes nothing for this many milliseconds is left to the kernel, or gets its reset.
const STALL: u64 = 1000;

/// It is held open while the peer makes progress. Closed, it would answer any input with a reset, and
/// drop what it has yet to deliver.
pub(crate) struct Restored {
    socket: Socket,
    /// What the peer had yet to acknowledge when that last changed, and the time.
    progress: (u32, u64),
    /// When to ask the peer again, and the pause after that. `None` once it has answered.
    probe: Option<(u64, u64)>,
}

impl Restored {
    /// After an error, the peer has heard nothing of it but bytes of the stream.
    pub(crate) fn new(connection: &Connection) -> Result<Self, Errno> {
        let socket = connection.socket(socket::STREAM, None)?;
        socket.set(REPAIR, ON)?;
        // A restarted program can then have the port, whichever option it binds with.
        socket.set(socket::REUSE_PORT, 1)?;
        socket.bind(&connection.name(OURS, connection.port(OURS)))?;
        connect(&socket, connection)?;
        let room = (2 * connection.length + (32 << 10)).min(1 << 29) as u32;
        let _ = (socket.set(socket::FORCE_SEND_BUFFER, room))
            .or_else(|_| socket.set(socket::SEND_BUFFER, room));
        socket.set(UNSENT_LOW_WATER, i32::MAX)?;
        socket.set(NO_DELAY, 1)?;
        if connection.has(Record::FIN_RECEIVED) {
            // The kernel cannot be told of that FIN, and would wait a minute for it.
            socket.set(WAIT_FOR_FIN, 1)?;
        }
        socket.set(QUEUE, SEND_QUEUE)?;
        // The peer has this byte already. Its acknowledgment gives the kernel a window and a
        // round-trip time, without which it would wait three seconds to repeat anything.
        socket.send(&[0])?;
        write(
            &socket,
            connection,
            0,
            connection.sent.min(connection.length),
        )?;
        if is_fin_ours_to_send(connection) {
            socket.send_fin()?;
        }
        socket.set(QUEUE, NO_QUEUE)?;
        socket.set(REPAIR, OFF_SILENTLY)?;
        let _ = socket.set(socket::REUSE_ADDRESS, 1);
        let written = write(&socket, connection, connection.sent, connection.length);
        written.inspect_err(|_| _ = socket.set(REPAIR, ON))?;
        if !connection.resets() {
            let _ = socket.send_fin();
        }
        Ok(Self {
            progress: (socket.unacknowledged(), linux::now()),
            socket,
            probe: Some((0, 2)),
        })
    }

    /// Says whether it is to be held any longer.
    pub(crate) fn tend(&mut self, connection: &Connection, now: u64) -> bool {
        let left = self.socket.unacknowledged();
        if left != self.progress.0 {
            (self.progress, self.probe) = ((left, now), None);
        }
        let has_ended = self.socket.is_closed();
        if left == 0 || has_ended || now > self.progress.1 + STALL {
            if connection.resets() {
                self.socket.reset_at_close();
            }
            return false;
        }
        if let Some((_, pause)) = self.probe.filter(|it| now >= it.0) {
            self.probe = Some((now + pause, 2 * pause));
            probe(connection);
        }
        true
    }
}

/// Whether the FIN follows straight on what has left. It then counts as sent, and is the probe.
fn is_fin_ours_to_send(connection: &Connection) -> bool {
    connection.sent > connection.length
        || connection.sent == connection.length && !connection.resets()
}

/// The first may be lost, or its answer go to a flow rule that has yet to end.
fn probe(connection: &Connection) {
    let (start, expected) = (connection.start, connection.expected());
    match Wire::open(connection) {
        Ok(wire) if is_fin_ours_to_send(connection) => {
            let numbers = [start.wrapping_add(connection.length as u32), expected];
            wire.send(connection, numbers, wire::FIN | wire::ACK, &[]);
        }
        Ok(wire) => wire.probe(connection, start, expected),
        Err(_) => {}
    }
}

fn connect(socket: &Socket, connection: &Connection) -> Result<(), Errno> {
    socket.set(QUEUE, SEND_QUEUE)?;
    socket.set(QUEUE_START, connection.start.wrapping_sub(1))?;
    socket.set(QUEUE, RECEIVE_QUEUE)?;
    socket.set(QUEUE_START, connection.expected())?;
    // The kernel sizes its segments as it connects, before it can be told the peer's options.
    let mss = connection.get(|it| &it.mss);
    socket.set(LONGEST_SEGMENT, mss.clamp(88, 32_767))?;
    socket.connect(&connection.name(PEER, connection.port(PEER)))?;
    socket.set(AGREED, [2, mss, 3, connection.get(|it| &it.shifts)])?;
    if connection.has(Record::SACK) {
        socket.set(AGREED, [4, 0])?;
    }
    connection.timestamp().map_or(Ok(()), |time| {
        socket.set(AGREED, [8, 0])?;
        // An odd value would ask for a clock in microseconds.
        socket.set(TIMESTAMP, time.wrapping_add(2) & !1)
    })
}

fn write(socket: &Socket, connection: &Connection, from: usize, to: usize) -> Result<(), Errno> {
    let mut position = from;
    while position < to {
        position += socket.send(connection.bytes(position, to))?.max(1);
    }
    Ok(())
}

/// For a kernel socket that the process was moving a connection into or out of. Either a record or
/// the socket has all of it.
pub(crate) fn settle_move(socket: Socket, mut all: impl Iterator<Item = Connection>) {
    let (Ok(ours), Ok(peers)) = (
        socket.name(linux::GETSOCKNAME),
        socket.name(linux::GETPEERNAME),
    ) else {
        return;
    };
    if all.any(|it| it.is_named(OURS, &ours) && it.is_named(PEER, &peers)) {
        // In repair mode, disconnecting says nothing to the peer.
        let _ = (socket.set(REPAIR, ON)).and_then(|()| socket.connect(&[0; _]));
    } else {
        let reuse = socket.get(socket::REUSE_ADDRESS);
        let _ = socket.set(socket::DETACH_FILTER, 0);
        let _ = socket.set(REPAIR, OFF);
        let _ = socket.set(socket::REUSE_ADDRESS, reuse);
    }
}
