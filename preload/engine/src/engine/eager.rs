//! A look at the devices that stops at the first frame, so that its answer waits for no second look.

use std::mem;

use sidewire_stack::{Arrival, Prediction, Stack};

use super::Engine;
use crate::clock;
use crate::keys::{SocketKey, key_of};
use crate::links::Received;

/// A packet this long is likely to have more behind it.
const BULK: usize = 1024;

/// A call that can be served straight from a frame.
pub trait Catcher {
    /// Says whether it has taken the packet, which the stack then never sees.
    fn catch(&mut self, _: &mut Stack, _packet: &[u8], _: Arrival) -> bool {
        false
    }

    /// Whether to ask [`Catcher::announce`].
    const ANNOUNCES: bool = false;

    /// The packet has made this socket readable. Says whether the call tells everyone who waits for
    /// that, in place of an event. Nobody may be asleep on it.
    fn announce(&mut self, _: &Stack, _: SocketKey) -> bool {
        false
    }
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
    /// Like [`Engine::drive`]. Says whether a packet was caught or announced.
    ///
    /// Only a device that was empty last time is left early, so no backlog builds up in it.
    #[inline(always)]
    pub fn drive_eagerly<C: Catcher>(&mut self, pace: Pace, catcher: &mut C) -> bool {
        self.now = clock::now();
        if !mem::take(&mut self.was_empty)
            || self.is_doorbell_ringing()
            || self.activity.is_service_overdue(self.now)
        {
            self.drive_now();
            return false;
        }
        self.count_drive();
        self.links.note_look();
        let is_recent = self.is_fresh();
        if is_recent {
            self.fresh_until = self.now + super::STILL_FRESH;
        }
        // After a long absence, more may have come for the call than the first frame.
        let may_announce = C::ANNOUNCES && (is_recent || pace == Pace::Spinning);
        let (now, stack, owners) = (self.now, &mut self.stack, &self.owners);
        let mut longest = None;
        let is_caught = self.links.receive_one(
            self.merging.doorbell(),
            #[inline(always)]
            |received| {
                let Received {
                    packet, arrival, ..
                } = received;
                if !received.may_be_overtaking && catcher.catch(stack, packet, arrival) {
                    return true;
                }
                if !may_announce || received.stamp.is_some() {
                    super::deliver(stack, now, received);
                } else {
                    match stack.handle_predicted(now, packet, arrival) {
                        Prediction::Readable(token, edges) => match owners.get(key_of(token)) {
                            Some(&owner) if catcher.announce(stack, owner) => return true,
                            _ => stack.announce(token, edges),
                        },
                        Prediction::Taken => {}
                        Prediction::Missed => stack.handle_unpredicted(now, packet, arrival),
                    }
                }
                longest = longest.max(Some(packet.len()));
                false
            },
        );
        if !is_caught || longest.is_some() {
            self.end_eager_drive(pace, longest);
        } else if C::ANNOUNCES {
            self.transmit();
        }
        if is_caught && C::ANNOUNCES {
            self.sleepers.wake(0);
        }
        is_caught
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
