//! Gives a restored socket a round-trip time, without which its first retransmission would take three
//! seconds. No option sets one, so the socket starts one byte early and gets that byte acknowledged.
//! The peer has acknowledged it already, and takes it for a keep-alive if it ever sees it.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{SOL_TCP, TCP_TIMESTAMP};
use rustix::io::Errno;
use sidewire_stack::{FinState, Snapshot};
use sidewire_sys::{filter, kernel};

use crate::mode::{Mode, Queue, Windows, push, select_queue, set_mode};
use crate::stamps::queue;

/// On a longer path, the time through loopback would mislead the congestion control.
const SHORT_PATH: Duration = Duration::from_millis(2);

/// Without timestamps the kernel times only a byte that really leaves, which must not happen `quietly`.
pub(crate) fn can_be_shown(snapshot: &Snapshot, quietly: bool) -> bool {
    let may_send = !snapshot.aborted && snapshot.fin != FinState::Acknowledged;
    let can_time = snapshot.timestamp.is_some() || !quietly;
    may_send && can_time && !snapshot.rtt.is_zero() && snapshot.urgent.is_none()
}

/// The peer's answer then gives the time. Should that not come, the caller owes the socket
/// [`Snapshot::answering_packet`], or the kernel would give up for a byte that nobody wrote.
pub fn is_left_to_peer(snapshot: &Snapshot, quietly: bool) -> bool {
    can_be_shown(snapshot, quietly) && is_peer_to_answer(snapshot)
}

/// A FIN that is replayed acknowledges the byte anyway.
fn is_peer_to_answer(snapshot: &Snapshot) -> bool {
    snapshot.timestamp.is_none() && snapshot.shortest_rtt >= SHORT_PATH && !snapshot.fin_received
}

/// For a socket in repair mode that was connected one byte early, and has nothing else to send yet.
pub(crate) fn show(
    fd: RawFd,
    snapshot: &Snapshot,
    windows: Windows,
    inject: &mut dyn FnMut(&[u8]),
) -> Result<(), Errno> {
    Windows { send: 1, ..windows }.set(fd)?;
    if snapshot.timestamp.is_some() {
        select_queue(fd, Queue::Send)?;
        queue(fd, &[0], 0)?;
    } else {
        select_queue(fd, Queue::Neither)?;
        set_mode(fd, Mode::OffSilently)?;
        queue(fd, &[0], 0)?;
        push(fd);
        set_mode(fd, Mode::On)?;
    }
    if is_peer_to_answer(snapshot) {
        return Ok(());
    }
    let clock = kernel::int_option(fd, SOL_TCP, TCP_TIMESTAMP).cast_unsigned();
    let echo = clock.wrapping_sub(snapshot.rtt.as_millis() as u32);
    filter::detach(fd);
    inject(&snapshot.acknowledging_packet(echo));
    Ok(())
}
