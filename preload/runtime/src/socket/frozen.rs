//! A connection's kernel socket, where that is *frozen*: connected, in repair mode, and deaf. The
//! kernel then resets no segment that gets past our flow rules, and `ss` lists the connection.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use libc::{SO_DETACH_FILTER, SO_ERROR, SO_KEEPALIVE, SOL_SOCKET, c_int, epoll_event, pollfd};
use rustix::io::Errno;
use sidewire_engine::clock::NEVER;
use sidewire_engine::{SocketKey, service};
use sidewire_network::Lease;
use sidewire_repair as repair;
use sidewire_repair::Info;
use sidewire_stack::{Instant, TcpState, Token};
use sidewire_sys::{PrivateFd, kernel};
use slotmap::{Key as _, KeyData};

use super::{Connection, Manager, Socket, State};

/// By then no segment from before the flow rule is still inside the kernel.
const GRACE: Duration = Duration::from_millis(100);

/// What the service thread does for frozen sockets.
#[derive(Default)]
pub(crate) struct FrozenSockets {
    /// When to empty each.
    due: BTreeMap<(Instant, SocketKey), Token>,
    /// An epoll set in which an adopted connection's socket reports that it was killed.
    kills: Option<PrivateFd>,
}

impl FrozenSockets {
    pub(crate) fn watch(&self, list: &mut Vec<pollfd>) {
        let kills = self.kills.iter();
        list.extend(kills.map(|it| kernel::poll_entry(it.as_raw_fd(), libc::POLLIN)));
    }

    /// The sockets that may have been killed, after a sleep from which `ready` descriptors woke.
    pub(crate) fn take_killed(&self, ready: impl Fn(RawFd) -> bool) -> Vec<SocketKey> {
        let mut room = [epoll_event { events: 0, u64: 0 }; 64];
        let kills = self
            .kills
            .as_ref()
            .map(AsRawFd::as_raw_fd)
            .filter(|&set| ready(set));
        let count = kills.map_or(0, |set| kernel::epoll_events(set, &mut room));
        (room[..count].iter())
            .map(|it| KeyData::from_ffi(it.u64).into())
            .collect()
    }

    /// A socket that is due to be emptied, if it still has the connection with that token.
    pub(crate) fn take_due(&mut self, now: Instant) -> Option<(SocketKey, Token)> {
        let first = self.due.first_entry().filter(|it| it.key().0 <= now)?;
        Some((first.key().1, first.remove()))
    }

    pub(crate) fn next_due(&self) -> Instant {
        self.due.first_key_value().map_or(NEVER, |it| it.0.0)
    }
}

pub(crate) fn private_copy(fd: RawFd) -> Option<PrivateFd> {
    // SAFETY: the number is not -1, and is used for this call only, which a closed one fails.
    let fd = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
    rustix::io::fcntl_dupfd_cloexec(fd, 0)
        .and_then(PrivateFd::new)
        .ok()
}

impl Socket {
    pub(crate) fn is_frozen(&self) -> bool {
        matches!(
            self.state,
            State::Connection(Connection { frozen: true, .. })
        )
    }

