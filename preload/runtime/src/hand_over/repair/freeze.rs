//! Reads a connection out of a kernel socket.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{
    BPF_RET, FIONREAD, MSG_DONTWAIT, MSG_PEEK, POLLPRI, POLLRDHUP, SO_ATTACH_FILTER,
    SO_DETACH_FILTER, SO_ERROR, SO_OOBINLINE, SO_REUSEADDR, SOL_SOCKET, SOL_TCP, TCP_INFO,
    TCP_MAXSEG, TCP_QUEUE_SEQ, TCP_REPAIR, TCP_TIMESTAMP, TCP_ULP, TIOCOUTQ, c_int, sock_filter,
};
use rustix::io::Errno;
use sidewire_stack::{FinState, Snapshot, TcpState};

use super::{Mode, Queue, Windows, choose, disconnect, set_int};
use crate::address::Name;
use crate::kernel::{self, syscall};
use crate::{clock, heap};

const SIOCOUTQNSD: libc::Ioctl = 0x894b;
/// The bits of `tcpi_options`.
const TIMESTAMPS: u8 = 1;
const SACK: u8 = 2;
const WINDOW_SCALE: u8 = 4;
const ECN: u8 = 8;
const MICROSECOND_TIMESTAMPS: u8 = 64;
/// A queue of this length fits the buffers that every connection has.
const SHORT_QUEUE: usize = 4096;
/// The most memory that a byte of a longer one comes to take, in the snapshot and in the stack.
const BYTE_COST: usize = 8;

/// The start of `struct tcp_info`.
struct Info([u8; 72]);

impl Info {
    fn get(fd: RawFd) -> Self {
        Self(kernel::option_bytes(fd, SOL_TCP, TCP_INFO))
    }

    fn is_established(&self) -> bool {
        self.0[0] == TcpState::Established as u8
    }

    fn has(&self, options: u8) -> bool {
        self.0[5] & options != 0
    }

    fn window_scale(&self) -> Option<(u8, u8)> {
        self.has(WINDOW_SCALE)
            .then_some((self.0[6] & 0xf, self.0[6] >> 4))
    }

    fn rtt(&self) -> Duration {
        let [.., a, b, c, d] = self.0;
        Duration::from_micros(u32::from_ne_bytes([a, b, c, d]).into())
    }
}

/// A socket in repair mode that hears nothing. Dropping this lets it carry on in the kernel.
#[derive(Debug)]
pub(crate) struct Frozen {
    fd: RawFd,
    /// `SO_REUSEADDR`, which each change of mode overwrites.
    reuse: c_int,
}

/// Takes the snapshot of an established connection. After an error the socket is as it was.
/// `ENOMEM` means that the memory limit has no room for its queues.
pub(crate) fn freeze(fd: RawFd) -> Result<(Frozen, Snapshot), Errno> {
    check_portable(fd)?;
    deafen(fd)?;
    let reuse = kernel::int_option(fd, SOL_SOCKET, SO_REUSEADDR);
    let frozen = Frozen { fd, reuse };
    if has_urgent_data(fd)? {
        return Err(Errno::OPNOTSUPP);
    }
    set_int(fd, SOL_TCP, TCP_REPAIR, Mode::On as c_int)?;
    Ok((frozen, read(fd)?))
}

impl Frozen {
    /// Disconnects the socket without a word to its peer. The kernel lets go of its port too,
    /// unless that is given to be `held`.
    pub(crate) fn vacate(self, held: Option<Name>) {
        disconnect(self.fd);
        kernel::int_option(self.fd, SOL_SOCKET, SO_ERROR);
        if let Some(local) = held {
            let _ = kernel::bind(self.fd, local.as_bytes());
        }
    }
}

impl Drop for Frozen {
    /// If the socket is still connected, this sends a probe, which reopens its window.
    fn drop(&mut self) {
        let _ = set_int(self.fd, SOL_SOCKET, SO_DETACH_FILTER, 0);
        let _ = set_int(self.fd, SOL_TCP, TCP_REPAIR, Mode::Off as c_int);
        let _ = set_int(self.fd, SOL_SOCKET, SO_REUSEADDR, self.reuse);
    }
}

/// Segments that came before our flow rule may still be on their way up through the kernel. Were
/// their data taken and acknowledged after the snapshot, nobody would ever send it again.
fn deafen(fd: RawFd) -> Result<(), Errno> {
    let drop_all = sock_filter {
        code: BPF_RET as u16,
        jt: 0,
        jf: 0,
        k: 0,
    };
    // `struct sock_fprog`
    let program = [1, (&raw const drop_all).expose_provenance()].map(usize::to_ne_bytes);
    kernel::set_option(fd, SOL_SOCKET, SO_ATTACH_FILTER, program.as_flattened())
}

fn check_portable(fd: RawFd) -> Result<(), Errno> {
    let info = Info::get(fd);
    if !info.is_established() {
        return Err(Errno::NOTCONN);
    }
    let has_upper_layer = kernel::option_bytes(fd, SOL_TCP, TCP_ULP) != [0];
    match info.has(ECN | MICROSECOND_TIMESTAMPS) || has_upper_layer {
        true => Err(Errno::OPNOTSUPP),
        false => Ok(()),
    }
}

