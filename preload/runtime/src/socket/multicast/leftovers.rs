//! The multicast datagrams that our half still held at a hand-back. The kernel could give them to
//! its socket only by giving them to every subscriber again, so we keep them, and they are read
//! first. After a `fork` both processes have them, and one count of those that are taken. Unicast
//! is kept with them where it would be dropped or overtaken on its way through loopback.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_PEEK, c_int};
use rustix::io::Errno;
use sidewire_stack::{Datagram, DatagramHeader, Overhearing, Route};

use super::channel_of;
use super::memberships;
use crate::message::Message;
use crate::network::Reinjection;
use crate::outcome::Outcome;
use crate::runtime::Runtime;
use crate::shared_count::SharedCount;
use crate::socket::{Socket, occupancy};
use crate::table::{Key, SocketKey};
use crate::{kernel, start};

pub(super) struct Leftovers {
    /// In the order of their arrival. `None` stands for the next in the kernel's half.
    all: Vec<Option<(Datagram, Vec<u8>)>>,
    taken: SharedCount,
    process: i32,
}

impl Leftovers {
    fn of(all: Vec<Option<(Datagram, Vec<u8>)>>) -> Option<Self> {
        Some(Self {
            taken: (!all.is_empty()).then(SharedCount::new)??,
            all,
            process: kernel::process_id(),
        })
    }

    /// The position of the next, which is then this caller's unless it only peeks.
    fn next(&self, peek: bool) -> Option<usize> {
        let position = self.taken.get().fetch_add(usize::from(!peek), Relaxed);
        (position < self.all.len()).then_some(position)
    }

    fn get(&self, position: usize) -> Option<&(Datagram, Vec<u8>)> {
        self.all.get(position)?.as_ref()
    }
}

impl super::Multicast {
    pub(crate) fn has_leftovers(&self) -> bool {
        let leftovers = self.leftovers.as_ref();
        leftovers.is_some_and(|it| it.next(true).is_some())
    }
}

impl Socket {
    fn leftovers(&self) -> Option<&Leftovers> {
        self.multicast.as_ref()?.leftovers.as_ref()
    }

    /// `FIONREAD`, if the next datagram is one of ours.
    pub(crate) fn next_leftover_length(&self) -> Option<usize> {
        let leftovers = self.leftovers()?;
        Some(leftovers.get(leftovers.next(true)?)?.0.length)
    }
}

impl Runtime {
    /// Gives a socket's channels to the kernel, ahead of the rest of it.
    pub(crate) fn hand_back_groups(&mut self, key: SocketKey) {
        self.drive();
        let keeps_unicast = self.has_unreturnable_unicast(key);
        let socket = &mut self.sockets[key];
        let exclusive = start::settings().exclusive_multicast();
        let has_groups = socket.multicast.is_some() || exclusive;
        let Some(datagram) = socket.datagram() else {
            return;
        };
        let id = datagram.id;
        if !has_groups && !keeps_unicast {
            return socket.carry_drops(self.stack.datagram_queue(id).dropped);
        }
        let mut merge = self.begin_merge(key);
        self.switch_feeds(key, BTreeSet::new());
        if exclusive {
            self.stack.overhear(id, Overhearing::default());
        }
        let mut all = Vec::new();
        self.stack.sift_datagrams(id, 0, |datagram, payload| {
            let is_kept = keeps_unicast || datagram.destination.is_multicast();
            if is_kept {
                all.resize(all.len() + merge.kernels_before(datagram), None);
                all.push(Some((*datagram, payload.to_vec())));
            }
            !is_kept
        });
        self.sockets[key].carry_drops(self.stack.datagram_queue(id).dropped);
        self.sockets[key].multicast().leftovers = Leftovers::of(all);
    }

