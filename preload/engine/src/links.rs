//! An engine's *links*: its queue on each interface that has a device open, and the way to each
//! destination.

mod mirror;
mod output;
mod paths;
mod stamping;

use std::mem;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::{POLLIN, pollfd};
use sidewire_control::view::{Capture, Direction};
use sidewire_drivers::{Clock, Counters, DeviceError, Offloads, PortOverruns, Queue};
use sidewire_host::{Host, Interface, InterfaceKind, Neighbour, Subscribers};
use sidewire_stack::{Arrival, Stamp, Token};
use sidewire_sys::kernel;

use crate::doorbell::Doorbell;
use crate::incidents::Incidents;
use crate::keys::SocketKey;
use crate::raw::{RawSender, Reinjection};
use crate::routing::Routing;

pub use mirror::MIRROR_HOSTS;
pub use paths::{ETHERNET_HEADER, NextHop, connection_query};
pub use stamping::Copier;

#[derive(Default)]
pub struct Links {
    links: Vec<Link>,
    /// The most frames that any of their queues has had room for.
    capacity: usize,
    paths: paths::Paths,
    routing: Routing,
    /// Answers what the path cache lacks.
    host: Option<Host>,
    /// Opened for the first datagram that may have to be looped back.
    subscribers: Option<Option<Subscribers>>,
    raw: Option<Arc<RawSender>>,
    /// Set while `sidewire dump` runs.
    capture: Option<Arc<Capture>>,
    stamping: stamping::Stamping,
    incidents: Incidents,
    /// Some link has frames to flush.
    unflushed: bool,
    /// Whether the path cache has ever had a route with a metric that only the kernel can honour.
    has_seen_metrics: bool,
    /// Stale neighbours that we have used.
    to_confirm: Vec<NextHop>,
    /// Counts ICMP errors, any of which may have left an error on a kernel socket.
    icmp_errors: u64,
    /// Counts the times that the host's routes have changed.
    reroutings: u64,
    has_news: bool,
    news: News,
}

/// What an engine leaves to the owner of the devices and the flow rules, which alone can act on it.
#[derive(Default, PartialEq)]
pub struct News {
    /// The engine takes no frames until the firewall has been looked at.
    pub is_overdue: bool,
    /// Interfaces whose queue has failed.
    pub failures: Vec<(u32, DeviceError)>,
    /// Interfaces without a link, by which some route leaves.
    pub wanted_links: Vec<u32>,
    /// Our address and a peer's, whose route has a metric that only the kernel can honour.
    pub tuned_hosts: Vec<(IpAddr, IpAddr)>,
    /// The stack's sockets that have ended.
    pub finished: Vec<Token>,
    /// The program's sockets that need more than an engine can do.
    pub referred: Vec<SocketKey>,
    /// The same because of a frame or a timer, and not of a call.
    pub stirred: Vec<SocketKey>,
}

/// An IP packet from a device.
#[derive(Clone, Copy)]
pub struct Received<'a> {
    pub packet: &'a [u8],
    pub arrival: Arrival,
    pub stamp: Option<Stamp>,
    /// The kernel has a datagram for one of our sockets that we have yet to place among ours.
    pub may_be_overtaking: bool,
}

struct Link {
    interface: u32,
    name: String,
    mac: [u8; 6],
    queue: Box<dyn Queue>,
    offloads: Offloads,
    /// The clock of its timestamps, once they are on.
    clock: Option<Clock>,
    failure: Option<DeviceError>,
}

impl News {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether no call's result depends on its having been seen to.
    pub fn can_wait(&self) -> bool {
        !self.is_overdue
            && self.failures.is_empty()
            && self.tuned_hosts.is_empty()
            && self.referred.is_empty()
    }

    pub fn add(&mut self, mut more: Self) {
        self.is_overdue |= more.is_overdue;
        self.failures.append(&mut more.failures);
        self.wanted_links.append(&mut more.wanted_links);
        self.tuned_hosts.append(&mut more.tuned_hosts);
        self.finished.append(&mut more.finished);
        self.referred.append(&mut more.referred);
        self.stirred.append(&mut more.stirred);
    }
}

