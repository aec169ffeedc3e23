//! What the runtime knows of each of the program's threads, and what it keeps from them while
//! they are inside it: signal handlers, cancellation and changes to `errno`.

pub(crate) mod cancel;
pub(crate) mod checkers;
mod local;
pub(crate) mod own;
pub(crate) mod signals;
mod spinning;
pub(crate) mod stacks;

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64, compiler_fence};

use libc::c_int;
use sidewire_stack::Instant;
use sidewire_sys::kernel;

use crate::table::Key;
use crate::{faults, watch};

const OUTSIDE: u8 = 0;
const INSIDE: u8 = 1;
const NEVER_INSIDE: u8 = 2;

/// How many of the program's threads have been inside.
static SEEN: AtomicU32 = AtomicU32::new(0);
static LATEST: [AtomicU32; 256] = [const { AtomicU32::new(0) }; 256];
static MAY_HAVE_SHARDS: AtomicBool = AtomicBool::new(false);

/// For `--stacks thread`.
pub(crate) fn allow_shards() {
    MAY_HAVE_SHARDS.store(true, Relaxed);
    review_following();
}

/// A process with one thread has no use for a second shard.
fn review_following() {
    let has_several = SEEN.load(Relaxed) > 1 || faults::moves_are_eager();
    watch::set(watch::FOLLOW, has_several && MAY_HAVE_SHARDS.load(Relaxed));
}

/// The ids of the program's latest threads to have been inside. Some may have ended.
pub(crate) fn latest() -> impl Iterator<Item = u32> {
    let ids = LATEST.iter().take(SEEN.load(Relaxed) as usize);
    ids.map(|it| it.load(Relaxed))
}

/// The atomics are those that a signal handler touches.
pub(crate) struct Thread {
    place: AtomicU8,
    /// As `gettid` gives it, from its first entry on.
    id: Cell<u32>,
    /// Where its `errno` is, from then on too.
    errno: Cell<*mut c_int>,
    /// The number of its own shard, if it has been given one.
    shard: Cell<Option<usize>>,
    /// A file that it has kept using on another shard, and that is to move to its own.
    wanted: Cell<Option<Key>>,
    /// Signals that arrived inside. They are pending again, and blocked until the thread leaves.
    deferred: AtomicU64,
    /// The bell that ends its sleep, or -1.
    bell: AtomicI32,
    borrowed_mask: Cell<Option<signals::BorrowedMask>>,
    cancellation: cancel::State,
    /// The child of a `vfork` has run on this thread's memory, and may be running still.
    may_be_vfork_child: Cell<bool>,
    has_opened_library: Cell<bool>,
    /// Counts its looks across several shards.
    turns: Cell<u8>,
    /// When it last moved accelerated traffic. Its spinning is counted from here.
    last_traffic: Cell<Instant>,
    spinning: spinning::Spinning,
}

thread_local! {
    // Constant and without a destructor, so that hooks work at any point of a thread's life.
    static THREAD: Thread = const {
        Thread {
            place: AtomicU8::new(NEVER_INSIDE),
            id: Cell::new(0),
            errno: Cell::new(ptr::null_mut()),
            shard: Cell::new(None),
            wanted: Cell::new(None),
            turns: Cell::new(0),
            deferred: AtomicU64::new(0),
            bell: AtomicI32::new(-1),
            borrowed_mask: Cell::new(None),
            cancellation: cancel::State::new(),
            may_be_vfork_child: Cell::new(false),
            has_opened_library: Cell::new(false),
            last_traffic: Cell::new(Instant::from_nanos(0)),
            spinning: spinning::Spinning::new(),
        }
    };
}

impl Thread {
    #[inline]
    pub(crate) fn current() -> &'static Self {
        // SAFETY: the value lasts as long as its thread, and `Cell` keeps the reference from others.
        unsafe { &*local::current(|| THREAD.with(ptr::from_ref)) }
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> u32 {
        self.id.get()
    }

    pub(crate) fn is_inside(&self) -> bool {
        self.place.load(Relaxed) == INSIDE
    }

    /// For a thread of ours, which does not count as the program's, and for the child of a `fork`.
    pub(crate) fn learn_id(&self) {
        self.id.set(kernel::thread_id() as u32);
        // SAFETY: it has no precondition.
        self.errno.set(unsafe { libc::__errno_location() });
        let _ = self
            .place
            .compare_exchange(NEVER_INSIDE, OUTSIDE, Relaxed, Relaxed);
    }

