//! Opening and ending TCP connections.

use std::net::{IpAddr, Shutdown, SocketAddr};

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::{self, Candidate};
use sidewire_engine::{Engine, Limit};
use sidewire_host::RouteQuery;
use sidewire_network::Lease;
use sidewire_stack::{Route, TcpError, TcpState};
use sidewire_sys::address::{self, Name};

use super::{Connection, Manager, Refusal, Socket, State};
use crate::outcome::{Outcome, Stop, errno_of};

/// Who does a connection's handshake.
enum Opener {
    Us,
    Kernel,
}

/// What is left to do of a `connect`.
#[derive(Default)]
pub(crate) enum Connecting {
    #[default]
    Done,
    /// It may wait for the handshake, and has this error if it does not.
    Unfinished(Errno),
}

impl Manager<'_> {
    /// `connect` of a TCP socket that is no listener of ours, as far as it goes without waiting.
    pub(crate) fn connect(&mut self, name: &[u8]) -> Result<Connecting, Refusal> {
        let disconnects = address::raw_family(name) == Some(libc::AF_UNSPEC);
        match self.socket.state {
            State::Fresh => match self.open_connection(name)? {
                Opener::Us => return Ok(Connecting::Unfinished(Errno::INPROGRESS)),
                Opener::Kernel => return Ok(self.connect_by_kernel(name)?),
            },
            State::Connection(_) if name.len() < 2 => return Err(Errno::INVAL.into()),
            State::Connection(_) if disconnects => self.disconnect()?,
            State::Connection(it) if it.announced => return Err(Errno::ISCONN.into()),
            State::Connection(_) => return Ok(Connecting::Unfinished(Errno::ALREADY)),
            State::Shared | State::Pending(_) if !disconnects && self.socket.owes_connect => {
                self.socket.owes_connect = false;
            }
            State::Shared | State::Pending(_) if self.socket.error.is_some() => {
                self.socket.take_error()?
            }
            State::Pending(_) if !disconnects => return Ok(self.connect_by_kernel(name)?),
            _ => return Err(Stop::Kernel.into()),
        }
        Ok(Connecting::Done)
    }

    fn connect_by_kernel(&mut self, name: &[u8]) -> Outcome<Connecting> {
        match self.start_kernels_handshake(name) {
            Ok(()) => Ok(Connecting::Done),
            Err(errno @ (Errno::INPROGRESS | Errno::ALREADY)) => Ok(Connecting::Unfinished(errno)),
            Err(errno) => Err(errno.into()),
        }
    }

    fn open_connection(&mut self, name: &[u8]) -> Result<Opener, Refusal> {
        let family = self.socket.family;
        let remote =
            address::parse(name).filter(|_| address::raw_family(name) == Some(family.raw()));
        let remote = remote.ok_or(Stop::Kernel)?;
        match self.start_connecting(remote) {
            Ok(Some(connection)) => {
                self.socket.error = None;
                self.set_state(State::Connection(connection?));
                self.shelter();
                self.engine.note_traffic(true);
                self.engine.transmit();
                Ok(Opener::Us)
            }
            Ok(None) => Ok(Opener::Kernel),
            Err(Reason::NoRoute(errno @ (Errno::NETUNREACH | Errno::HOSTUNREACH))) => {
                Err(errno.into())
            }
            Err(reason) if self.stays_on_host(remote, &reason) => {
                self.become_local();
                Err(Stop::Restart.into())
            }
            Err(reason) => Err(Refusal::Decline(reason)),
        }
    }

    /// For a connection that no device is going to carry, for that reason.
    fn stays_on_host(&self, remote: SocketAddr, reason: &Reason) -> bool {
        !reason.is_excused() && self.follows_local() && crate::local::is_on_this_host(remote.ip())
    }

    /// `None` if the kernel has to do the handshake.
    fn start_connecting(
        &mut self,
        remote: SocketAddr,
    ) -> Result<Option<Result<Connection, TcpError>>, Reason> {
        if !address::is_routable(remote.ip()) || remote.port() == 0 {
            return Err(Reason::Address(remote.ip()));
        }
        if self.socket.has_listened {
            return Err(Reason::Feature("connect after listen"));
        }
        let bound = self.tcp_binding_of()?;
        if remote.is_ipv4() && bound.v6_only {
            return Err(Reason::MixedFamilies);
        }
        let selection = settings::current().selection();
        selection.check_server(remote)?;
        self.join_network_for_tcp()?;
        let query = self
            .socket
            .options
            .route_query(bound.address.ip(), remote.ip())?;
        if self.network.obstacle_to_handshakes().is_some() || self.socket.options.reuse_port() {
            // A rule may translate the address, or route it by its ports, so this route need not
            // be the connection's. A missing device is still best found before the handshake.
            if bound.address.port() == 0 {
                // The kernel does not know of our closed connections, whose flow rules may remain.
                self.bind_to_clear_port(bound.address);
            }
            return match self.slowly(|network, engine| network.route(engine, query)) {
                Err(reason @ Reason::Unavailable(_)) => Err(reason),
                _ => Ok(None),
            };
        }
        let route = self.route_for_connection(query)?;
        if self.engine.links.is_multipath(&route) {
            // The next hop depends on the port, and the source address on the next hop.
            return Ok(None);
        }
        self.engine.links.check_metrics(query)?;
        let mut local = SocketAddr::new(route.source, bound.address.port());
        let (client, server) = (local.ip(), remote);
        selection.check(Candidate::Connection { client, server })?;
        if self
            .slowly(|network, engine| network.serve_detours(engine, client, remote.ip()))
            .is_err()
        {
            return Ok(None);
        }
        if local.port() == 0 {
            if let Some(port) = self.slowly(|network, engine| network.take_port(engine, local.ip()))
                && let Ok(connection) = self.send_syn(port.address(), remote, Lease::Port(port))
            {
                return Ok(Some(Ok(connection)));
            }
            self.network.incidents().reach(Limit::PortPool);
            local.set_port(self.reserve_port(local)?);
        }
        let lease =
            self.slowly(|network, engine| network.claim_connection(engine, local, remote, false))?;
        Ok(Some(self.send_syn(local, remote, lease)))
    }

    fn route_for_connection(&mut self, query: RouteQuery) -> Result<Route, Reason> {
        let route = self.slowly(|network, engine| network.route(engine, query))?;
        // Opening a device takes long enough to spoil the first round-trip sample.
        self.engine.now = sidewire_engine::clock::now();
        address::is_routable(route.source)
            .then_some(route)
            .ok_or(Reason::Address(route.source))
    }

    fn send_syn(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
        lease: Lease,
    ) -> Result<Connection, TcpError> {
        let token = self
            .network
            .add_endpoint(self.engine, Some(self.socket.key), lease);
        let options = self.socket.options.tcp();
        let id = self
            .engine
            .stack
            .connect(self.engine.now, local, remote, options, token);
        let id = id.inspect_err(|_| {
            self.slowly(|network, engine| network.remove_endpoint(engine, token))
        })?;
        self.network
            .open_connection(self.engine, token, (local, remote), self.socket.accepted);
        tracing::debug!("connecting {local} to {remote}, accelerated");
        Ok(Connection {
            id,
            token,
            announced: false,
            frozen: false,
        })
    }

    pub(crate) fn finish_connecting(&mut self) -> Outcome<Option<()>> {
        let connection = match &mut self.socket.state {
            State::Connection(connection) => connection,
            State::Fresh => return Err(Errno::CONNABORTED.into()),
            _ => return Err(Stop::Restart),
        };
        match self.engine.stack.state(connection.id) {
            TcpState::SynSent | TcpState::SynReceived => Ok(None),
            TcpState::Closed => {
                let error = self.socket.take_connection_error(self.engine);
                self.make_fresh();
                Err(error.unwrap_or(Errno::CONNABORTED).into())
            }
            _ => {
                connection.announced = true;
                self.engine.note_traffic(true);
                Ok(Some(()))
            }
        }
    }

    /// `connect` with `AF_UNSPEC`. Linux leaves the reset's error on the socket.
    fn disconnect(&mut self) -> Outcome<()> {
        if let Some(id) = self.socket.connection() {
            self.engine.stack.abort(self.engine.now, id);
            let error = self.socket.take_connection_error(self.engine);
            self.make_fresh();
            self.socket.error = error;
        }
        Ok(())
    }

    fn make_fresh(&mut self) {
        self.socket.thaw();
        self.socket.was_connected = true;
        if let State::Connection(connection) = self.set_state(State::Fresh) {
            self.end_connection(connection);
        }
    }

    pub(super) fn end_connection(&mut self, connection: Connection) {
        self.network.disown(self.engine, connection.token);
        // Data that has arrived unread turns the close into a reset.
        self.engine.drive();
        self.engine.stack.close(self.engine.now, connection.id);
        self.engine.transmit();
    }
}

