//! The relay's program: it copies between a program's old socket and its new one, with a backlog
//! spliced into each direction, and exits when the connection is over.

#![no_std]
#![no_main]

mod contract;
mod end;
#[expect(dead_code, reason = "the guardian uses the rest")]
#[path = "../linux.rs"]
mod linux;
#[path = "../privileges.rs"]
mod privileges;
#[expect(dead_code, reason = "the guardian uses the rest")]
#[path = "../socket.rs"]
mod socket;
mod stream;

use contract::{BACKLOG, CHANGES, Header, NAME, PEER, PROGRAM};
use end::{End, State};
use linux::call;
use stream::{Ending, Stream};

const EPOLL_PWAIT: usize = linux::number(281, 22);
const BATCH: usize = 64 << 10;
/// Nothing announces an acknowledgment, so it is looked for, at most this many milliseconds apart.
const LONGEST_TICK: u64 = 200;

/// A socket, and the stream that is read from it.
struct Side {
    end: End,
    stream: Stream,
}

extern "C" fn main() -> ! {
    privileges::begin(NAME, 0);
    let (header, bytes) = linux::map(BACKLOG).split_at(size_of::<Header>());
    // SAFETY: the mapping starts on a page, is long enough, and any bits make a `Header`.
    let header = unsafe { &*header.as_ptr().cast::<Header>() };
    let (unread, unsent) = bytes.split_at(header.unread as usize);
    let state = match header.is_reset {
        0 => State::Open,
        _ => State::Reset,
    };
    let peer = Side {
        end: End::new(PEER, state),
        stream: Stream::new(header.after, unread, header.duplicates),
    };
    let program = Side {
        end: End::new(PROGRAM, State::Open),
        stream: Stream::new(0, unsent, 0),
    };
    relay(peer, program, header.stall_limit);
    linux::exit(0)
}

fn relay(mut peer: Side, mut program: Side, stall_limit: u64) {
    let mut room = [0; BATCH];
    // What the surviving end had yet to acknowledge when it last made progress, and the time.
    let mut progress = None;
    loop {
        peer.end.refresh();
        program.end.refresh();
        let has_moved_in = (peer.stream).step(&mut peer.end, &mut program.end, &mut room);
        let has_moved_out = (program.stream).step(&mut program.end, &mut peer.end, &mut room);
        let is_busy = has_moved_in || has_moved_out;
        let (closed, survivor, has_moved, may_stall) = if !program.end.is_open() {
            (&program, &peer, has_moved_out, true)
        } else if !peer.end.is_open() {
            // A program may take its time to read, but one that only writes must learn of the end.
            (&peer, &program, has_moved_in, program.stream.has_lost())
        } else {
            if !is_busy {
                wait(None);
            }
            continue;
        };
        // A close or a reset could drop what has not been acknowledged.
        let (left, now) = (survivor.end.unacknowledged(), linux::now());
        let since = match progress {
            Some((before, since)) if before == left && !has_moved => since,
            _ => now,
        };
        progress = Some((left, since));
        let is_delivered = closed.stream.ending().is_some() && left == 0;
        let has_stalled = may_stall && now - since > stall_limit;
        // Duplicates that were left unread would turn a close into a reset.
        let is_draining = is_busy && !survivor.stream.has_lost();
        if is_delivered && !is_draining || has_stalled || !survivor.end.is_open() {
            return finish(closed, survivor);
        }
        if !is_busy {
            wait(Some((now - since).clamp(1, LONGEST_TICK)));
        }
    }
}

/// Resets the connection unless it has ended in order, with nothing lost on the way to `closed`.
fn finish(closed: &Side, survivor: &Side) {
    let has_lost = survivor.stream.has_lost() || closed.end.unacknowledged() > 0;
    if has_lost || closed.stream.ending() != Some(Ending::Fin) {
        survivor.end.reset();
        closed.end.reset();
    }
}

/// Sleeps until either socket changes.
fn wait(milliseconds: Option<u64>) {
    let mut events = [[0_u64; 2]; 2];
    let timeout = milliseconds.map_or(usize::MAX, |it| it as usize);
    let arguments = [CHANGES, events.as_mut_ptr() as _, events.len(), timeout];
    // SAFETY: each element has room for an `epoll_event`.
    let _ = unsafe { call(EPOLL_PWAIT, arguments) };
}