impl Link {
    /// Gives `deliver` the next packet, if there is one.
    #[inline(always)]
    fn receive<T>(
        &mut self,
        (capture, stamping, doorbell): (&Option<Arc<Capture>>, &stamping::Stamping, &Doorbell),
        has_news: &mut bool,
        deliver: &mut impl FnMut(Received<'_>) -> T,
    ) -> Option<T> {
        let frame = match self.queue.next_frame() {
            Ok(Some(frame)) => frame,
            outcome => {
                let outcome = outcome.map(drop);
                *has_news |= self.check(outcome);
                return None;
            }
        };
        if let Some(capture) = capture {
            capture.record(Direction::Received, &self.name, frame.bytes);
        }
        let may_be_overtaking = doorbell.is_ringing();
        Some(deliver(Received {
            packet: frame.bytes.get(ETHERNET_HEADER..).unwrap_or_default(),
            arrival: Arrival {
                interface: self.interface,
                checksums_verified: frame.checksums_verified,
            },
            stamp: (stamping.arrivals() || may_be_overtaking)
                .then(|| stamping.of_arrival(frame.timestamp, self.clock)),
            may_be_overtaking,
        }))
    }

    /// Records the device's failure, and says whether it has failed.
    #[inline]
    fn check<T>(&mut self, result: Result<T, DeviceError>) -> bool {
        if let Err(error) = result {
            self.failure.get_or_insert(error);
        }
        self.failure.is_some()
    }
}

impl Links {
    pub fn new(host: Host) -> Self {
        Self {
            host: Some(host),
            ..Self::default()
        }
    }

    pub fn add(&mut self, interface: &Interface, queue: Box<dyn Queue>) {
        self.capacity = self.capacity.max(queue.capacity());
        self.links.push(Link {
            interface: interface.index,
            name: interface.name.clone(),
            mac: interface.mac,
            offloads: queue.offloads(),
            clock: queue.always_stamps().then_some(Clock::System),
            queue,
            failure: None,
        });
        self.restart_stamping();
        self.paths.clear();
    }

