//! Forks, `exec`, the exit and the loss of privileges. What the process has written must be
//! delivered before it goes, or be the kernel's or the guardian's to deliver.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use sidewire_control::{log, settings};
use sidewire_engine::clock::NEVER;
use sidewire_engine::{Links, SocketKey};
use sidewire_network::Lease;
use sidewire_stack::{Config, Stack, Token};
use sidewire_sys::{kernel, private};

use crate::borrowing::channel::{Channel, Terms};
use crate::process::Process;
use crate::sharing::Impossible;
use crate::socket::State;
use crate::table;

/// A peer that takes nothing for this long is left to the kernel.
const STALL: Duration = Duration::from_millis(30);
/// So is one that is still taking data after this long.
const LONGEST_DELAY: Duration = Duration::from_millis(200);
/// Where the kernel cannot take over: how long we wait for a peer that takes nothing more.
const WAIT_FOR_DATA: Duration = Duration::from_secs(30);
const WAIT_FOR_FINS: Duration = Duration::from_secs(1);

impl Process {
    /// In the child of a `fork`. The devices are the parent's. Their memory is left untouched.
    pub(crate) fn start_afresh(&mut self, parent: i32, channel: Option<Channel>) {
        let with_leftovers = self.hidden_from_child(channel.is_some());
        self.borrow_everything(channel);
        private::close_all_in_child(&self.owners.descriptors());
        self.defer_first_device(parent);
        mem::forget(self.network.reset());
        self.rings.forget_parents();
        self.network.reasons_mut().publish_anew();
        self.sharing.forget_parent();
        mem::forget((mem::take(&mut self.frozen), mem::take(&mut self.others)));
        mem::forget((
            mem::take(&mut self.borrowers),
            mem::take(&mut self.unanswered),
            mem::take(&mut self.spares),
            mem::take(&mut self.locals),
        ));
        // Only this process's memory holds them, so it must be the one to pass them on.
        self.claim_all(with_leftovers);
    }

    /// Nothing is adopted again until the call is known to have failed. Gives the channels for the new
    /// program, if it `can_borrow`.
    pub(crate) fn before_exec(&mut self, can_borrow: impl FnOnce() -> bool) -> Vec<OwnedFd> {
        self.sharing.begin_spawning();
        self.bring_all_home();
        self.count_launch(true);
        self.abandon_meetings();
        self.leave_rings_where(kernel::survives_exec, "the program called exec");
        self.finish_lingering();
        let leaves_datagrams = (self.sockets.values())
            .any(|it| matches!(it.state(), State::Datagram(_)) && it.file().survives_exec());
        let channels = ((table::has_borrowed() || leaves_datagrams) && can_borrow())
            .then(|| self.expose_channels());
        let mut channels = channels.flatten();
        match &mut channels {
            // The new program finds the ledger there.
            Some(all) if leaves_datagrams => all.extend(
                self.borrowers
                    .add(true, Terms::All(table::highest()))
                    .and_then(|it| it.expose()),
            ),
            Some(_) => {}
            None => self.claim_all(table::all_borrowed().filter(|&fd| kernel::survives_exec(fd))),
        }
        if !self.engine.links.is_empty() {
            let mut keys = self.network.hand_back_orphans(&mut self.home.engine);
            keys.extend(self.open_sockets());
            if let Err(errno) = self.hand_back_at_once(&keys) {
                let why = Impossible(errno);
                log::say(format_args!(
                    "accelerated connections end with this program: {why}"
                ));
            }
            self.deliver_the_rest();
            self.give_up_deadlines();
        }
        self.return_leftovers_for_program(channels.is_some());
        self.leave_sets_to_program();
        if self.descriptors().into_iter().any(kernel::survives_exec) {
            self.sharing.note_change();
        }
        channels.unwrap_or_default()
    }

    /// Closes every connection that no child may hold.
    pub(crate) fn before_exit(&mut self) {
        self.home.allow_loans(false);
        self.bring_all_home();
        self.leave_to_borrowers();
        self.give_up_deadlines();
        let frozen = self.close_everything();
        match settings::current().linger() {
            Some(limit) => self.await_closes(limit),
            None => self.flush(STALL, LONGEST_DELAY),
        }
        self.keep_shelters(frozen);
        let listeners = self.network.hand_back_orphans(&mut self.home.engine);
        match self.engine.stack.is_flushed() {
            true => self.refuse_clients(),
            false => listeners.into_iter().for_each(|key| self.give_up_port(key)),
        }
        self.deliver_the_rest();
        if let Some(capture) = self.engine.links.set_capture(None) {
            capture.finish();
        }
        self.engine.abandon_doorbell();
    }

