//! Reading and writing. A fortified call whose buffer is too small is the C library's to abort.

use libc::{c_int, c_uint, c_void, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};

hook! {
    fn read(fd: c_int, start: *mut c_void, length: usize) -> isize [SYS_read]
        = Read(fd, start, length);
    fn __read_chk(fd: c_int, start: *mut c_void, length: usize, room: usize) -> isize
        = Read(fd, start, length) if length <= room;
    fn readv(fd: c_int, buffers: *const iovec, count: c_int) -> isize
        = Readv(fd, buffers, count);
    fn preadv2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize
        = Preadv2(fd, buffers, count, offset, 0, flags);
    fn preadv64v2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize
        = Preadv2(fd, buffers, count, offset, 0, flags);
    fn recv(fd: c_int, start: *mut c_void, length: usize, flags: c_int) -> isize
        = Recvfrom(fd, start, length, flags);
    fn __recv_chk(fd: c_int, start: *mut c_void, length: usize, room: usize, flags: c_int) -> isize
        = Recvfrom(fd, start, length, flags) if length <= room;
    fn recvfrom(fd: c_int, start: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize
        = Recvfrom(fd, start, length, flags, name, name_length);
    fn __recvfrom_chk(fd: c_int, start: *mut c_void, length: usize, room: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) -> isize
        = Recvfrom(fd, start, length, flags, name, name_length) if length <= room;
    fn recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> isize
        = Recvmsg(fd, header, flags);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int
        = Recvmmsg(fd, messages, count, flags, timeout);

    fn write(fd: c_int, start: *const c_void, length: usize) -> isize [SYS_write]
        = Write(fd, start, length);
    fn writev(fd: c_int, buffers: *const iovec, count: c_int) -> isize [SYS_writev]
        = Writev(fd, buffers, count);
    fn pwritev2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize
        = Pwritev2(fd, buffers, count, offset, 0, flags);
    fn pwritev64v2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize
        = Pwritev2(fd, buffers, count, offset, 0, flags);
    fn send(fd: c_int, start: *const c_void, length: usize, flags: c_int) -> isize
        = Sendto(fd, start, length, flags);
    fn sendto(fd: c_int, start: *const c_void, length: usize, flags: c_int, name: *const sockaddr, name_length: socklen_t) -> isize
        = Sendto(fd, start, length, flags, name, name_length);
    fn sendmsg(fd: c_int, header: *const msghdr, flags: c_int) -> isize
        = Sendmsg(fd, header, flags);
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int
        = Sendmmsg(fd, messages, count, flags);

    // The C library's second names for some of them.
    fn __read(fd: c_int, start: *mut c_void, length: usize) -> isize [SYS_read]
        = Read(fd, start, length);
    fn __write(fd: c_int, start: *const c_void, length: usize) -> isize [SYS_write]
        = Write(fd, start, length);
    fn __send(fd: c_int, start: *const c_void, length: usize, flags: c_int) -> isize
        = Sendto(fd, start, length, flags);

    fn sendfile(output: c_int, input: c_int, offset: *mut off_t, count: usize) -> isize
        = Sendfile(output, input, offset, count);
    fn sendfile64(output: c_int, input: c_int, offset: *mut off_t, count: usize) -> isize
        = Sendfile(output, input, offset, count);
    fn splice(input: c_int, from: *mut off_t, output: c_int, to: *mut off_t, count: usize, flags: c_uint) -> isize
        = Splice(input, from, output, to, count, flags);
}
