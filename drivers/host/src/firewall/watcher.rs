//! Reads the rules from each of their sources, and learns of their changes.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::Rules;
use super::cgroup::{Cgroup, Programs};
use super::legacy::{Legacy, Table};
use super::links::{self, Links, Watched};
use super::nftables::{self, Nftables};
use super::priority::PriorityMap;
use crate::netlink::{Message, Socket};

/// Reads one network namespace's rules, and tells when they have changed.
///
/// Linux looks for tcx programs in the caller's namespace, so call it from within its own.
#[derive(Debug)]
pub struct Watcher {
    nftables: Option<Nftables>,
    /// A table may be named like softnic's without being one.
    has_lookalike: Cell<bool>,
    /// `None` if it is for loopback, and may not read netfilter.
    legacy: Option<Legacy>,
    is_for_loopback: bool,
    /// As they were last read.
    legacy_tables: Result<Vec<Table>, Errno>,
    link_queries: Socket,
    link_notices: Socket,
    /// In order of index.
    links: Vec<Watched>,
    /// With its programs as they were last read.
    cgroup: Option<(Cgroup, Programs)>,
    /// With whether it was set when last read.
    priorities: Option<(PriorityMap, bool)>,
}

impl Watcher {
    /// Opens every descriptor that it will need, in the calling thread's network namespace.
    /// Every change from this moment on is reported. `EPERM` without `CAP_NET_ADMIN`.
    pub fn open() -> Result<Self, Errno> {
        Self::with(Nftables::open()?, Some(Legacy::open()?), false)
    }

    /// For packets through the loopback interface. Without `CAP_NET_ADMIN` it has only traffic control.
    pub fn open_for_loopback() -> Result<Self, Errno> {
        match Nftables::open().and_then(|it| Ok((it, Legacy::open()?))) {
            Ok((nftables, legacy)) => Self::with(nftables, Some(legacy), true),
            Err(Errno::PERM | Errno::ACCESS) => Self::with(None, None, true),
            Err(errno) => Err(errno),
        }
    }

    fn with(
        nftables: Option<Nftables>,
        legacy: Option<Legacy>,
        is_for_loopback: bool,
    ) -> Result<Self, Errno> {
        Ok(Self {
            nftables,
            has_lookalike: Cell::new(true),
            legacy,
            is_for_loopback,
            legacy_tables: Ok(Vec::new()),
            link_queries: Socket::open(None)?,
            link_notices: Socket::subscribed(links::GROUPS)?,
            links: Vec::new(),
            cgroup: Cgroup::open().map(|cgroup| (cgroup, Programs::default())),
            priorities: PriorityMap::open().map(|map| (map, false)),
        })
    }

    /// One of these is readable when [`Watcher::take_notices`] has something to report.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let nftables = self.nftables.iter().map(Nftables::notices);
        nftables.chain([&self.link_notices]).map(Socket::as_fd)
    }

    /// Whether the kernel has announced a change since the last call. If not, this makes one
    /// system call and does not allocate.
    pub fn take_notices(&self) -> bool {
        let rules = self.nftables.as_ref().map(Nftables::notices);
        let sockets = [&self.link_notices, rules.unwrap_or(&self.link_notices)];
        let mut entries = sockets.map(|socket| PollFd::new(socket, PollFlags::IN));
        if poll(&mut entries, Some(&Timespec::default())) == Ok(0) {
            return false;
        }
        let (mut has_lookalike, mut has_changed) = (self.has_lookalike.get(), false);
        let lost_rules = rules.is_some_and(|socket| {
            socket.read_notices(|it| has_changed |= nftables::is_relevant(it, &mut has_lookalike))
        });
        self.has_lookalike.set(has_lookalike);
        let of_link = |it: Message<'_>| has_changed |= links::is_relevant(it, &self.links);
        self.link_notices.read_notices(of_link) || lost_rules || has_changed
    }

    /// Whether the rules whose changes are not announced differ from those last read.
    pub fn has_unannounced_changes(&mut self) -> bool {
        self.read_legacy() != self.legacy_tables
            || self.links.iter_mut().any(Watched::tcx_has_changed)
            || self
                .cgroup
                .as_ref()
                .is_some_and(|(cgroup, last)| cgroup.programs() != *last)
            || (self.priorities.as_ref()).is_some_and(|(map, last)| map.is_set() != *last)
    }

    fn read_legacy(&mut self) -> Result<Vec<Table>, Errno> {
        self.legacy.as_mut().map_or(Ok(Vec::new()), Legacy::read)
    }

    /// The rules as they are now.
    ///
    /// - `E2BIG`: they exceed [`super::LARGEST_RULESET`].
    /// - `EAGAIN`: they kept changing, so try again later.
    pub fn read(&mut self) -> Result<Rules, Errno> {
        if let Some((cgroup, last)) = &mut self.cgroup {
            *last = cgroup.programs();
        }
        if let Some((map, last)) = &mut self.priorities {
            *last = map.is_set();
        }
        self.legacy_tables = self.read_legacy();
        let legacy_tables = self.legacy_tables.as_ref().map_err(|errno| *errno)?;
        self.has_lookalike.set(true);
        let nftables = self.nftables.as_ref().map(Nftables::read).transpose()?;
        let (mut ruleset, has_lookalike) = nftables.unwrap_or_default();
        self.has_lookalike.set(has_lookalike);
        for table in legacy_tables {
            table.add_to(&mut ruleset).ok_or(Errno::BADMSG)?;
        }
        let mut rules = Rules::new(ruleset);
        (rules.links, self.links) =
            Links::read(&self.link_queries, &rules.ruleset, self.is_for_loopback)?;
        rules.cgroup = self.cgroup.as_ref().map(|it| it.1).unwrap_or_default();
        rules.has_priority = self.priorities.as_ref().is_some_and(|it| it.1);
        Ok(rules)
    }
}
