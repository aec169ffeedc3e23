//! Carries the stack's packets: in a frame on one of our links, or else through the kernel.

use std::sync::Arc;

use sidewire_control::Reason;
use sidewire_control::view::{Capture, Direction};
use sidewire_drivers::{Checksums, TransmitError};
use sidewire_stack::{Busy, Cut, Path, Route, Wire};

use super::paths::{ETHERNET_HEADER, Reach};
use super::{Link, Links};
use crate::incidents::Limit;

#[inline(always)]
fn fill(
    frame: &mut [u8],
    header: &[u8; ETHERNET_HEADER],
    write: impl FnOnce(&mut [u8]),
    capture: &Option<Arc<Capture>>,
    interface: &str,
) {
    let (start, packet) = frame.split_at_mut(ETHERNET_HEADER);
    start.copy_from_slice(header);
    write(packet);
    if let Some(capture) = capture {
        capture.record(Direction::Sent, interface, frame);
    }
}

#[inline(always)]
fn checksums(link: &Link) -> Checksums {
    match link.offloads.transmit_checksums {
        true => Checksums::Device,
        false => Checksums::Filled,
    }
}

impl Links {
    /// Whether a packet on `route` would leave by one of our links now.
    #[inline]
    pub fn is_direct(&mut self, route: &mut Route) -> bool {
        let position = self.visit(route);
        matches!(&self.paths.entries()[position].way, Ok(way) if way.reach == Reach::Confirmed)
    }

    #[inline]
    fn visit(&mut self, route: &mut Route) -> usize {
        let position = self.locate(route);
        if matches!(&self.paths.entries()[position].way, Ok(way) if way.reach != Reach::Confirmed) {
            self.revisit(position);
        }
        position
    }

    #[cold]
    fn note_refusal(&mut self, link: usize, error: TransmitError) -> Result<(), Busy> {
        match error {
            TransmitError::Full => {
                self.incidents.reach(Limit::SendQueue);
                self.unflushed = true;
                return Err(Busy);
            }
            // The driver has counted it.
            TransmitError::TooLong => {}
            TransmitError::Device(error) => {
                self.links[link].failure = Some(error);
                self.has_news = true;
            }
        }
        Ok(())
    }
}

impl Wire for Links {
    #[inline]
    fn path(&mut self, route: &mut Route) -> Path {
        let position = self.visit(route);
        let path = &self.paths.entries()[position];
        let checksum_offload = path.way.as_ref().is_ok_and(|way| {
            way.reach != Reach::Unresolved && self.links[way.link].offloads.transmit_checksums
        });
        Path {
            mtu: path.mtu,
            checksum_offload,
        }
    }

    #[inline]
    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let position = self.locate(route);
        let way = match (&self.paths.entries()[position].way, &self.raw) {
            (Ok(way), _) if way.reach != Reach::Unresolved => way,
            // Linux too drops the packet, and leaves it to the sender's timers.
            (Err(Reason::NoRoute(_)), _) | (_, None) => return Ok(()),
            // A raw socket's packet would be routed as if it had no ports.
            _ if self.routing.by_port => return Ok(()),
            (_, Some(raw)) => {
                raw.send(route, true, length, write);
                return Ok(());
            }
        };
        let link = &mut self.links[way.link];
        match link.queue.reserve(ETHERNET_HEADER + length) {
            Ok(frame) => {
                fill(frame, &way.header, write, &self.capture, &link.name);
                link.queue.commit(checksums(link));
                self.unflushed = true;
            }
            Err(error) => return self.note_refusal(way.link, error),
        }
        Ok(())
    }

    #[inline]
    fn flush(&mut self) {
        Links::flush(self);
    }

    #[inline(always)]
    fn send_prepared(
        &mut self,
        route: &Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(way) = self.paths.confirmed(route) else {
            return false;
        };
        let link = &mut self.links[way.link];
        // The general way meets the same refusal, and deals with it.
        let Ok(frame) = link.queue.reserve(ETHERNET_HEADER + length) else {
            return false;
        };
        fill(frame, &way.header, write, &self.capture, &link.name);
        let flushed = link.queue.commit_and_flush(checksums(link));
        self.has_news |= link.check(flushed);
        true
    }

    fn longest_burst(&mut self, route: &mut Route) -> usize {
        let position = self.locate(route);
        match &self.paths.entries()[position].way {
            Ok(way) if way.reach != Reach::Unresolved => {
                let longest = self.links[way.link].queue.longest_burst();
                longest.saturating_sub(ETHERNET_HEADER)
            }
            _ => 0,
        }
    }

    fn send_burst(
        &mut self,
        route: &mut Route,
        length: usize,
        cut: Cut,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let position = self.locate(route);
        let Ok(way) = &self.paths.entries()[position].way else {
            return Ok(());
        };
        let cut = sidewire_drivers::Cut {
            headers: (ETHERNET_HEADER + cut.headers) as u16,
            segment: cut.segment as u16,
        };
        let Link { queue, name, .. } = &mut self.links[way.link];
        let outcome = queue.reserve_burst(ETHERNET_HEADER + length, cut);
        let written = outcome.map(|frame| fill(frame, &way.header, write, &self.capture, name));
        match written.and_then(|()| Ok(queue.commit_burst()?)) {
            Ok(()) => Ok(()),
            Err(error) => self.note_refusal(way.link, error),
        }
    }
}
