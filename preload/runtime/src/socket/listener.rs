//! Listening. The kernel socket listens too, for whatever arrives by loopback or another interface.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;

use libc::{IPV6_V6ONLY, SO_REUSEADDR, SOL_IPV6, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_control::settings::{self, Candidate};
use sidewire_drivers::Protocol;
use sidewire_engine::Engine;
use sidewire_network::{Claim, Lease, Network};
use sidewire_repair::{AcceptQueue, Info, hold_port};
use sidewire_stack::{Binding, ListenerId, Stack, TcpState, Token};
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::{filter, kernel};

use super::{Connection, Manager, Options, Refusal, Socket, State};
use crate::outcome::{Outcome, Stop};

/// Our connections are accepted first, but only so many in a row.
const LONGEST_RUN: u8 = 64;

pub(crate) struct Listener {
    id: ListenerId,
    token: Token,
    /// Calls that have found a connection of ours.
    calls: u8,
}

impl Listener {
    pub(crate) fn id(&self) -> ListenerId {
        self.id
    }

    pub(crate) fn token(&self) -> Token {
        self.token
    }

    #[inline]
    pub(super) fn readiness(&self, stack: &Stack) -> u32 {
        crate::events::of(stack.listener_readiness(self.id))
    }

    /// Resets the connections that it has queued. Its endpoint is the caller's to end.
    pub(crate) fn close(self, engine: &mut Engine, network: &mut Network) {
        network.disown(engine, self.token);
        engine.drive();
        engine.stack.close_listener(engine.now, self.id);
        engine.transmit();
    }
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
        if !matches!(self.state, State::Fresh) && Info::get(fd).is(TcpState::Listen) {
            self.queued_unlike = AcceptQueue::of(fd).length as u32;
        }
    }

    /// The address that the kernel has for the socket. Unless it is accelerated already, that must
    /// be one that we could serve.
    pub(super) fn binding_of(&self) -> Result<Binding, Reason> {
        let fd = self.file.fd();
        let address =
            kernel::local_address(fd).map_err(|errno| Reason::System("getsockname", errno))?;
        let is_group = self.protocol == Protocol::Udp && address.ip().is_multicast();
        if !self.is_ours()
            && !is_group
            && address::specified(address.ip()).is_some_and(|ip| !address::is_routable(ip))
        {
            return Err(Reason::Address(address.ip()));
        }
        Ok(Binding {
            address,
            v6_only: self.family == Family::Ipv6
                && kernel::int_option(fd, SOL_IPV6, IPV6_V6ONLY) != 0,
            interface: match is_group {
                // The scope of an IPv6 group binds the socket to its interface.
                true => Some(kernel::int_option(
                    fd,
                    libc::SOL_SOCKET,
                    super::options::SO_BINDTOIFINDEX,
                ) as u32)
                .filter(|&index| index != 0),
                false => self.options.tcp().interface,
            },
        })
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

impl Manager<'_> {
    /// Takes on a kernel listener, unless the kernel has connections on its port.
    pub(crate) fn adopt_listener(&mut self) -> Result<(), Reason> {
        let claim = self.claim_of_listener()?;
        self.obstacle_to_listening(&claim)?.map_or(Ok(()), Err)?;
        // Last, since this refusal is for good, and holds for its connections too.
        self.socket.options.timestamps().check_portable()?;
        if self.slowly(|network, engine| network.is_in_use(engine, &claim, true)) {
            return Err(Reason::PortInUse);
        }
        let lease = Lease::Claim(self.slowly(|network, engine| network.claim(engine, claim))?);
        // A connection may have come while the rules were being made.
        if self.slowly(|network, engine| network.is_in_use(engine, &claim, true)) {
            self.slowly(|network, engine| network.surrender(engine, lease));
            return Err(Reason::PortInUse);
        }
        let token = self
            .network
            .add_endpoint(self.engine, Some(self.socket.key), lease);
        self.become_listener(
            claim.binding,
            AcceptQueue::of(self.socket.fd()).backlog,
            token,
        );
        Ok(())
    }

    /// The family and options of the connection that its kernel socket has just given out, if we
    /// know them.
    pub(crate) fn inheritance(&mut self) -> Option<(Family, Options)> {
        let socket = &mut *self.socket;
        let is_followed = match socket.state {
            State::Listener(_) | State::Pending(_) => true,
            State::Shared => self.sharing.is_untouched(socket.known_since),
            _ => false,
        };
        let is_alike = socket.queued_unlike == 0;
        socket.queued_unlike = socket.queued_unlike.saturating_sub(1);
        (is_followed && is_alike).then(|| (socket.family, socket.options.of_accepted()))
    }

    /// `shutdown` of a listener, which may listen again. Gives our half, for the caller to end.
    pub(crate) fn stop_listening(&mut self) -> Result<Option<Listener>, Errno> {
        kernel::shut_down(self.socket.fd())?;
        self.socket.has_listened = true;
        let State::Listener(listener) = self.set_state(State::Fresh) else {
            return Ok(None);
        };
        filter::detach(self.socket.fd());
        Ok(Some(listener))
    }

    /// Gives a connection what its listener has done for it: a shelter, and its port.
    pub(crate) fn outlive_listener(&mut self, local: SocketAddr) {
        self.shelter();
        if !self.socket.is_frozen() {
            hold_port(self.socket.fd(), self.socket.family, local);
        }
    }

    /// Says whether the kernel's half has the next connection, and whether ours has any.
    pub(crate) fn choose_queue(&mut self, ask_kernel: bool) -> Outcome<(bool, bool)> {
        let State::Listener(listener) = &mut self.socket.state else {
            return Err(Stop::Restart);
        };
        let ours = self.engine.stack.can_accept(listener.id);
        listener.calls = listener.calls.wrapping_add(ours.into());
        let is_kernels_turn = if ours {
            listener.calls.is_multiple_of(LONGEST_RUN)
        } else {
            ask_kernel
        };
        let has_one = || kernel::readiness(self.socket.fd(), libc::POLLIN) & libc::POLLIN != 0;
        Ok((is_kernels_turn && has_one(), ours))
    }

    /// For a new socket: takes the oldest connection of that listener, and gives its peer.
    pub(crate) fn accept_from(
        &mut self,
        (id, listener): (ListenerId, Token),
    ) -> Option<SocketAddr> {
        let token = self
            .network
            .add_endpoint(self.engine, Some(self.socket.key), Lease::None);
        let Some(id) = self.engine.stack.accept(id, token) else {
            self.slowly(|network, engine| network.remove_endpoint(engine, token));
            return None;
        };
        let (local, remote) = self.engine.stack.endpoints(id);
        *self.network.lease_mut(token) = Lease::Accepted {
            listener,
            local,
            remote,
        };
        let (announced, frozen) = (true, false);
        self.set_state(State::Connection(Connection {
            id,
            token,
            announced,
            frozen,
        }));
        self.shelter();
        self.network
            .open_connection(self.engine, token, (local, remote), true);
        self.engine.note_traffic(true);
        self.engine.transmit();
        Some(remote)
    }

    pub(crate) fn listen(&mut self, backlog: c_int) -> Result<(), Refusal> {
        if matches!(self.socket.state, State::Fresh)
            && std::mem::take(&mut self.socket.was_connected)
        {
            fail_to_connect(self.socket.file.fd(), self.socket.family);
        }
        match &self.socket.state {
            State::Fresh if self.socket.protocol == Protocol::Tcp => {
                match self.start_listening(backlog) {
                    Ok(result) => Ok(result?),
                    Err(reason) => Err(Refusal::Decline(reason)),
                }
            }
            State::Listener(listener) => {
                kernel::listen(self.socket.file.fd(), backlog)?;
                self.engine
                    .stack
                    .set_backlog(listener.id, backlog as u32 as usize);
                Ok(())
            }
            State::Connection(_) => Err(Errno::INVAL.into()),
            _ => Err(Stop::Kernel.into()),
        }
    }

    /// Steers first where it can: a connection that the kernel took in between would be lost.
    fn start_listening(&mut self, backlog: c_int) -> Result<Result<(), Errno>, Reason> {
        let fd = self.socket.file.fd();
        let mut claim = self.claim_of_listener()?;
        if let Some(reason) = self.obstacle_to_listening(&claim)? {
            let listened = self.past_guardians(|fd| kernel::listen(fd, backlog));
            return Ok(listened.map(|()| self.become_pending(reason)));
        }
        if claim.binding.address.port() == 0 {
            if let Err(errno) = kernel::listen(fd, backlog) {
                return Ok(Err(errno));
            }
            claim.binding = self.socket.binding_of()?;
        } else if self.slowly(|network, engine| {
            network.is_in_use(
                engine,
                &claim,
                kernel::int_option(fd, SOL_SOCKET, SO_REUSEADDR) != 0,
            )
        }) {
            return Err(Reason::PortInUse);
        }
        let lease = Lease::Claim(self.slowly(|network, engine| network.claim(engine, claim))?);
        let token = self
            .network
            .add_endpoint(self.engine, Some(self.socket.key), lease);
        if let Err(errno) = kernel::listen(fd, backlog) {
            self.slowly(|network, engine| network.remove_endpoint(engine, token));
            return Ok(Err(errno));
        }
        self.become_listener(claim.binding, backlog, token);
        Ok(Ok(()))
    }

    /// Why the kernel has to do a listener's handshakes, if it has.
    fn obstacle_to_listening(&mut self, claim: &Claim) -> Result<Option<Reason>, Reason> {
        if self.socket.options.reuse_port() {
            return Ok(Some(Reason::ReusePort));
        }
        let fd = self.socket.file.fd();
        self.join_network_for_tcp()?;
        self.network.check_fast_open(fd)?;
        self.lending(Network::look_for_metrics)?;
        // A device may be an obstacle. With any other, the first connection then need not wait for one.
        self.slowly(|network, engine| network.open_links_for(engine, claim))?;
        Ok(self.network.obstacle_to_listeners())
    }

    fn claim_of_listener(&self) -> Result<Claim, Reason> {
        let binding = self.tcp_binding_of()?;
        let selection = settings::current().selection();
        selection.check(Candidate::Listener(binding.address))?;
        Ok(Claim {
            protocol: Protocol::Tcp,
            binding,
            remote: None,
        })
    }

    fn become_listener(&mut self, binding: Binding, backlog: c_int, token: Token) {
        let options = self.socket.options.tcp();
        let id = self
            .engine
            .stack
            .listen(binding, backlog as u32 as usize, options, token);
        let listener = Listener {
            id,
            token,
            calls: 0,
        };
        self.set_state(State::Listener(listener));
        self.filter_listener();
        tracing::debug!("listening on {}, accelerated", binding.address);
    }

    /// Has a listener's kernel socket drop the segments that get past its flow rules, as those in
    /// IP fragments do. It would answer them with resets.
    pub(crate) fn filter_listener(&self) {
        if let State::Listener(listener) = &self.socket.state {
            let lease = self.network.lease(listener.token);
            if let Err(errno) =
                filter::attach(self.socket.file.fd(), &self.network.filter_like(lease))
            {
                tracing::warn!("the kernel will reset segments that come in IP fragments: {errno}");
                filter::detach(self.socket.file.fd());
            }
        }
    }
}
