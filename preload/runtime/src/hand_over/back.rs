//! Hand-back: our half of a socket goes to its kernel socket, unseen by the peer.

use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sidewire_host::firewall::{Flow, Transport};
use sidewire_repair as repair;
use sidewire_stack::{ConnectionId, ListenerId, Opening, Snapshot, TcpState, Token};
use sidewire_sys::address::{Family, Name};
use sidewire_sys::{PrivateFd, kernel};

use super::loopback;
use super::time_wait::socket_for_closed;
use crate::clock::{self, NEVER};
use crate::network::Lease;
use crate::runtime::Runtime;
use crate::socket::{Connection, Listener, Role, Unaccepted};
use crate::table::{Key, SocketKey};
use crate::{events, log};

/// How long a `connect` under way is given to finish, before the kernel starts it again.
const TO_CONNECT: Duration = Duration::from_millis(10);
/// How long the clients that a listener has answered are given to finish their handshakes.
const TO_BE_ACCEPTED: Duration = Duration::from_millis(250);
/// How long frames may still reach us after their flow rule has gone.
const STRAGGLERS: Duration = Duration::from_secs(1);

impl Runtime {
    /// Makes each socket [`Role::Shared`], and with them the listeners whose flow rules cover
    /// them. A connection that cannot move stays as it is; the last such error is returned.
    pub(crate) fn hand_back(&mut self, keys: &[SocketKey]) -> Result<(), Errno> {
        self.drive();
        self.idle_until(self.now + TO_CONNECT, |runtime| {
            let mut ids = keys
                .iter()
                .filter_map(|&key| runtime.sockets[key].connection());
            !ids.any(|id| runtime.stack.state(id) == TcpState::SynSent)
        });
        let mut listeners = Vec::new();
        let mut outcome = Ok(());
        for &key in keys {
            match self.sockets[key].role {
                Role::Connection(connection) => match self.hand_back_connection(key, connection) {
                    Ok(listener) => listeners.extend(listener),
                    Err(errno) => outcome = Err(errno),
                },
                Role::Listener(_) => listeners.push(key),
                Role::Fresh | Role::Datagram(_) | Role::Pending(_) => self.share(key),
                Role::Shared | Role::Kernel | Role::Stranded => {}
            }
        }
        listeners.into_iter().for_each(|key| self.share(key));
        self.drive();
        outcome
    }

    /// For any role but a connection's.
    fn share(&mut self, key: SocketKey) {
        self.hand_back_groups(key);
        self.hand_back_unicast(key);
        match self.become_shared(key) {
            Role::Listener(listener) => self.hand_back_listener(key, listener),
            Role::Datagram(datagram) => {
                self.stop_ordering(key);
                self.end_datagram(datagram);
            }
            _ => {}
        }
    }

    /// Gives the listener that has to follow: a flow rule can make no exception for one connection.
    fn hand_back_connection(
        &mut self,
        key: SocketKey,
        connection: Connection,
    ) -> Result<Option<SocketKey>, Errno> {
        let socket = &self.sockets[key];
        let (fd, family, id) = (socket.file.fd(), socket.family, connection.id);
        let (local, remote) = self.stack.endpoints(id);
        let state = self.stack.state(id);
        let opening = matches!(state, TcpState::SynSent | TcpState::SynReceived);
        // An acknowledged SYN counts as a byte.
        let failed = state == TcpState::Closed
            && !connection.announced
            && self.stack.info(self.now, id).bytes_acknowledged == 0;
        let unreported = failed && self.take_connection_error(key).is_some();
        let _cover =
            (connection.frozen && self.network.needs_shelters()).then(|| repair::cover(local));
        if opening || failed {
            self.sockets[key].thaw();
        } else {
            let restored = self.restore(id, connection.token, fd, family);
            self.sockets[key].note_thaw();
            restored?;
            self.sockets[key].owes_connect = !connection.announced && state != TcpState::Closed;
        }
        self.become_shared(key);
        let listener = self.let_go(id, connection.token);
        if opening || unreported {
            // No error can be put on a kernel socket, but our own port 0 refuses at once.
            let target = if opening {
                remote
            } else {
                SocketAddr::new(local.ip(), 0)
            };
            self.sockets[key].error =
                connect_again(fd, Name::new(family, local), Name::new(family, target));
        }
        tracing::debug!("handed the connection from {local} to {remote} to the kernel");
        Ok(listener)
    }

    fn restore(
        &mut self,
        id: ConnectionId,
        token: Token,
        fd: RawFd,
        family: Family,
    ) -> Result<(), Errno> {
        if let Some(pass) = &self.endpoints[token.0 as usize].pass {
            self.network.return_entry(pass);
        }
        let quietly = self.sharing.is_quiet;
        let owner = self.endpoints[token.0 as usize].owner;
        let stamps = owner
            .map(|key| self.owed_stamps(key, id))
            .unwrap_or_default();
        self.with_snapshot(id, |snapshot, inject| {
            repair::restore(fd, family, snapshot, &stamps, quietly, inject)
        })
    }

