//! Following the host: changes to its tables, ICMP errors, and devices that fail.

mod failures;

use std::mem;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{POLLIN, pollfd};
use sidewire_host::{Change, Interface};
use sidewire_stack::Instant;

use super::Network;
use super::paths::NextHop;
use super::raw::ICMPV6_REDIRECT;
use crate::address::Family;
use crate::clock::NEVER;
use crate::kernel;
use crate::runtime::Runtime;

/// A raw socket gets an ICMP error just before the kernel acts on it, so we look a second time.
const SECOND_LOOK: Duration = Duration::from_millis(5);

/// What the network has for the runtime, or for the service thread, to do.
#[derive(Default)]
pub(super) struct News {
    /// The links are not those that sleepers watch.
    pub(super) reshaped: bool,
    /// The service thread has something new to do, or to sleep on.
    pub(super) needs_service: bool,
    /// The addresses of interfaces that have lost their device for good.
    lost: Vec<IpAddr>,
    /// The same, where the kernel's way to the peers went with the device.
    severed: Vec<IpAddr>,
    failures: failures::Failures,
    /// Stale neighbours that we have used.
    pub(super) to_confirm: Vec<NextHop>,
    /// When to look again, and whether routes are in doubt.
    second_look: Option<(Instant, bool)>,
}

impl Runtime {
    #[cold]
    pub(crate) fn follow_network(&mut self) {
        self.network.replace_failed_links(self.now);
        if self.network.news.reshaped {
            self.network.review_ways_in();
        }
        self.network.has_news = false;
        let news = &mut self.network.news;
        let reshaped = mem::take(&mut news.reshaped);
        if mem::take(&mut news.needs_service) || reshaped || !news.to_confirm.is_empty() {
            self.service.nudge();
        }
        if reshaped {
            self.wake_ups += 1;
            self.sleepers.ring(u64::MAX);
            self.review_channels();
        }
    }

    /// Applies the changes that the kernel has announced.
    pub(crate) fn follow_changes(&mut self) {
        let Some(interfaces) = self.network.read_changes() else {
            return;
        };
        if self.network.must_close_a_link(&interfaces) {
            // A thread that sleeps on a device keeps it open.
            self.recall_sleepers();
        }
        self.network.follow_interfaces(interfaces);
        self.network.review_ways_in();
    }

    /// Does what the host needs of the service thread, and says when to come again at the latest.
    pub(crate) fn follow_host(&mut self) -> Instant {
        self.follow_changes();
        self.network.confirm_neighbours();
        self.read_icmp_errors();
        match self.network.news.second_look {
            Some((due, _)) if due > self.now => return due,
            Some((_, rerouted)) => self.network.doubt(rerouted),
            None => {}
        }
        self.network.news.second_look = None;
        NEVER
    }

    fn read_icmp_errors(&mut self) {
        let (stack, now) = (&mut self.stack, self.now);
        let mut rerouted = None;
        if let Some(raw) = &self.network.raw {
            raw.read_errors(|family, error| {
                *rerouted.get_or_insert(false) |= changes_a_route(family, error);
                match family {
                    Family::Ipv4 => stack.handle_icmp(now, error),
                    Family::Ipv6 => stack.handle_icmpv6(now, error),
                }
            });
        }
        if let Some(rerouted) = rerouted {
            self.network.doubt(rerouted);
            let news = &mut self.network.news;
            news.second_look.get_or_insert((now + SECOND_LOOK, false)).1 |= rerouted;
            self.pump();
        }
    }
}

/// The kernel announces neither a redirect nor a path MTU that it learns.
fn changes_a_route(family: Family, error: &[u8]) -> bool {
    match family {
        Family::Ipv4 => {
            let header = error
                .first()
                .map_or(0, |first| usize::from(first & 0xf) * 4);
            matches!(error.get(header..), Some([3, 4, ..] | [5, ..]))
        }
        Family::Ipv6 => matches!(error, [2 | ICMPV6_REDIRECT, ..]),
    }
}