    /// False if it is inside already.
    #[cold]
    fn enter_for_the_first_time(&self) -> bool {
        if self.is_inside() {
            return false;
        }
        self.learn_id();
        let before = SEEN.fetch_add(1, Relaxed);
        LATEST[before as usize % LATEST.len()].store(self.id(), Relaxed);
        if before == 1 {
            review_following();
        }
        true
    }

    /// In the child of a `fork`.
    pub(crate) fn become_the_only_one(&self) {
        self.learn_id();
        self.shard.set(None);
        SEEN.store(1, Relaxed);
        LATEST[0].store(self.id(), Relaxed);
        review_following();
    }

    /// For what the child of a `vfork` may do, on its parent's memory. The kernel passes a lock on
    /// only for the thread in whose name it is held.
    pub(crate) fn in_own_name<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.place.load(Relaxed) == NEVER_INSIDE {
            return (work(), self.place.store(NEVER_INSIDE, Relaxed)).0;
        }
        let parents = self.id.replace(kernel::thread_id() as u32);
        (work(), self.id.set(parents)).0
    }

    #[inline]
    pub(crate) fn shard(&self) -> Option<usize> {
        self.shard.get()
    }

    #[inline]
    pub(crate) fn give_shard(&self, number: usize) {
        self.shard.set(Some(number));
    }

    #[inline]
    pub(crate) fn want(&self, key: Key) {
        self.wanted.set(Some(key));
    }

    #[inline]
    pub(crate) fn wants_nothing(&self) -> bool {
        self.wanted.get().is_none()
    }

    #[inline]
    pub(crate) fn take_wanted(&self) -> Option<Key> {
        self.wanted.take()
    }

    #[inline]
    pub(crate) fn set_bell(&self, bell: c_int) {
        self.bell.store(bell, Relaxed);
    }

    #[inline]
    pub(crate) fn may_be_vfork_child(&self) -> bool {
        self.may_be_vfork_child.get()
    }

    #[inline]
    pub(crate) fn suspect_vfork_child(&self, is_suspected: bool) {
        self.may_be_vfork_child.set(is_suspected);
    }

    #[inline]
    pub(crate) fn replace_has_opened_library(&self, has: bool) -> bool {
        self.has_opened_library.replace(has)
    }

    #[inline]
    pub(crate) fn take_turn(&self) -> u8 {
        self.turns.replace(self.turns.get().wrapping_add(1))
    }

    #[inline]
    pub(crate) fn spinning(&self) -> &spinning::Spinning {
        &self.spinning
    }

    #[inline]
    pub(crate) fn last_traffic(&self) -> Instant {
        self.last_traffic.get()
    }

    #[inline]
    pub(crate) fn note_traffic(&self, now: Instant) {
        self.last_traffic.set(now);
    }
}

/// Marks the thread as inside the runtime. Our own exports pass such a thread's calls straight
/// on. Dropping it runs the deferred signal handlers and may cancel the thread, so by then the
/// callers must hold nothing.
pub(crate) struct Inside {
    thread: &'static Thread,
    errno: c_int,
}

impl Inside {
    /// `None` if the thread is inside already.
    #[inline]
    pub(crate) fn enter() -> Option<Self> {
        let thread = Thread::current();
        if thread.place.load(Relaxed) != OUTSIDE && !thread.enter_for_the_first_time() {
            return None;
        }
        thread.place.store(INSIDE, Relaxed);
        compiler_fence(SeqCst);
        thread.cancellation.shield_if_asynchronous();
        Some(Self::resume(thread))
    }

    /// Takes over from an `Inside` that was forgotten.
    #[inline]
    pub(crate) fn resume(thread: &'static Thread) -> Self {
        // SAFETY: a thread that has entered knows where its `errno` is.
        let errno = unsafe { *thread.errno.get() };
        Self { thread, errno }
    }

    #[inline(always)]
    fn step_out(&self) {
        // SAFETY: this is the thread that the location belongs to.
        unsafe { *self.thread.errno.get() = self.errno };
        compiler_fence(SeqCst);
        self.thread.place.store(OUTSIDE, Relaxed);
        compiler_fence(SeqCst);
    }

    #[inline]
    pub(crate) fn thread(&self) -> &'static Thread {
        self.thread
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        let thread = self.thread;
        let mut borrowed_mask = None;
        if thread.borrowed_mask.get().is_some() || thread.cancellation.is_shielded() {
            std::hint::cold_path();
            borrowed_mask = thread.borrowed_mask.take();
            let shield = thread.cancellation.take_shield();
            self.step_out();
            shield.into_iter().for_each(cancel::Shield::lower);
        } else {
            self.step_out();
        }
        if borrowed_mask.is_some() || thread.deferred.load(Relaxed) != 0 {
            signals::deliver(thread, borrowed_mask);
        }
    }
}
