//! Handing sockets back together, with the listeners that have to follow.

use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::log;
use sidewire_engine::{SocketKey, clock};
use sidewire_network::Lease;
use sidewire_repair as repair;
use sidewire_stack::TcpState;
use sidewire_sys::filter;

use crate::process::Process;
use crate::sharing::Impossible;
use crate::socket::{Listener, State};

/// How long a `connect` under way is given to finish, before the kernel starts it again.
const TO_CONNECT: Duration = Duration::from_millis(10);
/// How long the clients that a listener has answered are given to finish their handshakes.
const TO_BE_ACCEPTED: Duration = Duration::from_millis(250);

impl Process {
    /// Makes each socket [`State::Shared`], and with them the listeners whose flow rules cover
    /// them. A connection that cannot move stays as it is; the last such error is returned.
    pub(crate) fn hand_back(&mut self, keys: &[SocketKey]) -> Result<(), Errno> {
        keys.iter().for_each(|&key| self.bring_home(key));
        match keys {
            [_] => self.hand_back_from_home(keys),
            // A new firewall rule, for one, has to stop them all at once.
            _ => self.without_loans(|process| process.hand_back_from_home(keys)),
        }
    }

    fn hand_back_from_home(&mut self, keys: &[SocketKey]) -> Result<(), Errno> {
        self.drive();
        self.idle_until(self.engine.now + TO_CONNECT, |process| {
            let mut ids = keys
                .iter()
                .filter_map(|&key| process.sockets[key].connection());
            !ids.any(|id| process.engine.stack.state(id) == TcpState::SynSent)
        });
        let mut listeners = Vec::new();
        let mut outcome = Ok(());
        for &key in keys {
            match *self.sockets[key].state() {
                State::Connection(connection) => {
                    match self.manage(key).hand_back_connection(connection) {
                        Ok(listener) => listeners.extend(listener),
                        Err(errno) => outcome = Err(errno),
                    }
                }
                State::Listener(_) => listeners.push(key),
                State::Fresh | State::Datagram(_) | State::Pending(_) => self.share(key),
                State::Shared | State::Kernel => {}
            }
        }
        listeners.into_iter().for_each(|key| self.share(key));
        self.drive();
        outcome
    }

    /// For any state but a connection's.
    fn share(&mut self, key: SocketKey) {
        if let Some(listener) = self.manage(key).share() {
            self.without_loans(|process| process.hand_back_listener(key, listener));
        }
        if !self.borrowers.is_empty() {
            self.show_leftovers_to_borrowers(key);
        }
    }

    fn hand_back_listener(&mut self, key: SocketKey, listener: Listener) {
        let (id, token, fd) = (listener.id(), listener.token(), self.sockets[key].fd());
        let (network, engine) = self.network();
        network.disown(engine, token);
        network.surrender(engine, Lease::None);
        engine.stack.pause_listener(id);
        self.idle_until(clock::now() + TO_BE_ACCEPTED, |it| {
            it.engine.stack.half_open(id) == 0
        });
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
        let lease = self.end_listener(listener);
        self.network.surrender(&mut self.home.engine, lease);
        self.manage(key).announce_unaccepted();
    }
}
