//! When frames arrive and leave. Nothing here runs until a socket asks for timestamps, or has to
//! merge its datagrams with the kernel's.

use std::num::NonZeroU64;

use sidewire_drivers::Clock;
use sidewire_stack::{Busy, Path, Route, Stamp, Wire};

use super::Links;
use super::paths::ETHERNET_HEADER;
use crate::clock;

#[derive(Default)]
pub(super) struct Stamping {
    arrivals: bool,
    /// A socket has asked for them, so arrivals are stamped for the life of the process.
    is_asked: bool,
    /// When the last two turns began that took stamped frames, the earlier first.
    turns: [u64; 2],
    /// The best clock that anyone wants the next flush timed by.
    departures: Option<Clock>,
    departed: Option<Stamp>,
}

/// A device's timestamp counts as hardware's only if its clock is. Without a software one from the
/// device, the frame arrived when we found it.
#[inline(never)]
fn stamp(timestamp: Option<NonZeroU64>, clock: Option<Clock>) -> Stamp {
    let by = |wanted| timestamp.filter(|_| clock == Some(wanted));
    Stamp {
        software: by(Clock::System).map_or_else(clock::wall, u64::from),
        hardware: by(Clock::Hardware).map_or(0, u64::from),
        earliest: by(Clock::System).map_or(0, u64::from),
    }
}

impl Stamping {
    /// A frame without a time of its own is merged by the earliest that it can have come. In doubt
    /// it then goes before the kernel's, which is right within a flow.
    #[inline(never)]
    pub(super) fn of_arrival(&self, timestamp: Option<NonZeroU64>, clock: Option<Clock>) -> Stamp {
        let mut stamp = match self.is_asked || clock.is_some() {
            true => stamp(timestamp, clock),
            false => Stamp::default(),
        };
        if stamp.earliest == 0 {
            stamp.earliest = self.turns[0];
        }
        stamp
    }

    #[inline]
    pub(super) fn arrivals(&self) -> bool {
        self.arrivals
    }

    #[inline]
    pub(super) fn departures(&self) -> Option<Clock> {
        self.departures
    }
}

impl Links {
    /// For just before the devices are emptied.
    #[inline]
    pub(crate) fn note_turn(&mut self) {
        if self.stamping.arrivals {
            self.stamping.turns = [self.stamping.turns[1], clock::wall()];
        }
    }

    /// For just before a frame is taken from devices that the last turn has emptied.
    #[inline(always)]
    pub(crate) fn note_look(&mut self) {
        self.stamping.turns[0] = self.stamping.turns[1];
    }

    /// Says whether this is the first time that a socket has asked for timestamps.
    pub fn start_stamping(&mut self) -> bool {
        for link in &mut self.links {
            link.clock = link.queue.start_timestamps();
        }
        self.stamping.arrivals = true;
        !std::mem::replace(&mut self.stamping.is_asked, true)
    }

    /// For when a link has been added.
    pub(super) fn restart_stamping(&mut self) {
        if self.stamping.is_asked {
            self.start_stamping();
        }
    }

    /// The device is asked for nothing, since a NIC's clock cannot be compared with the kernel's.
    pub(crate) fn start_stamping_for_merging(&mut self) {
        self.stamping.arrivals = true;
    }

    /// Says whether frames go unstamped from now on.
    pub(crate) fn stop_stamping_for_merging(&mut self) -> bool {
        self.stamping.arrivals = self.stamping.is_asked;
        !self.stamping.arrivals
    }

    pub(crate) fn stamps_arrivals(&self) -> bool {
        self.stamping.arrivals
    }

    /// Whether each frame has the time at which it arrived, by the kernel's clock.
    pub fn has_arrival_times(&self) -> bool {
        self.stamping.arrivals && !self.stamps_by_polling()
    }

    /// Whether some arrivals are stamped only once we look.
    pub fn stamps_by_polling(&self) -> bool {
        self.stamping.arrivals && self.has_untimed_links()
    }

    pub(crate) fn has_untimed_links(&self) -> bool {
        (self.links.iter()).any(|link| link.clock != Some(Clock::System))
    }

    /// Has each flush from now on timed, or none.
    pub fn time_departures(&mut self, clock: Option<Clock>) {
        (self.stamping.departures, self.stamping.departed) = (clock, None);
    }

    /// When the last timed flush was. What has left some other way is taken to leave now.
    pub fn departure(&self) -> Stamp {
        self.stamping.departed.unwrap_or_else(|| stamp(None, None))
    }

    /// The software stamp is taken first, as Linux's drivers take it.
    #[inline(never)]
    pub(super) fn flush_timed(&mut self, wanted: Clock) {
        let mut departed = stamp(None, None);
        let mut stamps = 0;
        for link in &mut self.links {
            let flushed = match (wanted, link.clock) {
                (Clock::Hardware, Some(Clock::Hardware)) => link.queue.flush_timed(),
                _ => link.queue.flush().map(|()| None),
            };
            if let Ok(Some(timestamp)) = flushed {
                // With frames on two links, nothing says whose is whose.
                stamps += 1;
                departed.hardware = if stamps == 1 { timestamp.get() } else { 0 };
            }
            self.has_news |= link.check(flushed);
        }
        self.stamping.departed = Some(departed);
        // Marked bytes may have left.
        self.has_news = true;
    }
}

/// A wire that sends nothing, and keeps the frame that it would have sent.
pub struct Copier<'a> {
    links: &'a mut Links,
    frame: Vec<u8>,
}

impl<'a> Copier<'a> {
    pub fn new(links: &'a mut Links) -> Self {
        let frame = Vec::new();
        Self { links, frame }
    }

    pub fn into_frame(self) -> Vec<u8> {
        self.frame
    }
}

impl Wire for Copier<'_> {
    fn path(&mut self, route: &mut Route) -> Path {
        Path {
            checksum_offload: false,
            ..self.links.path(route)
        }
    }

    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let position = self.links.locate(route);
        if let Ok(way) = &self.links.paths.entries()[position].way {
            self.frame = way.header.to_vec();
            self.frame.resize(ETHERNET_HEADER + length, 0);
            write(&mut self.frame[ETHERNET_HEADER..]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hardware_clock_gives_a_hardware_stamp() {
        let (time, before) = (NonZeroU64::new(7), clock::wall());
        let by_system = stamp(time, Some(Clock::System));
        assert_eq!((by_system.software, by_system.hardware), (7, 0));
        for (time, clock, hardware) in [
            (time, Some(Clock::Hardware), 7),
            (None, Some(Clock::Hardware), 0),
            (None, Some(Clock::System), 0),
            (time, None, 0),
        ] {
            let stamp = stamp(time, clock);
            assert!(stamp.software >= before && stamp.hardware == hardware);
        }
    }
}
