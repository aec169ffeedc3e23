//! The calling thread's users and capabilities, and those that the service thread is to have.

use std::ptr;
use std::sync::{Mutex, PoisonError};

use libc::uid_t;
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use sidewire_sys::syscall;

/// What the program has set its own to, until the service thread has followed. Only the holder of
/// the home lock uses it.
static WISH: Mutex<Option<CapabilitySets>> = Mutex::new(None);

pub(crate) fn wish_for(sets: CapabilitySets) {
    *WISH.lock().unwrap_or_else(PoisonError::into_inner) = Some(sets);
}

pub(crate) fn take_wish() -> Option<CapabilitySets> {
    WISH.lock().unwrap_or_else(PoisonError::into_inner).take()
}

/// Has the service thread follow a `capset`. A program that knows of one thread believes that the
/// whole process has changed.
pub(crate) fn hold_at_most(sets: CapabilitySets) {
    let own = held();
    let sets = CapabilitySets {
        effective: sets.effective & own.permitted,
        permitted: sets.permitted & own.permitted,
        inheritable: sets.inheritable & own.inheritable,
    };
    let _ = thread::set_capabilities(None, sets);
}

pub(crate) fn held() -> CapabilitySets {
    thread::capabilities(None).unwrap_or(CapabilitySets {
        effective: CapabilitySet::empty(),
        permitted: CapabilitySet::empty(),
        inheritable: CapabilitySet::empty(),
    })
}

/// The real, effective and saved users.
pub(crate) fn users() -> [uid_t; 3] {
    let mut users = [uid_t::MAX; 3];
    let [real, effective, saved] = users.each_mut().map(ptr::from_mut);
    // SAFETY: the kernel writes one user to each.
    let _ = unsafe { syscall!(SYS_getresuid, real, effective, saved) };
    users
}
