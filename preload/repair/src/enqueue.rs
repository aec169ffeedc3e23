//! Puts an established connection into a kernel listener's queue.
//!
//! Only a handshake gets a connection there, so the peer's half of it is replayed through
//! loopback. The listener must answer with the sequence number that we once chose, and there is
//! one way to tell it which: a SYN that reopens a connection in TIME-WAIT is answered a fixed
//! distance past that connection's end (RFC 1122, section 4.2.2.13).
//!
//! The kernel's timestamp clock cannot be chosen, and the peer would drop segments from one that
//! is behind ours. So the connection goes on without timestamps.

use std::os::fd::{AsRawFd, RawFd};

use libc::{SO_RCVBUF, SOL_SOCKET, SOL_TCP, TCP_DEFER_ACCEPT, TCP_INFO, TCP_WINDOW_CLAMP, c_int};
use rustix::io::Errno;
use sidewire_stack::{FinState, Snapshot};
use sidewire_sys::address::Family;
use sidewire_sys::filter::{self, DISCARD, KEEP, LOOPBACK, ancillary, only_if};
use sidewire_sys::kernel::{self, set_int_option as set_int};

use crate::buffers::EnlargedBuffers;
use crate::restore;
use crate::stamps::Stamps;
use crate::tuning::LARGEST_WINDOW;

/// From the sequence number after a connection's FIN to the SYN of the next, on Linux.
const REOPENING_GAP: u32 = 65_537;
/// Well inside the window that the kernel opens with. With its overhead, it just fits 8 KiB.
const LONGEST_SEGMENT: usize = 7 << 10;

/// A listener's `tcp_info` has these as `tcpi_unacked` and `tcpi_sacked`.
pub struct AcceptQueue {
    pub length: c_int,
    pub backlog: c_int,
}

impl AcceptQueue {
    pub fn of(listener: RawFd) -> Self {
        let [.., a, b, c, d, e, f, g, h] = kernel::option_bytes::<32>(listener, SOL_TCP, TCP_INFO);
        Self {
            length: c_int::from_ne_bytes([a, b, c, d]),
            backlog: c_int::from_ne_bytes([e, f, g, h]),
        }
    }
}

/// Makes `listener` give out the connection of `snapshot`, even from a full queue. Nothing has
/// been written to it, and its packets do not reach the kernel yet. `inject` is as for [`restore`].
pub fn enqueue(
    listener: RawFd,
    snapshot: &Snapshot,
    inject: &mut dyn FnMut(&[u8]),
) -> Result<(), Errno> {
    match prepare_to_enqueue(snapshot, inject) {
        // It has been prepared already.
        Ok(()) | Err(Errno::ADDRNOTAVAIL) => {}
        failure => return failure,
    }
    let queue = AcceptQueue::of(listener);
    let deferral = kernel::int_option(listener, SOL_TCP, TCP_DEFER_ACCEPT);
    kernel::listen(listener, queue.backlog.max(queue.length))?;
    let _ = set_int(listener, SOL_TCP, TCP_DEFER_ACCEPT, 0);
    let replayed = replay(listener, snapshot, inject);
    let _ = set_int(listener, SOL_TCP, TCP_DEFER_ACCEPT, deferral);
    let _ = kernel::listen(listener, queue.backlog);
    match AcceptQueue::of(listener).length > queue.length {
        true => replayed,
        false => replayed.and(Err(Errno::CONNREFUSED)),
    }
}

/// A closed connection between the same ports, whose successor would start where this one did.
fn predecessor(snapshot: &Snapshot) -> Snapshot {
    let fin_before = |first_byte: u32| first_byte.wrapping_sub(REOPENING_GAP + 2);
    Snapshot {
        outgoing: Vec::new(),
        outgoing_start: fin_before(snapshot.outgoing_start),
        fin: FinState::Acknowledged,
        unread: Vec::new(),
        unread_start: fin_before(snapshot.unread_start),
        urgent: None,
        fin_received: true,
        closed_last: false,
        aborted: false,
        timestamp: None,
        ..*snapshot
    }
}

/// Leaves the predecessor in TIME-WAIT, where it also absorbs any of the peer's segments that get
/// past our flow rule. The listener would reset those, so call this early. It may fail until the
/// connections ahead in the queue have moved, and [`enqueue`] tries again.
pub fn prepare_to_enqueue(snapshot: &Snapshot, inject: &mut dyn FnMut(&[u8])) -> Result<(), Errno> {
    let (closed, family) = (predecessor(snapshot), Family::of(snapshot.local.ip()));
    let socket = kernel::own_socket(family.raw(), libc::SOCK_STREAM, 0)?;
    let fd = socket.as_raw_fd();
    restore(fd, family, &closed, &Stamps::default(), true, inject)
}

/// The connection gets a copy of the listener's settings when the handshake ends.
fn replay(
    listener: RawFd,
    snapshot: &Snapshot,
    inject: &mut dyn FnMut(&[u8]),
) -> Result<(), Errno> {
    let shift = snapshot.window_scale.map_or(0, |(_, ours)| ours);
    let buffer = || kernel::int_option(listener, SOL_SOCKET, SO_RCVBUF) as usize;
    let segment = LONGEST_SEGMENT.min(buffer() / 4);
    let buffers = EnlargedBuffers::new(listener, snapshot.unread.len());
    // The kernel would drop bytes that the peer will never send again, and not tell us.
    if buffer() < snapshot.unread.len() / 4 * 5 {
        return Err(Errno::NOBUFS);
    }
    // The SYN ends the TIME-WAIT a moment before its request exists, and the listener would reset a
    // segment of the peer's that came just then. The connection must not inherit the filter.
    let looped = only_if(ancillary(libc::SKF_AD_IFINDEX), LOOPBACK, vec![KEEP]);
    let _ = filter::attach(listener, &[looped, vec![DISCARD]].concat());
    let answered = answering_with_shift(listener, shift, || inject(&snapshot.opening_packet()));
    filter::detach(listener);
    answered?;
    buffers.restore_all_but_sizes();
    let packets = snapshot.delivering_packets(segment);
    packets
        .chain(snapshot.closing_packets())
        .for_each(|packet| inject(&packet));
    Ok(())
}

/// Linux offers the least window shift that reaches the clamp, or the largest window that it may
/// offer. With any shift but ours the peer would misread every window, so then nothing is answered.
/// A listener's clamp cannot be unset, so it is left where it limits nothing.
fn answering_with_shift(listener: RawFd, shift: u8, answer: impl FnOnce()) -> Result<(), Errno> {
    let least_window = if shift == 0 { 0 } else { 0x8000 << shift };
    let _buffers = EnlargedBuffers::for_window(listener, least_window).ok_or(Errno::NOBUFS)?;
    set_int(listener, SOL_TCP, TCP_WINDOW_CLAMP, 0xffff << shift)?;
    answer();
    let _ = set_int(listener, SOL_TCP, TCP_WINDOW_CLAMP, LARGEST_WINDOW);
    Ok(())
}
