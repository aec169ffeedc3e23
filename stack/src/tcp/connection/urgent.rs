//! Urgent data from the peer, as Linux reads RFC 9293 (see RFC 6093): one byte, at a mark in the
//! stream. Reads stop at the mark, and skip the byte unless `SO_OOBINLINE` is set.

use super::{Connection, Owner, ReceiveMode};
use crate::event::Readiness;
use crate::tcp::Shared;
use crate::tcp::error::TcpError;
use crate::tcp::segment::Segment;
use crate::tcp::seq::Seq;
use crate::tcp::snapshot::{Urgent, UrgentByte};
use crate::vectored;
use std::io::IoSliceMut;

impl Connection {
    /// The sequence number of the first unread byte.
    fn read_next(&self) -> Seq {
        self.machine.receive_next() - usize::from(self.fin_received) - self.machine.unread()
    }

    /// How many bytes of the stream, arrived or not, lie before the mark.
    fn before_mark(&self) -> Option<usize> {
        (self.urgent).map(|urgent| Seq(urgent.mark).since(self.read_next()))
    }

    /// `SIOCATMARK`
    pub(crate) fn is_at_mark(&self) -> bool {
        self.before_mark() == Some(0)
    }

    /// Whether the first unread byte is one that a read leaves out.
    fn skips_first_byte(&self) -> bool {
        self.is_at_mark() && !self.options.urgent_inline && self.machine.unread() > 0
    }

    /// The byte is not offered across a gap. A hand-over would leave it for the peer to send again,
    /// and the program would get it twice.
    fn is_mark_beyond_gap(&self) -> bool {
        (self.urgent).is_some_and(|urgent| Seq(urgent.mark) > self.machine.receive_next())
    }

    /// Takes an acceptable segment's urgent pointer and byte, before its data.
    #[cold]
    pub(super) fn handle_urgent(&mut self, segment: &Segment<'_>, shared: &mut Shared) {
        let is_new = |mark: &Seq| {
            *mark >= self.machine.receive_next()
                && self.urgent.is_none_or(|old| *mark > Seq(old.mark))
        };
        if let Some(mark) = segment.urgent_mark().filter(is_new) {
            self.move_mark(mark, shared);
        }
        if let Some(urgent) = &mut self.urgent
            && urgent.byte == UrgentByte::Announced
            && Seq(urgent.mark) >= segment.seq
            && let Some(&byte) = segment.payload.get(Seq(urgent.mark).since(segment.seq))
        {
            urgent.byte = UrgentByte::Arrived(byte);
            self.wake(Readiness::IN | Readiness::PRI, shared);
        } else if self.is_mark_beyond_gap() && self.machine.has_gaps() {
            // This segment may fill it.
            self.wake(Readiness::PRI, shared);
        }
    }

    /// The byte at the old mark becomes ordinary data, unless the program has read up to it.
    fn move_mark(&mut self, mark: Seq, shared: &mut Shared) {
        if self.skips_first_byte() {
            self.discard(1);
            self.record_unread();
        }
        self.urgent = Some(Urgent {
            mark: mark.0,
            byte: UrgentByte::Announced,
        });
        if let Owner::Program(token) = self.owner {
            shared.events.announce_urgent(token);
        }
    }

    /// How many bytes one read could give.
    pub(crate) fn readable(&self) -> usize {
        let unread = self.machine.unread();
        match self.before_mark() {
            Some(count @ 1..) => count.min(unread),
            _ => unread - usize::from(self.skips_first_byte()),
        }
    }

    /// `FIONREAD`
    pub(crate) fn readable_before_mark(&self) -> usize {
        let limit = self.before_mark().filter(|_| !self.options.urgent_inline);
        self.machine.unread().min(limit.unwrap_or(usize::MAX))
    }

    /// Reads while there is a mark. A call that has moved `skip` bytes already ends at it.
    #[cold]
    pub(super) fn receive_to_mark(
        &mut self,
        buffers: &mut [IoSliceMut<'_>],
        skip: usize,
        mode: ReceiveMode,
    ) -> Result<usize, TcpError> {
        let seen = if mode == ReceiveMode::Peek { skip } else { 0 };
        let room = match mode {
            ReceiveMode::Discard(limit) => limit,
            _ => buffers
                .iter()
                .map(|it| it.len())
                .sum::<usize>()
                .saturating_sub(skip),
        };
        if skip > 0 && self.before_mark() == Some(seen) || room == 0 && self.unread() > 0 {
            return Ok(0);
        }
        let count = self.readable().saturating_sub(seen).min(room);
        let start = seen + usize::from(self.skips_first_byte());
        if !matches!(mode, ReceiveMode::Discard(_)) {
            self.machine.peek(start + count, |bytes| {
                vectored::scatter(buffers, skip, bytes.get(start..).unwrap_or_default())
            });
        }
        if mode != ReceiveMode::Peek {
            self.discard(start + count);
            let next = self.read_next();
            self.urgent.take_if(|urgent| next > Seq(urgent.mark));
        }
        match count {
            0 => self.explain_emptiness(skip),
            _ => Ok(count),
        }
    }

    /// `MSG_OOB`. `None` means that the stream has ended before the byte came.
    pub(crate) fn receive_urgent(&mut self, peek: bool) -> Result<Option<u8>, TcpError> {
        let is_lost = self.has_ended() && !self.fin_received;
        let is_beyond_gap = self.is_mark_beyond_gap();
        let urgent = self.urgent.as_mut().filter(|_| !self.options.urgent_inline);
        let state = &mut urgent.ok_or(TcpError::NoUrgentData)?.byte;
        match *state {
            UrgentByte::Read => Err(TcpError::NoUrgentData),
            _ if is_lost => Err(TcpError::NotConnected),
            UrgentByte::Arrived(byte) if !is_beyond_gap => {
                if !peek {
                    *state = UrgentByte::Read;
                }
                Ok(Some(byte))
            }
            _ if self.receive_shut => Ok(None),
            _ => Err(TcpError::WouldBlock),
        }
    }

    /// What `poll` says of input while there is a mark.
    #[cold]
    pub(super) fn urgent_readiness(&self, urgent: Urgent) -> Readiness {
        let mut ready = Readiness::empty();
        let unread = self.machine.unread() - usize::from(self.skips_first_byte());
        ready.set(Readiness::IN, self.is_enough_to_read(unread));
        ready.set(
            Readiness::PRI,
            matches!(urgent.byte, UrgentByte::Arrived(_)) && !self.is_mark_beyond_gap(),
        );
        ready
    }
}
