//! The one table of the system calls that concern us. The exports, `syscall` and rewritten call
//! sites all go through its rows, and a call site matters if its number has one.

use std::ptr::null;

use libc::{
    c_char, c_int, c_long, c_uint, c_void, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t,
    off_t, pollfd, sigset_t, sockaddr, socklen_t, timespec, timeval, uid_t,
};
use rustix::io::Errno;
use rustix::io_uring::io_uring_params;
use sidewire_sys::system_call;

use super::Timeout::{At, Milliseconds};
use super::generating::{generate, may_generate};
use super::unseen::is_or_becomes_socket;
use super::*;
use crate::borrowing::program::check_program;
use crate::inline::strangers::note_closed;
use crate::outcome::{Outcome, Stop};

/// A system call's argument registers.
pub type Words = [usize; 6];

pub use sidewire_sys::padded as words;

/// A row of the table.
pub trait Call {
    const NUMBER: c_long;
    /// The C library's function is a cancellation point. The system call never is.
    const IS_CANCELLATION_POINT: bool;

    /// The guard. It must cost a call that is not ours next to nothing.
    unsafe fn is_ours(words: Words) -> bool;

    /// The handler. `real` makes the same call where the program aimed it.
    unsafe fn handle(words: Words, real: impl Fn() -> Result<usize, Errno>) -> Outcome<usize>;
}

/// A handler's result, as the kernel would return it.
trait Word {
    fn word(self) -> usize;
}

impl Word for () {
    #[inline(always)]
    fn word(self) -> usize {
        0
    }
}

impl Word for c_int {
    #[inline(always)]
    fn word(self) -> usize {
        self as usize
    }
}

impl Word for usize {
    #[inline(always)]
    fn word(self) -> usize {
        self
    }
}

/// Gives each argument its name and type.
macro_rules! unpack {
    ($words:ident => $($argument:ident: $kind:ty),*) => {
        #[allow(unused_variables)]
        let [$($argument,)* ..] = $words;
        $(
            #[allow(unused_variables)]
            let $argument = $argument as $kind;
        )*
    };
}

macro_rules! table {
    (real: $real:ident; $(
        $row:ident($($argument:ident: $kind:ty),*) = $number:expr $(, $cancels:ident)?;
        if $guard:expr => $handler:expr;
    )*) => {
        $(
            pub struct $row;

            #[allow(unused_unsafe)]
            impl Call for $row {
                const NUMBER: c_long = $number;
                const IS_CANCELLATION_POINT: bool = !stringify!($($cancels)?).is_empty();

                #[inline(always)]
                unsafe fn is_ours(words: Words) -> bool {
                    unpack!(words => $($argument: $kind),*);
                    // SAFETY: the words are the program's arguments for this row's call.
                    unsafe { $guard }
                }

                #[inline(always)]
                #[allow(unused_variables)]
                unsafe fn handle(words: Words, $real: impl Fn() -> Result<usize, Errno>) -> Outcome<usize> {
                    unpack!(words => $($argument: $kind),*);
                    // SAFETY: the words are the program's, valid until this row's call returns.
                    unsafe { $handler }.map(Word::word).map_err(Stop::from)
                }
            }
        )*

        /// Whether the table has a row for this number.
        pub fn concerns_us(number: c_long) -> bool {
            number >= 0 && matches!(number, $($row::NUMBER)|*)
        }

        /// `None` if the call is for the kernel to make.
        pub(super) unsafe fn attempt(number: c_long, words: Words) -> Option<Result<usize, Errno>> {
            // SAFETY: `number` picks the row, so `words` are the arguments that it expects.
            unsafe {
                match number {
                    ..0 => None,
                    $($row::NUMBER => $row::is_ours(words).then(|| finish::<$row>(words))?,)*
                    _ => None,
                }
            }
        }
    };
}

