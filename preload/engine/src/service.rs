//! What the engines and the service thread tell each other without a lock.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use sidewire_stack::Instant;

use crate::bell::Bell;

/// How late a timer may run rather than cost the program a system call.
pub const SLACK: Duration = Duration::from_millis(2);
/// How often the thread looks while something cannot wait for a longer tick.
pub const ATTENTIVE_TICK: Duration = Duration::from_millis(2);
/// A program that drove this recently is taken to be still at it.
const JUST_NOW: Duration = Duration::from_micros(250);

static BELL: AtomicPtr<Bell> = AtomicPtr::new(ptr::null_mut());
/// The thread will look up by itself in time for a deadline from this one on. It is 0 if the thread
/// is about to.
static COVERED_FROM: SharedInstant = SharedInstant::new(0);

static RECALLS: AtomicU64 = AtomicU64::new(0);

struct SharedInstant(AtomicU64);

impl SharedInstant {
    const fn new(nanoseconds: u64) -> Self {
        Self(AtomicU64::new(nanoseconds))
    }

    #[inline]
    fn get(&self) -> Instant {
        Instant::from_nanos(self.0.load(Relaxed))
    }

    #[inline]
    fn set(&self, instant: Instant) {
        self.0.store(instant.as_nanos(), Relaxed);
    }
}

/// The thread's bell. The child of a `fork` has none.
pub fn set_bell(bell: Option<Bell>) {
    let bell = bell.map_or(ptr::null_mut(), |it| Box::into_raw(Box::new(it)));
    BELL.store(bell, Release);
}

pub fn bell() -> Option<&'static Bell> {
    // SAFETY: `set_bell` has leaked it.
    unsafe { BELL.load(Acquire).as_ref() }
}

/// Makes the thread look at everything now.
#[cold]
pub fn nudge() {
    COVERED_FROM.set(Instant::default());
    bell().into_iter().for_each(Bell::ring);
}

/// Sees to it that the thread looks by `time`.
#[inline]
pub fn wake_by(time: Instant) {
    wake_for(less_slack(time));
}

/// Sees to it that the thread looks at most [`SLACK`] after `deadline`.
#[inline]
pub fn wake_for(deadline: Instant) {
    if deadline < COVERED_FROM.get() {
        nudge();
    }
}

#[inline]
fn less_slack(time: Instant) -> Instant {
    Instant::from_nanos(time.as_nanos().saturating_sub(SLACK.as_nanos() as u64))
}

/// For the thread, before it sleeps. It must read each engine's deadline again afterwards.
pub fn plan_to_wake(time: Instant) {
    COVERED_FROM.set(less_slack(time));
    fence(SeqCst);
}

/// Changes whenever the numbers of our descriptors may. A thread that gathers them under several
/// locks in turn compares this before and after [`Activity::begin_poll`].
pub fn recalls() -> u64 {
    RECALLS.load(SeqCst)
}

pub(crate) fn count_recall() {
    RECALLS.fetch_add(1, SeqCst);
}

/// The part of an engine that is read without its lock. It has cache lines of its own.
#[repr(align(128))]
pub struct Activity {
    last_drive: SharedInstant,
    deadline: SharedInstant,
    /// If the thread has not come by then, the process must have been stopped.
    overdue_at: SharedInstant,
    /// Threads that have given the kernel the numbers of our descriptors and are not back yet.
    polling: AtomicU32,
}

impl Activity {
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self {
            last_drive: SharedInstant::new(0),
            deadline: SharedInstant::new(u64::MAX),
            overdue_at: SharedInstant::new(u64::MAX),
            polling: AtomicU32::new(0),
        }
    }

    #[inline]
    pub(crate) fn note_drive(&self, now: Instant) {
        self.last_drive.set(now);
    }

    pub fn is_being_driven(&self, now: Instant) -> bool {
        self.last_drive.get() + JUST_NOW > now
    }

    #[inline]
    pub(crate) fn set_deadline(&self, deadline: Instant) {
        match deadline < self.deadline.get() {
            // The thread must see it, or else we the time that it has planned.
            true => self.deadline.0.store(deadline.as_nanos(), SeqCst),
            false => self.deadline.set(deadline),
        }
    }

    /// When the engine next needs a turn, as of the last release of its lock.
    pub fn deadline(&self) -> Instant {
        self.deadline.get()
    }

    /// From then on the engine takes no frame, until this is called again.
    pub fn expect_service_by(&self, time: Instant) {
        self.overdue_at.set(time);
    }

    #[inline]
    pub fn is_service_overdue(&self, now: Instant) -> bool {
        now >= self.overdue_at.get()
    }

    /// For a thread that is about to use, without the lock, the numbers of our descriptors.
    pub fn begin_poll(&self) {
        self.polling.fetch_add(1, SeqCst);
    }

    pub fn end_poll(&self) {
        self.polling.fetch_sub(1, Release);
    }

    pub(crate) fn is_polled(&self) -> bool {
        self.polling.load(SeqCst) != 0
    }

    /// In the child of a `fork`.
    pub fn forget_threads(&self) {
        self.polling.store(0, Relaxed);
        self.overdue_at.0.store(u64::MAX, Relaxed);
    }
}
