//! Whether another process holds a socket or an epoll set. Linux keeps no count that we can read, so we look
//! through `/proc`. A wrong "alone" breaks a program and a wrong "shared" only costs speed, so
//! every doubt counts as a holder.

pub(crate) mod marks;
mod processes;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;

use processes::{Inode, Pid, Process};
use rustix::io::Errno;

/// Witnesses checked in one call. They take turns.
const RECHECKS: usize = 64;
/// How often a pass lists the processes before it gives up on seeing no new one.
const LISTINGS: usize = 8;
/// More numbers than Linux gives out in one clock tick, and fewer than it has.
const PIDS_IN_A_TICK: Pid = 10_000;

pub(crate) struct Holders {
    /// The process that made this value. Only it and its descendants inherit its sockets.
    /// Without one, any process may hold them.
    founder: Option<Process>,
    witnesses: BTreeMap<RawFd, Witness>,
    /// The socket whose witness was checked last.
    turn: RawFd,
    /// Processes known to be older than the founder.
    elders: BTreeSet<(Pid, Inode)>,
    /// Processes that have passed us a socket, and so count whatever their age.
    partners: BTreeSet<Pid>,
}

/// Why a socket counts as shared.
#[derive(Clone, Copy)]
enum Witness {
    Descriptor(Pid, RawFd),
    /// A process that could have inherited it, and that we may not inspect.
    Unreadable(Pid),
}

/// The sockets for which a search has found no holder yet.
type Wanted = BTreeMap<Inode, Vec<RawFd>>;

impl Default for Holders {
    fn default() -> Self {
        Self {
            founder: Process::current().ok(),
            ..Self::of_anyone()
        }
    }
}

impl Holders {
    /// For sockets that need not have been made by this process.
    pub(crate) fn of_anyone() -> Self {
        Self {
            founder: None,
            witnesses: BTreeMap::new(),
            turn: 0,
            elders: BTreeSet::new(),
            partners: BTreeSet::new(),
        }
    }

    pub(crate) fn add_partner(&mut self, partner: Pid) {
        if self.partners.insert(partner) {
            self.elders.retain(|&(pid, _)| pid != partner);
        }
    }

    /// Those of `sockets` that no other process holds.
    pub(crate) fn alone(&mut self, sockets: &[RawFd]) -> Vec<RawFd> {
        let mut sorted = sockets.to_vec();
        sorted.sort_unstable();
        self.witnesses
            .retain(|fd, _| sorted.binary_search(fd).is_ok());
        self.recheck(RECHECKS);
        let mut wanted = Wanted::new();
        for &fd in sorted.iter().filter(|fd| !self.witnesses.contains_key(fd)) {
            if let Some(inode) = processes::inode(fd) {
                wanted.entry(inode).or_default().push(fd);
            }
        }
        // Twice, since a process can move a socket to a number that a pass has left behind.
        match (0..2).try_for_each(|_| self.pass(&mut wanted)) {
            Ok(()) => wanted.into_values().flatten().collect(),
            Err(_) => Vec::new(),
        }
    }

    /// Says whether the next `count` witnesses still stand. If not, the others are doubted too,
    /// since an exit or an `exec` takes many at once.
    pub(crate) fn recheck(&mut self, count: usize) -> bool {
        let stand = self.next_witnesses_stand(count);
        if !stand {
            self.witnesses.clear();
        }
        stand
    }

    fn next_witnesses_stand(&mut self, count: usize) -> bool {
        let later = self.witnesses.range(self.turn + 1..);
        let earlier = self.witnesses.range(..=self.turn);
        let mut unreadable = None;
        later.chain(earlier).take(count).all(|(&fd, &witness)| {
            self.turn = fd;
            match witness {
                Witness::Descriptor(pid, theirs) => processes::socket_at(pid, theirs)
                    .filter(|&inode| Some(inode) == processes::inode(fd))
                    .is_some_and(|inode| processes::may_be_same(inode, fd, (pid, theirs))),
                Witness::Unreadable(pid) => {
                    unreadable.replace(pid) == Some(pid) || is_still_unreadable(pid)
                }
            }
        })
    }

