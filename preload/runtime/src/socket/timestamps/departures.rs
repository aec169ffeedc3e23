//! Transmit timestamps: following what a send wrote until it has left, or has been acknowledged.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use libc::{SO_TIMESTAMPING, SOL_SOCKET, c_int};
use sidewire_control::Reason;
use sidewire_drivers::{Clock, Protocol};
use sidewire_repair::{Numbering, Stamps};
use sidewire_stack::{ConnectionId, Stamp, TcpState};
use sidewire_sys::ancillary;

use super::Request;
use super::error_queue::ErrorQueue;
use crate::clock;
use crate::message::Message;
use crate::network::Copier;
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::socket::{Role, Socket};
use crate::table::{Key, SocketKey};

const SCM_TS_OPT_ID: c_int = 81;

#[derive(Default)]
pub(crate) struct Departures {
    pub(super) queue: ErrorQueue,
    /// The position in the stream that has the number 0, or the number of the next datagram.
    origin: u64,
    /// Oldest first. Those that have left come before those that have not.
    marks: VecDeque<Mark>,
    left: usize,
}

/// A write whose last byte is followed.
struct Mark {
    bytes: Range<u64>,
    wanted: Request,
    /// What goes with the notice of its acknowledgment.
    payload: Vec<u8>,
}

/// What a send asks for, by its socket's option and its own ancillary data.
struct Order {
    wanted: Request,
    number: Option<u32>,
    /// It has no other ancillary data.
    is_all: bool,
}

impl Departures {
    /// For a socket whose sends are all the kernel's from now on. That numbers a stream's as we did,
    /// but cannot be told how many datagrams we have numbered.
    pub(super) fn leave_to_kernel(&mut self, numbers_datagrams: bool) {
        if numbers_datagrams {
            self.queue.shift_kernel_numbers(self.origin as u32);
        }
        (self.marks, self.left) = (VecDeque::new(), 0);
    }

    /// Takes the last mark back, unless it has left.
    fn take_held(&mut self, is_wanted: impl FnOnce(&Mark) -> bool) -> Option<Mark> {
        let is_held = self.marks.len() > self.left;
        self.marks.pop_back_if(|mark| is_held && is_wanted(mark))
    }
}

impl Order {
    fn of(socket: &Socket, message: &Message) -> Self {
        let request = socket.options.timestamps;
        let numbers = socket.protocol == Protocol::Udp && request.contains(Request::ID);
        let mut order = Self {
            wanted: request & Request::TRANSMIT,
            number: None,
            is_all: message.control().is_ok(),
        };
        for item in ancillary::read(message.control().unwrap_or_default()) {
            let word = item.and_then(|(level, kind, data)| {
                Some((level, kind, u32::from_ne_bytes(data.try_into().ok()?)))
            });
            match word {
                Some((SOL_SOCKET, SO_TIMESTAMPING, flags))
                    if flags & !Request::TRANSMIT.bits() == 0 =>
                {
                    order.wanted = Request::from_bits_retain(flags)
                }
                Some((SOL_SOCKET, SCM_TS_OPT_ID, number)) if numbers => order.number = Some(number),
                _ => order.is_all = false,
            }
        }
        order
    }
}

fn clock_for(wanted: Request) -> Clock {
    match wanted.contains(Request::TX_HARDWARE) {
        true => Clock::Hardware,
        false => Clock::System,
    }
}

/// For a frame of our own, which has no IP options.
fn tcp_payload(frame: &[u8]) -> Option<&[u8]> {
    let packet = frame.get(libc::ETH_HLEN as usize..)?;
    let segment = packet.get(if packet.first()? >> 4 == 4 {
        20..
    } else {
        40..
    })?;
    segment.get(usize::from(segment.get(12)? >> 4) * 4..)
}

impl Socket {
    /// Fails if the kernel may owe notices for single sends, or hold them.
    pub(crate) fn check_departures(&self) -> Result<(), Reason> {
        let asked = self.departures.as_ref().map(|_| Request::TRANSMIT);
        asked.unwrap_or_default().check_portable()
    }

    fn departures(&mut self) -> &mut Departures {
        self.departures.get_or_insert_default()
    }
}

