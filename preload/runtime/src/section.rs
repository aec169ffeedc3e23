//! The only way to the runtime: a thread that is inside, and holds the lock.

use std::cell::UnsafeCell;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};

use crate::lock::Lock;
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::thread::{Inside, Thread, checkers, stacks};

struct Locked(UnsafeCell<Option<Runtime>>);

// SAFETY: only the holder of `LOCK` looks inside, and nothing there belongs to one thread.
unsafe impl Sync for Locked {}

static LOCK: Lock = Lock::new();
static RUNTIME: Locked = Locked(UnsafeCell::new(None));

/// Does `work` in a section, on a stack of ours. A call from inside the runtime is the kernel's. The
/// result is `Copy` because signal handlers run before this returns, and may never come back.
#[inline(never)]
pub(crate) fn run<T: Copy>(work: impl FnOnce(&mut Section) -> Outcome<T>) -> Outcome<T> {
    Section::enter().ok_or(Stop::Kernel)?.with_room(work)
}

/// [`run`], for work that has no result.
pub(crate) fn visit(work: impl FnOnce(&mut Section)) {
    if let Some(mut section) = Section::enter() {
        section.with_room(work);
    }
}

/// [`run`] for the hot path, which stays on the caller's stack and tells no checker, unless there is
/// cause for care.
#[inline(always)]
pub(crate) fn run_hot<T: Copy>(work: impl FnOnce(&mut Section) -> Outcome<T>) -> Outcome<T> {
    if stacks::needs_care() {
        std::hint::cold_path();
        // Passed as it is, `work` would be put together in memory ahead of the branch.
        let mut work = Some(work);
        return run(|section| work.take().ok_or(Stop::Kernel)?(section));
    }
    let inside = Inside::enter().ok_or(Stop::Kernel)?;
    acquire_unwatched(inside.thread);
    let mut section = ManuallyDrop::new(Section::holding(inside));
    let outcome = work(&mut section);
    section.tidy();
    LOCK.release();
    // SAFETY: the section is not used again.
    unsafe { std::ptr::drop_in_place(&raw mut section.inside) };
    outcome
}

/// Whether some thread is waiting to enter.
pub(crate) fn is_wanted() -> bool {
    LOCK.is_wanted()
}

pub(crate) struct Section {
    inside: Inside,
}

impl Section {
    #[inline(always)]
    pub(crate) fn enter() -> Option<Self> {
        Inside::enter().map(Self::lock)
    }

    #[inline(always)]
    pub(crate) fn lock(inside: Inside) -> Self {
        acquire(inside.thread);
        Self::holding(inside)
    }

    #[inline(always)]
    fn holding(inside: Inside) -> Self {
        // SAFETY: we hold the lock.
        let runtime = unsafe { &mut *RUNTIME.0.get() };
        if runtime.is_none() {
            create(runtime);
        }
        Self { inside }
    }

    /// Takes over from a section that was forgotten.
    ///
    /// # Safety
    /// This thread must have forgotten one, and not resumed it.
    pub(crate) unsafe fn resume() -> Self {
        let inside = Inside::resume(Thread::current());
        Self { inside }
    }

    #[inline]
    pub(crate) fn thread(&self) -> &'static Thread {
        self.inside.thread
    }

    /// Does `work`, and whatever that leaves to be settled, on a stack of ours.
    pub(crate) fn with_room<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        stacks::on_large_stack(|| {
            self.leave_if_out_of_memory();
            let result = work(self);
            self.tidy();
            result
        })
    }

    /// Lets other threads in while `work` runs.
    pub(crate) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.tidy();
        self.unlocked_as_it_is(work)
    }

    /// [`Section::unlocked`], for a caller that has settled the runtime itself.
    pub(crate) fn unlocked_as_it_is<T>(&mut self, work: impl FnOnce() -> T) -> T {
        release();
        let result = work();
        acquire(self.thread());
        result
    }

    /// Gives a turn to any thread that is waiting for the lock.
    #[inline]
    pub(crate) fn yield_lock(&mut self) {
        if LOCK.is_wanted() {
            self.unlocked(|| LOCK.stand_back());
        }
    }

    /// Credits this thread with the traffic that it has moved.
    #[inline]
    pub(crate) fn note_traffic(&mut self) {
        if mem::take(&mut self.traffic) {
            self.last_traffic = self.now;
            self.thread().last_traffic.set(self.now);
        }
    }

    pub(crate) fn forget_other_threads(&mut self) {
        LOCK.forget_waiters();
    }

    #[inline(always)]
    fn tidy(&mut self) {
        self.note_traffic();
        self.settle();
    }
}

#[cold]
#[inline(never)]
fn create(runtime: &mut Option<Runtime>) {
    stacks::on_large_stack(|| *runtime = Some(Runtime::new()));
}

#[inline]
fn acquire(thread: &Thread) {
    acquire_unwatched(thread);
    checkers::note_lock(true);
}

#[inline(always)]
fn acquire_unwatched(thread: &Thread) {
    LOCK.acquire();
    thread.shield_from_cancellation();
}

#[inline]
fn release() {
    checkers::note_lock(false);
    LOCK.release();
}

impl Deref for Section {
    type Target = Runtime;

    #[inline]
    fn deref(&self) -> &Runtime {
        // SAFETY: we hold the lock, and `enter` made the runtime.
        unsafe { (*RUNTIME.0.get()).as_ref().unwrap_unchecked() }
    }
}

impl DerefMut for Section {
    #[inline]
    fn deref_mut(&mut self) -> &mut Runtime {
        // SAFETY: as in `deref`. The lock is released only through `&mut self`, so no borrow
        // spans another thread's turn.
        unsafe { (*RUNTIME.0.get()).as_mut().unwrap_unchecked() }
    }
}

impl Drop for Section {
    #[inline]
    fn drop(&mut self) {
        self.tidy();
        release();
    }
}
