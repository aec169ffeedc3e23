//! System calls that skip the C library. Before the first socket is accelerated their sites are
//! redirected into the table of calls, and after that those of each object as it is loaded.

mod catching_up;
mod loader;
pub(crate) mod strangers;
pub(crate) mod unseen_sharing;
mod waiters;

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use sidewire_control::settings::Rewrite;
use sidewire_control::{Reason, Unavailable};
use sidewire_sites::{Failure, Handler, Redirected, Rewriter};
use sidewire_sys::kernel;

use crate::lock::Lock;
use crate::runtime::Runtime;
use crate::section::{self, Section};
use crate::socket::Origin;
use crate::thread::stacks::on_large_stack;
use crate::thread::{Inside, Thread};
use crate::{network, process, start};

type CatchUp = fn(&Rewriter, bool) -> Result<Redirected, Failure>;

static REWRITER: Rewriter = Rewriter::new();
static CATCH_UP: OnceLock<CatchUp> = OnceLock::new();
static SCANNING: Lock = Lock::new();
/// Threads that have called `dlopen` since their last scan.
static OPENERS: AtomicUsize = AtomicUsize::new(0);
static HAS_SCANNED: AtomicBool = AtomicBool::new(false);

/// Names the table, which lies a layer above.
pub(crate) fn redirect_to<H: Handler>() {
    CATCH_UP.get_or_init(|| Rewriter::catch_up::<H>);
}

fn has_scanned() -> bool {
    HAS_SCANNED.load(Acquire)
}

fn scan() -> Result<Redirected, Unavailable> {
    let may_rewrite = start::settings().rewrite() != Rewrite::Off;
    (CATCH_UP.get()).map_or(Ok(Redirected::default()), |catch_up| {
        catch_up(&REWRITER, may_rewrite).map_err(|it| Unavailable::Sites(it.to_string()))
    })
}

/// All that needs the loader's lock before the first socket is accelerated.
fn load_and_scan() -> Result<Redirected, Unavailable> {
    sidewire_drivers::load_libraries(start::settings().driver());
    // If it comes this late, the thread that had been waiting for it has done it.
    if has_scanned() {
        return Ok(Redirected::default());
    }
    let first = scan();
    HAS_SCANNED.store(true, Release);
    // Another thread may have loaded an object just then.
    Ok(first?.and(scan()?))
}

/// For an object that is about to run its constructors. Takes the runtime's lock only if that
/// object keeps the process with the kernel, since its holder may be waiting for the loader's.
pub fn follow_loader() {
    if Thread::current().has_opened_library.replace(false) {
        OPENERS.fetch_sub(1, Relaxed);
    }
    if has_scanned()
        && let Some(inside) = Inside::enter()
    {
        SCANNING.acquire();
        let outcome = on_large_stack(scan);
        SCANNING.release();
        if let Err(failure) = outcome {
            Section::lock(inside).with_room(|runtime| runtime.rule_out(failure));
        }
    }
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
    if !Thread::current().has_opened_library.replace(true) {
        OPENERS.fetch_add(1, Relaxed);
    }
}

/// For a call that may come between such an object's loading and its use of a socket.
#[inline]
pub fn follow_opened_libraries() {
    if OPENERS.load(Relaxed) > 0 {
        follow_loader();
    }
}

/// A scan holds the loader's lock, which the child of a `fork` would find taken for ever.
pub(crate) fn hold_scans() {
    loader::await_helper();
    SCANNING.acquire();
}

pub(crate) fn resume_scans(is_child: bool) {
    if is_child {
        SCANNING.forget_waiters();
        loader::forget_helper();
    }
    SCANNING.release();
}

impl Runtime {
    /// Fails unless every call that the program makes on the socket `fd` will reach us.
    pub(crate) fn check_calls_are_seen(&mut self, fd: RawFd) -> Result<(), Reason> {
        // The child of a `fork` that we did not see.
        if !has_scanned() && !process::is_owner() {
            return Err(Reason::Stranded);
        }
        self.check_room_to_scan(fd)?;
        if self.scan_once()
            && let Some(key) = crate::table::socket(fd)
            && self.sockets[key].origin != Origin::Received
        {
            self.check_unchanged(key)?;
        }
        self.sharing.ruled_out.clone().map_or(Ok(()), Err)
    }

    /// A scan that fails for want of descriptors would keep the process with the kernel for good.
    fn check_room_to_scan(&self, fd: RawFd) -> Result<(), Unavailable> {
        match has_scanned() || self.sharing.ruled_out.is_some() {
            true => Ok(()),
            false => network::check_descriptors(fd),
        }
    }

    /// Says whether this was the first scan, and the program may have made calls that we missed.
    /// Nothing is accelerated yet, and no socket leaves the table unless it was closed unseen.
    #[cold]
    pub(crate) fn scan_once(&mut self) -> bool {
        if has_scanned() || self.sharing.ruled_out.is_some() {
            return false;
        }
        let found = loader::call(load_and_scan, section::is_wanted);
        let caught_up = match found.flatten() {
            Ok(found) if found.sites.is_empty() => (strangers::expect_none(), Ok(false)).1,
            Ok(found) => self.catch_up(&found).map(|()| true),
            Err(cause) => Err(cause),
        };
        caught_up.unwrap_or_else(|cause| {
            self.sharing.ruled_out = Some(cause.into());
            false
        })
    }
}
