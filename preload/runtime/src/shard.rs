//! A *shard* is an engine with the sockets that it carries, and its parts of the epoll sets. All
//! that a read, a write or a wait touches is in one, under one lock.

mod loan;
mod locks;
mod marks;
mod rings;

use std::os::fd::RawFd;

use libc::{c_int, epoll_event, pollfd};
use sidewire_control::settings;
use sidewire_engine::{Engine, Event, Keyed, SocketKey};
use sidewire_stack::Readiness;
use sidewire_sys::Owner;

pub(crate) use loan::Home;
pub(crate) use locks::{Guard, activity, forget_others, install, is_home_wanted};

use crate::events;
use crate::file::File;
use crate::file::epoll::{Sets, Subject, Tags};
use crate::outcome::Outcome;
use crate::socket::Socket;
use crate::table::{Key, SetKey};

/// The number of the shard on which warming rehearses, which no descriptor can name.
pub(crate) const REHEARSAL: usize = crate::table::MOST_SHARDS;

/// Its parts are open, so that a caller can borrow several at once. Each guards its own state.
pub(crate) struct Shard {
    pub(crate) engine: Engine,
    pub(crate) sockets: Keyed<SocketKey, Socket>,
    pub(crate) sets: Sets,
    number: usize,
    loan: Option<Box<loan::Loan>>,
    /// The connections that owe transmit timestamps.
    marked: Vec<SocketKey>,
    rings: rings::Rings,
    /// Files whose last call has ended after their last `close`. Only the process can end them.
    unused: Vec<Key>,
    /// The spin budget, in nanoseconds.
    spin: u64,
    /// Lists kept for `poll`, `select` and sleeping, which must not allocate each time.
    spare_lists: Vec<Vec<pollfd>>,
    spare_tags: Tags,
    pub(crate) warming: Warming,
}

/// What is kept between two rehearsals.
#[derive(Default)]
pub(crate) struct Warming {
    pub(crate) due: sidewire_stack::Instant,
    /// A shard on a mirror, and its pairs of TCP and UDP sockets. The first of each pair has a
    /// message on its way to it.
    pub(crate) stage: Option<(Box<Shard>, [[SocketKey; 2]; 2])>,
    /// The program's sockets that have yet to be prefetched in this round.
    pub(crate) to_visit: Vec<SocketKey>,
    /// The protocols take turns, if the program uses both.
    pub(crate) favours_tcp: bool,
    /// The last kind that was rehearsed. It is repeated if the visits meet no accelerated socket.
    pub(crate) exchange: Option<crate::socket::Exchange>,
    pub(crate) rehearsals: u64,
}

impl Shard {
    pub(crate) fn new(number: usize, engine: Engine) -> Self {
        let (settings, mut warming) = (settings::current(), Warming::default());
        if !settings.warm() || number == REHEARSAL {
            warming.due = sidewire_engine::clock::NEVER;
        }
        Self {
            engine,
            sockets: Keyed::default(),
            sets: Sets::default(),
            number,
            loan: None,
            marked: Vec::new(),
            rings: Default::default(),

            unused: Vec::new(),
            spin: settings.spin().as_nanos().try_into().unwrap_or(u64::MAX),
            spare_lists: Vec::new(),
            spare_tags: Tags::new(),
            warming,
        }
    }

    #[inline(always)]
    pub(crate) fn number(&self) -> usize {
        self.number
    }

    #[inline(always)]
    pub(crate) fn spin(&self) -> u64 {
        self.spin
    }

    /// An empty list, reused if there is a spare one.
    pub(crate) fn take_list(&mut self) -> Vec<pollfd> {
        self.spare_lists.pop().unwrap_or_default()
    }

    pub(crate) fn return_list(&mut self, mut list: Vec<pollfd>) {
        list.clear();
        self.spare_lists.push(list);
    }

    #[inline]
    pub(crate) fn take_tags(&mut self) -> Tags {
        std::mem::take(&mut self.spare_tags)
    }

    #[inline]
    pub(crate) fn return_tags(&mut self, mut tags: Tags) {
        tags.clear();
        self.spare_tags = tags;
    }

    #[inline(always)]
    pub(crate) fn socket(&mut self, key: SocketKey) -> (&mut Socket, &mut Engine) {
        (&mut self.sockets[key], &mut self.engine)
    }

    #[inline]
    pub(crate) fn has(&self, key: Key) -> bool {
        match key {
            Key::Socket(key) => self.sockets.contains_key(key),
            Key::Set(key) => self.sets.contains(key),
        }
    }

    #[inline]
    pub(crate) fn file(&mut self, key: Key) -> &mut File {
        match key {
            Key::Socket(key) => self.sockets[key].file_mut(),
            Key::Set(key) => self.sets.file(key),
        }
    }

    #[inline]
    pub(crate) fn unpin(&mut self, key: Key) {
        self.file(key).unpin();
        if self.is_unused(key) {
            self.leave_to_end(key);
        }
    }

    #[inline]
    pub(crate) fn is_unused(&mut self, key: Key) -> bool {
        let is_finished = match key {
            Key::Socket(key) => self.sockets[key].is_finished(),
            Key::Set(key) => self.sets.file(key).fd() < 0,
        };
        is_finished && !self.file(key).is_pinned()
    }

    /// Has the process end the file at the end of the section, unless it is in use by then.
    #[cold]
    pub(crate) fn leave_to_end(&mut self, key: Key) {
        self.unused.push(key);
        self.engine.links.news();
    }

