//! Which UDP sockets are *mixed*: their kernel half has lately had datagrams too, so the halves
//! have to be merged by time of arrival. Frames are stamped while there is any such socket.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::pollfd;
use sidewire_stack::{Instant, Stamp};
use slotmap::SecondaryMap;

use super::Engine;
use crate::clock::NEVER;
use crate::doorbell::Doorbell;
use crate::keys::SocketKey;
use crate::lookout::Lookout;
use crate::service;

/// Answering the doorbell costs more than a look, so a socket stays mixed at least this long.
const STILL_MIXED: Duration = Duration::from_millis(1);
/// How often the service thread looks for mixed sockets that the program has left alone.
const REVIEW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Merging {
    doorbell: Doorbell,
    lookout: Lookout,
    /// The sockets whose kernel halves are watched, and when each was last found mixed.
    sockets: SecondaryMap<SocketKey, Option<Instant>>,
    /// The number by which each was added to the lookout.
    descriptors: SecondaryMap<SocketKey, RawFd>,
    /// Set while some socket may be mixed.
    review_at: Option<Instant>,
}

impl Merging {
    #[inline]
    pub(super) fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }
}

impl Engine {
    /// Starts watching the kernel half `fd` of a UDP socket.
    pub fn watch_kernel_half(&mut self, key: SocketKey, fd: RawFd) {
        self.merging.sockets.insert(key, None);
        self.merging.descriptors.insert(key, fd);
        // The kernel tells the later watcher first, so the doorbell has rung when the lookout wakes.
        self.add_to_lookout(fd);
        self.merging.doorbell.open();
        if !self.merging.doorbell.watch(fd, key) {
            self.mix(key);
        }
    }

    /// `fd` is -1 if it is closed.
    pub fn forget_kernel_half(&mut self, key: SocketKey, fd: RawFd) {
        self.merging.sockets.remove(key);
        if self.merging.descriptors.remove(key).is_some()
            && fd >= 0
            && self.merging.lookout.remove(fd)
        {
            let others: Vec<RawFd> = self.merging.descriptors.values().copied().collect();
            others.into_iter().for_each(|fd| self.add_to_lookout(fd));
            service::nudge();
        }
    }

    /// For a socket that the kernel now knows by another number.
    pub fn renumber_kernel_half(&mut self, key: SocketKey, fd: RawFd) {
        self.merging
            .descriptors
            .get_mut(key)
            .into_iter()
            .for_each(|it| *it = fd);
    }

    fn add_to_lookout(&mut self, fd: RawFd) {
        if self.merging.lookout.add(fd) {
            service::nudge();
        }
    }

    /// For the service thread: lists the lookout, which tells it when to look at the queues.
    pub fn arm_lookout(&self, list: &mut Vec<pollfd>) {
        if self.links.has_untimed_links() {
            self.merging.lookout.arm(list);
        }
    }

    /// Whether some kernel half has got a datagram since the last turn.
    #[inline(always)]
    pub fn is_doorbell_ringing(&self) -> bool {
        self.merging.doorbell.is_ringing()
    }

    #[cold]
    pub(super) fn answer_doorbell(&mut self) {
        self.merging.doorbell.silence();
        self.stamp_for_merging();
        // A socket is then known to be mixed before any frame of this turn is read.
        self.take_frames();
        let callers = self.merging.doorbell.take_callers();
        for key in callers.unwrap_or_else(|| self.merging.sockets.keys().collect()) {
            self.mix(key);
        }
    }

    pub(super) fn stamp_for_merging(&mut self) {
        self.links.start_stamping_for_merging();
        if self.merging.review_at.is_none() {
            self.merging.review_at = Some(self.now + REVIEW);
            service::nudge();
        }
    }

    #[inline(always)]
    pub fn is_mixed(&self, key: SocketKey) -> bool {
        self.merging.review_at.is_some() && matches!(self.merging.sockets.get(key), Some(Some(_)))
    }

    pub fn mix(&mut self, key: SocketKey) {
        if let Some(last_mixed) = self.merging.sockets.get_mut(key) {
            *last_mixed = Some(self.now);
            self.stamp_for_merging();
        }
    }

    /// For a socket whose kernel half `fd` is empty. Says whether it has just ceased to be mixed.
    pub fn unmix(&mut self, key: SocketKey, fd: RawFd) -> bool {
        let (doorbell, now) = (&self.merging.doorbell, self.now);
        let is_over = |last: &mut Instant| now > *last + STILL_MIXED && doorbell.watch(fd, key);
        (self.merging.sockets.get_mut(key)).is_some_and(|it| it.take_if(is_over).is_some())
    }

    /// Shows `review` each mixed socket if that is due, and stops stamping once there is none. Says
    /// when to come again.
    pub fn review_mixed(&mut self, mut review: impl FnMut(&mut Self, SocketKey)) -> Instant {
        if self.merging.review_at.is_some_and(|it| it <= self.now) {
            let mixed = |it: &Self| -> Vec<SocketKey> {
                let sockets = it.merging.sockets.iter();
                sockets
                    .filter_map(|(key, last)| last.and(Some(key)))
                    .collect()
            };
            mixed(self).into_iter().for_each(|key| review(self, key));
            self.merging.review_at = (!mixed(self).is_empty()).then(|| self.now + REVIEW);
            if self.merging.review_at.is_none() && self.links.stop_stamping_for_merging() {
                self.stack.stamp_arrivals(Stamp::default());
            }
        }
        self.merging.review_at.unwrap_or(NEVER)
    }

    /// For a process that shares our memory and will outlive us. The doorbell's ring will not.
    pub fn abandon_doorbell(&mut self) {
        std::mem::forget(std::mem::take(&mut self.merging.doorbell));
    }
}
