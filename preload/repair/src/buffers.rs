//! Makes a kernel socket take queues that are larger than its buffers.

use std::os::fd::RawFd;

use libc::{
    SO_RCVBUF, SO_RCVBUFFORCE, SO_RCVLOWAT, SO_SNDBUF, SO_SNDBUFFORCE, SOL_SOCKET, SOL_TCP,
    TCP_NOTSENT_LOWAT, c_int,
};
use sidewire_sys::kernel::{self, set_int_option as set_int};

/// Says which sizes the program has fixed. Since Linux 5.14.
pub(crate) const SO_BUF_LOCK: c_int = 72;
const SEND_LOCK: c_int = 1;

/// Enlarged buffers. Dropping it puts back their sizes, and lets the kernel tune those that the
/// program has not fixed. What is queued by then stays. A buffer that stayed large would be offered
/// to the peer as window, and so double with each move.
pub struct EnlargedBuffers {
    fd: RawFd,
    locks: c_int,
    send: c_int,
    receive: c_int,
    unsent_low_water: c_int,
}

impl EnlargedBuffers {
    pub fn new(fd: RawFd, receive: usize) -> Self {
        let get = |name| kernel::int_option(fd, SOL_SOCKET, name);
        let buffers = Self {
            fd,
            locks: get(SO_BUF_LOCK),
            send: get(SO_SNDBUF),
            receive: get(SO_RCVBUF),
            unsent_low_water: kernel::int_option(fd, SOL_TCP, TCP_NOTSENT_LOWAT),
        };
        let _ = set_int(fd, SOL_TCP, TCP_NOTSENT_LOWAT, c_int::MAX);
        if with_overhead(receive) > buffers.receive {
            buffers.resize([SO_RCVBUFFORCE, SO_RCVBUF], with_overhead(receive));
        }
        if with_overhead(receive) > get(SO_RCVBUF) {
            buffers.stretch_receive_buffer(with_overhead(receive));
        }
        buffers
    }

    /// For a socket that is connected by now. Connecting grows a send buffer that is not fixed,
    /// and that is the size to put back.
    pub(crate) fn enlarge_to_send(&mut self, send: usize) {
        self.send = kernel::int_option(self.fd, SOL_SOCKET, SO_SNDBUF);
        if with_overhead(send) > self.send {
            self.resize([SO_SNDBUFFORCE, SO_SNDBUF], with_overhead(send));
        }
    }

    pub(crate) fn restore_all_but_sizes(&self) {
        let _ = set_int(self.fd, SOL_SOCKET, SO_BUF_LOCK, self.locks);
        let _ = set_int(self.fd, SOL_TCP, TCP_NOTSENT_LOWAT, self.unsent_low_water);
    }

    /// Forcing is refused in a user namespace. Asking is limited by `wmem_max` and `rmem_max`.
    fn resize(&self, [force, ask]: [c_int; 2], size: c_int) {
        let set = |name| set_int(self.fd, SOL_SOCKET, name, size / 2);
        let _ = set(force).or_else(|_| set(ask));
    }

    /// A low-water mark grows a buffer that is not fixed, as far as `tcp_rmem` allows.
    fn stretch_receive_buffer(&self, size: c_int) {
        let low_water = kernel::int_option(self.fd, SOL_SOCKET, SO_RCVLOWAT);
        for (name, value) in [
            (SO_BUF_LOCK, SEND_LOCK),
            (SO_RCVLOWAT, size / 2),
            (SO_RCVLOWAT, low_water),
        ] {
            let _ = set_int(self.fd, SOL_SOCKET, name, value);
        }
    }
}

impl Drop for EnlargedBuffers {
    fn drop(&mut self) {
        self.resize([SO_SNDBUFFORCE, SO_SNDBUF], self.send);
        self.resize([SO_RCVBUFFORCE, SO_RCVBUF], self.receive);
        self.restore_all_but_sizes();
    }
}

/// Until the kernel has seen an ACK, it queues each segment in a buffer of its own.
fn with_overhead(bytes: usize) -> c_int {
    let slack = if bytes == 0 { 0 } else { 8 << 10 };
    (2 * bytes + slack).try_into().unwrap_or(c_int::MAX)
}
