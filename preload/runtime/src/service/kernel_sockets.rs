//! The process's TCP and UDP sockets as the kernel has them. This needs neither a lock of ours
//! nor `/proc`, and finds sockets that we have never seen.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::{SOL_SOCKET, SOL_TCP};
use sidewire_control::view::{Page, Protocol, Socket, State, Tcp};
use sidewire_sys::address::{self, Family};
use sidewire_sys::{kernel, private};

/// They bound the work of one question.
pub(super) const SOCKETS_IN_A_PAGE: usize = 32;
const DESCRIPTORS_IN_A_PAGE: u32 = 512;

const SO_MEMINFO: i32 = 55;

pub(super) fn page(from: u32) -> Page {
    let mut page = Page::default();
    let end = from.saturating_add(DESCRIPTORS_IN_A_PAGE);
    for fd in from..end.min(RawFd::MAX as u32) {
        page.sockets.extend(describe(fd as RawFd));
        page.next = Some(fd + 1);
        if page.sockets.len() == SOCKETS_IN_A_PAGE {
            break;
        }
    }
    page
}

fn describe(fd: RawFd) -> Option<Socket> {
    let option = |name| kernel::int_option(fd, SOL_SOCKET, name);
    let family = Family::from_raw(option(libc::SO_DOMAIN)).filter(|_| !private::contains(fd))?;
    let mut socket = Socket {
        fd: Some(fd),
        inode: Some(kernel::socket_inode(fd)?),
        local: kernel::local_address(fd).ok().filter(|it| it.port() != 0),
        peer: peer_of(fd, family),
        ..Socket::default()
    };
    match (option(libc::SO_TYPE), option(libc::SO_PROTOCOL)) {
        (libc::SOCK_STREAM, libc::IPPROTO_TCP) => describe_stream(fd, &mut socket),
        (libc::SOCK_DGRAM, libc::IPPROTO_UDP) => describe_datagrams(fd, &mut socket),
        _ => return None,
    }
    Some(socket)
}

/// Unlike `getpeername`, the option also tells while the socket is connecting.
fn peer_of(fd: RawFd, family: Family) -> Option<SocketAddr> {
    let mut name = [0; size_of::<libc::sockaddr_in6>()];
    let name = match family {
        Family::Ipv4 => &mut name[..size_of::<libc::sockaddr_in>()],
        Family::Ipv6 => &mut name,
    };
    kernel::option(fd, SOL_SOCKET, libc::SO_PEERNAME, name).ok()?;
    address::parse(name)
}

/// The offsets are those of `struct tcp_info`.
fn describe_stream(fd: RawFd, socket: &mut Socket) {
    let info: [u8; 208] = kernel::option_bytes(fd, SOL_TCP, libc::TCP_INFO);
    let word = |offset: usize| u64::from(u32::from_ne_bytes(info.as_chunks().0[offset / 4]));
    let total = |offset: usize| u64::from_ne_bytes(info.as_chunks().0[offset / 8]);
    socket.state = State::numbered(info[0]);
    match socket.state {
        State::Listen => (socket.receive_queue, socket.send_queue) = (word(24), word(28)),
        State::Unconnected => {}
        _ => {
            socket.receive_queue = kernel::queue_length(fd, libc::FIONREAD);
            socket.send_queue = kernel::queue_length(fd, libc::TIOCOUTQ);
            socket.tcp = Some(Tcp {
                rtt_us: word(68),
                min_rtt_us: word(148).min(word(68)),
                retransmissions: word(100),
                congestion_window: word(80),
                segments_received: word(140),
                segments_sent: word(136),
                bytes_received: total(128),
                bytes_sent: total(200),
            });
        }
    }
}

fn describe_datagrams(fd: RawFd, socket: &mut Socket) {
    let memory: [u8; 36] = kernel::option_bytes(fd, SOL_SOCKET, SO_MEMINFO);
    let word = |index: i32| u64::from(u32::from_ne_bytes(memory.as_chunks().0[index as usize]));
    socket.protocol = Protocol::Udp;
    socket.state = socket
        .peer
        .map_or(State::Unconnected, |_| State::Established);
    socket.receive_queue = word(libc::SK_MEMINFO_RMEM_ALLOC);
    socket.send_queue = word(libc::SK_MEMINFO_WMEM_ALLOC);
    socket.drops = Some(word(libc::SK_MEMINFO_DROPS));
}
