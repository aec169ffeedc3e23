//! The sockets that the kernel has for now, and the review that adopts them once it can.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::holders::Holders;
use super::{is_permitted, marks};
use crate::clock::{self, NEVER};
use crate::runtime::Runtime;
use crate::shared_count::SharedCount;
use crate::socket::{Origin, Role, Socket};
use crate::table::{self, Key, SocketKey};

/// Long enough for a child to reach its `exec`.
const FIRST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(40);
/// So many sockets take long to adopt, which leaves no time to wait for a review.
const CROWD: usize = 128;
/// Between a crowd's reviews, one witness is checked this often.
const GLANCE_INTERVAL: Duration = Duration::from_millis(4);
/// How long a socket that could not be adopted just then waits for each further try. A listener's
/// reads the kernel's whole table of connections with the lock held, so they must end.
const RETRY_PAUSES_MS: [u64; 6] = [40, 200, 750, 2000, 7000, 20_000];

/// [`Sharing::is_active`], for those who do not hold the lock.
static REVIEWING: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn is_reviewing() -> bool {
    REVIEWING.load(Relaxed)
}

pub(crate) struct Sharing {
    /// May name a socket twice, or one that is no longer shared.
    sockets: Vec<SocketKey>,
    /// Made with the first socket, by the process whose descendants may come to hold it.
    holders: Option<Holders>,
    pub(crate) next_review: Instant,
    /// Until then, a review is only a glance at one witness.
    next_full_review: Instant,
    interval: Duration,
    /// Sockets to be tried again: how many tries each has had, and when the next is due.
    retries: BTreeMap<SocketKey, (usize, Instant)>,
    /// Calls under way that make a process, which may not be there to be found yet.
    pub(crate) spawning: u32,
    /// Descriptors that file actions will give to a spawned program, by the actions' address.
    pub(super) offered: Vec<(usize, RawFd)>,
    /// The inodes of the sockets that the child of a `vfork` is about to `exec` with.
    pub(super) wanted_by_child: Vec<u64>,
    /// Until when frames for no socket of ours go to the kernel.
    pub(crate) strays_until: Option<Instant>,
    /// Until then too, flows are going to the kernel that conntrack does not know. A window probe
    /// or a straggler of our making would give one an entry, and so a way past the rules.
    pub(crate) is_quiet: bool,
    /// Counts whatever, in this process or its relatives, may have changed the options of a shared
    /// socket. While it stands still, adoption need not read them.
    changes: Option<SharedCount>,
    pub(crate) privileges_dropped: bool,
    /// Why nothing in this process may be accelerated any more.
    pub(crate) ruled_out: Option<Reason>,
}

impl Default for Sharing {
    fn default() -> Self {
        Self {
            sockets: Vec::new(),
            holders: None,
            next_review: NEVER,
            next_full_review: Instant::default(),
            interval: FIRST_INTERVAL,
            retries: BTreeMap::new(),
            spawning: 0,
            offered: Vec::new(),
            wanted_by_child: Vec::new(),
            strays_until: None,
            is_quiet: false,
            changes: None,
            privileges_dropped: false,
            ruled_out: None,
        }
    }
}

impl Sharing {
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.next_review != NEVER
    }

    pub(crate) fn postpone_review(&mut self, time: Duration) {
        self.next_review = self.next_review.max(clock::now() + time);
    }

    fn plan_review(&mut self) {
        self.next_review = match self.sockets.len() {
            0 => NEVER,
            1..CROWD => self.next_full_review,
            _ => self.next_full_review.min(clock::now() + GLANCE_INTERVAL),
        };
        REVIEWING.store(self.is_active(), Relaxed);
    }

    fn is_full_review_needed(&mut self) -> bool {
        clock::now() >= self.next_full_review || !self.holders.get_or_insert_default().recheck(1)
    }

    /// False once the socket has had all its tries.
    fn retry_later(&mut self, key: SocketKey) -> bool {
        let tries = self.retries.remove(&key).map_or(0, |(tries, _)| tries);
        let pause = RETRY_PAUSES_MS.get(tries);
        let due = pause.map(|&pause| clock::now() + Duration::from_millis(pause));
        self.retries.extend(due.map(|due| (key, (tries + 1, due))));
        due.is_some()
    }

    fn is_resting(&self, key: SocketKey) -> bool {
        let retry = self.retries.get(&key);
        retry.is_some_and(|&(_, due)| clock::now() < due)
    }

    /// For just before a shared socket's options change, or it passes out of our sight.
    pub(crate) fn note_change(&self) {
        if let Some(changes) = &self.changes {
            changes.get().fetch_add(1, Relaxed);
        }
    }

    fn count_of_changes(&self) -> Option<usize> {
        Some(self.changes.as_ref()?.get().load(Relaxed))
    }

    /// Whether a socket that became shared at this count still has the options that we know.
    pub(crate) fn is_untouched(&self, since: Option<usize>) -> bool {
        since.is_some() && since == self.count_of_changes()
    }

    pub(crate) fn note_socket(&mut self) {
        self.holders.get_or_insert_default();
    }

    /// In the child of a `fork`.
    pub(crate) fn forget_other_threads(&mut self) {
        self.spawning = 0;
        self.wanted_by_child.clear();
        (self.strays_until, self.is_quiet) = (None, false);
    }
}

