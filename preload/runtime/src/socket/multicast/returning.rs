//! Gives leftovers to the kernel's socket, for a reader that does not come through us. They can only
//! join the end of its queue, so what that holds is taken out and goes round with them. If a new
//! datagram gets in among them, they all go round again, in the end behind a [`Gate`].

use std::collections::HashMap;
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use sidewire_control::log;
use sidewire_engine::{RawSender, clock};
use sidewire_host::firewall::{Flow, Transport};
use sidewire_network::Pass;
use sidewire_stack::Datagram;
use sidewire_sys::kernel;

use super::gate::Gate;
use super::kernel_queue::KernelQueue;
use super::leftover::Leftover;
use super::singling::Singling;
use super::{channel_of, memberships};
use crate::identity;
use crate::socket::Manager;
use crate::socket::kernel_half::{make_room, sender, sent_again};

/// For a feed that comes faster than it can be looped back.
const LONGEST_SORTING: Duration = Duration::from_millis(250);
/// Such a feed would also keep the kernel's queue from ever running out.
const MOST_TAKEN: usize = 1 << 14;
/// The kernel counts what a gate keeps out as dropped, and a short queue gets by without one.
const UNGATED_ROUNDS: usize = 2;

/// Which datagrams can be looped back.
struct Way {
    port: u16,
    /// The leftovers' destinations, and the interface of each.
    interfaces: HashMap<IpAddr, u32>,
    is_screened: bool,
    /// For a process that has opened no device, and for singling.
    sender: Option<RawSender>,
    /// For a socket that shares its port.
    singling: Option<Singling>,
}

fn is_same(one: &Leftover, other: &Leftover) -> bool {
    sender(one.datagram.source) == sender(other.datagram.source) && one.payload == other.payload
}

/// Splits `queue` into those that were `sent`, and the others.
fn split(queue: Vec<Leftover>, sent: &[Leftover]) -> (Vec<Leftover>, Vec<Leftover>) {
    let mut sent = sent.iter().peekable();
    (queue.into_iter()).partition(|it| sent.next_if(|sent| is_same(it, sent)).is_some())
}

/// Takes out one for each of the `others`.
fn without(mut all: Vec<Leftover>, others: &[Leftover]) -> Vec<Leftover> {
    for other in others {
        all.iter()
            .rposition(|it| is_same(it, other))
            .map(|it| all.remove(it));
    }
    all
}

fn is_overtaken(queue: &[Leftover], sent: &[Leftover]) -> bool {
    let [mut queue, mut sent] =
        [queue, sent].map(|all| all.iter().filter(|it| !it.payload.is_empty()));
    let first_missing = sent.find(|sent| queue.next().is_none_or(|it| !is_same(it, sent)));
    first_missing.is_some_and(|missing| queue.any(|it| is_same(it, missing)))
}

