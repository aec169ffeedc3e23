//! What sockets and epoll sets have in common: descriptors that share them, calls that keep them
//! alive, and others who wait on them.

pub(crate) mod epoll;

use std::mem;
use std::os::fd::RawFd;

use sidewire_engine::Sleeper;

use crate::table::{self, Key, SetKey};

/// So many calls in a row by one thread make a file follow it. Each attempt doubles that.
const FIRST_STREAK: u32 = 256;
const MOST_DOUBLINGS: u8 = 10;

#[derive(Default)]
pub(crate) struct File {
    descriptors: Vec<RawFd>,
    /// Calls in progress. As on Linux, they keep it open after its last `close`.
    pins: u32,
    /// The sleepers to ring at the next wake-up.
    sleepers: u64,
    memberships: Vec<epoll::Membership>,
    /// The kernel's half was ready when last seen, so it is worth asking.
    kernel_ready: bool,
    /// The thread that has used it last, and how many times in a row.
    user: u32,
    streak: u32,
    doublings: u8,
}

impl File {
    /// Whether a new program would inherit it.
    pub(crate) fn survives_exec(&self) -> bool {
        (self.descriptors.iter()).any(|&fd| sidewire_sys::kernel::survives_exec(fd))
    }

    /// A number by which the kernel knows it, or -1 after its last `close`.
    #[inline]
    pub(crate) fn fd(&self) -> RawFd {
        self.descriptors.first().copied().unwrap_or(-1)
    }

    pub(crate) fn descriptors(&self) -> &[RawFd] {
        &self.descriptors
    }

    /// `fd` must refer to nothing.
    pub(crate) fn attach(&mut self, fd: RawFd, key: Key) {
        self.descriptors.push(fd);
        table::set(fd, key, table::HOME);
    }

    pub(crate) fn detach(&mut self, fd: RawFd) {
        self.descriptors.retain(|&other| other != fd);
        table::clear(fd);
    }

    pub(crate) fn detach_all(&mut self) {
        self.descriptors.drain(..).for_each(table::clear);
    }

    /// Sends later calls to that shard.
    pub(crate) fn direct_calls_to(&self, key: Key, shard: usize) {
        (self.descriptors.iter()).for_each(|&fd| table::set(fd, key, shard));
    }

    #[inline]
    pub(crate) fn pin(&mut self) {
        self.pins += 1;
    }

    #[inline]
    pub(crate) fn unpin(&mut self) {
        self.pins -= 1;
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.pins > 0
    }

    pub(crate) fn add_sleeper(&mut self, sleeper: &Sleeper) {
        self.sleepers |= sleeper.bit();
    }

    #[inline]
    pub(crate) fn has_sleepers(&self) -> bool {
        self.sleepers != 0
    }

    #[inline]
    pub(crate) fn may_be_ready_in_kernel(&self) -> bool {
        self.kernel_ready
    }

    #[inline]
    pub(crate) fn take_sleepers(&mut self) -> u64 {
        mem::take(&mut self.sleepers)
    }

    #[inline]
    pub(crate) fn is_in_a_set(&self) -> bool {
        !self.memberships.is_empty()
    }

    pub(crate) fn sets(&self) -> Vec<SetKey> {
        self.sets_among(|_| true)
    }

    pub(crate) fn sets_among(&self, is_wanted: impl Fn(SetKey) -> bool) -> Vec<SetKey> {
        let all = self.memberships.iter().map(|it| it.set());
        all.filter(|&it| is_wanted(it)).collect()
    }

    #[inline]
    pub(crate) fn note_kernel_readiness(&mut self, ready: u32) {
        self.kernel_ready |= ready & crate::events::INCOMING != 0;
    }

    pub(crate) fn forget_kernel_readiness(&mut self) {
        self.kernel_ready = false;
    }

    /// The poll events of the kernel's half, which is asked only if it has told of any.
    #[inline]
    pub(crate) fn kernel_readiness(&mut self) -> u32 {
        if !mem::take(&mut self.kernel_ready) {
            return 0;
        }
        let incoming = crate::events::INCOMING;
        let ready = sidewire_sys::kernel::readiness(self.fd(), incoming as i16) as u32;
        self.note_kernel_readiness(ready);
        ready & incoming
    }

    /// Counts a call by `thread`, and says whether that has now kept using the file.
    #[inline]
    pub(crate) fn note_use(&mut self, thread: u32) -> bool {
        let is_same = mem::replace(&mut self.user, thread) == thread;
        self.streak = if is_same {
            self.streak.saturating_add(1)
        } else {
            1
        };
        self.streak >= FIRST_STREAK << self.doublings || crate::faults::moves_are_eager()
    }

    /// Whether the last call was another's than `thread`'s.
    pub(crate) fn is_used_by_other_than(&self, thread: u32) -> bool {
        self.user != 0 && self.user != thread
    }

    pub(crate) fn has_been_moved(&self) -> bool {
        self.doublings > 0
    }

    /// For an attempt to move it. Doubling makes two threads that take turns move it ever less often.
    pub(crate) fn start_new_streak(&mut self, is_longer: bool) {
        self.streak = 0;
        self.doublings = (self.doublings + u8::from(is_longer)).min(MOST_DOUBLINGS);
    }
}
