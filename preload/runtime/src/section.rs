//! A *section* is a thread that is inside the runtime and holds one shard's lock. It is the only way
//! to a shard or to the process, and the modules below it have all that may give the lock up.

mod accept;
mod connect;
mod datagram;
mod epoll;
mod poll;
mod sleep;
mod splice;
mod stream;
mod transfer;
mod wait;
mod warming;

use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use rustix::io::Errno;
use sidewire_engine::SocketKey;
use sidewire_network::Hooks;
use sidewire_sys::Lock;

use crate::outcome::{Outcome, Stop};
use crate::process::Process;
use crate::shard::{Guard, REHEARSAL, Shard};
use crate::table::{HOME, Key};
use crate::thread::{Inside, Thread, checkers, stacks};
use crate::{heap, identity, watch};

pub(crate) use poll::{Rules, shards_of};

/// Made by the first section, and guarded by the home lock.
struct TheProcess(UnsafeCell<MaybeUninit<Process>>);

// SAFETY: only a section at home looks inside, and nothing there belongs to one thread.
unsafe impl Sync for TheProcess {}

static PROCESS: TheProcess = TheProcess(UnsafeCell::new(MaybeUninit::uninit()));
static START_SERVICE: OnceLock<fn() -> Result<(), Errno>> = OnceLock::new();

/// Sets the function that starts the service thread, which lies a layer above.
pub(crate) fn serve_by(start: fn() -> Result<(), Errno>) {
    START_SERVICE.get_or_init(|| start);
}

/// Does `work` in a section that starts on that shard, on a stack of ours. A call from inside the
/// runtime is the kernel's. The result is `Copy` because signal handlers run before this returns,
/// and may never come back.
#[inline(never)]
pub(crate) fn run<T: Copy>(
    shard: usize,
    work: impl FnOnce(&mut Section) -> Outcome<T>,
) -> Outcome<T> {
    Section::enter_at(shard)
        .ok_or(Stop::Kernel)?
        .with_room(work)
}

/// [`run`], for work that starts at home, and so after any loan.
pub(crate) fn run_at_home<T: Copy>(work: impl FnOnce(&mut Section) -> Outcome<T>) -> Outcome<T> {
    Section::enter().ok_or(Stop::Kernel)?.with_room(work)
}

/// The same where this may be the child of a `vfork`. If its parent has ended, that may have kept the
/// lock, and the call is the kernel's.
pub(crate) fn run_unless_orphaned<T: Copy>(
    work: impl FnOnce(&mut Section) -> Outcome<T>,
) -> Outcome<T> {
    Thread::current().in_own_name(|| {
        let inside = Inside::enter().ok_or(Stop::Kernel)?;
        // SAFETY: a thread that was outside holds no lock, and `holding` fills a vacant home.
        let guard = unsafe { Guard::home_unless(inside.thread(), identity::is_orphan) };
        Section::holding(guard.ok_or(Stop::Kernel)?, inside).with_room(work)
    })
}

/// [`run_at_home`], for work that stays there.
pub(crate) fn with_process<T: Copy>(work: impl FnOnce(&mut Process) -> Outcome<T>) -> Outcome<T> {
    run_at_home(|section| work(section.process()))
}

/// The same, for work that has no result.
pub(crate) fn visit(work: impl FnOnce(&mut Process)) {
    let _ = with_process(|process| {
        work(process);
        Ok(())
    });
}

/// [`run`] for the hot path, which stays on the caller's stack and tells no checker, unless there is
/// cause for care.
#[inline(always)]
pub(crate) fn run_hot<T: Copy>(
    shard: usize,
    work: impl FnOnce(&mut Section) -> Outcome<T>,
) -> Outcome<T> {
    run_hot_unless(|| None, shard, work)
}

