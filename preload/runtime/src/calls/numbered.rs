//! `syscall`: the same calls by number.

use std::ptr::null;

use libc::{c_int, c_long};
use rustix::io::Errno;

use super::*;
use crate::kernel::system_call;
use crate::outcome::{Outcome, Stop};

/// An argument of any type, from its register.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $function($($argument as _),*).map(Register::register)
    };
}

trait Register {
    fn register(self) -> usize;
}

impl Register for () {
    fn register(self) -> usize {
        0
    }
}

impl Register for c_int {
    fn register(self) -> usize {
        self as usize
    }
}

impl Register for usize {
    fn register(self) -> usize {
        self
    }
}

pub unsafe fn syscall(number: c_long, arguments: [usize; 6]) -> Result<usize, Errno> {
    // SAFETY: see the module.
    let real = || unsafe { system_call(number, arguments) };
    loop {
        // SAFETY: see the module.
        match unsafe { dispatch(number, arguments, real) } {
            Ok(result) => return Ok(result),
            Err(Stop::Errno(errno)) => return Err(errno),
            Err(Stop::Kernel) => return real(),
            Err(loan @ Stop::Lent(_)) => return (real(), take_back(loan)).0,
            Err(Stop::Restart) => {}
        }
    }
}

unsafe fn dispatch(
    number: c_long,
    arguments: [usize; 6],
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    let [a, b, c, d, e, f] = arguments;
    let (fd, socket) = (a as c_int, is_socket(a as c_int));
    // SAFETY: see the module.
    unsafe {
        match number {
            libc::SYS_socket => Ok(opened_socket(real()? as _, fd, b as _, c as _).register()),
            libc::SYS_epoll_create1 => Ok(opened_set(real()? as _).register()),
            libc::SYS_exit_group => (before_exit(), Err(Stop::Kernel)).1,
            libc::SYS_execve | libc::SYS_execveat => Ok(exec(real)?),
            libc::SYS_clone if a & libc::CLONE_VM as usize == 0 && b == 0 => {
                Ok(fork_unannounced(real, |pid| *pid == Ok(0))?)
            }
            libc::SYS_accept => accept4(fd, b as _, c as _, 0, real).map(Register::register),
            libc::SYS_accept4 => accept4(fd, b as _, c as _, d as _, real).map(Register::register),
            libc::SYS_close if is_known(fd) => call!(close(a)),
            libc::SYS_setuid => Ok(set_user(a as _, real)?),
            libc::SYS_setreuid | libc::SYS_setresuid => Ok(set_user(b as _, real)?),
            libc::SYS_capset => Ok(set_capabilities(a as _, b as _)?),
            libc::SYS_close_range => call!(close_range(a, b, c)),
            libc::SYS_dup if is_tracked(fd) => call!(dup(a)),
            libc::SYS_dup3 if is_known(fd) || is_known(b as _) => call!(dup3(a, b, c)),
            libc::SYS_fcntl if is_tracked(fd) => call!(fcntl(a, b, c)),
            libc::SYS_epoll_ctl if is_tracked(c as _) => call!(epoll_ctl(a, b, c, d)),
            libc::SYS_epoll_pwait if is_tracked(fd) => epoll_wait(
                fd,
                b as _,
                c as _,
                Timeout::Milliseconds(d as _),
                e as _,
                real,
            ),
            libc::SYS_epoll_pwait2 if is_tracked(fd) => {
                epoll_wait(fd, b as _, c as _, Timeout::At(d as _), e as _, real)
            }
            libc::SYS_ppoll if tracks_any() => poll(a as _, b as _, Timeout::At(c as _), d as _),
            libc::SYS_pselect6 if tracks_any() => {
                let mask = crate::memory::read_optional(f as *const *const libc::sigset_t)?;
                pselect(
                    select_count(fd),
                    [b as _, c as _, d as _],
                    Timeout::At(e as _),
                    mask.unwrap_or(null()),
                )
            }
            libc::SYS_sendto if socket || has_warm_up_flag(d as _) => {
                call!(sendto(a, b, c, d, e, f))
            }
            libc::SYS_sendmsg if socket || has_warm_up_flag(c as _) || has_control(b as _) => {
                call!(sendmsg(a, b, c))
            }
            libc::SYS_sendmmsg if socket || has_warm_up_flag(d as _) => call!(sendmmsg(a, b, c, d)),
            libc::SYS_sendfile if socket || is_socket(b as _) => call!(sendfile(a, b, c, d)),
            libc::SYS_splice if socket || is_socket(c as _) => call!(splice(a, b, c, d, e, f)),
            _ if socket => {
                on_a_socket(number, arguments).or_else(|stop| older(stop, number, arguments, real))
            }
            _ => older(Stop::Kernel, number, arguments, real),
        }
    }
}

unsafe fn on_a_socket(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Outcome<usize> {
    // SAFETY: see the module.
    unsafe {
        match number {
            libc::SYS_read => call!(read(a, b, c)),
            libc::SYS_write => call!(sendto(a, b, c, 0, null::<u8>(), 0)),
            libc::SYS_readv => call!(readv(a, b, c, -1, 0)),
            libc::SYS_writev => call!(writev(a, b, c, -1, 0)),
            libc::SYS_preadv2 => call!(readv(a, b, c, d, f)),
            libc::SYS_pwritev2 => call!(writev(a, b, c, d, f)),
            libc::SYS_recvfrom => call!(recvfrom(a, b, c, d, e, f)),
            libc::SYS_recvmsg => call!(recvmsg(a, b, c)),
            libc::SYS_recvmmsg => call!(recvmmsg(a, b, c, d, e)),
            libc::SYS_bind => call!(bind(a, b, c)),
            libc::SYS_connect => call!(connect(a, b, c)),
            libc::SYS_listen => call!(listen(a, b)),

            libc::SYS_shutdown => call!(shutdown(a, b)),
            libc::SYS_getsockname => call!(getsockname(a, b, c)),
            libc::SYS_getpeername => call!(getpeername(a, b, c)),
            libc::SYS_setsockopt => call!(setsockopt(a, b, c, d, e)),
            libc::SYS_getsockopt => call!(getsockopt(a, b, c, d, e)),
            libc::SYS_ioctl => call!(ioctl(a, b, c)),
            _ => Err(Stop::Kernel),
        }
    }
}

/// The calls that newer architectures do without, tried if `stop` leaves the call to the kernel.
#[cfg(target_arch = "x86_64")]
unsafe fn older(
    stop: Stop,
    number: c_long,
    [a, b, c, d, e, _]: [usize; 6],
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    let fd = a as c_int;
    // SAFETY: see the module.
    unsafe {
        match number {
            _ if stop != Stop::Kernel => Err(stop),
            libc::SYS_epoll_create => Ok(opened_set(real()? as _).register()),
            libc::SYS_fork => Ok(fork_unannounced(real, |pid| *pid == Ok(0))?),
            libc::SYS_dup2 if is_known(fd) || is_known(b as _) => call!(dup3(a, b, 0)),
            libc::SYS_epoll_wait if is_tracked(fd) => epoll_wait(
                fd,
                b as _,
                c as _,
                Timeout::Milliseconds(d as _),
                null(),
                real,
            ),
            libc::SYS_poll if tracks_any() => {
                poll(a as _, b as _, Timeout::Milliseconds(c as _), null())
            }
            libc::SYS_select if tracks_any() => {
                select(select_count(fd), [b as _, c as _, d as _], e as _)
            }
            _ => Err(stop),
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn older(
    stop: Stop,
    _: c_long,
    _: [usize; 6],
    _: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    Err(stop)
}
