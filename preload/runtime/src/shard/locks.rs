//! The shards' locks. The home shard's also guards the process, except while it is lent. Whoever has
//! the process may take any of the others. Nobody else waits for one lock while holding another.

use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_engine::service::Activity;
use sidewire_sys::Lock;

use super::Shard;
use crate::identity;
use crate::table::{HOME, MOST_SHARDS};
use crate::thread::{Thread, checkers};

/// It has cache lines of its own.
#[repr(align(128))]
struct Slot {
    lock: Lock,
    /// Null until there is one.
    shard: AtomicPtr<Shard>,
}

static SLOTS: [Slot; MOST_SHARDS] = [const {
    Slot {
        lock: Lock::new(),
        shard: AtomicPtr::new(ptr::null_mut()),
    }
}; MOST_SHARDS];
/// Guards the process during a loan. Waiting for it gives the lender the waiter's priority.
static LOAN: Lock = Lock::new();
/// Those who wait for the end of a loan queue here, so that newcomers cannot keep overtaking them.
static QUEUE: Lock = Lock::new();
static ACTIVITIES: [Activity; MOST_SHARDS + 1] = [const { Activity::new() }; MOST_SHARDS + 1];

pub(crate) fn activity(number: usize) -> &'static Activity {
    &ACTIVITIES[number]
}

/// # Safety
/// The caller holds the home lock, and `shard` stays valid for ever. It is used under its lock only.
pub(crate) unsafe fn install(number: usize, shard: *mut Shard) {
    SLOTS[number].shard.store(shard, Relaxed);
}

/// In the child of a `fork`, whose one thread holds the home lock. The parent's shards are left
/// untouched.
pub(crate) fn forget_others(thread: &Thread) {
    ACTIVITIES.iter().for_each(Activity::forget_threads);
    LOAN.inherit(0);
    QUEUE.inherit(0);
    for (number, slot) in SLOTS.iter().enumerate() {
        slot.lock
            .inherit(if number == HOME { thread.id() } else { 0 });
    }
}

pub(super) fn home() -> *mut Shard {
    SLOTS[HOME].shard.load(Relaxed)
}

/// Gives up the home lock while `work` runs, and keeps the process.
///
/// # Safety
/// The thread holds the home lock and no other, and has marked the shard as lent.
pub(super) unsafe fn lend_home(work: impl FnOnce()) {
    let (lock, thread) = (&SLOTS[HOME].lock, Thread::current().id());
    // To a checker the work is still under a lock, but others have had the shard meanwhile.
    let tell_checkers = || [false, true].map(checkers::note_lock);
    LOAN.hold(thread, || {
        tell_checkers();
        lock.release(thread);
        work();
        lock.acquire(thread);
        tell_checkers();
    });
}

pub(crate) fn is_home_wanted() -> bool {
    SLOTS[HOME].lock.is_wanted()
}

/// A shard whose lock is held, until this is dropped.
pub(crate) struct Guard {
    slot: &'static Slot,
    shard: *mut Shard,
    thread: &'static Thread,
}

impl Guard {
    /// For the holder of the home lock, and a shard that it has installed.
    pub(crate) fn other(number: usize) -> Self {
        assert_ne!(number, HOME);
        // SAFETY: only the home lock's holder calls this, for a shard that it has yet to lock.
        unsafe { Self::lock(number, Thread::current()) }
    }

    /// # Safety
    /// The thread must not hold this lock, and must not use the guard's shard if there is none.
    #[inline]
    pub(crate) unsafe fn lock(number: usize, thread: &'static Thread) -> Self {
        let slot = &SLOTS[number % MOST_SHARDS];
        slot.lock.acquire(thread.id());
        checkers::note_lock(true);
        Self::holding(slot, thread)
    }

    /// The same for the start of a call, but tells no checker. `None` in the child of a `vfork` whose
    /// parent has ended with the lock held.
    ///
    /// # Safety
    /// As for [`Guard::lock`].
    #[inline(always)]
    pub(crate) unsafe fn lock_unwatched(number: usize, thread: &'static Thread) -> Option<Self> {
        let slot = &SLOTS[number % MOST_SHARDS];
        (slot.lock.acquire_unless(thread.id(), identity::is_orphan))
            .then(|| Self::holding(slot, thread))
    }

    #[inline(always)]
    fn holding(slot: &'static Slot, thread: &'static Thread) -> Self {
        thread.shield_from_cancellation();
        let shard = slot.shard.load(Relaxed);
        Self {
            slot,
            shard,
            thread,
        }
    }

