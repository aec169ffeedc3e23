//! UDP sockets. The kernel socket is really bound and connected, and our half follows its names.

use std::collections::BTreeSet;
use std::io::{IoSlice, IoSliceMut};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_host::firewall::Transport;
use sidewire_host::{Ports, RouteQuery};
use sidewire_stack::{DatagramHeader, DatagramId, Route, Stack, Token};
use sidewire_sys::{address, kernel};

use super::Role;
use super::express::Repeat;
use super::flows::Flows;
use super::multicast::Channels;
use super::order::{Merge, Order};
use crate::events;
use crate::network::{Claim, Lease, Reinjection};
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::table::SocketKey;

pub(super) const LONGEST_DATAGRAM: usize = 65_535;
const MOST_ROUNDS: usize = 8;

pub(crate) struct Datagram {
    pub(crate) id: DatagramId,
    pub(crate) token: Token,
    /// Its port is 0 again if the kernel chose it and the socket was then disconnected.
    pub(super) claim: Claim,
    /// The last datagram's question to the path cache, and the answer.
    pub(super) route: Option<(RouteQuery, Route)>,
    pub(super) repeat: Box<Option<Repeat>>,
    pub(crate) channels: Box<Channels>,
    pub(super) flows: Box<Flows>,
    pub(super) order: Order,
    /// Whether the datagram that the program has looked at, and not yet taken, is the kernel's.
    pub(super) peeked_at_kernel: Option<bool>,
    /// The network's count when the kernel's half last had no error.
    pub(super) icmp_errors: u64,
    /// The kernel's half has sent, and may have no room for more.
    pub(crate) may_be_full: bool,
    /// The kernel's half has sent to a peer of ours, and that may not have left yet.
    pub(super) is_behind_kernel: bool,
}

impl Datagram {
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

impl Runtime {
    /// Has the kernel bind or connect the socket, then follows suit.
    pub(crate) fn name_datagram_socket(
        &mut self,
        key: SocketKey,
        call: impl FnOnce(RawFd) -> Result<(), Errno>,
    ) -> Outcome<()> {
        self.drive();
        let result = call(self.sockets[key].file.fd());
        // A `connect` that fails has bound the socket all the same.
        let role = &self.sockets[key].role;
        if matches!(role, Role::Datagram(_)) || matches!(role, Role::Fresh) && result.is_ok() {
            let chosen = self.choose_datagram_socket(key, None);
            match chosen.and_then(|()| self.follow_kernel_names(key)) {
                Ok(()) | Err(Stop::Kernel) => {}
                Err(stop) => return Err(stop),
            }
            self.insist_on_devices(key, None)?;
        }
        Ok(result?)
    }

    pub(super) fn follow_kernel_names(&mut self, key: SocketKey) -> Outcome<()> {
        let fd = self.sockets[key].file.fd();
        let remote = kernel::peer_address(fd);
        let claim = self.binding_of(key).map(|binding| Claim {
            protocol: Protocol::Udp,
            binding,
            remote,
        });
        match (&self.sockets[key].role, claim) {
            (Role::Datagram(datagram), Ok(claim)) if datagram.claim == claim => Ok(()),
            (Role::Datagram(_), Ok(claim)) => {
                self.move_datagram_socket(key, claim);
                Ok(())
            }
            (_, Ok(claim)) if claim.binding.address.port() == 0 => Ok(()),
            (_, claim) => claim
                .and_then(|claim| self.accelerate_datagrams(key, claim))
                .map_err(|reason| self.decline(key, reason)),
        }
    }

    fn claim_datagrams(&mut self, key: SocketKey, claim: Claim) -> Result<Lease, Reason> {
        let socket = &mut self.sockets[key];
        let (fd, local) = (socket.file.fd(), claim.binding.address.ip());
        // Whoever has bound the port meanwhile keeps it, even if the option is cleared.
        let was_open_to_all = socket.unicast_obstacle.take() == Some(Reason::ReuseAddress);
        // No unicast can be for it.
        if local.is_multicast() || claim.remote.is_some_and(|it| it.ip().is_multicast()) {
            socket.multicast();
            return self.join_network(fd).map(|()| Lease::None);
        }
        let query = claim
            .remote
            .map(|remote| socket.options.route_query(local, remote.ip()))
            .transpose()?;
        if let Some(query) = query.filter(|query| !address::is_routable(query.destination)) {
            return Err(Reason::Address(query.destination));
        }
        self.join_network(fd)?;
        if let (Some(mut query), Some(remote)) = (query, claim.remote) {
            query.ports = udp_ports(claim.binding.address.port(), remote.port());
            self.network.route(query)?;
        }
        let is_on = |name| kernel::int_option(fd, libc::SOL_SOCKET, name) != 0;
        let obstacle = if is_on(libc::SO_REUSEPORT) {
            Reason::Feature("SO_REUSEPORT")
        } else if (was_open_to_all || is_on(libc::SO_REUSEADDR))
            && !crate::start::settings().exclusive_ports()
        {
            // The last to bind or connect gets the datagrams, and nothing announces either call.
            Reason::ReuseAddress
        } else if (self.network.unsteerable_on(claim.binding.address.port()))
            .any(|it| claim.covers(it))
        {
            Reason::UnsteerableDatagrams
        } else if self.network.screens() {
            self.network.open_links_for(&claim)?;
            self.record_reason(fd, Reason::Screened);
            return Ok(Lease::None);
        } else {
            return self.network.claim(claim).map(Lease::Claim);
        };
        self.record_reason(fd, obstacle.clone());
        self.sockets[key].unicast_obstacle = Some(obstacle);
        Ok(Lease::None)
    }

