//! Calls that go through the C library, where a preloaded one sees them.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;

/// The function of the C library, and the system call, that [`mark`] uses.
pub(crate) const MARK: &str = "getppid";

/// Ends one stretch of a program under callgrind or strace, and starts the next.
pub(crate) fn mark() {
    std::hint::black_box(std::os::unix::process::parent_id());
}

pub(crate) fn check<T: From<i8> + PartialEq>(result: T) -> io::Result<T> {
    match result == T::from(-1) {
        true => Err(io::Error::last_os_error()),
        false => Ok(result),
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
