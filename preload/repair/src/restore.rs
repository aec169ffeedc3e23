//! Writes a connection into a kernel socket.

use std::os::fd::RawFd;

use libc::{
    SHUT_RD, SHUT_WR, SO_ERROR, SOL_SOCKET, SOL_TCP, TCP_MAXSEG, TCP_QUEUE_SEQ, TCP_REPAIR_OPTIONS,
    TCP_TIMESTAMP, c_int,
};
use rustix::io::Errno;
use sidewire_stack::{FinState, Snapshot, TcpState};
use sidewire_sys::address::{Family, Name};
use sidewire_sys::kernel::{self, set_int_option as set_int};
use sidewire_sys::syscall;

use crate::buffers::{EnlargedBuffers, LARGEST_SEGMENT};
use crate::info::Info;
use crate::mode::{
    Mode, Queue, Windows, bind_by_force, disconnect_silently, push, select_queue, set_mode, thaw,
};
use crate::stamps::{Numbering, Stamps, queue};
use crate::{clock, round_trip};

/// Makes a frozen or unconnected socket the connection of `snapshot`, whose packets do not reach
/// the kernel yet. `inject` must have the kernel receive an IP packet before it returns. Unless
/// `quietly`, the socket tells the peer its window.
///
/// After an error nothing has been sent, and the socket is unconnected again. `ENOBUFS` means that
/// the host's limits on socket buffers are too low for the queues.
pub fn restore(
    fd: RawFd,
    family: Family,
    snapshot: &Snapshot,
    stamps: &Stamps,
    quietly: bool,
    inject: &mut dyn FnMut(&[u8]),
) -> Result<(), Errno> {
    let is_frozen = kernel::peer_address(fd).is_some();
    if is_frozen {
        disconnect_silently(fd);
    }
    let promised = snapshot.receive_window as usize;
    let mut buffers = EnlargedBuffers::expecting(fd, snapshot.unread.len(), promised);
    let is_timed = round_trip::can_be_shown(snapshot, quietly);
    let start = snapshot.outgoing_start.wrapping_sub(is_timed.into());
    let number = |it| start_numbering(fd, family, snapshot, it);
    grow_send_buffer(fd, family, snapshot, &buffers)
        .and_then(|()| stamps.numbering.map_or(Ok(()), number))
        .and_then(|()| connect(fd, family, snapshot, start, snapshot.mss))
        .map(|()| buffers.enlarge_to_send(snapshot.outgoing.len()))
        .and_then(|()| fill(fd, snapshot, stamps, is_timed, inject))
        .inspect_err(|_| thaw(fd))?;
    if is_frozen {
        sidewire_sys::filter::detach(fd);
    }
    // Resuming offers the peer whatever space there is. A replayed FIN may need that space.
    let _buffers = snapshot.fin_received.then_some(buffers);
    let is_silent = quietly || snapshot.aborted || snapshot.fin_received;
    let mode = match is_silent {
        true => Mode::OffSilently,
        false => Mode::Off,
    };
    let _ = set_mode(fd, mode);
    resume(fd, snapshot, inject)
}

/// The kernel sizes a tuned buffer by the segment as it connects, and keeps that through a
/// disconnection.
fn grow_send_buffer(
    fd: RawFd,
    family: Family,
    snapshot: &Snapshot,
    buffers: &EnlargedBuffers,
) -> Result<(), Errno> {
    let segment = buffers.segment_to_grow_by(snapshot.outgoing.len());
    if let Some(segment) = segment.filter(|&it| it > snapshot.mss) {
        connect(fd, family, snapshot, snapshot.outgoing_start, segment)?;
        disconnect_silently(fd);
    }
    Ok(())
}

/// The kernel counts the ids of transmit timestamps from the sequence number at which the option
/// was set, and keeps that through a disconnection. So we connect once at the number of id 0.
fn start_numbering(
    fd: RawFd,
    family: Family,
    snapshot: &Snapshot,
    numbering: Numbering,
) -> Result<(), Errno> {
    let first = snapshot.outgoing_start.wrapping_sub(numbering.number);
    connect(fd, family, snapshot, first, snapshot.mss)?;
    let (name, flags) = numbering.option;
    set_int(fd, SOL_SOCKET, name, flags)?;
    disconnect_silently(fd);
    Ok(())
}

fn connect(
    fd: RawFd,
    family: Family,
    snapshot: &Snapshot,
    outgoing_start: u32,
    mss: u16,
) -> Result<(), Errno> {
    bind_by_force(fd, Name::new(family, snapshot.local))?;
    for (queue, start) in [
        (Queue::Send, outgoing_start),
        (Queue::Receive, snapshot.unread_start),
    ] {
        select_queue(fd, queue)?;
        set_int(fd, SOL_TCP, TCP_QUEUE_SEQ, start.cast_signed())?;
    }
    // The kernel sizes its segments as it connects, before it can be told the peer's options.
    let mss = mss.clamp(88, LARGEST_SEGMENT);
    set_int(fd, SOL_TCP, TCP_MAXSEG, mss.into())?;
    let connected = kernel::connect(fd, Name::new(family, snapshot.remote).as_bytes());
    set_int(fd, SOL_TCP, TCP_MAXSEG, 0)?;
    connected?;
    if kernel::local_address(fd)? != snapshot.local {
        return Err(Errno::ADDRNOTAVAIL);
    }
    set_negotiated_options(fd, snapshot)
}