impl Connection {
    pub(super) fn abort_if_on(self, engine: &mut Engine, addresses: &[IpAddr]) -> bool {
        let id = self.id;
        let (local, _) = engine.stack.endpoints(id);
        let affected =
            addresses.contains(&local.ip()) && engine.stack.state(id) != TcpState::Closed;
        if affected {
            engine.stack.abort(engine.now, id);
            engine.stack.take_error(id);
        }
        affected
    }
}

impl Socket {
    /// `shutdown` of a connection of ours.
    pub(crate) fn shut_down(&mut self, engine: &mut Engine, how: Shutdown) -> Outcome<()> {
        let State::Connection(connection) = &mut self.state else {
            return Err(Stop::Kernel);
        };
        let state = engine.stack.state(connection.id);
        connection.announced |= !matches!(state, TcpState::SynSent | TcpState::Closed);
        let result = engine.stack.shutdown(engine.now, connection.id, how);
        engine.transmit();
        Ok(result?)
    }

    pub(crate) fn take_connection_error(&mut self, engine: &mut Engine) -> Option<Errno> {
        let stacks = self.connection().and_then(|id| engine.stack.take_error(id));
        self.error.take().or(stacks.map(errno_of))
    }

    pub(crate) fn local_name(&self, engine: &mut Engine) -> Outcome<Name> {
        let (local, _) = engine
            .stack
            .endpoints(self.connection().ok_or(Stop::Kernel)?);
        Ok(Name::new(self.family, local))
    }

    pub(crate) fn peer_name(&mut self, engine: &mut Engine) -> Outcome<Name> {
        let id = self.connection().ok_or(Stop::Kernel)?;
        engine.drive();
        match engine.stack.state(id) {
            TcpState::SynSent | TcpState::Closed => Err(Errno::NOTCONN.into()),
            _ => Ok(Name::new(self.family, engine.stack.endpoints(id).1)),
        }
    }
}
