//! Reads a connection out of a kernel socket, and leaves that *frozen*: still connected, so that the
//! kernel resets no late segment, but in repair mode and behind a filter that drops everything.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use libc::{
    FIONREAD, MSG_DONTWAIT, MSG_PEEK, POLLPRI, POLLRDHUP, SO_OOBINLINE, SOL_SOCKET, SOL_TCP,
    TCP_MAXSEG, TCP_QUEUE_SEQ, TCP_QUICKACK, TCP_REPAIR, TCP_TIMESTAMP, TIOCOUTQ, c_int,
};
use rustix::io::Errno;
use sidewire_stack::{FinState, Snapshot, TcpState};
use sidewire_sys::address::{Family, Name};
use sidewire_sys::kernel::{self, set_int_option as set_int};
use sidewire_sys::{filter, syscall};

use crate::clock;
use crate::info::Info;
use crate::mode::{
    Mode, Queue, Windows, bind_by_force, disconnect_silently, push, select_queue, set_mode, thaw,
};

/// A queue of this length fits the buffers that every connection has.
pub const SHORT_QUEUE: usize = 4096;
/// The most memory that a byte of a longer one comes to take, in the snapshot and in the stack.
const BYTE_COST: usize = 8;

/// Dropping this lets the connection carry on in the kernel.
#[derive(Debug)]
pub struct Frozen {
    fd: RawFd,
    /// As they were before they were closed.
    windows: Option<Windows>,
}

/// Takes the snapshot of an established connection between `ends`, of which `earlier` was read
/// since the program last wrote to it. After an error the socket is as it was. `ENOMEM` means that
/// `has_room` has refused the bytes for its queues.
pub fn freeze(
    fd: RawFd,
    ends: (SocketAddr, SocketAddr),
    earlier: &Info,
    has_room: fn(usize) -> bool,
) -> Result<(Frozen, Snapshot), Errno> {
    drop_all_segments(fd)?;
    let mut frozen = Frozen { fd, windows: None };
    if earlier.has_received() {
        // A delayed acknowledgment would leave later, with numbers that are stale by then.
        set_int(fd, SOL_TCP, TCP_QUICKACK, 1)?;
    }
    set_mode(fd, Mode::On)?;
    let windows = *frozen.windows.insert(Windows::get(fd)?);
    close_windows(fd, windows)?;
    let snapshot = read(fd, ends, windows, earlier.has_outgoing(), has_room)?;
    // With no queue chosen, a read or write that we do not see fails.
    select_queue(fd, Queue::Neither)?;
    Ok((frozen, snapshot))
}