    pub(crate) fn take_unused(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.unused)
    }

    /// Turns the engine's events into wake-ups.
    #[inline(always)]
    pub(crate) fn dispatch(&mut self) {
        if !self.marked.is_empty() || self.engine.stack.has_events() {
            self.dispatch_all();
        }
    }

    fn dispatch_all(&mut self) {
        if !self.marked.is_empty() {
            self.follow_marks();
        }
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Ready(key, edges) => self.report(key, edges),
                Event::Urgent(key) => (self.sockets.get(key).and_then(|it| Owner::of(it.fd())))
                    .into_iter()
                    .for_each(Owner::signal),
            }
        }
    }

    #[inline]
    fn report(&mut self, key: SocketKey, edges: Readiness) {
        // The process may be in the middle of ending it.
        let Some(socket) = self.sockets.get_mut(key) else {
            return;
        };
        if edges.contains(Readiness::HUP) {
            self.engine.links.news().stirred.push(key);
        }
        self.sets.wake(
            socket.file_mut(),
            events::of(edges),
            &mut self.engine.sleepers,
        );
    }

    /// The poll events of our half.
    #[inline]
    pub(crate) fn own_readiness(&mut self, key: Key) -> u32 {
        let (sockets, stack) = (&mut self.sockets, &self.engine.stack);
        match key {
            Key::Socket(key) => sockets[key].own_readiness(stack),
            Key::Set(key) => self
                .sets
                .readiness(key, &mut |it| sockets[it].readiness(stack)),
        }
    }

    #[inline]
    pub(crate) fn note_kernel_readiness(&mut self, key: Key, ready: u32) {
        match key {
            Key::Socket(key) if self.sockets[key].is_on_ring() => self.look_at_ring(key, ready),
            Key::Socket(key) => self.sockets[key].note_kernel_readiness(ready),
            Key::Set(key) => self.sets.file(key).note_kernel_readiness(ready),
        }
    }

    /// Lets `work` change the file's entries in epoll sets.
    pub(crate) fn as_member<T>(
        &mut self,
        key: Key,
        work: impl FnOnce(&mut Sets, Subject<'_>) -> T,
    ) -> T {
        match key {
            Key::Socket(key) => work(&mut self.sets, self.sockets[key].subject(&mut self.engine)),
            Key::Set(set) => {
                let (place, sleepers) = (self.sets.place_of(set), &mut self.engine.sleepers);
                (self.sets).with_file(set, |sets, file| {
                    work(
                        sets,
                        Subject {
                            key,
                            file,
                            place,
                            is_local: false,
                            sleepers,
                        },
                    )
                })
            }
        }
    }

    /// `epoll_ctl`, for a file and a set that are both here.
    pub(crate) fn epoll_control(
        &mut self,
        set: SetKey,
        operation: c_int,
        (key, fd): (Key, RawFd),
        wanted: (u32, u64),
    ) -> Outcome<()> {
        if key == Key::Set(set) {
            return Err(rustix::io::Errno::INVAL.into());
        }
        let changed = self.as_member(key, |sets, it| {
            sets.control(set, operation, (it, fd), wanted)
        });
        if let Some(at) = changed? {
            if let Key::Socket(key) = key
                && self.sockets[key].is_on_ring()
            {
                self.heat_ring(key);
                // It may have been hot already, through another set.
                (self.sets).wake_sleepers(self.sockets[key].file_mut(), &mut self.engine.sleepers);
            }
            let (sockets, stack) = (&mut self.sockets, &self.engine.stack);
            let ready = self
                .sets
                .member_events(at, &mut |it| sockets[it].readiness(stack));
            self.sets.notify(at, ready, &mut self.engine.sleepers);
        }
        Ok(())
    }

    /// Takes from `tags` those of the members that are here.
    #[inline]
    pub(crate) fn follow_tags(&mut self, set: SetKey, tags: &mut Tags) {
        tags.retain(|&(number, ready)| {
            let Some((at, key)) = self.sets.tagged(set, number) else {
                return true;
            };
            self.note_kernel_readiness(key, ready);
            self.sets.notify(at, ready, &mut self.engine.sleepers);
            false
        });
    }

    /// Reports the ready members of this part of the set.
    #[inline]
    pub(crate) fn collect(&mut self, set: SetKey, room: &mut [epoll_event]) -> usize {
        let (sockets, stack) = (&mut self.sockets, &self.engine.stack);
        let count = self
            .sets
            .collect(set, room, &mut |it| sockets[it].readiness(stack));
        self.engine.note_traffic(count > 0);
        count
    }

    /// Stops stamping frames once no UDP socket needs that. Says when to come again.
    pub(crate) fn review_mixed_sockets(&mut self) -> sidewire_stack::Instant {
        self.engine
            .review_mixed(|engine, key| self.sockets[key].review_order(engine))
    }

    /// Moves a socket to another shard, with its entries in epoll sets.
    pub(crate) fn give(&mut self, key: SocketKey, to: &mut Self) {
        let Some(mut socket) = self.sockets.remove(key) else {
            return;
        };
        socket.move_half(&mut self.engine, &mut to.engine);
        (self.sets).move_memberships(socket.file_mut(), &mut to.sets, &mut to.engine.sleepers);
        socket.file().direct_calls_to(Key::Socket(key), to.number);
        to.sockets.insert(key, socket);
        if self.marked.contains(&key) {
            to.note_marks(key);
        }
    }
}
