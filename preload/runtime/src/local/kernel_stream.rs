//! What a ring has to know of the kernel's connection, and to do with it.

use std::io::IoSlice;
use std::os::fd::RawFd;

use libc::{
    MSG_DONTWAIT, MSG_NOSIGNAL, MSG_TRUNC, SOL_SOCKET, SOL_TCP, TCP_INFO, TCP_NODELAY,
    TCP_NOTSENT_LOWAT, c_int,
};
use rustix::io::Errno;
use sidewire_repair::Info;
use sidewire_sys::{kernel, syscall};

/// Offsets in `struct tcp_info`.
const BYTES_ACKNOWLEDGED: usize = 120;
const UNSENT: usize = 144;
const BYTES_SENT: usize = 200;
const BYTES_RESENT: usize = 208;

/// How many bytes the socket has been given in all, if that can be told now. `arrived` asks how many
/// the peer has received. `None` before Linux 4.19.
///
/// Each of the kernel's two counts may be too high. That of bytes sent includes packets that the host
/// dropped on their way out, and that of bytes acknowledged includes the SYN of the end that connected.
pub(super) fn written(
    fd: RawFd,
    is_accepted: bool,
    arrived: impl FnOnce() -> Option<u64>,
) -> Option<u64> {
    let read = || {
        let mut info = [0; BYTES_RESENT + 8];
        let length = kernel::option(fd, SOL_TCP, TCP_INFO, &mut info).ok()?;
        (length == info.len()).then_some(info)
    };
    let total = |info: &[u8], at: usize| u64::from_ne_bytes(info.as_chunks().0[at / 8]);
    let (info, queued) = loop {
        let (before, queued, after) = (read()?, kernel::queue_length(fd, libc::TIOCOUTQ), read()?);
        if total(&before, BYTES_ACKNOWLEDGED) == total(&after, BYTES_ACKNOWLEDGED) {
            break (after, queued);
        }
    };
    let unsent = u64::from(u32::from_ne_bytes(info.as_chunks().0[UNSENT / 4]));
    let by_sent = total(&info, BYTES_SENT).checked_sub(total(&info, BYTES_RESENT))? + unsent;
    let by_acknowledged = total(&info, BYTES_ACKNOWLEDGED) + queued;
    if by_sent + u64::from(!is_accepted) == by_acknowledged {
        return Some(by_sent);
    }
    let arrived = (unsent == 0).then(arrived).flatten()?;
    (queued == 0 || arrived == by_acknowledged).then_some(arrived)
}

/// The incoming side, at one moment.
pub(super) struct Incoming {
    /// In all, without a FIN.
    pub(super) received: u64,
    pub(super) unread: usize,
    /// Nothing more will come.
    pub(super) has_ended: bool,
}

impl Incoming {
    pub(super) fn of(fd: RawFd) -> Self {
        loop {
            let before = Info::get(fd);
            let unread = kernel::queue_length(fd, libc::FIONREAD) as usize;
            let after = Info::get(fd);
            let has_fin = after.is(sidewire_stack::TcpState::CloseWait);
            let has_ended = !after.is(sidewire_stack::TcpState::Established);
            let was_open = before.is(sidewire_stack::TcpState::Established);
            if before.bytes_received() == after.bytes_received() && was_open != has_ended {
                return Self {
                    received: after.bytes_received().saturating_sub(has_fin.into()),
                    unread,
                    has_ended,
                };
            }
        }
    }

    /// How many bytes have been read in all.
    pub(super) fn position(&self) -> u64 {
        self.received.saturating_sub(self.unread as u64)
    }
}

/// The size of the send buffer, and how much of it is taken.
pub(super) fn send_buffer(fd: RawFd) -> (usize, usize) {
    let info: [u8; 36] = kernel::option_bytes(fd, SOL_SOCKET, libc::SO_MEMINFO);
    let word = |item: c_int| u32::from_ne_bytes(info.as_chunks().0[item as usize]) as usize;
    (
        word(libc::SK_MEMINFO_SNDBUF),
        word(libc::SK_MEMINFO_WMEM_QUEUED),
    )
}

/// Sends what the socket takes now.
pub(super) fn send(fd: RawFd, bytes: &[u8]) -> Result<usize, Errno> {
    let flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    kernel::send(fd, &[IoSlice::new(bytes)], &[], &[], flags)
}

/// Does `work` while neither a limit on unsent bytes, Nagle's algorithm nor a cork holds any back.
pub(super) fn sending_at_once<T>(fd: RawFd, work: impl FnOnce() -> T) -> T {
    let [limit, no_delay] =
        [TCP_NOTSENT_LOWAT, TCP_NODELAY].map(|it| kernel::int_option(fd, SOL_TCP, it));
    let set = |name, value| _ = kernel::set_int_option(fd, SOL_TCP, name, value);
    set(TCP_NOTSENT_LOWAT, c_int::MAX);
    let result = work();
    // Setting it pushes what is held back.
    set(TCP_NODELAY, 1);
    set(TCP_NODELAY, no_delay);
    set(TCP_NOTSENT_LOWAT, limit);
    result
}

/// Drops up to `count` unread bytes, and says how many.
pub(crate) fn discard(fd: RawFd, count: u64) -> Result<usize, Errno> {
    // SAFETY: with `MSG_TRUNC`, TCP writes nothing.
    unsafe { syscall!(SYS_recvfrom, fd, 0, count, MSG_TRUNC | MSG_DONTWAIT, 0, 0) }
}

/// Resets the connection, so that our calls on it fail as after the peer's reset.
pub(super) fn reset(fd: RawFd) {
    let _ = kernel::disconnect(fd);
    let _ = kernel::shut_down(fd);
}

/// Has the socket's `close` reset the connection.
pub(super) fn reset_at_close(fd: RawFd) {
    let linger = [1, 0].map(c_int::to_ne_bytes);
    let _ = kernel::set_option(fd, SOL_SOCKET, libc::SO_LINGER, linger.as_flattened());
}
