//! Opening and ending TCP connections.

use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::Candidate;
use sidewire_host::RouteQuery;
use sidewire_stack::{ConnectionId, Route, TcpError, TcpState};
use sidewire_sys::address::{self, Name};

use super::{Connection, Role, Socket};
use crate::network::{Lease, Limit};
use crate::outcome::{Outcome, Stop, errno_of};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::start;
use crate::table::{Key, SocketKey};
use crate::wait::{Interest, Patience};

/// Who does a connection's handshake.
enum Opener {
    Us,
    Kernel,
}

impl Section {
    pub(crate) fn connect_stream(&mut self, key: SocketKey, name: &[u8]) -> Outcome<()> {
        self.drive();
        let socket = &self.sockets[key];
        // Opening may find that an inline call has changed these.
        let patience = |it: &Socket| it.patience(0, it.options.send_timeout);
        let disconnects = address::raw_family(name) == Some(libc::AF_UNSPEC);
        let unfinished = match socket.role {
            Role::Fresh => match self.open_connection(key, name)? {
                Opener::Us => Errno::INPROGRESS,
                Opener::Kernel => {
                    return self.connect_by_kernel(key, name, patience(&self.sockets[key]));
                }
            },
            Role::Connection(_) if name.len() < 2 => return Err(Errno::INVAL.into()),
            Role::Connection(_) if disconnects => return self.disconnect(key),
            Role::Connection(Connection {
                announced: true, ..
            }) => return Err(Errno::ISCONN.into()),
            Role::Connection(_) => Errno::ALREADY,
            Role::Listener(_) if disconnects => return self.stop_listening(key),
            Role::Shared | Role::Pending(_) if !disconnects && socket.owes_connect => {
                self.sockets[key].owes_connect = false;
                return Ok(());
            }
            Role::Shared | Role::Pending(_) if socket.error.is_some() => {
                return Ok(self.sockets[key].take_error()?);
            }
            Role::Pending(_) if !disconnects => {
                return self.connect_by_kernel(key, name, patience(&self.sockets[key]));
            }
            _ => return Err(Stop::Kernel),
        };
        let patience = patience(&self.sockets[key]);
        if unfinished == Errno::INPROGRESS && patience.is_none() {
            return Err(unfinished.into());
        }
        let connected = self.block_on(key, patience, Interest::Output, |runtime, _| {
            runtime.finish_connecting(key)
        })?;
        connected.ok_or(unfinished.into())
    }

    /// `SO_LINGER`: waits until the peer has acknowledged everything. The socket is pinned.
    pub(crate) fn linger(&mut self, key: SocketKey, time: Duration) {
        self.drive();
        let id = self.sockets[key].connection();
        let Some(id) = id.filter(|&id| self.stack.unread(id) == 0) else {
            return;
        };
        let now = self.now;
        let _ = self.stack.shutdown(now, id, Shutdown::Write);
        self.pump();
        let _ = self.block_on(
            key,
            Patience::of_socket(Some(time)),
            Interest::Output,
            |runtime, _| {
                let state = runtime.stack.state(id);
                Ok(matches!(state, TcpState::FinWait2 | TcpState::Closed).then_some(()))
            },
        );
    }
}

impl Runtime {
    fn open_connection(&mut self, key: SocketKey, name: &[u8]) -> Outcome<Opener> {
        let family = self.sockets[key].family;
        let remote =
            address::parse(name).filter(|_| address::raw_family(name) == Some(family.raw()));
        match self.start_connecting(key, remote.ok_or(Stop::Kernel)?) {
            Ok(Some(connection)) => {
                self.sockets[key].error = None;
                self.set_role(key, Role::Connection(connection?));
                self.shelter(key);
                self.traffic = true;
                self.pump();
                Ok(Opener::Us)
            }
            Ok(None) => Ok(Opener::Kernel),
            Err(Reason::NoRoute(errno @ (Errno::NETUNREACH | Errno::HOSTUNREACH))) => {
                Err(errno.into())
            }
            Err(reason) => Err(self.decline(key, reason)),
        }
    }

    /// `None` if the kernel has to do the handshake.
    fn start_connecting(
        &mut self,
        key: SocketKey,
        remote: SocketAddr,
    ) -> Result<Option<Result<Connection, TcpError>>, Reason> {
        if !address::is_routable(remote.ip()) || remote.port() == 0 {
            return Err(Reason::Address(remote.ip()));
        }
        if self.sockets[key].has_listened {
            return Err(Reason::Feature("connect after listen"));
        }
        let fd = self.sockets[key].file.fd();
        let bound = self.tcp_binding_of(key)?;
        if remote.is_ipv4() && bound.v6_only {
            return Err(Reason::MixedFamilies);
        }
        let selection = start::settings().selection();
        selection.check_server(remote)?;
        self.join_network_for_tcp(fd)?;
        let query = self.sockets[key]
            .options
            .route_query(bound.address.ip(), remote.ip())?;
        if self.network.obstacle_to_handshakes().is_some() || self.sockets[key].options.reuse_port {
            // A rule may translate the address, or route it by its ports, so this route need not
            // be the connection's. A missing device is still best found before the handshake.
            if bound.address.port() == 0 {
                // The kernel does not know of our closed connections, whose flow rules may remain.
                self.bind_to_clear_port(key, bound.address);
            }
            return match self.network.route(query) {
                Err(reason @ Reason::Unavailable(_)) => Err(reason),
                _ => Ok(None),
            };
        }
        let route = self.route_for_connection(query)?;
        if self.network.is_multipath(&route) {
            // The next hop depends on the port, and the source address on the next hop.
            return Ok(None);
        }
        self.network.check_metrics(query)?;
        let mut local = SocketAddr::new(route.source, bound.address.port());
        let (client, server) = (local.ip(), remote);
        selection.check(Candidate::Connection { client, server })?;
        if self.network.serve_detours(client, remote.ip()).is_err() {
            return Ok(None);
        }
        if local.port() == 0 {
            if let Some(port) = self.network.take_port(local.ip())
                && let Ok(connection) = self.send_syn(key, port.address, remote, Lease::Port(port))
            {
                return Ok(Some(Ok(connection)));
            }
            self.network.incidents.reach(Limit::PortPool);
            local.set_port(self.reserve_port(key, local)?);
        }
        let lease = self.network.claim_connection(local, remote, false)?;
        Ok(Some(self.send_syn(key, local, remote, lease)))
    }

