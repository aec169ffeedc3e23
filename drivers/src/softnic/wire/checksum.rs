//! The IPv4, TCP and UDP checksums of a frame.

use internet_checksum::{Checksum, checksum};

use crate::headers::{ETHERNET_HEADER, Family, Headers, TCP, UDP, read_u16, write};

const IPV4_CHECKSUM: usize = ETHERNET_HEADER + 10;

/// Where an unfragmented TCP or UDP header keeps its checksum, if the packet is long enough for one.
#[inline]
pub(super) fn transport_offset(headers: &Headers) -> Option<usize> {
    let offset = match (headers.fragment, headers.protocol) {
        (false, TCP) => 16,
        (false, UDP) => 6,
        _ => return None,
    };
    (headers.transport + offset + 2 <= headers.end).then_some(offset)
}

#[inline]
pub(super) fn fill_ipv4(frame: &mut [u8], headers: &Headers) -> Option<()> {
    if headers.family == Family::V4 {
        write(frame, IPV4_CHECKSUM, &[0; 2])?;
        let sum = checksum(frame.get(ETHERNET_HEADER..headers.transport)?);
        write(frame, IPV4_CHECKSUM, &sum)?;
    }
    Some(())
}

/// Leaves the pseudo-header's sum in the checksum field, as the kernel expects of an unfinished one.
#[inline]
pub(super) fn seed_transport(frame: &mut [u8], headers: &Headers) -> Option<()> {
    let seed = pseudo_header(frame, headers)?.checksum().map(|byte| !byte);
    write(frame, headers.transport + transport_offset(headers)?, &seed)
}

#[inline]
pub(super) fn fill_transport(frame: &mut [u8], headers: &Headers) -> Option<()> {
    let field = headers.transport + transport_offset(headers)?;
    write(frame, field, &[0; 2])?;
    let sum = match transport_sum(frame, headers)? {
        // To UDP, zero means "none" (RFC 768).
        [0, 0] if headers.protocol == UDP => [0xff; 2],
        sum => sum,
    };
    write(frame, field, &sum)
}

/// What `IBV_WC_IP_CSUM_OK` stands for.
#[inline]
pub(super) fn is_good_ipv4(frame: &[u8], headers: &Headers, transport_verified: bool) -> bool {
    let (Family::V4, Some(offset)) = (headers.family, transport_offset(headers)) else {
        return false;
    };
    let absent =
        || headers.protocol == UDP && read_u16(frame, headers.transport + offset) == Some(0);
    headers.end <= frame.len()
        && frame.get(ETHERNET_HEADER..headers.transport).map(checksum) == Some([0; 2])
        && (transport_verified || absent() || transport_sum(frame, headers) == Some([0; 2]))
}

#[inline]
fn transport_sum(frame: &[u8], headers: &Headers) -> Option<[u8; 2]> {
    let mut sum = pseudo_header(frame, headers)?;
    sum.add_bytes(frame.get(headers.transport..headers.end)?);
    Some(sum.checksum())
}

#[inline]
fn pseudo_header(frame: &[u8], headers: &Headers) -> Option<Checksum> {
    let [high, low] = u16::try_from(headers.end.checked_sub(headers.transport)?)
        .ok()?
        .to_be_bytes();
    let mut sum = Checksum::new();
    sum.add_bytes(frame.get(headers.family.source().start..headers.family.destination().end)?);
    sum.add_bytes(&[0, headers.protocol, high, low]);
    Some(sum)
}
