//! The shard's rings, as those who wait on them need them.
//!
//! A call on one socket, and `poll`, look at their rings themselves. A member of an epoll set is *hot*
//! or *armed*. A hot one is looked at in each dispatch. An armed one's peer wakes us through its
//! channel, which is in the kernel's set under a tag, and that makes it hot again.

use libc::{EPOLL_CTL_ADD, EPOLLET, EPOLLIN, EPOLLRDHUP};
use sidewire_engine::SocketKey;
use sidewire_stack::Instant;
use sidewire_sys::kernel;
use slab::Slab;

use super::Shard;
use crate::events;
use crate::file::epoll::ring_tag;

/// Looking at more would take longer than a wake-up does.
const MOST_HOT: usize = 256;

#[derive(Default)]
pub(crate) struct Rings {
    /// With whether it is hot.
    all: Slab<(SocketKey, bool)>,
    /// By their numbers, with when each last had an edge.
    hot: Vec<(usize, Instant)>,
}

impl Rings {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn keys(&self) -> Vec<SocketKey> {
        self.all.iter().map(|(_, it)| it.0).collect()
    }

    pub(crate) fn key(&self, number: usize) -> Option<SocketKey> {
        self.all.get(number).map(|it| it.0)
    }

    /// Gives its number.
    pub(crate) fn add(&mut self, key: SocketKey) -> usize {
        self.all.insert((key, false))
    }

    pub(crate) fn remove(&mut self, number: usize) {
        if self.all.remove(number).1 {
            self.hot.retain(|it| it.0 != number);
        }
    }

    pub(super) fn has_hot(&self) -> bool {
        !self.hot.is_empty()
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

    pub(super) fn report_hot_rings(&mut self) {
        for index in 0..self.rings.hot.len() {
            if self.report_ring(self.rings.all[self.rings.hot[index].0].0) {
                self.rings.hot[index].1 = self.engine.now;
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
        socket.with_ring(&mut self.engine, |ring, fd| ring.hear(fd));
        // Whoever else sleeps on the channel may not see that it was readable.
        (self.sets).wake_sleepers(socket.file_mut(), &mut self.engine.sleepers);
        self.heat_ring(key);
        self.report_ring(key);
    }

    /// For a ring that may have joined a set, or have news for one.
    pub(crate) fn heat_ring(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        let Some(number) = socket.ring_number().filter(|_| socket.file().is_in_a_set()) else {
            return;
        };
        // It stays there after `EPOLL_CTL_DEL`, since many programs add it again for each message.
        for set in socket.take_new_sets(&self.sets) {
            let channel = socket.ring().map_or(-1, |it| it.0.channel());
            let (set, edges) = (self.sets.file(set).fd(), EPOLLIN | EPOLLRDHUP | EPOLLET);
            if kernel::epoll_control(set, EPOLL_CTL_ADD, channel, edges as u32, ring_tag(number))
                .is_err()
            {
                socket.with_ring(&mut self.engine, |ring, fd| {
                    ring.leave(fd, "its epoll set is full")
                });
            }
        }
        if std::mem::replace(&mut self.rings.all[number].1, true) {
            return;
        }
        // A thread that is asleep on one of its sets has to arm it.
        (self.sets).wake_sleepers(socket.file_mut(), &mut self.engine.sleepers);
        if self.rings.hot.len() >= MOST_HOT {
            let oldest = (0..self.rings.hot.len()).min_by_key(|&it| self.rings.hot[it].1);
            self.cool(oldest.unwrap_or(0));
        }
        self.rings.hot.push((number, self.engine.now));
        self.note_followed();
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
        let has_news = (0..self.rings.hot.len())
            .rev()
            .any(|index| self.cool(index));
        self.note_followed();
        has_news
    }
}
