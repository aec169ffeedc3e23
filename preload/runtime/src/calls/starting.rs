//! Starting the runtime, with the table of calls as the target of rewritten sites.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use libc::c_long;
use rustix::io::Errno;
use sidewire_control::Unavailable;
use sidewire_control::settings::{self, Rewrite};
use sidewire_sys::valgrind;

use super::numbered::{self, Words};
use crate::borrowing::channel::Channel;
use crate::borrowing::program;
use crate::{identity, inline, section, table};

/// What the program did before the start that we cannot follow.
static UNFOLLOWED: OnceLock<&str> = OnceLock::new();

struct Table;

impl sidewire_sites::Handler for Table {
    const NOTABLE: &[&[c_long]] = inline::NOTABLE_CALLS;

    fn matters(number: c_long) -> bool {
        numbered::concerns_us(number)
    }

    /// valgrind's own translations of the program are such code.
    fn heeds_generated_code() -> bool {
        !valgrind::is_running() && !settings::current().trusts_generated_code()
    }

    #[inline]
    unsafe fn handle(number: c_long, words: Words) -> Option<Result<usize, Errno>> {
        // SAFETY: a rewritten site passes the registers with which the program made call `number`.
        unsafe { numbered::attempt(number, words) }
    }
}

/// Prepares the runtime. Only the first call does anything. It opens no device and starts no thread.
pub fn start() {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    crate::start::start();
    if identity::is_enabled() && !HAS_STARTED.load(Relaxed) {
        inline::redirect_to::<Table>();
        HAS_STARTED.store(true, Relaxed);
        borrow_inherited();
        inline::strangers::note_inherited();
        fence(SeqCst);
        if let Some(what) = UNFOLLOWED.get() {
            note_unfollowed(what);
        }
        super::generating::heed_generator();
        // A socket that we do not see being made could not be judged.
        let insists = settings::current().insists_on_sockets();
        if insists || settings::current().rewrite() == Rewrite::Start {
            section::visit(|process| {
                process.scan_once();
                if let Some(cause) = process.sharing().ruled_out().filter(|_| insists) {
                    crate::start::refuse(cause);
                }
            });
        }
    } else if crate::start::has_stayed_disabled() && !HAS_STARTED.swap(true, Relaxed) {
        borrow_inherited();
    }
}

/// For an object that is about to run its constructors, before ours. They may use an inherited socket.
pub fn is_due_to_start_early() -> bool {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    // The C library must have started.
    program::has_environment() && !HAS_LOOKED.swap(true, Relaxed) && Channel::is_any_inherited()
}

/// A program that has been started as a borrower must have each use of those sockets seen, or else ask
/// for all of them now.
fn borrow_inherited() {
    program::note_library();
    let channels = Channel::inherited();
    if channels.is_empty() {
        return;
    }
    section::visit(|process| {
        if process.borrow_from(channels)
            && !(identity::is_enabled() && inline::scan_at_start().is_ok())
        {
            process.claim_all(table::all_borrowed());
        }
    });
}

/// Gives the whole process to the kernel, now or at the start. The caller may be an allocator or a
/// sanitizer that is itself starting, so this does not start the runtime.
#[cold]
pub fn note_unfollowed(what: &'static str) {
    if !identity::is_enabled() {
        UNFOLLOWED.get_or_init(|| what);
        // Another thread may be starting it, and one of us must see the other.
        fence(SeqCst);
    }
    if identity::is_owner() {
        section::visit(|process| process.rule_out(Unavailable::Unfollowed(what)));
    }
}
