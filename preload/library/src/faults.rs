//! Lets a test bring about what cannot be had on demand.

use std::ffi::{CStr, c_char};

/// Says whether there is such a fault.
///
/// # Safety
/// The name is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn sidewire_inject(fault: *const c_char, value: i64) -> bool {
    // SAFETY: the test passes a C string.
    sidewire_runtime::faults::inject(unsafe { CStr::from_ptr(fault) }.to_bytes(), value)
}