impl Runtime {
    /// Gives the role that the socket had.
    pub(super) fn become_shared(&mut self, key: SocketKey) -> Role {
        let sharing = &mut self.sharing;
        sharing.sockets.push(key);
        sharing.retries.remove(&key);
        sharing.interval = FIRST_INTERVAL;
        sharing.next_full_review = clock::now() + FIRST_INTERVAL;
        sharing.plan_review();
        sharing.changes = sharing.changes.take().or_else(SharedCount::new);
        self.sockets[key].known_since = sharing.count_of_changes();
        self.set_role(key, Role::Shared)
    }

    /// Leaves a socket that the kernel has, with whatever options, to the next review.
    pub(crate) fn share_unknown(&mut self, key: SocketKey) {
        self.become_shared(key);
        self.sockets[key].known_since = None;
    }

    /// Follows a connection that has come by `channel`, if it can be ours once its sender closes it.
    pub(crate) fn add_received(&mut self, fd: RawFd, channel: RawFd) {
        if let Some((sender, accepted)) = marks::sender(fd, channel)
            && let Some(mut socket) = Socket::of_kernel(fd)
        {
            socket.accepted = accepted;
            socket.origin = Origin::Received;
            let key = self.add_socket(fd, socket);
            self.sharing
                .holders
                .get_or_insert_default()
                .add_partner(sender);
            self.share_unknown(key);
        }
    }

    /// As [`Runtime::review_if_due`], without waiting for a child that may be about to `exec`.
    pub(crate) fn review_now(&mut self) {
        if self.sharing.is_active() {
            self.sharing.next_full_review = clock::now();
            self.review();
        }
    }

    /// May end any socket that is not pinned, so the caller must hold no other key.
    #[inline]
    pub(crate) fn review_if_due(&mut self) {
        if self.sharing.is_active() && clock::now() >= self.sharing.next_review {
            self.review();
        }
    }

    #[cold]
    fn review(&mut self) {
        if self.sharing.is_full_review_needed() {
            self.review_in_full();
        }
        self.sharing.plan_review();
    }

    fn review_in_full(&mut self) {
        let keys = self.shared_sockets();
        if !is_permitted() {
            keys.into_iter()
                .for_each(|key| _ = self.leave_to_kernel(key, Reason::NotPermitted));
        } else if self.sharing.spawning == 0 {
            let alone = self.held_alone(keys);
            self.learn_fired_one_shots(&alone);
            for key in alone {
                // The first scan for inline calls may find that it was closed.
                if !self.sockets.contains(key) {
                    continue;
                }
                match self.adopt(key) {
                    Err(Reason::PortInUse | Reason::System(_, Errno::AGAIN | Errno::NOMEM))
                        if self.sharing.retry_later(key) => {}
                    Err(reason) => self.refuse_adoption(key, reason),
                    Ok(()) => {}
                }
            }
        }
        self.shared_sockets();
        let sharing = &mut self.sharing;
        sharing.interval = (sharing.interval * 2).min(LONGEST_INTERVAL);
        sharing.next_full_review = clock::now() + sharing.interval;
    }

    /// Drops the others from the list.
    fn shared_sockets(&mut self) -> Vec<SocketKey> {
        let mut keys = mem::take(&mut self.sharing.sockets);
        keys.sort_unstable();
        keys.dedup();
        keys.retain(|&key| {
            let socket = self.sockets.get(key);
            socket
                .is_some_and(|socket| matches!(socket.role, Role::Shared) && socket.file.fd() >= 0)
        });
        self.sharing.sockets.clone_from(&keys);
        keys
    }

    /// Listeners come last: one can be adopted only when the kernel has none of its connections.
    fn held_alone(&mut self, keys: Vec<SocketKey>) -> Vec<SocketKey> {
        let idle: Vec<RawFd> = (keys.into_iter())
            .filter(|&key| !self.sharing.is_resting(key))
            .map(|key| &self.sockets[key])
            .filter(|socket| socket.lent == 0 && !socket.has_leftovers())
            .map(|socket| socket.file.fd())
            .collect();
        let mut alone = self.sharing.holders.get_or_insert_default().alone(&idle);
        alone.sort_by_cached_key(|&fd| {
            kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN)
        });
        alone.into_iter().filter_map(table::socket).collect()
    }

    /// For the service thread, which has the descriptors that the child of a `vfork` has not.
    pub(crate) fn serve_child(&mut self) {
        let wanted: HashSet<u64> = self.sharing.wanted_by_child.iter().copied().collect();
        if !wanted.is_empty() {
            self.share_with_program(|fd| {
                kernel::socket_inode(fd).is_some_and(|inode| wanted.contains(&inode))
            });
            self.sharing.wanted_by_child.clear();
        }
    }

    /// A call on a shared socket is about to run in the kernel, which rules out adoption meanwhile.
    pub(crate) fn lend(&mut self, key: SocketKey) {
        self.sockets[key].lent += 1;
        self.pin(Key::Socket(key));
    }

    pub(crate) fn take_back(&mut self, key: SocketKey) {
        // A signal handler may have forked during the call, and the child has no loans.
        if let Some(socket) = self.sockets.get_mut(key).filter(|socket| socket.lent > 0) {
            socket.lent -= 1;
            self.unpin(Key::Socket(key));
        }
    }
}
