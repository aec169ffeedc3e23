//! Adoption: a kernel socket that this process alone holds becomes accelerated.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::{self, Candidate};
use sidewire_drivers::Protocol;
use sidewire_engine::connection_query;
use sidewire_host::firewall::{Flow, Transport};
use sidewire_network::{Claim, Lease, Pass};
use sidewire_repair as repair;
use sidewire_repair::Info;
use sidewire_stack::TcpState;
use sidewire_sys::{address, kernel};

use super::{Manager, Request};
use crate::events;
use crate::holders::marks;
use crate::socket::{Connection, Origin, Socket, State, unreadable};

fn endpoints_of(fd: RawFd) -> Result<(SocketAddr, SocketAddr), Reason> {
    let remote = kernel::peer_address(fd).ok_or(Reason::Closing)?;
    let local = kernel::local_address(fd).map_err(|errno| Reason::System("getsockname", errno))?;
    Ok((local, remote))
}

impl Socket {
    /// For one that is older than the first scan, in a program that can pass sockets inline. Linux
    /// does not say who holds a socket, and `/proc` hides other users' and containers' processes.
    pub(crate) fn give_up_as_untraceable(&mut self) {
        marks::mark_kernel_only(self.fd());
        self.parting_reason = Some(Box::new(Reason::Untraceable));
    }

    pub(crate) fn check_not_parting(&self) -> Result<(), Reason> {
        self.parting_reason.as_deref().cloned().map_or(Ok(()), Err)
    }
}

