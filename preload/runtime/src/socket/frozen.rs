//! A connection's kernel socket, where that is *frozen*: connected, in repair mode, and deaf. The
//! kernel then resets no segment that gets past our flow rules, and `ss` lists the connection.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use libc::{SO_DETACH_FILTER, SO_ERROR, SO_KEEPALIVE, SOL_SOCKET, c_int, epoll_event, pollfd};
use rustix::io::Errno;
use sidewire_repair as repair;
use sidewire_repair::Info;
use sidewire_stack::{ConnectionId, Instant, TcpState, Token};
use sidewire_sys::{PrivateFd, kernel};

use super::{Connection, Role, Socket};
use crate::clock::NEVER;
use crate::network::Lease;
use crate::runtime::Runtime;
use crate::table::{self, SocketKey};

/// By then no segment from before the flow rule is still inside the kernel.
const GRACE: Duration = Duration::from_millis(100);

/// What the service thread does for frozen sockets.
#[derive(Default)]
pub(crate) struct FrozenSockets {
    /// When to empty each.
    due: BTreeMap<(Instant, SocketKey), ConnectionId>,
    /// An epoll set in which an adopted connection's socket reports that it was killed.
    kills: Option<PrivateFd>,
}

impl FrozenSockets {
    pub(crate) fn watch(&self, list: &mut Vec<pollfd>) {
        let kills = self.kills.iter();
        list.extend(kills.map(|it| kernel::poll_entry(it.as_raw_fd(), libc::POLLIN)));
    }
}

fn private_copy(fd: RawFd) -> Option<PrivateFd> {
    // SAFETY: the number is not -1, and is used for this call only, which a closed one fails.
    let fd = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
    rustix::io::fcntl_dupfd_cloexec(fd, 0)
        .and_then(PrivateFd::new)
        .ok()
}

impl Socket {
    pub(crate) fn is_frozen(&self) -> bool {
        matches!(self.role, Role::Connection(Connection { frozen: true, .. }))
    }

    /// While it is frozen, the kernel socket must not probe the peer and then give up on it.
    pub(crate) fn lend_keep_alive(&self, to_kernel: bool) {
        if self.options.tcp.keep_alive {
            let _ =
                kernel::set_int_option(self.file.fd(), SOL_SOCKET, SO_KEEPALIVE, to_kernel.into());
        }
    }

    /// Sets an option on the kernel socket, and keeps a frozen one as it has to be.
    pub(super) fn set_in_kernel(
        &mut self,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Result<(), Errno> {
        let (fd, frozen) = (self.file.fd(), self.is_frozen());
        let is_filtered = frozen || matches!(self.role, Role::Listener(_));
        if is_filtered && (level, name) == (SOL_SOCKET, SO_DETACH_FILTER) {
            return Err(Errno::NOENT);
        }
        kernel::set_option(fd, level, name, value)?;
        let (keep_alive, max_segment) = (self.options.tcp.keep_alive, self.options.tcp.max_segment);
        self.options.read_back(fd, level, name, value);
        if frozen {
            self.options.tcp.max_segment = max_segment;
            match (level, name) {
                (SOL_SOCKET, SO_KEEPALIVE) => self.lend_keep_alive(false),
                _ => self.options.tcp.keep_alive = keep_alive,
            }
        }
        Ok(())
    }

    /// For when the kernel socket has left repair mode.
    pub(crate) fn note_thaw(&mut self) {
        if let Role::Connection(connection) = &mut self.role
            && std::mem::take(&mut connection.frozen)
        {
            self.lend_keep_alive(true);
        }
    }

    /// Makes a frozen kernel socket an unconnected one.
    pub(crate) fn thaw(&mut self) {
        if self.is_frozen() {
            repair::thaw(self.file.fd());
            self.note_thaw();
        }
    }
}

impl Runtime {
    /// Sees to it that the kernel does not reset the connection's packets that get past our flow
    /// rules, and that we learn of them.
    pub(crate) fn shelter(&mut self, key: SocketKey) {
        let Role::Connection(connection) = self.sockets[key].role else {
            return;
        };
        if self.stack.state(connection.id) == TcpState::Closed {
            return;
        }
        let (local, _) = self.stack.endpoints(connection.id);
        if let Err(reason) = self.network.watch_detours_to(local.ip()) {
            tracing::warn!("{local} may miss packets that come by another interface: {reason}");
        }
        match &mut self.endpoints[connection.token.0 as usize].lease {
            Lease::Port(port) => port.deafen(),
            // The listener's filter is enough.
            Lease::Accepted { .. } if !self.network.needs_shelters() => {}
            _ if !connection.frozen => self.freeze_empty(key),
            _ => {}
        }
    }

