//! Changing how a socket is carried. That takes the network, and so the home lock.

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::Engine;
use sidewire_network::Network;

use super::{FrozenSockets, Manager, Socket, State};
use crate::file::epoll::Sets;
use crate::sharing::Sharing;
use crate::{headroom, inline};

impl<'a> Manager<'a> {
    pub(crate) fn new(
        (socket, engine, sets): (&'a mut Socket, &'a mut Engine, &'a mut Sets),
        (network, sharing, frozen): (&'a mut Network, &'a mut Sharing, &'a mut FrozenSockets),
    ) -> Self {
        Self {
            socket,
            engine,
            sets,
            network,
            sharing,
            frozen,
        }
    }

    pub(super) fn set_state(&mut self, state: State) -> State {
        self.socket.set_state(self.engine, self.sets, state)
    }

    pub(super) fn wake(&mut self, edges: u32) {
        (self.sets).wake(&mut self.socket.file, edges, &mut self.engine.sleepers);
    }

    pub(super) fn replace_memberships(&mut self) {
        self.sets
            .replace_memberships(self.socket.subject(self.engine));
    }

    /// Fails unless the process may accelerate the socket. Before the first scan for inline calls
    /// it always fails, and whoever made the manager then scans and tries again.
    fn check_process(&mut self) -> Result<(), Reason> {
        self.socket.check_not_parting()?;
        self.network.check_privileges()?;
        self.sharing.check(inline::has_scanned())?;
        let endpoints = self.network.endpoint_count();
        headroom::check(endpoints, endpoints * size_of::<Socket>())
    }

    /// Gets ready to accelerate a UDP socket, with the host's tables up to date.
    pub(super) fn join_network(&mut self) -> Result<(), Reason> {
        self.check_process()?;
        self.network.join(self.engine, self.socket.fd())
    }

    pub(super) fn join_network_for_tcp(&mut self) -> Result<(), Reason> {
        self.check_process()?;
        self.network.join_for_tcp(self.engine, self.socket.fd())
    }

    #[cold]
    pub(crate) fn record_reason(&mut self, reason: Reason) {
        self.network.record_reason(self.socket.fd(), &reason);
        self.judge_reason(&reason);
    }

    /// Gives the state that the socket had.
    pub(super) fn become_shared(&mut self) -> State {
        self.socket.known_since = self.sharing.add(self.socket.key);
        self.set_state(State::Shared)
    }

    /// Leaves a socket that the kernel has, with whatever options, to the next review.
    pub(crate) fn share_unknown(&mut self) {
        self.become_shared();
        self.socket.known_since = None;
    }

    /// For a socket that has no half of ours. It stays shared until its leftovers are taken, since
    /// only we can give them.
    pub(crate) fn become_kernels(&mut self, reason: Reason) {
        if self.socket.has_leftovers() {
            self.socket.parting_reason = Some(Box::new(reason));
            return self.sharing.note_change();
        }
        self.set_state(State::Kernel);
        self.record_reason(reason);
    }

    /// Ends our half, since the program's last use of the socket is over. A listener's is the
    /// caller's to end.
    pub(crate) fn end(&mut self) -> Option<super::Listener> {
        self.sets.drop_memberships(self.socket.subject(self.engine));
        self.socket.options.timestamps = Default::default();
        match self.set_state(State::Kernel) {
            State::Connection(connection) => self.end_connection(connection),
            State::Listener(listener) => return Some(listener),
            State::Datagram(datagram) => self.end_datagram(datagram),
            _ => {}
        }
        None
    }

    /// Does what the socket's engine has left to the process for it. Gives the places that have a
    /// new sender, and whether the host's tables need a look.
    pub(crate) fn attend(&mut self) -> (Vec<sidewire_network::Place>, bool) {
        self.replace_memberships();
        self.guard_queue();
        self.release_if_ended();
        self.follow_overheard_group();
        (
            self.learn_from_sighting(),
            std::mem::take(&mut self.socket.has_met_smaller_mtu),
        )
    }

    /// Fails the socket if it depended on a device that is gone. A listener carries on in the kernel.
    pub(crate) fn fail_if_on(&mut self, addresses: &[std::net::IpAddr]) {
        let failed = match &self.socket.state {
            State::Connection(it) => it.abort_if_on(self.engine, addresses),
            State::Datagram(it) => it.depends_on(addresses, !self.engine.links.is_empty()),
            _ => false,
        };
        if failed {
            self.socket.error = Some(Errno::NETDOWN);
            self.wake(crate::events::ALL);
        }
    }
}