    /// The home lock, once the shard is not lent, unless the thread `gives_up` first.
    ///
    /// # Safety
    /// As for [`Guard::lock`].
    pub(crate) unsafe fn home_unless(
        thread: &'static Thread,
        gives_up: fn() -> bool,
    ) -> Option<Self> {
        let (lock, id) = (&SLOTS[HOME].lock, thread.id());
        while lock.acquire_unless(id, gives_up) {
            // SAFETY: we have just taken the lock.
            let guard = unsafe { Self::resume(thread) };
            thread.shield_from_cancellation();
            checkers::note_lock(true);
            if guard.is_vacant() || !guard.is_lent() {
                return Some(guard);
            }
            drop(guard);
            LOAN.acquire_unless(id, gives_up)
                .then(|| LOAN.release(id))?;
        }
        None
    }

    /// Takes over from a guard of the home lock that was forgotten.
    ///
    /// # Safety
    /// This thread must have forgotten one, and not resumed it.
    pub(crate) unsafe fn resume(thread: &'static Thread) -> Self {
        let (slot, shard) = (&SLOTS[HOME], SLOTS[HOME].shard.load(Relaxed));
        Self {
            slot,
            shard,
            thread,
        }
    }

    #[inline(always)]
    pub(crate) fn is_vacant(&self) -> bool {
        self.shard.is_null()
    }

    /// For a guard that was vacant, once its shard has been installed.
    pub(crate) fn fill(&mut self) {
        self.shard = self.slot.shard.load(Relaxed);
    }

    #[inline(always)]
    pub(crate) fn thread(&self) -> &'static Thread {
        self.thread
    }

    #[inline(always)]
    pub(crate) fn is_wanted(&self) -> bool {
        self.slot.lock.is_wanted()
    }

    /// The end of a guard from [`Guard::lock_unwatched`], which must then be forgotten.
    #[inline(always)]
    pub(crate) fn release_unwatched(&self) {
        self.slot.lock.release(self.thread.id());
    }

    fn release(&self) {
        checkers::note_lock(false);
        self.release_unwatched();
    }

    /// Gives the lock up while `work` runs, and then takes that of shard `number`.
    ///
    /// # Safety
    /// It must be this thread's only guard, and there must be such a shard.
    pub(crate) unsafe fn switch<T>(&mut self, number: usize, work: impl FnOnce(&Lock) -> T) -> T {
        self.release();
        let result = work(&self.slot.lock);
        // SAFETY: the thread now holds no lock. The old guard has been released, so it is not dropped.
        unsafe { ptr::write(self, Self::lock(number, self.thread)) };
        result
    }

    /// Gives the home lock up until the shard is not lent, and earlier waiters have had the process.
    ///
    /// # Safety
    /// It must be this thread's only guard, and that of the home shard.
    pub(crate) unsafe fn await_turn(&mut self) {
        if !self.is_lent() && !QUEUE.is_held() {
            return;
        }
        let thread = self.thread.id();
        self.engine.publish_deadline();
        // SAFETY: it is the only guard, and takes the same lock again each time.
        unsafe {
            self.switch(HOME, |_| QUEUE.acquire(thread));
            while self.is_lent() {
                self.switch(HOME, |_| LOAN.hold(thread, || ()));
            }
        }
        QUEUE.release(thread);
    }

    /// [`Guard::switch`], unless that would mean waiting. Says whether it has switched.
    ///
    /// # Safety
    /// As for that.
    pub(crate) unsafe fn try_switch(&mut self, number: usize) -> bool {
        let slot = &SLOTS[number];
        let is_free = slot.lock.try_acquire(self.thread.id());
        if is_free {
            self.release();
            checkers::note_lock(true);
            (self.slot, self.shard) = (slot, slot.shard.load(Relaxed));
        }
        is_free
    }

    /// Makes the guard stand for another shard under the same lock, and gives the one before.
    ///
    /// # Safety
    /// `shard` must be valid, and used by nobody else, for as long as the guard stands for it.
    pub(crate) unsafe fn replace(&mut self, shard: *mut Shard) -> *mut Shard {
        std::mem::replace(&mut self.shard, shard)
    }
}

impl Deref for Guard {
    type Target = Shard;

    #[inline(always)]
    fn deref(&self) -> &Shard {
        // SAFETY: we hold its lock, and whoever made the guard saw to it that there is a shard.
        unsafe { &*self.shard }
    }
}

impl DerefMut for Guard {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Shard {
        // SAFETY: we hold its lock. That is given up only through `&mut self`, so no borrow spans
        // another thread's turn.
        unsafe { &mut *self.shard }
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        self.engine.publish_deadline();
        self.release();
    }
}
