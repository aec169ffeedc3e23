//! Stacks of our own. A program may give a thread 16 KiB, and opening a device takes more.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use sidewire_sys::valgrind;

/// Three times our deepest chain of calls.
const SIZE: usize = 128 << 10;
/// The largest page that Linux has.
const GUARD: usize = 64 << 10;

static SPARES: [AtomicPtr<u8>; 16] = [const { AtomicPtr::new(ptr::null_mut()) }; 16];

/// What a read or write has to look into before it takes a lock. It is one word, so that a call with
/// neither pays one test.
static DETOURS: AtomicU8 = AtomicU8::new(0);
const CARE: u8 = 1;
const LOCAL_CALLS: u8 = 2;

#[inline]
pub(crate) fn has_detours() -> bool {
    DETOURS.load(Relaxed) != 0
}

/// Whether the process has had a local connection.
#[inline]
pub(crate) fn has_local_calls() -> bool {
    DETOURS.load(Relaxed) & LOCAL_CALLS != 0
}

pub(crate) fn note_local_calls() {
    if !has_local_calls() {
        DETOURS.fetch_or(LOCAL_CALLS, Relaxed);
    }
}

/// Whether some thread may have too little stack for us, memory has run out, or a checker watches.
/// Even the hot path then takes the careful way.
#[inline]
pub(crate) fn needs_care() -> bool {
    DETOURS.load(Relaxed) & CARE != 0
}

pub(crate) fn ask_for_care() {
    DETOURS.fetch_or(CARE, Relaxed);
}

/// Hears of each stack that the program asks the C library for.
pub fn note_stack(size: usize) {
    if size < SIZE {
        ask_for_care();
    }
}

/// Stays on the caller's stack if there is no memory for another. `work` must not unwind.
#[inline(never)]
pub(crate) fn on_large_stack<T>(work: impl FnOnce() -> T) -> T {
    let Some(mapping) = take() else {
        return work();
    };
    let bottom = mapping.wrapping_add(GUARD);
    let name = valgrind::register_stack(bottom.addr()..bottom.addr() + SIZE);
    // SAFETY: the memory is this call's alone, and aligned to a page.
    let result = unsafe { psm::on_stack(bottom, SIZE, work) };
    valgrind::deregister_stack(name);
    give_back(mapping);
    result
}

fn take() -> Option<*mut u8> {
    let spares = SPARES.iter().filter(|spare| !spare.load(Relaxed).is_null());
    let mut spares = spares.map(|spare| spare.swap(ptr::null_mut(), Acquire));
    spares.find(|spare| !spare.is_null()).or_else(map)
}

fn map() -> Option<*mut u8> {
    let (access, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::STACK,
    );
    // SAFETY: the kernel chooses a free address, and the guard is part of the new mapping.
    unsafe {
        let mapping = mm::mmap_anonymous(ptr::null_mut(), GUARD + SIZE, access, flags).ok()?;
        let _ = mm::mprotect(mapping, GUARD, MprotectFlags::empty());
        Some(mapping.cast())
    }
}

fn give_back(mapping: *mut u8) {
    let keeps = |spare: &AtomicPtr<u8>| {
        spare
            .compare_exchange(ptr::null_mut(), mapping, Release, Relaxed)
            .is_ok()
    };
    if !SPARES.iter().any(keeps) {
        // SAFETY: nothing runs on it any more.
        let _ = unsafe { mm::munmap(mapping.cast(), GUARD + SIZE) };
    }
}
