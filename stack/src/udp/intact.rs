//! Checking a datagram that has not come through the stack.

use crate::checksum::Sum;
use core::net::IpAddr;

/// For a UDP header and payload that the kernel has yet to check. One that has never left the host
/// may have only its pseudo-header summed.
pub fn is_intact_datagram(source: IpAddr, destination: IpAddr, segment: &[u8]) -> bool {
    let sum = Sum::pseudo_header(&source, &destination, crate::ip::UDP, segment.len());
    segment.get(6..8).is_some_and(|field| {
        sum.with(segment).is_valid()
            || field == sum.finish().map(|byte| !byte)
            || field == [0, 0] && source.is_ipv4()
    })
}
