//! A look at the devices that stops at the first frame, so that its answer waits for no second look.

use std::mem;

use sidewire_stack::{Arrival, Stack};

use super::Engine;
use crate::clock;

/// A packet this long is likely to have more behind it.
const BULK: usize = 1024;

/// A call that can be served straight from a frame.
pub trait Catcher {
    /// Says whether it has taken the packet, which the stack then never sees.
    fn catch(&mut self, _: &mut Stack, _packet: &[u8], _: Arrival) -> bool {
        false
    }

    /// Is shown a packet that the stack has just been given.
    fn missed(&mut self, _: &mut Stack, _packet: &[u8], _: Arrival) {}
}

impl Catcher for () {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// The caller will look again at once if it has to.
    Spinning,
    /// Unless a packet is caught, every socket must be brought up to date.
    Thorough,
}

impl Engine {
    /// Like [`Engine::drive`]. Says whether a packet was caught.
    ///
    /// Only a device that was empty last time is left early, so no backlog builds up in it.
    #[inline(always)]
    pub fn drive_eagerly(&mut self, pace: Pace, catcher: &mut impl Catcher) -> bool {
        self.now = clock::now();
        if !mem::take(&mut self.was_empty)
            || self.is_doorbell_ringing()
            || self.activity.is_service_overdue(self.now)
        {
            self.drive_now();
            return false;
        }
        self.count_drive();
        let is_recent = self.now <= self.fresh_until;
        self.fresh_until = if is_recent {
            self.now + super::STILL_FRESH
        } else {
            self.fresh_until
        };
        let (now, stack) = (self.now, &mut self.stack);
        let (mut caught, mut longest) = (false, None);
        self.links.receive(1, self.merging.doorbell(), |received| {
            let (packet, arrival) = (received.packet, received.arrival);
            if !caught && !received.may_be_overtaking && catcher.catch(stack, packet, arrival) {
                caught = true;
                return;
            }
            super::deliver(stack, now, received);
            catcher.missed(stack, packet, arrival);
            longest = longest.max(Some(packet.len()));
        });
        if !caught || longest.is_some() {
            self.end_eager_drive(pace, longest);
        }
        caught
    }

    /// `longest` is the length of the longest packet that the stack was given, if any.
    #[inline]
    fn end_eager_drive(&mut self, pace: Pace, longest: Option<usize>) {
        match longest {
            None => self.conclude_turn(),
            // A timer must not run while the packet that stops it may be waiting.
            Some(..BULK) if pace == Pace::Spinning && !self.is_timer_due() => {
                return self.transmit();
            }
            Some(_) => self.turn(),
        }
        self.note_emptied();
    }
}