    /// While it is frozen, the kernel socket must not probe the peer and then give up on it.
    pub(crate) fn lend_keep_alive(&self, to_kernel: bool) {
        if self.options.tcp().keep_alive {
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
        let is_filtered = frozen || matches!(self.state, State::Listener(_));
        if is_filtered && (level, name) == (SOL_SOCKET, SO_DETACH_FILTER) {
            return Err(Errno::NOENT);
        }
        kernel::set_option(fd, level, name, value)?;
        match frozen {
            true => self.options.read_back_frozen(fd, level, name, value),
            false => _ = self.options.read_back(fd, level, name, value),
        }
        if frozen && (level, name) == (SOL_SOCKET, SO_KEEPALIVE) {
            self.lend_keep_alive(false);
        }
        Ok(())
    }

    /// For when the kernel socket has left repair mode.
    pub(crate) fn note_thaw(&mut self) {
        if let State::Connection(connection) = &mut self.state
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

impl Manager<'_> {
    /// A *shelter* keeps the kernel from resetting the connection's packets that get past our flow
    /// rules. This makes one, and sees to it that we learn of such packets.
    pub(crate) fn shelter(&mut self) {
        let State::Connection(connection) = self.socket.state else {
            return;
        };
        if self.engine.stack.state(connection.id) == TcpState::Closed {
            return;
        }
        let (local, _) = self.engine.stack.endpoints(connection.id);
        if let Err(reason) = self.network.watch_detours_to(local.ip()) {
            tracing::warn!("{local} may miss packets that come by another interface: {reason}");
        }
        let needs_shelters = self.network.needs_shelters();
        match self.network.lease_mut(connection.token) {
            Lease::Port(port) => port.deafen(),
            // The listener's filter is enough.
            Lease::Accepted { .. } if !needs_shelters => {}
            _ if !connection.frozen => self.freeze_empty(),
            _ => {}
        }
    }

    /// Makes the kernel socket a frozen one that holds no bytes.
    pub(crate) fn freeze_empty(&mut self) {
        let Some(id) = self.socket.connection() else {
            return;
        };
        let (local, remote) = self.engine.stack.endpoints(id);
        self.socket.lend_keep_alive(false);
        let frozen =
            repair::freeze_empty(self.socket.file.fd(), self.socket.family, local, remote).is_ok();
        if let State::Connection(connection) = &mut self.socket.state {
            connection.frozen = frozen;
        }
        if !frozen {
            self.socket.lend_keep_alive(true);
        }
    }

    /// Frees a connection's ports for the next, which on Linux need not wait until the
    /// program has closed this one.
    #[cold]
    pub(crate) fn release_if_ended(&mut self) {
        if let State::Connection(Connection {
            id,
            token,
            frozen: true,
            ..
        }) = self.socket.state
            && self.engine.stack.state(id) == TcpState::Closed
        {
            self.socket.thaw();
            self.slowly(|network, engine| network.release_ended(engine, token));
        }
    }
}

impl Manager<'_> {
    /// For a descriptor that is about to close. A connection's shelter must last while it delivers.
    pub(crate) fn keep_shelter(&mut self) {
        if let State::Connection(Connection {
            id,
            token,
            frozen: true,
            ..
        }) = self.socket.state
            && self.socket.file.descriptors().len() == 1
            && self.engine.stack.unacknowledged(id) > 0
            && self.network.needs_shelters()
        {
            self.network
                .keep_frozen_socket(token, private_copy(self.socket.fd()));
        }
    }

    /// For a socket that was frozen with bytes in its queues, which it would keep and send again.
    pub(super) fn plan_to_empty(&mut self, token: Token) {
        let time = self.engine.now + GRACE;
        if time < self.frozen.next_due() {
            service::nudge();
        }
        self.frozen.due.insert((time, self.socket.key), token);
    }

    /// `ss` lists an adopted connection, so `ss -K` has to end it.
    pub(super) fn watch_for_kill(&mut self) {
        if self.frozen.kills.is_none() {
            self.frozen.kills = kernel::own_epoll_set().ok();
            service::nudge();
        }
        if let Some(set) = &self.frozen.kills {
            // Errors need no asking for. The entry lasts until the socket closes.
            let (edges, key) = (libc::EPOLLET as u32, self.socket.key.data().as_ffi());
            let _ = kernel::epoll_control(
                set.as_raw_fd(),
                libc::EPOLL_CTL_ADD,
                self.socket.fd(),
                edges,
                key,
            );
        }
    }

    pub(crate) fn end_if_killed(&mut self) {
        let fd = self.socket.fd();
        if let Some(id) = self.socket.connection().filter(|_| self.socket.is_frozen())
            && Info::get(fd).is(TcpState::Closed)
            && kernel::int_option(fd, SOL_SOCKET, SO_ERROR) == libc::ECONNABORTED
        {
            self.engine.stack.kill(self.engine.now, id);
            self.engine.transmit();
        }
    }
}
