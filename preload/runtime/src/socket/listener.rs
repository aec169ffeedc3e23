//! Listening. The kernel socket listens too, for whatever arrives by loopback or another interface.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;

use libc::{IPV6_V6ONLY, SO_REUSEADDR, SOCK_CLOEXEC, SOCK_NONBLOCK, SOL_IPV6, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::Candidate;
use sidewire_drivers::Protocol;
use sidewire_repair::{AcceptQueue, Info, hold_port};
use sidewire_stack::{Binding, ListenerId, TcpState, Token};
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::{filter, kernel};

use super::{Connection, Options, Role, Socket};
use crate::network::{Claim, Lease};
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{self, SocketKey};
use crate::wait::Interest;

/// Our connections are accepted first, but only so many in a row.
const LONGEST_RUN: u8 = 64;

pub(crate) struct Listener {
    pub(crate) id: ListenerId,
    pub(crate) token: Token,
    /// Calls that have found a connection of ours.
    calls: u8,
    /// Runs beside the stack's queue, since those peers believe that they are connected.
    guarded: VecDeque<Option<sidewire_guardian::Guarded>>,
}

/// A new descriptor and its peer, by the half that had the connection.
#[derive(Clone, Copy)]
pub(crate) enum Accepted {
    Ours(RawFd, Name),
    Kernels(RawFd, Name),
}

impl Socket {
    /// A connection takes its listener's options as its handshake ends.
    pub(crate) fn note_new_options(&mut self) {
        let fd = self.file.fd();
        if !matches!(self.role, Role::Fresh) && Info::get(fd).is(TcpState::Listen) {
            self.queued_unlike = AcceptQueue::of(fd).length as u32;
        }
    }
}

impl Runtime {
    /// The address that the kernel has for the socket. Unless it is accelerated already, that must
    /// be one that we could serve.
    pub(super) fn binding_of(&self, key: SocketKey) -> Result<Binding, Reason> {
        let socket = &self.sockets[key];
        let fd = socket.file.fd();
        let address =
            kernel::local_address(fd).map_err(|errno| Reason::System("getsockname", errno))?;
        let is_group = socket.protocol == Protocol::Udp && address.ip().is_multicast();
        if !socket.is_ours()
            && !is_group
            && address::specified(address.ip()).is_some_and(|ip| !address::is_routable(ip))
        {
            return Err(Reason::Address(address.ip()));
        }
        Ok(Binding {
            address,
            v6_only: socket.family == Family::Ipv6
                && kernel::int_option(fd, SOL_IPV6, IPV6_V6ONLY) != 0,
            interface: match is_group {
                // The scope of an IPv6 group binds the socket to its interface.
                true => Some(kernel::int_option(
                    fd,
                    libc::SOL_SOCKET,
                    super::options::SO_BINDTOIFINDEX,
                ) as u32)
                .filter(|&index| index != 0),
                false => socket.options.tcp.interface,
            },
        })
    }

    pub(crate) fn listen(&mut self, key: SocketKey, backlog: c_int) -> Outcome<()> {
        let socket = &mut self.sockets[key];
        if matches!(socket.role, Role::Fresh) && std::mem::take(&mut socket.was_connected) {
            fail_to_connect(socket.file.fd(), socket.family);
        }
        let socket = &self.sockets[key];
        match &socket.role {
            Role::Fresh if socket.protocol == Protocol::Tcp => {
                match self.start_listening(key, backlog) {
                    Ok(result) => Ok(result?),
                    Err(reason) => Err(self.decline(key, reason)),
                }
            }
            Role::Listener(listener) => {
                kernel::listen(socket.file.fd(), backlog)?;
                self.stack.set_backlog(listener.id, backlog as u32 as usize);
                Ok(())
            }
            Role::Connection(_) => Err(Errno::INVAL.into()),
            _ => Err(Stop::Kernel),
        }
    }

    /// Steers first where it can: a connection that the kernel took in between would be lost.
    fn start_listening(
        &mut self,
        key: SocketKey,
        backlog: c_int,
    ) -> Result<Result<(), Errno>, Reason> {
        let fd = self.sockets[key].file.fd();
        let mut claim = self.claim_of_listener(key)?;
        if let Some(reason) = self.obstacle_to_listening(key, &claim)? {
            return Ok(kernel::listen(fd, backlog).map(|()| self.become_pending(key, reason)));
        }
        if claim.binding.address.port() == 0 {
            if let Err(errno) = kernel::listen(fd, backlog) {
                return Ok(Err(errno));
            }
            claim.binding = self.binding_of(key)?;
        } else if self.are_in_use(
            [&claim],
            kernel::int_option(fd, SOL_SOCKET, SO_REUSEADDR) != 0,
        )[0]
        {
            return Err(Reason::PortInUse);
        }
        let lease = Lease::Claim(self.network.claim(claim)?);
        let token = self.add_endpoint(Some(key), lease);
        if let Err(errno) = kernel::listen(fd, backlog) {
            self.remove_endpoint(token);
            return Ok(Err(errno));
        }
        self.become_listener(key, claim.binding, backlog, token);
        Ok(Ok(()))
    }

    /// Takes on kernel listeners, except where the kernel has connections on their ports. Gives
    /// those that it refuses. Many take hardly longer than one, since the kernel's table is slow.
    pub(crate) fn adopt_listeners(&mut self, keys: &[SocketKey]) -> Vec<(SocketKey, Reason)> {
        let (mut wanted, mut claims, mut refused) = (Vec::new(), Vec::new(), Vec::new());
        for &key in keys {
            let claim = self.claim_of_listener(key).and_then(|claim| {
                let obstacle = self.obstacle_to_listening(key, &claim)?;
                obstacle.map_or(Ok(()), Err)?;
                // Last, since this refusal is for good, and holds for its connections too.
                self.sockets[key].options.timestamps.check_portable()?;
                Ok(claim)
            });
            match claim {
                Ok(claim) => wanted.push((key, claim)),
                Err(reason) => refused.push((key, reason)),
            }
        }
        let in_use = self.are_in_use(wanted.iter().map(|it| &it.1), true);
        for ((key, claim), is_in_use) in wanted.into_iter().zip(in_use) {
            let steered = match is_in_use {
                true => Err(Reason::PortInUse),
                false => self.network.claim(claim),
            };
            match steered {
                Ok(id) => claims.push((key, claim, Lease::Claim(id))),
                Err(reason) => refused.push((key, reason)),
            }
        }
        // A connection may have come while the rules were being made.
        let in_use = self.are_in_use(claims.iter().map(|it| &it.1), true);
        for ((key, claim, lease), is_in_use) in claims.into_iter().zip(in_use) {
            if is_in_use {
                self.surrender(lease);
                refused.push((key, Reason::PortInUse));
            } else {
                let backlog = AcceptQueue::of(self.sockets[key].file.fd()).backlog;
                let token = self.add_endpoint(Some(key), lease);
                self.become_listener(key, claim.binding, backlog, token);
            }
        }
        refused
    }

    /// Why the kernel has to do a listener's handshakes, if it has.
    fn obstacle_to_listening(
        &mut self,
        key: SocketKey,
        claim: &Claim,
    ) -> Result<Option<Reason>, Reason> {
        if self.sockets[key].options.reuse_port {
            return Ok(Some(Reason::ReusePort));
        }
        let fd = self.sockets[key].file.fd();
        self.join_network_for_tcp(fd)?;
        self.network.sysctls.check_listener(fd)?;
        self.network.look_for_metrics()?;
        let obstacle = self.network.obstacle_to_listeners();
        if obstacle.is_some() {
            // So that the first connection does not wait for a device to open.
            self.network.open_links_for(claim)?;
        }
        Ok(obstacle)
    }

    /// The family and options of the connection that the listener `fd` has just had from its kernel
    /// socket, if we know them.
    pub(crate) fn inheritance_of(&mut self, fd: RawFd) -> Option<(Family, Options)> {
        let socket = &mut self.sockets[table::socket(fd)?];
        let is_followed = match socket.role {
            Role::Listener(_) | Role::Pending(_) => true,
            Role::Shared => self.sharing.is_untouched(socket.known_since),
            _ => false,
        };
        let is_alike = socket.queued_unlike == 0;
        socket.queued_unlike = socket.queued_unlike.saturating_sub(1);
        (is_followed && is_alike).then(|| (socket.family, socket.options.of_accepted()))
    }

    fn claim_of_listener(&self, key: SocketKey) -> Result<Claim, Reason> {
        let binding = self.tcp_binding_of(key)?;
        let selection = crate::start::settings().selection();
        selection.check(Candidate::Listener(binding.address))?;
        Ok(Claim {
            protocol: Protocol::Tcp,
            binding,
            remote: None,
        })
    }

    fn become_listener(&mut self, key: SocketKey, binding: Binding, backlog: c_int, token: Token) {
        let options = &self.sockets[key].options.tcp;
        let id = self
            .stack
            .listen(binding, backlog as u32 as usize, options, token);
        let listener = Listener {
            id,
            token,
            calls: 0,
            guarded: VecDeque::new(),
        };
        self.set_role(key, Role::Listener(listener));
        self.filter_listener(key);
        tracing::debug!("listening on {}, accelerated", binding.address);
    }

    /// `shutdown` of a listener, which may listen again.
    pub(super) fn stop_listening(&mut self, key: SocketKey) -> Outcome<()> {
        kernel::shut_down(self.sockets[key].file.fd())?;
        self.sockets[key].has_listened = true;
        if let Role::Listener(listener) = self.set_role(key, Role::Fresh) {
            filter::detach(self.sockets[key].file.fd());
            let lease = self.end_listener(listener);
            self.network.end_lease(lease);
        }
        Ok(())
    }

    /// Gives the connections that it accepted flow rules of their own, and returns the port's.
    pub(crate) fn end_listener(&mut self, listener: Listener) -> Lease {
        let Listener {
            id, token, guarded, ..
        } = listener;
        self.endpoints[token.0 as usize].owner = None;
        self.drive();
        self.stack.close_listener(self.now, id);
        self.pump();
        for place in guarded {
            self.network.unguard(place);
        }
        let lease = &self.endpoints[token.0 as usize].lease;
        if let Some(port) = self.network.port_of(lease) {
            self.leave_time_waits_on(port);
        }
        for connection in self.accepted_by(token).collect::<Vec<_>>() {
            if let Err(reason) = self.outlive_listener(connection, token) {
                tracing::info!("a connection cannot be steered without its listener: {reason}");
                self.hand_back_endpoint(connection);
            }
        }
        if self.accepted_by(token).next().is_some() {
            self.endpoints[token.0 as usize].awaits_connections = true;
            return Lease::None;
        }
        self.take_endpoint(token)
    }

    /// Gives a connection what its listener has done for it: a flow rule, a shelter and its port.
    fn outlive_listener(&mut self, token: Token, of: Token) -> Result<(), Reason> {
        // It may have ended while an earlier one was handed back.
        let Some(endpoint) = self.endpoints.get_mut(token.0 as usize) else {
            return Ok(());
        };
        let (local, remote) = match endpoint.lease {
            Lease::Accepted {
                listener,
                local,
                remote,
            } if listener == of => (local, remote),
            _ => return Ok(()),
        };
        endpoint.lease = self.network.claim_connection(local, remote, true)?;
        if let Some(owner) = endpoint.owner {
            self.shelter(owner);
            let socket = &self.sockets[owner];
            if !socket.is_frozen() {
                hold_port(socket.file.fd(), socket.family, local);
            }
        }
        Ok(())
    }

    /// The connection stays as it is if the kernel cannot take it.
    fn hand_back_endpoint(&mut self, token: Token) {
        match self.endpoints[token.0 as usize].owner {
            Some(owner) => _ = self.hand_back(&[owner]),
            None => {
                let orphan = self.stack.orphans().into_iter().find(|it| it.1 == token);
                let _ = orphan.map(|(id, _)| self.hand_back_orphan(id, token));
            }
        }
    }

    /// Has a listener's kernel socket drop the segments that get past its flow rules, as those in
    /// IP fragments do. It would answer them with resets.
    pub(crate) fn filter_listener(&self, key: SocketKey) {
        let socket = &self.sockets[key];
        if let Role::Listener(listener) = &socket.role {
            let lease = &self.endpoints[listener.token.0 as usize].lease;
            if let Err(errno) = filter::attach(socket.file.fd(), &self.network.filter_like(lease)) {
                tracing::warn!("the kernel will reset segments that come in IP fragments: {errno}");
                filter::detach(socket.file.fd());
            }
        }
    }

    /// For before a listener's kernel socket is given connections, which would inherit its filter.
    pub(crate) fn unfilter_listener(&mut self, fd: RawFd, token: Token) {
        if self.network.needs_shelters() {
            let endpoints = self.accepted_by(token);
            let owners = endpoints.filter_map(|it| self.endpoints[it.0 as usize].owner);
            (owners.collect::<Vec<_>>().into_iter()).for_each(|key| self.shelter(key));
        }
        filter::detach(fd);
    }

    /// Guards the connections that have joined the socket's queue, if it is a listener.
    #[inline]
    pub(crate) fn guard_queue(&mut self, key: SocketKey) {
        if let Role::Listener(Listener { id, guarded, .. }) = &mut self.sockets[key].role {
            let newcomers = self.stack.queued(*id, guarded.len());
            guarded.extend(newcomers.map(|(local, remote)| self.network.guard(local, remote)));
        }
    }

    fn try_accept(
        &mut self,
        key: SocketKey,
        flags: c_int,
        ask_kernel: bool,
    ) -> Outcome<Option<Accepted>> {
        let Role::Listener(listener) = &mut self.sockets[key].role else {
            return Err(Stop::Restart);
        };
        let (id, token) = (listener.id, listener.token);
        let ours = self.stack.can_accept(id);
        let kernel_first = if ours {
            listener.calls = listener.calls.wrapping_add(1);
            listener.calls.is_multiple_of(LONGEST_RUN)
        } else {
            ask_kernel
        };
        let fd = self.sockets[key].file.fd();
        // Nobody else in the process can take it in between, so this does not block.
        if kernel_first && kernel::readiness(fd, libc::POLLIN) & libc::POLLIN != 0 {
            let (new, name) = kernel::accept(fd, flags)?;
            filter::detach(new);
            self.detach(new);
            return Ok(Some(Accepted::Kernels(new, name)));
        }
        if ours {
            self.accept_ours(key, id, token, flags)
        } else {
            Ok(None)
        }
    }

    fn accept_ours(
        &mut self,
        key: SocketKey,
        id: ListenerId,
        listener: Token,
        flags: c_int,
    ) -> Outcome<Option<Accepted>> {
        let family = self.sockets[key].family;
        let fd = kernel::socket(family.raw(), libc::SOCK_STREAM | flags, 0)
            .inspect_err(|&errno| self.network.incidents.note_errno(errno))?;
        self.detach(fd);
        if !table::has_room_for(fd) {
            let _ = kernel::close(fd);
            return Err(Errno::MFILE.into());
        }
        let mut socket = Socket::new(family, Protocol::Tcp, flags & SOCK_NONBLOCK != 0);
        socket.accepted = true;
        socket.options = self.sockets[key].options.inherit(fd);
        let new = self.add_socket(fd, socket);
        let token = self.add_endpoint(Some(new), Lease::None);
        let Some(id) = self.stack.accept(id, token) else {
            self.remove_endpoint(token);
            self.detach(fd);
            let _ = kernel::close(fd);
            return Ok(None);
        };
        let (local, remote) = self.stack.endpoints(id);
        self.endpoints[token.0 as usize].lease = Lease::Accepted {
            listener,
            local,
            remote,
        };
        self.sockets[new].role = Role::Connection(Connection {
            id,
            token,
            announced: true,
            frozen: false,
        });
        self.shelter(new);
        self.guard(token, local, remote);
        if let Role::Listener(listener) = &mut self.sockets[key].role {
            self.network.unguard(listener.guarded.pop_front().flatten());
        }
        self.traffic = true;
        self.pump();
        Ok(Some(Accepted::Ours(fd, Name::new(family, remote))))
    }
}

/// Some kernels refuse `listen` on a socket that has ever connected. This gives the kernel socket
/// such a past, so that the running kernel decides.
fn fail_to_connect(fd: RawFd, family: Family) {
    let nowhere = match family {
        Family::Ipv4 => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
        Family::Ipv6 => SocketAddr::from((Ipv6Addr::LOCALHOST, 0)),
    };
    let _ = kernel::start_connecting(fd, Name::new(family, nowhere).as_bytes());
    let _ = kernel::disconnect(fd);
    kernel::int_option(fd, SOL_SOCKET, libc::SO_ERROR);
}

impl Section {
    pub(crate) fn accept(&mut self, key: SocketKey, flags: c_int) -> Outcome<Accepted> {
        let socket = &self.sockets[key];
        match socket.role {
            _ if flags & !(SOCK_CLOEXEC | SOCK_NONBLOCK) != 0 => return Err(Stop::Kernel),
            Role::Listener(_) => {}
            Role::Shared => {
                let unaccepted = self.take_unaccepted(key, flags)?;
                return unaccepted.ok_or_else(|| self.await_kernels_queue(key));
            }
            _ => return Err(Stop::Kernel),
        }
        let patience = socket.patience(0, socket.options.receive_timeout);
        self.drive();
        let accept = |runtime: &mut Runtime, ask_kernel| runtime.try_accept(key, flags, ask_kernel);
        self.block_on(key, patience, Interest::Input, accept)?
            .ok_or(Errno::AGAIN.into())
    }

    /// A call that blocked in the kernel would keep a shared listener from being adopted, so it
    /// goes there only when a connection waits. If another process is quicker, it blocks after all.
    #[cold]
    fn await_kernels_queue(&mut self, key: SocketKey) -> Stop {
        let socket = &self.sockets[key];
        let patience = socket.patience(0, socket.options.receive_timeout);
        let listens = kernel::int_option(socket.file.fd(), SOL_SOCKET, libc::SO_ACCEPTCONN) != 0;
        if patience.is_none() || !listens {
            return Stop::Kernel;
        }
        self.drive();
        let waited = self.block_on(key, patience, Interest::Input, |runtime, ask_kernel| {
            let socket = &runtime.sockets[key];
            if !matches!(socket.role, Role::Shared) || socket.has_leftovers() {
                return Err(Stop::Restart);
            }
            let is_ready = ask_kernel && kernel::readiness(socket.file.fd(), libc::POLLIN) != 0;
            Ok(is_ready.then_some(Stop::Kernel))
        });
        waited.map_or_else(|stop| stop, |ready| ready.unwrap_or(Errno::AGAIN.into()))
    }
}