    /// Lets `work` give the kernel packets in the peer's name, each of which takes effect at once.
    fn with_snapshot(
        &mut self,
        id: ConnectionId,
        work: impl FnOnce(&Snapshot, &mut dyn FnMut(&[u8])) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let snapshot = self.stack.snapshot(self.now, id).ok_or(Errno::NOTCONN)?;
        self.as_peer(&snapshot, |inject| {
            work(&snapshot, &mut |packet| {
                inject(packet);
                loopback::await_delivery();
            })
        })
    }

    /// The same, where a packet may take effect later.
    pub(super) fn as_peer(
        &mut self,
        snapshot: &Snapshot,
        work: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let flow = Flow::new(Transport::Tcp, (snapshot.local, snapshot.remote));
        let mut is_lent = None;
        let result = work(&mut |packet| {
            is_lent.get_or_insert_with(|| self.network.lend_entry(&flow));
            self.network.inject(packet);
        });
        if is_lent == Some(true) {
            self.network.recall_entry(&flow);
        }
        result
    }

    /// Restores a connection that the program has closed into a new socket, and closes that.
    fn restore_closed(&mut self, id: ConnectionId, token: Token) -> Result<(), Errno> {
        let (local, _) = self.stack.endpoints(id);
        let frozen = self.endpoints[token.0 as usize].frozen.take();
        let _cover = frozen.as_ref().map(|_| repair::cover(local));
        if let Some(frozen) = frozen {
            repair::thaw(frozen.as_raw_fd());
        }
        if self.stack.state(id) == TcpState::FinWait2 {
            self.end_pass(token);
            return self.leave_half_closed(id, token);
        }
        let socket = socket_for_closed(local.ip())?;
        self.restore(id, token, socket.as_raw_fd(), Family::of(local.ip()))
    }

    /// Forgets a connection that the kernel now has. Gives the listener whose rule still covers it.
    fn let_go(&mut self, id: ConnectionId, token: Token) -> Option<SocketKey> {
        self.stack.forget(id);
        let lease = self.take_endpoint(token);
        let listener = self.covering_listener(&lease);
        self.surrender(lease);
        listener
    }

    /// Gives a flow to the kernel, and passes on the frames of it that we still get. A process that
    /// has lost the right to remove flow rules passes them on for as long as it lives.
    pub(crate) fn surrender(&mut self, lease: Lease) {
        let until = if sidewire_host::capabilities().net_admin {
            if let Lease::Port(port) = &lease {
                self.leave_time_waits_on(port.address.port());
            }
            self.network.retire_lease(lease);
            clock::now() + STRAGGLERS
        } else {
            mem::forget(lease);
            NEVER
        };
        self.sharing.strays_until = self.sharing.strays_until.max(Some(until));
        self.stack.divert_strays(true);
    }

    /// For a hand-back that must leave it to the rules whether a flow goes on.
    pub(crate) fn keep_quiet(&mut self) {
        if self.network.screens() {
            self.surrender(Lease::None);
            self.sharing.is_quiet = true;
        }
    }

    /// `emptied` says that the devices had nothing more when this turn began. Until one after the
    /// deadline does, a straggler may still be waiting there, however late we are.
    #[cold]
    pub(crate) fn pass_on_strays(&mut self, emptied: bool) {
        while let Some(packet) = self.stack.poll_stray() {
            self.network.make_way_for(&packet);
            // Through loopback, a flow's start would escape the rules for its interface.
            let is_quiet = self.sharing.is_quiet;
            let passes = match Opening::of(&packet).filter(|_| self.network.screens()) {
                Some(opening) if opening.is_tcp || is_quiet => self.network.admits_stray(opening),
                _ => !is_quiet,
            };
            if passes {
                self.network.inject(&packet);
            }
        }
        let now = self.now;
        if self
            .sharing
            .strays_until
            .take_if(|until| emptied && *until < now)
            .is_some()
        {
            self.sharing.is_quiet = false;
            self.stack.divert_strays(false);
        }
    }

    fn hand_back_listener(&mut self, key: SocketKey, listener: Listener) {
        let (id, token, fd) = (listener.id, listener.token, self.sockets[key].file.fd());
        self.endpoints[token.0 as usize].owner = None;
        self.surrender(Lease::None);
        self.stack.pause_listener(id);
        let give_up = clock::now() + TO_BE_ACCEPTED;
        self.idle_until(give_up, |runtime| runtime.stack.half_open(id) == 0);
        let (mut moved, mut prepared) = (Ok(()), Vec::new());
        while fd >= 0 && self.stack.can_accept(id) {
            moved = moved.and(self.hand_back_next(key, id).map(|it| prepared.extend(it)));
        }
        self.unfilter_listener(fd, token);
        for (id, token) in prepared {
            let enqueued = self.with_snapshot(id, |it, inject| repair::enqueue(fd, it, inject));
            moved = moved.and(self.conclude_move(id, token, enqueued));
        }
        if let Err(errno) = moved {
            log::say(format_args!(
                "reset connections that descriptor {fd} had not accepted yet: {}",
                super::Impossible(errno)
            ));
        }
        let lease = self.end_listener(listener);
        self.surrender(lease);
        if self.sockets[key].has_leftovers() {
            self.replace_memberships(Key::Socket(key));
            self.wake(Key::Socket(key), events::READABLE);
        }
    }

