//! The interfaces on which we have a device open. Each is opened when a socket first needs it.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use rustix::io::fcntl_dupfd_cloexec;
use sidewire_control::{Reason, Unavailable, log, settings};
use sidewire_drivers::OpenError;
use sidewire_engine::{ETHERNET_HEADER, Engine, Holder, Limit, RawSender};
use sidewire_host::{Interface, InterfaceKind, RouteQuery};
use sidewire_stack::Route;
use sidewire_sys::PrivateFd;

use super::link::Link;
use super::{Network, too_few_descriptors};
use crate::icmp::IcmpErrors;
use crate::markers::await_guardians;

/// Enough for a device, the raw sockets, the service thread and the guardian.
const SPARE_DESCRIPTORS: usize = 36;

/// Fails unless there is room for more descriptors like the `open` one. Running out halfway would
/// pass for a missing driver, or leave the process for good without its guardian or its answers to
/// `sidewire stat`.
pub fn check_descriptors(open: RawFd) -> Result<(), Unavailable> {
    // SAFETY: it is only duplicated, which fails if the program has closed it.
    let open = unsafe { BorrowedFd::borrow_raw(open) };
    let take = |_| fcntl_dupfd_cloexec(open, 0).and_then(PrivateFd::new);
    let taken: Result<Vec<_>, _> = (0..SPARE_DESCRIPTORS).map(take).collect();
    taken.map(drop).map_err(too_few_descriptors)
}

impl Network {
    /// The position of the interface's link, which is opened if need be.
    pub(super) fn link(&mut self, engine: &mut dyn Holder, index: u32) -> Result<usize, Reason> {
        if let Some(position) = self.position_of(index) {
            return Ok(position);
        }
        if let Some(reason) = self.refused.get(&index) {
            return Err(reason.clone());
        }
        let interface = self.usable_interface(index)?.clone();
        if let Some(host) = &self.host {
            check_descriptors(host.changes_descriptor().as_raw_fd())?;
        }
        self.routing.check_namespace()?;
        let link = self.open_link(engine, &interface).inspect_err(|reason| {
            if !Limit::is_descriptors(reason) {
                self.refused.insert(index, reason.clone());
            }
        })?;
        Ok(self.add_link(engine, link))
    }

    pub fn holds_xdp_hook(&self) -> bool {
        self.links
            .iter()
            .any(|it| it.kind() == sidewire_drivers::DriverKind::Xdp)
    }

    /// Unless it is running.
    pub fn start_service(&self) -> Result<(), rustix::io::Errno> {
        self.hooks.map_or(Ok(()), |it| (it.start_service)())
    }

    pub(super) fn position_of(&self, index: u32) -> Option<usize> {
        self.links
            .iter()
            .position(|link| link.interface().index == index)
    }

    /// A peer to which the kernel has offered the interface's MTU may send frames of that length.
    pub fn check_frame_lengths(&self) -> Result<(), Reason> {
        let fits = |it: &Link| it.interface().mtu as usize + ETHERNET_HEADER <= it.max_frame();
        let outgrown = Reason::Feature("a larger MTU than its device was opened for");
        self.links.iter().all(fits).then_some(()).ok_or(outgrown)
    }

    /// Opens the link on which traffic for `address` is expected. An address on the loopback
    /// interface has none of its own.
    pub(super) fn open_link_of(
        &mut self,
        engine: &mut dyn Holder,
        address: IpAddr,
    ) -> Result<(), Reason> {
        match self.owner_of(address).ok_or(Reason::NotLocal(address))? {
            owner if owner.kind == InterfaceKind::Loopback && !self.links.is_empty() => Ok(()),
            owner => self.link(engine, owner.index).map(drop),
        }
    }

    pub(super) fn usable_interface(&self, index: u32) -> Result<&Interface, Reason> {
        let gone = Reason::System("finding its interface", rustix::io::Errno::NODEV);
        let interface = self.interface(index).ok_or(gone)?;
        let name = || interface.name.clone();
        let eligibility = interface.eligibility();
        eligibility.map_err(|reason| Reason::Interface {
            name: name(),
            reason,
        })?;
        // The name only finds the chosen interface. Once that has a link, it may be renamed.
        let is_chosen = |chosen| match self.links.first() {
            Some(link) => link.interface().index == index,
            None => chosen == interface.name,
        };
        match settings::current().interface() {
            Some(chosen) if !is_chosen(chosen) => Err(self
                .unavailability()
                .unwrap_or_else(|| Reason::NotChosen(name()))),
            _ => Ok(interface),
        }
    }

