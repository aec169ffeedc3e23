//! A new TCP connection with both ends in our hands, of which one has the names of an old socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{SOL_SOCKET, c_int};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use rustix::time::{ClockId, clock_gettime};
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::filter::LOOPBACK;
use sidewire_sys::{kernel, syscall};

use crate::descriptor::Descriptor;
use crate::launch;

/// A handshake on the host takes no time, unless a firewall drops it.
const HANDSHAKE_LIMIT: Duration = Duration::from_millis(500);
const LISTEN_BACKLOG: c_int = 16;

pub(super) struct Pair {
    pub(super) program: Descriptor,
    pub(super) relay: Descriptor,
}

impl Pair {
    /// Only in a network namespace of its own can it have the old ports. Where there is none to be
    /// had it keeps the addresses, if the host still has them and lets them connect.
    pub(super) fn like(socket: RawFd) -> Result<Self, Errno> {
        let local = kernel::local_address(socket)?;
        let domain = kernel::int_option(socket, SOL_SOCKET, libc::SO_DOMAIN);
        let family = Family::from_raw(domain).ok_or(Errno::AFNOSUPPORT)?;
        let loopback = match local.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        let any_port = |ip| SocketAddr::new(ip, 0);
        let peer = last_peer(socket, family, local).unwrap_or(any_port(loopback));
        let ends = [local, peer];
        launch::in_namespaces(libc::CLONE_NEWUSER | libc::CLONE_NEWNET, || {
            bring_up_loopback(family)?;
            let is_foreign = ends.iter().any(|end| !end.ip().is_loopback());
            if is_foreign {
                make_every_address_local(Family::of(local.ip()))?;
            }
            Self::connect(family, ends, is_foreign)
        })
        .or_else(|_| Self::connect(family, ends.map(|end| any_port(end.ip())), false))
        .or_else(|_| Self::connect(family, [any_port(loopback); 2], false))
    }

    fn connect(family: Family, ends: [SocketAddr; 2], binds_freely: bool) -> Result<Self, Errno> {
        let [program, listener] = ends.map(|end| bound(family, end, binds_freely));
        let (program, listener) = (program?, listener?);
        kernel::listen(listener.as_raw_fd(), LISTEN_BACKLOG)?;
        let target = Name::new(family, kernel::local_address(listener.as_raw_fd())?);
        let connect = || kernel::connect(program.as_raw_fd(), target.as_bytes());
        match connect() {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno),
        }
        let relay = accept_from(&listener, kernel::local_address(program.as_raw_fd())?)?;
        // Until a second call, Linux would not answer the program's own with `EISCONN`.
        let _ = connect();
        Ok(Self { program, relay })
    }
}

/// Unlike `getpeername`, this option still answers after a reset. It refuses any spare room.
fn last_peer(socket: RawFd, family: Family, local: SocketAddr) -> Option<SocketAddr> {
    let mut name = Name::new(family, local);
    let room = &mut name.bytes[..name.length as usize];
    kernel::option(socket, SOL_SOCKET, libc::SO_PEERNAME, room).ok()?;
    address::parse(room)
}

fn open(family: c_int, kind: c_int) -> Result<Descriptor, Errno> {
    kernel::own_socket(family, kind | libc::SOCK_NONBLOCK, 0).map(Descriptor::new)
}

fn bound(family: Family, end: SocketAddr, binds_freely: bool) -> Result<Descriptor, Errno> {
    let socket = open(family.raw(), libc::SOCK_STREAM)?;
    let fd = socket.as_raw_fd();
    if family == Family::Ipv6 {
        kernel::set_int_option(fd, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, 0)?;
    }
    kernel::set_int_option(fd, libc::IPPROTO_IP, libc::IP_FREEBIND, binds_freely.into())?;
    kernel::bind(fd, Name::new(family, end).as_bytes()).map(|()| socket)
}

/// In a namespace that others share, anybody may have connected first.
pub(super) fn accept_from(listener: &Descriptor, ours: SocketAddr) -> Result<Descriptor, Errno> {
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let deadline = now() + HANDSHAKE_LIMIT;
    loop {
        let left = deadline.saturating_sub(now());
        let entry = kernel::poll_entry(listener.as_raw_fd(), libc::POLLIN);
        let _ = kernel::poll(&mut [entry], Some(left));
        match rustix::net::accept_with(listener, SocketFlags::CLOEXEC).map(Descriptor::new) {
            Ok(new) if kernel::peer_address(new.as_raw_fd()) == Some(ours) => return Ok(new),
            Ok(_) | Err(Errno::AGAIN | Errno::CONNABORTED) if !left.is_zero() => {}
            Ok(_) | Err(Errno::AGAIN) => return Err(Errno::TIMEDOUT),
            Err(errno) => return Err(errno),
        }
    }
}

fn bring_up_loopback(family: Family) -> Result<(), Errno> {
    let socket = open(family.raw(), libc::SOCK_STREAM)?;
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&(libc::IFF_UP as u16).to_ne_bytes());
    let (fd, request) = (socket.as_raw_fd(), request.as_ptr());
    // SAFETY: the kernel reads an `ifreq`.
    unsafe { syscall!(SYS_ioctl, fd, libc::SIOCSIFFLAGS, request) }.map(drop)
}

/// `ip route add local default dev lo`. It holds at once, while a new IPv6 address would be
/// tentative at first. A refusal shows when the pair connects.
fn make_every_address_local(family: Family) -> Result<(), Errno> {
    const LENGTH: usize = 36;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_CREATE) as u16;
    let mut message = [0; LENGTH];
    // `nlmsghdr`
    message[..4].copy_from_slice(&(LENGTH as u32).to_ne_bytes());
    message[4..6].copy_from_slice(&libc::RTM_NEWROUTE.to_ne_bytes());
    message[6..8].copy_from_slice(&flags.to_ne_bytes());
    // `rtmsg`
    message[16] = family.raw() as u8;
    message[20] = libc::RT_TABLE_LOCAL;
    message[21] = libc::RTPROT_STATIC;
    message[22] = libc::RT_SCOPE_HOST;
    message[23] = libc::RTN_LOCAL;
    // `rtattr`
    message[28..30].copy_from_slice(&8_u16.to_ne_bytes());
    message[30..32].copy_from_slice(&libc::RTA_OIF.to_ne_bytes());
    message[32..].copy_from_slice(&LOOPBACK.to_ne_bytes());
    let socket = open(libc::AF_NETLINK, libc::SOCK_RAW)?;
    kernel::write(socket.as_raw_fd(), &message).map(drop)
}
