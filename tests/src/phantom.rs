//! A host on the lab's first link that exists only as the frames that a test writes and reads.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Instant;

use etherparse::{PacketBuilder, PacketHeaders, TcpHeader, TransportHeader};
use sidewire_lab::{Lab, Tap};

use crate::{TIME_LIMIT, run};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 9);
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];
/// The first of the 131,072 addresses to which it is the near host's gateway.
const CROWD: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const ETHERNET_HEADER: usize = 14;

pub struct Phantom {
    tap: Tap,
    near_mac: [u8; 6],
    server: SocketAddrV4,
}

impl Phantom {
    /// It talks to `port` of the near host.
    pub fn new(lab: &Lab, port: u16) -> Self {
        let near = lab.near.interface();
        let device = &near.name;
        let mac = MAC.map(|byte| format!("{byte:02x}")).join(":");
        run(
            &lab.near,
            &format!("ip neigh add {ADDRESS} lladdr {mac} dev {device}"),
        );
        run(&lab.near, &format!("ip route add {CROWD}/15 via {ADDRESS}"));
        let index = lab.far.interface().index;
        Self {
            tap: lab.far.run(|| Tap::open(index)).unwrap(),
            near_mac: near.mac,
            server: SocketAddrV4::new(near.ipv4, port),
        }
    }

    /// A bare header from its own `port`.
    pub fn header(&self, port: u16, seq: u32, ack: Option<u32>) -> TcpHeader {
        TcpHeader {
            ack: ack.is_some(),
            acknowledgment_number: ack.unwrap_or(0),
            ..TcpHeader::new(port, self.server.port(), seq, u16::MAX)
        }
    }

    pub fn syn(&self, port: u16, seq: u32) -> TcpHeader {
        TcpHeader {
            syn: true,
            ..self.header(port, seq, None)
        }
    }

    /// `source` is its own address unless one is given.
    pub fn segment(&self, source: Option<Ipv4Addr>, header: TcpHeader, data: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        let builder = self.ip(source).tcp_header(header);
        builder.write(&mut frame, data).unwrap();
        frame
    }

    pub fn datagram(&self, source: Option<Ipv4Addr>, port: u16, data: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        let builder = self.ip(source).udp(port, self.server.port());
        builder.write(&mut frame, data).unwrap();
        frame
    }

    fn ip(&self, source: Option<Ipv4Addr>) -> etherparse::PacketBuilderStep<etherparse::IpHeaders> {
        let (source, destination) = (source.unwrap_or(ADDRESS), self.server.ip());
        PacketBuilder::ethernet2(MAC, self.near_mac).ipv4(source.octets(), destination.octets(), 64)
    }

    pub fn send(&self, frame: &[u8]) {
        self.tap.send(frame).unwrap();
    }

    /// Sends `count` SYNs, each from another address, and calls `pace` after each few hundred.
    pub fn flood(&self, count: u32, mut pace: impl FnMut()) {
        for index in 1..=count {
            let source = Ipv4Addr::from_bits(CROWD.to_bits() + index);
            self.send(&self.segment(Some(source), self.syn(1000, index), &[]));
            if index % 400 == 0 {
                pace();
            }
        }
    }

    /// The next segment for its `port`, with its data. Frames for other ports are skipped.
    #[track_caller]
    pub fn next_segment(&self, port: u16) -> (TcpHeader, Vec<u8>) {
        loop {
            if let (TransportHeader::Tcp(header), data) = self.next()
                && header.destination_port == port
            {
                return (header, data);
            }
        }
    }

    #[track_caller]
    pub fn next_datagram(&self) -> Vec<u8> {
        loop {
            if let (TransportHeader::Udp(_), data) = self.next() {
                return data;
            }
        }
    }

    /// Checks that nothing but zeros follows the packet in its frame.
    #[track_caller]
    fn next(&self) -> (TransportHeader, Vec<u8>) {
        let deadline = Instant::now() + TIME_LIMIT;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let frame = self.tap.receive(left).expect("a frame comes in time");
            if frame.starts_with(&MAC) {
                let length = u16::from_be_bytes([frame[16], frame[17]]);
                let padding = &frame[ETHERNET_HEADER + usize::from(length)..];
                assert!(padding.iter().all(|&byte| byte == 0), "{frame:02x?}");
                let packet = PacketHeaders::from_ethernet_slice(&frame).unwrap();
                return (packet.transport.unwrap(), packet.payload.slice().to_vec());
            }
        }
    }
}
