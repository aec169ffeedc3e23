//! What the sanitizers have to be told.

use std::ffi::c_char;

/// AddressSanitizer refuses to start behind another library, for fear of one that replaces `malloc`.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Our thread makes every `fork` a threaded one, after which ThreadSanitizer would end a child
/// that starts a thread.
#[unsafe(no_mangle)]
extern "C" fn __tsan_default_options() -> *const c_char {
    c"die_after_fork=0".as_ptr()
}
