//! Frames from the far host to the near one, made by hand.

use std::net::{IpAddr, SocketAddr};

pub(crate) const NEAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// No interface has it, so it tells these frames from a kernel's.
pub(crate) const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xee];
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;

/// A frame with 32 bytes after its IP header, and no checksums.
pub(crate) fn frame(protocol: u8, source: &str, destination: &str) -> Vec<u8> {
    let [source, destination] = [source, destination].map(|end| end.parse::<SocketAddr>().unwrap());
    let header = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let fixed = [8, 0, 0x45, 0, 0, 52, 0, 0, 0x40, 0, 64, protocol, 0, 0];
            [&fixed[..], &from.octets(), &to.octets()].concat()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let fixed = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 32, protocol, 64];
            [&fixed[..], &from.octets(), &to.octets()].concat()
        }
        _ => panic!("mixed families"),
    };
    let ports = [source.port(), destination.port()].map(u16::to_be_bytes);
    [
        &NEAR_MAC[..],
        &SENDER_MAC,
        &header,
        ports.as_flattened(),
        &[0; 28],
    ]
    .concat()
}

/// A UDP frame for the usual port, filled up to `length` with a pattern.
pub(crate) fn datagram(length: usize) -> Vec<u8> {
    let mut frame = frame(UDP, "198.18.0.2:9", "198.18.0.1:7000");
    frame.extend((frame.len()..length).map(|index| (index % 251) as u8));
    frame
}

pub(crate) fn overwritten(frame: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    [&frame[..offset], bytes, &frame[offset + bytes.len()..]].concat()
}

pub(crate) fn inserted(frame: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    [&frame[..offset], bytes, &frame[offset..]].concat()
}