    pub(super) fn open_datagram(&mut self, key: SocketKey, claim: Claim, lease: Lease) -> Datagram {
        let token = self.add_endpoint(Some(key), lease);
        let id = self.stack.bind_datagram(claim.binding, token);
        self.stack.rebind_datagram(id, claim.binding, claim.remote);
        if let Some(size) = self.sockets[key].options.tcp.receive_buffer {
            self.stack.set_datagram_buffer(id, size);
        }
        Datagram {
            id,
            token,
            claim,
            route: None,
            repeat: Box::new(None),
            channels: Box::default(),
            flows: Box::new(Flows::new(self.network.screens())),
            order: Order::default(),
            peeked_at_kernel: None,
            may_be_full: false,
            is_behind_kernel: false,
            icmp_errors: self.network.icmp_errors,
        }
    }

    fn accelerate_datagrams(&mut self, key: SocketKey, claim: Claim) -> Result<(), Reason> {
        let overlap = self.begin_unicast_overlap(key);
        let lease = self.claim_datagrams(key, claim)?;
        let socket = &self.sockets[key];
        let obstacle = socket.unicast_obstacle.as_ref();
        if obstacle.is_some_and(|it| *it != Reason::UnsteerableDatagrams)
            && socket.multicast.is_none()
        {
            // It stays fresh, since it may yet join a group.
            return Ok(());
        }
        let datagram = self.open_datagram(key, claim, lease);
        self.set_role(key, Role::Datagram(datagram));
        self.start_ordering(key);
        self.end_unicast_overlap(key, &overlap);
        tracing::debug!(
            "receiving datagrams on {}, accelerated",
            claim.binding.address
        );
        self.take_on_groups(key);
        Ok(())
    }

    /// What it has queued stays readable, even if from now on its traffic is all the kernel's.
    pub(super) fn move_datagram_socket(&mut self, key: SocketKey, claim: Claim) {
        if let Role::Datagram(old) = &self.sockets[key].role
            && old.claim.binding.address.port() != claim.binding.address.port()
        {
            self.switch_feeds(key, BTreeSet::new());
        }
        let overlap = self.begin_unicast_overlap(key);
        let was_obstructed = self.sockets[key].unicast_obstacle.is_some();
        let older_still = if was_obstructed {
            self.count_ours(key)
        } else {
            0
        };
        let lease = match claim.binding.address.port() {
            0 => Lease::None,
            _ => self.claim_datagrams(key, claim).unwrap_or_else(|reason| {
                self.record_reason(self.sockets[key].file.fd(), reason);
                Lease::None
            }),
        };
        let is_free = self.sockets[key].unicast_obstacle.is_none();
        if let Role::Datagram(datagram) = &mut self.sockets[key].role {
            let old_claim = mem::replace(&mut datagram.claim, claim);
            let is_on_same_interface = old_claim.binding.interface == claim.binding.interface;
            datagram.forget_last_send();
            self.stack
                .rebind_datagram(datagram.id, claim.binding, claim.remote);
            let was_screened =
                mem::replace(&mut datagram.flows.is_screened, self.network.screens());
            let keeps_flows = self.network.screens() && is_free && is_on_same_interface;
            let leases = match keeps_flows {
                true => datagram.flows.narrow_to(&claim),
                false => datagram.flows.take_leases().collect(),
            };
            let is_steered = matches!(lease, Lease::Claim(_));
            let old = mem::replace(&mut self.endpoints[datagram.token.0 as usize].lease, lease);
            for lease in leases.into_iter().chain([old]) {
                match lease {
                    Lease::Claim(_) if !is_steered => self.return_unicast(key, lease),
                    _ => self.network.end_lease(lease),
                }
            }
            if is_steered {
                self.end_unicast_overlap(key, &overlap);
            }
            if is_steered && (was_screened || was_obstructed) {
                self.let_kernel_go_first(key, older_still);
            }
        }
        self.follow_groups(key, None);
    }

