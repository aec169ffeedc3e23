//! IP packets, built and checked without the stack's own code.

use smoltcp::wire::TcpPacket;
use std::net::{IpAddr, SocketAddr};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// RFC 1071, a word at a time.
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let (words, odd) = bytes.as_chunks();
    let last = odd.first().map_or(0, |&byte| u32::from(byte) << 8);
    let add = |sum: u32, word: &[u8; 2]| sum.wrapping_add(u16::from_be_bytes(*word).into());
    let carry = |sum: u32| (sum >> 16) + (sum & 0xffff);
    (!carry(carry(words.iter().fold(last, add))) as u16).to_be_bytes()
}

/// The source, the destination, and the length of the IP header, which is checked.
pub fn addresses(packet: &[u8]) -> (IpAddr, IpAddr, usize) {
    let number = |at: usize| usize::from(packet[at]) << 8 | usize::from(packet[at + 1]);
    if packet[0] == 0x45 {
        assert_eq!((number(2), checksum(&packet[..20])), (packet.len(), [0; 2]));
        let address = |at: usize| IpAddr::from(*packet[at..].first_chunk::<4>().unwrap());
        (address(12), address(16), 20)
    } else {
        assert_eq!((packet[0] >> 4, 40 + number(4)), (6, packet.len()));
        let address = |at: usize| IpAddr::from(*packet[at..].first_chunk::<16>().unwrap());
        (address(8), address(24), 40)
    }
}

/// The protocol, the sum over it and its pseudo-header, and where it starts.
fn transport(packet: &[u8]) -> (u8, [u8; 2], usize) {
    let start = addresses(packet).2;
    let (protocol, first_address) = if start == 20 {
        (packet[9], 12)
    } else {
        (packet[6], 8)
    };
    let length = ((packet.len() - start) as u16).to_be_bytes();
    let summed = [&[0, protocol], &length, &packet[first_address..]].concat();
    (protocol, checksum(&summed), start)
}

/// The TCP segment or UDP datagram, whose checksum is checked.
pub fn payload(packet: &[u8]) -> &[u8] {
    let (_, sum, start) = transport(packet);
    assert_eq!(sum, [0; 2], "wrong checksum");
    &packet[start..]
}

pub fn segment_mut(packet: &mut [u8]) -> TcpPacket<&mut [u8]> {
    let start = addresses(packet).2;
    TcpPacket::new_unchecked(&mut packet[start..])
}

/// Writes every checksum afresh.
pub fn seal(packet: &mut [u8]) {
    if packet[0] == 0x45 {
        packet[10..12].fill(0);
        let sum = checksum(&packet[..20]);
        packet[10..12].copy_from_slice(&sum);
    }
    let field = match transport(packet) {
        (TCP, _, start) => start + 16,
        (UDP, _, start) => start + 6,
        _ => return,
    };
    packet[field..field + 2].fill(0);
    let sum = transport(packet).1;
    packet[field..field + 2].copy_from_slice(&sum);
}

/// A packet with a TTL of 57.
pub fn ip(from: IpAddr, to: IpAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let mut packet = match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [high, low] = (20 + payload.len() as u16).to_be_bytes();
            let fixed = [0x45, 0, high, low, 0, 0, 0x40, 0, 57, protocol, 0, 0];
            [&fixed[..], &from.octets(), &to.octets(), payload].concat()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let [high, low] = (payload.len() as u16).to_be_bytes();
            let fixed = [0x60, 0, 0, 0, high, low, protocol, 57];
            [&fixed[..], &from.octets(), &to.octets(), payload].concat()
        }
        _ => panic!("{from} and {to} are of different families"),
    };
    seal(&mut packet);
    packet
}

pub fn udp(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let [from, to] = [from, to].map(|text| text.parse::<SocketAddr>().unwrap());
    let header = [from.port(), to.port(), 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    ip(
        from.ip(),
        to.ip(),
        UDP,
        &[header.as_flattened(), payload].concat(),
    )
}

/// The TTL or hop limit.
pub fn ttl(packet: &[u8]) -> u8 {
    packet[if packet[0] >> 4 == 4 { 8 } else { 7 }]
}

/// The type of service or traffic class.
pub fn tos(packet: &[u8]) -> u8 {
    match packet[0] >> 4 {
        4 => packet[1],
        _ => packet[0] << 4 | packet[1] >> 4,
    }
}
