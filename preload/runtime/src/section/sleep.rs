//! One sleep in the kernel, on the call's kernel descriptors, and on a bell and the queues of each
//! of its shards.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use libc::pollfd;
use rustix::io::Errno;
use sidewire_engine::{Sleeper, clock, service};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use super::Section;
use super::wait::{Wait, Watch};
use crate::file::epoll::ShardSet;
use crate::outcome::Outcome;
use crate::socket::Blocking;
use crate::{process, shard, watch};

/// A thread that is woken this often in a row for another's traffic stops watching the queues.
const MOST_FUTILE_SLEEPS: u32 = 4;
/// How often a thread looks up when something that it waits for cannot wake it.
const NAP: Duration = Duration::from_millis(1);

/// What is gathered from the shards.
struct Plan {
    list: Vec<pollfd>,
    until: Instant,
    is_restless: bool,
    /// Something has happened meanwhile, so the thread stays awake.
    is_void: bool,
    /// The places in the list that are a ring's.
    rings: Vec<(usize, sidewire_engine::SocketKey)>,
}

/// A thread's place on one shard.
struct Visit {
    number: usize,
    sleeper: Sleeper,
    /// The places in the list of the call's kernel descriptors.
    kernels: std::ops::Range<usize>,
    /// The place of its bell, once it has fallen asleep.
    bell: Option<usize>,
    drives: u64,
}

impl Section {
    /// Sleeps once. Gives the call's result if that has come first, or else says whether one of the
    /// kernel's descriptors may be ready.
    #[cold]
    pub(super) fn sleep<W: Wait>(
        &mut self,
        wait: &mut W,
        (deadline, blocking): (Instant, Blocking),
        futile_sleeps: &mut u32,
    ) -> Outcome<Result<W::Output, bool>> {
        let counts = (service::recalls(), process::moves());
        let shards = wait.rejoin(self);
        let (start, has_others) = (self.number(), watch::has(watch::FOLLOW));
        let mut plan = Plan {
            list: self.take_list(),
            until: deadline,
            is_restless: false,
            is_void: false,
            rings: Vec::new(),
        };
        let would_watch = *futile_sleeps < MOST_FUTILE_SLEEPS;
        // Only a call that spans shards allocates.
        let others = shards.iter().filter(|&it| it != start);
        let first = self.lie_down(wait, &mut plan, would_watch, true);
        let visit = |number| {
            self.switch(number);
            self.lie_down(wait, &mut plan, would_watch, false)
        };
        let rest: Vec<Visit> = others.map(visit).collect();
        // An event may have come to a shard after the last look, and before its bell was there.
        let early = if has_others {
            wait.attempt(self, false)
        } else {
            Ok(None)
        };
        plan.is_void |= !matches!(early, Ok(None)) || self.engine.needs_attention();
        plan.is_void |= process::moves() != counts.1;
        let bell = first.bell.map_or(-1, |it| plan.list[it].fd);
        let woken = self.poll_unlocked(&mut plan, shards.with(start, true), bell, counts.0);
        let mut is_kernel_ready = plan.is_restless;
        for visit in rest.into_iter().chain([first]) {
            self.switch(visit.number);
            is_kernel_ready |= plan.list[visit.kernels.clone()]
                .iter()
                .any(|it| it.revents != 0);
            let heard = visit.bell.is_some_and(|it| plan.list[it].revents != 0);
            self.engine.sleepers.wake_up(&visit.sleeper, heard);
            self.engine.sleepers.leave(visit.sleeper);
            for &(place, key) in plan.rings.iter().filter(|it| visit.kernels.contains(&it.0)) {
                if let ready @ 1.. = plan.list[place].revents as u16 {
                    self.hear_ring(key, ready.into());
                }
            }
            if !plan.is_void {
                *futile_sleeps =
                    (*futile_sleeps + 1) * u32::from(self.engine.drives() != visit.drives);
            }
        }
        self.return_list(plan.list);
        self.engine.now = clock::now();
        match (early?, woken) {
            (Some(done), _) => Ok(Ok(done)),
            // A handler that is not wrapped, such as the C library's own, has run.
            (_, Err(Errno::INTR))
                if !blocking.is_transfer() && self.thread().interruption().is_none() =>
            {
                Err(Errno::INTR.into())
            }
            (_, Ok(_) | Err(Errno::INTR)) => Ok(Err(is_kernel_ready)),
            (_, Err(errno)) => Err(errno.into()),
        }
    }

    /// Adds this shard to the plan. From then on, whatever wakes the call there rings a bell.
    fn lie_down(
        &mut self,
        wait: &mut impl Wait,
        plan: &mut Plan,
        would_watch: bool,
        is_first: bool,
    ) -> Visit {
        let would_watch = would_watch || self.is_lent();
        let (sleeper, start) = (self.engine.sleepers.enter(would_watch), plan.list.len());
        let mut watch = Watch {
            sleeper: &sleeper,
            list: &mut plan.list,
            is_first,
            is_restless: false,
            has_news: false,
            rings: &mut plan.rings,
        };
        wait.watch(self, &mut watch);
        plan.is_restless |= watch.is_restless;
        plan.is_void |= watch.has_news;
        let (kernels, wake_ups) = (start..plan.list.len(), self.engine.sleepers.wake_ups());
        if sleeper.is_watcher() {
            self.engine.links.arm(&mut plan.list);
            self.drive();
            plan.until = plan.until.min(self.engine.deadline());
        } else if !self.engine.links.is_empty() {
            self.engine.rely_on_service();
        }
        if self.is_home() {
            plan.until = plan
                .until
                .min(self.process_as_it_is().next_review_in_a_call());
        }
        plan.is_void |= self.engine.sleepers.wake_ups() != wake_ups;
        let bell = self.engine.sleepers.fall_asleep(&sleeper);
        plan.list.extend(bell);
        if bell.is_none() || plan.is_restless {
            plan.until = plan.until.min(self.engine.now + NAP);
        }
        let (bell, drives) = (bell.map(|_| plan.list.len() - 1), self.engine.drives());
        Visit {
            number: self.number(),
            sleeper,
            kernels,
            bell,
            drives,
        }
    }

    /// A signal rings `bell`. `recalls` is from before the list was begun.
    fn poll_unlocked(
        &mut self,
        plan: &mut Plan,
        shards: ShardSet,
        bell: i32,
        recalls: u64,
    ) -> Result<usize, Errno> {
        let thread = self.thread();
        self.engine.publish_deadline();
        shards
            .iter()
            .for_each(|it| shard::activity(it).begin_poll());
        let end = || {
            thread.set_bell(-1);
            shards.iter().for_each(|it| shard::activity(it).end_poll());
        };
        plan.is_void |= service::recalls() != recalls;
        if plan.is_void {
            return (end(), Ok(0)).1;
        }
        thread.set_bell(bell);
        compiler_fence(SeqCst);
        let until = thread
            .interruption()
            .map_or(plan.until, |_| Instant::default());
        self.unlocked_as_it_is(|| {
            let timeout =
                (until != clock::NEVER).then(|| until.saturating_duration_since(clock::now()));
            (kernel::poll(&mut plan.list, timeout), end()).0
        })
    }
}
