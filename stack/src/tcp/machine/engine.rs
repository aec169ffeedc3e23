//! Carries one segment at a time into and out of a smoltcp socket.
//!
//! smoltcp takes only whole IP packets, so each segment is wrapped as a plain IPv4 packet between
//! two fixed endpoints, whatever it was on the wire. The clock stands still, so none of smoltcp's
//! timers ever fires.

use crate::ip;
use crate::tcp::header::Header;
use crate::tcp::segment::{Flags, HEADER, SackBlocks};
use crate::tcp::seq::{Block, Seq};
use core::net::Ipv4Addr;
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::Socket;
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, Ipv4Packet, TcpPacket};

/// The headers of a segment without options.
const HEADERS: usize = ip::V4_HEADER + HEADER;
pub(crate) const MAX_PAYLOAD: usize = ip::MAX_PACKET - HEADERS;

const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const REMOTE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PORT: u16 = 1;

/// The one smoltcp interface, which all connections share.
pub(crate) struct Engine {
    interface: Interface,
    /// Both are empty until [`Engine::prepare`].
    inbound: Box<[u8]>,
    outbound: Box<[u8]>,
    pub(super) set_apart: fn(bool),
}

/// The header of a segment that smoltcp sent, in its own sequence numbers.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) seq: Seq,
    pub(super) ack: Seq,
    pub(super) window: u16,
    pub(super) fin: bool,
    pub(super) length: usize,
}

impl Engine {
    pub(crate) fn new(set_apart: fn(bool)) -> Self {
        let config = Config::new(HardwareAddress::Ip);
        let mut device = Port::new(&[], &mut []);
        let mut interface = Interface::new(config, &mut device, Instant::ZERO);
        interface.set_any_ip(true);
        Self {
            interface,
            inbound: Box::default(),
            outbound: Box::default(),
            set_apart,
        }
    }

    /// For a new connection. Many a process has none.
    pub(crate) fn prepare(&mut self) {
        if !self.inbound.is_empty() {
            return;
        }
        [self.inbound, self.outbound] = [(); 2].map(|()| vec![0; ip::MAX_PACKET].into());
        let mut header = Ipv4Packet::new_unchecked(&mut self.inbound[..]);
        header.set_version(4);
        header.set_header_len(ip::V4_HEADER as u8);
        header.set_next_header(ip::TCP.into());
        header.set_src_addr(REMOTE);
        header.set_dst_addr(LOCAL);
    }

    pub(super) fn connect(&mut self, socket: &mut Socket<'_>) {
        let outcome = socket.connect(self.interface.context(), (REMOTE, PORT), (LOCAL, PORT));
        debug_assert!(outcome.is_ok());
    }

    /// Gives the socket a segment, and returns its immediate answer with that answer's SACK block.
    #[inline(always)]
    pub(super) fn feed(
        &mut self,
        sockets: &mut SocketSet<'_>,
        header: Header,
        options: &[u8],
        payload: &[u8],
    ) -> Option<(Output, Option<Block>)> {
        let headers = HEADERS + options.len();
        let packet = &mut self.inbound[..headers + payload.len()];
        let length = packet.len() as u16;
        packet[2..4].copy_from_slice(&length.to_be_bytes());
        header.write([PORT; 2], options, &mut packet[ip::V4_HEADER..]);
        packet[headers..].copy_from_slice(payload);
        let mut port = Port::new(packet, &mut self.outbound);
        port.ingress(&mut self.interface, sockets);
        let answer = port.sent()?;
        let block = SackBlocks::find(&answer[HEADERS..]).iter().next();
        Some((Output::read(answer), block))
    }

    /// Takes the socket's next segment.
    pub(super) fn drain(&mut self, sockets: &mut SocketSet<'_>) -> Option<Output> {
        let mut port = Port::new(&[], &mut self.outbound);
        port.egress(&mut self.interface, sockets);
        port.sent().map(Output::read)
    }
}

impl Output {
    #[inline]
    fn read(packet: &[u8]) -> Self {
        let header = TcpPacket::new_unchecked(&packet[ip::V4_HEADER..HEADERS]);
        Self {
            seq: Seq(header.seq_number().0 as u32),
            ack: Seq(header.ack_number().0 as u32),
            window: header.window_len(),
            fin: header.fin(),
            length: packet.len() - HEADERS,
        }
    }
}

/// A header for [`Engine::feed`]. The peer's real window is not smoltcp's concern: it is given
/// bytes only when they may leave.
#[inline]
pub(super) fn header(seq: Seq, ack: Seq, flags: Flags) -> Header {
    Header {
        seq,
        ack,
        flags,
        window: u16::MAX,
        timestamps: None,
    }
}

/// A device that holds one packet for smoltcp and has room for one from it.
struct Port<'a> {
    inbound: &'a [u8],
    room: &'a mut [u8],
    written: usize,
}

impl<'a> Port<'a> {
    #[inline]
    fn new(inbound: &'a [u8], room: &'a mut [u8]) -> Self {
        Self {
            inbound,
            room,
            written: 0,
        }
    }

    // These two stay out of line so that a profile shows what smoltcp costs.
    #[inline(never)]
    fn ingress(&mut self, interface: &mut Interface, sockets: &mut SocketSet<'_>) {
        interface.poll_ingress_single(Instant::ZERO, self, sockets);
    }

    #[inline(never)]
    fn egress(&mut self, interface: &mut Interface, sockets: &mut SocketSet<'_>) {
        interface.poll_egress(Instant::ZERO, self, sockets);
    }

    #[inline]
    fn sent(self) -> Option<&'a [u8]> {
        let room: &'a [u8] = self.room;
        room.get(..self.written)
            .filter(|packet| packet.len() >= HEADERS)
    }
}

impl<'port> phy::Device for Port<'port> {
    type RxToken<'a>
        = Inbound<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Port<'port>
    where
        Self: 'a;

    #[inline]
    fn receive(&mut self, _: Instant) -> Option<(Inbound<'_>, &mut Self)> {
        Some((Inbound(self.inbound), self))
    }

    #[inline]
    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    #[inline]
    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = ip::MAX_PACKET;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

struct Inbound<'a>(&'a [u8]);

impl phy::RxToken for Inbound<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Port<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        self.written = length;
        write(&mut self.room[..length])
    }
}
