//! A process that stands between a program and its TCP socket, for when bytes of the stream are in
//! our memory and cannot be put back into the kernel's queues. The program gets a new socket.

#[path = "program/relay/contract.rs"]
mod contract;
mod pair;
#[cfg(test)]
mod tests;

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use contract::Header;
pub use contract::NAME;
use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use pair::Pair;
use rustix::event::epoll;
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::Shutdown;
use sidewire_sys::kernel;

use crate::descriptor::Descriptor;
use crate::launch::{self, Program};

const PROGRAM: Program = Program {
    name: contract::NAME,
    image: include_bytes!(concat!(env!("OUT_DIR"), "/relay")),
    capabilities: 0,
};

/// About as long as Linux keeps a closed socket whose peer's window stays shut.
const STALL_LIMIT: Duration = Duration::from_secs(300);

const COPIED_OPTIONS: [(c_int, c_int); 13] = [
    (SOL_SOCKET, libc::SO_RCVTIMEO),
    (SOL_SOCKET, libc::SO_SNDTIMEO),
    (SOL_SOCKET, libc::SO_RCVLOWAT),
    (SOL_SOCKET, libc::SO_LINGER),
    (SOL_SOCKET, libc::SO_KEEPALIVE),
    (SOL_SOCKET, libc::SO_OOBINLINE),
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (IPPROTO_TCP, libc::TCP_NODELAY),
    (IPPROTO_TCP, libc::TCP_CORK),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (IPPROTO_TCP, libc::TCP_KEEPCNT),
    (IPPROTO_TCP, libc::TCP_USER_TIMEOUT),
];

/// `TCP_FIN_WAIT1`, `TCP_FIN_WAIT2`, `TCP_LAST_ACK` and `TCP_CLOSING`
const STATES_AFTER_SHUTDOWN: [u8; 4] = [4, 5, 9, 11];

/// The parts of a connection's two streams that its socket does not have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog<'a> {
    /// For the program, once it has had `after` bytes of the socket's.
    pub unread: &'a [u8],
    /// How many of the socket's next bytes are then dropped. They need never come.
    pub duplicates: u64,
    /// For the peer, ahead of whatever the program writes.
    pub unsent: &'a [u8],
    /// If the socket ends before it has given this many, the program gets a reset and no `unread`.
    pub after: u64,
    /// The program's stream ends in a reset, its writes fail, and `unsent` is dropped.
    pub is_reset: bool,
}

/// Gives the socket that is to replace `socket`, which the caller then only closes. After an error,
/// `socket` is as it was.
pub fn start(socket: RawFd, backlog: Backlog<'_>) -> Result<OwnedFd, Errno> {
    start_with_limit(socket, backlog, STALL_LIMIT)
}

fn start_with_limit(
    socket: RawFd,
    backlog: Backlog<'_>,
    stall_limit: Duration,
) -> Result<OwnedFd, Errno> {
    let Pair { program, relay } = Pair::like(socket)?;
    let (programs, relays) = (program.as_raw_fd(), relay.as_raw_fd());
    prepare(programs, relays, socket, backlog);
    let unread = match backlog.after {
        0 => send_at_once(relays, backlog.unread),
        _ => backlog.unread,
    };
    copy_options(socket, programs);
    if backlog.is_reset && has_everything(programs, socket, backlog) {
        kernel::disconnect(relays)?;
        let _ = kernel::disconnect(socket);
        return Ok(program.into_owned());
    }
    let [state] = kernel::option_bytes(socket, IPPROTO_TCP, libc::TCP_INFO);
    if backlog.is_reset || STATES_AFTER_SHUTDOWN.contains(&state) {
        rustix::net::shutdown(&program, Shutdown::Write)?;
    }
    let header = Header {
        after: backlog.after,
        unread: unread.len() as u64,
        duplicates: backlog.duplicates,
        is_reset: backlog.is_reset.into(),
        stall_limit: stall_limit.as_millis() as u64,
    };
    // SAFETY: a `Header` is integers with no padding between them.
    let header: [u8; size_of::<Header>()] = unsafe { std::mem::transmute(header) };
    let parts = [&header, unread, backlog.unsent];
    let file = Descriptor::file(contract::NAME, MemfdFlags::NOEXEC_SEAL, &parts)?;
    let changes = watch([socket, relays])?;
    let mut given = [0; contract::BACKLOG + 1];
    given[contract::PEER] = socket;
    given[contract::PROGRAM] = relays;
    given[contract::CHANGES] = changes.as_raw_fd();
    given[contract::BACKLOG] = file.as_raw_fd();
    launch::orphan(&PROGRAM, &given)?;
    Ok(program.into_owned())
}

fn prepare(programs: RawFd, relays: RawFd, socket: RawFd, backlog: Backlog<'_>) {
    let waiting = backlog.unread.len() as u64 + kernel::queue_length(socket, libc::FIONREAD);
    let room = c_int::try_from(2 * waiting).unwrap_or(c_int::MAX);
    for (fd, level, name, value) in [
        // This grows the receive buffer, without a capability and without fixing its size.
        (programs, SOL_SOCKET, libc::SO_RCVLOWAT, room),
        (programs, SOL_SOCKET, libc::SO_RCVLOWAT, 1),
        // A FIN does not tell a close from a `shutdown`. With this, a reset follows that of a close.
        (programs, IPPROTO_TCP, libc::TCP_LINGER2, -1),
        // For a program that sets that option itself, and an end that Linux drops without a word.
        (relays, SOL_SOCKET, libc::SO_KEEPALIVE, 1),
        (relays, IPPROTO_TCP, libc::TCP_KEEPIDLE, 30),
        (relays, IPPROTO_TCP, libc::TCP_NODELAY, 1),
    ] {
        let _ = kernel::set_int_option(fd, level, name, value);
    }
}

/// Gives what the kernel has not taken.
fn send_at_once(socket: RawFd, mut bytes: &[u8]) -> &[u8] {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    while let Ok(count @ 1..) = kernel::send(socket, &[IoSlice::new(bytes)], &[], &[], flags) {
        bytes = &bytes[count..];
    }
    bytes
}

fn copy_options(old: RawFd, new: RawFd) {
    for (level, name) in COPIED_OPTIONS {
        let mut value = [0; size_of::<libc::timeval>()];
        let _ = kernel::option(old, level, name, &mut value)
            .and_then(|length| kernel::set_option(new, level, name, &value[..length]));
    }
    kernel::set_nonblocking(new, kernel::is_nonblocking(old));
}

/// Whether all that has arrived for the program is in the queue of its new socket.
fn has_everything(programs: RawFd, socket: RawFd, backlog: Backlog<'_>) -> bool {
    let queued = |fd| kernel::queue_length(fd, libc::FIONREAD);
    backlog.after == 0
        && queued(programs) == backlog.unread.len() as u64
        && queued(socket) <= backlog.duplicates
}

/// The set is made here, since the relay could not report a failure.
fn watch(sockets: [RawFd; 2]) -> Result<Descriptor, Errno> {
    let set = Descriptor::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
    let events = (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLET) as u32;
    for socket in sockets {
        kernel::epoll_control(set.as_raw_fd(), libc::EPOLL_CTL_ADD, socket, events, 0)?;
    }
    Ok(set)
}