    fn route_for_connection(&mut self, query: RouteQuery) -> Result<Route, Reason> {
        let route = self.network.route(query)?;
        // Opening a device takes long enough to spoil the first round-trip sample.
        self.now = crate::clock::now();
        address::is_routable(route.source)
            .then_some(route)
            .ok_or(Reason::Address(route.source))
    }

    fn send_syn(
        &mut self,
        key: SocketKey,
        local: SocketAddr,
        remote: SocketAddr,
        lease: Lease,
    ) -> Result<Connection, TcpError> {
        let token = self.add_endpoint(Some(key), lease);
        let options = &self.sockets[key].options.tcp;
        let id = self.stack.connect(self.now, local, remote, options, token);
        let id = id.inspect_err(|_| self.remove_endpoint(token))?;
        self.guard(token, local, remote);
        tracing::debug!("connecting {local} to {remote}, accelerated");
        Ok(Connection {
            id,
            token,
            announced: false,
            frozen: false,
        })
    }

    pub(super) fn finish_connecting(&mut self, key: SocketKey) -> Outcome<Option<()>> {
        let connection = match &mut self.sockets[key].role {
            Role::Connection(connection) => connection,
            Role::Fresh => return Err(Errno::CONNABORTED.into()),
            _ => return Err(Stop::Restart),
        };
        match self.stack.state(connection.id) {
            TcpState::SynSent | TcpState::SynReceived => Ok(None),
            TcpState::Closed => {
                let error = self.take_connection_error(key);
                self.make_fresh(key);
                Err(error.unwrap_or(Errno::CONNABORTED).into())
            }
            _ => {
                connection.announced = true;
                self.traffic = true;
                Ok(Some(()))
            }
        }
    }

    pub(crate) fn take_connection_error(&mut self, key: SocketKey) -> Option<Errno> {
        let socket = &mut self.sockets[key];
        let stacks = socket.connection().and_then(|id| self.stack.take_error(id));
        socket.error.take().or(stacks.map(errno_of))
    }

    /// `connect` with `AF_UNSPEC`. Linux leaves the reset's error on the socket.
    fn disconnect(&mut self, key: SocketKey) -> Outcome<()> {
        if let Some(id) = self.sockets[key].connection() {
            self.stack.abort(self.now, id);
            let error = self.take_connection_error(key);
            self.make_fresh(key);
            self.sockets[key].error = error;
        }
        Ok(())
    }

    fn make_fresh(&mut self, key: SocketKey) {
        self.sockets[key].thaw();
        self.sockets[key].was_connected = true;
        if let Role::Connection(connection) = self.set_role(key, Role::Fresh) {
            self.end_connection(connection);
        }
    }

    pub(super) fn end_connection(&mut self, connection: Connection) {
        self.endpoints[connection.token.0 as usize].owner = None;
        // Data that has arrived unread turns the close into a reset.
        self.drive();
        self.stack.close(self.now, connection.id);
        self.pump();
    }

    pub(super) fn abort_if_on(&mut self, id: ConnectionId, addresses: &[IpAddr]) -> bool {
        let (local, _) = self.stack.endpoints(id);
        let affected = addresses.contains(&local.ip()) && self.stack.state(id) != TcpState::Closed;
        if affected {
            self.stack.abort(self.now, id);
            self.stack.take_error(id);
        }
        affected
    }

    pub(crate) fn shutdown(&mut self, key: SocketKey, how: Shutdown) -> Outcome<()> {
        self.drive();
        let socket = &mut self.sockets[key];
        let connection = match &mut socket.role {
            Role::Connection(connection) => connection,
            Role::Listener(_) if how != Shutdown::Write => return self.stop_listening(key),
            Role::Shared if how != Shutdown::Write && !socket.unaccepted.is_empty() => {
                socket.unaccepted.clear();
                self.replace_memberships(Key::Socket(key));
                return Err(Stop::Kernel);
            }
            _ if socket.protocol == sidewire_drivers::Protocol::Tcp => return Err(Stop::Kernel),
            _ => return Err(self.decline(key, Reason::Feature("shutdown"))),
        };
        let (id, state) = (connection.id, self.stack.state(connection.id));
        connection.announced |= !matches!(state, TcpState::SynSent | TcpState::Closed);
        let result = self.stack.shutdown(self.now, id, how);
        self.pump();
        Ok(result?)
    }

    pub(crate) fn local_name(&self, key: SocketKey) -> Outcome<Name> {
        let socket = &self.sockets[key];
        let (local, _) = self
            .stack
            .endpoints(socket.connection().ok_or(Stop::Kernel)?);
        Ok(Name::new(socket.family, local))
    }

    pub(crate) fn peer_name(&mut self, key: SocketKey) -> Outcome<Name> {
        let id = self.sockets[key].connection().ok_or(Stop::Kernel)?;
        self.drive();
        match self.stack.state(id) {
            TcpState::SynSent | TcpState::Closed => Err(Errno::NOTCONN.into()),
            _ => Ok(Name::new(
                self.sockets[key].family,
                self.stack.endpoints(id).1,
            )),
        }
    }
}
