//! What the modules of UDP all need to know of the kernel's half of a socket.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use libc::{SOL_SOCKET, c_int};
use sidewire_repair::EnlargedBuffers;
use sidewire_stack::{DatagramHeader, Route};
use sidewire_sys::kernel;

pub(super) const LONGEST_DATAGRAM: usize = 65_535;

pub(super) fn memory_info(fd: RawFd, item: c_int) -> u32 {
    let info: [u8; 36] = kernel::option_bytes(fd, SOL_SOCKET, libc::SO_MEMINFO);
    u32::from_ne_bytes(info.as_chunks().0[item as usize])
}

/// What the datagrams in a kernel socket count against its buffer.
pub(super) fn queued_memory(fd: RawFd) -> u32 {
    memory_info(fd, libc::SK_MEMINFO_RMEM_ALLOC)
}

/// For as long as both halves' datagrams go into the kernel's, where a looped one may cost more.
pub(super) fn make_room(fd: RawFd) -> EnlargedBuffers {
    EnlargedBuffers::new(fd, 2 * memory_info(fd, libc::SK_MEMINFO_RCVBUF) as usize)
}

/// A datagram's sender, in a form that is the same whichever half has got it.
pub(super) fn sender(source: SocketAddr) -> (IpAddr, u16) {
    (source.ip().to_canonical(), source.port())
}

/// How to give the kernel a datagram that came for `port`, as if from its sender.
pub(super) fn sent_again(
    datagram: &sidewire_stack::Datagram,
    port: u16,
) -> (Route, DatagramHeader) {
    let route = Route {
        source: datagram.source.ip(),
        destination: datagram.destination,
        interface: None,
        tos: datagram.tos,
        ports: None,
        hint: 0,
    };
    let header = DatagramHeader {
        source_port: datagram.source.port(),
        destination_port: port,
        ttl: datagram.ttl,
        dont_fragment: false,
    };
    (route, header)
}
