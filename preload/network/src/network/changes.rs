//! Following the host: changes to its tables, and ICMP errors.

use std::mem;
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{POLLIN, pollfd};
use sidewire_engine::clock::NEVER;
use sidewire_engine::{Engine, Holder, News, NextHop, service};
use sidewire_host::{Change, Interface, Neighbour};
use sidewire_stack::Instant;
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use super::Network;
use crate::icmp::changes_a_route;

/// A raw socket gets an ICMP error just before the kernel acts on it, so we look a second time.
const SECOND_LOOK: Duration = Duration::from_millis(5);

/// What the first engine has been told of, and the sockets and other engines have not.
#[derive(Default)]
pub struct Changes {
    /// A link has come or gone.
    has_new_links: bool,
    /// Other engines need [`sidewire_engine::Links::follow`].
    has_new_routes: bool,
    neighbours: Vec<(NextHop, Option<Neighbour>)>,
    icmp_errors: Vec<(Family, Vec<u8>)>,
}

pub(super) struct SecondLook {
    due: Instant,
    doubts_routes: bool,
}

impl Changes {
    pub fn concern_other_engines(&self) -> bool {
        self.has_new_routes || !self.neighbours.is_empty() || !self.icmp_errors.is_empty()
    }

    pub fn tell(&self, other: &mut Engine) {
        for &(next_hop, neighbour) in &self.neighbours {
            other.links.learn_neighbour(next_hop, neighbour);
        }
        give_errors(other, &self.icmp_errors);
    }

    pub fn has_new_links(&self) -> bool {
        self.has_new_links
    }

    pub(super) fn note_new_links(&mut self) {
        self.has_new_links = true;
    }
}

fn give_errors(engine: &mut Engine, errors: &[(Family, Vec<u8>)]) {
    for (family, error) in errors {
        match family {
            Family::Ipv4 => engine.stack.handle_icmp(engine.now, error),
            Family::Ipv6 => engine.stack.handle_icmpv6(engine.now, error),
        }
    }
}

impl Network {
    /// Acts on an engine's news, except for `referred`, which is the caller's.
    pub fn follow_news(&mut self, engine: &mut dyn Holder, news: &News) {
        for &token in &news.finished {
            self.remove_endpoint(engine, token);
        }
        for &(interface, error) in &news.failures {
            self.replace_failed_link(engine, interface, error);
        }
        for &interface in &news.wanted_links {
            let _ = self.link(engine, interface);
        }
        if !news.tuned_hosts.is_empty() {
            engine.links.expect_metrics();
            self.doubts.add_hosts(news.tuned_hosts.iter().copied());
            service::nudge();
        }
    }

    pub fn take_changes(&mut self, engine: &mut Engine) -> Changes {
        if self.changes.has_new_links {
            self.review_ways_in();
        }
        self.publish_routing(engine);
        mem::take(&mut self.changes)
    }

    pub(super) fn publish_routing(&mut self, engine: &mut Engine) {
        (self.routing.screens, self.routing.heeds_priority) =
            (self.screens(), self.heeds_priority());
        self.changes.has_new_routes |= engine.links.set_routing(&self.routing);
    }

    fn forget_paths(&mut self, engine: &mut Engine) {
        engine.links.forget_paths();
        self.changes.has_new_routes = true;
    }

    /// Applies the changes that the kernel has announced.
    pub(super) fn follow_changes(&mut self, engine: &mut dyn Holder) {
        if let Some(interfaces) = self.read_changes(engine) {
            if self.must_close_a_link(&interfaces) {
                // A thread that sleeps on a device keeps it open.
                engine.recall_sleepers();
            }
            self.follow_interfaces(engine, interfaces);
            self.review_ways_in();
        }
        self.publish_routing(engine);
    }

    /// Does what the host needs of the service thread, and says when to come again at the latest.
    pub fn follow_host(&mut self, engine: &mut dyn Holder) -> Instant {
        self.follow_changes(engine);
        self.confirm_neighbours(engine.links.take_used_neighbours());
        self.read_icmp_errors(engine);
        if let Some(look) = self.second_look.take_if(|it| it.due <= engine.now) {
            self.doubt(engine, look.doubts_routes);
        }
        self.second_look.as_ref().map_or(NEVER, |it| it.due)
    }

