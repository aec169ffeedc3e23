//! One direction of the stress test: an endless stream at an uneven pace, steered through a file.

use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use sidewire_tests::conformance::kit::*;
use sidewire_tests::{Random, counts_in};

use super::children::in_child;
use super::held;
use super::stream::{DONE, Progress, Stream, named};

/// What the test shares with a writer or a reader, and with its children.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    /// On the tape, after the last call that has returned.
    pub(crate) position: &'static AtomicU64,
    /// How many of the next calls a child is to make. It is 0 again when that child has gone.
    pub(crate) child_calls: &'static AtomicU64,
    /// Ends the flow unless it is 0.
    pub(crate) stop: &'static AtomicU64,
}

impl Flow {
    pub(crate) fn in_file(file: &File) -> Self {
        let [position, child_calls, stop] = counts_in(file);
        Self {
            position,
            child_calls,
            stop,
        }
    }
}

/// Goes on until it is stopped or a call fails, and says which.
pub(super) fn run(verb: &str, fd: &str, file: &str, seed: u64) -> String {
    let flow = Flow::in_file(&File::options().read(true).write(true).open(file).unwrap());
    let mut random = Random::new(seed);
    let flags = [0, MSG_DONTWAIT][random.below(2)];
    let mut calls = |count: u64| {
        let progress = (0..count).try_for_each(|_| step(verb, fd, flags, flow, &mut random));
        progress.err().unwrap_or(DONE.into())
    };
    while flow.stop.load(SeqCst) == 0 {
        let ending = match flow.child_calls.load(SeqCst) {
            0 => calls(1),
            count => {
                let ending = in_child(|| calls(count));
                flow.child_calls.store(0, SeqCst);
                ending
            }
        };
        if ending != DONE {
            return ending;
        }
    }
    DONE.into()
}

/// Reads are larger than writes, so that the reader's long pauses leave bytes unread and yet seldom
/// fill the ring.
fn step(verb: &str, fd: &str, flags: c_int, flow: Flow, random: &mut Random) -> Progress {
    let position = flow.position.load(SeqCst);
    let (mut stream, size) = (
        Stream::new(held(fd), position, position),
        random.magnitude(16),
    );
    let (progress, event) = match verb {
        "write" => (stream.write_once(size as u64, flags), POLLOUT),
        _ => (stream.read_once(4 * size as u64, flags), POLLIN),
    };
    (flow.position).store(stream.sent.max(stream.received), SeqCst);
    if flags == MSG_DONTWAIT && progress == Err(named(Errno(EAGAIN))) {
        return stream.socket.poll(event, -1).map(drop).map_err(named);
    }
    let bits = if random.below(64) == 0 { 15 } else { 10 };
    random.pause(bits);
    progress
}
