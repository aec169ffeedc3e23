//! The shard's rings, as those who wait on them need them.
//!
//! A call on one socket, and `poll`, look at their rings themselves. A member of an epoll set is *hot*
//! or *armed*. A hot one is looked at by each wait on a set. An armed one's peer wakes us through its
//! channel, and that makes it hot again. Each of the program's sets has its members' channels in an
//! epoll set of ours, since a wake-up in its own would make that readable with no event.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLRDHUP, epoll_event};
use rustix::io::Errno;
use sidewire_engine::{SocketKey, clock};
use sidewire_stack::Instant;
use sidewire_sys::{PrivateFd, kernel};
use slab::Slab;

use super::Shard;
use crate::events;
use crate::table::SetKey;

/// So many stay hot however idle they are.
const FEW: usize = 32;
/// Any more are armed after so many looks in vain, which cost as much as a wake-up.
const MOST_LOOKS: u32 = 64;
/// While all are hot, the channels only tell of a death, and are asked this often.
const ASK_INTERVAL: Duration = Duration::from_micros(50);
/// Wake-ups that one system call takes.
const BATCH: usize = 64;
/// In an entry's data, beside the ring's number: it is the kernel's socket, and not the channel.
const IS_SOCKET: u64 = 1 << 32;

#[derive(Default)]
pub(crate) struct Rings {
    /// With whether it is hot.
    all: Slab<(SocketKey, bool)>,
    /// By their numbers, with the looks since each last had an edge.
    hot: Vec<(usize, u32)>,
    channels: Vec<Channels>,
}

/// The channels and kernel sockets of the rings that have been in one of the program's sets.
struct Channels {
    of: SetKey,
    set: PrivateFd,
    next_ask: Instant,
}

impl Rings {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn keys(&self) -> Vec<SocketKey> {
        self.all.iter().map(|(_, it)| it.0).collect()
    }

    /// Gives its number.
    pub(crate) fn add(&mut self, key: SocketKey) -> usize {
        self.all.insert((key, false))
    }

    /// Its kernel socket is at `fd`, and stays open.
    pub(crate) fn remove(&mut self, number: usize, fd: RawFd) {
        for it in &self.channels {
            let _ = kernel::epoll_control(it.set.as_raw_fd(), EPOLL_CTL_DEL, fd, 0, 0);
        }
        if self.all.remove(number).1 {
            self.hot.retain(|it| it.0 != number);
        }
    }

    /// It stays after `EPOLL_CTL_DEL`, since many programs add a member again for each message.
    fn join(&mut self, of: SetKey, number: usize, [channel, fd]: [RawFd; 2]) -> Result<(), Errno> {
        let position = match self.channels.iter().position(|it| it.of == of) {
            Some(position) => position,
            None => {
                let (set, next_ask) = (kernel::own_epoll_set()?, Instant::default());
                self.channels.push(Channels { of, set, next_ask });
                self.channels.len() - 1
            }
        };
        self.channels[position].next_ask = Instant::default();
        let set = self.channels[position].set.as_raw_fd();
        let add = |fd, events: i32, data| {
            let events = (events | EPOLLRDHUP | EPOLLET) as u32 | events::READABLE;
            let control = |it| kernel::epoll_control(set, it, fd, events, data);
            control(EPOLL_CTL_ADD).or_else(|_| control(libc::EPOLL_CTL_MOD))
        };
        add(channel, 0, number as u64)?;
        add(
            fd,
            events::WRITABLE as i32 | libc::EPOLLPRI,
            number as u64 | IS_SOCKET,
        )
    }

    pub(crate) fn forget_set(&mut self, set: SetKey) {
        self.channels.retain(|it| it.of != set);
    }
}

impl Shard {
    #[inline]
    pub(crate) fn has_rings(&self) -> bool {
        !self.rings.all.is_empty()
    }

    pub(crate) fn rings(&mut self) -> &mut Rings {
        &mut self.rings
    }

    /// Passes on the ring's wake-ups, and says whether it had any.
    #[inline]
    pub(crate) fn report_ring(&mut self, key: SocketKey) -> bool {
        let socket = &mut self.sockets[key];
        let edges = socket.with_ring(&mut self.engine, |ring, fd| ring.take_edges(fd));
        let edges = edges.filter(|&it| it != 0);
        if let Some(edges) = edges {
            (self.sets).wake(socket.file_mut(), edges, &mut self.engine.sleepers);
        }
        edges.is_some()
    }

    #[inline(never)]
    pub(crate) fn report_hot_rings(&mut self) {
        for index in (0..self.rings.hot.len()).rev() {
            let (number, looks) = self.rings.hot[index];
            let has_news = self.report_ring(self.rings.all[number].0);
            self.rings.hot[index].1 = if has_news { 0 } else { looks.saturating_add(1) };
            if self.rings.hot[index].1 > MOST_LOOKS && self.rings.hot.len() > FEW {
                self.cool(index);
            }
        }
    }