    fn read_icmp_errors(&mut self, engine: &mut Engine) {
        let errors = self.raw.as_ref().map(|it| it.1.read()).unwrap_or_default();
        if errors.is_empty() {
            return;
        }
        give_errors(engine, &errors);
        let doubts_routes = errors.iter().any(|it| changes_a_route(it.0, &it.1));
        self.doubt(engine, doubts_routes);
        let due = engine.now + SECOND_LOOK;
        let look = self
            .second_look
            .get_or_insert(SecondLook { due, doubts_routes });
        look.doubts_routes |= doubts_routes;
        self.changes.icmp_errors.extend(errors);
        engine.transmit();
    }

    pub fn has_unread_changes(&self) -> bool {
        let fd = (self.host.as_ref()).map(|host| host.changes_descriptor().as_raw_fd());
        fd.is_some_and(|fd| kernel::readiness(fd, POLLIN) != 0)
    }

    /// Lists what becomes readable when [`Network::follow_host`] has work.
    pub fn watch_host(&self, list: &mut Vec<pollfd>) {
        let changes = self
            .host
            .iter()
            .map(|host| host.changes_descriptor().as_raw_fd());
        let errors = self.raw.iter().flat_map(|raw| raw.1.descriptors());
        list.extend(
            changes
                .chain(errors)
                .map(|fd| kernel::poll_entry(fd, POLLIN)),
        );
    }

    /// For when the interfaces or our links have changed.
    fn review_ways_in(&mut self) {
        self.forget_closed_detours();
        self.review_screening();
        self.refilter_detours();
        self.doubt_everything();
    }

    fn doubt(&mut self, engine: &mut Engine, routes: bool) {
        engine.links.count_icmp_error();
        self.changes.has_new_routes = true;
        if routes {
            self.forget_paths(engine);
        }
    }

    /// Gives the interfaces if they have changed.
    fn read_changes(&mut self, engine: &mut Engine) -> Option<Vec<Interface>> {
        let host = self.host.as_ref()?;
        let (mut routes, mut interfaces) = (false, false);
        let (mut tuned, mut overflowed) = (Vec::new(), false);
        host.changes(&mut |change| match change {
            Change::Neighbour {
                interface,
                address,
                neighbour,
            } => {
                let next_hop = NextHop { interface, address };
                engine.links.learn_neighbour(next_hop, neighbour);
                self.changes.neighbours.push((next_hop, neighbour));
            }
            Change::Routes => routes = true,
            Change::TunedRoute(route) => tuned.push(route),
            Change::Links | Change::Addresses => interfaces = true,
            Change::Overflow => (interfaces, overflowed) = (true, true),
        });
        if !routes && !interfaces && tuned.is_empty() {
            return None;
        }
        let interfaces = interfaces.then(|| host.interfaces());
        let had_selectors = self.routing.by_port || self.routes_by_user;
        self.revise_policy(host.has_ipsec_policies(), host.routing_selectors());
        self.forget_paths(engine);
        if self.screens() || had_selectors || self.routing.by_port || self.routes_by_user {
            self.doubt_everything();
        }
        if overflowed || !tuned.is_empty() {
            self.add_tuned_routes(tuned, overflowed);
        }
        let interfaces = interfaces?.ok()?;
        (*interfaces != *self.routing.interfaces).then_some(interfaces)
    }

    fn must_close_a_link(&self, interfaces: &[Interface]) -> bool {
        self.links.iter().any(|link| {
            let same = interfaces
                .iter()
                .find(|new| new.index == link.interface().index);
            same.is_none_or(|new| link.device().is_outgrown_by(new))
        })
    }

    fn follow_interfaces(&mut self, engine: &mut dyn Holder, interfaces: Vec<Interface>) {
        self.routing.interfaces = interfaces.into();
        self.refused.clear();
        for position in (0..self.links.len()).rev() {
            let link = &self.links[position];
            let new = self.interface(link.interface().index).cloned();
            match new.filter(|it| it.eligibility().is_ok()) {
                Some(new) if link.device().is_outgrown_by(&new) => {
                    self.reopen_link(engine, position, &new)
                }
                Some(new) => self.links[position].follow(new),
                None => {
                    let gone = self.remove_link(engine, position);
                    self.lose_interface(gone.device().kernel_needs_it(), gone.interface());
                }
            }
        }
        self.open_claimed_links(engine);
        self.resteer(engine);
    }

    pub fn confirm_neighbours(&self, used: Vec<NextHop>) {
        let Some(host) = &self.host else { return };
        for NextHop { interface, address } in used {
            if let Err(errno) = host.use_neighbour(interface, address) {
                tracing::debug!("the kernel will not confirm {address}: {errno}");
            }
        }
    }
}
