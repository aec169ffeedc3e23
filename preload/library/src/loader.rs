//! The start of this library, and others that are loaded or unloaded.

use std::ffi::c_int;

use sidewire_runtime::calls;

pub(crate) extern "C" fn construct() {
    calls::start_thread_sanitizer();
    calls::start();
}

/// The start-up code of nearly every object calls this, if it exists, before its constructors.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    if calls::is_due_to_start_early() {
        construct();
    }
    calls::follow_loader();
}

// The loader looks at who calls these, so they must be reached by a jump.
after!(|_file, flags| before_dlopen(flags as c_int) => dlopen);
after!(|namespace, _file| before_dlmopen(namespace) => dlmopen);
after!(|_handle, _| calls::before_unloading() => dlclose);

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