impl Frozen {
    /// Leaves the socket frozen until it is thawed, restored or closed. Closing it is silent.
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Frozen {
    /// Leaving repair mode sends a probe, which reopens the window.
    fn drop(&mut self) {
        let _ = select_queue(self.fd, Queue::Neither);
        let _ = self.windows.map(|windows| windows.set(self.fd));
        filter::detach(self.fd);
        let _ = set_mode(self.fd, Mode::Off);
        push(self.fd);
    }
}

/// Makes a socket, frozen or unconnected, a frozen one with nothing in its queues. After an error
/// it is unconnected.
pub fn freeze_empty(
    fd: RawFd,
    family: Family,
    local: SocketAddr,
    remote: SocketAddr,
) -> Result<(), Errno> {
    if kernel::peer_address(fd).is_some() {
        disconnect_silently(fd);
    }
    drop_all_segments(fd)
        .and_then(|()| bind_by_force(fd, Name::new(family, local)))
        .and_then(|()| kernel::connect(fd, Name::new(family, remote).as_bytes()))
        .inspect_err(|_| thaw(fd))
}

/// A listener that drops the segments for `local` which match no connection. Without it the kernel
/// would reset them, and a frozen socket is unconnected for a moment while it is restored.
pub fn cover(local: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = Family::of(local.ip());
    let socket = kernel::own_socket(family.raw(), libc::SOCK_STREAM, 0)?;
    let fd = socket.as_raw_fd();
    drop_all_segments(fd)?;
    // In repair mode it may have the port, whoever else holds it.
    set_int(fd, SOL_TCP, TCP_REPAIR, Mode::On as c_int)?;
    kernel::bind(fd, Name::new(family, local).as_bytes())?;
    kernel::listen(fd, 0).map(|()| socket)
}

/// Segments that came before our flow rule may still be on their way up through the kernel. Were
/// their data taken and acknowledged after the snapshot, nobody would ever send it again.
fn drop_all_segments(fd: RawFd) -> Result<(), Errno> {
    filter::attach(fd, &[filter::DISCARD])
}

/// Once the urgent byte has been read, its mark shows only in how the unread bytes are counted.
fn has_urgent_data(fd: RawFd) -> Result<bool, Errno> {
    let inline = kernel::int_option(fd, SOL_SOCKET, SO_OOBINLINE);
    set_int(fd, SOL_SOCKET, SO_OOBINLINE, 1)?;
    let all = count(fd, FIONREAD);
    set_int(fd, SOL_SOCKET, SO_OOBINLINE, inline)?;
    Ok(count(fd, FIONREAD)? < all?)
}

fn read(
    fd: RawFd,
    (local, remote): (SocketAddr, SocketAddr),
    windows: Windows,
    has_outgoing: bool,
    has_room: fn(usize) -> bool,
) -> Result<Snapshot, Errno> {
    let (outgoing, outgoing_end) =
        read_queue(fd, Queue::Send, has_outgoing.then_some(TIOCOUTQ), has_room)?;
    let (unread, unread_end) = read_queue(fd, Queue::Receive, Some(FIONREAD), has_room)?;
    let (info, events) = (Info::get(fd), kernel::readiness(fd, POLLRDHUP | POLLPRI));
    if !info.is(TcpState::Established) {
        return Err(Errno::NOTCONN);
    } else if events & POLLPRI != 0 || info.has_received() && has_urgent_data(fd)? {
        return Err(Errno::OPNOTSUPP);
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
        owes_ack: info.has_received() || !unread.is_empty() || has_outgoing,
        local,
        remote,
        taken_at: clock::now(),
        outgoing_start: outgoing_end.wrapping_sub(outgoing.len() as u32),
        sent: outgoing.len().saturating_sub(info.unsent()),
        outgoing,
        fin: FinState::Unwritten,
        unread_start: unread_end.wrapping_sub(unread.len() as u32),
        unread,
        urgent: None,
        fin_received: false,
        closed_last: false,
        receive_shut: events & POLLRDHUP != 0,
        aborted: false,
        error: None,
        mss: kernel::int_option(fd, SOL_TCP, TCP_MAXSEG) as u16,
        sack: info.has_sack(),
        window_scale: info.window_scale(),
        timestamp: info.has_timestamps().then_some(timestamp),
        peer_timestamp: 0,
        send_window: windows.send,
        max_send_window: windows.max_send,
        receive_window: promised.cast_signed().max(0).cast_unsigned(),
        rtt: info.rtt(),
        shortest_rtt: info.rtt(),
        silence: info.silence(),
        waited: info.waited(),
    })
}

/// A closed receive window refuses a segment that another processor had already taken past the
/// filter. A closed send window keeps the kernel from sending what the snapshot has as unsent.
fn close_windows(fd: RawFd, windows: Windows) -> Result<(), Errno> {
    let closed = Windows {
        receive: 0,
        send: 0,
        send_updated_by: windows.receive_start,
        ..windows
    };
    closed.set(fd)
}

/// A queue's bytes, and the sequence number after them. `EAGAIN` if the queue would not keep still,
/// though only a segment that was already past the filter can move it. `request` asks for its
/// length, unless it is known to be empty.
fn read_queue(
    fd: RawFd,
    queue: Queue,
    request: Option<libc::Ioctl>,
    has_room: fn(usize) -> bool,
) -> Result<(Vec<u8>, u32), Errno> {
    select_queue(fd, queue)?;
    match try_reading_queue(fd, queue, request, has_room) {
        Err(Errno::AGAIN) => try_reading_queue(fd, queue, request, has_room),
        read => read,
    }
}

fn try_reading_queue(
    fd: RawFd,
    queue: Queue,
    request: Option<libc::Ioctl>,
    has_room: fn(usize) -> bool,
) -> Result<(Vec<u8>, u32), Errno> {
    /// The send queue is shown in whole buffers, the first of which may be partly acknowledged.
    const ACKNOWLEDGED_PART: usize = 64 << 10;
    let end = || kernel::int_option(fd, SOL_TCP, TCP_QUEUE_SEQ).cast_unsigned();
    let (before, length) = (end(), request.map_or(Ok(0), |it| count(fd, it))?);
    let mut bytes = match (length, queue) {
        (0, _) => return Ok((Vec::new(), before)),
        _ if length > SHORT_QUEUE && !has_room(length * BYTE_COST) => {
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
    let flags = MSG_PEEK | MSG_DONTWAIT;
    // SAFETY: the kernel writes at most `room` bytes.
    let length = unsafe { syscall!(SYS_recvfrom, fd, bytes.as_mut_ptr(), room, flags) }?;
    bytes.truncate(length);
    Ok(bytes)
}

fn count(fd: RawFd, request: libc::Ioctl) -> Result<usize, Errno> {
    let mut count: c_int = 0;
    // SAFETY: each request that is passed here writes one integer.
    unsafe { syscall!(SYS_ioctl, fd, request, &raw mut count) }?;
    Ok(count as usize)
}
