//! Changing how a socket is carried. That takes the network, and so the home lock.

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::{Engine, Holder, SocketKey};
use sidewire_network::{Lease, Network};

use super::{FrozenSockets, Manager, Socket, State};
use crate::file::epoll::{Place, Sets, Subject};
use crate::sharing::Sharing;
use crate::{headroom, inline};

/// Lends the home shard during the work, and then gives a manager's parts afresh.
///
/// # Safety
/// The caller is that manager, and does not use its old parts again.
pub(crate) type Lender = unsafe fn(SocketKey, &mut dyn FnMut()) -> Parts<'static>;

pub(crate) type Parts<'a> = (&'a mut Socket, &'a mut Engine, &'a mut Sets);

struct Lending<'m, 'a> {
    parts: (
        &'m mut &'a mut Socket,
        &'m mut &'a mut Engine,
        &'m mut &'a mut Sets,
    ),
    lender: Option<Lender>,
}

impl Holder for Lending<'_, '_> {
    fn engine(&self) -> &Engine {
        self.parts.1
    }

    fn engine_mut(&mut self) -> &mut Engine {
        self.parts.1
    }

    fn lend_during(&mut self, work: &mut dyn FnMut()) {
        let (Some(lend), (socket, engine, sets)) = (self.lender, &mut self.parts) else {
            return work();
        };
        // SAFETY: the manager is borrowed whole, and its parts are replaced here.
        (**socket, **engine, **sets) = unsafe { lend(socket.key, work) };
    }
}

impl<'a> Manager<'a> {
    pub(crate) fn new(
        (socket, engine, sets): Parts<'a>,
        lender: Option<Lender>,
        (network, sharing, frozen): (&'a mut Network, &'a mut Sharing, &'a mut FrozenSockets),
    ) -> Self {
        Self {
            socket,
            engine,
            sets,
            lender,
            network,
            sharing,
            frozen,
        }
    }

    /// For work on the network that may lend the home shard. Other threads then keep off the socket,
    /// but may ask whether it is ready, and bring our half frames.
    pub(super) fn slowly<T>(&mut self, work: impl FnOnce(&mut Network, &mut dyn Holder) -> T) -> T {
        let parts = (&mut self.socket, &mut self.engine, &mut self.sets);
        let lender = self.lender;
        work(self.network, &mut Lending { parts, lender })
    }

    /// The same for system calls that are slow as a whole, or may wait for the kernel's `rtnl` lock.
    pub(super) fn lending<T>(&mut self, call: impl FnOnce(&mut Network) -> T) -> T {
        self.slowly(|network, engine| engine.lend(|| call(network)))
    }

    pub(super) fn end_lease(&mut self, lease: Lease) {
        self.slowly(|network, engine| network.end_lease(engine, lease));
    }

    pub(super) fn set_state(&mut self, state: State) -> State {
        self.socket.set_state(self.engine, self.sets, state)
    }

    pub(super) fn wake(&mut self, edges: u32) {
        (self.sets).wake(&mut self.socket.file, edges, &mut self.engine.sleepers);
    }

    pub(crate) fn replace_memberships(&mut self) {
        self.sets
            .replace_memberships(self.socket.subject(self.engine));
    }

    /// Gives the kernel's sets the entries that the program made, whatever we still hold of the socket.
    pub(crate) fn remove_tags(&mut self) {
        if !self.socket.is_ours() {
            let (place, subject) = (Place::Kernel, self.socket.subject(self.engine));
            self.sets.replace_memberships(Subject { place, ..subject });
        }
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
        let fd = self.socket.fd();
        self.slowly(|network, engine| network.join(engine, fd))
    }

    pub(super) fn join_network_for_tcp(&mut self) -> Result<(), Reason> {
        self.check_process()?;
        let fd = self.socket.fd();
        self.slowly(|network, engine| network.join_for_tcp(engine, fd))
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

    /// The same for one that [`Socket::inherited`] has made, whose options may still be known.
    pub(crate) fn share_inherited(&mut self) {
        let known_since = self.socket.known_since;
        self.become_shared();
        self.socket.known_since = known_since;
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
        self.socket.options.set_timestamps(Default::default());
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
