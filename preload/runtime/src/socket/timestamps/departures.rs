//! Transmit timestamps: following what a send wrote until it has left, or has been acknowledged.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use libc::{SO_TIMESTAMPING, SOL_SOCKET, c_int};
use sidewire_control::Reason;
use sidewire_drivers::{Clock, Protocol};
use sidewire_engine::{Copier, Engine, clock};
use sidewire_repair::{Numbering, Stamps};
use sidewire_stack::{ConnectionId, Stamp, TcpState};
use sidewire_sys::ancillary;

use super::Request;
use super::error_queue::ErrorQueue;
use crate::message::Message;
use crate::socket::Socket;

const SCM_TS_OPT_ID: c_int = 81;

#[derive(Default)]
pub(crate) struct Departures {
    queue: ErrorQueue,
    /// The position in the stream that has the number 0, or the number of the next datagram.
    origin: u64,
    /// Oldest first. Those that have left come before those that have not.
    marks: VecDeque<Mark>,
    left: usize,
}

/// A write whose last byte is followed.
pub(crate) struct Mark {
    bytes: Range<u64>,
    wanted: Request,
    /// What goes with the notice of its acknowledgment.
    payload: Vec<u8>,
}

/// What a send asks for, by its socket's option and its own ancillary data.
pub(crate) struct Order {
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

    pub(super) fn queue(&self) -> &ErrorQueue {
        &self.queue
    }

    pub(super) fn queue_mut(&mut self) -> &mut ErrorQueue {
        &mut self.queue
    }
}

impl Order {
    pub(crate) fn wants_any(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub(crate) fn is_all(&self) -> bool {
        self.is_all
    }

    pub(crate) fn clock(&self) -> Clock {
        clock_for(self.wanted)
    }

    pub(crate) fn of(socket: &Socket, message: &Message) -> Self {
        let request = socket.options.timestamps();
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

    /// For a send that the kernel stamps, and whose notice no adoption could take over.
    pub(crate) fn note_stamped_send(&mut self) {
        self.departures();
    }

    fn departures(&mut self) -> &mut Departures {
        self.departures.get_or_insert_default()
    }

    /// The clock by which its next mark to leave has to be timed.
    pub(crate) fn next_clock(&self) -> Option<Clock> {
        let departures = self.departures.as_deref()?;
        Some(clock_for(departures.marks.get(departures.left)?.wanted))
    }

    /// For a datagram that has left at `stamp` by our half, or without one by the kernel's.
    pub(crate) fn note_stamped_datagram(
        &mut self,
        engine: &mut Engine,
        message: &Message,
        order: &Order,
        stamp: Option<Stamp>,
    ) {
        let departures = self.departures();
        let number = order.number.unwrap_or(departures.origin as u32);
        match order.number {
            Some(_) => departures.queue.note_given_number(),
            None => departures.origin += 1,
        }
        let Some(stamp) = stamp else {
            return departures
                .queue
                .note_kernel_send(number, order.number.is_some());
        };
        let frame = match self.options.timestamps().contains(Request::TSONLY) {
            true => Vec::new(),
            false => self.copy_datagram(engine, message).unwrap_or_default(),
        };
        self.announce_departure(order.wanted, number, stamp, &frame);
    }

    /// Marks a write before it is made, since its bytes may leave at any point of the call. Gives
    /// them, and the mark that Linux would join with them: it stamps only the last of the writes
    /// that wait to be sent.
    pub(crate) fn mark(
        &mut self,
        engine: &Engine,
        length: usize,
        order: &Order,
    ) -> (Range<u64>, Option<Mark>) {
        let start = self
            .connection()
            .map_or(0, |id| engine.stack.progress(id).written);
        let bytes = start..start.saturating_add(length as u64);
        let departures = self.departures();
        let joined = departures.take_held(|_| length > 0);
        departures.marks.extend((length > 0).then(|| Mark {
            bytes: bytes.clone(),
            wanted: order.wanted,
            payload: Vec::new(),
        }));
        (bytes, joined)
    }

    /// For a marked write of which only so many bytes were `taken`.
    pub(crate) fn cut_mark(&mut self, (bytes, joined): (Range<u64>, Option<Mark>), taken: usize) {
        let departures = self.departures();
        let cut = departures
            .take_held(|mark| mark.bytes == bytes)
            .map(|mark| Mark {
                bytes: bytes.start..bytes.start + taken as u64,
                ..mark
            });
        departures
            .marks
            .extend(cut.filter(|_| taken > 0).or(joined));
    }

    pub(super) fn start_numbering(&mut self, engine: &mut Engine) {
        let progress = self.connection().map(|id| engine.stack.progress(id));
        let from_written = self.options.timestamps().contains(Request::ID_TCP);
        let departures = self.departures();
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
    pub(crate) fn owed_stamps(&mut self, engine: &mut Engine, id: ConnectionId) -> Stamps {
        let (socket, progress) = (&self, engine.stack.progress(id));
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
        let request = socket.options.timestamps();
        Stamps {
            numbering: request.contains(Request::ID).then(|| Numbering {
                option: request.as_option(),
                number: progress.acknowledged.wrapping_sub(departures.origin) as u32,
            }),
            owed: owed.collect(),
        }
    }

    /// Reports the marked bytes that have just left, and those that have just been acknowledged.
    /// Says whether any remain.
    pub(crate) fn follow_marks(&mut self, engine: &mut Engine) -> bool {
        let Some(id) = self.connection() else {
            return false;
        };
        let progress = engine.stack.progress(id);
        let copies = !self.options.timestamps().contains(Request::TSONLY);
        let departures = self.departures();
        let (origin, mut left) = (departures.origin, departures.left);
        let mut marks = mem::take(&mut departures.marks);
        let number = |mark: &Mark| (mark.bytes.end - 1).wrapping_sub(origin) as u32;
        while let Some(mark) = marks
            .get_mut(left)
            .filter(|it| it.bytes.end <= progress.sent)
        {
            let frame = if copies {
                self.copy_marked(engine, id, mark)
            } else {
                Vec::new()
            };
            let stamp = engine.links.departure();
            self.announce_departure(mark.wanted, number(mark), stamp, &frame);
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
                self.announce_acknowledgment(number(&mark), stamp, &mark.payload);
            }
        }
        if engine.stack.state(id) == TcpState::Closed {
            (marks, left) = (VecDeque::new(), 0);
        }
        let departures = self.departures();
        (departures.marks, departures.left) = (marks, left);
        !departures.marks.is_empty()
    }

    /// The frame that carried the end of a write.
    fn copy_marked(&mut self, engine: &mut Engine, id: ConnectionId, mark: &mut Mark) -> Vec<u8> {
        let mut copier = Copier::new(&mut engine.links);
        engine
            .stack
            .copy_segment(engine.now, id, mark.bytes.clone(), &mut copier);
        let frame = copier.into_frame();
        mark.payload = tcp_payload(&frame).unwrap_or_default().to_vec();
        frame
    }
}
