//! Adoption: a kernel socket that this process alone holds becomes accelerated.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::Candidate;
use sidewire_drivers::Protocol;
use sidewire_host::firewall::{Flow, Transport};
use sidewire_repair as repair;
use sidewire_repair::Info;
use sidewire_stack::TcpState;
use sidewire_sys::{address, kernel};

use super::marks;
use crate::events;
use crate::network::{Claim, Lease, Pass, connection_query};
use crate::runtime::Runtime;
use crate::socket::{Connection, Origin, Role, Socket, unreadable};
use crate::table::{Key, SocketKey};

/// Repair mode and flow rules need both.
pub(crate) fn is_permitted() -> bool {
    let capabilities = sidewire_host::capabilities();
    capabilities.net_admin && capabilities.net_raw
}

/// A connection that a kernel listener has just given out.
pub(crate) struct Newcomer {
    pub(crate) fd: RawFd,
    pub(crate) socket: Socket,
    /// Ours and the peer's.
    pub(crate) ends: (SocketAddr, SocketAddr),
    /// Its options are those of a listener that we follow, and need not be read.
    pub(crate) is_known: bool,
    /// Another thread has meanwhile made a process, which may hold it too.
    pub(crate) may_be_shared: bool,
}

impl Runtime {
    pub(crate) fn adopt_accepted(&mut self, newcomer: Newcomer) {
        let key = self.add_socket(newcomer.fd, newcomer.socket);
        self.sockets[key].accepted = true;
        if newcomer.may_be_shared {
            return self.share_unknown(key);
        }
        let settings = match newcomer.is_known {
            true => Ok(()),
            false => self.read_settings(key),
        };
        let adopt = |()| self.adopt_connection(key, newcomer.ends, &Info::get(newcomer.fd));
        if let Err(reason) = settings.and_then(adopt) {
            self.refuse_adoption(key, reason);
        }
    }

    /// Takes on a [`Role::Shared`] socket in whatever state the other process has left it. One
    /// that is still connecting stays as it is for now.
    pub(super) fn adopt(&mut self, key: SocketKey) -> Result<(), Reason> {
        let socket = &self.sockets[key];
        let (fd, protocol) = (socket.file.fd(), socket.protocol);
        let is_out_of_sight = match socket.origin {
            Origin::Received => marks::is_kernel_only(fd),
            _ => marks::is_marked(fd),
        };
        if is_out_of_sight {
            return Err(Reason::OutOfSight);
        }
        if let Some(reason) = &socket.parting_reason {
            return Err(Reason::clone(reason));
        }
        socket.check_departures()?;
        self.read_settings(key)?;
        let info = (protocol == Protocol::Tcp).then(|| Info::get(fd));
        if let Some(info) = info.filter(|info| !info.is(TcpState::Closed)) {
            return self.adopt_stream(key, &info);
        } else if kernel::readiness(fd, libc::POLLRDHUP) & libc::POLLRDHUP != 0 {
            return Err(Reason::Closing);
        }
        self.set_role(key, Role::Fresh);
        if protocol == Protocol::Udp {
            let _ = self.name_datagram_socket(key, |_| Ok(()));
        }
        Ok(())
    }

    /// Takes on a [`Role::Pending`] socket, unless it is still connecting.
    pub(crate) fn adopt_pending(&mut self, key: SocketKey) -> Result<(), Reason> {
        let socket = &self.sockets[key];
        let info = Info::get(socket.file.fd());
        if info.is(TcpState::Closed) {
            self.become_pending(key, Reason::Unused);
            return Ok(());
        } else if info.has_written() && !info.is(TcpState::Listen) {
            socket.options.timestamps.check_portable()?;
            socket.check_departures()?;
        }
        self.adopt_stream(key, &info)
    }

    fn adopt_stream(&mut self, key: SocketKey, info: &Info) -> Result<(), Reason> {
        let fd = self.sockets[key].file.fd();
        if info.is(TcpState::Established) {
            self.adopt_connection(key, endpoints_of(fd)?, info)
        } else if info.is(TcpState::Listen) {
            self.adopt_listeners(&[key])
                .pop()
                .map_or(Ok(()), |it| Err(it.1))
        } else if info.is(TcpState::SynSent) {
            Ok(())
        } else {
            Err(Reason::Closing)
        }
    }

    /// Leaves the socket to the kernel: for as long as `reason` holds, if that may end.
    pub(crate) fn refuse_adoption(&mut self, key: SocketKey, reason: Reason) {
        if let Reason::Unavailable(cause) = &reason {
            crate::start::warn_unavailable(cause, false);
        }
        match reason.may_end() && self.sockets[key].protocol == Protocol::Tcp {
            true => self.become_pending(key, reason),
            false => _ = self.leave_to_kernel(key, reason),
        }
    }

    /// For a socket that the kernel has carried.
    fn read_settings(&mut self, key: SocketKey) -> Result<(), Reason> {
        self.read_options(key)?;
        self.sockets[key].options.timestamps.check_portable()
    }

