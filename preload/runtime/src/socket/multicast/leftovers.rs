//! The multicast datagrams that our half still held at a hand-back. The kernel could give them to
//! its socket only by giving them to every subscriber again, so we keep them, and merge them
//! with the kernel's as they are read. Children and borrowers have them too, and one count of
//! those that are taken. Unicast is kept with them where it would be dropped or overtaken on its
//! way through loopback.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_PEEK, c_int};
use rustix::io::Errno;
use sidewire_control::settings;
use sidewire_engine::Engine;
use sidewire_stack::{Datagram, DatagramHeader, Overhearing, Route};
use sidewire_sys::kernel;

use super::leftover::Leftover;
use super::{channel_of, memberships};
use crate::borrowing::ledger::Ledger;
use crate::message::Message;
use crate::outcome::Outcome;
use crate::shared_count::SharedCount;
use crate::socket::order::Merge;
use crate::socket::{Manager, Socket};

pub(super) struct Leftovers {
    /// In the order of their arrival.
    all: Vec<Leftover>,
    taken: SharedCount,
    process: i32,
}

impl Leftovers {
    /// The next, which is then this caller's unless it only peeks.
    fn next(&self, peek: bool) -> Option<&Leftover> {
        let position = self.taken.get().fetch_add(usize::from(!peek), Relaxed);
        self.all.get(position)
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

    pub(crate) fn has_leftover_datagrams(&self) -> bool {
        self.multicast.as_ref().is_some_and(|it| it.has_leftovers())
    }

    /// Lets borrowers read the leftovers too. None of them has been taken yet.
    pub(crate) fn publish_leftovers(&mut self, ledger: &mut Ledger) {
        let inode = kernel::socket_inode(self.fd());
        if let (Some(leftovers), Some(inode)) = (&mut self.multicast().leftovers, inode) {
            let contents: Vec<u8> = leftovers.all.iter().flat_map(Leftover::encode).collect();
            if let Some(taken) = ledger.append(inode, &contents) {
                leftovers.taken = taken;
            }
        }
    }

    /// Takes on those that an owner has published, and says whether any are left.
    pub(crate) fn receive_leftovers(&mut self, taken: SharedCount, mut contents: &[u8]) -> bool {
        let leftovers = Leftovers {
            all: std::iter::from_fn(|| Leftover::decode(&mut contents)).collect(),
            taken,
            process: 0,
        };
        let has_any = leftovers.next(true).is_some();
        if has_any {
            self.multicast().leftovers = Some(leftovers);
        }
        has_any
    }

    /// Whether a leftover is next, and not one of the kernel's. Fails with an error that was waiting.
    fn is_leftover_next(&self) -> Result<bool, Errno> {
        match self.leftovers().and_then(|it| it.next(true)) {
            Some(next) => Ok(!next.place.is_behind_next_of(self.file.fd())?),
            None => Ok(false),
        }
    }

    /// `FIONREAD`, if the next datagram is one of ours.
    pub(crate) fn next_leftover_length(&mut self) -> Option<usize> {
        let is_next = self.is_leftover_next().or_else(|errno| {
            self.error.get_or_insert(errno);
            self.is_leftover_next()
        });
        let next = self.leftovers()?.next(true)?;
        (is_next != Ok(false)).then_some(next.datagram.length)
    }

    /// Receives on a shared socket, if it has leftovers.
    #[cold]
    pub(crate) fn take_leftover(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<Option<usize>> {
        let received = self.next_leftover(engine, message, flags);
        if self.leftovers().is_some() && !self.has_leftovers() {
            self.multicast().leftovers = None;
            // Its entries in epoll sets have to follow.
            self.refer(engine);
        }
        Ok(received?)
    }

    fn next_leftover(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Result<Option<usize>, Errno> {
        if self.leftovers().is_some()
            && !self.is_leftover_next()?
            && let Some(length) = self.receive_from_kernel(engine, message, flags)?
        {
            return Ok(Some(length));
        }
        let Some(next) = (self.leftovers()).and_then(|it| it.next(flags & MSG_PEEK != 0)) else {
            return Ok(None);
        };
        message.fill(&next.payload)?;
        (self.fill_in(&next.datagram, engine.links.routing(), message, flags)).map(Some)
    }
}

/// With a time to live of 0, the kernel delivers a group's datagram and does not send it.
fn looped(datagram: &Datagram, port: u16) -> (Route, DatagramHeader) {
    let (mut route, mut header) = crate::socket::kernel_half::sent_again(datagram, port);
    if datagram.destination.is_multicast() {
        (route.interface, header.ttl) = (Some(datagram.interface), 0);
    }
    (route, header)
}

impl Manager<'_> {
    /// Gives a socket's channels to the kernel, ahead of the rest of it.
    pub(crate) fn hand_back_groups(&mut self) {
        self.engine.drive();
        let keeps_unicast = self.has_unreturnable_unicast();
        let exclusive = settings::current().exclusive_multicast();
        let has_groups = self.socket.multicast.is_some() || exclusive;
        let Some(datagram) = self.socket.datagram() else {
            return;
        };
        let id = datagram.id;
        if !has_groups && !keeps_unicast {
            return self
                .socket
                .carry_drops(self.engine.stack.datagram_queue(id).dropped);
        }
        let merge = self.socket.begin_merge();
        self.switch_feeds(BTreeSet::new());
        if exclusive {
            self.engine.stack.overhear(id, Overhearing::default());
        }
        self.keep_leftovers(merge, |it| keeps_unicast || it.destination.is_multicast());
        self.socket
            .carry_drops(self.engine.stack.datagram_queue(id).dropped);
    }

    /// Moves the `chosen` datagrams out of our half, behind any that this hand-back has kept.
    pub(in crate::socket) fn keep_leftovers(
        &mut self,
        mut merge: Merge,
        chosen: impl Fn(&Datagram) -> bool,
    ) {
        let (socket, mut all) = (&mut self.socket, Vec::new());
        let Some(id) = socket.datagram().map(|it| it.id) else {
            return;
        };
        self.engine
            .stack
            .sift_datagrams(id, 0, |datagram, payload| {
                let place = merge.place(datagram);
                all.extend(chosen(datagram).then(|| Leftover {
                    datagram: *datagram,
                    payload: payload.to_vec(),
                    place,
                }));
                !chosen(datagram)
            });
        if all.is_empty() {
            return;
        }
        match &mut socket.multicast().leftovers {
            Some(earlier) if earlier.next(true).is_some() => earlier.all.append(&mut all),
            leftovers => {
                *leftovers = SharedCount::new().map(|taken| Leftovers {
                    all,
                    taken,
                    process: kernel::process_id(),
                });
            }
        }
    }

    /// [`Manager::return_leftovers`], for a socket whose reads we are about to see no more.
    pub(crate) fn give_up_leftovers(&mut self) {
        self.return_leftovers();
        if let Some(multicast) = &mut self.socket.multicast {
            multicast.leftovers = None;
        }
    }

    /// Has the kernel loop the leftovers back to its socket, unless another has the port too.
    #[cold]
    pub(crate) fn return_leftovers(&mut self) {
        let fd = self.socket.file.fd();
        let own =
            |it: &&Leftovers| it.process == kernel::process_id() && self.socket.has_leftovers();
        let (Some(leftovers), Ok(local)) = (
            self.socket.leftovers().filter(own),
            kernel::local_address(fd),
        ) else {
            return;
        };
        let is_theirs = |bound| (leftovers.all.iter()).any(|it| it.datagram.destination == bound);
        if sidewire_network::has_other_udp_socket(local.port(), fd, is_theirs) {
            return tracing::info!("the kernel cannot be given the unread datagrams of {local}");
        }
        while let Some(Leftover {
            datagram, payload, ..
        }) = leftovers.next(false)
        {
            // Only what the interface takes is looped back. The rest would leave by the wire.
            let sources = memberships::sources(fd, channel_of(datagram));
            if !datagram.destination.is_multicast()
                || sources.is_some_and(|sources| sources.admit(&datagram.source.ip()))
            {
                let (mut route, header) = looped(datagram, local.port());
                let wire = &mut self.engine.links.reinjection();
                let _ = self.engine.stack.send_datagram(
                    &mut route,
                    header,
                    &[IoSlice::new(payload)],
                    wire,
                );
            }
        }
    }
}