/// Once the urgent byte has been read, its mark shows only in how the unread bytes are counted.
fn has_urgent_data(fd: RawFd) -> Result<bool, Errno> {
    let inline = kernel::int_option(fd, SOL_SOCKET, SO_OOBINLINE);
    set_int(fd, SOL_SOCKET, SO_OOBINLINE, 1)?;
    let all = count(fd, FIONREAD);
    set_int(fd, SOL_SOCKET, SO_OOBINLINE, inline)?;
    Ok(count(fd, FIONREAD)? < all? || kernel::readiness(fd, POLLPRI) & POLLPRI != 0)
}

fn read(fd: RawFd) -> Result<Snapshot, Errno> {
    let windows = close_window(fd)?;
    let (outgoing, outgoing_end) = read_queue(fd, Queue::Send, TIOCOUTQ)?;
    let (unread, unread_end) = read_queue(fd, Queue::Receive, FIONREAD)?;
    let unsent = count(fd, SIOCOUTQNSD)?;
    let info = Info::get(fd);
    if !info.is_established() {
        return Err(Errno::NOTCONN);
    }
    let promised = windows
        .receive_start
        .wrapping_add(windows.receive)
        .wrapping_sub(unread_end);
    // The kernel clears the clock's lowest bit, and ours must not fall behind it.
    let timestamp = kernel::int_option(fd, SOL_TCP, TCP_TIMESTAMP)
        .cast_unsigned()
        .wrapping_add(2);
    Ok(Snapshot {
        local: kernel::local_address(fd)?,
        remote: kernel::peer_address(fd).ok_or(Errno::NOTCONN)?,
        taken_at: clock::now(),
        outgoing_start: outgoing_end.wrapping_sub(outgoing.len() as u32),
        sent: outgoing.len().saturating_sub(unsent),
        outgoing,
        fin: FinState::Unwritten,
        unread_start: unread_end.wrapping_sub(unread.len() as u32),
        unread,
        fin_received: false,
        receive_shut: kernel::readiness(fd, POLLRDHUP) & POLLRDHUP != 0,
        aborted: false,
        error: None,
        mss: kernel::int_option(fd, SOL_TCP, TCP_MAXSEG) as u16,
        sack: info.has(SACK),
        window_scale: info.window_scale(),
        timestamp: info.has(TIMESTAMPS).then_some(timestamp),
        send_window: windows.send,
        max_send_window: windows.max_send,
        receive_window: promised.cast_signed().max(0).cast_unsigned(),
        rtt: info.rtt(),
    })
}

/// Refuses the data of a segment that another processor had already taken past the filter. That
/// does for one segment only, since the kernel's answer opens the window again. Returns the
/// windows as they were.
fn close_window(fd: RawFd) -> Result<Windows, Errno> {
    let windows = Windows::get(fd)?;
    let closed = Windows {
        receive: 0,
        send_updated_by: windows.receive_start,
        ..windows
    };
    closed.set(fd).map(|()| windows)
}

/// A queue's bytes, and the sequence number after them. `EAGAIN` if the queue would not keep still,
/// though only a segment that was already past the filter can move it.
fn read_queue(fd: RawFd, queue: Queue, request: libc::Ioctl) -> Result<(Vec<u8>, u32), Errno> {
    choose(fd, queue)?;
    match try_reading_queue(fd, queue, request) {
        Err(Errno::AGAIN) => try_reading_queue(fd, queue, request),
        read => read,
    }
}

fn try_reading_queue(
    fd: RawFd,
    queue: Queue,
    request: libc::Ioctl,
) -> Result<(Vec<u8>, u32), Errno> {
    /// The send queue is shown in whole buffers, the first of which may be partly acknowledged.
    const ACKNOWLEDGED_PART: usize = 64 << 10;
    let end = || kernel::int_option(fd, SOL_TCP, TCP_QUEUE_SEQ).cast_unsigned();
    let (before, length) = (end(), count(fd, request)?);
    let mut bytes = match (length, queue) {
        (0, _) => return Ok((Vec::new(), before)),
        _ if length > SHORT_QUEUE && !heap::has_room(length * BYTE_COST) => {
            return Err(Errno::NOMEM);
        }
        (_, Queue::Send) => peek(fd, length + ACKNOWLEDGED_PART)?,
        _ => peek(fd, length)?,
    };
    let surplus = bytes.len().checked_sub(length).filter(|_| end() == before);
    bytes.drain(..surplus.ok_or(Errno::AGAIN)?);
    Ok((bytes, before))
}

fn peek(fd: RawFd, room: usize) -> Result<Vec<u8>, Errno> {
    let mut bytes = vec![0; room];
    // SAFETY: the kernel writes at most `room` bytes.
    let length = unsafe {
        syscall!(
            SYS_recvfrom,
            fd,
            bytes.as_mut_ptr(),
            room,
            MSG_PEEK | MSG_DONTWAIT
        )
    }?;
    bytes.truncate(length);
    Ok(bytes)
}

fn count(fd: RawFd, request: libc::Ioctl) -> Result<usize, Errno> {
    let mut count: c_int = 0;
    // SAFETY: each request that is passed here writes one integer.
    unsafe { syscall!(SYS_ioctl, fd, request, &raw mut count) }?;
    Ok(count as usize)
}
