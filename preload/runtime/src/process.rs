//! The process: the home shard, and all else that the home lock guards. Every socket is made, changes
//! hands and ends at home, so work that is beyond an engine brings the socket here first.

mod adoption;
mod audit;
mod borrowers;
mod catching_up;
mod deadlines;
mod exit;
mod faults;
mod files;
mod first_device;
mod frozen;
mod hand_back;
mod leaving;
mod listeners;
mod local;
mod moving;
mod owners;
mod review;
mod shared_sets;
mod uring;

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::{Engine, Holder, Links, News, SocketKey, service};
use sidewire_network::{Hooks, Network, Place};
use sidewire_stack::{Config, Instant, Stack};
use sidewire_sys::kernel;
use slotmap::SlotMap;

use crate::borrowing::borrowers::Borrowers;
use crate::outcome::{Outcome, Stop};
use crate::shard::{self, Home, Shard};
use crate::sharing::Sharing;
use crate::socket::{FrozenSockets, Manager, Refusal};
use crate::table::{HOME, Key, SetKey};

pub(crate) use audit::{GENTLE, Rejected};
pub(crate) use moving::moves;

/// It dereferences to its home shard.
pub(crate) struct Process {
    home: Home,
    network: Network,
    sharing: Sharing,
    frozen: FrozenSockets,
    rings: uring::Rings,
    others: moving::Others,
    /// Every socket, on whichever shard.
    socket_keys: SlotMap<SocketKey, ()>,
    set_keys: SlotMap<SetKey, ()>,
    borrowers: Borrowers,
    owners: owners::Owners,
    shared_sets: shared_sets::SharedSets,
    spares: hand_back::Spares,
    unanswered: deadlines::Unanswered,
    first_device: first_device::FirstDevice,
    locals: local::Locals,
}

fn idle_engine() -> Engine {
    let stack = Stack::new(Config::default(), clock::now());
    Engine::new(stack, Links::default(), shard::activity(HOME))
}

impl Process {
    /// # Safety
    /// There is only one, and only a section at home uses it.
    #[cold]
    pub(crate) unsafe fn new(hooks: Hooks) -> Self {
        Self {
            // SAFETY: such a section holds the home lock, and has waited for any loan.
            home: unsafe { Home::install(Shard::new(HOME, idle_engine())) },
            network: Network::new(hooks),
            sharing: Sharing::default(),
            unanswered: Default::default(),
            first_device: Default::default(),
            locals: Default::default(),
            frozen: FrozenSockets::default(),
            rings: uring::Rings::default(),
            others: moving::Others::default(),
            socket_keys: SlotMap::with_key(),
            set_keys: SlotMap::with_key(),
            borrowers: Borrowers::default(),
            owners: owners::Owners::default(),
            shared_sets: Default::default(),
            spares: Default::default(),
        }
    }

    pub(crate) fn network(&mut self) -> (&mut Network, &mut Engine) {
        (&mut self.network, &mut self.home.engine)
    }

    /// For work on the network that may lend the home shard. Others are kept off `subject`.
    pub(crate) fn slowly<T>(
        &mut self,
        subject: Option<SocketKey>,
        work: impl FnOnce(&mut Network, &mut dyn Holder) -> T,
    ) -> T {
        work(&mut self.network, &mut self.home.lending(subject))
    }

