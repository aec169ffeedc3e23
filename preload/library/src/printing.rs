//! `dprintf`, which the C library ends in a `write` that cannot be interposed.

use std::ptr;

use libc::{c_char, c_int, c_void};
use sidewire_runtime::calls::is_socket;

/// Both architectures pass a `va_list` by its address.
type Arguments = *mut c_void;

unsafe extern "C" {
    fn __vasprintf_chk(
        text: *mut *mut c_char,
        checks: c_int,
        format: *const c_char,
        arguments: Arguments,
    ) -> c_int;
}

wrap! {
    fn vdprintf(fd: c_int, format: *const c_char, arguments: Arguments) -> c_int =
        |real| if is_socket(fd) { print(fd, 0, format, arguments) } else { real!() };
    fn __vdprintf_chk(fd: c_int, checks: c_int, format: *const c_char, arguments: Arguments) -> c_int =
        |real| if is_socket(fd) { print(fd, checks, format, arguments) } else { real!() };
}

/// # Safety
/// As for `__vdprintf_chk`.
unsafe fn print(fd: c_int, checks: c_int, format: *const c_char, arguments: Arguments) -> c_int {
    let mut text = ptr::null_mut();
    // SAFETY: the program's arguments suit its format. The text is `length` bytes from `malloc`.
    unsafe {
        let Ok(length) = usize::try_from(__vasprintf_chk(&mut text, checks, format, arguments))
        else {
            return -1;
        };
        let mut written = 0;
        while written < length
            && let Ok(more) =
                usize::try_from(libc::write(fd, text.add(written).cast(), length - written))
        {
            written += more;
        }
        libc::free(text.cast());
        if written == length {
            length as c_int
        } else {
            -1
        }
    }
}

with_list!(dprintf => vdprintf, named: 2, list in "rdx" or "x2");
with_list!(__dprintf_chk => __vdprintf_chk, named: 3, list in "rcx" or "x3");
