//! Taking our half of a socket from one engine to another.

use std::net::SocketAddr;

use sidewire_control::settings;
use sidewire_engine::{Engine, connection_query};
use sidewire_host::RouteQuery;
use sidewire_network::Lease;
use sidewire_stack::{Absent, Instant, TcpState};

use super::{Socket, State};

impl Socket {
    /// How an engine that has given it up knows its packets. `None` for one that has to stay at home:
    /// all but an open connection and a UDP socket with a port.
    pub(crate) fn absence(&self, engine: &Engine) -> Option<Absent> {
        match &self.state {
            _ if !self.is_idle() => None,
            State::Connection(it)
                if !matches!(
                    engine.stack.state(it.id),
                    TcpState::SynSent | TcpState::SynReceived | TcpState::Closed
                ) =>
            {
                let (local, remote) = engine.stack.endpoints(it.id);
                Some(Absent::Connection(local, remote))
            }
            State::Datagram(it) => {
                let port = it.claim.binding.address.port();
                (port != 0).then_some(Absent::DatagramPort(port))
            }
            _ => None,
        }
    }

    /// The address of a UDP socket, if others there have to be on the same engine. Under
    /// `--exclusive-multicast` they hear each other's groups by each other's flow rules. Under
    /// `--exclusive-ports` only one of them may get each datagram.
    pub(crate) fn shared_address(&self) -> Option<SocketAddr> {
        let settings = settings::current();
        let is_shared = settings.exclusive_multicast() || settings.exclusive_ports();
        Some(self.our_half().filter(|_| is_shared)?.claim.binding.address)
    }

    /// For when that may have changed. The process then brings the others home.
    pub(super) fn announce_address(&self, engine: &mut Engine) {
        if self.shared_address().is_some() {
            self.refer(engine);
        }
    }

    /// What a connection is routed by, unless it has ended.
    pub(crate) fn route_query(&self, engine: &Engine) -> Option<RouteQuery> {
        let id = self
            .connection()
            .filter(|&id| engine.stack.state(id) != TcpState::Closed)?;
        let (local, remote) = engine.stack.endpoints(id);
        Some(connection_query(local, remote, engine.stack.options(id)))
    }

    /// When a UDP socket's screened flows next need an audit, if it has any.
    pub(crate) fn next_audit(&self) -> Option<Instant> {
        self.our_half()?.flows.next_renewal()
    }

    /// The leases of its flows and groups, which are beside its endpoint's.
    pub(crate) fn leases(&self) -> impl Iterator<Item = &Lease> {
        let half = self.our_half().into_iter();
        half.flat_map(|it| it.flows.leases().chain(it.channels.leases()))
    }

    /// Its waiters are woken, so that they follow.
    pub(crate) fn move_half(&mut self, from: &mut Engine, to: &mut Engine) {
        match &mut self.state {
            State::Connection(it) => {
                it.id = to
                    .stack
                    .put_connection(to.now, from.stack.take_connection(it.id))
            }
            State::Datagram(it) => {
                it.id = to
                    .stack
                    .put_datagram_socket(from.stack.take_datagram_socket(it.id));
                it.forget_last_send();
                from.forget_kernel_half(self.key, self.file.fd());
                self.start_ordering(to);
                // The old engine may have been told of the kernel half's datagrams and errors.
                to.mix(self.key);
                self.note_kernel_readiness(crate::events::ERROR);
            }
            _ => {}
        }
        if let Some(token) = self.token() {
            from.set_owner(token, None);
            to.set_owner(token, Some(self.key));
        }
        self.start_stamping(to);
        from.sleepers.wake(self.file.take_sleepers());
    }
}
