//! A device that fails is opened again. If it cannot be, its connections carry on in the kernel.
//! Those whose address has left the host wait for it to return, as they do on Linux.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use sidewire_control::Reason;
use sidewire_drivers::DriverKind;
use sidewire_host::Interface;
use sidewire_stack::Instant;

use crate::network::Network;
use crate::network::links::Link;
use crate::runtime::Runtime;
use crate::socket::Role;
use crate::table::SocketKey;

/// A device is given up if it fails more often than this without a [`CALM`] between.
const MOST_REOPENINGS: u32 = 3;
const CALM: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Failures {
    in_a_row: u32,
    last: Instant,
    /// Devices given up, whose rules keep the kernel from resetting connections that it has yet to get.
    retired: Vec<Link>,
}

impl Failures {
    fn allows_reopening(&mut self, now: Instant) -> bool {
        if mem::replace(&mut self.last, now) + CALM < now {
            self.in_a_row = 0;
        }
        self.in_a_row += 1;
        self.in_a_row <= MOST_REOPENINGS
    }
}

impl Network {
    pub(super) fn replace_failed_links(&mut self, now: Instant) {
        for position in (0..self.links.len()).rev() {
            let Some(error) = self.links[position].failure else {
                continue;
            };
            let interface = self.links[position].interface.clone();
            // An AF_XDP driver fails only with its interface.
            if self.links[position].kind != DriverKind::Xdp
                && self.news.failures.allows_reopening(now)
            {
                self.reopen_link(position, &interface);
            } else {
                let link = self.remove_link(position);
                self.give_up(link.kind, &interface, error.into());
                self.news.failures.retired.push(link);
            }
            if self.position_of(interface.index).is_some() {
                let cause = format_args!("{error}, and the device was opened again");
                tracing::warn!("{}: {cause}", interface.name);
                self.incidents.lose_device(&interface.name, cause);
            }
        }
    }

    /// A `ud` link's interface is its gateway's, which needs the same device.
    pub(in crate::network) fn note_loss(&mut self, kind: DriverKind, interface: &Interface) {
        let news = self.news();
        match kind {
            DriverKind::Ud => news.severed.extend(&interface.addresses),
            _ => news.lost.extend(&interface.addresses),
        }
    }

    /// Asks the kernel, since a device may fail before its interface's end is announced.
    pub(in crate::network) fn still_has(&self, addresses: &[IpAddr]) -> Vec<IpAddr> {
        let interfaces = self.host.iter().flat_map(|host| host.interfaces());
        let present = interfaces.flatten().flat_map(|it| it.addresses);
        present.filter(|it| addresses.contains(it)).collect()
    }
}

impl Runtime {
    /// For the service thread: sockets cannot change hands in the middle of the program's call.
    pub(crate) fn settle_lost_devices(&mut self) {
        let _retired = mem::take(&mut self.network.news.failures.retired);
        let severed = mem::take(&mut self.network.news.severed);
        if !severed.is_empty() {
            self.fail_sockets_on(&severed);
        }
        let lost = mem::take(&mut self.network.news.lost);
        if lost.is_empty() {
            return;
        }
        let remaining = self.network.still_has(&lost);
        if !remaining.is_empty() {
            self.rescue_connections_on(&remaining);
        }
    }

    /// Listeners go too, for the connections in their queues.
    fn rescue_connections_on(&mut self, addresses: &[IpAddr]) {
        let mut keys = self.open_sockets();
        let is_affected = |key: &SocketKey| {
            let id = self.sockets[*key].connection();
            id.is_some_and(|id| addresses.contains(&self.stack.endpoints(id).0.ip()))
        };
        let connections: Vec<_> = keys.iter().copied().filter(is_affected).collect();
        keys.retain(|&key| matches!(self.sockets[key].role, Role::Listener(_)));
        keys.extend(&connections);
        self.hand_back_orphans();
        let _ = self.hand_back(&keys);
        let mut is_stranded = false;
        for key in connections {
            is_stranded |= !self.leave_to_kernel(key, Reason::DeviceLost);
        }
        if is_stranded {
            self.fail_sockets_on(addresses);
        }
    }
}
