//! A network in memory, on which every frame that is sent comes back. Warming rehearses on it.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use sidewire_drivers::{
    Checksums, Counters, DeviceError, Driver, Flow, FlowId, Frame, Offloads, TransmitError,
    prefetch,
};
use sidewire_host::RouteQuery;

use super::Network;
use super::paths::{Direct, NextHop, Path, Reach};
use super::wire::{ETHERNET_HEADER, ethernet_header};

/// The two hosts, from the range that RFC 5737 keeps for examples.
pub(crate) const HOSTS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
];
const LONGEST_FRAME: usize = 256;
const DEPTH: usize = 4;
/// An order and its headers.
const USUAL_FRAME: usize = 128;

struct Mirror {
    offloads: Offloads,
    frames: [[u8; LONGEST_FRAME]; DEPTH],
    /// Of the frames that wait, from `oldest` on.
    lengths: VecDeque<usize>,
    oldest: usize,
    reserved: usize,
}

impl Driver for Mirror {
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn receive(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(Frame<'_>),
    ) -> Result<usize, DeviceError> {
        let count = self.lengths.len().min(limit);
        for length in self.lengths.drain(..count) {
            deliver(Frame {
                bytes: &self.frames[self.oldest][..length],
                checksums_verified: self.offloads.transmit_checksums,
                timestamp: None,
            });
            self.oldest = (self.oldest + 1) % DEPTH;
        }
        Ok(count)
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

    fn steer(&mut self, _: &Flow) -> Result<FlowId, DeviceError> {
        let (call, errno) = ("steering to a mirror", Errno::OPNOTSUPP);
        Err(DeviceError { call, errno })
    }

    fn release(&mut self, _: FlowId) {}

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

impl Network {
    /// A network with a path each way between [`HOSTS`], on a mirror that is like our first link.
    pub(crate) fn mirror(&self) -> Option<Self> {
        let real = self.links.first()?;
        let mut link = real.imitated_by(Box::new(Mirror {
            offloads: real.offloads,
            frames: [[0; _]; _],
            lengths: VecDeque::with_capacity(DEPTH),
            oldest: 0,
            reserved: 0,
        }));
        link.interface.addresses = HOSTS.to_vec();
        let mut mirror = Self {
            interfaces: vec![link.interface.clone()],
            links: vec![link],
            default_ttl: self.default_ttl,
            ..Self::default()
        };
        let [one, other] = HOSTS;
        mirror.lay_path(one, other);
        mirror.lay_path(other, one);
        Some(mirror)
    }

    fn lay_path(&mut self, source: IpAddr, destination: IpAddr) {
        let interface = &self.links[0].interface;
        let way = Direct {
            link: 0,
            header: ethernet_header(interface.mac, destination),
            next_hop: NextHop {
                interface: interface.index,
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
                mtu,
                source,
                is_multipath: false,
                tcp_metric: None,
            },
        );
    }

    /// Brings in what the next frame out will touch. A reservation that is left sends nothing.
    pub(crate) fn warm_devices(&mut self) {
        let paths = &self.paths.entries;
        prefetch::value(&paths[..paths.len().min(DEPTH)]);
        for link in &mut self.links {
            if let Ok(room) = link.driver.reserve(USUAL_FRAME) {
                room.fill(0);
            }
        }
    }
}