impl Section {
    /// Any send on a socket that has a timestamp option.
    #[inline(never)]
    pub(crate) fn send_stamped(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        let order = Order::of(socket, message);
        if socket.awaits_adoption() {
            if !order.wanted.is_empty() {
                socket.departures();
            }
            socket.take_error()?;
            return Err(Stop::Kernel);
        }
        let (protocol, id) = (socket.protocol, socket.connection());
        self.pin(Key::Socket(key));
        let outcome = message.with_control(!order.is_all, |ours| match (protocol, id) {
            _ if order.wanted.is_empty() => self.send_unstamped(key, ours, flags),
            (Protocol::Udp, _) => self.send_stamped_datagram(key, [ours, message], flags, &order),
            (Protocol::Tcp, Some(id)) => self.send_marked(key, id, ours, flags, order.wanted),
            (Protocol::Tcp, None) => self.send_unstamped(key, ours, flags),
        });
        self.unpin(Key::Socket(key));
        outcome
    }

    /// `whole` is the message with all its ancillary data, for the kernel.
    fn send_stamped_datagram(
        &mut self,
        key: SocketKey,
        [message, whole]: [&Message; 2],
        flags: c_int,
        order: &Order,
    ) -> Outcome<usize> {
        self.network.time_departures(Some(clock_for(order.wanted)));
        let outcome = self.send_unstamped(key, message, flags);
        let stamp = self.network.departure();
        self.time_marks();
        let socket = &self.sockets[key];
        let (fd, request) = (socket.file.fd(), socket.options.timestamps);
        let is_shared_out = matches!(socket.role, Role::Fresh | Role::Datagram(_));
        // A rehearsal's socket has no descriptor, and must never let other threads in.
        let by_kernel = outcome == Err(Stop::Kernel) && is_shared_out && fd >= 0;
        let length = match by_kernel {
            true => self.unlocked(|| whole.send_by_kernel(fd, flags))?,
            false => outcome?,
        };
        let departures = self.sockets[key].departures();
        let number = order.number.unwrap_or(departures.origin as u32);
        match order.number {
            Some(_) => departures.queue.note_given_number(),
            None => departures.origin += 1,
        }
        if by_kernel {
            departures
                .queue
                .note_kernel_send(number, order.number.is_some());
        } else {
            let frame = match request.contains(Request::TSONLY) {
                true => Vec::new(),
                false => self.copy_datagram(key, message).unwrap_or_default(),
            };
            self.announce_departure(key, order.wanted, number, stamp, &frame);
        }
        Ok(length)
    }

    /// The mark is set first, since the bytes may leave at any point of the call.
    fn send_marked(
        &mut self,
        key: SocketKey,
        id: ConnectionId,
        message: &Message,
        flags: c_int,
        wanted: Request,
    ) -> Outcome<usize> {
        let start = self.stack.progress(id).written;
        let bytes = start..start.saturating_add(message.length as u64);
        let departures = self.sockets[key].departures();
        // Linux joins writes that wait to be sent, and stamps only the last.
        let joined = departures.take_held(|_| !bytes.is_empty());
        if !bytes.is_empty() {
            self.add_mark(
                key,
                Mark {
                    bytes: bytes.clone(),
                    wanted,
                    payload: Vec::new(),
                },
            );
        }
        let outcome = self.send_unstamped(key, message, flags);
        let taken = outcome.unwrap_or(0) as u64;
        if taken < bytes.end - start && self.sockets[key].connection() == Some(id) {
            let departures = self.sockets[key].departures();
            let cut = departures
                .take_held(|mark| mark.bytes == bytes)
                .map(|mark| Mark {
                    bytes: start..start + taken,
                    ..mark
                });
            if let Some(mark) = cut.filter(|_| taken > 0).or(joined) {
                self.add_mark(key, mark);
            }
            self.follow_marks();
        }
        outcome
    }
}

impl Runtime {
    pub(super) fn start_numbering(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        let progress = socket.connection().map(|id| self.stack.progress(id));
        let from_written = socket.options.timestamps.contains(Request::ID_TCP);
        let departures = socket.departures();
        departures.origin = progress.map_or(0, |it| {
            if from_written {
                it.written
            } else {
                it.acknowledged
            }
        });
        departures.queue.restart_kernel_numbers();
    }