/// The same, unless the process has local connections and `stop` finds that the call is for one.
#[inline(always)]
pub(crate) fn run_hot_unless<T: Copy>(
    stop: impl FnOnce() -> Option<Stop>,
    shard: usize,
    work: impl FnOnce(&mut Section) -> Outcome<T>,
) -> Outcome<T> {
    if stacks::has_detours() {
        std::hint::cold_path();
        if let Some(stop) = stop() {
            return Err(stop);
        }
        if stacks::needs_care() {
            // Passed as it is, `work` would be put together in memory ahead of the branch.
            let mut work = Some(work);
            return run(shard, |section| work.take().ok_or(Stop::Kernel)?(section));
        }
    }
    // With `?`, both would take a detour through memory.
    let Some(inside) = Inside::enter() else {
        return Err(Stop::Kernel);
    };
    // SAFETY: a thread that was outside holds no lock, and `holding` fills a vacant home.
    let Some(guard) = (unsafe { Guard::lock_unwatched(shard, inside.thread()) }) else {
        return Err(Stop::Kernel);
    };
    let mut section = ManuallyDrop::new(Section::holding(guard, inside));
    let outcome = work(&mut section);
    match section.is_as_found {
        true => section.note_traffic(),
        false => section.tidy(),
    }
    section.guard.release_unwatched();
    // SAFETY: the section is not used again.
    unsafe { std::ptr::drop_in_place(&raw mut section.inside) };
    outcome
}

/// It dereferences to the shard whose lock it holds at the moment.
pub(crate) struct Section {
    /// It is dropped before the thread leaves.
    guard: Guard,
    inside: Inside,
    is_as_found: bool,
}

impl Section {
    /// Starts a section at home. `None` if the thread is inside the runtime already.
    pub(crate) fn enter() -> Option<Self> {
        let mut section = Self::enter_at(HOME)?;
        // SAFETY: it is this thread's only guard, and that of the home shard.
        unsafe { section.guard.await_turn() };
        Some(section)
    }

    /// The number must come from the table of descriptors, so that there is such a shard.
    fn enter_at(shard: usize) -> Option<Self> {
        let inside = Inside::enter()?;
        // SAFETY: a thread that was outside holds no lock, and `holding` fills a vacant home.
        let guard = unsafe { Guard::lock_unwatched(shard, inside.thread()) }?;
        checkers::note_lock(true);
        Some(Self::holding(guard, inside))
    }

    #[inline(always)]
    fn holding(mut guard: Guard, inside: Inside) -> Self {
        if guard.is_vacant() {
            create_process();
            guard.fill();
        }
        Self {
            guard,
            inside,
            is_as_found: false,
        }
    }

    /// Takes over from a section at home that was forgotten.
    ///
    /// # Safety
    /// This thread must have forgotten one, and not resumed it.
    pub(crate) unsafe fn resume() -> Self {
        let inside = Inside::resume(Thread::current());
        // SAFETY: that section held the home lock.
        let guard = unsafe { Guard::resume(inside.thread()) };
        Self {
            guard,
            inside,
            is_as_found: false,
        }
    }

