//! The interfaces on which we have a device open. Each is opened when a socket first needs it.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use libc::{POLLIN, pollfd};
use rustix::io::fcntl_dupfd_cloexec;
use sidewire_control::view::Direction;
use sidewire_control::{Reason, Unavailable};
use sidewire_drivers::{
    Clock, DeviceError, Driver, DriverKind, FragmentMarker, Offloads, OpenError, Opened,
};
use sidewire_guardian::Guardian;
use sidewire_host::{Interface, InterfaceKind};
use sidewire_stack::{Arrival, Stamp};
use sidewire_sys::{PrivateFd, kernel};

use super::incidents::Limit;
use super::raw::RawSockets;
use super::unsteerable::Watches;
use super::wire::ETHERNET_HEADER;
use super::{Network, namespace_of, too_few_descriptors};
use crate::{log, service, start};

/// Enough for a device, the raw sockets, the service thread and the guardian.
const SPARE_DESCRIPTORS: usize = 32;

/// An IP packet from a device.
#[derive(Clone, Copy)]
pub(crate) struct Received<'a> {
    pub(crate) packet: &'a [u8],
    pub(crate) arrival: Arrival,
    pub(crate) stamp: Option<Stamp>,
    /// The kernel has a datagram for one of our sockets that we have yet to place among ours.
    pub(crate) may_be_overtaking: bool,
}

pub(super) struct Link {
    /// As it was when last seen.
    pub(super) interface: Interface,
    pub(super) driver: Box<dyn Driver>,
    pub(super) offloads: Offloads,
    /// Of its timestamps, once they are on.
    pub(super) clock: Option<Clock>,
    pub(super) kind: DriverKind,
    /// The interface's MTU when the device was opened, which sized its buffers.
    opened_for: u32,
    /// The device has failed. The link is closed once nothing is using its index.
    pub(super) failure: Option<DeviceError>,
    /// Tried for the first group that it shares with the kernel.
    pub(super) fragment_marker: Option<Option<FragmentMarker>>,
    pub(super) watches: Option<Watches>,
}

impl Link {
    fn open(kind: DriverKind, interface: &Interface) -> Result<Self, OpenError> {
        let Opened {
            driver,
            kind,
            passed_over,
        } = sidewire_drivers::open(kind, interface)?;
        for (better, why) in passed_over {
            tracing::info!("{} does not use the {better} driver: {why}", interface.name);
        }
        tracing::info!("{} uses the {kind} driver", interface.name);
        let unwatched = |errno: &_| {
            log::say(format_args!(
                "a connection will stall if its segments reach {} in IP fragments: a packet socket cannot be opened ({errno})",
                interface.name
            ));
        };
        Ok(Self {
            watches: Watches::open(interface.index).inspect_err(unwatched).ok(),
            ..Self::on(driver, kind, interface)
        })
    }

    /// A link like this one, on another device.
    pub(super) fn imitated_by(&self, driver: Box<dyn Driver>) -> Self {
        Self::on(driver, self.kind, &self.interface)
    }

    fn on(driver: Box<dyn Driver>, kind: DriverKind, interface: &Interface) -> Self {
        Self {
            interface: interface.clone(),
            offloads: driver.offloads(),
            clock: driver.always_stamps().then_some(Clock::System),
            driver,
            kind,
            opened_for: interface.mtu,
            failure: None,
            fragment_marker: None,
            watches: None,
        }
    }

    /// Whether the device was opened for another address or shorter frames. AF_XDP copes with
    /// both, and could not be opened again without a gap in which the kernel resets our flows.
    /// softnic's rules follow the address.
    pub(super) fn is_outgrown_by(&self, interface: &Interface) -> bool {
        let has_grown = interface.mtu > self.opened_for;
        match self.kind {
            DriverKind::Xdp => false,
            DriverKind::Softnic => has_grown,
            _ => has_grown || interface.mac != self.interface.mac,
        }
    }

    /// Takes in a change that the device can live through.
    pub(super) fn follow(&mut self, interface: Interface) {
        let name = &interface.name;
        if *name != self.interface.name {
            if let Err(error) = self.driver.follow_rename(name) {
                log::say(format_args!(
                    "the kernel may reset connections on {name}: {error}"
                ));
            }
            if let Some(Some(marker)) = &mut self.fragment_marker
                && let Err(errno) = marker.follow_rename(name)
            {
                tracing::warn!("fragmented multicast may be lost on {name}: nftables says {errno}");
            }
        }
        self.interface = interface;
    }