/// A call that only x86-64 has. Elsewhere its row serves just the export.
const fn older(number: c_long) -> c_long {
    if cfg!(target_arch = "x86_64") {
        number
    } else {
        -number
    }
}

table! {
    real: real;

    Socket(family: c_int, kind: c_int, protocol: c_int) = libc::SYS_socket;
        if true => real().map(|fd| opened_socket(fd as c_int, family, kind, protocol));
    Bind(fd: c_int, name: *const sockaddr, length: socklen_t) = libc::SYS_bind;
        if is_or_becomes_socket(fd) => bind(fd, name, length);
    Connect(fd: c_int, name: *const sockaddr, length: socklen_t) = libc::SYS_connect, cancels;
        if is_or_becomes_socket(fd) => connect(fd, name, length);
    Listen(fd: c_int, backlog: c_int) = libc::SYS_listen;
        if is_or_becomes_socket(fd) => listen(fd, backlog);
    Accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) = libc::SYS_accept, cancels;
        if true => accept4(fd, name, length, 0, real);
    Accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) = libc::SYS_accept4, cancels;
        if true => accept4(fd, name, length, flags, real);
    Shutdown(fd: c_int, how: c_int) = libc::SYS_shutdown;
        if is_socket(fd) => shutdown(fd, how);
    Getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) = libc::SYS_getsockname;
        if is_or_becomes_socket(fd) => getsockname(fd, name, length);
    Getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) = libc::SYS_getpeername;
        if is_or_becomes_socket(fd) => getpeername(fd, name, length);
    Setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) = libc::SYS_setsockopt;
        if (note_option(level, name), is_or_becomes_socket(fd)).1 => setsockopt(fd, level, name, value, length);
    Getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) = libc::SYS_getsockopt;
        if is_or_becomes_socket(fd) => getsockopt(fd, level, name, value, length);

    Read(fd: c_int, start: *mut c_void, length: usize) = libc::SYS_read, cancels;
        if is_socket(fd) => read(fd, start, length);
    Readv(fd: c_int, buffers: *const iovec, count: c_int) = libc::SYS_readv, cancels;
        if is_socket(fd) => readv(fd, buffers, count, -1, 0);
    Preadv2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, high: usize, flags: c_int) = libc::SYS_preadv2, cancels;
        if is_socket(fd) => readv(fd, buffers, count, offset, flags);
    Recvfrom(fd: c_int, start: *mut c_void, length: usize, flags: c_int, name: *mut sockaddr, name_length: *mut socklen_t) = libc::SYS_recvfrom, cancels;
        if is_socket(fd) => recvfrom(fd, start, length, flags, name, name_length);
    Recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) = libc::SYS_recvmsg, cancels;
        if true => receive_message(fd, header, flags, real);
    Recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) = libc::SYS_recvmmsg, cancels;
        if is_socket(fd) => recvmmsg(fd, messages, count, flags, timeout);

    Write(fd: c_int, start: *const c_void, length: usize) = libc::SYS_write, cancels;
        if is_socket(fd) => sendto(fd, start, length, 0, null(), 0);
    Writev(fd: c_int, buffers: *const iovec, count: c_int) = libc::SYS_writev, cancels;
        if is_socket(fd) => writev(fd, buffers, count, -1, 0);
    Pwritev2(fd: c_int, buffers: *const iovec, count: c_int, offset: off_t, high: usize, flags: c_int) = libc::SYS_pwritev2, cancels;
        if is_socket(fd) => writev(fd, buffers, count, offset, flags);
    Sendto(fd: c_int, start: *const c_void, length: usize, flags: c_int, name: *const sockaddr, name_length: socklen_t) = libc::SYS_sendto, cancels;
        if is_socket(fd) || has_warm_up_flag(flags) => sendto(fd, start, length, flags, name, name_length);
    Sendmsg(fd: c_int, header: *const msghdr, flags: c_int) = libc::SYS_sendmsg, cancels;
        if is_socket(fd) || has_warm_up_flag(flags) || has_control(header) => sendmsg(fd, header, flags);
    Sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) = libc::SYS_sendmmsg, cancels;
        if is_socket(fd) || has_warm_up_flag(flags) || any_has_control(messages, count) => sendmmsg(fd, messages, count, flags);
    Sendfile(output: c_int, input: c_int, offset: *mut off_t, count: usize) = libc::SYS_sendfile;
        if is_socket(output) || is_socket(input) => sendfile(output, input, offset, count);
    Splice(input: c_int, from: *mut off_t, output: c_int, to: *mut off_t, count: usize, flags: c_uint) = libc::SYS_splice, cancels;
        if is_socket(output) || is_socket(input) => splice(input, from, output, to, count, flags);

    Poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) = older(7), cancels;
        if may_list_ours(entries, count) => poll_locally(entries, count, real)
            .unwrap_or_else(|| poll(entries, count, Milliseconds(timeout), null()));
    Ppoll(entries: *mut pollfd, count: nfds_t, timeout: *mut timespec, mask: *const sigset_t, size: usize) = libc::SYS_ppoll, cancels;
        if may_list_ours(entries, count) && is_mask(mask, size) => poll_locally(entries, count, real)
            .unwrap_or_else(|| counting_down(timeout, |timeout| poll(entries, count, timeout, mask)));
    Select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) = older(23), cancels;
        if may_select_ours(count) => select(count, [read, write, except], timeout);
    Pselect6(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timespec, mask: *const SizedMask) = libc::SYS_pselect6, cancels;
        if may_select_ours(count) => counting_down(timeout, |timeout| pselect(count, [read, write, except], timeout, mask));

    EpollCreate() = older(213);
        if true => real().map(|fd| opened_set(fd as c_int));
    EpollCreate1() = libc::SYS_epoll_create1;
        if true => real().map(|fd| opened_set(fd as c_int));
    EpollCtl(set: c_int, operation: c_int, fd: c_int, event: *const epoll_event) = libc::SYS_epoll_ctl;
        if is_tracked(fd) => epoll_ctl(set, operation, fd, event);
    EpollWait(set: c_int, room: *mut epoll_event, count: c_int, timeout: c_int) = older(232), cancels;
        if is_tracked(set) => epoll_wait(set, room, count, Milliseconds(timeout), null(), real);
    EpollPwait(set: c_int, room: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t, size: usize) = libc::SYS_epoll_pwait, cancels;
        if is_tracked(set) && is_mask(mask, size) => epoll_wait(set, room, count, Milliseconds(timeout), mask, real);
    EpollPwait2(set: c_int, room: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t, size: usize) = libc::SYS_epoll_pwait2, cancels;
        if is_tracked(set) && is_mask(mask, size) => epoll_wait(set, room, count, At(timeout), mask, real);

    IoUringSetup(entries: c_uint, parameters: *const io_uring_params) = libc::SYS_io_uring_setup;
        if true => real().map(|fd| opened_ring(fd as c_int, parameters));
    IoUringEnter(fd: c_int, count: c_uint, wanted: c_uint, flags: c_uint) = libc::SYS_io_uring_enter;
        if count > 0 && tracks_any() => io_uring_enter(fd, count, flags, real);
    IoUringRegister(fd: c_int, opcode: c_uint, argument: usize, count: c_uint) = libc::SYS_io_uring_register;
        if tracks_any() => io_uring_register(fd, opcode, argument, count);
    IoSubmit(context: usize, count: isize, blocks: *const *const ControlBlock) = libc::SYS_io_submit;
        if tracks_any() => io_submit(count, blocks);

    Close(fd: c_int) = libc::SYS_close, cancels;
        if (note_closed(fd), is_known(fd)).1 => close(fd);
    CloseRange(first: c_uint, last: c_uint, flags: c_int) = libc::SYS_close_range;
        if true => close_range(first, last, flags);
    Dup(fd: c_int) = libc::SYS_dup;
        if true => dup(fd, real);
    Dup2(old: c_int, new: c_int) = older(33);
        if concerns_replacing(old, new) => dup3(old, new, 0);
    Dup3(old: c_int, new: c_int, flags: c_int) = libc::SYS_dup3;
        if concerns_replacing(old, new) => dup3(old, new, flags);
    Fcntl(fd: c_int, command: c_int, argument: usize) = libc::SYS_fcntl;
        if is_tracked(fd) => fcntl(fd, command, argument);
    Ioctl(fd: c_int, request: libc::Ioctl, argument: *mut c_int) = libc::SYS_ioctl;
        if is_socket(fd) => ioctl(fd, request, argument);

    Mmap(start: usize, length: usize, rights: c_int) = libc::SYS_mmap;
        if may_generate(rights, libc::PROT_EXEC) => generate();
    Mprotect(start: usize, length: usize, rights: c_int) = libc::SYS_mprotect;
        if may_generate(rights, libc::PROT_EXEC) => generate();
    PkeyMprotect(start: usize, length: usize, rights: c_int) = libc::SYS_pkey_mprotect;
        if may_generate(rights, libc::PROT_EXEC) => generate();
    Shmat(segment: usize, start: usize, flags: c_int) = libc::SYS_shmat;
        if may_generate(flags, libc::SHM_EXEC) => generate();

    Fork() = older(57);
        if true => fork_unannounced(real, |pid| *pid == Ok(0));
    Clone(flags: c_int, stack: usize) = libc::SYS_clone;
        if true => clone(flags, stack, real);
    Clone3(arguments: *const [u64; 6]) = libc::SYS_clone3;
        if true => clone3(arguments, real);
    Unshare(flags: c_int) = libc::SYS_unshare;
        if flags & libc::CLONE_FILES != 0 => unshare(flags);
    Execve(path: *const c_char, arguments: usize, environment: *const *const c_char) = libc::SYS_execve;
        if true => check_program(path).and_then(|()| exec(Program::at(path).with(environment), real));
    Execveat() = libc::SYS_execveat;
        if true => exec(Program::UNKNOWN, real);
    ExitGroup(status: c_int) = libc::SYS_exit_group;
        if true => (exiting(status), real()).1;
    Setuid(user: uid_t) = libc::SYS_setuid;
        if true => set_user(user, real);
    Setreuid(owner: uid_t, user: uid_t) = libc::SYS_setreuid;
        if true => set_user(user, real);
    Setresuid(owner: uid_t, user: uid_t) = libc::SYS_setresuid;
        if true => set_user(user, real);
    Capset(header: *mut c_void, data: *const c_void) = libc::SYS_capset;
        if true => set_capabilities(header.cast(), data.cast());
}

/// Out of line, so that a call which is not ours needs little stack.
#[inline(never)]
unsafe fn finish<C: Call>(words: Words) -> Option<Result<usize, Errno>> {
    // SAFETY: `words` are the program's own arguments for the call with this number.
    let real = || unsafe { system_call(C::NUMBER, words) };
    loop {
        // SAFETY: `words` are the program's arguments for this row, unchanged at each restart.
        match unsafe { C::handle(words, real) } {
            Ok(result) => return Some(Ok(result)),
            Err(Stop::Errno(errno)) => return Some(Err(errno)),
            Err(Stop::Kernel) => return None,
            Err(stop @ (Stop::KernelForNow(_) | Stop::KernelLocally(_))) => {
                return Some((real(), end_kernel_call(stop)).0);
            }
            Err(Stop::Restart) => {}
        }
    }
}

pub unsafe fn syscall(number: c_long, words: Words) -> Result<usize, Errno> {
    // SAFETY: the program made `words` for call `number`, and both paths make just that call.
    unsafe { attempt(number, words).unwrap_or_else(|| system_call(number, words)) }
}
