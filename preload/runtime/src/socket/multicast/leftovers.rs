//! The multicast datagrams that our half still held at a hand-back. [Returning](super::returning) them
//! costs their timestamps and cannot always be done, so we keep them, and merge them with the kernel's
//! as they are read. Children and borrowers have them too, and one count of those that are taken.
//! Unicast is kept with them where it would be dropped or overtaken on its way through loopback.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_PEEK, c_int};
use rustix::io::Errno;
use sidewire_control::settings;
use sidewire_engine::Engine;
use sidewire_stack::{Datagram, Overhearing};
use sidewire_sys::kernel;

use super::leftover::Leftover;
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
    /// The host had firewall rules, which might drop a datagram on its way through loopback.
    is_screened: bool,
    /// Their socket's. The child of a `vfork` may have another at its number.
    inode: Option<u64>,
}

impl Leftovers {
    /// The next, which is then this caller's unless it only peeks.
    pub(super) fn next(&self, peek: bool) -> Option<&Leftover> {
        let position = self.taken.get().fetch_add(usize::from(!peek), Relaxed);
        self.all.get(position)
    }

    pub(super) fn unread(&self) -> &[Leftover] {
        (self.all.get(self.taken.get().load(Relaxed)..)).unwrap_or_default()
    }

    pub(super) fn belong_to(&self, fd: RawFd) -> bool {
        self.inode.is_some() && self.inode == kernel::socket_inode(fd)
    }

    pub(super) fn is_screened(&self) -> bool {
        self.is_screened
    }
}

impl super::Multicast {
    pub(crate) fn has_leftovers(&self) -> bool {
        let leftovers = self.leftovers.as_ref();
        leftovers.is_some_and(|it| it.next(true).is_some())
    }
}

impl Socket {
    pub(super) fn leftovers(&self) -> Option<&Leftovers> {
        self.multicast.as_ref()?.leftovers.as_ref()
    }

    pub(crate) fn has_leftover_datagrams(&self) -> bool {
        self.multicast.as_ref().is_some_and(|it| it.has_leftovers())
    }

    /// Lets borrowers read the leftovers too, and count drops as we do. None has been taken yet.
    pub(crate) fn publish_leftovers(&mut self, ledger: &mut Ledger) {
        let inode = kernel::socket_inode(self.fd());
        let multicast = self.multicast();
        let mut contents = multicast.drops.encode().to_vec();
        let leftovers = (multicast.leftovers.as_mut()).filter(|it| !it.unread().is_empty());
        if let Some(leftovers) = &leftovers {
            contents.push(leftovers.is_screened.into());
            contents.extend(leftovers.all.iter().flat_map(Leftover::encode));
        }
        let taken = inode.and_then(|inode| ledger.append(inode, &contents));
        if let Some((leftovers, taken)) = leftovers.zip(taken) {
            leftovers.taken = taken;
        }
    }

    /// Takes on those that an owner has published, and says whether any are left.
    pub(crate) fn receive_leftovers(
        &mut self,
        fd: RawFd,
        taken: SharedCount,
        contents: &[u8],
    ) -> bool {
        let Some((&drops, mut contents)) = contents.split_first_chunk() else {
            return false;
        };
        self.multicast().drops.decode(drops);
        let leftovers = Leftovers {
            is_screened: contents.split_off_first() != Some(&0),
            all: std::iter::from_fn(|| Leftover::decode(&mut contents)).collect(),
            taken,
            inode: kernel::socket_inode(fd),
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
        let inode = kernel::socket_inode(socket.fd());
        match &mut socket.multicast().leftovers {
            Some(earlier) if earlier.next(true).is_some() => earlier.all.append(&mut all),
            leftovers => {
                *leftovers = SharedCount::new().map(|taken| Leftovers {
                    all,
                    taken,
                    is_screened: self.network.screens(),
                    inode,
                });
            }
        }
    }
}
