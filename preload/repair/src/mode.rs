//! A socket's repair mode, and what can be read and set in it.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::{
    SO_ERROR, SO_REUSEADDR, SOL_SOCKET, SOL_TCP, TCP_CORK, TCP_REPAIR, TCP_REPAIR_QUEUE,
    TCP_REPAIR_WINDOW, c_int,
};
use rustix::io::Errno;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::filter;
use sidewire_sys::kernel::{self, set_int_option as set_int};

/// The values of `TCP_REPAIR`.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    On = 1,
    /// Leaving sends a window probe, which also carries our ACK and window.
    Off = 0,
    OffSilently = -1,
}

/// Which queue `send`, `recv` and `TCP_QUEUE_SEQ` mean in repair mode.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    Neither = 0,
    Receive = 1,
    /// While this is chosen, the kernel counts data as sent without sending it.
    Send = 2,
}

/// `struct tcp_repair_window`
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    pub(crate) send_updated_by: u32,
    pub(crate) send: u32,
    pub(crate) max_send: u32,
    pub(crate) receive: u32,
    pub(crate) receive_start: u32,
}

impl Windows {
    pub(crate) fn get(fd: RawFd) -> Result<Self, Errno> {
        let mut words = [[0; 4]; 5];
        kernel::option(fd, SOL_TCP, TCP_REPAIR_WINDOW, words.as_flattened_mut())?;
        let [send_updated_by, send, max_send, receive, receive_start] =
            words.map(u32::from_ne_bytes);
        Ok(Self {
            send_updated_by,
            send,
            max_send,
            receive,
            receive_start,
        })
    }

    pub(crate) fn set(self, fd: RawFd) -> Result<(), Errno> {
        let max_send = self.max_send.max(self.send);
        let words = [
            self.send_updated_by,
            self.send,
            max_send,
            self.receive,
            self.receive_start,
        ];
        let bytes = words.map(u32::to_ne_bytes);
        kernel::set_option(fd, SOL_TCP, TCP_REPAIR_WINDOW, bytes.as_flattened())
    }
}

pub(crate) fn select_queue(fd: RawFd, queue: Queue) -> Result<(), Errno> {
    set_int(fd, SOL_TCP, TCP_REPAIR_QUEUE, queue as c_int)
}

/// Changing the mode overwrites `SO_REUSEADDR`, so this puts it back.
pub(crate) fn set_mode(fd: RawFd, mode: Mode) -> Result<(), Errno> {
    let reuse = kernel::int_option(fd, SOL_SOCKET, SO_REUSEADDR);
    set_int(fd, SOL_TCP, TCP_REPAIR, mode as c_int)?;
    set_int(fd, SOL_SOCKET, SO_REUSEADDR, reuse)
}

/// Enters repair mode, and binds a port whoever else holds it. That works only while the socket
/// has the value of `SO_REUSEADDR` that the mode gives it.
pub(crate) fn bind_by_force(fd: RawFd, local: Name) -> Result<(), Errno> {
    let reuse = kernel::int_option(fd, SOL_SOCKET, SO_REUSEADDR);
    set_int(fd, SOL_TCP, TCP_REPAIR, Mode::On as c_int)?;
    let bound = kernel::bind(fd, local.as_bytes());
    set_int(fd, SOL_SOCKET, SO_REUSEADDR, reuse)?;
    match bound {
        // It has a port already.
        Err(Errno::INVAL) => Ok(()),
        bound => bound,
    }
}

/// Binds a connection's placeholder to its port, so that the kernel knows that to be in use.
pub fn hold_port(fd: RawFd, family: Family, local: SocketAddr) {
    let _ = bind_by_force(fd, Name::new(family, local));
    let _ = set_mode(fd, Mode::OffSilently);
}

/// Disconnects a socket without a word to its peer, and leaves it with no error pending.
pub(crate) fn disconnect_silently(fd: RawFd) {
    // Outside repair mode, disconnecting would reset the peer.
    if set_mode(fd, Mode::On).is_ok() {
        let _ = kernel::disconnect(fd);
        let _ = set_mode(fd, Mode::OffSilently);
        kernel::int_option(fd, SOL_SOCKET, SO_ERROR);
    }
}

/// Makes a frozen socket an unconnected one, without a word to its peer.
pub fn thaw(fd: RawFd) {
    disconnect_silently(fd);
    filter::detach(fd);
}

/// For a socket whose accelerating process may have been killed. A listener or a UDP socket then gets
/// its traffic again, and a frozen socket becomes unconnected.
pub fn release_abandoned(fd: RawFd) {
    if filter::is_ours(fd) {
        match kernel::int_option(fd, SOL_TCP, TCP_REPAIR) {
            0 => filter::detach(fd),
            _ => thaw(fd),
        }
    }
}

/// Sends what the window allows. Clearing `TCP_CORK` does that, even if it was not set.
pub(crate) fn push(fd: RawFd) {
    let cork = kernel::int_option(fd, SOL_TCP, TCP_CORK);
    let _ = set_int(fd, SOL_TCP, TCP_CORK, 0).and_then(|()| set_int(fd, SOL_TCP, TCP_CORK, cork));
}