    /// A datagram that no flow rule can match takes the slower way through the kernel, so the rest
    /// of its socket's have to as well. For when these `ports` start or cease to get such datagrams.
    pub(crate) fn follow_unsteerable_datagrams(&mut self, ports: &[u16]) {
        for key in self.open_sockets() {
            let claim = self.sockets[key].datagram().map(|it| it.claim);
            if let Some(claim) = claim.filter(|it| ports.contains(&it.binding.address.port())) {
                self.move_datagram_socket(key, claim);
            }
        }
    }

    #[cold]
    pub(crate) fn note_kernel_send(&mut self, key: SocketKey) {
        if let Some(Role::Datagram(datagram)) =
            self.sockets.get_mut(key).map(|socket| &mut socket.role)
        {
            datagram.may_be_full = true;
        }
    }

    pub(crate) fn end_datagram(&mut self, mut datagram: Datagram) {
        self.stack.close_datagram(datagram.id);
        self.remove_endpoint(datagram.token);
        for lease in datagram
            .flows
            .take_leases()
            .chain(datagram.channels.into_leases())
        {
            self.network.end_lease(lease);
        }
    }

    /// Gives a socket's unicast to its kernel half, with what ours had queued.
    pub(crate) fn hand_back_unicast(&mut self, key: SocketKey) {
        let Some(datagram) = self.sockets[key].datagram() else {
            return;
        };
        let (id, claim) = (datagram.id, datagram.claim);
        let lease = mem::replace(
            &mut self.endpoints[datagram.token.0 as usize].lease,
            Lease::None,
        );
        let leases: Vec<Lease> = datagram.flows.take_leases().chain([lease]).collect();
        // More come while a backlog moves.
        let _ = (0..MOST_ROUNDS).any(|_| self.reinject(id, &claim) == 0);
        let overlap = self.begin_unicast_overlap(key);
        let merge = Merge::behind(crate::clock::wall());
        leases.into_iter().for_each(|lease| self.surrender(lease));
        self.end_unicast_overlap(key, &overlap);
        match self.sharing.spawning {
            // The kernel's half may already have some that follow these.
            0 => self.keep_leftovers(key, merge, |_| true),
            // A new program could not read them there.
            _ => _ = self.reinject(id, &claim),
        }
    }

    /// Gives their number.
    fn reinject(&mut self, id: DatagramId, claim: &Claim) -> usize {
        self.drive();
        let count = self.stack.datagram_queue(id).datagrams;
        let mut buffer = vec![0; LONGEST_DATAGRAM];
        while let Some(queued) =
            self.stack
                .receive_datagram(id, &mut [IoSliceMut::new(&mut buffer)], false)
        {
            let (mut route, header) = sent_again(&queued, claim.binding.address.port());
            let data = [IoSlice::new(&buffer[..queued.length])];
            let _ = self.stack.send_datagram(
                &mut route,
                header,
                &data,
                &mut Reinjection(&mut self.network),
            );
        }
        count
    }

    /// Reports an error that ICMP has left on the kernel's half, as Linux's next call would.
    #[inline]
    pub(super) fn check_datagram_errors(&mut self, key: SocketKey) -> Result<(), Errno> {
        let socket = &mut self.sockets[key];
        socket.take_error()?;
        let Role::Datagram(datagram) = &mut socket.role else {
            return Ok(());
        };
        let seen = mem::replace(&mut datagram.icmp_errors, self.network.icmp_errors);
        if !mem::take(&mut socket.error_suspected) && seen == datagram.icmp_errors {
            return Ok(());
        }
        match kernel::int_option(socket.file.fd(), libc::SOL_SOCKET, libc::SO_ERROR) {
            0 => Ok(()),
            error => Err(Errno::from_raw_os_error(error)),
        }
    }

    pub(super) fn datagram_peer(&self, key: SocketKey) -> Option<SocketAddr> {
        match &self.sockets[key].role {
            Role::Datagram(datagram) => datagram.claim.remote,
            _ => None,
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

/// How to give the kernel a datagram that came for `port`, as if from its sender.
pub(super) fn sent_again(
    datagram: &sidewire_stack::Datagram,
    port: u16,
) -> (Route, DatagramHeader) {
    let route = Route {
        source: datagram.source.ip(),
        destination: datagram.destination,
        interface: None,
        tos: datagram.tos,
        ports: None,
        hint: 0,
    };
    let header = DatagramHeader {
        source_port: datagram.source.port(),
        destination_port: port,
        ttl: datagram.ttl,
        dont_fragment: false,
    };
    (route, header)
}
