//! Closing and duplicating, and the calls that may reuse a number which was closed unseen.

use libc::{AT_FDCWD, FILE, c_char, c_int, c_uint, c_void};
use sidewire_runtime::calls::{self, is_socket, opened};

use crate::hook::fail;

hook! {
    fn close(fd: c_int) -> c_int [SYS_close]
        = Close(fd);
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int
        = CloseRange(first, last, flags);
    fn closefrom(first: c_int) -> ()
        = CloseRange(first.max(0), c_uint::MAX);
    fn dup(fd: c_int) -> c_int
        = Dup(fd);
    fn dup2(old: c_int, new: c_int) -> c_int
        = Dup2(old, new);
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int
        = Dup3(old, new, flags);
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int [SYS_fcntl]
        = Fcntl(fd, command, argument);
    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int [SYS_fcntl]
        = Fcntl(fd, command, argument);
    fn __fcntl(fd: c_int, command: c_int, argument: usize) -> c_int [SYS_fcntl]
        = Fcntl(fd, command, argument);
    fn __close(fd: c_int) -> c_int [SYS_close]
        = Close(fd);
    fn __dup2(old: c_int, new: c_int) -> c_int
        = Dup2(old, new);
    fn ioctl(fd: c_int, request: libc::Ioctl, argument: *mut c_int) -> c_int
        = Ioctl(fd, request, argument);
}

/// # Safety
/// If the call succeeded, `pair` is where it wrote two descriptors.
unsafe fn opened_pair(result: c_int, pair: *mut c_int) -> c_int {
    if result == 0 {
        // SAFETY: the call has succeeded, so it has written both.
        let [first, second] = unsafe { pair.cast::<[c_int; 2]>().read_unaligned() };
        opened(first);
        opened(second);
    }
    result
}

/// # Safety
/// `stream` is null or open.
unsafe fn opened_stream(stream: *mut FILE) -> *mut FILE {
    if !stream.is_null() {
        // SAFETY: a stream that is not null has just been opened.
        opened(unsafe { libc::fileno(stream) });
    }
    stream
}

wrap! {
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE = |real| match is_socket(fd) {
        true => calls::before_fdopen(fd).map_or_else(fail, |()| real!()),
        false => real!(),
    };

    fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int [SYS_openat, AT_FDCWD] = |real| opened(real!());
    fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int [SYS_openat, AT_FDCWD] = |real| opened(real!());
    fn __open_2(path: *const c_char, flags: c_int) -> c_int [SYS_openat, AT_FDCWD] = |real| opened(real!());
    fn __open64_2(path: *const c_char, flags: c_int) -> c_int [SYS_openat, AT_FDCWD] = |real| opened(real!());
    fn openat(folder: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int [SYS_openat] = |real| opened(real!());
    fn openat64(folder: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int [SYS_openat] = |real| opened(real!());
    fn creat(path: *const c_char, mode: c_uint) -> c_int = |real| opened(real!());
    fn creat64(path: *const c_char, mode: c_uint) -> c_int = |real| opened(real!());
    fn fopen(path: *const c_char, mode: *const c_char) -> *mut FILE = |real| opened_stream(real!());
    fn fopen64(path: *const c_char, mode: *const c_char) -> *mut FILE = |real| opened_stream(real!());
    fn eventfd(value: c_uint, flags: c_int) -> c_int = |real| opened(real!());
    fn signalfd(fd: c_int, mask: *const c_void, flags: c_int) -> c_int = |real| opened(real!());
    fn timerfd_create(clock: c_int, flags: c_int) -> c_int = |real| opened(real!());
    fn memfd_create(name: *const c_char, flags: c_uint) -> c_int = |real| opened(real!());
    fn inotify_init1(flags: c_int) -> c_int = |real| opened(real!());
    fn pipe(pair: *mut c_int) -> c_int = |real| opened_pair(real!(), pair);
    fn pipe2(pair: *mut c_int, flags: c_int) -> c_int = |real| opened_pair(real!(), pair);
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut c_int) -> c_int = |real| opened_pair(real!(), pair);
}