    pub(crate) fn read_options(&mut self, key: SocketKey) -> Result<(), Reason> {
        let socket = &mut self.sockets[key];
        let fd = socket.file.fd();
        let flags = kernel::status_flags(fd);
        socket.nonblocking = flags & libc::O_NONBLOCK != 0;
        if flags & libc::O_ASYNC != 0 {
            return Err(Reason::Feature("SIGIO"));
        } else if socket.protocol == Protocol::Tcp && self.sharing.is_untouched(socket.known_since)
        {
            return Ok(());
        } else if (socket.protocol, socket.origin) == (Protocol::Tcp, Origin::Unknown) {
            unreadable::check(fd, socket.family)?;
        }
        socket
            .options
            .read_all(fd, socket.family, socket.protocol)?;
        socket.note_new_options();
        Ok(())
    }

    fn adopt_connection(
        &mut self,
        key: SocketKey,
        (local, remote): (SocketAddr, SocketAddr),
        info: &Info,
    ) -> Result<(), Reason> {
        if !info.is(TcpState::Established) && !info.is(TcpState::SynReceived) {
            return Err(Reason::Closing);
        } else if let Some(feature) = info.unportable_feature() {
            return Err(Reason::Feature(feature));
        }
        let socket = &self.sockets[key];
        // A snapshot has no times of arrival.
        let is_stamped = socket.options.timestamps.is_on();
        if is_stamped && kernel::queue_length(socket.file.fd(), libc::FIONREAD) > 0 {
            return Err(Reason::UnreadStamps);
        }
        let (lease, mut pass) = self.take_flow_from_kernel(key, local, remote)?;
        let token = self.add_endpoint(Some(key), lease);
        // A frozen socket would end with the process, and not tell its peer.
        self.guard(token, local, remote);
        self.now = crate::clock::now();
        let socket = &self.sockets[key];
        let frozen = repair::freeze(
            socket.file.fd(),
            (local, remote),
            info,
            crate::heap::has_room,
        );
        let failed = |errno| Reason::System("adoption", errno);
        let imported = frozen.map_err(failed).and_then(|(frozen, snapshot)| {
            if is_stamped && !snapshot.unread.is_empty() {
                return Err(Reason::UnreadStamps);
            }
            let id = (self.stack)
                .import(self.now, &snapshot, &socket.options.tcp, token)
                .map_err(|_| failed(Errno::INVAL))?;
            frozen.keep();
            Ok((
                id,
                !snapshot.outgoing.is_empty() || snapshot.unread.len() > repair::SHORT_QUEUE,
            ))
        });
        match imported {
            Ok((id, holds_bytes)) => {
                pass.iter_mut().for_each(|pass| self.network.renew(pass));
                self.endpoints[token.0 as usize].pass = pass.map(Box::new);
                let socket = &mut self.sockets[key];
                socket.lend_keep_alive(false);
                let is_connecting = matches!(socket.role, Role::Pending(it) if it.is_connecting);
                let connection = Connection {
                    id,
                    token,
                    announced: !(std::mem::take(&mut socket.owes_connect) || is_connecting),
                    frozen: true,
                };
                self.set_role(key, Role::Connection(connection));
                self.shelter(key);
                self.watch_for_kill(key);
                if holds_bytes {
                    self.plan_to_empty(key);
                }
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
        imported.map(drop)
    }

    /// Once this succeeds the kernel gets no more of the connection, and our device keeps what comes.
    fn take_flow_from_kernel(
        &mut self,
        key: SocketKey,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<(Lease, Option<Pass>), Reason> {
        let (fd, accepted) = (self.sockets[key].file.fd(), self.sockets[key].accepted);
        if let Some(end) = [local, remote]
            .iter()
            .find(|it| !address::is_routable(it.ip()))
        {
            return Err(Reason::Address(end.ip()));
        }
        let (client, server) = match accepted {
            true => (remote.ip(), local),
            false => (local.ip(), remote),
        };
        let selection = crate::start::settings().selection();
        selection.check(Candidate::Connection { client, server })?;
        self.join_network_for_tcp(fd)?;
        let network = &mut self.network;
        let query = connection_query(local, remote, &self.sockets[key].options.tcp);
        network.route(query)?;
        network.serve_detours(local.ip(), remote.ip())?;
        network.check_frame_lengths()?;
        let flow = Flow::new(Transport::Tcp, (local, remote));
        network.check_late_translation(fd, &flow)?;
        let mut pass = (network.needs_pass(local.is_ipv6())).then(|| Pass::new(fd, flow));
        let entrances = pass.as_mut().map(|it| network.judge_connection(it, query));
        let claim = network.claim_on(Claim::tcp(local, Some(remote)), entrances.transpose()?)?;
        // Where flows are screened, no listener steers a whole port.
        if accepted && !network.screens() {
            network.mark_port(claim);
        }
        if accepted {
            // A peer may use the ports again so soon that this flow rule brings us the SYN.
            self.stack.divert_openings();
        }
        Ok((Lease::Claim(claim), pass))
    }
}

fn endpoints_of(fd: RawFd) -> Result<(SocketAddr, SocketAddr), Reason> {
    let remote = kernel::peer_address(fd).ok_or(Reason::Closing)?;
    let local = kernel::local_address(fd).map_err(|errno| Reason::System("getsockname", errno))?;
    Ok((local, remote))
}