    /// Records the device's failure, and says whether it has failed.
    #[inline]
    pub(super) fn check<T>(&mut self, result: Result<T, DeviceError>) -> bool {
        if let Err(error) = result {
            self.failure.get_or_insert(error);
        }
        self.failure.is_some()
    }
}

/// Fails unless there is room for more descriptors like the `open` one. Running out halfway would
/// pass for a missing driver, or leave the process for good without its guardian or its answers to
/// `sidewire stat`.
pub(crate) fn check_descriptors(open: RawFd) -> Result<(), Unavailable> {
    // SAFETY: it is only duplicated, which fails if the program has closed it.
    let open = unsafe { BorrowedFd::borrow_raw(open) };
    let take = |_| fcntl_dupfd_cloexec(open, 0).and_then(PrivateFd::new);
    let taken: Result<Vec<_>, _> = (0..SPARE_DESCRIPTORS).map(take).collect();
    taken.map(drop).map_err(too_few_descriptors)
}

impl Network {
    /// The position of the interface's link, which is opened if need be.
    pub(super) fn link(&mut self, index: u32) -> Result<usize, Reason> {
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
        self.check_namespace()?;
        let link = self.open_link(&interface).inspect_err(|reason| {
            if !Limit::is_descriptors(reason) {
                self.refused.insert(index, reason.clone());
            }
        })?;
        Ok(self.add_link(link))
    }

    pub(super) fn position_of(&self, index: u32) -> Option<usize> {
        self.links
            .iter()
            .position(|link| link.interface.index == index)
    }

    /// A peer to which the kernel has offered the interface's MTU may send frames of that length.
    pub(crate) fn check_frame_lengths(&self) -> Result<(), Reason> {
        let fits = |it: &Link| it.interface.mtu as usize + ETHERNET_HEADER <= it.offloads.max_frame;
        let outgrown = Reason::Feature("a larger MTU than its device was opened for");
        self.links.iter().all(fits).then_some(()).ok_or(outgrown)
    }

    /// Opens the link on which traffic for `address` is expected. An address on the loopback
    /// interface has none of its own.
    pub(crate) fn open_link_of(&mut self, address: IpAddr) -> Result<(), Reason> {
        match self.owner_of(address).ok_or(Reason::NotLocal(address))? {
            owner if owner.kind == InterfaceKind::Loopback && !self.links.is_empty() => Ok(()),
            owner => self.link(owner.index).map(drop),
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
            Some(link) => link.interface.index == index,
            None => chosen == interface.name,
        };
        match start::settings().interface() {
            Some(chosen) if !is_chosen(chosen) => Err(self
                .unavailability()
                .unwrap_or_else(|| Reason::NotChosen(name()))),
            _ => Ok(interface),
        }
    }

    /// What keeps every socket from being accelerated, if anything does.
    pub(super) fn unavailability(&self) -> Option<Reason> {
        let check = || sidewire_control::check_interfaces(start::settings(), &self.interfaces);
        self.links.is_empty().then(check)?.err().map(Reason::from)
    }

    /// A device is opened in the calling thread's namespace, which may not be ours.
    pub(super) fn check_namespace(&self) -> Result<(), Reason> {
        let probe = kernel::socket(libc::AF_UNIX, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0)
            .map_err(|errno| Reason::System("socket", errno))?;
        let namespace = namespace_of(probe);
        let _ = kernel::close(probe);
        (namespace == self.namespace)
            .then_some(())
            .ok_or(Reason::Namespace)
    }

    fn open_link(&mut self, interface: &Interface) -> Result<Link, Reason> {
        let link = Link::open(start::settings().driver(), interface).map_err(Unavailable::from)?;
        if self.raw.is_none() {
            let raw = RawSockets::open().map_err(Unavailable::RawSocket)?;
            service::start().map_err(Unavailable::Thread)?;
            self.raw = Some(raw);
            let unguarded = |errno: &_| {
                log::say(format_args!(
                    "idle peers will not learn if this process is killed: the guardian cannot start ({errno})"
                ));
            };
            self.guardian = Guardian::start().inspect_err(unguarded).ok();
        }
        Ok(link)
    }

