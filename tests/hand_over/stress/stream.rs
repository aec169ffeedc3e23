//! One end of a connection, which sends and checks endless seeded streams at an uneven pace.

use crate::kit::{Epoll, poll_all};
use sidewire_tests::{Random, TAPE};
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

const LARGEST_PIECE_BITS: usize = 17;

pub(super) struct Totals {
    pub(super) sent: u64,
    pub(super) received: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Blocking,
    Poll,
    EdgeTriggered,
}

pub(super) struct End {
    socket: TcpStream,
    index: usize,
    style: Style,
    /// Of the stream that it sends, and of the one that it receives.
    seeds: [u64; 2],
    sent: AtomicU64,
    received: AtomicU64,
    at_end: AtomicBool,
}

impl End {
    pub(super) fn new(socket: TcpStream, seed: u64, index: usize, is_subject: bool) -> Self {
        let style = match (is_subject, index / 2 % 4) {
            (true, 1) => Style::Poll,
            (true, 2) => Style::EdgeTriggered,
            _ => Style::Blocking,
        };
        socket.set_nonblocking(style != Style::Blocking).unwrap();
        socket.set_nodelay(index % 5 < 3).unwrap();
        if index % 4 < 2 {
            set_buffers(&socket, 48 << 10);
        }
        let seed_of = |direction: bool| seed << 32 ^ (2 * index + usize::from(direction)) as u64;
        Self {
            socket,
            index,
            style,
            seeds: [seed_of(is_subject), seed_of(!is_subject)],
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            at_end: AtomicBool::new(false),
        }
    }

    pub(super) fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub(super) fn totals(&self) -> Totals {
        Totals {
            sent: self.sent.load(Relaxed),
            received: self.received.load(Relaxed),
        }
    }

    pub(super) fn is_past(&self, earlier: &Totals) -> bool {
        let now = self.totals();
        now.sent > earlier.sent && now.received > earlier.received
    }

    pub(super) fn abandon(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Sends until `stop` or the end of the other stream, and receives to that end.
    pub(super) fn run(&self, stop: &AtomicBool) -> Totals {
        thread::scope(|scope| {
            scope.spawn(|| self.send(stop));
            self.receive();
        });
        self.totals()
    }

    fn send(&self, stop: &AtomicBool) {
        let mut random = Random::new(self.seeds[0]);
        let (mut place, waiting) = (random.below(TAPE.len()), Waiting::new(self, libc::POLLOUT));
        while !stop.load(Relaxed) && !self.at_end.load(Relaxed) {
            let piece = &TAPE[place..TAPE.len().min(place + random.magnitude(LARGEST_PIECE_BITS))];
            let count = waiting.retry(|| (&self.socket).write(piece));
            place = (place + count) % TAPE.len();
            self.sent.fetch_add(count as u64, Relaxed);
            random.pause(17);
        }
        self.socket.shutdown(Shutdown::Write).unwrap();
    }

    fn receive(&self) {
        let mut random = Random::new(self.seeds[1]);
        let (mut place, waiting) = (random.below(TAPE.len()), Waiting::new(self, libc::POLLIN));
        let mut buffer = vec![0; 4 << LARGEST_PIECE_BITS];
        loop {
            let room = (4 * random.magnitude(LARGEST_PIECE_BITS)).min(TAPE.len() - place);
            let count = waiting.retry(|| (&self.socket).read(&mut buffer[..room]));
            if count == 0 {
                return self.at_end.store(true, Relaxed);
            }
            let before = self.received.fetch_add(count as u64, Relaxed);
            assert!(
                buffer[..count] == TAPE[place..][..count],
                "connection {}: a wrong byte among the {count} after {before}",
                self.index
            );
            place = (place + count) % TAPE.len();
            random.pause(17);
        }
    }
}

fn set_buffers(socket: &TcpStream, size: libc::c_int) {
    for option in [libc::SO_SNDBUF, libc::SO_RCVBUF] {
        let (fd, value) = (socket.as_raw_fd(), (&raw const size).cast());
        // SAFETY: the value is an integer, as its length says.
        let result = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, option, value, 4) };
        assert_eq!(result, 0);
    }
}

/// Waits for one direction of an end, in that end's style, through libc.
struct Waiting<'a> {
    end: &'a End,
    event: libc::c_short,
    set: Option<Epoll>,
}

impl<'a> Waiting<'a> {
    fn new(end: &'a End, event: libc::c_short) -> Self {
        let set = (end.style == Style::EdgeTriggered).then(Epoll::new);
        if let Some(set) = &set {
            let events = libc::EPOLLET | libc::c_int::from(event);
            set.control(libc::EPOLL_CTL_ADD, end.fd(), events, 0)
                .unwrap();
        }
        Self { end, event, set }
    }

    fn retry(&self, mut call: impl FnMut() -> std::io::Result<usize>) -> usize {
        loop {
            match (call(), &self.set) {
                (Ok(count), _) => return count,
                (Err(error), _)
                    if error.kind() != ErrorKind::WouldBlock
                        || self.end.style == Style::Blocking =>
                {
                    panic!("connection {}: {error}", self.end.index)
                }
                (_, Some(set)) => drop(set.wait().unwrap()),
                (_, None) => drop(poll_all(&[(self.end.fd(), self.event)], -1).unwrap()),
            }
        }
    }
}
