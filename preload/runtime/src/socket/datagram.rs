//! UDP sockets. The kernel socket is really bound and connected, and our half follows its names.

use std::collections::BTreeSet;
use std::io::{IoSlice, IoSliceMut};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::{Reason, settings};
use sidewire_drivers::Protocol;
use sidewire_engine::Engine;
use sidewire_host::Ports;
use sidewire_host::firewall::Transport;
use sidewire_network::{Claim, Lease};
use sidewire_stack::{DatagramId, Stack, Token};
use sidewire_sys::{address, kernel};

use super::flows::Flows;
use super::kernel_half::{LONGEST_DATAGRAM, make_room, sent_again};
use super::order::{Merge, Order};
use super::{Datagram, Manager, Refusal, Socket, State};
use crate::events;
use crate::outcome::Stop;

const MOST_ROUNDS: usize = 8;

impl Datagram {
    pub(super) fn open(
        engine: &mut Engine,
        claim: Claim,
        token: Token,
        buffer: Option<usize>,
    ) -> Self {
        let id = engine.stack.bind_datagram(claim.binding, token);
        engine
            .stack
            .rebind_datagram(id, claim.binding, claim.remote);
        if let Some(size) = buffer {
            engine.stack.set_datagram_buffer(id, size);
        }
        Self {
            id,
            token,
            claim,
            route: None,
            repeat: Box::new(None),
            channels: Box::default(),
            flows: Box::new(Flows::new(engine.links.routing().screens)),
            order: Order::default(),
            peeked_at_kernel: None,
            may_be_full: false,
            is_behind_kernel: false,
            icmp_errors: engine.links.icmp_errors(),
        }
    }

    #[inline]
    pub(super) fn readiness(&mut self, stack: &Stack, fd: RawFd) -> u32 {
        self.may_be_full =
            self.may_be_full && kernel::readiness(fd, libc::POLLOUT) & libc::POLLOUT == 0;
        let readable = stack
            .next_datagram_length(self.id)
            .map_or(0, |_| events::READABLE);
        readable
            | if self.may_be_full {
                0
            } else {
                events::WRITABLE | events::BAND_WRITABLE
            }
    }

    /// Has the next datagram take the general way, and ask for its route.
    pub(super) fn forget_last_send(&mut self) {
        (self.route, *self.repeat) = (None, None);
    }

    pub(super) fn depends_on(&self, addresses: &[IpAddr], links_remain: bool) -> bool {
        match address::specified(self.claim.binding.address.ip()) {
            Some(address) => addresses.contains(&address),
            None => !links_remain,
        }
    }
}

pub(super) fn udp_ports(source: u16, destination: u16) -> Option<Ports> {
    Some(Ports {
        transport: Transport::Udp,
        source,
        destination,
    })
}

