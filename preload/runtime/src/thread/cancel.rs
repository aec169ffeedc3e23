//! `pthread_cancel`. A thread is never unwound inside the runtime: its wait ends, it leaves, and
//! the restarted call is cancelled at its start, where nothing is held.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use libc::{c_int, pthread_t};

use super::Thread;

const ENABLE: c_int = 0;
const DISABLE: c_int = 1;
const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;
const REMEMBERED: usize = 64;

/// The program cancels threads. Programs that don't pay nothing for it.
static IN_USE: AtomicBool = AtomicBool::new(false);
static REQUESTS: AtomicUsize = AtomicUsize::new(0);
/// The targets of the latest requests.
static TARGETS: [AtomicU64; REMEMBERED] = [const { AtomicU64::new(0) }; REMEMBERED];

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int;
    fn pthread_testcancel();
}

pub(crate) struct State {
    asynchronous: Cell<bool>,
    requests_seen: Cell<usize>,
    shield: Cell<Option<Shield>>,
}

/// The thread's own settings, while cancellation is switched off.
#[derive(Clone, Copy)]
pub(super) struct Shield {
    state: c_int,
    kind: c_int,
}

impl State {
    pub(super) const fn new() -> Self {
        Self {
            asynchronous: Cell::new(false),
            requests_seen: Cell::new(0),
            shield: Cell::new(None),
        }
    }

    #[inline]
    pub(super) fn shield_if_asynchronous(&self) {
        if self.asynchronous.get() {
            self.shield();
        }
    }

    #[inline]
    pub(super) fn is_shielded(&self) -> bool {
        self.shield.get().is_some()
    }

    #[inline]
    pub(super) fn take_shield(&self) -> Option<Shield> {
        self.shield.take()
    }

    #[cold]
    fn shield(&self) {
        if self.shield.get().is_none() {
            let (mut state, mut kind) = (ENABLE, DEFERRED);
            // SAFETY: both write one integer, and neither acts on a request with these values.
            unsafe {
                pthread_setcanceltype(DEFERRED, &mut kind);
                pthread_setcancelstate(DISABLE, &mut state);
            }
            self.shield.set(Some(Shield { state, kind }));
        }
    }
}

impl Shield {
    #[cold]
    pub(super) fn lower(self) {
        // SAFETY: the thread holds nothing, so it may be cancelled here.
        unsafe {
            pthread_setcancelstate(self.state, ptr::null_mut());
            pthread_setcanceltype(self.kind, ptr::null_mut());
        }
    }
}

impl Thread {
    /// For the new holder of the lock: std and libibverbs pass through cancellation points.
    #[inline]
    pub(crate) fn shield_from_cancellation(&self) {
        if IN_USE.load(Relaxed) {
            self.cancellation.shield();
        }
    }

    /// Whether a request has come since the call began, and the thread accepts it.
    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        let (seen, requests) = (&self.cancellation.requests_seen, REQUESTS.load(Acquire));
        seen.get() != requests && self.is_among(seen.replace(requests), requests)
    }

    #[cold]
    fn is_among(&self, first: usize, end: usize) -> bool {
        // SAFETY: it has no precondition.
        let this = unsafe { libc::pthread_self() };
        let is_target = |request: usize| TARGETS[request % REMEMBERED].load(Relaxed) == this;
        let shield = self.cancellation.shield.get();
        shield.is_some_and(|shield| shield.state == ENABLE)
            && (end - first > REMEMBERED || (first..end).any(is_target))
    }
}

/// Acts on a pending request, as each blocking call of the C library does at its start.
#[inline]
pub fn point() {
    if IN_USE.load(Relaxed) {
        let seen = &Thread::current().cancellation.requests_seen;
        seen.set(REQUESTS.load(Acquire));
        // SAFETY: a call starts here with nothing held, unless it is under a lock and so shielded.
        unsafe { pthread_testcancel() };
    }
}

pub(crate) fn note_use() {
    IN_USE.store(true, Relaxed);
}

/// For the holder of the home lock.
pub(crate) fn note_request(target: pthread_t) {
    let request = REQUESTS.load(Relaxed);
    TARGETS[request % REMEMBERED].store(target, Relaxed);
    REQUESTS.store(request + 1, Release);
}

/// Notes the type that `pthread_setcanceltype` is about to set.
pub fn set_cancel_type(kind: c_int) {
    if matches!(kind, DEFERRED | ASYNCHRONOUS) {
        let asynchronous = &Thread::current().cancellation.asynchronous;
        asynchronous.set(kind == ASYNCHRONOUS);
    }
}
