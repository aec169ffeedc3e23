//! The sockets that the kernel has for now, and the review that adopts them once it can.

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::SocketKey;
use sidewire_engine::clock::{self, NEVER};
use sidewire_stack::Instant;

use crate::holders::Holders;
use crate::shared_count::SharedCount;
use crate::watch;

/// Long enough for a child to reach its `exec`.
const FIRST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(40);
/// This many shared sockets take so long to adopt that a holder's exit must be noticed early.
const CROWD: usize = 128;
/// Between a crowd's reviews, one witness is checked this often.
const GLANCE_INTERVAL: Duration = Duration::from_millis(4);
/// The pause before each further try at adoption. They are few, since a try for a listener reads
/// the kernel's whole table of connections with the lock held.
const RETRY_PAUSES_MS: [u64; 6] = [40, 200, 750, 2000, 7000, 20_000];

pub(crate) struct Sharing {
    /// May name a socket twice, or one that is no longer shared.
    sockets: Vec<SocketKey>,
    /// Made with the first socket, by the process whose descendants may come to hold it.
    holders: Option<Holders>,
    next_review: Instant,
    /// Until then, a review is only a glance at one witness.
    next_full_review: Instant,
    interval: Duration,
    /// Sockets to be tried again: how many tries each has had, and when the next is due.
    retries: BTreeMap<SocketKey, (usize, Instant)>,
    /// Calls under way that make a process, which may not be there to be found yet.
    spawning: u32,
    /// Descriptors that file actions will give to a spawned program, by the actions' address.
    offered: Vec<(usize, RawFd)>,
    /// The inodes of the sockets that the child of a `vfork` is about to `exec` with.
    wanted_by_child: Vec<u64>,
    /// Counts whatever, in this process or its relatives, may have changed the options of a shared
    /// socket. While it stands still, adoption need not read them.
    changes: Option<SharedCount>,
    /// The ports on which the program forks for each connection that it accepts.
    forking_ports: Vec<u16>,
    /// Why nothing in this process may be accelerated any more.
    ruled_out: Option<Reason>,
    /// A socket has been refused because the first scan for inline calls is yet to be made.
    wants_scan: bool,
    /// The program has given up what acceleration takes, and the service thread has yet to follow.
    is_losing_privileges: bool,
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
            changes: None,
            forking_ports: Vec::new(),
            ruled_out: None,
            wants_scan: false,
            is_losing_privileges: false,
        }
    }
}

