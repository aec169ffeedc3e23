//! The multicast datagrams that our half still held at a hand-back. The kernel could give them to
//! its socket only by giving them to every subscriber again, so we keep them, and merge them
//! with the kernel's as they are read. After a `fork` both processes have them, and one count of
//! those that are taken. Unicast is kept with them where it would be dropped or overtaken on its
//! way through loopback.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_PEEK, c_int};
use rustix::io::Errno;
use sidewire_stack::{Datagram, DatagramHeader, Overhearing, Route};
use sidewire_sys::kernel;

use super::{channel_of, memberships};
use crate::message::Message;
use crate::network::Reinjection;
use crate::outcome::Outcome;
use crate::runtime::Runtime;
use crate::shared_count::SharedCount;
use crate::socket::order::{Merge, Place};
use crate::socket::{Socket, occupancy};
use crate::start;
use crate::table::{Key, SocketKey};

struct Leftover {
    datagram: Datagram,
    payload: Vec<u8>,
    place: Place,
}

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
        let merge = self.begin_merge(key);
        self.switch_feeds(key, BTreeSet::new());
        if exclusive {
            self.stack.overhear(id, Overhearing::default());
        }
        self.keep_leftovers(key, merge, |it| {
            keeps_unicast || it.destination.is_multicast()
        });
        self.sockets[key].carry_drops(self.stack.datagram_queue(id).dropped);
    }

    /// Moves the `chosen` datagrams out of our half, behind any that this hand-back has kept.
    pub(in crate::socket) fn keep_leftovers(
        &mut self,
        key: SocketKey,
        mut merge: Merge,
        chosen: impl Fn(&Datagram) -> bool,
    ) {
        let (socket, mut all) = (&mut self.sockets[key], Vec::new());
        let Some(id) = socket.datagram().map(|it| it.id) else {
            return;
        };
        self.stack.sift_datagrams(id, 0, |datagram, payload| {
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
        if self.sockets[key].leftovers().is_some()
            && !self.sockets[key].is_leftover_next()?
            && let Some(length) = self.receive_from_kernel(key, message, flags)?
        {
            return Ok(Some(length));
        }
        let socket = &self.sockets[key];
        let Some(next) = (socket.leftovers()).and_then(|it| it.next(flags & MSG_PEEK != 0)) else {
            return Ok(None);
        };
        message.fill(&next.payload)?;
        (socket.describe(&next.datagram, &self.network, message, flags)).map(Some)
    }

    /// [`Runtime::return_leftovers`], for a socket whose reads we are about to see no more.
    pub(crate) fn give_up_leftovers(&mut self, key: SocketKey) {
        self.return_leftovers(key);
        if let Some(multicast) = &mut self.sockets[key].multicast {
            multicast.leftovers = None;
        }
    }

    /// Has the kernel loop the leftovers back to its socket, unless another has the port too.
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
        let is_theirs = |bound| (leftovers.all.iter()).any(|it| it.datagram.destination == bound);
        if occupancy::has_others(local.port(), fd, is_theirs) {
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