impl Manager<'_> {
    /// Takes on a connection that a kernel listener has just given out, unless another process may
    /// hold it. Its options need not be read if they are `known`.
    pub(crate) fn adopt_accepted(
        &mut self,
        ends: (SocketAddr, SocketAddr),
        known: bool,
    ) -> Result<(), Reason> {
        if !known {
            self.read_settings()?;
        }
        self.adopt_connection(ends, &Info::get(self.socket.fd()))
    }

    /// Takes on a [`State::Shared`] socket in whatever state the other process has left it. One
    /// that is still connecting or awaits its peer stays as it is for now, and one that is unconnected
    /// becomes fresh.
    pub(crate) fn adopt(&mut self) -> Result<(), Reason> {
        let (fd, protocol) = (self.socket.fd(), self.socket.protocol);
        let is_out_of_sight = match self.socket.origin {
            Origin::Received => marks::is_kernel_only(fd),
            _ => marks::is_marked(fd),
        };
        self.socket.check_not_parting()?;
        if is_out_of_sight {
            return Err(Reason::OutOfSight);
        }
        self.socket.check_departures()?;
        if self.socket.is_awaiting_answer() {
            return Ok(());
        }
        self.read_settings()?;
        let info = (protocol == Protocol::Tcp).then(|| Info::get(fd));
        if let Some(info) = info.filter(|info| !info.is(TcpState::Closed)) {
            return self.adopt_stream(&info);
        } else if kernel::readiness(fd, libc::POLLRDHUP) & libc::POLLRDHUP != 0 {
            return Err(Reason::Closing);
        }
        self.set_state(State::Fresh);
        Ok(())
    }

    /// Takes on a [`State::Pending`] socket, unless it is still connecting.
    pub(crate) fn adopt_pending(&mut self) -> Result<(), Reason> {
        let info = Info::get(self.socket.fd());
        if info.is(TcpState::Closed) {
            self.become_pending(Reason::Unused);
            return Ok(());
        } else if info.has_written() && !info.is(TcpState::Listen) {
            self.socket.options.timestamps().check_portable()?;
            self.socket.check_departures()?;
        }
        self.adopt_stream(&info)
    }

    fn adopt_stream(&mut self, info: &Info) -> Result<(), Reason> {
        if info.is(TcpState::Established) {
            self.adopt_connection(endpoints_of(self.socket.fd())?, info)
        } else if info.is(TcpState::Listen) {
            self.adopt_listener()
        } else if info.is(TcpState::SynSent) {
            Ok(())
        } else {
            Err(Reason::Closing)
        }
    }

    /// Brings what we know of the socket up to date, and fails if it is no longer a fresh one.
    pub(crate) fn check_unchanged(&mut self) -> Result<(), Reason> {
        let socket = &mut *self.socket;
        let fd = socket.file.fd();
        socket.known_since = None;
        if marks::is_marked(fd) {
            return Err(Reason::OutOfSight);
        } else if socket.protocol == Protocol::Tcp {
            unreadable::check(fd, socket.family)?;
        }
        let is_fresh = matches!(socket.state, State::Fresh) && !socket.accepted;
        if is_fresh && socket.protocol == Protocol::Tcp {
            let info = Info::get(fd);
            if !info.is(TcpState::Closed) && !info.is(TcpState::Listen) {
                return Err(Reason::Feature("a connect without the C library"));
            }
        }
        self.read_options()?;
        let socket = &*self.socket;
        let request = socket.options.timestamps();
        // A fresh UDP socket may have sent, but only numbering or an unread notice depends on that.
        let has_notice = kernel::readiness(fd, 0) & libc::POLLERR != 0;
        match is_fresh && !has_notice && !request.contains(Request::ID) {
            true => Ok(()),
            false => request.check_portable(),
        }
    }

    /// For a socket that inline calls may have used. The next review finds out what it now is.
    pub(crate) fn share_as_stranger(&mut self) {
        self.socket.origin = Origin::Unknown;
        self.share_unknown();
    }

    /// For a socket that the kernel has carried.
    fn read_settings(&mut self) -> Result<(), Reason> {
        self.read_options()?;
        self.socket.options.timestamps().check_portable()
    }

    pub(crate) fn read_options(&mut self) -> Result<(), Reason> {
        let fd = self.socket.file.fd();
        let flags = kernel::status_flags(fd);
        self.socket.nonblocking = flags & libc::O_NONBLOCK != 0;
        if flags & libc::O_ASYNC != 0 {
            return Err(Reason::Feature("SIGIO"));
        } else if self.socket.protocol == Protocol::Tcp
            && self.sharing.is_untouched(self.socket.known_since)
        {
            return Ok(());
        } else if (self.socket.protocol, self.socket.origin) == (Protocol::Tcp, Origin::Unknown) {
            unreadable::check(fd, self.socket.family)?;
        }
        self.socket
            .options
            .read_all(fd, self.socket.family, self.socket.protocol)?;
        self.socket.note_new_options();
        Ok(())
    }

    fn adopt_connection(
        &mut self,
        (local, remote): (SocketAddr, SocketAddr),
        info: &Info,
    ) -> Result<(), Reason> {
        if !info.is(TcpState::Established) && !info.is(TcpState::SynReceived) {
            return Err(Reason::Closing);
        } else if let Some(feature) = info.unportable_feature() {
            return Err(Reason::Feature(feature));
        }
        self.socket.check_answered(info)?;
        // A snapshot has no times of arrival.
        let is_stamped = self.socket.options.timestamps().is_on();
        if is_stamped && kernel::queue_length(self.socket.file.fd(), libc::FIONREAD) > 0 {
            return Err(Reason::UnreadStamps);
        }
        let is_tuned = self.socket.options.tcp().send_buffer.is_none();
        if is_tuned && info.has_outgoing() && !repair::can_return_to_tuned(self.socket.fd()) {
            return Err(Reason::LongSendQueue);
        }
        let (lease, pass) = self.take_flow_from_kernel(local, remote)?;
        let token = self
            .network
            .add_endpoint(self.engine, Some(self.socket.key), lease);
        self.network
            .open_connection(self.engine, token, (local, remote), self.socket.accepted);
        self.engine.now = sidewire_engine::clock::now();
        let (fd, options) = (self.socket.fd(), self.socket.options.tcp());
        let last_heard = self.socket.last_heard();
        let imported = self.network.moving(fd, |_| {
            let failed = |errno| Reason::System("adoption", errno);
            let frozen = repair::freeze(fd, (local, remote), info, crate::heap::has_room);
            let (frozen, mut snapshot) = frozen.map_err(failed)?;
            if is_stamped && !snapshot.unread.is_empty() {
                return Err(Reason::UnreadStamps);
            }
            if let Some(heard) = last_heard {
                snapshot.silence = snapshot.taken_at.saturating_duration_since(heard);
            }
            let id = (self.engine.stack)
                .import(self.engine.now, &snapshot, options, token)
                .map_err(|_| failed(Errno::INVAL))?;
            frozen.keep();
            Ok((
                id,
                !snapshot.outgoing.is_empty() || snapshot.unread.len() > repair::SHORT_QUEUE,
            ))
        });
        match imported {
            Ok((id, holds_bytes)) => {
                pass.into_iter()
                    .for_each(|pass| self.network.grant_pass(token, pass));
                let may_share_a_port =
                    self.socket.origin == Origin::Unknown || self.socket.options.reuse_port();
                if !self.socket.accepted && !may_share_a_port {
                    self.engine.stack.record_as_outgoing(id);
                }
                self.socket.lend_keep_alive(false);
                self.socket.give_up_deadlines();
                let is_connecting =
                    matches!(self.socket.state, State::Pending(it) if it.is_connecting());
                let connection = Connection {
                    id,
                    token,
                    announced: !(std::mem::take(&mut self.socket.owes_connect) || is_connecting),
                    frozen: true,
                };
                self.set_state(State::Connection(connection));
                self.shelter();
                self.watch_for_kill();
                if holds_bytes {
                    self.plan_to_empty(token);
                }
                // Those who slept on the kernel socket may have missed its last data.
                self.wake(events::READABLE);
                tracing::debug!("adopted the connection from {local} to {remote}");
            }
            Err(_) => {
                let lease = self.network.take_endpoint(self.engine, token);
                self.slowly(|network, engine| network.surrender(engine, lease));
            }
        }
        self.engine.drive();
        imported.map(drop)
    }

    /// Once this succeeds the kernel gets no more of the connection, and our device keeps what comes.
    fn take_flow_from_kernel(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<(Lease, Option<Pass>), Reason> {
        let (fd, accepted) = (self.socket.file.fd(), self.socket.accepted);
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
        let selection = settings::current().selection();
        selection.check(Candidate::Connection { client, server })?;
        self.join_network_for_tcp()?;
        let query = connection_query(local, remote, self.socket.options.tcp());
        self.slowly(|network, engine| {
            network.route(engine, query)?;
            network.serve_detours(engine, local.ip(), remote.ip())
        })?;
        let (network, engine) = (&mut *self.network, &mut *self.engine);
        network.check_frame_lengths()?;
        let flow = Flow::new(Transport::Tcp, (local, remote));
        network.check_late_translation(fd, &flow)?;
        let mut pass = (network.needs_pass(local.is_ipv6())).then(|| Pass::new(fd, flow));
        let entrances = pass
            .as_mut()
            .map(|it| network.judge_connection(engine, it, query));
        let (claim, entrances) = (Claim::tcp(local, Some(remote)), entrances.transpose()?);
        let claim = self.slowly(|network, engine| network.claim_on(engine, claim, entrances))?;
        // Where flows are screened, no listener steers a whole port.
        if accepted && !self.network.screens() {
            self.network.mark_port(claim);
        }
        if accepted {
            // A peer may use the ports again so soon that this flow rule brings us the SYN.
            self.engine.stack.divert_openings();
        }
        Ok((Lease::Claim(claim), pass))
    }
}
