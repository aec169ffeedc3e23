//! What the runtime knows of each of the program's threads, and what it keeps from them while
//! they are inside it: signal handlers, cancellation and changes to `errno`.

pub(crate) mod cancel;
pub(crate) mod checkers;
pub(crate) mod own;
pub(crate) mod signals;
pub(crate) mod stacks;

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, compiler_fence};

use libc::c_int;
use sidewire_stack::Instant;

/// The atomics are those that a signal handler touches.
pub(crate) struct Thread {
    inside: AtomicBool,
    /// Signals that arrived inside. They are pending again, and blocked until the thread leaves.
    deferred: AtomicU64,
    /// The bell that ends its sleep, or -1.
    pub(crate) bell: AtomicI32,
    borrowed_mask: Cell<Option<signals::BorrowedMask>>,
    cancellation: cancel::State,
    /// The child of a `vfork` has run on this thread's memory, and may be running still.
    pub(crate) may_be_vfork_child: Cell<bool>,
    pub(crate) has_opened_library: Cell<bool>,
    /// When it last moved accelerated traffic. Its spinning is counted from here.
    pub(crate) last_traffic: Cell<Instant>,
}

thread_local! {
    // Constant and without a destructor, so that hooks work at any point of a thread's life.
    static THREAD: Thread = const {
        Thread {
            inside: AtomicBool::new(false),
            deferred: AtomicU64::new(0),
            bell: AtomicI32::new(-1),
            borrowed_mask: Cell::new(None),
            cancellation: cancel::State::new(),
            may_be_vfork_child: Cell::new(false),
            has_opened_library: Cell::new(false),
            last_traffic: Cell::new(Instant::from_nanos(0)),
        }
    };
}

impl Thread {
    #[inline]
    pub(crate) fn current() -> &'static Self {
        // SAFETY: the value lasts as long as its thread, and `Cell` keeps the reference from others.
        unsafe { &*THREAD.with(ptr::from_ref) }
    }
}

/// Marks the thread as inside the runtime. Our own exports pass such a thread's calls straight
/// on. Dropping it runs the deferred signal handlers and may cancel the thread, so by then the
/// callers must hold nothing.
pub(crate) struct Inside {
    pub(crate) thread: &'static Thread,
    errno: c_int,
    errno_location: *mut c_int,
}

impl Inside {
    /// `None` if the thread is inside already.
    #[inline]
    pub(crate) fn enter() -> Option<Self> {
        let thread = Thread::current();
        if thread.inside.load(Relaxed) {
            return None;
        }
        thread.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        thread.cancellation.shield_if_asynchronous();
        Some(Self::resume(thread))
    }

    /// Takes over from an `Inside` that was forgotten.
    #[inline]
    pub(crate) fn resume(thread: &'static Thread) -> Self {
        // SAFETY: every thread has an `errno`.
        let (errno_location, errno) = unsafe {
            let location = libc::__errno_location();
            (location, *location)
        };
        Self {
            thread,
            errno,
            errno_location,
        }
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        let thread = self.thread;
        let borrowed_mask = thread.borrowed_mask.take();
        let shield = thread.cancellation.take_shield();
        // SAFETY: this is the thread that the location belongs to.
        unsafe { *self.errno_location = self.errno };
        compiler_fence(SeqCst);
        thread.inside.store(false, Relaxed);
        compiler_fence(SeqCst);
        if let Some(shield) = shield {
            shield.lower();
        }
        if borrowed_mask.is_some() || thread.deferred.load(Relaxed) != 0 {
            signals::deliver(thread, borrowed_mask);
        }
    }
}
