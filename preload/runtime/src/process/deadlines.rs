//! When to look at the connections whose deadlines the kernel has to be held to.

use std::collections::HashSet;

use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::{SocketKey, service};
use sidewire_stack::Instant;

use super::Process;
use crate::socket::DEADLINE_TICK;
use crate::table::Key;

#[derive(Default)]
pub(super) struct Unanswered {
    sockets: HashSet<SocketKey>,
    next: Option<Instant>,
}

impl Process {
    /// For a connection that has just been handed back.
    pub(super) fn follow_deadlines(&mut self, key: SocketKey) {
        if self.sockets[key].has_carried_deadlines() {
            let first = clock::now() + DEADLINE_TICK;
            self.unanswered.sockets.insert(key);
            if self.unanswered.next.is_none_or(|it| first < it) {
                self.unanswered.next = Some(first);
                service::nudge();
            }
        }
    }

    /// Says when to come again.
    pub(crate) fn keep_deadlines(&mut self) -> Instant {
        let now = clock::now();
        if self.unanswered.next.take_if(|it| *it <= now).is_some() {
            for key in std::mem::take(&mut self.unanswered.sockets) {
                let mut socket = self.home.sockets.get_mut(key);
                (socket.iter_mut())
                    .for_each(|it| it.answer_for_silent_peer(&mut self.network, now));
                match socket.map(|it| it.keep_deadlines(now)) {
                    None => {}
                    Some(NEVER) => self.end_if_unused(Key::Socket(key)),
                    Some(due) => {
                        let due = due.max(now + DEADLINE_TICK);
                        self.unanswered.sockets.insert(key);
                        self.unanswered.next =
                            Some(self.unanswered.next.map_or(due, |it| it.min(due)));
                    }
                }
            }
        }
        self.unanswered.next.unwrap_or(NEVER)
    }

    /// For the end of the program, after which nobody would put the sockets' options back.
    pub(super) fn give_up_deadlines(&mut self) {
        for &key in &self.unanswered.sockets {
            if let Some(socket) = self.home.sockets.get_mut(key) {
                // A time that is too short does less harm than that byte would.
                socket.answer_for_silent_peer(&mut self.network, NEVER);
                socket.give_up_deadlines();
            }
        }
    }
}
