//! One of the relay's two sockets, and what is known of how it ended.

use crate::linux::{self, Errno, call};
use crate::socket::{LINGER, MSG_DONTWAIT, NO_DELAY, Socket, SocketOption, TCP};

const URGENT_INLINE: SocketOption = (1, 10);
const RECEIVE_LOW_WATER: SocketOption = (1, 18);
const PEEK_OFFSET: SocketOption = (1, 42);
const CORK: SocketOption = (TCP, 3);

const RECVFROM: usize = linux::number(45, 207);
const SIOCATMARK: usize = 0x8905;
const MSG_OOB: usize = 1;
const MSG_PEEK: usize = 2;
const MSG_TRUNC: usize = 0x20;

const EAGAIN: Errno = 11;
const ENOMEM: Errno = 12;
const EPIPE: Errno = 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum State {
    Open,
    /// It takes nothing more. What it has received can still be read.
    Closed,
    /// The same, and those bytes are followed by no end of stream.
    Reset,
}

pub(crate) struct End {
    socket: Socket,
    state: State,
}

impl End {
    /// The program's options now act on its own end of the pair, and must not act twice.
    pub(crate) fn new(fd: usize, state: State) -> Self {
        let socket = Socket(fd);
        let _ = socket.set(LINGER, [0, 0]);
        for (option, value) in [
            (URGENT_INLINE, 1),
            (RECEIVE_LOW_WATER, 1),
            (PEEK_OFFSET, -1),
            (CORK, 0),
            (NO_DELAY, 1),
        ] {
            let _ = socket.set(option, value);
        }
        Self { socket, state }
    }

    pub(crate) fn state(&self) -> State {
        self.state
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub(crate) fn refresh(&mut self) {
        if self.is_open() && self.socket.is_closed() {
            self.state = State::Closed;
        }
    }

    pub(crate) fn count_as_reset(&mut self) {
        self.state = State::Reset;
    }

    /// Linux reports an error once, to whichever call comes first, so both kinds pass through here.
    /// Gives `None` to a call that must be tried again.
    fn outcome(&mut self, result: Result<usize, Errno>) -> Option<usize> {
        match result {
            Ok(count) => return Some(count),
            Err(EAGAIN | ENOMEM | linux::EINTR) => return None,
            // The reset came after a FIN, or this side has sent its own.
            Err(EPIPE) => self.refresh(),
            Err(_) => self.count_as_reset(),
        }
        Some(0)
    }

    fn receive(&mut self, room: &mut [u8], flags: usize) -> Option<usize> {
        let (start, flags) = (room.as_mut_ptr() as usize, flags | MSG_DONTWAIT);
        // SAFETY: the kernel writes within the room.
        self.outcome(unsafe { call(RECVFROM, [self.socket.0, start, room.len(), flags]) })
    }

    /// Gives 0 at the end of the stream, and `None` if more may come.
    pub(crate) fn peek(&mut self, room: &mut [u8]) -> Option<usize> {
        self.receive(room, MSG_PEEK)
    }

    /// The same, but drops the bytes.
    pub(crate) fn discard(&mut self, room: &mut [u8]) -> Option<usize> {
        self.receive(room, MSG_TRUNC)
    }

    pub(crate) fn is_next_urgent(&self) -> bool {
        self.socket.ask(SIOCATMARK) != 0
    }

    /// Gives `None` if it has no room, and 0 if it never will.
    pub(crate) fn send(&mut self, bytes: &[u8], is_urgent: bool) -> Option<usize> {
        match self.state {
            State::Open => {
                let flags = if is_urgent { MSG_OOB } else { 0 };
                self.outcome(self.socket.send_with(bytes, flags))
            }
            _ => Some(0),
        }
    }

    pub(crate) fn send_fin(&self) {
        if self.is_open() {
            let _ = self.socket.send_fin();
        }
    }

    /// After a reset, the bytes that it has dropped.
    pub(crate) fn unacknowledged(&self) -> u32 {
        self.socket.unacknowledged()
    }

    /// Unlike a close, this acts whoever else has the socket open.
    pub(crate) fn reset(&self) {
        let _ = self.socket.connect(&[0; _]);
    }
}
