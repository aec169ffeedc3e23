//! Recognising a checksum that the sender left for a NIC to finish.
//!
//! A veth passes such a frame on as it is, and XDP has no flag for it. But its
//! checksum field then holds the sum of the pseudo-header alone. Any other
//! value is a finished checksum, and is verified like one from a real wire.

use crate::headers::{ETHERNET_HEADER, Family, Headers, TCP, UDP, read_u16};

/// Whether the frame's only flaw is an unfinished TCP or UDP checksum.
#[inline(never)]
pub(super) fn has_unfinished_checksum(frame: &[u8]) -> bool {
    check(frame).unwrap_or(false)
}

fn check(frame: &[u8]) -> Option<bool> {
    let headers = Headers::parse(frame)?;
    let payload = frame.get(headers.transport..headers.end)?;
    let field = match headers.protocol {
        TCP => read_u16(payload, 16)?,
        UDP => read_u16(payload, 6)?,
        _ => return None,
    };
    let family = headers.family;
    let addresses = frame.get(family.source().start..family.destination().end)?;
    let pseudo_header = sum(addresses) + u32::from(headers.protocol) + payload.len() as u32;
    let ip_header = frame.get(ETHERNET_HEADER..headers.transport)?;
    Some(field == fold(pseudo_header) && (family == Family::V6 || fold(sum(ip_header)) == 0xffff))
}

fn sum(bytes: &[u8]) -> u32 {
    let words = bytes.as_chunks().0.iter();
    words.map(|&word| u32::from(u16::from_be_bytes(word))).sum()
}

fn fold(sum: u32) -> u16 {
    let once = (sum & 0xffff) + (sum >> 16);
    ((once & 0xffff) + (once >> 16)) as u16
}
