//! Hand-back: our half of a socket goes to its kernel socket, unseen by the peer.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sidewire_engine::SocketKey;
use sidewire_host::firewall::{Flow, Transport};
use sidewire_network::Lease;
use sidewire_repair as repair;
use sidewire_stack::{ConnectionId, ListenerId, TcpState, Token};
use sidewire_sys::address::Name;
use sidewire_sys::{PrivateFd, kernel};

use super::unaccepted::Unaccepted;
use super::{Manager, Origin};
use crate::holders::marks;
use crate::socket::{Connection, Listener, State};
use crate::{events, identity};

/// Starts a `connect` in the kernel, from the same port if that is free, without waiting for it.
fn connect_again(fd: RawFd, local: Name, remote: Name) -> Option<Errno> {
    let _ = kernel::bind(fd, local.as_bytes());
    let started = kernel::start_connecting(fd, remote.as_bytes());
    started.err().filter(|&errno| errno != Errno::INPROGRESS)
}

impl Manager<'_> {
    /// For any state but a connection's. Gives a listener's half, for the caller to hand back.
    pub(crate) fn share(&mut self) -> Option<Listener> {
        self.hand_back_groups();
        self.hand_back_unicast();
        match self.become_shared() {
            State::Listener(listener) => return Some(listener),
            State::Datagram(datagram) => self.end_datagram(datagram),
            _ => {}
        }
        None
    }

    /// Does nothing unless it is an accelerated UDP socket.
    pub(crate) fn hand_back_datagrams(&mut self) {
        if matches!(self.socket.state, State::Datagram(_)) {
            self.share();
        }
    }

    /// For a socket that may have been left with connections or datagrams to give out.
    pub(crate) fn announce_leftovers(&mut self) {
        if self.socket.has_leftovers() {
            self.replace_memberships();
            self.wake(events::READABLE);
        }
    }

    /// For a socket that is about to go into `SCM_RIGHTS`. A connection that only this process has
    /// ever held may be adopted by the one that gets it.
    pub(crate) fn mark_as_passed(&mut self) {
        let socket = &mut *self.socket;
        if socket.origin == Origin::Made(identity::births())
            && (socket.accepted || socket.is_connection() || socket.is_local())
        {
            marks::mark_passed(socket.fd(), socket.accepted);
            socket.standing.exempt();
        } else {
            marks::mark_kernel_only(socket.fd());
        }
    }

    /// Gives the listener that must go too, since its flow rule cannot leave out one connection.
    pub(crate) fn hand_back_connection(
        &mut self,
        connection: Connection,
    ) -> Result<Option<SocketKey>, Errno> {
        let (fd, family, id) = (self.socket.file.fd(), self.socket.family, connection.id);
        let (local, remote) = self.engine.stack.endpoints(id);
        let state = self.engine.stack.state(id);
        let opening = matches!(state, TcpState::SynSent | TcpState::SynReceived);
        // An acknowledged SYN counts as a byte.
        let failed = state == TcpState::Closed
            && !connection.announced
            && self
                .engine
                .stack
                .info(self.engine.now, id)
                .bytes_acknowledged
                == 0;
        let unreported = failed && self.socket.take_connection_error(self.engine).is_some();
        let _cover =
            (connection.frozen && self.network.needs_shelters()).then(|| repair::cover(local));
        if opening || failed {
            self.socket.thaw();
        } else {
            let stamps = self.socket.owed_stamps(self.engine, id);
            let deadlines = self.engine.stack.deadlines(id);
            let restored =
                self.network
                    .restore(self.engine, id, connection.token, fd, family, &stamps);
            self.socket.note_thaw();
            self.socket.carry(deadlines, restored?);
            self.socket.owes_connect = !connection.announced && state != TcpState::Closed;
        }
        self.become_shared();
        let listener = match opening || unreported {
            // Nobody may poll the kernel socket before it is connecting again.
            true => self.network.let_go(self.engine, id, connection.token),
            false => self.slowly(|network, engine| network.let_go(engine, id, connection.token)),
        };
        if opening || unreported {
            // No error can be put on a kernel socket, but our own port 0 refuses at once.
            let target = if opening {
                remote
            } else {
                SocketAddr::new(local.ip(), 0)
            };
            self.socket.error =
                connect_again(fd, Name::new(family, local), Name::new(family, target));
        }
        tracing::debug!("handed the connection from {local} to {remote} to the kernel");
        Ok(listener)
    }

    /// Moves the oldest queued connection to the kernel, or gives it ready for the kernel's queue.
    pub(crate) fn hand_back_next(
        &mut self,
        listener: ListenerId,
    ) -> Result<Option<(ConnectionId, Token)>, Errno> {
        let token = self.network.add_endpoint(self.engine, None, Lease::None);
        let Some(id) = self.engine.stack.accept(listener, token) else {
            self.network.take_endpoint(self.engine, token);
            return Ok(None);
        };
        let moved = match self.socket_for_unaccepted(id) {
            Some(socket) => self.keep_unaccepted(socket, id, token),
            None => {
                let _ = self
                    .network
                    .with_snapshot(self.engine, id, repair::prepare_to_enqueue);
                return Ok(Some((id, token)));
            }
        };
        self.network
            .conclude_move(self.engine, id, token, moved)
            .map(|()| None)
    }

    /// `None` if the kernel's queue can take the connection, or has to for want of descriptors.
    fn socket_for_unaccepted(&self, id: ConnectionId) -> Option<PrivateFd> {
        let flow = Flow::new(Transport::Tcp, self.engine.stack.endpoints(id));
        let listener = &*self.socket;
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
        socket: PrivateFd,
        id: ConnectionId,
        token: Token,
    ) -> Result<(), Errno> {
        let family = self.socket.family;
        self.socket.options.inherit(socket.as_raw_fd());
        self.network.keep_quiet(self.engine);
        self.network.restore(
            self.engine,
            id,
            token,
            socket.as_raw_fd(),
            family,
            &Default::default(),
        )?;
        let (_, peer) = self.engine.stack.endpoints(id);
        (self.socket.unaccepted).push_back(Unaccepted::new(socket, peer));
        Ok(())
    }
}
