//! System calls that skip the C library. Before the first socket is accelerated their sites are
//! redirected into the table of calls, and after that those of each object as it is loaded.

mod catching_up;
pub(crate) mod strangers;
mod waiters;

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use sidewire_sites::{Failure, Handler, Rewriter};

use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::section::Section;
use crate::settings::Rewrite;
use crate::socket::Origin;
use crate::thread::Inside;
use crate::thread::stacks::on_large_stack;
use crate::{Unavailable, start};

type CatchUp = fn(&Rewriter, bool) -> Result<Vec<u64>, Failure>;

static REWRITER: Rewriter = Rewriter::new();
static CATCH_UP: OnceLock<CatchUp> = OnceLock::new();
static HAS_SCANNED: AtomicBool = AtomicBool::new(false);

/// Names the table, which lies a layer above.
pub(crate) fn redirect_to<H: Handler>() {
    CATCH_UP.get_or_init(|| Rewriter::catch_up::<H>);
}

fn has_scanned() -> bool {
    HAS_SCANNED.load(Acquire)
}

/// Gives the sites that it has redirected.
fn scan() -> Result<Vec<u64>, Failure> {
    let may_rewrite = start::settings().rewrite() != Rewrite::Off;
    (CATCH_UP.get()).map_or(Ok(Vec::new()), |catch_up| catch_up(&REWRITER, may_rewrite))
}

/// For whenever an object may have been loaded. Takes the runtime's lock only if that object keeps
/// the process with the kernel, since its holder may be waiting for the loader's.
#[inline]
pub fn follow_loader() {
    if has_scanned()
        && let Some(inside) = Inside::enter()
        && let Err(failure) = on_large_stack(scan)
    {
        Section::lock(inside).with_room(|runtime| runtime.rule_out(failure.into()));
    }
}

impl Runtime {
    /// Fails unless every call that the program makes on the socket `fd` will reach us.
    pub(crate) fn check_calls_are_seen(&mut self, fd: RawFd) -> Result<(), Reason> {
        if self.scan_once()
            && let Some(key) = crate::table::socket(fd)
            && self.sockets[key].origin != Origin::Received
        {
            self.check_unchanged(key)?;
        }
        self.sharing.ruled_out.clone().map_or(Ok(()), Err)
    }

    /// Says whether this was the first scan, and the program may have made calls that we missed.
    /// Nothing is accelerated yet, and no socket leaves the table unless it was closed unseen.
    #[cold]
    pub(crate) fn scan_once(&mut self) -> bool {
        if has_scanned() || self.sharing.ruled_out.is_some() {
            return false;
        }
        let first = scan();
        HAS_SCANNED.store(true, Release);
        // Another thread may have loaded an object just then.
        let sites = first.and_then(|sites| scan().map(|later| [sites, later].concat()));
        let caught_up = match sites {
            Ok(sites) if sites.is_empty() => Ok(false),
            Ok(sites) => self.catch_up(&sites).map(|()| true),
            Err(failure) => Err(Unavailable::from(failure)),
        };
        let strangers = strangers::take();
        caught_up.unwrap_or_else(|cause| {
            for (fd, _) in strangers {
                start::warn_unavailable(&cause, false);
                self.record_reason(fd, cause.clone().into());
            }
            self.sharing.ruled_out = Some(cause.into());
            false
        })
    }
}
