//! Libraries that are loaded later, and functions that are looked up by name.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use sidewire_runtime::calls;

/// The start-up code of nearly every object calls this, if it exists, before its constructors.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    calls::follow_loader();
}

// The loader looks at who calls these, so they must be reached by a jump.
after!(|_file, flags| before_dlopen(flags as c_int) => dlopen);
after!(|namespace, _file| before_dlmopen(namespace) => dlmopen);
jump!(dlsym, |handle, _name| match handle as *mut c_void {
    libc::RTLD_DEFAULT | libc::RTLD_NEXT => real_dlsym() as *mut c_void,
    _ => look_up as *mut c_void,
});

fn before_dlopen(flags: c_int) {
    calls::note_opening_library();
    if flags & libc::RTLD_DEEPBIND != 0 {
        calls::before_unfollowed("RTLD_DEEPBIND, which binds a library straight to the C library");
    }
}

fn before_dlmopen(namespace: usize) {
    if namespace != 0 {
        calls::before_unfollowed("dlmopen, which loads a second C library");
    }
}

type LookUp = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

pub(crate) fn real_dlsym() -> LookUp {
    const FIRST_VERSION: &CStr = match cfg!(target_arch = "x86_64") {
        true => c"GLIBC_2.2.5",
        false => c"GLIBC_2.17",
    };
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: the C library has that function, in that version.
    unsafe {
        if REAL.load(Relaxed).is_null() {
            let real = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr());
            REAL.store(real, Relaxed);
        }
        std::mem::transmute::<*mut c_void, LookUp>(REAL.load(Relaxed))
    }
}

/// `dlsym` in a library of the caller's choice, as ctypes, JNA and P/Invoke use it. Where that
/// finds a function which one of ours passes its calls on to, the caller gets ours.
unsafe extern "C" fn look_up(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    calls::follow_opened_libraries();
    // SAFETY: these are the program's arguments.
    let (found, name) = unsafe { (real_dlsym()(handle, name), CStr::from_ptr(name)) };
    if found.is_null() {
        return found;
    }
    // SAFETY: the name is a C string, and `dlerror` keeps our failures from the program.
    unsafe {
        let is_next = real_dlsym()(libc::RTLD_NEXT, name.as_ptr()) == found;
        let ours = is_next.then(|| own_export(name, found)).flatten();
        libc::dlerror();
        ours.unwrap_or(found)
    }
}

/// Our library's handle also finds what the libraries that it needs have.
unsafe fn own_export(name: &CStr, next: *mut c_void) -> Option<*mut c_void> {
    static HANDLE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let object_of = |address| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: it fills in the description if it succeeds.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    let this = object_of(HANDLE.as_ptr().cast_const().cast())?;
    // SAFETY: the library is loaded under that name.
    unsafe {
        if HANDLE.load(Relaxed).is_null() {
            HANDLE.store(
                libc::dlopen(this.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD),
                Relaxed,
            );
        }
        let address = real_dlsym()(HANDLE.load(Relaxed), name.as_ptr());
        (address != next && object_of(address)?.dli_fbase == this.dli_fbase).then_some(address)
    }
}