impl Sharing {
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.next_review != NEVER
    }

    pub(crate) fn plan_review(&mut self) {
        self.next_review = match self.sockets.len() {
            0 => NEVER,
            1..CROWD => self.next_full_review,
            _ => self.next_full_review.min(clock::now() + GLANCE_INTERVAL),
        };
        watch::set(watch::REVIEW, self.is_active());
    }

    pub(crate) fn is_full_review_needed(&mut self) -> bool {
        clock::now() >= self.next_full_review || !self.holders.get_or_insert_default().recheck(1)
    }

    /// False once the socket has had all its tries.
    pub(crate) fn retry_later(&mut self, key: SocketKey) -> bool {
        let tries = self.retries.remove(&key).map_or(0, |(tries, _)| tries);
        let pause = RETRY_PAUSES_MS.get(tries);
        let due = pause.map(|&pause| clock::now() + Duration::from_millis(pause));
        self.retries.extend(due.map(|due| (key, (tries + 1, due))));
        due.is_some()
    }

    /// Leaves the socket out of reviews for that long.
    pub(crate) fn rest(&mut self, key: SocketKey, time: Duration) {
        self.retries.insert(key, (0, clock::now() + time));
    }

    pub(crate) fn is_resting(&self, key: SocketKey) -> bool {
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

    pub(crate) fn holders(&mut self) -> &mut Holders {
        self.holders.get_or_insert_default()
    }

    /// For a socket that has just become shared. Gives the count of changes.
    pub(crate) fn add(&mut self, key: SocketKey) -> Option<usize> {
        self.sockets.push(key);
        self.retries.remove(&key);
        self.interval = FIRST_INTERVAL;
        self.next_full_review = clock::now() + FIRST_INTERVAL;
        self.plan_review();
        self.changes = self.changes.take().or_else(SharedCount::new);
        self.count_of_changes()
    }

    /// Gives the sockets that are still shared, and drops the others from the list.
    pub(crate) fn sockets_that(
        &mut self,
        are_shared: impl Fn(SocketKey) -> bool,
    ) -> Vec<SocketKey> {
        self.sockets.sort_unstable();
        self.sockets.dedup();
        self.sockets.retain(|&key| are_shared(key));
        self.retries.retain(|&key, _| are_shared(key));
        self.sockets.clone()
    }

    pub(crate) fn next_review(&self) -> Instant {
        self.next_review
    }

    pub(crate) fn hasten_full_review(&mut self) {
        self.next_full_review = clock::now();
    }

    pub(crate) fn note_full_review(&mut self) {
        self.interval = (self.interval * 2).min(LONGEST_INTERVAL);
        self.next_full_review = clock::now() + self.interval;
    }

    pub(crate) fn is_spawning(&self) -> bool {
        self.spawning > 0
    }

    pub(crate) fn begin_spawning(&mut self) {
        self.spawning += 1;
    }

    pub(crate) fn end_spawning(&mut self) {
        self.spawning = self.spawning.saturating_sub(1);
    }

    pub(crate) fn offered(&mut self) -> &mut Vec<(usize, RawFd)> {
        &mut self.offered
    }

    pub(crate) fn wanted_by_child(&mut self) -> &mut Vec<u64> {
        &mut self.wanted_by_child
    }

    pub(crate) fn note_forking_port(&mut self, port: u16) {
        if !self.is_forking_port(port) {
            self.forking_ports.push(port);
        }
    }

    pub(crate) fn is_forking_port(&self, port: u16) -> bool {
        self.forking_ports.contains(&port)
    }

    pub(crate) fn ruled_out(&self) -> Option<&Reason> {
        self.ruled_out.as_ref()
    }

    pub(crate) fn rule_out(&mut self, reason: Reason) {
        self.ruled_out.get_or_insert(reason);
    }

    pub(crate) fn set_losing_privileges(&mut self, is_losing: bool) {
        self.is_losing_privileges = is_losing;
    }

    /// Fails if the process is ruled out, is losing privileges, or has yet to make its first scan.
    pub(crate) fn check(&mut self, has_scanned: bool) -> Result<(), Reason> {
        self.wants_scan = !has_scanned && self.ruled_out.is_none();
        match &self.ruled_out {
            _ if self.is_losing_privileges => Err(Reason::NotPermitted),
            Some(reason) => Err(reason.clone()),
            None if self.wants_scan => Err(Reason::Unused),
            None => Ok(()),
        }
    }

    pub(crate) fn take_wish_to_scan(&mut self) -> bool {
        std::mem::take(&mut self.wants_scan)
    }

    /// In the child of a `fork`.
    pub(crate) fn forget_parent(&mut self) {
        self.sockets.clear();
        self.retries.clear();
        self.plan_review();
        (self.spawning, self.is_losing_privileges) = (0, false);
        self.wanted_by_child.clear();
    }
}

/// Why a connection could not be handed back, and the fix.
pub(crate) struct Impossible(pub(crate) Errno);

impl fmt::Display for Impossible {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Errno::PERM => formatter.write_str(
                "moving a connection to the kernel needs CAP_NET_ADMIN; \
                 grant it, and use --keep-caps if the program drops root",
            ),
            errno => write!(
                formatter,
                "the kernel would not take the connection ({errno}); run this program without sidewire"
            ),
        }
    }
}
