//! Adoption: a kernel socket that this process alone holds becomes accelerated.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::{SO_REUSEPORT, SOL_SOCKET, SOL_TCP, TCP_INFO};
use rustix::io::Errno;
use sidewire_drivers::Protocol;
use sidewire_stack::TcpState;

use super::{holders, repair};
use crate::address::Name;
use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::settings::Candidate;
use crate::socket::{Connection, Role, Socket};
use crate::table::{Key, SocketKey};
use crate::{address, events, kernel};

/// Repair mode and flow rules need both.
pub(crate) fn is_permitted() -> bool {
    let capabilities = sidewire_host::capabilities();
    capabilities.net_admin && capabilities.net_raw
}

/// Whether the kernel socket goes on holding an adopted connection's port.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Port {
    Held,
    /// The listener that it has just come from holds it.
    Released,
}

impl Runtime {
    /// Takes on a connection that a kernel listener has just given out. If another thread has
    /// meanwhile made a process, that `may_be_shared` with it.
    pub(crate) fn adopt_accepted(&mut self, fd: RawFd, socket: Socket, may_be_shared: bool) {
        let key = self.add_socket(fd, socket);
        self.sockets[key].accepted = true;
        if may_be_shared {
            self.become_shared(key);
        } else if let Err(reason) = self
            .read_settings(key)
            .and_then(|()| self.adopt_connection(key, Port::Released))
        {
            self.give_up_adopting(key, reason);
        }
    }

    /// Takes on a [`Role::Shared`] socket in whatever state the other process has left it. One
    /// that is still connecting, or has multicast left over, stays as it is for now.
    pub(super) fn adopt(&mut self, key: SocketKey) -> Result<(), Reason> {
        let socket = &self.sockets[key];
        let (fd, protocol) = (socket.file.fd(), socket.protocol);
        if holders::is_kernel_only(fd) {
            return Err(Reason::Feature("descriptor passing"));
        }
        if socket.has_leftovers() {
            return Ok(());
        }
        self.read_settings(key)?;
        let [found] = kernel::option_bytes(fd, SOL_TCP, TCP_INFO);
        let is = |state: TcpState| protocol == Protocol::Tcp && found == state as u8;
        if is(TcpState::Established) {
            return self.adopt_connection(key, Port::Held);
        } else if is(TcpState::SynSent) {
            return Ok(());
        } else if protocol == Protocol::Tcp && kernel::int_option(fd, SOL_SOCKET, SO_REUSEPORT) != 0
        {
            return Err(Reason::Option {
                level: SOL_SOCKET,
                name: SO_REUSEPORT,
            });
        } else if is(TcpState::Listen) {
            return self.adopt_listener(key, repair::AcceptQueue::of(fd).backlog);
        } else if kernel::readiness(fd, libc::POLLRDHUP) & libc::POLLRDHUP != 0
            || protocol == Protocol::Tcp && !is(TcpState::Closed)
        {
            return Err(Reason::Closing);
        }
        self.set_role(key, Role::Fresh);
        if protocol == Protocol::Udp {
            let _ = self.name_datagram_socket(key, |_| Ok(()));
        }
        Ok(())
    }

    pub(super) fn give_up_adopting(&mut self, key: SocketKey, reason: Reason) {
        if let Reason::Unavailable(cause) = &reason {
            crate::start::warn_unavailable(cause, false);
        }
        self.leave_to_kernel(key, reason);
    }

    fn read_settings(&mut self, key: SocketKey) -> Result<(), Reason> {
        let socket = &mut self.sockets[key];
        let fd = socket.file.fd();
        let flags = kernel::status_flags(fd);
        socket.nonblocking = flags & libc::O_NONBLOCK != 0;
        if flags & libc::O_ASYNC != 0 {
            return Err(Reason::Feature("SIGIO"));
        }
        socket.options.read_all(fd, socket.family, socket.protocol)
    }

    fn adopt_connection(&mut self, key: SocketKey, port: Port) -> Result<(), Reason> {
        let fd = self.sockets[key].file.fd();
        let (local, remote) = endpoints_of(fd)?;
        let (client, server) = match self.sockets[key].accepted {
            true => (remote.ip(), local),
            false => (local.ip(), remote),
        };
        let selection = crate::start::settings().selection();
        selection.check(Candidate::Connection { client, server })?;
        self.join_network(fd)?;
        let query = self.sockets[key]
            .options
            .route_query(local.ip(), remote.ip())?;
        self.network.route(query)?;
        // From here the kernel gets no more of it, and our device keeps what comes.
        let lease = self
            .network
            .claim_connection(local, remote, self.sockets[key].accepted)?;
        let token = self.add_endpoint(Some(key), lease);
        // A frozen socket would end with the process, and not tell its peer.
        self.guard(token, local, remote);
        self.now = crate::clock::now();
        let socket = &self.sockets[key];
        let imported = repair::freeze(fd).and_then(|(frozen, snapshot)| {
            let id = (self.stack)
                .import(self.now, &snapshot, &socket.options.tcp, token)
                .map_err(|_| Errno::INVAL)?;
            frozen.vacate((port == Port::Held).then(|| Name::new(socket.family, local)));
            Ok(id)
        });
        match imported {
            Ok(id) => {
                let announced = !std::mem::take(&mut self.sockets[key].owes_connect);
                self.set_role(
                    key,
                    Role::Connection(Connection {
                        id,
                        token,
                        announced,
                    }),
                );
                // Those who slept on the kernel socket may have missed its last data.
                self.wake(Key::Socket(key), events::READABLE);
                tracing::debug!("adopted the connection from {local} to {remote}");
            }
            Err(_) => {
                let lease = self.take_endpoint(token);
                self.surrender(lease);
            }
        }
        self.drive();
        imported
            .map(drop)
            .map_err(|errno| Reason::System("adoption", errno))
    }
}

fn endpoints_of(fd: RawFd) -> Result<(SocketAddr, SocketAddr), Reason> {
    let remote = kernel::peer_address(fd).ok_or(Reason::Closing)?;
    let local = kernel::local_address(fd).map_err(|errno| Reason::System("getsockname", errno))?;
    match [local, remote]
        .into_iter()
        .find(|end| !address::is_routable(end.ip()))
    {
        Some(end) => Err(Reason::Address(end.ip())),
        None => Ok((local, remote)),
    }
}