    /// The process is about to lose its capabilities, without which it could neither read the firewall
    /// nor move a connection. So all goes to the kernel now, and so do its new flows.
    pub(crate) fn before_dropping_privileges(&mut self) {
        self.network.note_dropped_privileges();
        self.bring_all_home();
        let mut keys = self.network.hand_back_orphans(&mut self.home.engine);
        keys.extend((self.open_sockets().into_iter()).filter(|&key| self.sockets[key].is_ours()));
        let _ = self.hand_back_at_once(&keys);
        self.close_devices_if_unused();
    }

    /// For a process without its capabilities. An open device would let it send any frame.
    pub(crate) fn close_devices_if_unused(&mut self) {
        self.network.retire_free_ports(&mut self.home.engine);
        if self.engine.stack.is_flushed() && !self.has_accelerated_socket() {
            self.engine.recall_sleepers();
            self.engine.links = Links::default();
            self.engine.stack = Stack::new(Config::default(), self.engine.now);
            self.network.close();
            self.close_stale_queues();
            self.expect_service_by(NEVER);
        }
    }

    /// Gives the frozen kernel sockets, which stay open, by their connections. The descriptors stay
    /// in the table, so that other threads' calls on them wait for the lock.
    fn close_everything(&mut self) -> HashMap<Token, RawFd> {
        self.drive();
        let mut frozen = HashMap::new();
        for key in self.home_sockets() {
            let socket = &self.home.sockets[key];
            match socket.state() {
                State::Connection(it) => {
                    frozen.extend(socket.is_frozen().then_some((it.token(), socket.fd())));
                    self.end_socket(key);
                }
                // Its flow rule stays, for the connections that it accepted.
                State::Listener(it) => {
                    let (id, now) = (it.id(), self.engine.now);
                    self.engine.stack.close_listener(now, id);
                }
                _ => {}
            }
        }
        self.attend();
        frozen
    }

    /// A listener's flow rule and its kernel socket's filter would swallow SYNs while the devices
    /// close, and cost each client a second.
    fn refuse_clients(&mut self) {
        for key in self.open_sockets() {
            if matches!(self.sockets[key].state(), State::Listener(_)) {
                let _ = kernel::shut_down(self.sockets[key].fd());
                self.give_up_port(key);
            }
        }
        self.drive();
    }

    /// For a listener that [`Process::close_everything`] has closed.
    fn give_up_port(&mut self, key: SocketKey) {
        if let State::Listener(listener) = self.home.sockets[key].state() {
            let lease = mem::replace(self.network.lease_mut(listener.token()), Lease::None);
            self.network.surrender(&mut self.home.engine, lease);
        }
    }

    /// Runs the stack until peers have acknowledged everything, or have stalled, or time is up.
    fn flush(&mut self, stall: Duration, limit: Duration) {
        let end = self.engine.now + limit;
        while !self.engine.stack.is_flushed() && self.engine.now < end {
            let left = self.engine.stack.unflushed();
            if !self.idle_until((self.engine.now + stall).min(end), |it| {
                it.engine.stack.unflushed() != left
            }) {
                return;
            }
        }
    }

    /// Runs the stack until peers have closed their ends too, or time is up.
    fn await_closes(&mut self, limit: Duration) {
        self.idle_until(self.engine.now + limit, |it| {
            it.engine.stack.is_flushed() && it.engine.stack.orphans().is_empty()
        });
    }

    /// Written bytes that peers have yet to acknowledge.
    fn undelivered(&self) -> usize {
        let orphans = self.engine.stack.orphans().into_iter();
        let fins = orphans.filter(|&(id, _)| self.engine.stack.unacknowledged(id) > 0);
        self.engine.stack.unflushed().saturating_sub(fins.count())
    }

    /// Waits for the peers of the connections that the kernel could not take, unless the guardian can.
    fn deliver_the_rest(&mut self) {
        self.drive();
        match self.undelivered() {
            0 => self.flush(WAIT_FOR_FINS, Duration::MAX),
            _ if self.network.is_guarded(&self.engine) => return,
            _ => self.flush(WAIT_FOR_DATA, Duration::MAX),
        }
        for (id, token) in self.engine.stack.orphans() {
            if self.engine.stack.unacknowledged(id) == 0 {
                self.network.write_off(&mut self.home.engine, id, token);
            }
        }
        if let left @ 1.. = self.undelivered() {
            log::say(format_args!(
                "gave up on {left} written bytes, which peers did not take"
            ));
        }
    }
}
