//! The frames that a new flow rule brings while the engine is [lent](crate::Holder). Their socket is
//! not ready yet, so they are *parked* until the holder's next turn, as if they were still queued.

use std::collections::HashSet;

use sidewire_drivers::{Flow, Protocol};
use sidewire_stack::{Arrival, Instant, Opening, Stack, Stamp, ends_of};

use super::{Engine, deliver};
use crate::clock;
use crate::links::Received;

/// More than a receive queue holds. Further frames are dropped, as they would be there.
const MOST_FRAMES: usize = 8192;

#[derive(Default)]
pub(super) struct Parking {
    flows: HashSet<Flow>,
    frames: Vec<(Vec<u8>, Arrival, Stamp)>,
}

impl Parking {
    fn covers(&self, stack: &mut Stack, packet: &[u8]) -> bool {
        let Some((local, remote)) = ends_of(packet) else {
            return false;
        };
        let is_udp = Opening::of(packet).is_some_and(|it| !it.is_tcp);
        // Its timers run, so it must get its acknowledgments.
        if !is_udp && stack.has_connection((local, remote)) {
            return false;
        }
        [None, Some(remote)].into_iter().any(|remote| {
            self.flows.contains(&Flow {
                protocol: if is_udp { Protocol::Udp } else { Protocol::Tcp },
                local_address: local.ip(),
                local_port: local.port(),
                remote,
            })
        })
    }

    /// Says whether the frame is one to park.
    fn take(&mut self, stack: &mut Stack, received: &Received<'_>) -> bool {
        let is_parked = self.covers(stack, received.packet);
        if is_parked && self.frames.len() < MOST_FRAMES {
            let mut stamp = received.stamp.unwrap_or_default();
            if stamp.software == 0 {
                stamp.software = clock::wall();
            }
            (self.frames).push((received.packet.to_vec(), received.arrival, stamp));
        }
        is_parked
    }
}

impl Engine {
    /// Has the flow's frames parked whenever the engine is lent, until the holder's next turn.
    pub fn park(&mut self, flow: Flow) {
        self.parking.get_or_insert_default().flows.insert(flow);
        self.doubt_emptiness();
        self.links.news();
    }

    pub fn set_lent(&mut self, is_lent: bool) {
        self.is_lent = is_lent;
        // They rely on the service thread, which takes no part in a loan.
        if is_lent && self.sleepers.has_dependants() && !self.sleepers.has_watchers() {
            self.sleepers.wake(u64::MAX);
        }
    }

    /// Ends the parking, and gives the stack the frames.
    pub fn unpark(&mut self) {
        if self.parking.is_some() {
            self.sift_parked(&mut |_| true);
            self.transmit();
        }
    }

    /// The same for those that `is_wanted` chooses.
    pub(super) fn sift_parked(&mut self, is_wanted: &mut impl FnMut(&Received<'_>) -> bool) {
        for (packet, arrival, stamp) in self.parking.take().into_iter().flat_map(|it| it.frames) {
            let received = Received {
                packet: &packet,
                arrival,
                stamp: self.links.stamps_arrivals().then_some(stamp),
                may_be_overtaking: false,
            };
            if is_wanted(&received) {
                deliver(&mut self.stack, self.now, received);
            }
        }
    }

    /// [`Engine::take_frames`] while some flow is parked. Outside a loan it only ends the parking, and
    /// gives false.
    #[cold]
    pub(super) fn take_frames_if_lent(&mut self) -> bool {
        let Some(mut parking) = self.parking.take_if(|_| self.is_lent) else {
            self.sift_parked(&mut |_| true);
            return false;
        };
        // A parked datagram may have to be merged with those that the kernel got before the rule.
        self.stamp_for_merging();
        self.links.note_turn();
        self.sift_queued(|stack, received| !parking.take(stack, received));
        self.parking = Some(parking);
        self.conclude_turn();
        self.doubt_emptiness();
        true
    }

    /// Keeps the next drive off the short ways, which park nothing.
    fn doubt_emptiness(&mut self) {
        (self.was_empty, self.fresh_until) = (false, Instant::default());
    }
}