    pub fn remove(&mut self, interface: u32) -> Option<Box<dyn Queue>> {
        self.paths.clear();
        self.news.failures.retain(|it| it.0 != interface);
        Some(self.links.remove(self.position_of(interface)?).queue)
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn interfaces(&self) -> Vec<u32> {
        self.links.iter().map(|it| it.interface).collect()
    }

    /// Whether an address of the host's is on an interface with a link, or on loopback.
    pub fn serves(&self, address: IpAddr) -> bool {
        let mut owners =
            (self.routing.interfaces.iter()).filter(|it| it.addresses.contains(&address));
        owners.any(|it| it.kind == InterfaceKind::Loopback || self.position_of(it.index).is_some())
    }

    fn position_of(&self, interface: u32) -> Option<usize> {
        self.links.iter().position(|it| it.interface == interface)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn counters(&mut self, interface: u32) -> Option<(Counters, Option<PortOverruns>)> {
        let position = self.position_of(interface)?;
        Some(self.links[position].queue.counters_at_once())
    }

    pub fn incidents(&self) -> &Incidents {
        &self.incidents
    }

    #[inline]
    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// Says whether `routing` differs from the copy that we had.
    pub fn set_routing(&mut self, routing: &Routing) -> bool {
        let is_new = self.routing != *routing;
        if is_new {
            self.routing = routing.clone();
            for link in &mut self.links {
                if let Some(interface) = routing.interface(link.interface) {
                    (link.name, link.mac) = (interface.name.clone(), interface.mac);
                }
            }
            self.forget_paths();
        }
        is_new
    }

    pub fn forget_paths(&mut self) {
        self.reroutings += 1;
        self.paths.clear();
    }

    pub fn learn_neighbour(&mut self, next_hop: NextHop, neighbour: Option<Neighbour>) {
        self.paths.learn(next_hop, neighbour);
    }

    /// The stale neighbours that we have used, which the kernel checks only if it is told so.
    pub fn take_used_neighbours(&mut self) -> Vec<NextHop> {
        mem::take(&mut self.to_confirm)
    }

    pub fn count_icmp_error(&mut self) {
        self.icmp_errors += 1;
    }

    #[inline]
    pub fn icmp_errors(&self) -> u64 {
        self.icmp_errors
    }

    pub fn set_capture(&mut self, capture: Option<Arc<Capture>>) -> Option<Arc<Capture>> {
        mem::replace(&mut self.capture, capture)
    }

    pub fn set_raw_sender(&mut self, raw: Arc<RawSender>) {
        self.raw = Some(raw);
    }

    pub fn reinjection(&self) -> Reinjection<'_> {
        Reinjection(self.raw.as_deref())
    }

    /// Takes over what another engine has learnt of the host, all but its neighbours.
    pub fn follow(&mut self, leader: &Self) {
        if self.set_routing(&leader.routing) || self.reroutings != leader.reroutings {
            self.paths.clear();
        }
        (self.reroutings, self.icmp_errors) = (leader.reroutings, leader.icmp_errors);
        (self.capture, self.raw) = (leader.capture.clone(), leader.raw.clone());
    }

    /// Whether anyone on the host may have joined the group on that interface.
    pub fn has_subscriber(&mut self, interface: u32, group: IpAddr) -> bool {
        if self.subscribers.is_none() && self.routing.check_namespace().is_ok() {
            self.subscribers = Some(Subscribers::open().ok());
        }
        let subscribers = self.subscribers.as_mut().and_then(Option::as_mut);
        subscribers.is_none_or(|it| it.may_have(interface, group))
    }

    /// For adding to the news. Even with nothing added, the engine then needs attention.
    #[inline]
    pub fn news(&mut self) -> &mut News {
        self.has_news = true;
        &mut self.news
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    #[inline]
    pub fn is_overdue(&self) -> bool {
        self.news.is_overdue
    }

    pub fn take_news(&mut self) -> News {
        let failures = self
            .links
            .iter()
            .filter_map(|it| Some((it.interface, it.failure?)));
        self.news.failures.extend(failures);
        self.has_news = false;
        mem::take(&mut self.news)
    }

    /// Delivers a burst of IP packets from each link, and says whether more may be waiting.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        burst: usize,
        doorbell: &Doorbell,
        mut deliver: impl FnMut(Received<'_>),
    ) -> bool {
        let mut more = false;
        for link in &mut self.links {
            let taps = (&self.capture, &self.stamping, doorbell);
            more |= (0..burst).all(|_| {
                link.receive(taps, &mut self.has_news, &mut deliver)
                    .is_some()
            });
        }
        more
    }

    /// Offers a packet from each link in turn, until `take` says that one was all it wanted.
    #[inline(always)]
    pub(crate) fn receive_one(
        &mut self,
        doorbell: &Doorbell,
        mut take: impl FnMut(Received<'_>) -> bool,
    ) -> bool {
        for link in &mut self.links {
            let taps = (&self.capture, &self.stamping, doorbell);
            if link.receive(taps, &mut self.has_news, &mut take) == Some(true) {
                return true;
            }
        }
        false
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.unflushed {
            self.flush_queues();
        }
    }

    fn flush_queues(&mut self) {
        self.unflushed = false;
        if let Some(clock) = self.stamping.departures() {
            return self.flush_timed(clock);
        }
        for link in &mut self.links {
            let flushed = link.queue.flush();
            self.has_news |= link.check(flushed);
        }
    }

    /// Arms every device and lists what to sleep on. Receive once more before sleeping.
    pub fn arm(&mut self, list: &mut Vec<pollfd>) {
        for link in &mut self.links {
            let armed = link.queue.arm();
            self.has_news |= link.check(armed);
            list.push(kernel::poll_entry(
                link.queue.descriptor().as_raw_fd(),
                POLLIN,
            ));
        }
    }
}