    /// Goes on until a listing shows no new process, since a holder can fork and then close.
    fn pass(&mut self, wanted: &mut Wanted) -> Result<(), Errno> {
        if wanted.is_empty() {
            return Ok(());
        }
        let us = Process::current()?;
        // Under `hidepid` the list lacks the very processes that we may not inspect.
        Process::read(1)?;
        let mut seen = BTreeSet::new();
        for _ in 0..LISTINGS {
            let mut listed = processes::list()?;
            self.elders
                .retain(|elder| listed.binary_search(elder).is_ok());
            listed.retain(|entry| {
                entry.0 != us.pid && !self.elders.contains(entry) && seen.insert(entry.0)
            });
            if listed.is_empty() {
                return Ok(());
            }
            // Our own children are the likeliest holders, and the newest processes.
            for entry in listed.into_iter().rev() {
                self.inspect(entry, &us, wanted)?;
                if wanted.is_empty() {
                    return Ok(());
                }
            }
        }
        Err(Errno::AGAIN)
    }

    fn inspect(
        &mut self,
        entry: (Pid, Inode),
        us: &Process,
        wanted: &mut Wanted,
    ) -> Result<(), Errno> {
        let process = match Process::read(entry.0) {
            Err(Errno::NOENT | Errno::SRCH) => return Ok(()),
            process => process?,
        };
        if !self.is_young(&process) && !self.partners.contains(&process.pid) {
            self.elders.insert(entry);
            return Ok(());
        } else if process.inert {
            return Ok(());
        }
        let listed = process.sockets(|thread, theirs, inode| {
            let (ours, others): (Vec<_>, Vec<_>) = (wanted.remove(&inode).into_iter().flatten())
                .partition(|&fd| processes::may_be_same(inode, fd, (thread, theirs)));
            wanted.extend((!others.is_empty()).then_some((inode, others)));
            let witness = Witness::Descriptor(thread, theirs);
            self.witnesses
                .extend(ours.into_iter().map(|fd| (fd, witness)));
        });
        match listed {
            Err(Errno::ACCESS | Errno::PERM)
                if self.partners.contains(&process.pid)
                    || self.may_have_inherited(&process, us) =>
            {
                let ours = std::mem::take(wanted).into_values().flatten();
                let witness = Witness::Unreadable(process.pid);
                self.witnesses.extend(ours.map(|fd| (fd, witness)));
                Ok(())
            }
            Err(Errno::ACCESS | Errno::PERM | Errno::NOENT | Errno::SRCH) => Ok(()),
            other => other,
        }
    }

    /// Within one clock tick the numbers tell the order, unless they have wrapped.
    fn is_young(&self, process: &Process) -> bool {
        self.founder.is_none_or(|founder| {
            let just_before = founder.pid.saturating_sub(PIDS_IN_A_TICK)..founder.pid;
            process.start > founder.start
                || (process.start == founder.start && !just_before.contains(&process.pid))
        })
    }

    /// A relative may have. So may an orphan, whose descent is lost: we suspect those in our
    /// network namespace whose user is ours, or one that root could have become.
    fn may_have_inherited(&self, process: &Process, us: &Process) -> bool {
        // Without a founder, all processes are related.
        let ours = self
            .founder
            .map(|_| self.young_line(us))
            .unwrap_or_default();
        if self
            .young_line(process)
            .iter()
            .any(|pid| ours.contains(pid))
        {
            return true;
        }
        let differ = |theirs: Option<u64>, ours: Option<u64>| {
            theirs
                .zip(ours)
                .is_some_and(|(theirs, ours)| theirs != ours)
        };
        let user = |process: &Process| process.user().map(u64::from);
        !differ(process.network(), us.network())
            && !differ(user(process), user(us).filter(|&user| user != 0))
    }