fn set_negotiated_options(fd: RawFd, snapshot: &Snapshot) -> Result<(), Errno> {
    // Without shifts of zero, the kernel would scale its windows as it meant to offer.
    let (peer, ours) = snapshot.window_scale.unwrap_or((0, 0));
    let options = [
        Some([2, snapshot.mss.into()]),
        Some([3, u32::from(peer) | u32::from(ours) << 16]),
        snapshot.sack.then_some([4, 0]),
        snapshot.timestamp.map(|_| [8, 0]),
    ];
    let bytes: Vec<u8> = options
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(u32::to_ne_bytes)
        .collect();
    kernel::set_option(fd, SOL_TCP, TCP_REPAIR_OPTIONS, &bytes)?;
    let elapsed = clock::now().saturating_duration_since(snapshot.taken_at);
    snapshot.timestamp.map_or(Ok(()), |then| {
        // An odd value would ask for a clock in microseconds.
        let value = then
            .wrapping_add(elapsed.as_millis() as u32)
            .wrapping_add(2)
            & !1;
        set_int(fd, SOL_TCP, TCP_TIMESTAMP, value.cast_signed())
    })
}

/// Queues every byte. The peer's window stays closed meanwhile, so that nothing leaves.
fn fill(
    fd: RawFd,
    snapshot: &Snapshot,
    stamps: &Stamps,
    is_timed: bool,
    inject: &mut dyn FnMut(&[u8]),
) -> Result<(), Errno> {
    let (sent, unsent) = snapshot
        .outgoing
        .split_at_checked(snapshot.sent)
        .ok_or(Errno::INVAL)?;
    select_queue(fd, Queue::Receive)?;
    let [before_mark, _, after_mark] = snapshot.unread_around_mark();
    queue(fd, before_mark, 0)?;
    if let Some(urgent) = snapshot.urgent {
        crate::urgent::replay(fd, snapshot, urgent, inject)?;
        queue(fd, after_mark, 0)?;
    }
    let windows = Windows {
        send_updated_by: snapshot.unread_end().wrapping_sub(1),
        send: snapshot.send_window,
        max_send: snapshot.max_send_window.max(snapshot.send_window),
        // Older kernels refuse a FIN at a closed window.
        receive: snapshot.receive_window.max(snapshot.fin_received.into()),
        receive_start: snapshot.unread_end(),
    };
    if is_timed {
        round_trip::show(fd, snapshot, windows, inject)?;
    }
    Windows { send: 0, ..windows }.set(fd)?;
    select_queue(fd, Queue::Send)?;
    stamps.queue(fd, sent, 0)?;
    if snapshot.fin >= FinState::Sent && !snapshot.closed_last {
        shut_down(fd, SHUT_WR)?;
    }
    select_queue(fd, Queue::Neither)?;
    if !unsent.is_empty() {
        set_mode(fd, Mode::OffSilently)?;
        stamps.queue(fd, unsent, sent.len())?;
        set_mode(fd, Mode::On)?;
    }
    windows.set(fd)
}

/// Replays the connection's end, if it has one, and starts sending. Only a connection that was reset
/// is undone on failure, since any other's peer may have heard from the socket by now.
fn resume(fd: RawFd, snapshot: &Snapshot, inject: &mut dyn FnMut(&[u8])) -> Result<(), Errno> {
    snapshot
        .closing_packets()
        .iter()
        .for_each(|packet| inject(packet));
    // The firewall may have dropped the reset. Disconnecting does as well, but empties the queue.
    if snapshot.aborted && !Info::get(fd).is(TcpState::Closed) {
        if !snapshot.unread.is_empty() {
            thaw(fd);
            return Err(Errno::NETUNREACH);
        }
        kernel::disconnect(fd)?;
    }
    if snapshot.aborted && snapshot.error.is_none() {
        kernel::int_option(fd, SOL_SOCKET, SO_ERROR);
    }
    if snapshot.receive_shut {
        let _ = shut_down(fd, SHUT_RD);
    }
    if snapshot.fin == FinState::Sent && snapshot.closed_last {
        // Repair mode counts it as sent. Should that be refused, it is sent again.
        let _ = set_mode(fd, Mode::On).and_then(|()| select_queue(fd, Queue::Send));
        let _ = shut_down(fd, SHUT_WR);
        let _ = select_queue(fd, Queue::Neither);
        let _ = set_mode(fd, Mode::OffSilently);
    } else if snapshot.fin == FinState::Queued {
        let _ = shut_down(fd, SHUT_WR);
    } else if snapshot.sent < snapshot.outgoing.len() {
        push(fd);
    }
    Ok(())
}

fn shut_down(fd: RawFd, how: c_int) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(SYS_shutdown, fd, how) }.map(drop)
}