    /// Moves the oldest queued connection to the kernel, or gives it ready for the kernel's queue.
    fn hand_back_next(
        &mut self,
        key: SocketKey,
        listener: ListenerId,
    ) -> Result<Option<(ConnectionId, Token)>, Errno> {
        let token = self.add_endpoint(None, Lease::None);
        let Some(id) = self.stack.accept(listener, token) else {
            self.take_endpoint(token);
            return Ok(None);
        };
        let moved = match self.socket_for_unaccepted(key, id) {
            Some(socket) => self.keep_unaccepted(key, socket, id, token),
            None => {
                let _ = self.with_snapshot(id, repair::prepare_to_enqueue);
                return Ok(Some((id, token)));
            }
        };
        self.conclude_move(id, token, moved).map(|()| None)
    }

    /// An unaccepted connection that has not moved is reset.
    fn conclude_move(
        &mut self,
        id: ConnectionId,
        token: Token,
        moved: Result<(), Errno>,
    ) -> Result<(), Errno> {
        if moved.is_ok() {
            self.let_go(id, token);
        } else {
            self.stack.abort(self.now, id);
            self.stack.close(self.now, id);
            self.pump();
        }
        moved
    }

    /// `None` if the kernel's queue can take the connection, or has to for want of descriptors.
    fn socket_for_unaccepted(&self, listener: SocketKey, id: ConnectionId) -> Option<PrivateFd> {
        let flow = Flow::new(Transport::Tcp, self.stack.endpoints(id));
        let listener = &self.sockets[listener];
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if !self.network.screens()
            || self.network.admits_replayed(flow)
            || listener.unaccepted.len() as u64 >= limit / 4
        {
            return None;
        }
        let open = || kernel::own_socket(listener.family.raw(), libc::SOCK_STREAM, 0).ok();
        // `accept` needs a free number.
        let _spare = open()?;
        PrivateFd::new(open()?).ok()
    }

    fn keep_unaccepted(
        &mut self,
        listener: SocketKey,
        socket: PrivateFd,
        id: ConnectionId,
        token: Token,
    ) -> Result<(), Errno> {
        let family = self.sockets[listener].family;
        self.sockets[listener].options.inherit(socket.as_raw_fd());
        self.keep_quiet();
        self.restore(id, token, socket.as_raw_fd(), family)?;
        let (_, peer) = self.stack.endpoints(id);
        (self.sockets[listener].unaccepted).push_back(Unaccepted::new(socket, peer));
        Ok(())
    }

    /// Has the kernel finish the connections that the program has closed, since the process is
    /// about to go. Gives the listeners that have to follow.
    pub(crate) fn hand_back_orphans(&mut self) -> Vec<SocketKey> {
        let (mut listeners, mut staying) = (Vec::new(), Vec::new());
        for (id, token) in self.stack.orphans() {
            let has_ended = self.stack.state(id) == TcpState::Closed;
            let stays = has_ended || self.is_better_ended_here(id, token);
            if !stays && self.restore_closed(id, token).is_ok() {
                listeners.extend(self.let_go(id, token));
            } else if self.stack.unacknowledged(id) == 0 {
                self.write_off(token);
            } else {
                staying.push(token);
            }
        }
        self.leave_time_waits();
        if !listeners.is_empty() {
            staying
                .into_iter()
                .for_each(|token| self.steer_alone(token));
        }
        listeners
    }

    /// Has the kernel finish one that the rules no longer let us. Gives the listener to follow.
    pub(crate) fn hand_back_orphan(
        &mut self,
        id: ConnectionId,
        token: Token,
    ) -> Result<Option<SocketKey>, Errno> {
        self.keep_quiet();
        self.restore_closed(id, token)?;
        Ok(self.let_go(id, token))
    }

    /// Gives an accepted connection a flow rule of its own, since its listener's is about to go.
    fn steer_alone(&mut self, token: Token) {
        let lease = &mut self.endpoints[token.0 as usize].lease;
        if let Lease::Accepted { local, remote, .. } = *lease
            && let Ok(own) = self.network.claim_connection(local, remote, true)
        {
            *lease = own;
        }
    }
}

/// Starts a `connect` in the kernel, from the same port if that is free, without waiting for it.
fn connect_again(fd: RawFd, local: Name, remote: Name) -> Option<Errno> {
    let _ = kernel::bind(fd, local.as_bytes());
    let started = kernel::start_connecting(fd, remote.as_bytes());
    started.err().filter(|&errno| errno != Errno::INPROGRESS)
}
