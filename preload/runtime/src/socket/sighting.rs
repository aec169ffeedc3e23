//! Learning of a screened flow from a datagram that the kernel's half of a UDP socket delivers.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use libc::{MSG_PEEK, SOL_IP, SOL_IPV6, c_int};
use rustix::io::Errno;
use sidewire_engine::Engine;
use sidewire_network::Place;
use sidewire_sys::address::{self, Family};
use sidewire_sys::ancillary::PacketInfo;
use sidewire_sys::kernel;

use super::options::Reports;
use super::{Manager, Socket};
use crate::message::Message;

/// A prime, so that no regular pattern of flows hides one of them for ever.
const LONGEST_PAUSE: u32 = 61;
const MOST_SENDERS: usize = 256;

/// On a wildcard socket it takes four system calls to learn where a datagram was sent. Traffic
/// that stays with the kernel must not pay that each time, so we look ever more rarely while we
/// find no news, and at once again when a new sender appears.
#[derive(Default)]
pub(super) struct Sightings {
    /// Datagrams to let by before the next look.
    to_skip: u32,
    pause: u32,
    senders: HashSet<SocketAddr>,
}

/// A datagram's destination and sender.
pub(super) type Sighting = (SocketAddr, SocketAddr);

impl Sightings {
    fn note_look(&mut self, found_news: bool) {
        self.to_skip = if found_news { 0 } else { self.pause };
        self.pause = (self.to_skip * 2 + 1).min(LONGEST_PAUSE) * u32::from(!found_news);
    }

    fn note_sender(&mut self, sender: SocketAddr) {
        self.to_skip = self.to_skip.saturating_sub(1);
        if self.senders.len() < MOST_SENDERS && self.senders.insert(sender) {
            (self.to_skip, self.pause) = (0, 0);
        }
    }
}

impl Socket {
    /// The destination of the next datagram in the kernel's half.
    pub(super) fn peek_at_destination(&self) -> Result<Option<IpAddr>, Errno> {
        let fd = self.file.fd();
        let (level, name, report) = match self.family {
            Family::Ipv4 => (SOL_IP, libc::IP_PKTINFO, Reports::PACKET_INFO),
            Family::Ipv6 => (SOL_IPV6, libc::IPV6_RECVPKTINFO, Reports::IPV6_PACKET_INFO),
        };
        let found = peek(fd)?;
        if self.options.reports().contains(report) {
            return Ok(found);
        }
        kernel::set_int_option(fd, level, name, 1)?;
        let found = peek(fd);
        kernel::set_int_option(fd, level, name, 0).and(found)
    }

    /// [`Socket::receive_from_kernel`], after which the datagram's flow is ours if it may be.
    pub(super) fn receive_and_learn(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        let Some(datagram) = self.datagram() else {
            return self.receive_from_kernel(engine, message, flags);
        };
        let bound = datagram.claim.binding.address;
        let mut destination = address::specified(bound.ip());
        if destination.is_none() && datagram.flows.sightings().to_skip == 0 {
            match self.peek_at_destination() {
                Err(Errno::AGAIN | Errno::BADF) => {
                    self.note_empty_kernel_queue();
                    return Ok(None);
                }
                found => destination = found?,
            }
        }
        let (length, sender) =
            message.with_sender(|it| self.receive_from_kernel(engine, it, flags))?;
        let Some(sender) = sender else {
            return Ok(length);
        };
        let local = destination.map(|address| SocketAddr::new(address, bound.port()));
        if let Some(datagram) = self.datagram() {
            datagram.flows.sightings().note_sender(sender);
        }
        if let Some(local) = local {
            self.sighting = Some((local, sender));
            self.refer(engine);
        }
        Ok(length)
    }
}

fn peek(fd: RawFd) -> Result<Option<IpAddr>, Errno> {
    let mut control = [0; 512];
    let (_, used) = kernel::receive_envelope(fd, &mut control, MSG_PEEK)?;
    Ok(PacketInfo::received(&control[..used]).map(|info| info.address))
}

impl Manager<'_> {
    /// Takes on the flow that was last sighted if it may. Gives the places that have a new sender.
    pub(super) fn learn_from_sighting(&mut self) -> Vec<Place> {
        let Some((local, sender)) = self.socket.sighting.take() else {
            return Vec::new();
        };
        let is_ours = |end: SocketAddr| self.network.is_ours(end.ip());
        let is_remote = address::is_routable(sender.ip()) && !is_ours(sender);
        let is_unicast = address::is_routable(local.ip()) && is_ours(local);
        let places = match is_remote && local.ip().is_multicast() {
            true => self.hear_sender(local, sender),
            false => Vec::new(),
        };
        let is_news =
            !places.is_empty() || is_remote && is_unicast && self.hear_flow((local, sender));
        if let Some(datagram) = self.socket.datagram() {
            datagram.flows.sightings().note_look(is_news);
        }
        places
    }
}
