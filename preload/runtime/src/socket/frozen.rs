//! A connection's kernel socket, where that is *frozen*: connected, in repair mode, and deaf. The
//! kernel then resets no segment that gets past our flow rules, and `ss` lists the connection.

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use libc::{SO_DETACH_FILTER, SO_KEEPALIVE, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_host::PrivateFd;
use sidewire_stack::{Instant, TcpState, Token};

use super::{Connection, Role, Socket};
use crate::clock::NEVER;
use crate::hand_over::repair;
use crate::kernel;
use crate::network::Lease;
use crate::runtime::Runtime;
use crate::table::{self, SocketKey};

/// By then no segment from before the flow rule is still inside the kernel.
const GRACE: Duration = Duration::from_millis(100);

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
        if frozen && (level, name) == (SOL_SOCKET, SO_DETACH_FILTER) {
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
    /// Where the connection's packets could reach the kernel, sees to it
    /// that the kernel does not reset them, and that we learn of them.
    pub(crate) fn shelter(&mut self, key: SocketKey) {
        let Role::Connection(connection) = self.sockets[key].role else {
            return;
        };
        if !self.network.needs_shelters() || self.stack.state(connection.id) == TcpState::Closed {
            return;
        }
        let (local, _) = self.stack.endpoints(connection.id);
        if let Err(reason) = self.network.watch_detours_to(local.ip()) {
            tracing::warn!("{local} may miss packets that come by another interface: {reason}");
        }
        match &mut self.endpoints[connection.token.0 as usize].lease {
            Lease::Port(port) => port.deafen(),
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
                self.network
                    .end_lease(std::mem::replace(lease, Lease::None));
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
    pub(crate) fn keep_shelters(&mut self, frozen: &HashMap<Token, RawFd>) {
        for (id, token) in self.stack.orphans() {
            if let Some(&fd) = frozen
                .get(&token)
                .filter(|_| self.stack.unacknowledged(id) > 0)
            {
                let copy = self
                    .network
                    .needs_shelters()
                    .then(|| private_copy(fd))
                    .flatten();
                if copy.is_none() {
                    // It would keep another socket from taking the connection.
                    repair::thaw(fd);
                }
                self.endpoints[token.0 as usize].frozen = copy;
            }
        }
    }

    /// For a socket that was frozen with bytes in its queues, which it would keep and send again.
    pub(crate) fn plan_to_empty(&mut self, key: SocketKey) {
        if let Some(id) = self.sockets[key].connection() {
            if self.sharing.to_empty.is_empty() {
                self.service.nudge();
            }
            self.sharing.to_empty.push_back((self.now + GRACE, key, id));
        }
    }

    /// Says when the next is due.
    pub(crate) fn empty_frozen_sockets(&mut self) -> Instant {
        let now = self.now;
        while let Some((_, key, id)) = self.sharing.to_empty.pop_front_if(|it| it.0 <= now) {
            let socket = self.sockets.get(key);
            if socket.is_some_and(|it| it.is_frozen() && it.connection() == Some(id)) {
                self.freeze_empty(key);
            }
        }
        self.sharing.to_empty.front().map_or(NEVER, |it| it.0)
    }
}
