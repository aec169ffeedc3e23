//! A network in memory, on which every frame that is sent comes back. Warming rehearses on it.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::BorrowedFd;

use sidewire_drivers::{
    Checksums, Counters, DeviceError, Frame, Offloads, Queue, TransmitError, prefetch,
};
use sidewire_host::RouteQuery;

use super::paths::{Direct, ETHERNET_HEADER, NextHop, Path, Reach, ethernet_header};
use super::{Link, Links};

/// The two hosts, from the range that RFC 5737 keeps for examples.
pub const MIRROR_HOSTS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
];
const LONGEST_FRAME: usize = 256;
const DEPTH: usize = 4;
/// The length of a short message, such as a trading order, with its headers.
const USUAL_FRAME: usize = 128;

struct Mirror {
    offloads: Offloads,
    frames: [[u8; LONGEST_FRAME]; DEPTH],
    /// The lengths of the frames that wait, from `oldest` on.
    lengths: VecDeque<usize>,
    oldest: usize,
    reserved: usize,
}

impl Queue for Mirror {
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn next_frame(&mut self) -> Result<Option<Frame<'_>>, DeviceError> {
        Ok(self.lengths.pop_front().map(|length| {
            let place = self.oldest;
            self.oldest = (place + 1) % DEPTH;
            Frame {
                bytes: &self.frames[place][..length],
                checksums_verified: self.offloads.transmit_checksums,
                timestamp: None,
            }
        }))
    }

    fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        if self.lengths.len() == DEPTH {
            return Err(TransmitError::Full);
        }
        self.reserved = length;
        let frame = &mut self.frames[(self.oldest + self.lengths.len()) % DEPTH];
        frame.get_mut(..length).ok_or(TransmitError::TooLong)
    }

    fn commit(&mut self, _: Checksums) {
        self.lengths.push_back(self.reserved);
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn arm(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Nobody sleeps on a mirror, and `poll` passes over a negative number.
    fn descriptor(&self) -> BorrowedFd<'_> {
        rustix::fs::CWD
    }

    fn counters(&mut self) -> Counters {
        Counters::default()
    }
}

impl Links {
    /// Links with a path each way between [`MIRROR_HOSTS`], on a mirror that is like our first link.
    pub fn mirror(&self) -> Option<Self> {
        let real = self.links.first()?;
        let queue = Box::new(Mirror {
            offloads: real.offloads,
            frames: [[0; _]; _],
            lengths: VecDeque::with_capacity(DEPTH),
            oldest: 0,
            reserved: 0,
        });
        let mut mirror = Self::default();
        mirror.routing.default_ttl = self.routing.default_ttl;
        let mut interface = self.routing.interface(real.interface)?.clone();
        interface.addresses = MIRROR_HOSTS.into();
        mirror.add(&interface, queue);
        mirror.routing.interfaces = [interface].into();
        mirror.take_news();
        let [one, other] = MIRROR_HOSTS;
        mirror.lay_path(one, other);
        mirror.lay_path(other, one);
        Some(mirror)
    }

    fn lay_path(&mut self, source: IpAddr, destination: IpAddr) {
        let Link { interface, mac, .. } = self.links[0];
        let way = Direct {
            link: 0,
            header: ethernet_header(mac, destination),
            next_hop: NextHop {
                interface,
                address: destination,
            },
            reach: Reach::Confirmed,
        };
        let source = Some(source);
        let query = RouteQuery {
            source,
            ..RouteQuery::to(destination)
        };
        let (way, mtu) = (Ok(way), LONGEST_FRAME - ETHERNET_HEADER);
        self.paths.insert(
            query,
            Path {
                way,
                interface,
                mtu,
                source,
                is_multipath: false,
                tcp_metric: None,
            },
        );
    }

    /// Caches what the next frame out will touch. A reservation that is not committed sends nothing.
    pub fn warm_devices(&mut self) {
        let paths = self.paths.entries();
        prefetch::value(&paths[..paths.len().min(DEPTH)]);
        for link in &mut self.links {
            if let Ok(room) = link.queue.reserve(USUAL_FRAME) {
                room.fill(0);
            }
        }
    }
}