impl Manager<'_> {
    /// [`Manager::return_leftovers`], for a socket whose reads we are about to see no more.
    pub(crate) fn give_up_leftovers(&mut self) {
        self.return_leftovers();
        if let Some(multicast) = &mut self.socket.multicast {
            multicast.leftovers = None;
        }
    }

    /// Does nothing if another socket would get them instead, or again.
    #[cold]
    pub(crate) fn return_leftovers(&mut self) {
        let Some(mut way) = self.way_for_leftovers() else {
            return;
        };
        let _room = make_room(self.socket.fd());
        let mut queue = KernelQueue::open(self.socket.fd());
        let can_sort = queue.survey().iter().all(|it| self.can_loop(&mut way, it));
        let mut all = Vec::new();
        while let Some(next) = self
            .socket
            .leftovers()
            .and_then(|it| it.next(false))
            .cloned()
        {
            while can_sort
                && (next.place.is_behind_next_of(self.socket.fd()))
                    .unwrap_or_else(|errno| self.socket.keep_error(errno))
                && let Some(older) = queue.take_if(|it| self.can_loop(&mut way, it))
            {
                all.push(older);
            }
            all.push(next);
        }
        let rest =
            std::iter::from_fn(|| queue.take_if(|it| can_sort && self.can_loop(&mut way, it)));
        all.extend(rest.take(MOST_TAKEN));
        self.loop_back(&way, &all);
        if can_sort {
            self.sort(&mut way, &mut queue, all);
        }
        self.socket.error = self.socket.error.or(queue.error());
        // The child of a `vfork` may have closed the sets.
        if identity::is_owner() {
            self.replace_memberships();
        }
    }

    /// Sends the queue round until no newer datagram is among those that were `sent`.
    fn sort(&mut self, way: &mut Way, queue: &mut KernelQueue, mut sent: Vec<Leftover>) {
        let (end, mut gate, mut arrivals) = (clock::now() + LONGEST_SORTING, None, Vec::new());
        for round in 0.. {
            let seen = queue.survey();
            let is_done = arrivals.is_empty() && !is_overtaken(&seen, &sent);
            if is_done || clock::now() >= end || !seen.iter().all(|it| self.can_loop(way, it)) {
                return self.loop_back(way, &without(arrivals, &split(seen, &sent).1));
            }
            if round == UNGATED_ROUNDS {
                gate = Gate::new(self.socket.fd(), way.port, &sent);
            }
            let closed = gate.as_ref().filter(|it| it.close());
            // Only these can be in the queue as well.
            arrivals.extend(gate.iter().flat_map(Gate::arrivals));
            let taken = std::iter::from_fn(|| queue.take_if(|it| self.can_loop(way, it)));
            let (older, newer) = split(taken.take(sent.len() + MOST_TAKEN).collect(), &sent);
            let mut next = [older, without(newer, &arrivals), arrivals].concat();
            sent.clear();
            while !next.is_empty() {
                self.loop_back(way, &next);
                sent.append(&mut next);
                next.extend(
                    closed
                        .filter(|_| clock::now() < end)
                        .into_iter()
                        .flat_map(Gate::arrivals),
                );
            }
            closed.into_iter().for_each(Gate::open);
            // The socket may have missed these.
            arrivals = gate.iter().flat_map(Gate::arrivals).collect();
        }
    }

    fn way_for_leftovers(&mut self) -> Option<Way> {
        let fd = self.socket.fd();
        let leftovers =
            (self.socket.leftovers()).filter(|it| !it.unread().is_empty() && it.belong_to(fd))?;
        let (local, unread) = (kernel::local_address(fd).ok()?, leftovers.unread());
        let datagrams = || unread.iter().map(|it| &it.datagram);
        let interfaces: HashMap<_, _> = datagrams()
            .map(|it| (it.destination, it.interface))
            .collect();
        let is_shared = sidewire_network::has_other_udp_socket(local.port(), fd, |it| {
            interfaces.contains_key(&it)
        });
        let mut singling = is_shared.then(|| Singling::new(fd)).flatten();
        let reaches_all = |it: &mut Singling| datagrams().all(|one| it.reaches(one, local.port()));
        if is_shared && !singling.as_mut().is_some_and(reaches_all) {
            log::say(format_args!(
                "the {} datagrams queued on descriptor {fd} stay with this process: the kernel would give them to another socket on port {}; bind both alike",
                unread.len(),
                local.port()
            ));
            return None;
        }
        Some(Way {
            port: local.port(),
            interfaces,
            is_screened: leftovers.is_screened(),
            sender: match self.engine.links.reinjection().is_open() && !is_shared {
                true => None,
                false => Some(RawSender::open().ok()?),
            },
            singling,
        })
    }

    /// Whether one that has been taken from the kernel's socket is sure to get back there.
    fn can_loop(&mut self, way: &mut Way, Leftover { datagram, .. }: &Leftover) -> bool {
        let ends = (
            SocketAddr::new(datagram.destination, way.port),
            datagram.source,
        );
        let (placed, port) = (way.place(datagram), way.port);
        let pass = || Pass::new(self.socket.fd(), Flow::new(Transport::Udp, ends));
        way.interfaces.contains_key(&datagram.destination)
            && sidewire_sys::address::is_routable(datagram.source.ip())
            && self.is_admitted(&placed)
            && (way.singling.as_mut()).is_none_or(|it| it.reaches(&placed, port))
            && (!way.is_screened || self.network.screens() && self.network.passes_loopback(pass()))
    }

    /// Only a group's datagram that the interface takes is looped back. Any other would leave by the wire.
    fn is_admitted(&self, datagram: &Datagram) -> bool {
        let sources = || memberships::sources(self.socket.fd(), channel_of(datagram));
        !datagram.destination.is_multicast()
            || sources().is_some_and(|it| it.admit(&datagram.source.ip()))
    }

    fn loop_back(&mut self, way: &Way, all: &[Leftover]) {
        if all.is_empty() {
            return;
        }
        let mut admitted: Vec<_> = all
            .iter()
            .map(|it| (way.place(&it.datagram), &it.payload))
            .collect();
        admitted.retain(|it| self.is_admitted(&it.0));
        let own = way.sender.as_ref().map(RawSender::reinjection);
        let mut wire = own.unwrap_or(self.engine.links.reinjection());
        let mut singled =
            (way.singling.as_ref().zip(way.sender.as_ref())).map(|it| it.0.wire(it.1));
        for (datagram, payload) in admitted {
            let (mut route, mut header) = sent_again(&datagram, way.port);
            if datagram.destination.is_multicast() {
                // With a time to live of 0, the kernel delivers it and does not send it.
                (route.interface, header.ttl) = (Some(datagram.interface), 0);
            }
            let data = [IoSlice::new(payload)];
            let stack = &mut self.engine.stack;
            let _ = match &mut singled {
                Some(wire) => stack.send_datagram(&mut route, header, &data, wire),
                None => stack.send_datagram(&mut route, header, &data, &mut wire),
            };
        }
        sidewire_network::await_delivery();
    }
}

impl Way {
    /// The kernel's own do not say by which interface they came.
    fn place(&self, datagram: &Datagram) -> Datagram {
        let known = self.interfaces.get(&datagram.destination);
        let interface = known.filter(|_| datagram.interface == 0);
        Datagram {
            interface: interface.copied().unwrap_or(datagram.interface),
            ..*datagram
        }
    }
}
