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

/// How a flow waits until it can go on.
#[derive(Clone, Copy)]
enum Waiting<'a> {
    InTheCall,
    Poll,
    EdgeTriggered(&'a Epoll),
}

/// Goes on until it is stopped or a call fails, and says which. `event` is `POLLIN` or `POLLOUT`.
pub(super) fn run(event: c_short, fd: &str, file: &str, seed: u64) -> String {
    let flow = Flow::in_file(&File::options().read(true).write(true).open(file).unwrap());
    let mut random = Random::new(seed);
    let style = random.below(3);
    let set = (style == 0).then(|| Epoll::watching(&held(fd), EPOLLET | c_int::from(event)));
    let without_a_set = [Waiting::InTheCall, Waiting::Poll][style % 2];
    let mut calls = |count: u64, waiting| {
        let progress = (0..count).try_for_each(|_| step(event, fd, waiting, flow, &mut random));
        progress.err().unwrap_or(DONE.into())
    };
    while flow.stop.load(SeqCst) == 0 {
        let ending = match flow.child_calls.load(SeqCst) {
            0 => calls(
                1,
                set.as_ref().map_or(without_a_set, Waiting::EdgeTriggered),
            ),
            count => {
                let ending = in_child(|| calls(count, without_a_set));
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
fn step(event: c_short, fd: &str, waiting: Waiting, flow: Flow, random: &mut Random) -> Progress {
    let position = flow.position.load(SeqCst);
    let mut stream = Stream::new(held(fd), position, position);
    let size = random.magnitude(16) as u64;
    let flags = match waiting {
        Waiting::InTheCall => 0,
        _ => MSG_DONTWAIT,
    };
    let progress = match event {
        POLLOUT => stream.write_once(size, flags),
        _ => stream.read_once(4 * size, flags),
    };
    (flow.position).store(stream.sent.max(stream.received), SeqCst);
    match (waiting, progress == Err(named(Errno(EAGAIN)))) {
        (Waiting::Poll, true) => stream.socket.poll(event, -1).map(drop).map_err(named),
        (Waiting::EdgeTriggered(set), true) => match set.wait() {
            // Linux gives that after `SIGCONT`.
            Err(Errno(EINTR)) => Ok(()),
            outcome => outcome.map(drop).map_err(named),
        },
        _ => {
            let bits = if random.below(64) == 0 { 15 } else { 10 };
            random.pause(bits);
            progress
        }
    }
}
