//! Which of a socket's buffers the kernel tunes, and how far.
//!
//! Setting a buffer's size fixes it. `SO_BUF_LOCK` tells and undoes that, but Linux lacks the option
//! before 5.14, and so do RHEL 8 and 9.5. There a size must be set only if it is fixed already.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use libc::{
    SO_RCVBUF, SO_RCVLOWAT, SO_SNDBUF, SO_TYPE, SOCK_STREAM, SOL_SOCKET, SOL_TCP, TCP_WINDOW_CLAMP,
    c_int,
};
use sidewire_sys::kernel::{self, set_int_option as set_int};

pub(crate) const SO_BUF_LOCK: c_int = 72;
pub(crate) const SEND_LOCK: c_int = 1;
const RECEIVE_LOCK: c_int = 2;
/// A clamp that limits nothing.
pub(crate) const LARGEST_WINDOW: c_int = 0xffff << 14;

/// `None` if the kernel lacks the option.
pub(crate) fn locks(fd: RawFd) -> Option<c_int> {
    let mut value = [0; size_of::<c_int>()];
    kernel::option(fd, SOL_SOCKET, SO_BUF_LOCK, &mut value).ok()?;
    Some(c_int::from_ne_bytes(value))
}

/// Whether this kernel can tune a buffer again once its size has been set.
pub fn can_unfix_buffers() -> bool {
    new_socket().is_none_or(|it| locks(it.as_raw_fd()).is_some())
}

/// The sizes of the send and the receive buffer, where the program has fixed them. Without
/// `SO_BUF_LOCK`, a buffer shows that only if its size is not a new socket's, and a connection's send
/// buffer never does. So it matters which are `known` to be fixed.
pub fn fixed_sizes(fd: RawFd, known: [bool; 2]) -> [Option<usize>; 2] {
    let [send, receive] = match locks(fd) {
        Some(locks) => [SEND_LOCK, RECEIVE_LOCK].map(|lock| locks & lock != 0),
        None if !is_stream(fd) => [true; 2],
        None => [
            known[0] || kernel::peer_address(fd).is_none() && is_unusual(fd, SO_SNDBUF),
            known[1] || is_unusual(fd, SO_RCVBUF) && !tunes_receive_buffer(fd),
        ],
    };
    [(send, SO_SNDBUF), (receive, SO_RCVBUF)].map(|(is_fixed, it)| is_fixed.then(|| size(fd, it)))
}

/// The fixed size that a listener's connections inherit, where they cannot tell it themselves.
pub fn hidden_send_buffer(listener: RawFd) -> Option<usize> {
    (locks(listener).is_none() && is_unusual(listener, SO_SNDBUF))
        .then(|| size(listener, SO_SNDBUF))
}

fn size(fd: RawFd, name: c_int) -> usize {
    kernel::int_option(fd, SOL_SOCKET, name) as usize
}

fn is_unusual(fd: RawFd, name: c_int) -> bool {
    new_socket().is_some_and(|new| size(new.as_raw_fd(), name) != size(fd, name))
}

/// Linux cuts a low-water mark to half of a fixed buffer, and otherwise to half of
/// [`receive_ceiling`]. Asking adds a few bytes to a buffer that is tuned.
pub(crate) fn tunes_receive_buffer(fd: RawFd) -> bool {
    let half = kernel::int_option(fd, SOL_SOCKET, SO_RCVBUF) / 2;
    // At the ceiling both give the same answer, but only a connection's buffer grows so far.
    let may_be_full_grown = || {
        half == receive_ceiling() / 2
            && (kernel::peer_address(fd).is_some() || !is_unusual(fd, SO_RCVBUF))
    };
    is_stream(fd) && (try_low_water(fd, half + 1) != half || may_be_full_grown())
}

/// The last figure of `tcp_rmem`, or 0 if no descriptor is free. It needs no `/proc`.
pub(crate) fn receive_ceiling() -> c_int {
    new_socket().map_or(0, |it| 2 * try_low_water(it.as_raw_fd(), c_int::MAX))
}

/// Sets a low-water mark for a moment, and gives what Linux made of it. That grows a buffer which
/// is not fixed to twice the mark, and leaves it tuned.
pub(crate) fn try_low_water(fd: RawFd, mark: c_int) -> c_int {
    let low_water = || kernel::int_option(fd, SOL_SOCKET, SO_RCVLOWAT);
    let clamp = || kernel::int_option(fd, SOL_TCP, TCP_WINDOW_CLAMP);
    let (old_mark, old_clamp) = (low_water(), clamp());
    let _ = set_int(fd, SOL_SOCKET, SO_RCVLOWAT, mark);
    let granted = low_water();
    let _ = set_int(fd, SOL_SOCKET, SO_RCVLOWAT, old_mark);
    // Older kernels clamp the window to the new size, and a listener's clamp cannot be unset.
    if clamp() != old_clamp {
        let set = |clamp| set_int(fd, SOL_TCP, TCP_WINDOW_CLAMP, clamp);
        let _ = set(old_clamp).or_else(|_| set(LARGEST_WINDOW));
    }
    granted
}

fn is_stream(fd: RawFd) -> bool {
    kernel::int_option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM
}

fn new_socket() -> Option<OwnedFd> {
    kernel::own_socket(libc::AF_INET, SOCK_STREAM, 0).ok()
}
