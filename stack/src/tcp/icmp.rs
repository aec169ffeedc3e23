//! ICMP errors about TCP segments that we sent. Those about UDP reach the kernel's socket.

use crate::checksum::Sum;
use crate::counters::DropReason;
use crate::flow::Flow;
use crate::ip;
use crate::tcp::error::TcpError;
use crate::tcp::seq::Seq;
use core::net::IpAddr;
use smoltcp::wire::Ipv4Packet;

const ICMP: u8 = 1;
const HEADER: usize = 8;
/// `net.ipv4.route.min_pmtu`
const MIN_V4_MTU: usize = 552;
const MIN_V6_MTU: usize = 1280;

/// What a router or host says about one of our segments.
pub(crate) struct Report {
    pub(crate) flow: Flow,
    pub(crate) seq: Seq,
    pub(crate) problem: Problem,
    /// Whether Linux forgets a half-open request for it. After any other error the peer's ACK
    /// still completes the connection (RFC 1122, section 4.2.3.9).
    pub(crate) ends_request: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Problem {
    TooBig { mtu: usize },
    Undeliverable(TcpError),
}

/// Reads a whole IPv4 packet. `None` is a sound message that does not concern TCP.
pub(crate) fn parse_v4(packet: &[u8]) -> Result<Option<Report>, DropReason> {
    let outer = Ipv4Packet::new_checked(packet).map_err(|_| DropReason::Malformed)?;
    if u8::from(outer.next_header()) != ICMP {
        return Err(DropReason::Unsupported);
    }
    let (header, quoted) = split::<HEADER>(outer.payload())?;
    if !Sum::default().with(outer.payload()).is_valid() {
        return Err(DropReason::Checksum);
    }
    let Some(problem) = problem_v4(header) else {
        return Ok(None);
    };
    let inner = Ipv4Packet::new_unchecked(split::<{ ip::V4_HEADER }>(quoted)?.0);
    if u8::from(inner.next_header()) != ip::TCP || inner.frag_offset() != 0 {
        return Ok(None);
    }
    let segment = quoted.get(inner.header_len().into()..).unwrap_or_default();
    let (local, remote) = (inner.src_addr().into(), inner.dst_addr().into());
    let ends_request = matches!(header, [3, 0 | 1, ..] | [11 | 12, ..]);
    report(local, remote, segment, problem, ends_request).map(Some)
}

/// Reads a bare ICMPv6 message, whose checksum the kernel has checked.
pub(crate) fn parse_v6(message: &[u8]) -> Result<Option<Report>, DropReason> {
    let (header, quoted) = split::<HEADER>(message)?;
    let Some(problem) = problem_v6(header) else {
        return Ok(None);
    };
    let (inner, segment) = split::<{ ip::V6_HEADER }>(quoted)?;
    let [_, _, _, _, _, _, ip::TCP, ..] = inner else {
        return Ok(None);
    };
    let (local, remote) = ip::v6_addresses(inner);
    let ends_request = matches!(header, [1, 1 | 4.., ..] | [4, ..]);
    report(local.into(), remote.into(), segment, problem, ends_request).map(Some)
}

fn split<const N: usize>(bytes: &[u8]) -> Result<(&[u8; N], &[u8]), DropReason> {
    bytes.split_first_chunk().ok_or(DropReason::Malformed)
}

fn report(
    local: IpAddr,
    remote: IpAddr,
    segment: &[u8],
    problem: Problem,
    ends_request: bool,
) -> Result<Report, DropReason> {
    let (&[a, b, c, d, seq @ ..], _) = split::<8>(segment)?;
    let flow = Flow {
        local_port: u16::from_be_bytes([a, b]),
        remote_port: u16::from_be_bytes([c, d]),
        local,
        remote,
    };
    let seq = Seq(u32::from_be_bytes(seq));
    Ok(Report {
        flow,
        seq,
        problem,
        ends_request,
    })
}

/// Types and codes are RFC 792's and RFC 1812's; the errors are those that Linux gives.
fn problem_v4(&[kind, code, .., high, low]: &[u8; HEADER]) -> Option<Problem> {
    let error = match (kind, code) {
        (3, 4) => {
            let mtu = usize::from(u16::from_be_bytes([high, low])).max(MIN_V4_MTU);
            return Some(Problem::TooBig { mtu });
        }
        (3, 0 | 6 | 9 | 11) => TcpError::NetworkUnreachable,
        (3, 2) => TcpError::ProtocolUnreachable,
        (3, 3) => TcpError::Refused,
        (3, 7) => TcpError::HostDown,
        (3, ..=15) | (11, 0) => TcpError::HostUnreachable,
        (12, _) => TcpError::Protocol,
        _ => return None,
    };
    Some(Problem::Undeliverable(error))
}

/// Types and codes are RFC 4443's.
fn problem_v6(&[kind, code, _, _, mtu @ ..]: &[u8; HEADER]) -> Option<Problem> {
    let error = match (kind, code) {
        (2, _) => {
            let mtu = u32::from_be_bytes(mtu) as usize;
            return (mtu >= MIN_V6_MTU).then_some(Problem::TooBig { mtu });
        }
        (1, 0) => TcpError::NetworkUnreachable,
        (1, 1 | 5 | 6) => TcpError::Prohibited,
        (1, 2 | 3) | (3, _) => TcpError::HostUnreachable,
        (1, 4) => TcpError::Refused,
        (1 | 4, _) => TcpError::Protocol,
        _ => return None,
    };
    Some(Problem::Undeliverable(error))
}