    #[inline(always)]
    pub(crate) fn thread(&self) -> &'static Thread {
        self.guard.thread()
    }

    /// Whether it has the process. While the home shard is lent, that is like any other.
    #[inline(always)]
    fn is_home(&self) -> bool {
        self.number() == HOME && !self.is_lent()
    }

    #[inline]
    fn go_home(&mut self) {
        self.switch(HOME);
        if self.is_lent() {
            self.tidy();
            // SAFETY: it is this thread's only guard, and that of the home shard.
            unsafe { self.guard.await_turn() };
        }
    }

    /// Goes home if need be, which lets other threads in.
    pub(crate) fn process(&mut self) -> &mut Process {
        assert_ne!(
            self.number(),
            REHEARSAL,
            "a rehearsal needs nothing of the process"
        );
        self.go_home();
        self.engine.links.news();
        self.process_as_it_is()
    }

    fn process_as_it_is(&mut self) -> &mut Process {
        assert!(self.is_home());
        // SAFETY: we are at home, so the process has been made and is ours. This borrows the section, so
        // the guard's way to the home shard is not used meanwhile.
        unsafe { (*PROCESS.0.get()).assume_init_mut() }
    }

    /// The process, for a call that has changed nothing yet. A socket that is elsewhere is brought
    /// home, and its call starts again.
    pub(crate) fn process_for(&mut self, key: SocketKey) -> Outcome<&mut Process> {
        match self.number() {
            HOME if self.is_home() || self.outlasts_loan(key) => return Ok(self.process()),
            REHEARSAL => return Err(Stop::Kernel),
            _ => {}
        }
        self.process().bring_home(key);
        Err(Stop::Restart)
    }

    /// Waits for the end of the loan, and says whether the socket is still open, here and ours.
    #[cold]
    fn outlasts_loan(&mut self, key: SocketKey) -> bool {
        let token = self.sockets[key].token();
        self.go_home();
        (self.sockets.get(key)).is_some_and(|it| it.token() == token && it.fd() >= 0)
    }

    /// [`Section::process_for`] for an attempt of a call that waits, which would never sleep if each attempt left
    /// news. So an attempt that changes anything must end the wait, or leave news itself.
    fn process_for_attempt(&mut self, key: SocketKey) -> Outcome<&mut Process> {
        if self.number() == HOME {
            self.go_home();
        }
        match self.is_home() && self.sockets.contains_key(key) {
            true => Ok(self.process_as_it_is()),
            false => (self.process().bring_home(key), Err(Stop::Restart)).1,
        }
    }

    /// Does `work`, and then [`Section::tidy`], on a large stack of ours.
    pub(crate) fn with_room<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        stacks::on_large_stack(|| {
            if heap::is_exhausted() {
                self.process().leave_if_out_of_memory();
            }
            let result = work(self);
            self.tidy();
            result
        })
    }

    /// Goes to another shard.
    #[inline]
    pub(crate) fn switch(&mut self, number: usize) {
        if self.number() != number {
            self.pause(number, |_| ());
        }
    }

    /// The same, unless that would mean waiting. Says whether it has.
    fn try_switch(&mut self, number: usize) -> bool {
        self.tidy();
        // SAFETY: it is this thread's only guard, and shards are never removed.
        self.number() == number || unsafe { self.guard.try_switch(number) }
    }

    /// Holds no lock while `work` runs, and then that of shard `number`.
    #[inline(never)]
    fn pause<T>(&mut self, number: usize, work: impl FnOnce(&Lock) -> T) -> T {
        self.tidy();
        // SAFETY: it is this thread's only guard, and shards are never removed.
        unsafe { self.guard.switch(number, work) }
    }

    /// Goes to the shard that has a socket which this call has pinned, and waits until it is free.
    #[inline]
    pub(crate) fn follow(&mut self, key: SocketKey) {
        while !self.sockets.contains_key(key) || self.withholds(key) {
            std::hint::cold_path();
            match self.process().shard_of(key) {
                HOME => return,
                number => self.switch(number),
            }
        }
    }

    /// Keeps the socket open while `work` runs, which may let other threads in.
    #[inline(always)]
    pub(crate) fn pinning<T>(&mut self, key: SocketKey, work: impl FnOnce(&mut Self) -> T) -> T {
        self.sockets[key].file_mut().pin();
        let result = work(self);
        match self.sockets.get_mut(key) {
            Some(socket) if socket.is_ours() && socket.fd() >= 0 => socket.file_mut().unpin(),
            _ => self.follow_and_unpin(key),
        }
        result
    }

    #[cold]
    fn follow_and_unpin(&mut self, key: SocketKey) {
        self.follow(key);
        self.unpin(Key::Socket(key));
    }

    /// Lets other threads in while `work` runs.
    pub(crate) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.pause(self.number(), |_| work())
    }

    /// The same in a call on a pinned socket, which may move meanwhile.
    pub(crate) fn unlocked_on<T>(&mut self, key: SocketKey, work: impl FnOnce() -> T) -> T {
        (self.unlocked(work), self.follow(key)).0
    }

    /// [`Section::unlocked`] at home, for `work` that uses the numbers of our descriptors.
    pub(crate) fn polling<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.tidy();
        let activity = self.engine.activity();
        activity.begin_poll();
        self.unlocked_as_it_is(|| (work(), activity.end_poll()).0)
    }

    /// [`Section::unlocked`] without [`Section::tidy`], for a caller that has left nothing undone.
    pub(crate) fn unlocked_as_it_is<T>(&mut self, work: impl FnOnce() -> T) -> T {
        // SAFETY: it is this thread's only guard, and takes the same lock again.
        unsafe { self.guard.switch(self.number(), |_| work()) }
    }

    /// Gives a turn to any thread that is waiting for the lock, and says whether there was one.
    #[inline]
    pub(crate) fn yield_lock(&mut self) -> bool {
        let is_wanted = self.guard.is_wanted();
        if is_wanted {
            self.pause(self.number(), Lock::stand_back);
        }
        is_wanted
    }

    /// Brings every socket of the shard up to date. None is ended or moved away meanwhile.
    #[inline]
    pub(crate) fn drive(&mut self) {
        self.engine.drive();
        self.follow_drive();
    }

    #[inline]
    fn follow_drive(&mut self) {
        self.dispatch();
        if self.engine.links.has_news() && self.is_home() {
            self.process_as_it_is().attend();
        }
    }

    /// May end any socket that is not pinned, so the caller must hold no other key.
    #[inline(always)]
    pub(crate) fn review_if_due(&mut self) {
        if watch::has(watch::REVIEW) {
            self.review_at_home();
        }
    }

    #[cold]
    fn review_at_home(&mut self) {
        if self.is_home()
            && self.process_as_it_is().next_review_in_a_call() <= sidewire_engine::clock::now()
        {
            self.process().review_if_due();
        }
    }

    /// Counts a call on a file. One that this thread keeps using elsewhere is to move to its shard.
    #[inline]
    pub(crate) fn note_use(&mut self, key: Key, is_elsewhere: bool) {
        let thread = self.thread();
        if self.file(key).note_use(thread.id()) && is_elsewhere {
            self.file(key).start_new_streak(false);
            thread.want(key);
            self.engine.links.news();
        }
    }

    #[inline]
    pub(crate) fn is_on_own_shard(&self) -> bool {
        self.thread().shard() == Some(self.number())
    }

    /// Credits this thread with the traffic that it has moved.
    #[inline]
    fn note_traffic(&mut self) {
        if let Some(now) = self.engine.take_traffic() {
            self.thread().note_traffic(now);
        }
    }

    /// For the end of the work of [`run_hot`], if that has touched no timer, event or output.
    #[inline(always)]
    pub(crate) fn skip_tidying(&mut self) {
        self.is_as_found = true;
    }

    /// Leaves nothing undone that must not wait for the program's next call. It may end at home.
    #[inline(always)]
    pub(crate) fn tidy(&mut self) {
        self.note_traffic();
        if self.engine.needs_attention() {
            self.attend();
        }
        self.engine.publish_deadline();
    }

    #[inline(never)]
    fn attend(&mut self) {
        self.dispatch();
        if self.number() != HOME && !self.take_news_home() {
            return;
        }
        if self.is_lent() {
            if self.postpone_news() && self.thread().wants_nothing() {
                return;
            }
            // SAFETY: it is this thread's only guard, and only the home shard is ever lent.
            unsafe { self.guard.await_turn() };
            self.engine.links.news();
        }
        if self.engine.needs_attention() {
            self.conclude();
        }
    }

    /// Says whether there was any, in which case the section has gone to the home shard.
    fn take_news_home(&mut self) -> bool {
        while self.engine.stack.poll_stray().is_some() {}
        let origin = self.number();
        let (mut news, unused) = (self.engine.links.take_news(), self.take_unused());
        if news.is_empty() && unused.is_empty() && self.thread().wants_nothing() {
            return false;
        }
        self.engine.publish_deadline();
        // SAFETY: it is this thread's only guard, and there is a home shard.
        unsafe { self.guard.switch(HOME, |_| ()) };
        if !news.failures.is_empty() {
            // Another shard may have reported the same failure, and the device be a new one.
            let network = self.process().network().0;
            news.failures.retain(|it| network.has_queue(origin, it.0));
        }
        self.engine.links.news().add(news);
        unused.into_iter().for_each(|key| self.leave_to_end(key));
        true
    }

    fn conclude(&mut self) {
        let (thread, process) = (self.thread(), self.process_as_it_is());
        if let Some(key) = thread.take_wanted() {
            // Opening a queue takes more stack than the caller may have.
            stacks::on_large_stack(|| process.send_to(thread, key));
        }
        process.conclude();
    }
}

#[cold]
#[inline(never)]
fn create_process() {
    let start_service = || {
        START_SERVICE
            .get()
            .map_or(Err(Errno::NOSYS), |start| start())
    };
    let hooks = Hooks {
        start_service,
        has_room: heap::has_room,
        set_apart: heap::set_apart,
    };
    // SAFETY: under the home lock with no process yet, nothing refers to `PROCESS`, a static.
    stacks::on_large_stack(|| unsafe { _ = (*PROCESS.0.get()).write(Process::new(hooks)) });
}

impl Deref for Section {
    type Target = Shard;

    #[inline(always)]
    fn deref(&self) -> &Shard {
        &self.guard
    }
}

impl DerefMut for Section {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.guard
    }
}

impl Drop for Section {
    #[inline]
    fn drop(&mut self) {
        self.tidy();
    }
}