    /// For a connection that is about to go to the kernel.
    pub(crate) fn owed_stamps(&mut self, key: SocketKey, id: ConnectionId) -> Stamps {
        let (socket, progress) = (&self.sockets[key], self.stack.progress(id));
        let Some(departures) = &socket.departures else {
            return Stamps::default();
        };
        let owed = departures.marks.iter().map(|mark| {
            let wanted = match mark.bytes.end <= progress.sent {
                true => mark.wanted & Request::TX_ACK,
                false => mark.wanted,
            };
            let end = mark.bytes.end.saturating_sub(progress.acknowledged);
            (end as usize, wanted.bits())
        });
        let request = socket.options.timestamps;
        Stamps {
            numbering: request.contains(Request::ID).then(|| Numbering {
                option: request.as_option(),
                number: progress.acknowledged.wrapping_sub(departures.origin) as u32,
            }),
            owed: owed.collect(),
        }
    }

    fn add_mark(&mut self, key: SocketKey, mark: Mark) {
        self.sockets[key].departures().marks.push_back(mark);
        if !self.marked.contains(&key) {
            self.marked.push(key);
        }
        self.time_marks();
    }

    /// Has flushes timed for as long as some mark has yet to leave.
    fn time_marks(&mut self) {
        let sockets = self.marked.iter().filter_map(|&key| self.sockets.get(key));
        let departures = sockets.filter_map(|socket| socket.departures.as_deref());
        let next = departures.filter_map(|it| Some(it.marks.get(it.left)?.wanted));
        let wanted = next.reduce(Request::union);
        self.network.time_departures(wanted.map(clock_for));
    }

    /// Reports the marked bytes that have just left, and those that have just been acknowledged.
    #[inline(never)]
    pub(crate) fn follow_marks(&mut self) {
        let mut marked = mem::take(&mut self.marked);
        marked.retain(|&key| {
            let id = self.sockets.get(key).and_then(Socket::connection);
            id.is_some_and(|id| self.follow_marks_of(key, id))
        });
        self.marked = marked;
        self.time_marks();
    }

    /// Says whether any remain.
    fn follow_marks_of(&mut self, key: SocketKey, id: ConnectionId) -> bool {
        let progress = self.stack.progress(id);
        let socket = &mut self.sockets[key];
        let copies = !socket.options.timestamps.contains(Request::TSONLY);
        let departures = socket.departures();
        let (origin, mut left) = (departures.origin, departures.left);
        let mut marks = mem::take(&mut departures.marks);
        let number = |mark: &Mark| (mark.bytes.end - 1).wrapping_sub(origin) as u32;
        while let Some(mark) = marks
            .get_mut(left)
            .filter(|it| it.bytes.end <= progress.sent)
        {
            let frame = if copies {
                self.copy_marked(id, mark)
            } else {
                Vec::new()
            };
            let stamp = self.network.departure();
            self.announce_departure(key, mark.wanted, number(mark), stamp, &frame);
            left += 1;
        }
        while left > 0
            && let Some(mark) = marks.pop_front_if(|mark| {
                mark.bytes.end <= progress.acknowledged || !mark.wanted.contains(Request::TX_ACK)
            })
        {
            left -= 1;
            if mark.wanted.contains(Request::TX_ACK) {
                let stamp = Stamp {
                    software: clock::wall(),
                    ..Stamp::default()
                };
                self.announce_acknowledgment(key, number(&mark), stamp, &mark.payload);
            }
        }
        if self.stack.state(id) == TcpState::Closed {
            (marks, left) = (VecDeque::new(), 0);
        }
        let departures = self.sockets[key].departures();
        (departures.marks, departures.left) = (marks, left);
        !departures.marks.is_empty()
    }

    /// The frame that carried the end of a write.
    fn copy_marked(&mut self, id: ConnectionId, mark: &mut Mark) -> Vec<u8> {
        let mut copier = Copier::new(&mut self.network);
        self.stack
            .copy_segment(self.now, id, mark.bytes.clone(), &mut copier);
        mark.payload = tcp_payload(&copier.frame).unwrap_or_default().to_vec();
        copier.frame
    }
}
