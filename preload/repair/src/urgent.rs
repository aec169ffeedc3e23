//! Gives a restored connection the mark of its urgent data. Repair mode has no call for that, so
//! the peer's segment is replayed at its place among the unread bytes.

use std::os::fd::RawFd;

use libc::{MSG_OOB, MSG_TRUNC, SO_OOBINLINE, SOL_SOCKET, SOL_TCP, TCP_QUEUE_SEQ, TCP_QUICKACK};
use rustix::io::Errno;
use sidewire_stack::{Snapshot, Urgent, UrgentByte};
use sidewire_sys::kernel::{self, set_int_option as set_int};
use sidewire_sys::{Owner, filter, syscall};

use crate::mode::Windows;

/// The socket is in repair mode with its receive queue chosen, which has the bytes before the mark.
pub(crate) fn replay(
    fd: RawFd,
    snapshot: &Snapshot,
    urgent: Urgent,
    inject: &mut dyn FnMut(&[u8]),
) -> Result<(), Errno> {
    let [_, byte, after] = snapshot.unread_around_mark();
    let end = snapshot.unread_end().wrapping_sub(after.len() as u32);
    let start = end.wrapping_sub(byte.len() as u32);
    let windows = Windows {
        send_updated_by: start,
        send: 0,
        max_send: snapshot.max_send_window,
        receive: byte.len() as u32,
        receive_start: start,
    };
    windows.set(fd)?;
    // An acknowledgment now would be stale, and a peer that has gone would answer with a reset.
    set_int(fd, SOL_TCP, TCP_QUICKACK, 0)?;
    filter::detach(fd);
    Owner::spare(fd, || inject(&snapshot.urgent_packet()));
    // The firewall may have dropped it.
    if kernel::int_option(fd, SOL_TCP, TCP_QUEUE_SEQ).cast_unsigned() != end {
        return Err(Errno::NETUNREACH);
    }
    if urgent.byte == UrgentByte::Read {
        let inline = kernel::int_option(fd, SOL_SOCKET, SO_OOBINLINE);
        set_int(fd, SOL_SOCKET, SO_OOBINLINE, 0)?;
        // SAFETY: with no room, the kernel writes nothing.
        let _ = unsafe { syscall!(SYS_recvfrom, fd, 0, 0, MSG_OOB | MSG_TRUNC) };
        set_int(fd, SOL_SOCKET, SO_OOBINLINE, inline)?;
    }
    Ok(())
}