    /// What keeps every socket from being accelerated, if anything does.
    pub(super) fn unavailability(&self) -> Option<Reason> {
        let check =
            || sidewire_control::check_interfaces(settings::current(), &self.routing.interfaces);
        self.links.is_empty().then(check)?.err().map(Reason::from)
    }

    fn open_link(
        &mut self,
        engine: &mut dyn Holder,
        interface: &Interface,
    ) -> Result<Link, Reason> {
        let link = engine.lend(|| {
            // One may still hold the interface's XDP hook, or have yet to take a port.
            await_guardians();
            Link::open(settings::current().driver(), interface)
        });
        let link = link.map_err(Unavailable::from)?;
        if self.raw.is_none() {
            let sender = Arc::new(RawSender::open().map_err(Unavailable::RawSocket)?);
            let errors = IcmpErrors::open().map_err(Unavailable::RawSocket)?;
            self.start_service().map_err(Unavailable::Thread)?;
            engine.links.set_raw_sender(sender.clone());
            self.raw = Some((sender, errors));
            self.start_guardian(engine);
        }
        Ok(link)
    }

    fn add_link(&mut self, engine: &mut dyn Holder, mut link: Link) -> usize {
        if let Some(queue) = link.replace_spare_queue(None) {
            engine.links.add(link.interface(), queue);
        }
        self.links.push(link);
        self.renew_anchors();
        self.changes.note_new_links();
        engine.links.news();
        self.resteer(engine);
        self.links.len() - 1
    }

    /// Takes the link away with its flow rules, which last until it is dropped.
    pub(super) fn remove_link(&mut self, engine: &mut Engine, position: usize) -> Link {
        let mut link = self.links.remove(position);
        self.renew_anchors();
        link.replace_spare_queue(engine.links.remove(link.interface().index));
        self.forget_rules(link.interface().index);
        self.changes.note_new_links();
        engine.links.news();
        link
    }

    /// The route of a socket's packets, with the source address that Linux would give them. Opens
    /// the links that it needs.
    pub fn route(&mut self, engine: &mut dyn Holder, query: RouteQuery) -> Result<Route, Reason> {
        let mut route = engine.links.route(query);
        if route.is_err()
            && let Some(interface) = engine.links.missing_link(&query)
        {
            self.link(engine, interface)?;
            route = engine.links.route(query);
        }
        let (route, links) = (route?, self.links.len());
        self.open_link_of(engine, route.source)?;
        match self.links.len() == links {
            true => Ok(route),
            // A new link has emptied the path cache.
            false => engine.links.route(query),
        }
    }

    /// Opens the device again for an interface that has changed. The old one keeps our flows from
    /// the kernel meanwhile, unless the two cannot be open together.
    pub(super) fn reopen_link(
        &mut self,
        engine: &mut Engine,
        position: usize,
        interface: &Interface,
    ) {
        let old = self.remove_link(engine, position);
        let (kind, is_severed) = (old.kind(), old.device().kernel_needs_it());
        if let Ok(link) = Link::open(kind, interface) {
            self.add_link(engine, link);
            return;
        }
        drop(old);
        match Link::open(kind, interface)
            .or_else(|_| Link::open(settings::current().driver(), interface))
        {
            Ok(link) => _ = self.add_link(engine, link),
            // It is being deleted, which has yet to be announced.
            Err(_) if self.still_has(&interface.addresses).is_empty() => {
                self.lose_interface(is_severed, interface);
            }
            Err(error) => self.give_up(is_severed, interface, error),
        }
    }

    /// For a link whose interface the host has taken away, which needs no warning.
    pub(super) fn lose_interface(&mut self, is_severed: bool, interface: &Interface) {
        tracing::info!("{} can no longer be accelerated", interface.name);
        let cause = "the interface is gone, or can no longer be accelerated";
        self.incidents.lose_device(&interface.name, cause);
        self.note_loss(is_severed, interface);
    }

    /// Tells the user that a device is lost, and notes that for [`Network::take_losses`].
    pub(super) fn give_up(&mut self, is_severed: bool, interface: &Interface, error: OpenError) {
        let name = &interface.name;
        log::say(format_args!(
            "lost the device of {name}, so its sockets go to the kernel: {error}"
        ));
        self.incidents.lose_device(name, &error);
        self.refused
            .insert(interface.index, Unavailable::from(error).into());
        self.note_loss(is_severed, interface);
    }
}
