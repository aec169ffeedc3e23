//! Raw IP sockets, which carry our packets where no link of ours does.

use std::io::IoSlice;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;

use libc::{IPPROTO_RAW, SO_SNDBUF, SO_SNDBUFFORCE, SOCK_NONBLOCK, SOCK_RAW, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_stack::{Busy, Path, Route, Wire};
use sidewire_sys::address::{Family, Name};
use sidewire_sys::ancillary::{self, PacketInfo};
use sidewire_sys::{PrivateFd, kernel};

/// Packets that wait for one dead neighbour must leave room for everyone else's.
const SEND_BUFFER: c_int = 8 << 20;

pub struct RawSender {
    ipv4: PrivateFd,
    /// A kernel may have no IPv6.
    ipv6: Option<PrivateFd>,
}

fn open(family: Family) -> Result<PrivateFd, Errno> {
    let socket = kernel::own_socket(family.raw(), SOCK_RAW | SOCK_NONBLOCK, IPPROTO_RAW)?;
    let set = |name| kernel::set_int_option(socket.as_raw_fd(), SOL_SOCKET, name, SEND_BUFFER);
    set(SO_SNDBUFFORCE).or_else(|_| set(SO_SNDBUF))?;
    PrivateFd::new(socket)
}

impl RawSender {
    pub fn open() -> Result<Self, Errno> {
        let ipv6 = match open(Family::Ipv6) {
            Err(Errno::AFNOSUPPORT) => None,
            socket => Some(socket?),
        };
        let ipv4 = open(Family::Ipv4)?;
        Ok(Self { ipv4, ipv6 })
    }

    pub fn reinjection(&self) -> Reinjection<'_> {
        Reinjection(Some(self))
    }

    /// Gives the kernel a whole IP packet to route, by its source too if that is `ours`.
    #[cold]
    pub(crate) fn send(
        &self,
        route: &Route,
        ours: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) {
        let mut packet = vec![0; length];
        write(&mut packet);
        let info = PacketInfo {
            // Beside an IPv6 source, the interface would be only a preference.
            address: match (route.source, route.interface) {
                (IpAddr::V6(_), Some(_)) => Ipv6Addr::UNSPECIFIED.into(),
                (source, _) => source,
            },
            interface: route.interface.unwrap_or(0),
        };
        let mut control = [0; 64];
        let mut writer = ancillary::Writer::new(&mut control);
        if ours {
            writer.packet_info(info);
        }
        let used = writer.used();
        if let Err(errno) = self.send_packet(route.destination, &packet, &control[..used]) {
            tracing::debug!(
                "the kernel refused a packet for {}: {errno}",
                route.destination
            );
        }
    }

    /// Gives a whole IP packet for one of the host's addresses to the kernel's own input.
    #[cold]
    pub fn inject(&self, packet: &[u8]) {
        let destination = match packet.first().map(|first| first >> 4) {
            Some(4) => packet
                .get(16..)
                .and_then(<[u8]>::first_chunk::<4>)
                .map(|&ip| IpAddr::from(ip)),
            _ => packet
                .get(24..)
                .and_then(<[u8]>::first_chunk::<16>)
                .map(|&ip| IpAddr::from(ip)),
        };
        if let Some(destination) = destination
            && let Err(errno) = self.send_packet(destination, packet, &[])
        {
            tracing::debug!("the kernel refused a packet for {destination}: {errno}");
        }
    }

    fn send_packet(&self, to: IpAddr, packet: &[u8], control: &[u8]) -> Result<usize, Errno> {
        let socket = match to {
            IpAddr::V4(_) => &self.ipv4,
            IpAddr::V6(_) => self.ipv6.as_ref().ok_or(Errno::AFNOSUPPORT)?,
        };
        let name = Name::new(Family::of(to), SocketAddr::new(to, 0));
        let data = [IoSlice::new(packet)];
        kernel::send(socket.as_raw_fd(), &data, name.as_bytes(), control, 0)
    }
}

/// A wire into the kernel's own input, for datagrams that we received and now give back.
pub struct Reinjection<'a>(pub(crate) Option<&'a RawSender>);

impl Reinjection<'_> {
    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }
}

impl Wire for Reinjection<'_> {
    fn path(&mut self, _: &mut Route) -> Path {
        Path {
            mtu: u16::MAX.into(),
            checksum_offload: false,
        }
    }

    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        self.0
            .ok_or(Busy)?
            // A group's datagram is looped back on the interface that its route names.
            .send(route, route.interface.is_some(), length, write);
        Ok(())
    }
}