impl Network {
    /// Lists what becomes readable when [`Runtime::follow_host`] has work.
    pub(crate) fn watch_host(&self, list: &mut Vec<pollfd>) {
        let changes = self
            .host
            .iter()
            .map(|host| host.changes_descriptor().as_raw_fd());
        let errors = self.raw.iter().flat_map(|raw| raw.error_descriptors());
        list.extend(
            changes
                .chain(errors)
                .map(|fd| kernel::poll_entry(fd, POLLIN)),
        );
    }

    pub(crate) fn has_unread_changes(&self) -> bool {
        let fd = (self.host.as_ref()).map(|host| host.changes_descriptor().as_raw_fd());
        fd.is_some_and(|fd| kernel::readiness(fd, POLLIN) != 0)
    }

    /// For when the interfaces or our links have changed.
    fn review_ways_in(&mut self) {
        self.forget_closed_detours();
        self.review_screening();
        self.refilter_detours();
        self.doubt_everything();
    }

    fn doubt(&mut self, routes: bool) {
        self.icmp_errors += 1;
        if routes {
            self.paths.clear();
        }
    }

    /// Gives the interfaces if they have changed.
    fn read_changes(&mut self) -> Option<Vec<Interface>> {
        let host = self.host.as_ref()?;
        let before = self.policy.selectors;
        let (mut routes, mut interfaces) = (false, false);
        let (mut tuned, mut overflowed) = (Vec::new(), false);
        host.changes(&mut |change| match change {
            Change::Neighbour {
                interface,
                address,
                neighbour,
            } => {
                self.paths.learn(NextHop { interface, address }, neighbour);
            }
            Change::Routes => routes = true,
            Change::TunedRoute(route) => tuned.push(route),
            Change::Links | Change::Addresses => interfaces = true,
            Change::Overflow => (interfaces, overflowed) = (true, true),
        });
        routes |= !tuned.is_empty();
        if routes || interfaces {
            (self.policy).revise(host.has_ipsec_policies(), host.routing_selectors());
            self.paths.clear();
        }
        let selectors = [before, self.policy.selectors];
        let interfaces = interfaces.then(|| host.interfaces());
        if (routes || interfaces.is_some())
            && (self.screens() || selectors != [Default::default(); 2])
        {
            self.doubt_everything();
        }
        if overflowed || !tuned.is_empty() {
            self.add_tuned_routes(tuned, overflowed);
        }
        let interfaces = interfaces?.ok()?;
        (interfaces != self.interfaces).then_some(interfaces)
    }

    fn must_close_a_link(&self, interfaces: &[Interface]) -> bool {
        self.links.iter().any(|link| {
            let same = interfaces
                .iter()
                .find(|new| new.index == link.interface.index);
            same.is_none_or(|new| link.is_outgrown_by(new))
        })
    }

    fn follow_interfaces(&mut self, interfaces: Vec<Interface>) {
        self.interfaces = interfaces;
        self.refused.clear();
        for position in (0..self.links.len()).rev() {
            let link = &self.links[position];
            match self.interface(link.interface.index).cloned() {
                Some(new) if new.eligibility().is_ok() && link.is_outgrown_by(&new) => {
                    self.reopen_link(position, &new);
                }
                Some(new) if new.eligibility().is_ok() => self.links[position].follow(new),
                _ => {
                    let kind = link.kind;
                    let gone = self.remove_link(position).interface;
                    self.lose_interface(kind, &gone);
                }
            }
        }
        self.open_claimed_links();
        self.resteer();
    }

    fn confirm_neighbours(&mut self) {
        let Some(host) = &self.host else { return };
        for NextHop { interface, address } in self.news.to_confirm.drain(..) {
            if let Err(errno) = host.use_neighbour(interface, address) {
                tracing::debug!("the kernel will not confirm {address}: {errno}");
            }
        }
    }
}
