//! `SO_RXQ_OVFL` across both halves. The kernel counts each copy that our filter discards as a
//! drop, so its own figure holds only for the times without that filter.

use std::mem;
use std::ops::Range;

use libc::{SO_RXQ_OVFL, SOL_SOCKET};
use sidewire_engine::Engine;
use sidewire_sys::ancillary;

use crate::message::{ControlRoom, Message};
use crate::socket::kernel_half::memory_info;
use crate::socket::options::Reports;
use crate::socket::{Datagram, Socket, State};

#[derive(Default)]
pub(super) struct Drops {
    /// The count that our half had when it ended.
    carried: u32,
    /// How far the kernel's count has gone into ours, or was of the filter's making.
    kernels: u32,
    /// The kernel's counts that went into ours last, and what ours was before them.
    taken_over: (Range<u32>, u32),
}

impl Drops {
    /// What a borrower lacks, if the socket has been handed back since the `fork`.
    pub(super) fn encode(&self) -> [u8; 8] {
        (u64::from(self.carried) << 32 | u64::from(self.kernels)).to_ne_bytes()
    }

    pub(super) fn decode(&mut self, bytes: [u8; 8]) {
        let word = u64::from_ne_bytes(bytes);
        (self.carried, self.kernels) = ((word >> 32) as u32, word as u32);
    }
}

impl Socket {
    /// Whether the program is given a count that the kernel's alone would get wrong.
    pub(crate) fn corrects_drops(&self) -> bool {
        self.multicast.is_some() && self.options.reports().contains(Reports::DROPS)
    }

    /// Keeps the count of a half of ours that is ending.
    pub(super) fn carry_drops(&mut self, count: u32) {
        if count > 0 {
            self.multicast().drops.carried = count;
        }
    }

    /// For just after the filter has gone.
    pub(super) fn forget_discards(&mut self) {
        self.multicast().drops.kernels = memory_info(self.file.fd(), libc::SK_MEMINFO_DROPS);
    }

    /// The overflow that no present half of ours has counted, given the kernel's `count`.
    pub(crate) fn other_drops(&self, count: u32) -> u32 {
        match &self.multicast {
            None => count,
            Some(_) if self.has_our_filter() => 0,
            Some(multicast) => {
                // A datagram that was queued before the filter went has an older count.
                let later = (count.wrapping_sub(multicast.drops.kernels) as i32).max(0);
                multicast.drops.carried.wrapping_add(later as u32)
            }
        }
    }

    /// Has our half count on from the overflow so far. For a new half, and before the filter comes.
    pub(super) fn take_over_kernel_drops(&mut self, engine: &mut Engine) {
        let (&State::Datagram(Datagram { id, .. }), false) = (&self.state, self.has_our_filter())
        else {
            return;
        };
        let now = memory_info(self.file.fd(), libc::SK_MEMINFO_DROPS);
        if now == 0 && self.multicast.is_none() {
            return;
        }
        let drops = &mut self.multicast().drops;
        engine
            .stack
            .add_datagram_drops(id, mem::take(&mut drops.carried));
        let before = mem::replace(&mut drops.kernels, now);
        if now != before {
            drops.taken_over = (before..now, engine.stack.datagram_queue(id).dropped);
            engine
                .stack
                .add_datagram_drops(id, now.wrapping_sub(before));
        }
    }

    /// What Linux would report with a datagram to which the kernel's half has given this `count`.
    fn true_drops(&self, engine: &mut Engine, socket: &Socket, count: u32) -> u32 {
        match (
            socket.multicast.as_ref().map(|it| &it.drops.taken_over),
            &socket.state,
        ) {
            (Some((counts, ours)), _) if counts.contains(&count) => {
                ours.wrapping_add(count - counts.start)
            }
            (_, State::Datagram(datagram)) => {
                (engine.stack.next_drop_count(datagram.id)).wrapping_add(socket.other_drops(count))
            }
            _ => socket.other_drops(count),
        }
    }

    /// Puts the right count into a message that the kernel's half has given, and that had `room`
    /// for ancillary data.
    pub(crate) fn correct_drops(
        &self,
        engine: &mut Engine,
        message: &mut Message,
        room: ControlRoom,
    ) {
        let is_wanted = self.options.reports().contains(Reports::DROPS)
            && (self.multicast.is_some() || self.true_drops(engine, self, 0) > 0);
        let (true, Ok(control)) = (is_wanted, message.control()) else {
            return;
        };
        let control = control.to_vec();
        let mut items: Vec<_> = ancillary::read(&control).flatten().collect();
        let given = items
            .extract_if(.., |it| (it.0, it.1) == (SOL_SOCKET, SO_RXQ_OVFL))
            .last();
        let given = given.and_then(|it| it.2.first_chunk().copied());
        let total = self.true_drops(engine, self, given.map_or(0, u32::from_ne_bytes));
        let count = total.to_ne_bytes();
        if total > 0 {
            // Linux puts it after the timestamps, and before what the protocols report.
            let place = items.iter().take_while(|it| it.0 == SOL_SOCKET).count();
            items.insert(place, (SOL_SOCKET, SO_RXQ_OVFL, &count));
        }
        message.reopen_control(room);
        message.set_control(message.header().msg_flags, |writer| {
            (items.into_iter()).for_each(|(level, kind, data)| writer.put(level, kind, data));
        });
    }
}
