//! Calls that go through the C library, where a preloaded one sees them.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

/// The function of the C library, and the system call, that [`mark`] uses.
pub(crate) const MARK: &str = "getppid";

/// Ends one stretch of a program under callgrind or strace, and starts the next.
pub(crate) fn mark() {
    std::hint::black_box(std::os::unix::process::parent_id());
}

pub(crate) fn check(result: c_int) -> io::Result<c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

pub(crate) fn set_option<T>(
    socket: &impl AsRawFd,
    level: c_int,
    name: c_int,
    value: T,
) -> io::Result<()> {
    let (value, length) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the value is as long as stated.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length) }).map(drop)
}

/// A reset leaves neither end anything to repeat into a later turn.
pub(crate) fn reset_on_close(connection: &impl AsRawFd) -> io::Result<()> {
    let at_once = libc::linger {
        l_onoff: 1,
        l_linger: 0,
    };
    set_option(connection, libc::SOL_SOCKET, libc::SO_LINGER, at_once)
}

/// Sends no bytes by the C library's own function, past a preloaded one, which `dlvsym` leaves out.
pub(crate) fn send_nothing_unseen(socket: &impl AsRawFd) -> io::Result<()> {
    type Send = unsafe extern "C" fn(c_int, *const c_void, usize, c_int) -> isize;
    // SAFETY: the names are C strings, and that is the function's type.
    static SEND: LazyLock<Option<Send>> = LazyLock::new(|| unsafe {
        let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY);
        let version = if cfg!(target_arch = "x86_64") {
            c"GLIBC_2.2.5"
        } else {
            c"GLIBC_2.17"
        };
        std::mem::transmute::<*mut c_void, Option<Send>>(libc::dlvsym(
            library,
            c"send".as_ptr(),
            version.as_ptr(),
        ))
    });
    let (send, flags) = (
        SEND.expect("glibc has it"),
        libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT,
    );
    // SAFETY: it reads no byte.
    check(unsafe { send(socket.as_raw_fd(), c"".as_ptr().cast(), 0, flags) } as c_int).map(drop)
}