    fn add_link(&mut self, link: Link) -> usize {
        self.links.push(link);
        self.restart_stamping();
        self.news().reshaped = true;
        self.resteer();
        self.links.len() - 1
    }

    /// Takes the link away with its flow rules, which last until it is dropped.
    pub(super) fn remove_link(&mut self, position: usize) -> Link {
        let link = self.links.remove(position);
        self.forget_rules(link.interface.index);
        self.paths.clear();
        self.news().reshaped = true;
        link
    }

    /// Opens the device again for an interface that has changed. The old one keeps our flows from
    /// the kernel meanwhile, unless the two cannot be open together.
    pub(super) fn reopen_link(&mut self, position: usize, interface: &Interface) {
        let old = self.remove_link(position);
        let kind = old.kind;
        if let Ok(link) = Link::open(kind, interface) {
            self.add_link(link);
            return;
        }
        drop(old);
        match Link::open(kind, interface)
            .or_else(|_| Link::open(start::settings().driver(), interface))
        {
            Ok(link) => _ = self.add_link(link),
            // It is being deleted, which has yet to be announced.
            Err(_) if self.still_has(&interface.addresses).is_empty() => {
                self.lose_interface(kind, interface);
            }
            Err(error) => self.give_up(kind, interface, error),
        }
    }

    /// For a link whose interface the host has taken away, which needs no warning.
    pub(super) fn lose_interface(&mut self, kind: DriverKind, interface: &Interface) {
        tracing::info!("{} can no longer be accelerated", interface.name);
        let cause = "the interface is gone, or can no longer be accelerated";
        self.incidents.lose_device(&interface.name, cause);
        self.note_loss(kind, interface);
    }

    /// Tells the user and the runtime that an interface's device is lost.
    pub(super) fn give_up(&mut self, kind: DriverKind, interface: &Interface, error: OpenError) {
        let name = &interface.name;
        log::say(format_args!(
            "lost the device of {name}, so its sockets go to the kernel: {error}"
        ));
        self.incidents.lose_device(name, &error);
        self.refused
            .insert(interface.index, Unavailable::from(error).into());
        self.note_loss(kind, interface);
    }

    /// Delivers a burst of IP packets from each link, and says whether more may be waiting.
    #[inline(always)]
    pub(crate) fn receive(&mut self, burst: usize, mut deliver: impl FnMut(Received<'_>)) -> bool {
        let mut more = false;
        for link in &mut self.links {
            let (interface, clock) = (link.interface.index, &link.clock);
            let stamping = &self.stamping;
            let received = link.driver.receive(burst, &mut |frame| {
                if let Some(capture) = &self.capture {
                    capture.record(Direction::Received, &link.interface.name, frame.bytes);
                }
                let arrival = Arrival {
                    interface,
                    checksums_verified: frame.checksums_verified,
                };
                let may_be_overtaking = self.doorbell.is_ringing();
                deliver(Received {
                    packet: frame.bytes.get(ETHERNET_HEADER..).unwrap_or_default(),
                    arrival,
                    stamp: (stamping.arrivals || may_be_overtaking)
                        .then(|| stamping.of_arrival(frame.timestamp, *clock)),
                    may_be_overtaking,
                });
            });
            more |= received.is_ok_and(|count| count >= burst);
            self.has_news |= link.check(received);
        }
        more
    }

    #[inline]
    pub(crate) fn flush(&mut self) {
        if std::mem::take(&mut self.unflushed) {
            if let Some(clock) = self.stamping.departures {
                return self.flush_timed(clock);
            }
            for link in &mut self.links {
                let flushed = link.driver.flush();
                self.has_news |= link.check(flushed);
            }
        }
    }

    /// Arms every device and lists what to sleep on. Receive once more before sleeping.
    pub(crate) fn arm(&mut self, list: &mut Vec<pollfd>) {
        for link in &mut self.links {
            let armed = link.driver.arm();
            self.has_news |= link.check(armed);
            list.push(kernel::poll_entry(
                link.driver.descriptor().as_raw_fd(),
                POLLIN,
            ));
        }
    }

    #[inline]
    pub(crate) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }
}
