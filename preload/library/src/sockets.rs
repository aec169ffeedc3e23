//! Making, naming and configuring sockets.

use libc::{c_int, c_void, sockaddr, socklen_t};

hook! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int
        = Socket(family, kind, protocol);
    fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int
        = Accept(fd, name, length);
    fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int
        = Accept4(fd, name, length, flags);
    fn bind(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int
        = Bind(fd, name, length);
    fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int
        = Connect(fd, name, length);
    fn __connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int
        = Connect(fd, name, length);
    fn listen(fd: c_int, backlog: c_int) -> c_int
        = Listen(fd, backlog);

    fn shutdown(fd: c_int, how: c_int) -> c_int
        = Shutdown(fd, how);
    fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int
        = Getsockname(fd, name, length);
    fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int
        = Getpeername(fd, name, length);
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int
        = Setsockopt(fd, level, name, value, length);
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int
        = Getsockopt(fd, level, name, value, length);
}

/// The C library's own makes its `ioctl` out of our sight.
#[unsafe(no_mangle)]
extern "C" fn sockatmark(fd: c_int) -> c_int {
    let mut is_at_mark = 0;
    // SAFETY: the request writes one integer.
    match unsafe { libc::ioctl(fd, sidewire_runtime::calls::SIOCATMARK, &raw mut is_at_mark) } {
        -1 => -1,
        _ => is_at_mark,
    }
}
