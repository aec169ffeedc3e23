//! Reading and writing. A fortified call whose buffer is too small is the C library's to abort.

use std::ptr::{null, null_mut};

use libc::{c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use sidewire_runtime::calls::{self, has_warm_up_flag, is_socket};

hook! {
    fn read(fd: c_int, start: *mut c_void, length: usize) -> isize [SYS_read],
        if is_socket(fd) => calls::read(fd, start, length);
    fn __read_chk(fd: c_int, start: *mut c_void, length: usize, room: usize) -> isize,
        if is_socket(fd) && length <= room => calls::read(fd, start, length);
    fn readv(fd: c_int, buffers: *const iovec, count: c_int) -> isize,
        if is_socket(fd) => calls::readv(fd, buffers, count, -1, 0);
    fn preadv2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        if is_socket(fd) => calls::readv(fd, buffers, count, offset, flags);
    fn preadv64v2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        if is_socket(fd) => calls::readv(fd, buffers, count, offset, flags);
    fn recv(fd: c_int, start: *mut c_void, length: usize, flags: c_int) -> isize,
        if is_socket(fd) => calls::recvfrom(fd, start, length, flags, null_mut(), null_mut());
    fn __recv_chk(fd: c_int, start: *mut c_void, length: usize, room: usize, flags: c_int) -> isize,
        if is_socket(fd) && length <= room => calls::recvfrom(fd, start, length, flags, null_mut(), null_mut());
    fn recvfrom(fd: c_int, start: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize,
        if is_socket(fd) => calls::recvfrom(fd, start, length, flags, name, name_length);
    fn __recvfrom_chk(fd: c_int, start: *mut c_void, length: usize, room: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize,
        if is_socket(fd) && length <= room => calls::recvfrom(fd, start, length, flags, name, name_length);
    fn recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> isize,
        if is_socket(fd) => calls::recvmsg(fd, header, flags);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int,
        if is_socket(fd) => calls::recvmmsg(fd, messages, count, flags, timeout);

    fn write(fd: c_int, start: *const c_void, length: usize) -> isize [SYS_write],
        if is_socket(fd) => calls::sendto(fd, start, length, 0, null(), 0);
    fn writev(fd: c_int, buffers: *const iovec, count: c_int) -> isize [SYS_writev],
        if is_socket(fd) => calls::writev(fd, buffers, count, -1, 0);
    fn pwritev2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        if is_socket(fd) => calls::writev(fd, buffers, count, offset, flags);
    fn pwritev64v2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        if is_socket(fd) => calls::writev(fd, buffers, count, offset, flags);
    fn send(fd: c_int, start: *const c_void, length: usize, flags: c_int) -> isize,
        if is_socket(fd) || has_warm_up_flag(flags) => calls::sendto(fd, start, length, flags, null(), 0);
    fn sendto(fd: c_int, start: *const c_void, length: usize, flags: c_int, name: *const sockaddr, name_length: socklen_t) -> isize,
        if is_socket(fd) || has_warm_up_flag(flags) => calls::sendto(fd, start, length, flags, name, name_length);
    fn sendmsg(fd: c_int, header: *const msghdr, flags: c_int) -> isize,
        if is_socket(fd) || has_warm_up_flag(flags) || calls::has_control(header) => calls::sendmsg(fd, header, flags);
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int,
        if is_socket(fd) || has_warm_up_flag(flags) || calls::any_has_control(messages, count) => calls::sendmmsg(fd, messages, count, flags);

    fn sendfile(output: c_int, input: c_int, offset: *mut off_t, count: usize) -> isize,
        if is_socket(output) || is_socket(input) => calls::sendfile(output, input, offset, count);
    fn sendfile64(output: c_int, input: c_int, offset: *mut off_t, count: usize) -> isize,
        if is_socket(output) || is_socket(input) => calls::sendfile(output, input, offset, count);
    fn splice(input: c_int, from: *mut off_t, output: c_int, to: *mut off_t, count: usize, flags: c_uint) -> isize,
        if is_socket(output) || is_socket(input) => calls::splice(input, from, output, to, count, flags);
}