impl Manager<'_> {
    /// Has our half follow a call that may have bound or connected the kernel's. One that has
    /// failed may have bound it all the same.
    pub(crate) fn follow_naming(&mut self, has_succeeded: bool) -> Result<(), Refusal> {
        let state = &self.socket.state;
        if matches!(state, State::Datagram(_)) || matches!(state, State::Fresh) && has_succeeded {
            let chosen = self.choose_datagram_socket(None);
            match chosen.and_then(|()| self.follow_kernel_names()) {
                Ok(()) | Err(Refusal::Stop(Stop::Kernel)) => {}
                Err(Refusal::Decline(reason)) => return Err(Refusal::DeclineAfterwards(reason)),
                refusal => return refusal,
            }
            self.insist_on_devices(None)?;
        }
        Ok(())
    }

    /// A datagram that no flow rule can match takes the slower way through the kernel, so the rest
    /// of its socket's have to as well. For when these `ports` start or cease to get such datagrams.
    pub(crate) fn follow_unsteerable(&mut self, ports: &[u16]) {
        let claim = self.socket.datagram().map(|it| it.claim);
        if let Some(claim) = claim.filter(|it| ports.contains(&it.binding.address.port())) {
            self.move_datagram_socket(claim);
        }
    }

    pub(super) fn follow_kernel_names(&mut self) -> Result<(), Refusal> {
        let fd = self.socket.file.fd();
        let remote = kernel::peer_address(fd);
        let claim = self.socket.binding_of().map(|binding| Claim {
            protocol: Protocol::Udp,
            binding,
            remote,
        });
        match (&self.socket.state, claim) {
            (State::Datagram(datagram), Ok(claim)) if datagram.claim == claim => Ok(()),
            (State::Datagram(_), Ok(claim)) => {
                self.move_datagram_socket(claim);
                Ok(())
            }
            (_, Ok(claim)) if claim.binding.address.port() == 0 => Ok(()),
            (_, claim) => claim
                .and_then(|claim| self.accelerate_datagrams(claim))
                .map_err(Refusal::Decline),
        }
    }

    fn claim_datagrams(&mut self, claim: Claim) -> Result<Lease, Reason> {
        let (fd, local) = (self.socket.file.fd(), claim.binding.address.ip());
        // Whoever has bound the port meanwhile keeps it, even if the option is cleared.
        let was_open_to_all = self.socket.unicast_obstacle.take() == Some(Reason::ReuseAddress);
        // No unicast can be for it.
        if local.is_multicast() || claim.remote.is_some_and(|it| it.ip().is_multicast()) {
            self.socket.multicast();
            return self.join_network().map(|()| Lease::None);
        }
        let query = claim
            .remote
            .map(|remote| self.socket.options.route_query(local, remote.ip()))
            .transpose()?;
        if let Some(query) = query.filter(|query| !address::is_routable(query.destination)) {
            return Err(Reason::Address(query.destination));
        }
        self.join_network()?;
        if let (Some(mut query), Some(remote)) = (query, claim.remote) {
            query.ports = udp_ports(claim.binding.address.port(), remote.port());
            self.slowly(|network, engine| network.route(engine, query))?;
        }
        let is_on = |name| kernel::int_option(fd, libc::SOL_SOCKET, name) != 0;
        let obstacle = if is_on(libc::SO_REUSEPORT) {
            Reason::Feature("SO_REUSEPORT")
        } else if (was_open_to_all || is_on(libc::SO_REUSEADDR))
            && !settings::current().exclusive_ports()
        {
            // The last to bind or connect gets the datagrams, and nothing announces either call.
            Reason::ReuseAddress
        } else if (self.network.unsteerable_on(claim.binding.address.port()))
            .any(|it| claim.covers(it))
        {
            Reason::UnsteerableDatagrams
        } else if self.network.screens() {
            self.slowly(|network, engine| network.open_links_for(engine, &claim))?;
            self.record_reason(Reason::Screened);
            return Ok(Lease::None);
        } else {
            return self
                .slowly(|network, engine| network.claim(engine, claim))
                .map(Lease::Claim);
        };
        self.record_reason(obstacle.clone());
        self.socket.unicast_obstacle = Some(obstacle);
        Ok(Lease::None)
    }

    fn accelerate_datagrams(&mut self, claim: Claim) -> Result<(), Reason> {
        let overlap = self.begin_unicast_overlap();
        let lease = self.claim_datagrams(claim)?;
        let obstacle = self.socket.unicast_obstacle.as_ref();
        if obstacle.is_some_and(|it| *it != Reason::UnsteerableDatagrams)
            && self.socket.multicast.is_none()
        {
            // It stays fresh, since it may yet join a group.
            return Ok(());
        }
        let token = self
            .network
            .add_endpoint(self.engine, Some(self.socket.key), lease);
        let datagram = Datagram::open(
            self.engine,
            claim,
            token,
            self.socket.options.tcp().receive_buffer,
        );
        self.set_state(State::Datagram(datagram));
        self.socket.start_ordering(self.engine);
        self.end_unicast_overlap(&overlap);
        tracing::debug!(
            "receiving datagrams on {}, accelerated",
            claim.binding.address
        );
        self.take_on_groups();
        self.socket.announce_address(self.engine);
        Ok(())
    }

    /// What it has queued stays readable, even if from now on its traffic is all the kernel's.
    pub(super) fn move_datagram_socket(&mut self, claim: Claim) {
        self.socket.announce_address(self.engine);
        if let State::Datagram(old) = &self.socket.state
            && old.claim.binding.address.port() != claim.binding.address.port()
        {
            self.switch_feeds(BTreeSet::new());
        }
        let overlap = self.begin_unicast_overlap();
        let was_obstructed = self.socket.unicast_obstacle.is_some();
        let older_still = if was_obstructed {
            self.socket.count_ours(self.engine)
        } else {
            0
        };
        let lease = match claim.binding.address.port() {
            0 => Lease::None,
            _ => self.claim_datagrams(claim).unwrap_or_else(|reason| {
                self.record_reason(reason);
                Lease::None
            }),
        };
        let is_free = self.socket.unicast_obstacle.is_none();
        if let State::Datagram(datagram) = &mut self.socket.state {
            let old_claim = mem::replace(&mut datagram.claim, claim);
            let is_on_same_interface = old_claim.binding.interface == claim.binding.interface;
            datagram.forget_last_send();
            self.engine
                .stack
                .rebind_datagram(datagram.id, claim.binding, claim.remote);
            let was_screened = datagram.flows.set_screened(self.network.screens());
            let keeps_flows = self.network.screens() && is_free && is_on_same_interface;
            let leases = match keeps_flows {
                true => datagram.flows.narrow_to(&claim),
                false => datagram.flows.take_leases().collect(),
            };
            let is_steered = matches!(lease, Lease::Claim(_));
            let old = mem::replace(self.network.lease_mut(datagram.token), lease);
            for lease in leases.into_iter().chain([old]) {
                match lease {
                    Lease::Claim(_) if !is_steered => self.return_unicast(lease),
                    _ => self.end_lease(lease),
                }
            }
            if is_steered {
                self.end_unicast_overlap(&overlap);
            }
            if is_steered && (was_screened || was_obstructed) {
                self.let_kernel_go_first(older_still);
            }
        }
        self.follow_groups(None);
    }

    pub(crate) fn end_datagram(&mut self, mut datagram: Datagram) {
        self.engine
            .forget_kernel_half(self.socket.key, self.socket.fd());
        self.engine.stack.close_datagram(datagram.id);
        self.slowly(|network, engine| network.remove_endpoint(engine, datagram.token));
        for lease in datagram
            .flows
            .take_leases()
            .chain(datagram.channels.into_leases())
        {
            self.end_lease(lease);
        }
    }

    /// Gives a socket's unicast to its kernel half, with what ours had queued.
    pub(crate) fn hand_back_unicast(&mut self) {
        let Some(datagram) = self.socket.datagram() else {
            return;
        };
        let (id, claim) = (datagram.id, datagram.claim);
        let lease = mem::replace(self.network.lease_mut(datagram.token), Lease::None);
        let leases: Vec<Lease> = datagram.flows.take_leases().chain([lease]).collect();
        // More come while a backlog moves.
        let _ = (0..MOST_ROUNDS).any(|_| self.reinject(id, &claim) == 0);
        let overlap = self.begin_unicast_overlap();
        let merge = Merge::behind(sidewire_engine::clock::wall());
        leases
            .into_iter()
            .for_each(|lease| self.slowly(|network, engine| network.surrender(engine, lease)));
        self.end_unicast_overlap(&overlap);
        // The kernel's half may already have some that follow these.
        self.keep_leftovers(merge, |_| true);
    }

    /// Gives our half's queued datagrams to the kernel's input, and says how many there were.
    fn reinject(&mut self, id: DatagramId, claim: &Claim) -> usize {
        self.engine.drive();
        let count = self.engine.stack.datagram_queue(id).datagrams;
        let _room = (count > 0).then(|| make_room(self.socket.fd()));
        let mut buffer = vec![0; LONGEST_DATAGRAM];
        while let Some(queued) =
            self.engine
                .stack
                .receive_datagram(id, &mut [IoSliceMut::new(&mut buffer)], false)
        {
            let (mut route, header) = sent_again(&queued, claim.binding.address.port());
            let data = [IoSlice::new(&buffer[..queued.length])];
            let _ = self.engine.stack.send_datagram(
                &mut route,
                header,
                &data,
                &mut self.engine.links.reinjection(),
            );
        }
        count
    }
}

impl Socket {
    pub(crate) fn note_named_port(&mut self, has_named_port: bool) {
        self.has_named_port = has_named_port;
    }

    #[cold]
    pub(crate) fn note_kernel_send(&mut self) {
        if let Some(datagram) = self.datagram() {
            datagram.may_be_full = true;
        }
    }

    /// Reports an error that ICMP has left on the kernel's half, as Linux's next call would.
    #[inline]
    pub(super) fn check_datagram_errors(&mut self, engine: &mut Engine) -> Result<(), Errno> {
        self.take_error()?;
        let State::Datagram(datagram) = &mut self.state else {
            return Ok(());
        };
        let seen = mem::replace(&mut datagram.icmp_errors, engine.links.icmp_errors());
        if !mem::take(&mut self.error_suspected) && seen == datagram.icmp_errors {
            return Ok(());
        }
        match kernel::int_option(self.file.fd(), libc::SOL_SOCKET, libc::SO_ERROR) {
            0 => Ok(()),
            error => Err(Errno::from_raw_os_error(error)),
        }
    }

    pub(super) fn datagram_peer(&self) -> Option<SocketAddr> {
        match &self.state {
            State::Datagram(datagram) => datagram.claim.remote,
            _ => None,
        }
    }
}
