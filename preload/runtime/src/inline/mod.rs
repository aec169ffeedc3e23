//! System calls that skip the C library. Before the first socket is accelerated their sites are
//! redirected into the table of calls, and after that those of each object as it is loaded.

mod loader;
pub(crate) mod strangers;
pub(crate) mod waiters;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::c_long;
use sidewire_control::Unavailable;
use sidewire_control::settings::{self, Rewrite};
use sidewire_sites::{Failure, Handler, Redirected, Rewriter};
use sidewire_sys::{Lock, kernel};

use crate::thread::stacks::on_large_stack;
use crate::thread::{Inside, Thread};

/// The calls by which two processes can come to hold one socket.
pub(crate) const NOTABLE_CALLS: &[&[c_long]] = &[SENDING, RECEIVING, CLOSING, FORKING];
pub(crate) const SENDING: &[c_long] = &[libc::SYS_sendmsg, libc::SYS_sendmmsg];
pub(crate) const RECEIVING: &[c_long] = &[libc::SYS_recvmsg, libc::SYS_recvmmsg];
pub(crate) const CLOSING: &[c_long] = &[
    libc::SYS_close,
    libc::SYS_close_range,
    libc::SYS_dup3,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_dup2,
];
pub(crate) const FORKING: &[c_long] = &[
    libc::SYS_clone,
    libc::SYS_clone3,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_fork,
];

/// So much code is searched in under half a millisecond.
const SMALL_PROGRAM: usize = 128 << 10;

type CatchUp = fn(&Rewriter, bool) -> Result<Redirected, Failure>;

static REWRITER: Rewriter = Rewriter::new();
static CATCH_UP: OnceLock<CatchUp> = OnceLock::new();
static SCANNING: Lock = Lock::new();
/// Threads that have called `dlopen` since their last scan.
static OPENERS: AtomicUsize = AtomicUsize::new(0);
static HAS_SCANNED: AtomicBool = AtomicBool::new(false);
/// Objects are scanned as they are loaded, although the first scan proper has yet to be made.
static IS_BORROWER: AtomicBool = AtomicBool::new(false);

/// Sets the table of calls that sites are redirected to. It lies a layer above this module.
pub(crate) fn redirect_to<H: Handler>() {
    CATCH_UP.get_or_init(|| Rewriter::catch_up::<H>);
}

pub(crate) fn has_scanned() -> bool {
    HAS_SCANNED.load(Acquire)
}

/// Whether each object is scanned as it is loaded.
pub(crate) fn is_following() -> bool {
    has_scanned() || IS_BORROWER.load(Acquire)
}

/// For a borrower, which has yet to run and to make any call unseen. Unlike the first scan, this loads
/// no driver's library, which most such programs never need.
pub(crate) fn scan_at_start() -> Result<(), Unavailable> {
    IS_BORROWER.store(true, Release);
    scan().map(drop)
}

/// For the process's first socket. A site that can pass sockets costs each socket that is older than
/// the scan its acceleration, so where that is cheap to foresee, the scan comes first.
pub(crate) fn should_scan_early() -> bool {
    static HAS_ASKED: AtomicBool = AtomicBool::new(false);
    !has_scanned()
        && !HAS_ASKED.swap(true, Relaxed)
        && sidewire_sites::small_program_may_call(SMALL_PROGRAM, SENDING)
}

fn scan() -> Result<Redirected, Unavailable> {
    let may_rewrite = settings::current().rewrite() != Rewrite::Off;
    (CATCH_UP.get()).map_or(Ok(Redirected::default()), |catch_up| {
        catch_up(&REWRITER, may_rewrite).map_err(|it| Unavailable::Sites(it.to_string()))
    })
}

/// All that needs the loader's lock before the first socket is accelerated.
fn load_and_scan() -> Result<Redirected, Unavailable> {
    sidewire_drivers::load_libraries(settings::current().driver());
    // If it comes this late, the thread that had been waiting for it has done it.
    if has_scanned() {
        return Ok(Redirected::default());
    }
    let first = scan();
    HAS_SCANNED.store(true, Release);
    // Another thread may have loaded an object just then.
    Ok(first?.and(scan()?))
}

/// The first scan. `is_lock_wanted` says whether some thread waits for the lock that the caller holds.
pub(crate) fn scan_first(is_lock_wanted: fn() -> bool) -> Result<Redirected, Unavailable> {
    loader::call(load_and_scan, is_lock_wanted).flatten()
}

/// For an object that is about to run its constructors. Fails if it keeps the process with the kernel.
pub(crate) fn scan_new_objects() -> Result<(), Unavailable> {
    let thread = Thread::current();
    if thread.replace_has_opened_library(false) {
        OPENERS.fetch_sub(1, Relaxed);
    }
    let Some(_inside) = is_following().then(Inside::enter).flatten() else {
        return Ok(());
    };
    SCANNING.acquire(thread.id());
    let outcome = on_large_stack(scan);
    SCANNING.release(thread.id());
    outcome.map(drop)
}

#[inline]
pub(crate) fn may_have_new_objects() -> bool {
    OPENERS.load(Relaxed) > 0
}

/// Does `work` while no object can be loaded or unloaded. `None` for a call from inside the runtime.
pub fn with_objects_loaded<T>(work: impl FnOnce() -> T) -> Option<T> {
    let _inside = Inside::enter()?;
    on_large_stack(|| match kernel::threads().len() {
        // In the child of a `fork`, the loader's lock may be taken for ever.
        1 => Some(work()),
        _ => sidewire_sites::with_objects_loaded(|_| work()),
    })
}

/// Before `dlopen`, whose return we cannot see. A few objects have no start-up code to tell us.
pub fn note_opening_library() {
    if !Thread::current().replace_has_opened_library(true) {
        OPENERS.fetch_add(1, Relaxed);
    }
}

/// A scan holds the loader's lock, which the child of a `fork` would find taken for ever.
pub(crate) fn hold_scans() {
    loader::await_helper();
    SCANNING.acquire(Thread::current().id());
}

pub(crate) fn resume_scans(is_child: bool) {
    if is_child {
        SCANNING.inherit(Thread::current().id());
        loader::note_fork();
    }
    SCANNING.release(Thread::current().id());
}
