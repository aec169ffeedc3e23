//! The hooks for `fork`, `exec`, spawning and the exit.

pub(crate) mod spawning;

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::{mem, ptr};

use libc::{c_int, c_void};

use crate::borrowing::channel::Channel;
use crate::borrowing::program::Program;
use crate::section::{self, Section};
use crate::socket::strict;
use crate::thread::{Thread, checkers};
use crate::{heap, identity, inline, service, shard};
use spawning::Launch;

/// The thread that holds the home lock across a `fork`.
static FORKING: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static SUSPENDS: Cell<bool> = const { Cell::new(false) };
}

/// For a fork that will keep this thread, and so the home lock, until the child has called `exec`.
pub(crate) fn expect_suspension() {
    SUSPENDS.set(true);
}

/// The child's channel meanwhile. Only that thread uses it.
static CHANNEL: Mutex<Option<Channel>> = Mutex::new(None);

fn take_channel() -> Option<Channel> {
    CHANNEL
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take()
}

unsafe extern "C" {
    fn fcloseall() -> c_int;
    fn __cxa_atexit(
        run: extern "C" fn(*mut c_void, c_int),
        argument: *mut c_void,
        library: *mut c_void,
    ) -> c_int;
}

pub(crate) fn follow() {
    identity::take_ownership();
    // SAFETY: the handlers are plain functions of a library that is never unloaded. Registered
    // this early and for no library, `at_exit` runs after the program's handlers and destructors.
    unsafe {
        // The heap's lock must be taken after `before_fork`, which allocates.
        libc::pthread_atfork(
            Some(heap::before_fork),
            Some(heap::after_fork_in_parent),
            Some(heap::after_fork_in_child),
        );
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        __cxa_atexit(at_exit, ptr::null_mut(), ptr::null_mut());
    }
}

fn this_thread() -> u64 {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() }
}

/// Wraps a way of forking that runs no fork handlers. `is_child` tells from its result.
pub fn fork_unannounced<T>(real: impl FnOnce() -> T, is_child: impl FnOnce(&T) -> bool) -> T {
    before_fork();
    heap::before_fork();
    let result = real();
    if is_child(&result) {
        in_child()
    } else {
        heap::after_fork_in_parent();
        in_parent()
    }
    result
}

/// The home lock is held across the `fork`.
extern "C" fn before_fork() {
    let Some(mut section) = Section::enter() else {
        return;
    };
    let channel = section.with_room(|section| section.process().before_fork(!SUSPENDS.take()));
    identity::note_birth();
    *CHANNEL.lock().unwrap_or_else(PoisonError::into_inner) = channel;
    inline::hold_scans();
    FORKING.store(this_thread(), Relaxed);
    mem::forget(section);
}

fn after_fork(is_child: bool) -> Option<Section> {
    FORKING
        .compare_exchange(this_thread(), 0, Relaxed, Relaxed)
        .ok()?;
    if is_child {
        Thread::current().become_the_only_one();
        shard::forget_others(Thread::current());
    }
    inline::resume_scans(is_child);
    // SAFETY: `before_fork` forgot a section on this thread.
    Some(unsafe { Section::resume() })
}

extern "C" fn in_parent() {
    if let Some(_section) = after_fork(false) {
        drop(take_channel());
    }
    identity::note_birth();
}

/// For a child that [`fork_unannounced`] does not return to.
pub extern "C" fn in_child() {
    heap::after_fork_in_child();
    if let Some(mut section) = after_fork(true) {
        let parent = identity::take_ownership();
        // Another thread may have made a note since the last was counted.
        identity::note_birth();
        service::forget();
        section.with_room(|section| section.process().start_afresh(parent, take_channel()));
        strict::forget_parent();
        inline::strangers::note_inherited();
    }
}

/// The C library also passes the status.
extern "C" fn at_exit(_: *mut c_void, status: c_int) {
    if strict::exit_status(status) != status {
        // SAFETY: it is what `exit` would do next. Unlike `fflush`, it waits for no stream's lock.
        unsafe { fcloseall() };
    }
    exiting(status);
}

/// [`before_exit`], which ends the process itself if `--strict` has another status for it.
pub fn exiting(status: c_int) {
    before_exit();
    if strict::exit_status(status) != status && identity::is_owner() {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { sidewire_sys::syscall!(SYS_exit_group, strict::exit_status(status)) };
    }
}

/// Closes every connection. The home lock is then kept, so that other threads stop at their next
/// call rather than see their sockets fail.
pub fn before_exit() {
    if let Some(mut section) = identity::is_owner().then(Section::enter).flatten() {
        if section.process().has_had_rings() {
            section.with_room(|section| section.process().close_all_rings());
        }
        if section.engine.links.is_empty() {
            return;
        }
        section.with_room(|section| section.process().before_exit());
        checkers::note_lock(false);
        mem::forget(section);
    }
}

/// Wraps an `exec`, or another call that ends the program unseen unless it fails.
///
/// # Safety
/// `program` has the arguments of that call.
pub unsafe fn exec<T>(program: Program, real: impl FnOnce() -> T) -> T {
    let mut launch = None;
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        match identity::is_owner() {
            true => section::visit(|process| {
                let channels = process.before_exec(|| program.will_load_us(false));
                launch = Some(Launch::new(channels, true));
            }),
            false => spawning::exec_in_vfork_child(program),
        }
    }
    let result = real();
    if let Some(mut launch) = launch.filter(|_| identity::is_owner()) {
        launch.finish();
    }
    result
}