    /// Makes the kernel socket a frozen one that holds no bytes.
    fn freeze_empty(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        let Some(id) = socket.connection() else {
            return;
        };
        let (local, remote) = self.stack.endpoints(id);
        socket.lend_keep_alive(false);
        let frozen = repair::freeze_empty(socket.file.fd(), socket.family, local, remote).is_ok();
        if let Role::Connection(connection) = &mut socket.role {
            connection.frozen = frozen;
        }
        if !frozen {
            socket.lend_keep_alive(true);
        }
    }

    /// Frees a connection's ports for the next, which on Linux need not wait until the
    /// program has closed this one.
    #[cold]
    pub(crate) fn release_if_ended(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        if let Role::Connection(Connection {
            id,
            token,
            frozen: true,
            ..
        }) = socket.role
            && self.stack.state(id) == TcpState::Closed
        {
            socket.thaw();
            self.end_pass(token);
            let lease = &mut self.endpoints[token.0 as usize].lease;
            if matches!(lease, Lease::Claim(_)) {
                let lease = std::mem::replace(lease, Lease::None);
                self.end_lease(lease, self.endpoints[token.0 as usize].connection);
            }
        }
    }

    /// For a descriptor that is about to close. A connection's shelter must last while it delivers.
    pub(crate) fn keep_shelter(&mut self, fd: RawFd) {
        let Some(socket) = table::socket(fd).map(|key| &self.sockets[key]) else {
            return;
        };
        if let Role::Connection(Connection {
            id,
            token,
            frozen: true,
            ..
        }) = socket.role
            && socket.file.descriptors.len() == 1
            && self.stack.unacknowledged(id) > 0
            && self.network.needs_shelters()
        {
            self.endpoints[token.0 as usize].frozen = private_copy(fd);
        }
    }

    /// The same at the exit, for the closed connections that still have something to deliver.
    pub(crate) fn keep_shelters(&mut self, mut frozen: HashMap<Token, RawFd>) {
        for (id, token) in self.stack.orphans() {
            if self.stack.unacknowledged(id) > 0
                && self.network.needs_shelters()
                && let Some(copy) = frozen.get(&token).and_then(|&fd| private_copy(fd))
            {
                frozen.remove(&token);
                self.endpoints[token.0 as usize].frozen = Some(copy);
            }
        }
        // They would keep other sockets from taking their connections.
        frozen.into_values().for_each(repair::thaw);
    }

    /// For a socket that was frozen with bytes in its queues, which it would keep and send again.
    pub(crate) fn plan_to_empty(&mut self, key: SocketKey) {
        let (time, first) = (self.now + GRACE, self.frozen.due.first_key_value());
        if first.is_none_or(|(&(first, _), _)| time < first) {
            self.service.nudge();
        }
        let id = self.sockets[key].connection();
        self.frozen.due.extend(id.map(|id| ((time, key), id)));
    }

    /// `ss` lists an adopted connection, so `ss -K` has to end it.
    pub(crate) fn watch_for_kill(&mut self, key: SocketKey) {
        if self.frozen.kills.is_none() {
            self.frozen.kills = kernel::own_epoll_set().ok();
            self.service.nudge();
        }
        if let Some(set) = &self.frozen.kills {
            // Errors need no asking for. The entry lasts until the socket closes.
            let (fd, edges) = (self.sockets[key].file.fd(), libc::EPOLLET as u32);
            let _ =
                kernel::epoll_control(set.as_raw_fd(), libc::EPOLL_CTL_ADD, fd, edges, key as u64);
        }
    }

    /// Does what is due, after a sleep from which `ready` descriptors woke. Says when to come again.
    pub(crate) fn tend_frozen_sockets(&mut self, ready: impl Fn(RawFd) -> bool) -> Instant {
        let kills = self.frozen.kills.as_ref().map(AsRawFd::as_raw_fd);
        if let Some(set) = kills.filter(|&set| ready(set)) {
            let mut room = [epoll_event { events: 0, u64: 0 }; 64];
            let count = kernel::epoll_events(set, &mut room);
            (room[..count].iter()).for_each(|event| self.end_if_killed(event.u64 as SocketKey));
        }
        while let Some(first) = self.frozen.due.first_entry() {
            let ((time, key), id) = (*first.key(), *first.get());
            if time > self.now {
                return time;
            }
            first.remove();
            if (self.sockets.get(key))
                .is_some_and(|it| it.is_frozen() && it.connection() == Some(id))
            {
                self.freeze_empty(key);
            }
        }
        NEVER
    }

    fn end_if_killed(&mut self, key: SocketKey) {
        let Some(socket) = self.sockets.get(key).filter(|it| it.is_frozen()) else {
            return;
        };
        let fd = socket.file.fd();
        if let Some(id) = socket.connection()
            && Info::get(fd).is(TcpState::Closed)
            && kernel::int_option(fd, SOL_SOCKET, SO_ERROR) == libc::ECONNABORTED
        {
            self.stack.kill(self.now, id);
            self.pump();
        }
    }
}