    /// For a ring whose kernel socket has these poll events.
    #[inline(never)]
    pub(super) fn look_at_ring(&mut self, key: SocketKey, ready: u32) {
        if ready & (events::UNASKED | EPOLLRDHUP as u32) != 0 {
            let (socket, engine) = self.socket(key);
            socket.with_ring(engine, |ring, fd| ring.look(fd));
        }
    }

    /// For a ring whose channel, or whose kernel socket, has these poll events.
    pub(crate) fn hear_ring(&mut self, key: SocketKey, ready: u32) {
        if !self.sockets.contains_key(key) {
            return;
        }
        self.look_at_ring(key, ready);
        let socket = &mut self.sockets[key];
        socket.with_ring(&mut self.engine, |ring, fd| ring.hear(fd, clock::now()));
        // Whoever else sleeps on the channel may not see that it was readable.
        (self.sets).wake_sleepers(socket.file_mut(), &mut self.engine.sleepers);
        self.heat_ring(key);
        self.report_ring(key);
    }

    /// For a ring whose readiness may have changed by more than its own traffic.
    pub(crate) fn announce_ring(&mut self, key: SocketKey, edges: u32) {
        let file = self.sockets[key].file_mut();
        self.sets.wake(file, edges, &mut self.engine.sleepers);
        self.heat_ring(key);
    }

    /// The sets of channels that concern a wait on `set`, which may have other sets inside it.
    pub(crate) fn channels_for(&mut self, set: SetKey) -> impl Iterator<Item = RawFd> {
        let (all, sets) = (self.rings.channels.iter(), &mut self.sets);
        let wanted = all.filter(move |it| it.of == set || sets.file(it.of).is_in_a_set());
        wanted.map(|it| it.set.as_raw_fd())
    }

    /// For a wait on `set`.
    #[inline(never)]
    pub(crate) fn look_at_rings(&mut self, set: SetKey, ask_kernel: bool) {
        self.report_hot_rings();
        if ask_kernel {
            self.ask_channels(set);
        }
    }

    /// Takes the wake-ups that concern a wait on `set`.
    fn ask_channels(&mut self, set: SetKey) {
        let (now, are_all_hot) = (
            self.engine.now,
            self.rings.hot.len() == self.rings.all.len(),
        );
        for position in 0..self.rings.channels.len() {
            let it = &mut self.rings.channels[position];
            if (it.of == set || self.sets.file(it.of).is_in_a_set())
                && !(are_all_hot && now < it.next_ask)
            {
                it.next_ask = now + ASK_INTERVAL;
                let channels = it.set.as_raw_fd();
                // Peers can keep them coming.
                let mut rounds = 0..=2 * self.rings.len() / BATCH;
                while rounds.next().is_some() && self.take_wake_ups(channels) {}
            }
        }
    }

    /// Says whether there may be more.
    fn take_wake_ups(&mut self, channels: RawFd) -> bool {
        let mut room = [epoll_event { events: 0, u64: 0 }; BATCH];
        let count = kernel::epoll_events(channels, &mut room);
        for &epoll_event { events, u64: data } in &room[..count] {
            let Some(&(key, _)) = self.rings.all.get(data as u32 as usize) else {
                continue;
            };
            if data & IS_SOCKET == 0 {
                self.hear_ring(key, events);
                continue;
            }
            self.look_at_ring(key, events);
            self.announce_ring(key, events);
        }
        count == room.len()
    }

    /// For a ring that may have joined a set, or have news for one.
    pub(crate) fn heat_ring(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        let Some(number) = socket.ring_number().filter(|_| socket.file().is_in_a_set()) else {
            return;
        };
        for set in socket.take_new_sets(&self.sets) {
            socket.with_ring(&mut self.engine, |ring, fd| {
                if self.rings.join(set, number, [ring.channel(), fd]).is_err() {
                    ring.leave(fd, "epoll had no room for it");
                }
            });
        }
        if std::mem::replace(&mut self.rings.all[number].1, true) {
            return;
        }
        // A thread that is asleep on one of its sets has to arm it.
        (self.sets).wake_sleepers(socket.file_mut(), &mut self.engine.sleepers);
        self.rings.hot.push((number, 0));
    }

    /// Arms the hot ring at `index`, unless it has news. Says whether it had.
    fn cool(&mut self, index: usize) -> bool {
        let number = self.rings.hot[index].0;
        let key = self.rings.all[number].0;
        let (socket, engine) = self.socket(key);
        let has_come = socket.file().is_in_a_set()
            && socket.with_ring(engine, |ring, fd| ring.arm(fd)) == Some(true);
        let has_news = self.report_ring(key) || has_come;
        if !has_news {
            self.rings.hot.swap_remove(index);
            self.rings.all[number].1 = false;
        }
        has_news
    }

    /// Arms the hot rings, for a thread that is about to sleep on a set. Says whether it should not.
    pub(crate) fn cool_rings(&mut self) -> bool {
        (0..self.rings.hot.len())
            .rev()
            .any(|index| self.cool(index))
    }
}
