//! Raw IP sockets. They carry our packets where no link of ours does, and bring us the ICMP
//! errors that the kernel, having no socket for our connections, would drop.

use std::io::IoSlice;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};

use libc::{IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_RAW, SOCK_RAW, SOL_SOCKET, c_int};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use sidewire_stack::{Busy, Path, Route, Wire};
use sidewire_sys::address::{Family, Name};
use sidewire_sys::ancillary::{self, PacketInfo};
use sidewire_sys::{PrivateFd, kernel};

use super::Network;

/// `ICMP_FILTER` and `ICMP6_FILTER`. A bit that is set blocks its type.
const FILTER: c_int = 1;
/// Unreachable, redirect, time exceeded and parameter problem.
const ICMP_ERRORS: u32 = 1 << 3 | 1 << 5 | 1 << 11 | 1 << 12;
/// Unreachable, packet too big, time exceeded and parameter problem.
const ICMPV6_ERRORS: u32 = 0b11110;
pub(super) const ICMPV6_REDIRECT: u8 = 137;
/// Packets that wait for one dead neighbour must leave room for everyone else's.
const SEND_BUFFER: c_int = 8 << 20;
/// Read at a time, so that a flood of errors cannot keep the lock.
const MOST_ERRORS: usize = 256;

pub(super) struct RawSockets {
    ipv4: Pair,
    /// A kernel may have no IPv6.
    ipv6: Option<Pair>,
    packet: Vec<u8>,
}

struct Pair {
    packets: PrivateFd,
    errors: PrivateFd,
}

pub(super) fn private_socket(
    family: Family,
    kind: c_int,
    protocol: c_int,
) -> Result<PrivateFd, Errno> {
    kernel::own_socket(family.raw(), kind | libc::SOCK_NONBLOCK, protocol).and_then(PrivateFd::new)
}

impl Pair {
    fn open(family: Family, icmp: c_int, level: c_int, passed: &[u32]) -> Result<Self, Errno> {
        let packets = private_socket(family, SOCK_RAW, IPPROTO_RAW)?;
        let size = SEND_BUFFER.to_ne_bytes();
        kernel::set_option(packets.as_raw_fd(), SOL_SOCKET, libc::SO_SNDBUFFORCE, &size).or_else(
            |_| kernel::set_option(packets.as_raw_fd(), SOL_SOCKET, libc::SO_SNDBUF, &size),
        )?;
        let errors = private_socket(family, SOCK_RAW, icmp)?;
        let blocked: Vec<u8> = passed
            .iter()
            .flat_map(|types| (!types).to_ne_bytes())
            .collect();
        kernel::set_option(errors.as_raw_fd(), level, FILTER, &blocked)?;
        Ok(Self { packets, errors })
    }
}

impl RawSockets {
    pub(super) fn open() -> Result<Self, Errno> {
        let mut passed = [ICMPV6_ERRORS, 0, 0, 0, 0, 0, 0, 0];
        passed[usize::from(ICMPV6_REDIRECT / 32)] |= 1 << (ICMPV6_REDIRECT % 32);
        let ipv6 = match Pair::open(Family::Ipv6, IPPROTO_ICMPV6, IPPROTO_ICMPV6, &passed) {
            Err(Errno::AFNOSUPPORT) => None,
            pair => Some(pair?),
        };
        Ok(Self {
            ipv4: Pair::open(Family::Ipv4, IPPROTO_ICMP, libc::SOL_RAW, &[ICMP_ERRORS])?,
            ipv6,
            packet: Vec::new(),
        })
    }

    fn pairs(&self) -> impl Iterator<Item = (Family, &Pair)> {
        let ipv6 = self.ipv6.iter().map(|pair| (Family::Ipv6, pair));
        [(Family::Ipv4, &self.ipv4)].into_iter().chain(ipv6)
    }

    pub(super) fn error_descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.pairs().map(|(_, pair)| pair.errors.as_raw_fd())
    }

    /// An IPv4 error comes with its IP header, an IPv6 one without.
    pub(super) fn read_errors(&self, mut report: impl FnMut(Family, &[u8])) {
        let mut buffer = [0; 1280];
        for (family, pair) in self.pairs() {
            for _ in 0..MOST_ERRORS {
                match rustix::net::recv(&pair.errors, &mut buffer, RecvFlags::empty()) {
                    Ok((length, _)) => report(family, &buffer[..length]),
                    Err(_) => break,
                }
            }
        }
    }

    /// Gives the kernel a whole IP packet to route, by its source too if that is `ours`.
    #[cold]
    pub(super) fn send(
        &mut self,
        route: &Route,
        ours: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) {
        self.packet.resize(length, 0);
        write(&mut self.packet);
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
        if let Err(errno) = self.send_packet(route.destination, &control[..used]) {
            tracing::debug!(
                "the kernel refused a packet for {}: {errno}",
                route.destination
            );
        }
    }

    fn send_packet(&self, destination: IpAddr, control: &[u8]) -> Result<usize, Errno> {
        let family = Family::of(destination);
        let (_, pair) = self
            .pairs()
            .find(|pair| pair.0 == family)
            .ok_or(Errno::AFNOSUPPORT)?;
        let name = Name::new(family, SocketAddr::new(destination, 0));
        kernel::send(
            pair.packets.as_raw_fd(),
            &[IoSlice::new(&self.packet)],
            name.as_bytes(),
            control,
            0,
        )
    }
}

impl Network {
    /// Gives a whole IP packet for one of the host's addresses to the kernel's own input.
    #[cold]
    pub(crate) fn inject(&mut self, packet: &[u8]) {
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
        if let (Some(raw), Some(destination)) = (&mut self.raw, destination) {
            packet.clone_into(&mut raw.packet);
            if let Err(errno) = raw.send_packet(destination, &[]) {
                tracing::debug!("the kernel refused a packet for {destination}: {errno}");
            }
        }
    }
}

/// A wire into the kernel's own input, for datagrams that we received and now give back.
pub(crate) struct Reinjection<'a>(pub(crate) &'a mut Network);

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
            .raw
            .as_mut()
            .ok_or(Busy)?
            // A group's datagram is looped back on the interface that its route names.
            .send(route, route.interface.is_some(), length, write);
        Ok(())
    }
}
