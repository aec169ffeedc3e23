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
        RTLD_DEFAULT if version.is_none() => {
            // SAFETY: the name is a C string.
            return unsafe { is_only_ours(name) }.then_some(nothing as _);
        }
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

/// Whether a look-up would find nothing but for our export. A program that asks for a function which
/// the C library is too old to have must take its own way round.
///
/// # Safety
/// The name is a C string.
unsafe fn is_only_ours(name: *const c_char) -> bool {
    const RECENT: [&[u8]; 6] = [
        b"_Fork",
        b"close_range",
        b"closefrom",
        b"epoll_pwait2",
        b"execveat",
        b"posix_spawn_file_actions_addclosefrom_np",
    ];
    // SAFETY: the name is a C string.
    unsafe {
        let bytes = bytes_at(name);
        RECENT.iter().any(|it| is_same(it, bytes))
            && real_dlsym()(RTLD_NEXT, name).is_null()
            && Some(real_dlsym()(RTLD_DEFAULT, name)) == Object::ours().symbol(bytes)
    }
}

/// Fails as `dlsym` does, with a message for `dlerror`.
unsafe extern "C" fn nothing(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the name is a C string. The loader must see us as the caller, so this is no jump.
    std::hint::black_box(unsafe { real_dlsym()(RTLD_NEXT, name) })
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
        if !found.is_null() && is_same_function(bytes, found, next_function(name)) {
            Target::OurNext
        } else if Object::at(found).is_some_and(Object::is_behind_us) {
            Target::Bypass
        } else {
            Target::Harmless
        }
    }
}

/// Before glibc 2.34, libpthread has copies of some of the C library's functions.
fn is_same_function(name: &[u8], one: *mut c_void, other: *mut c_void) -> bool {
    let is_current = |address| Object::c_library().any(|it| it.symbol(name) == Some(address));
    one == other || is_current(one) && is_current(other)
}

/// The function to which an export passes its calls on. Before glibc 2.36, `RTLD_NEXT` gives the
/// oldest version, such as the `posix_spawn` that hands a file of unknown format to the shell.
///
/// # Safety
/// The name is a C string.
pub(crate) unsafe fn next_function(name: *const c_char) -> *mut c_void {
    // SAFETY: the name is a C string.
    let (found, name) = unsafe { (real_dlsym()(RTLD_NEXT, name), bytes_at(name)) };
    let owner = Object::c_library().find(|it| it.has_version_at(name, found));
    owner.and_then(|it| it.symbol(name)).unwrap_or(found)
}

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Dlvsym = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: that is the function's type.
    unsafe { std::mem::transmute::<*mut c_void, Dlsym>(in_c_library(c"dlsym", &REAL)) }
}

fn real_dlvsym() -> Dlvsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: that is the function's type.
    unsafe { std::mem::transmute::<*mut c_void, Dlvsym>(in_c_library(c"dlvsym", &REAL)) }
}

fn in_c_library(name: &CStr, known: &AtomicPtr<c_void>) -> *mut c_void {
    if known.load(Relaxed).is_null() {
        let found = Object::c_library().find_map(|it| it.symbol(name.to_bytes()));
        known.store(found.expect("the C library has it"), Relaxed);
    }
    known.load(Relaxed)
}