    /// A process and its ancestors, as far back as the founder's time.
    fn young_line(&self, process: &Process) -> Vec<Pid> {
        std::iter::successors(Some(*process), |child| Process::read(child.parent).ok())
            .take_while(|process| self.is_young(process))
            .take(PIDS_IN_A_TICK as usize)
            .map(|process| process.pid)
            .collect()
    }
}

fn is_still_unreadable(pid: Pid) -> bool {
    Process::read(pid).is_ok_and(|process| !process.inert && process.sockets(|_, _, _| {}).is_err())
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command};
    use std::time::{Duration, Instant};

    use rustix::thread;

    use super::*;

    fn socket() -> OwnedFd {
        UdpSocket::bind("127.0.0.1:0").unwrap().into()
    }

    fn hold(socket: &OwnedFd) -> Child {
        let copy = socket.try_clone().unwrap();
        Command::new("sleep").arg("60").stdin(copy).spawn().unwrap()
    }

    /// Other tests' children hold every socket until they `exec`.
    fn wait_until_alone(holders: &mut Holders, sockets: &[RawFd], expected: &[RawFd]) {
        let deadline = Instant::now() + Duration::from_secs(20);
        loop {
            let mut alone = holders.alone(sockets);
            alone.sort_unstable();
            assert!(alone.iter().all(|fd| expected.contains(fd)), "{alone:?}");
            if alone.len() == expected.len() {
                return;
            }
            assert!(Instant::now() < deadline, "only {alone:?} are alone");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn a_socket_is_shared_until_its_other_holder_is_a_zombie() {
        let (shared, own) = (socket(), socket());
        let both = [shared.as_raw_fd(), own.as_raw_fd()];
        let (mut holders, mut child) = (Holders::default(), hold(&shared));
        for _ in 0..3 {
            wait_until_alone(&mut holders, &both, &both[1..]);
        }
        child.kill().unwrap();
        wait_until_alone(&mut holders, &both, &both);
        child.wait().unwrap();
    }

    #[test]
    fn a_second_holder_replaces_a_witness_that_has_gone() {
        let (shared, mut holders) = (socket(), Holders::default());
        let fds = [shared.as_raw_fd()];
        let mut first = hold(&shared);
        assert_eq!(holders.alone(&fds), [0; 0]);
        let mut second = hold(&shared);
        first.kill().unwrap();
        first.wait().unwrap();
        assert_eq!(holders.alone(&fds), [0; 0]);
        second.kill().unwrap();
        second.wait().unwrap();
        wait_until_alone(&mut holders, &fds, &fds);
    }

    #[test]
    fn one_witness_shows_that_a_holder_has_gone() {
        let (shared, mut holders) = (socket(), Holders::default());
        let mut child = hold(&shared);
        // Other tests' children are witnesses too, until they `exec`.
        let is_ours = |witness: &Witness| matches!(witness, Witness::Descriptor(pid, 0) if *pid == child.id());
        while !holders.witnesses.values().any(is_ours) {
            holders.witnesses.clear();
            assert_eq!(holders.alone(&[shared.as_raw_fd()]), [0; 0]);
        }
        assert!(holders.recheck(1));
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(!holders.recheck(1));
    }

    #[test]
    fn a_child_that_we_may_not_inspect_counts_as_a_holder() {
        let (own, mut holders) = (socket(), Holders::default());
        let fds = [own.as_raw_fd()];
        let mut child = Command::new("sleep").arg("60").uid(65534).spawn().unwrap();
        wait_until_alone(&mut holders, &fds, &fds);
        let all = thread::capabilities(None).unwrap();
        let effective = thread::CapabilitySet::empty();
        thread::set_capabilities(None, thread::CapabilitySets { effective, ..all }).unwrap();
        let while_blind = [holders.alone(&fds), holders.alone(&fds)].concat();
        thread::set_capabilities(None, all).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(while_blind, [0; 0]);
        wait_until_alone(&mut holders, &fds, &fds);
    }
}
