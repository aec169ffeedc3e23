//! The kernel's sockets, from `sock_diag`.
//!
//! Asking needs no privilege. A kernel without the `inet_diag` module, or without `tcp_diag` or
//! `udp_diag`, gives an error and never an empty list.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, c_int};
use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;

use crate::netlink::{self, Message, Request, Socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// `TCP_ESTABLISHED` to `TCP_NEW_SYN_RECV`, as in `/proc/net/tcp`. That leaves out a TCP socket
/// which is only bound.
const STATES: u32 = 0x1ffe;

/// An IPv4-mapped address is given as IPv4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The kernel's number, such as 1 for `TCP_ESTABLISHED`.
    pub state: u8,
    /// 0 before the socket is accepted and after it is closed.
    pub inode: u64,
}

/// The listeners and connections of the calling thread's network namespace with this local port,
/// in both families. Half-open connections and those in TIME-WAIT are included.
pub fn tcp(port: u16) -> Result<Vec<KernelSocket>, Errno> {
    list(IPPROTO_TCP, port)
}

/// Like [`tcp`], for UDP.
pub fn udp(port: u16) -> Result<Vec<KernelSocket>, Errno> {
    list(IPPROTO_UDP, port)
}

/// The UDP socket that the kernel would pick, on this processor, for a unicast datagram.
pub fn udp_receiver(
    from: SocketAddr,
    to: SocketAddr,
    interface: u32,
) -> Result<KernelSocket, Errno> {
    let request = Request::new(
        SOCK_DIAG_BY_FAMILY,
        &lookup(IPPROTO_UDP, from, to, interface),
    );
    Socket::open(Some(SOCK_DIAG))?.request_one(&request, parse)
}

/// One end of a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub is_established: bool,
    /// As `SO_COOKIE` gives it.
    pub cookie: u64,
    pub user: u32,
    /// As `SO_MAX_PACING_RATE` has set it.
    pub most_pacing_rate: u64,
    pub bytes_received: u64,
}

/// The end with these addresses. `ENOENT` if there is none.
pub fn tcp_end(local: SocketAddr, remote: SocketAddr) -> Result<Connection, Errno> {
    const INET_DIAG_INFO: u16 = 2;
    const MAX_PACING_RATE: usize = 112;
    const BYTES_RECEIVED: usize = 128;
    let mut header = lookup(IPPROTO_TCP, local, remote, 0);
    header[2] = 1 << (INET_DIAG_INFO - 1);
    let read = |message: Message<'_>| {
        let (found, (fields, attributes)) = (parse(message)?, message.split::<72>()?);
        let word = |at: usize| u32::from_ne_bytes(fields.as_chunks().0[at / 4]);
        let info = attributes.bytes(INET_DIAG_INFO);
        let total = |at: usize| Some(u64::from_ne_bytes(*info?.get(at..)?.first_chunk()?));
        // With no such connection, the kernel answers with the listener.
        Some(
            (found.remote.port() == remote.port()).then_some(Connection {
                is_established: found.state == 1,
                cookie: u64::from(word(48)) << 32 | u64::from(word(44)),
                user: word(64),
                most_pacing_rate: total(MAX_PACING_RATE).unwrap_or(u64::MAX),
                bytes_received: total(BYTES_RECEIVED).unwrap_or(0),
            }),
        )
    };
    let request = Request::question(SOCK_DIAG_BY_FAMILY, &header);
    (Socket::open_ordinary(Some(SOCK_DIAG))?.request_one(&request, read)?).ok_or(Errno::NOENT)
}

/// The inode of the socket that a Unix socket is connected to, or 0 while that awaits `accept`.
pub fn unix_peer(inode: u32) -> Result<u32, Errno> {
    const UDIAG_SHOW_PEER: u32 = 4;
    const UNIX_DIAG_PEER: u16 = 2;
    // `struct unix_diag_req`, with no cookie.
    let header = [0, u32::MAX, inode, UDIAG_SHOW_PEER, u32::MAX, u32::MAX];
    let mut header = header.map(u32::to_ne_bytes);
    header[0][0] = libc::AF_UNIX as u8;
    let request = Request::question(SOCK_DIAG_BY_FAMILY, header.as_flattened());
    let read = |it: Message<'_>| Some(it.split::<16>()?.1.u32(UNIX_DIAG_PEER).unwrap_or(0));
    Socket::open_ordinary(Some(SOCK_DIAG))?.request_one(&request, read)
}

/// A `struct inet_diag_req_v2` for one socket, with no cookie.
fn lookup(protocol: c_int, first: SocketAddr, second: SocketAddr, interface: u32) -> [u8; 56] {
    let mut header = [0; 56];
    header[..2].copy_from_slice(&[netlink::family(second.ip()), protocol as u8]);
    for (end, port, address) in [(first, 8, 12), (second, 10, 28)] {
        header[port..][..2].copy_from_slice(&end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => header[address..][..4].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => header[address..][..16].copy_from_slice(&ip.octets()),
        }
    }
    header[44..48].copy_from_slice(&interface.to_ne_bytes());
    header[48..].fill(0xff);
    header
}

fn list(protocol: c_int, port: u16) -> Result<Vec<KernelSocket>, Errno> {
    let socket = Socket::open(Some(SOCK_DIAG))?;
    let mut sockets = Vec::new();
    for family in [AF_INET, AF_INET6] {
        // `struct inet_diag_req_v2`. A dump keeps to its source port, unless that is 0.
        let mut header = [0; 56];
        header[..2].copy_from_slice(&[family as u8, protocol as u8]);
        header[4..8].copy_from_slice(&STATES.to_ne_bytes());
        header[8..10].copy_from_slice(&port.to_be_bytes());
        let request = Request::dump(SOCK_DIAG_BY_FAMILY, &header);
        for reply in socket.request(&request, |message| Some(parse(message)))? {
            sockets.push(reply.ok_or(Errno::BADMSG)?);
        }
    }
    sockets.retain(|socket| socket.local.port() == port);
    Ok(sockets)
}

/// Reads a `struct inet_diag_msg`.
pub(crate) fn parse(message: Message<'_>) -> Option<KernelSocket> {
    let fields: &[u8; 72] = message.payload.first_chunk()?;
    let end = |port: usize, address: usize| {
        let ip = match c_int::from(fields[0]) {
            AF_INET => IpAddr::V4(Ipv4Addr::from(*fields[address..].first_chunk::<4>()?)),
            AF_INET6 => Ipv6Addr::from(*fields[address..].first_chunk::<16>()?).to_canonical(),
            _ => return None,
        };
        let port = u16::from_be_bytes(*fields[port..].first_chunk()?);
        Some(SocketAddr::new(ip, port))
    };
    Some(KernelSocket {
        local: end(4, 8)?,
        remote: end(6, 24)?,
        state: fields[1],
        inode: u32::from_ne_bytes(*fields.last_chunk()?).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel treats a protocol that has no handler like one whose module is missing.
    #[test]
    fn a_missing_module_is_an_error() {
        assert_eq!(list(libc::IPPROTO_EGP, 1), Err(Errno::NOENT));
    }
}
