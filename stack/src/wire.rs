//! What the stack needs from whoever carries its packets.

use core::net::IpAddr;

/// Carries IP packets to the network.
pub trait Wire {
    /// Describes the way that packets on `route` take.
    fn path(&mut self, route: &mut Route) -> Path;

    /// Sends one IP packet. `write` fills exactly `length` bytes, and leaves the checksums zero if
    /// the last call of [`Wire::path`] offered to compute them. A wire that drops the packet need
    /// not call `write`.
    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy>;

    /// Asks that what has been sent leave now. The caller of the stack still sees to that in the end.
    fn flush(&mut self) {}

    /// [`Wire::send`] and [`Wire::flush`], for a packet that was prepared from an earlier answer of
    /// [`Wire::path`]. Says whether it was sent: a wire declines if that answer may not hold.
    fn send_prepared(&mut self, _: &Route, _length: usize, _write: impl FnOnce(&mut [u8])) -> bool {
        false
    }

    /// The longest packet for [`Wire::send_burst`] on `route`, or 0 if the device cuts none.
    fn longest_burst(&mut self, _route: &mut Route) -> usize {
        0
    }

    /// Like [`Wire::send`], for a TCP packet that the device cuts into segments.
    fn send_burst(
        &mut self,
        _route: &mut Route,
        _length: usize,
        _cut: Cut,
        _write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        Ok(())
    }
}

/// How a burst becomes packets: each gets a copy of the headers, and its share of the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub headers: usize,
    pub segment: usize,
}

/// The wire has no room now. TCP keeps its output for the next [`crate::Stack::transmit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the transmit queue is full")]
pub struct Busy;

/// Everything that decides which way a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Set by `SO_BINDTODEVICE`, or by the scope of a link-local IPv6 peer.
    pub interface: Option<u32>,
    /// The IPv4 type of service or the IPv6 traffic class.
    pub tos: u8,
    /// `None` for a packet that is routed by its addresses alone.
    pub ports: Option<Ports>,
    /// The wire's own note. The stack sets it to 0 at first and whenever another field changes.
    pub hint: u64,
}

/// The source's and the destination's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ports {
    Tcp([u16; 2]),
    Udp([u16; 2]),
}

/// The properties of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The longest IP packet.
    pub mtu: usize,
    /// The device computes the IPv4, TCP and UDP checksums.
    pub checksum_offload: bool,
}

/// How a packet came in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrival {
    /// The interface's index.
    pub interface: u32,
    /// The device has checked the IPv4, TCP and UDP checksums.
    pub checksums_verified: bool,
}
