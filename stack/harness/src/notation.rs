//! Segments written much as tcpdump prints them: `P. 1:101 ack 1 sack 201:301`.
//!
//! The flags are `S`, `F`, `R`, `P` and `.` for ACK. Numbers count from each end's SYN. A segment
//! from the peer may also have `win N`, `urg N`, `mss N`, `shift N`, `sackok` and `ts VALUE:ECHO`.

use super::{byte_at, packet};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{TcpPacket, TcpRepr, TcpSeqNumber};
use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddr};

const FLAGS: [(char, u8); 5] = [('S', 2), ('F', 1), ('R', 4), ('P', 8), ('.', 16)];

/// One end of a connection, and its initial sequence number.
#[derive(Clone, Copy)]
pub struct End {
    pub address: SocketAddr,
    pub initial: u32,
}

impl End {
    fn absolute(&self, relative: i64) -> u32 {
        self.initial.wrapping_add(relative as u32)
    }

    fn relative(&self, absolute: u32) -> i32 {
        absolute.wrapping_sub(self.initial) as i32
    }
}

fn pair(text: &str) -> (i64, i64) {
    let (first, second) = text.split_once(':').unwrap_or((text, text));
    (first.parse().unwrap(), second.parse().unwrap())
}

pub fn build(text: &str, from: End, to: End) -> Vec<u8> {
    let mut words = text.split(' ');
    let (flags, (start, end)) = (words.next().unwrap(), pair(words.next().unwrap()));
    let (mut ack, mut window, mut options) = (0, 1000, Vec::new());
    let mut urgent = None;
    while let Some(word) = words.next() {
        let mut value = || pair(words.next().unwrap());
        match word {
            "ack" => ack = to.absolute(value().0),
            "win" => window = value().0 as u16,
            "urg" => urgent = Some(value().0 as u16),
            "mss" => options.extend([[2, 4], (value().0 as u16).to_be_bytes()].concat()),
            "shift" => options.extend([1, 3, 3, value().0 as u8]),
            "sackok" => options.extend([1, 1, 4, 2]),
            "ts" => {
                let (stamp, echo) = value();
                options.extend(
                    [0x0101_080a, stamp as u32, echo as u32]
                        .map(u32::to_be_bytes)
                        .concat(),
                );
            }
            "sack" => {
                let blocks: Vec<_> = words.by_ref().map(pair).collect();
                options.extend([1, 1, 5, 2 + 8 * blocks.len() as u8]);
                let edges = blocks.iter().flat_map(|&(start, end)| [start, end]);
                options.extend(edges.flat_map(|edge| to.absolute(edge).to_be_bytes()));
            }
            _ => panic!("unknown word {word}"),
        }
    }
    let payload: Vec<u8> = (start..end)
        .map(|seq| byte_at((seq - 1) as usize))
        .collect();
    let mut bytes = [&[0; 20], &options[..], &payload].concat();
    let present = FLAGS.iter().filter(|(letter, _)| flags.contains(*letter));
    bytes[13] = present.map(|(_, bit)| bit).sum();
    let mut segment = TcpPacket::new_unchecked(&mut bytes);
    segment.set_src_port(from.address.port());
    segment.set_dst_port(to.address.port());
    segment.set_seq_number(TcpSeqNumber(from.absolute(start) as i32));
    segment.set_ack_number(TcpSeqNumber(ack as i32));
    segment.set_header_len(20 + options.len() as u8);
    segment.set_window_len(window);
    segment.set_urg(urgent.is_some());
    segment.set_urgent_at(urgent.unwrap_or(0));
    let (source, destination) = (from.address.ip(), to.address.ip());

    packet::ip(source, destination, packet::TCP, &bytes)
}

/// Checks the checksums too.
pub fn parse(packet: &[u8]) -> TcpRepr<'_> {
    let segment = TcpPacket::new_checked(packet::payload(packet)).unwrap();
    let unused = Ipv4Addr::UNSPECIFIED.into();
    TcpRepr::parse(&segment, &unused, &unused, &ChecksumCapabilities::ignored()).unwrap()
}

/// Checks the endpoints and the data too.
pub fn describe(packet: &[u8], from: End, to: End) -> String {
    let (segment, (source, destination, length)) = (parse(packet), packet::addresses(packet));
    assert_eq!(SocketAddr::new(source, segment.src_port), from.address);
    assert_eq!(SocketAddr::new(destination, segment.dst_port), to.address);
    let present = FLAGS
        .iter()
        .filter(|(_, bit)| packet[length + 13] & bit != 0);
    let mut text: String = present.map(|(letter, _)| letter).collect();
    let start = from.relative(segment.seq_number.0 as u32);
    write!(text, " {start}").unwrap();
    if !segment.payload.is_empty() {
        let end = start as usize + segment.payload.len();
        let expected = (start as usize - 1..end - 1).map(byte_at);
        assert!(expected.eq(segment.payload.iter().copied()), "wrong data");
        write!(text, ":{end}").unwrap();
    }
    if let Some(ack) = segment.ack_number {
        write!(text, " ack {}", to.relative(ack.0 as u32)).unwrap();
    }
    for (index, &(start, end)) in segment.sack_ranges.iter().flatten().enumerate() {
        let word = if index == 0 { " sack" } else { "" };
        write!(text, "{word} {}:{}", to.relative(start), to.relative(end)).unwrap();
    }
    text
}
