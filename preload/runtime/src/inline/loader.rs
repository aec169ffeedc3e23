//! Calling the dynamic loader with the home lock held: once, before anything is accelerated.
//!
//! Another thread may hold the loader's lock, in a constructor or a `dl_iterate_phdr` callback, and
//! want ours. A wait for the loader's lock cannot be given up, so a thread of our own does the work.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Mutex, PoisonError};

use rustix::io::Errno;
use rustix::thread::{Timespec, futex};
use sidewire_control::Unavailable;
use sidewire_sys::kernel;

use super::waiters::{self, Blocker};
use crate::thread::{Inside, Thread, checkers, own};

const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};
/// How long another thread may hold the loader's lock while some thread waits for ours.
const MOST_TICKS: u32 = 20;
/// And while none does. It may be loading something large, or waiting for a lock of the program's.
const MOST_TICKS_ALONE: u32 = 200;

const DEADLOCK: Unavailable =
    Unavailable::Unfollowed("a socket in a thread that holds the loader's lock");

const ORPHANED: Unavailable =
    Unavailable::Unfollowed("a fork while another thread held the loader's lock");

/// 1 while our thread lives, which may be long after it was given up on.
static IS_HELPING: AtomicU32 = AtomicU32::new(0);

/// The loader's lock may then be held by a thread that the `fork` left behind.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

struct Job<T> {
    work: fn() -> T,
    thread: AtomicI32,
    result: Mutex<Option<T>>,
    is_done: AtomicU32,
    is_abandoned: AtomicBool,
}

/// Fails if the work is stuck. It may then still be done later.
pub(super) fn call<T: Send + 'static>(
    work: fn() -> T,
    is_lock_wanted: fn() -> bool,
) -> Result<T, Unavailable> {
    if !IS_FORKED.load(Relaxed) && kernel::threads().len() <= 1 {
        return Ok(work());
    }
    // It has to outlast a thread that we may give up on.
    let job: &Job<T> = Box::leak(Box::new(Job {
        work,
        thread: AtomicI32::new(0),
        result: Mutex::new(None),
        is_done: AtomicU32::new(0),
        is_abandoned: AtomicBool::new(false),
    }));
    IS_HELPING.store(1, Relaxed);
    if own::spawn(main::<T>, ptr::from_ref(job).cast_mut().cast()).is_err() {
        IS_HELPING.store(0, Relaxed);
        return Ok(work());
    }
    let abandon = || job.is_abandoned.store(true, Relaxed);
    let mut stuck_for = 0;
    while job.is_done.load(Acquire) == 0 {
        if futex::wait(&job.is_done, futex::Flags::PRIVATE, 0, Some(&TICK)) != Err(Errno::TIMEDOUT)
        {
            continue;
        }
        stuck_for = match waiters::blocker_of(job.thread.load(Relaxed)) {
            // The loader's locks are recursive.
            Blocker::Holder(thread) if thread == kernel::thread_id() => {
                abandon();
                return Ok(work());
            }
            Blocker::Holder(thread)
                if thread > 0 && !kernel::has_thread(thread) && stuck_for > 0 =>
            {
                abandon();
                return Err(ORPHANED);
            }
            Blocker::Holder(_) | Blocker::Unknown => stuck_for + 1,
            // A scan that waits for the disk is only slow.
            Blocker::Nobody => 0,
        };
        if stuck_for >= MOST_TICKS && is_lock_wanted() || stuck_for == MOST_TICKS_ALONE {
            abandon();
            return Err(DEADLOCK);
        }
    }
    // A checker learns of the other thread's writes as it does of a former holder's.
    checkers::note_lock(false);
    checkers::note_lock(true);
    let result = job
        .result
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take();
    result.ok_or(DEADLOCK)
}

/// For a `fork`, whose child would find taken for ever a lock that our thread holds. The wait is
/// bounded, since the caller may be what that thread is waiting for.
pub(super) fn await_helper() {
    if IS_HELPING.load(Acquire) == 1 {
        let _ = futex::wait(&IS_HELPING, futex::Flags::PRIVATE, 1, Some(&TICK));
    }
}

pub(super) fn note_fork() {
    IS_FORKED.store(true, Relaxed);
    IS_HELPING.store(0, Relaxed);
}

extern "C" fn main<T>(job: *mut c_void) -> *mut c_void {
    // SAFETY: `call` has leaked the job.
    let job = unsafe { &*job.cast::<Job<T>>() };
    Thread::current().learn_id();
    let _inside = Inside::enter();
    job.thread.store(kernel::thread_id(), Relaxed);
    checkers::note_lock(true);
    // `dlopen` would wait for this lock with the loader's other one held, and so stop its holder from
    // doing the work itself.
    sidewire_sites::with_objects_loaded(|_| ());
    let result = (!job.is_abandoned.load(Relaxed)).then(job.work);
    *job.result.lock().unwrap_or_else(PoisonError::into_inner) = result;
    checkers::note_lock(false);
    IS_HELPING.store(0, Release);
    let _ = futex::wake(&IS_HELPING, futex::Flags::PRIVATE, 1);
    job.is_done.store(1, Release);
    let _ = futex::wake(&job.is_done, futex::Flags::PRIVATE, 1);
    ptr::null_mut()
}
