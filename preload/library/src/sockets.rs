//! Making, naming and configuring sockets.

use libc::{c_int, c_void, sockaddr, socklen_t};
use sidewire_runtime::calls::{self, is_socket};

use crate::hook::{checked, finish};

wrap! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int = |real| calls::opened_socket(real!(), family, kind, protocol);
    fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int =
        |real| finish(|| calls::accept4(fd, name, length, 0, || checked(real!())), || real!());
    fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int =
        |real| finish(|| calls::accept4(fd, name, length, flags, || checked(real!())), || real!());
}

hook! {
    fn bind(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int,
        if is_socket(fd) => calls::bind(fd, name, length);
    fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int,
        if is_socket(fd) => calls::connect(fd, name, length);
    fn listen(fd: c_int, backlog: c_int) -> c_int,
        if is_socket(fd) => calls::listen(fd, backlog);

    fn shutdown(fd: c_int, how: c_int) -> c_int,
        if is_socket(fd) => calls::shutdown(fd, how);
    fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int,
        if is_socket(fd) => calls::getsockname(fd, name, length);
    fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int,
        if is_socket(fd) => calls::getpeername(fd, name, length);
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int,
        if (calls::note_option(level, name), is_socket(fd)).1 => calls::setsockopt(fd, level, name, value, length);
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int,
        if is_socket(fd) => calls::getsockopt(fd, level, name, value, length);
}