    /// For work that needs several sockets to stay as it has left them.
    fn without_loans<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.home.allow_loans(false);
        (work(self), self.home.allow_loans(before)).0
    }

    pub(crate) fn sharing(&mut self) -> &mut Sharing {
        &mut self.sharing
    }

    pub(crate) fn borrowers(&mut self) -> &mut Borrowers {
        &mut self.borrowers
    }

    /// For a socket that is at home.
    pub(crate) fn manage(&mut self, key: SocketKey) -> Manager<'_> {
        if self.engine.activity().is_service_overdue(self.engine.now) {
            self.recover_from_stop();
        }
        let shared = (&mut self.network, &mut self.sharing, &mut self.frozen);
        let (parts, lender) = self.home.parts(key);
        Manager::new(parts, lender, shared)
    }

    /// Does `work`, which may accelerate the socket. If that takes the first scan for inline calls,
    /// it is made, and `work` starts again. If the scan finds an obstacle, `stopped` makes the result.
    fn with_scan<T>(
        &mut self,
        key: SocketKey,
        mut work: impl FnMut(&mut Manager<'_>) -> T,
        stopped: impl FnOnce(Reason, T) -> T,
    ) -> T {
        self.sharing.take_wish_to_scan();
        let result = work(&mut self.manage(key));
        if !self.sharing.take_wish_to_scan() {
            return result;
        }
        self.scan_for(key).map_or_else(
            |reason| stopped(reason, result),
            |()| work(&mut self.manage(key)),
        )
    }

    /// Does `work` for a call, and gives the socket to the kernel if it says so.
    pub(crate) fn attempt<T: Default>(
        &mut self,
        key: SocketKey,
        mut work: impl FnMut(&mut Manager<'_>) -> Result<T, Refusal>,
    ) -> Outcome<T> {
        let mut is_made = false;
        let work = |manager: &mut Manager<'_>| {
            let result = match is_made {
                true => manager.follow_naming(true).map(|()| T::default()),
                false => work(manager),
            };
            result.inspect_err(|it| is_made = matches!(it, Refusal::DeclineAfterwards(_)))
        };
        let result = self.with_scan(key, work, |reason, first| match first {
            Err(Refusal::DeclineAfterwards(_)) => Err(Refusal::DeclineAfterwards(reason)),
            _ => Err(Refusal::Decline(reason)),
        });
        result.or_else(|refusal| self.follow_refusal(key, refusal).map(|()| T::default()))
    }

    pub(crate) fn follow_refusal(&mut self, key: SocketKey, refusal: Refusal) -> Outcome<()> {
        match refusal {
            Refusal::Stop(stop) => Err(stop),
            Refusal::Decline(reason) => Err(self.decline(key, reason)),
            Refusal::DeclineAfterwards(reason) => match self.decline(key, reason) {
                Stop::Kernel => Ok(()),
                stop => Err(stop),
            },
            Refusal::Leave(reason, outcome, _) if self.leave_to_kernel(key, reason.clone()) => {
                outcome
            }
            Refusal::Leave(.., errno) => Err(errno.into()),
        }
    }

    /// Brings every socket at home up to date.
    pub(crate) fn drive(&mut self) {
        self.engine.drive();
        self.without_loans(Self::attend);
    }

    /// Sees to the home engine's events and news, and to what the network has learnt. Ends no file.
    pub(crate) fn attend(&mut self) {
        loop {
            self.engine.unpark();
            self.home.dispatch();
            let news = self.engine.links.take_news();
            self.follow_news(news);
            self.network.pass_on_strays(&mut self.home.engine);
            let changes = self.network.take_changes(&mut self.home.engine);
            self.tell_others(&changes);
            if changes.has_new_links() {
                self.borrowers.open();
                self.spares.refill();
                self.engine.sleepers.wake(u64::MAX);
                service::nudge();
                for key in self.home_sockets() {
                    self.manage(key).review_channels();
                }
            }
            if !self.engine.needs_attention() {
                break;
            }
        }
        // Leaving news makes the section call `conclude` before it gives up the lock.
        self.engine.links.news();
    }

    /// [`Process::attend`] at the end of a section, where nobody holds a key that is not pinned.
    pub(crate) fn conclude(&mut self) {
        loop {
            self.attend();
            let unused = self.home.take_unused();
            if unused.is_empty() {
                break;
            }
            unused.into_iter().for_each(|key| self.end_if_unused(key));
        }
        self.engine.links.take_news();
        self.publish_spans();
        service::wake_for(self.sharing.next_review());
    }

    /// The news may be any engine's.
    pub(crate) fn follow_news(&mut self, news: News) {
        if news.is_overdue {
            self.recover_from_stop();
            self.engine.turn();
        }
        self.slowly(None, |network, engine| network.follow_news(engine, &news));
        for key in news.referred.into_iter().chain(news.stirred) {
            self.bring_home(key);
            if self.sockets.contains_key(key) {
                self.bring_home_sharers(key);
                let (places, doubts_routes) = self.manage(key).attend();
                self.follow_senders(&places);
                self.follow_ring(key);
                if doubts_routes {
                    self.slowly(None, Network::follow_host);
                }
                if self.is_unused(Key::Socket(key)) {
                    self.leave_to_end(Key::Socket(key));
                }
            }
        }
    }

    /// For a process that has been stopped: the host may have got its first rules meanwhile.
    #[cold]
    pub(crate) fn recover_from_stop(&mut self) {
        if self.network.has_missed_first_rules() {
            self.network.sift_waiting_frames(&mut self.home.engine);
            self.others
                .each(|it| self.network.sift_waiting_frames(&mut it.engine));
        }
        self.expect_service_by(NEVER);
    }

    pub(crate) fn expect_service_by(&self, time: Instant) {
        (0..self.shard_count()).for_each(|it| shard::activity(it).expect_service_by(time));
    }

    /// For when senders have been allowed or refused at these places. A socket may get frames by
    /// another's flow rule, so all take each step together.
    fn follow_senders(&mut self, places: &[Place]) {
        if places.is_empty() {
            return;
        }
        self.bring_home_where(|away| away.places().iter().any(|it| places.contains(it)));
        self.without_loans(|process| process.switch_feeds_at(places));
    }

    fn switch_feeds_at(&mut self, places: &[Place]) {
        let mut switches = Vec::new();
        for key in self.home_sockets() {
            if self.sockets[key].places().any(|it| places.contains(&it)) {
                let wanted = self.manage(key).wanted_feeds();
                if self.sockets[key].needs_switch_to(&wanted) {
                    switches.push((key, wanted, self.manage(key).begin_overlap()));
                }
            }
        }
        let begin = |(key, wanted, overlap)| (key, self.manage(key).begin_switch(&wanted), overlap);
        let mut switches: Vec<_> = switches.into_iter().map(begin).collect();
        for (key, switch, overlap) in &mut switches {
            self.manage(*key).commit_switch(switch, overlap);
        }
        self.engine.drive();
        let driven = sidewire_engine::clock::now();
        for (key, switch, overlap) in switches {
            self.manage(key).end_switch(switch, &overlap, driven);
        }
    }

    /// Runs the home engine until `done`, with the lock held, and says whether that came before
    /// `deadline`. For while the sockets are in no state for others to see.
    fn idle_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) -> bool {
        let mut list = Vec::new();
        while !done(self) {
            if self.engine.now >= deadline || self.engine.links.is_empty() {
                return false;
            }
            let host_due = self.network.follow_host(&mut self.home.engine);
            list.clear();
            self.engine.links.arm(&mut list);
            self.drive();
            if !done(self) {
                self.network.watch_host(&mut list);
                let until = deadline.min(host_due).min(self.engine.deadline());
                let _ = kernel::poll(
                    &mut list,
                    Some(until.saturating_duration_since(clock::now())),
                );
                self.drive();
            }
        }
        true
    }

    /// Before and after a call that starts or carries traffic, under `--strict`.
    pub(crate) fn check_strictly(
        &mut self,
        fd: RawFd,
        destination: Option<std::net::SocketAddr>,
    ) -> Result<(), Errno> {
        let Some(Key::Socket(key)) = self.key_at(fd) else {
            return Ok(());
        };
        let recorded = kernel::socket_inode(fd).and_then(|it| self.network.reasons().get(it));
        if recorded.is_none() && matches!(self.sockets[key].state(), crate::socket::State::Kernel) {
            // The C library may have closed it unseen.
            self.detach(fd);
            return Ok(());
        }
        let recorded = recorded.cloned();
        let verdict = self.manage(key).check_strictly(recorded, destination);
        self.end_if_unused(Key::Socket(key));
        verdict
    }

    /// Lends `work` each shard in turn, with the network.
    pub(crate) fn each_shard(&mut self, mut work: impl FnMut(&mut Shard, &Network)) {
        work(&mut self.home, &self.network);
        self.others.each(|shard| work(shard, &self.network));
    }
}

impl Deref for Process {
    type Target = Shard;

    #[inline]
    fn deref(&self) -> &Shard {
        &self.home
    }
}

impl DerefMut for Process {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.home
    }
}