    /// Keeps the unicast that came while its flow rule was being removed. It goes behind what the
    /// kernel's half had by the time of day `since`, and before what that has got since.
    pub(in crate::socket) fn keep_latecomers(&mut self, key: SocketKey, since: u64) {
        let (socket, mut late) = (&mut self.sockets[key], Vec::new());
        if let Some(datagram) = socket.datagram() {
            self.stack
                .sift_datagrams(datagram.id, 0, |datagram, payload| {
                    late.push(Some((*datagram, payload.to_vec())));
                    false
                });
        }
        if late.is_empty() {
            return;
        }
        let arrivals = socket.arrivals_in_kernel().into_iter();
        let older = arrivals.take_while(|&time| time < since).count();
        let leftovers = &mut socket.multicast().leftovers;
        let mut all = leftovers.take().map(|it| it.all).unwrap_or_default();
        let placed = all.iter().filter(|it| it.is_none()).count();
        all.resize(all.len() + older.saturating_sub(placed), None);
        all.extend(late);
        *leftovers = Leftovers::of(all);
    }

    /// Receives on a shared socket, if it has leftovers.
    #[cold]
    pub(crate) fn take_leftover(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<Option<usize>> {
        let received = self.next_leftover(key, message, flags);
        let socket = &mut self.sockets[key];
        if socket.leftovers().is_some() && !socket.has_leftovers() {
            socket.multicast().leftovers = None;
            self.replace_memberships(Key::Socket(key));
        }
        Ok(received?)
    }

    fn next_leftover(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        loop {
            let socket = &self.sockets[key];
            let Some(leftovers) = socket.leftovers() else {
                return Ok(None);
            };
            let Some(position) = leftovers.next(flags & MSG_PEEK != 0) else {
                return Ok(None);
            };
            if let Some((datagram, payload)) = leftovers.get(position) {
                message.fill(payload)?;
                return socket
                    .describe(datagram, &self.network, message, flags)
                    .map(Some);
            }
            if let Some(length) = self.receive_from_kernel(key, message, flags)? {
                return Ok(Some(length));
            }
            // A program that we do not see has read the kernel's.
            if let Some(leftovers) = self.sockets[key].leftovers() {
                leftovers.taken.get().fetch_max(position + 1, Relaxed);
            }
        }
    }

    /// For a socket that this process will serve no more. If no other socket has its port, the
    /// kernel can loop the leftovers back to it. Otherwise they are lost.
    #[cold]
    pub(crate) fn return_leftovers(&mut self, key: SocketKey) {
        let socket = &self.sockets[key];
        let fd = socket.file.fd();
        let own = |it: &&Leftovers| it.process == kernel::process_id() && socket.has_leftovers();
        let (Some(leftovers), Ok(local)) =
            (socket.leftovers().filter(own), kernel::local_address(fd))
        else {
            return;
        };
        let is_theirs = |bound| {
            leftovers
                .all
                .iter()
                .flatten()
                .any(|it| it.0.destination == bound)
        };
        if occupancy::has_others(local.port(), fd, is_theirs) {
            return tracing::info!("{local} loses the datagrams that it had not read");
        }
        while let Some(position) = leftovers.next(false) {
            let Some((datagram, payload)) = leftovers.get(position) else {
                continue;
            };
            // Only what the interface takes is looped back. The rest would leave by the wire.
            let sources = memberships::sources(fd, channel_of(datagram));
            if !datagram.destination.is_multicast()
                || sources.is_some_and(|sources| sources.admit(&datagram.source.ip()))
            {
                let (mut route, header) = looped(datagram, local.port());
                let wire = &mut Reinjection(&mut self.network);
                let _ =
                    (self.stack).send_datagram(&mut route, header, &[IoSlice::new(payload)], wire);
            }
        }
    }
}

/// With a time to live of 0, the kernel delivers a group's datagram and does not send it.
fn looped(datagram: &Datagram, port: u16) -> (Route, DatagramHeader) {
    let (mut route, mut header) = crate::socket::datagram::sent_again(datagram, port);
    if datagram.destination.is_multicast() {
        (route.interface, header.ttl) = (Some(datagram.interface), 0);
    }
    (route, header)
}
