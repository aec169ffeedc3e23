//! Handing sockets back together, with the listeners that have to follow.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use sidewire_control::log;
use sidewire_engine::{Bell, Holder, SocketKey, clock};
use sidewire_network::Lease;
use sidewire_repair as repair;
use sidewire_stack::{Instant, TcpState, Token};
use sidewire_sys::{filter, kernel};

use crate::identity;
use crate::process::Process;
use crate::sharing::Impossible;
use crate::socket::{Listener, State};

/// How long a `connect` under way is given to finish, before the kernel starts it again.
const TO_CONNECT: Duration = Duration::from_millis(10);
/// How long the clients that a listener has answered are given to finish their handshakes.
const TO_BE_ACCEPTED: Duration = Duration::from_millis(250);
/// Other threads may take the frames that would wake us meanwhile.
const GLANCE: Duration = Duration::from_micros(200);

/// A hand-back needs a few descriptors for a moment, also in a process that is at its limit.
#[derive(Default)]
pub(super) struct Spares([Option<Bell>; 4]);

impl Spares {
    pub(super) fn refill(&mut self) {
        (self.0.iter_mut()).for_each(|it| *it = it.take().or_else(Bell::new));
    }

    /// Closes them unless as many other numbers are free.
    fn release_if_short(&mut self) {
        let Some(first) = &self.0[0] else {
            return;
        };
        // SAFETY: the bell keeps it open.
        let spare = unsafe { BorrowedFd::borrow_raw(first.entry().fd) };
        // The program fills the low numbers first, and counts on finding them free.
        let copies = (self.0.each_ref()).map(|_| fcntl_dupfd_cloexec(spare, spare.as_raw_fd()));
        if copies.iter().any(Result::is_err) {
            *self = Self::default();
        }
    }
}

impl Process {
    /// Makes each socket [`State::Shared`], and with them the listeners whose flow rules cover
    /// them. A connection that cannot move stays as it is; the last such error is returned.
    pub(crate) fn hand_back(&mut self, keys: &[SocketKey]) -> Result<(), Errno> {
        if !identity::is_owner() {
            return self.hand_back_with_room(keys);
        }
        self.spares.release_if_short();
        let outcome = self.hand_back_with_room(keys);
        if !self.engine.links.is_empty() {
            self.spares.refill();
        }
        outcome
    }

    fn hand_back_with_room(&mut self, keys: &[SocketKey]) -> Result<(), Errno> {
        keys.iter().for_each(|&key| self.bring_home(key));
        self.drive();
        self.lend_until(self.engine.now + TO_CONNECT, |process| {
            let mut ids = keys
                .iter()
                .filter_map(|&key| process.sockets[key].connection());
            !ids.any(|id| process.engine.stack.state(id) == TcpState::SynSent)
        });
        self.steer_bystanders(keys);
        let mut listeners = Vec::new();
        let mut outcome = Ok(());
        for &key in keys {
            match *self.sockets[key].state() {
                State::Connection(connection) => {
                    match self.manage(key).hand_back_connection(connection) {
                        Ok(listener) => listeners.extend(listener),
                        Err(errno) => outcome = Err(errno),
                    }
                    self.follow_deadlines(key);
                }
                State::Listener(_) => listeners.push(key),
                State::Fresh | State::Datagram(_) | State::Pending(_) => self.share(key),
                State::Shared | State::Local(_) | State::Ring(_) | State::Kernel => {}
            }
        }
        listeners.into_iter().for_each(|key| self.share(key));
        self.drive();
        outcome
    }

    /// The same where none may go on meanwhile, as under a new firewall rule.
    pub(super) fn hand_back_at_once(&mut self, keys: &[SocketKey]) -> Result<(), Errno> {
        self.without_loans(|process| process.hand_back(keys))
    }

    /// Gives flow rules of their own to the connections that stay while their listeners go. That is slow,
    /// and until it is done what the kernel already has would have to come through us.
    fn steer_bystanders(&mut self, keys: &[SocketKey]) {
        let leaving: HashSet<Token> = keys
            .iter()
            .filter_map(|&key| self.sockets[key].token())
            .collect();
        let listener_of = |&key: &SocketKey| match self.sockets[key].state() {
            State::Listener(_) => Some(key),
            State::Connection(it) => self
                .network
                .covering_listener(self.network.lease(it.token())),
            _ => None,
        };
        let listeners = keys.iter().filter_map(listener_of);
        let listeners: HashSet<Token> = listeners
            .filter_map(|it| self.sockets[it].token())
            .collect();
        for listener in listeners {
            for key in self.accepted_by(listener) {
                if let Some(token) = self.sockets[key].token().filter(|it| !leaving.contains(it))
                    && let Ok(Some(local)) =
                        self.slowly(None, |network, engine| network.steer_alone(engine, token))
                {
                    self.manage(key).outlive_listener(local);
                }
            }
        }
    }

    /// [`Process::idle_until`], while other threads use the home shard if they may.
    fn lend_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) {
        while !done(self) && self.engine.now < deadline && !self.engine.links.is_empty() {
            <dyn Holder>::lend(&mut self.home.lending(None), || {
                _ = kernel::poll(&mut [], Some(GLANCE))
            });
            self.network.follow_host(&mut self.home.engine);
            self.drive();
        }
    }

    /// For any state but a connection's.
    fn share(&mut self, key: SocketKey) {
        if let Some(listener) = self.manage(key).share() {
            self.hand_back_listener(key, listener);
        }
        if !self.borrowers.is_empty() {
            self.show_leftovers_to_borrowers(key);
        }
    }

    fn hand_back_listener(&mut self, key: SocketKey, listener: Listener) {
        let (id, token) = (listener.id(), listener.token());
        let (network, engine) = self.network();
        network.disown(engine, token);
        network.surrender(engine, Lease::None);
        engine.stack.pause_listener(id);
        self.lend_until(clock::now() + TO_BE_ACCEPTED, |it| {
            it.engine.stack.half_open(id) == 0
        });
        let lease = self.without_loans(|process| process.hand_back_queue(key, listener));
        self.slowly(None, |network, engine| network.surrender(engine, lease));
        self.manage(key).announce_leftovers();
    }

    /// Gives the port's flow rule.
    fn hand_back_queue(&mut self, key: SocketKey, listener: Listener) -> Lease {
        let (id, token, fd) = (listener.id(), listener.token(), self.sockets[key].fd());
        let (mut moved, mut prepared) = (Ok(()), Vec::new());
        while fd >= 0 && self.engine.stack.can_accept(id) {
            moved = moved.and(
                self.manage(key)
                    .hand_back_next(id)
                    .map(|it| prepared.extend(it)),
            );
        }
        // The kernel socket is about to be given connections, which would inherit its filter.
        if self.network.needs_shelters() {
            (self.accepted_by(token).into_iter()).for_each(|key| self.manage(key).shelter());
        }
        filter::detach(fd);
        let (network, engine) = self.network();
        for (id, token) in prepared {
            let enqueued =
                network.with_snapshot(engine, id, |it, inject| repair::enqueue(fd, it, inject));
            moved = moved.and(network.conclude_move(engine, id, token, enqueued));
        }
        if let Err(errno) = moved {
            log::say(format_args!(
                "reset connections that descriptor {fd} had not accepted yet: {}",
                Impossible(errno)
            ));
        }
        self.end_listener(listener)
    }
}
