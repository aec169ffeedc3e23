//! Makes a kernel socket take queues that are larger than its buffers.

use std::os::fd::RawFd;

use libc::{
    SO_RCVBUF, SO_RCVBUFFORCE, SO_SNDBUF, SO_SNDBUFFORCE, SOL_SOCKET, SOL_TCP, TCP_NOTSENT_LOWAT,
    c_int,
};
use sidewire_sys::kernel::{self, set_int_option as set_int};

use crate::tuning::{self, SEND_LOCK, SO_BUF_LOCK};

const SEND: [c_int; 2] = [SO_SNDBUFFORCE, SO_SNDBUF];
const RECEIVE: [c_int; 2] = [SO_RCVBUFFORCE, SO_RCVBUF];
const SLACK: usize = 8 << 10;

/// Connecting grows a tuned send buffer to so many segments, each rounded up to a power of two
/// with its overhead (`tcp_sndbuf_expand`).
const SEGMENTS_AT_CONNECTING: usize = 20;
/// The limit of `TCP_MAXSEG`.
pub(crate) const LARGEST_SEGMENT: u16 = 32_767;
const LARGEST_AT_CONNECTING: usize = SEGMENTS_AT_CONNECTING * (64 << 10);

/// The most bytes that a send buffer can be made to take without fixing it, where the last figure of
/// `tcp_wmem` is `ceiling`.
pub fn longest_tuned_queue(ceiling: usize) -> usize {
    ceiling.min(LARGEST_AT_CONNECTING).saturating_sub(SLACK) / 2
}

/// Whether the bytes in a connection's tuned send buffer, once taken, could be put back without
/// fixing it.
pub fn can_return_to_tuned(fd: RawFd) -> bool {
    let send = kernel::queue_length(fd, libc::TIOCOUTQ) as usize;
    send <= longest_tuned_queue(usize::MAX)
        || tuning::locks(fd).is_some()
        || with_overhead(send) <= kernel::int_option(fd, SOL_SOCKET, SO_SNDBUF)
}

/// Enlarged buffers. Dropping it puts back the sizes that it has set, and lets the kernel tune those
/// that the program has not fixed. What is queued by then stays. A buffer that stayed large would be
/// offered to the peer as window, and so double with each move.
///
/// Without `SO_BUF_LOCK`, a buffer that is tuned is grown by the kernel instead, within the host's
/// limits, and stays so.
pub struct EnlargedBuffers {
    fd: RawFd,
    locks: Option<c_int>,
    /// The sizes to put back.
    send: Option<c_int>,
    receive: Option<c_int>,
    unsent_low_water: c_int,
}

impl EnlargedBuffers {
    pub fn new(fd: RawFd, receive: usize) -> Self {
        Self::expecting(fd, receive, 0)
    }

    /// With room also for the bytes that the peer has been `promised`. A buffer that stays tuned
    /// gets none for them: the kernel grows it if they come, and it could not be shrunk again.
    pub(crate) fn expecting(fd: RawFd, receive: usize, promised: usize) -> Self {
        let mut buffers = Self {
            fd,
            locks: tuning::locks(fd),
            send: None,
            receive: None,
            unsent_low_water: kernel::int_option(fd, SOL_TCP, TCP_NOTSENT_LOWAT),
        };
        let _ = set_int(fd, SOL_TCP, TCP_NOTSENT_LOWAT, c_int::MAX);
        let mut wanted = with_overhead(receive + promised);
        if wanted > buffers.size(RECEIVE) {
            match buffers.must_stay_tuned() {
                true => wanted = with_overhead(receive),
                false => buffers.set_receive_buffer(wanted),
            }
        }
        if wanted > buffers.size(RECEIVE) {
            let _ = set_int(fd, SOL_SOCKET, SO_BUF_LOCK, SEND_LOCK);
            tuning::try_low_water(fd, wanted / 2);
        }
        buffers
    }

    /// Lets a listener offer a window of this size, if that can be done. Linux offers as much as
    /// `tcp_rmem` allows unless the buffer is fixed, and in any case half of the buffer.
    pub(crate) fn for_window(listener: RawFd, window: c_int) -> Option<Self> {
        let mut buffers = Self::new(listener, 0);
        let must_stay_tuned = buffers.must_stay_tuned();
        let can_be_tuned = must_stay_tuned || buffers.locks.is_some();
        if !can_be_tuned || tuning::receive_ceiling() < window {
            if !must_stay_tuned && buffers.size(RECEIVE) / 4 < window {
                // Some kernels offer only a quarter.
                buffers.set_receive_buffer(window.saturating_mul(4));
            }
            if buffers.size(RECEIVE) / 2 < window {
                return None;
            }
        }
        let _ = set_int(listener, SOL_SOCKET, SO_BUF_LOCK, 0);
        Some(buffers)
    }

    /// The size of segment with which to connect once, so that a tuned buffer takes `send` bytes.
    /// `None` if the buffer can simply be set.
    pub(crate) fn segment_to_grow_by(&self, send: usize) -> Option<u16> {
        let wanted = with_overhead(send);
        let segment = (wanted as usize).div_ceil(SEGMENTS_AT_CONNECTING);
        (self.locks.is_none() && wanted > self.size(SEND))
            .then(|| segment.min(LARGEST_SEGMENT.into()) as u16)
    }

    /// For a socket that is connected by now. Connecting grows a send buffer that is not fixed,
    /// and that is the size to put back.
    pub(crate) fn enlarge_to_send(&mut self, send: usize) {
        let size = self.size(SEND);
        if with_overhead(send) > size {
            self.send = Some(size);
            self.resize(SEND, with_overhead(send));
        }
    }

    pub(crate) fn restore_all_but_sizes(&self) {
        if let Some(locks) = self.locks {
            let _ = set_int(self.fd, SOL_SOCKET, SO_BUF_LOCK, locks);
        }
        let _ = set_int(self.fd, SOL_TCP, TCP_NOTSENT_LOWAT, self.unsent_low_water);
    }

    /// Whether setting the receive buffer would fix it for good, against the program's will.
    fn must_stay_tuned(&self) -> bool {
        self.locks.is_none() && tuning::tunes_receive_buffer(self.fd)
    }

    fn set_receive_buffer(&mut self, size: c_int) {
        self.receive = Some(self.size(RECEIVE));
        self.resize(RECEIVE, size);
    }

    fn size(&self, [_, name]: [c_int; 2]) -> c_int {
        kernel::int_option(self.fd, SOL_SOCKET, name)
    }

    /// Forcing is refused in a user namespace. Asking is limited by `wmem_max` and `rmem_max`.
    fn resize(&self, [force, ask]: [c_int; 2], size: c_int) {
        let set = |name| set_int(self.fd, SOL_SOCKET, name, size / 2);
        let _ = set(force).or_else(|_| set(ask));
    }
}

impl Drop for EnlargedBuffers {
    fn drop(&mut self) {
        for (buffer, size) in [(SEND, self.send), (RECEIVE, self.receive)] {
            size.into_iter().for_each(|size| self.resize(buffer, size));
        }
        self.restore_all_but_sizes();
    }
}

/// Until the kernel has seen an ACK, it queues each segment in a buffer of its own.
fn with_overhead(bytes: usize) -> c_int {
    let slack = if bytes == 0 { 0 } else { SLACK };
    (2 * bytes + slack).try_into().unwrap_or(c_int::MAX)
}
