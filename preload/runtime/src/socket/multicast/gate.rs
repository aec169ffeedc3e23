//! Keeps feeds out of a kernel socket for a moment, and loses none of their datagrams. A raw socket
//! for each feed gets a copy of them all, and a filter has the socket itself take only looped ones.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use libc::{
    BPF_H, BPF_JEQ, IPPROTO_UDP, SKF_AD_IFINDEX, SKF_AD_PKTTYPE, SO_RCVBUFFORCE, SOCK_RAW,
    SOL_SOCKET, c_int, sock_filter,
};
use rustix::net::{RecvFlags, recv};
use sidewire_stack::Datagram;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::filter::{
    self, DISCARD, KEEP, LOOPBACK, ancillary, jump, load, only_from, only_if, only_to,
};
use sidewire_sys::kernel;

use super::leftover::Leftover;
use crate::socket::kernel_half::LONGEST_DATAGRAM;

const MOST_FEEDS: usize = 32;
const BUFFER: c_int = 8 << 20;
const UDP_HEADER: usize = 8;

pub(super) struct Gate {
    fd: RawFd,
    port: u16,
    /// A datagram of each feed, and the raw socket that gets the others.
    feeds: Vec<(Datagram, OwnedFd)>,
}

fn if_looped(verdict: sock_filter) -> Vec<sock_filter> {
    let tests = [
        (SKF_AD_IFINDEX, LOOPBACK),
        (SKF_AD_PKTTYPE, libc::PACKET_LOOPBACK.into()),
    ];
    (tests.map(|(item, value)| [ancillary(item), jump(BPF_JEQ, value, [0, 1]), verdict])).concat()
}

fn feed_of(datagram: &Datagram) -> (SocketAddr, std::net::IpAddr) {
    (datagram.source, datagram.destination)
}

fn listen_to(feed: &Datagram) -> Option<OwnedFd> {
    let family = Family::of(feed.destination);
    let socket = kernel::own_socket(family.raw(), SOCK_RAW, IPPROTO_UDP).ok()?;
    let (fd, name) = (socket.as_raw_fd(), |ip| {
        Name::new(family, SocketAddr::new(ip, 0))
    });
    filter::attach(fd, &[DISCARD]).ok()?;
    let _ = kernel::set_int_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, BUFFER);
    kernel::bind(fd, name(feed.destination).as_bytes()).ok()?;
    let copy = [
        if_looped(DISCARD),
        only_from(feed.source.ip(), vec![KEEP]),
        vec![DISCARD],
    ]
    .concat();
    while recv(&socket, &mut [0; 0], RecvFlags::DONTWAIT).is_ok() {}
    filter::attach(fd, &copy).ok().map(|()| socket)
}

impl Gate {
    /// For the feeds of these datagrams. It starts open.
    pub(super) fn new(fd: RawFd, port: u16, samples: &[Leftover]) -> Option<Self> {
        let mut feeds: Vec<(Datagram, OwnedFd)> = Vec::new();
        (!filter::is_attached(fd)).then_some(())?;
        for Leftover { datagram, .. } in samples {
            if !feeds.iter().any(|it| feed_of(&it.0) == feed_of(datagram)) {
                (feeds.len() < MOST_FEEDS).then_some(())?;
                feeds.push((*datagram, listen_to(datagram)?));
            }
        }
        Some(Self { fd, port, feeds })
    }

    pub(super) fn close(&self) -> bool {
        let discard = |(feed, _): &(Datagram, _)| {
            let body = only_if(load(BPF_H, 0), feed.source.port().into(), vec![DISCARD]);
            only_to(feed.destination, only_from(feed.source.ip(), body))
        };
        let program = [
            if_looped(KEEP),
            self.feeds.iter().flat_map(discard).collect(),
            vec![KEEP],
        ];
        filter::attach(self.fd, &program.concat()).is_ok()
    }

    pub(super) fn open(&self) {
        filter::detach(self.fd);
    }

    /// All that has come since the last call, whether the socket has taken it or not.
    pub(super) fn arrivals(&self) -> Vec<Leftover> {
        let (mut all, mut buffer) = (Vec::new(), Vec::with_capacity(LONGEST_DATAGRAM));
        for (feed, socket) in &self.feeds {
            while recv(
                socket,
                rustix::buffer::spare_capacity(&mut buffer),
                RecvFlags::DONTWAIT,
            )
            .is_ok()
            {
                all.extend(self.read(feed, &buffer));
                buffer.clear();
            }
        }
        all
    }

    fn read(&self, feed: &Datagram, packet: &[u8]) -> Option<Leftover> {
        let header = usize::from(packet.first()? & 0xf) * 4;
        let segment = packet.get(
            if feed.destination.is_ipv4() {
                header
            } else {
                0
            }..,
        )?;
        let word = |at: usize| Some(u16::from_be_bytes(*segment.get(at..)?.first_chunk()?));
        let segment = segment.get(..word(4)?.into())?;
        let payload = segment.get(UDP_HEADER..)?.to_vec();
        let is_ours = (word(0)?, word(2)?) == (feed.source.port(), self.port)
            && sidewire_stack::is_intact_datagram(feed.source.ip(), feed.destination, segment);
        is_ours.then(|| Leftover {
            datagram: Datagram {
                length: payload.len(),
                ..*feed
            },
            payload,
            place: Default::default(),
        })
    }
}
