//! What the stack tells its caller about sockets.

use crate::footprint::{self, Visit};
use std::collections::VecDeque;

/// The caller's name for a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u64);

bitflags::bitflags! {
    /// Poll events, with Linux's values.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Readiness: u32 {
        const IN = 0x1;
        const PRI = 0x2;
        const OUT = 0x4;
        const ERR = 0x8;
        const HUP = 0x10;
        const RDHUP = 0x2000;
    }
}

/// News of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Linux would wake those who wait on the socket for any of `edges`. A change of state wakes
    /// everyone, so `edges` is not the socket's readiness: ask for that.
    Ready { token: Token, edges: Readiness },
    /// The peer has moved its urgent pointer, at which Linux sends the socket's owner `SIGURG`.
    Urgent(Token),
    /// The program has closed this connection and its last segment has gone to the wire. The
    /// token is not used again.
    Finished(Token),
}

impl Event {
    fn is_for_open(&self, socket: Token) -> bool {
        matches!(*self, Self::Ready { token, .. } | Self::Urgent(token) if token == socket)
    }
}

#[derive(Debug)]
pub(crate) struct Events(VecDeque<Event>);

impl Events {
    pub(crate) fn new() -> Self {
        Self(VecDeque::with_capacity(64))
    }

    #[inline]
    pub(crate) fn wake(&mut self, token: Token, edges: Readiness) {
        match self.0.back_mut() {
            Some(Event::Ready {
                token: last,
                edges: merged,
            }) if *last == token => *merged |= edges,
            _ => self.0.push_back(Event::Ready { token, edges }),
        }
    }

    pub(crate) fn visit(&self, visit: Visit) {
        footprint::queue(&self.0, visit);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn announce_urgent(&mut self, token: Token) {
        self.0.push_back(Event::Urgent(token));
    }

    pub(crate) fn finish(&mut self, token: Token) {
        self.0.push_back(Event::Finished(token));
    }

    /// Drops the news of a socket that is gone, whose token the caller may reuse at once.
    pub(crate) fn forget(&mut self, gone: Token) {
        self.0.retain(|event| !event.is_for_open(gone));
    }

    /// Removes the news of a socket that moves to another stack.
    pub(crate) fn take(&mut self, token: Token) -> Vec<Event> {
        let events = self.0.iter().filter(|event| event.is_for_open(token));
        let taken = events.copied().collect();
        self.forget(token);
        taken
    }

    pub(crate) fn extend(&mut self, events: Vec<Event>) {
        self.0.extend(events);
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.0.pop_front()
    }
}
