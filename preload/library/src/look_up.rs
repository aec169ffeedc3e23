//! Functions that are looked up by name, as ctypes, JNA, P/Invoke and interposers do.
//!
//! A look-up gets our export only if it would have found the very function to which that export
//! passes its calls. So no recursion arises, and the calls meet the same interposers as on Linux.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{RTLD_DEFAULT, RTLD_NEXT};
use sidewire_runtime::calls;

use crate::objects::{Object, bytes_at, is_same};
use crate::scope;

// The loader looks at who calls these, so they must be reached by a jump.
jump!(dlsym, |[handle, name, _], caller| {
    choose(handle as _, name as _, None, caller).unwrap_or(real_dlsym() as _)
});
jump!(dlvsym, |[handle, name, version], caller| {
    choose(handle as _, name as _, Some(version as _), caller).unwrap_or(real_dlvsym() as _)
});

/// What a look-up of one of our names would find.
enum Target {
    /// The function to which ours passes its calls on.
    OurNext,
    /// One that may reach the kernel, and for which ours cannot stand.
    Bypass,
    /// Nothing, or a function whose calls we see.
    Harmless,
}

/// The function that answers in place of the real one, if any does.
fn choose(
    handle: *mut c_void,
    name: *const c_char,
    version: Option<*const c_char>,
    caller: *const c_void,
) -> Option<*mut c_void> {
    match handle {
        RTLD_DEFAULT if version.is_none() => return None,
        RTLD_DEFAULT | RTLD_NEXT => {}
        _ => calls::follow_opened_libraries(),
    }
    // SAFETY: these are the program's arguments.
    let target = unsafe {
        Object::ours().symbol(bytes_at(name))?;
        predict(handle, name, version, Object::at(caller))
    };
    match target {
        Target::OurNext => return Some(own_export as _),
        // SAFETY: the name is a C string.
        Target::Bypass if only_opens(unsafe { bytes_at(name) }) => {}
        Target::Bypass => calls::note_unfollowed(
            "dlsym or dlvsym, to get past an interposer or to an older version of a function",
        ),
        Target::Harmless => {}
    }
    None
}

/// Such a function reaches no socket. We export it only to see a number being used again.
fn only_opens(name: &[u8]) -> bool {
    const STARTS: [&[u8]; 11] = [
        b"open",
        b"__open",
        b"fopen",
        b"creat",
        b"eventfd",
        b"signalfd",
        b"timerfd",
        b"memfd",
        b"inotify",
        b"pipe",
        b"socketpair",
    ];
    (STARTS.iter()).any(|start| name.get(..start.len()).is_some_and(|it| is_same(it, start)))
}

unsafe extern "C" fn own_export(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the name is a C string.
    (Object::ours().symbol(unsafe { bytes_at(name) })).unwrap_or_default()
}

/// Leaves no error for `dlerror` if it finds [`Target::OurNext`].
///
/// # Safety
/// As for `dlvsym`, or without a version for `dlsym`.
unsafe fn predict(
    handle: *mut c_void,
    name: *const c_char,
    version: Option<*const c_char>,
    caller: Option<Object>,
) -> Target {
    // SAFETY: the name is a C string.
    let bytes = unsafe { bytes_at(name) };
    // Our symbols have no version, so `dlvsym` passes them over.
    let defines =
        |it: Object| (version.is_none() || it != Object::ours()) && it.symbol(bytes).is_some();
    // Such an interposer gets only the calls that we have passed on.
    if caller.is_some_and(|it| it.is_behind_us() && defines(it)) {
        return Target::Harmless;
    }
    if handle == RTLD_NEXT {
        match caller.and_then(|it| scope::next_from(it, defines)) {
            // Then we find what the caller would.
            next @ Some(_) if next == scope::next_from(Object::ours(), defines) => {}
            // `dlvsym` may pass that one over too.
            Some(next) if next.is_behind_us() || version.is_some() => return Target::Bypass,
            _ => return Target::Harmless,
        }
    }
    // SAFETY: the handle, the name and the version are the program's own for this look-up.
    unsafe {
        let found = match version {
            Some(version) => real_dlvsym()(handle, name, version),
            None => real_dlsym()(handle, name),
        };
        if !found.is_null() && found == real_dlsym()(RTLD_NEXT, name) {
            Target::OurNext
        } else if Object::at(found).is_some_and(Object::is_behind_us) {
            Target::Bypass
        } else {
            Target::Harmless
        }
    }
}

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Dlvsym = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

pub(crate) fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: that is the function's type.
    unsafe { std::mem::transmute::<*mut c_void, Dlsym>(in_c_library(c"dlsym", &REAL)) }
}

fn real_dlvsym() -> Dlvsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: that is the function's type.
    unsafe { std::mem::transmute::<*mut c_void, Dlvsym>(in_c_library(c"dlvsym", &REAL)) }
}

/// Before glibc 2.34, these functions had a library of their own.
fn in_c_library(name: &CStr, known: &AtomicPtr<c_void>) -> *mut c_void {
    if known.load(Relaxed).is_null() {
        let found = Object::all()
            .filter(|it| it.is_named(b"libc.so.6") || it.is_named(b"libdl.so.2"))
            .find_map(|it| it.symbol(name.to_bytes()));
        known.store(found.expect("the C library has it"), Relaxed);
    }
    known.load(Relaxed)
}
