//! The system calls that rustix lacks. The C library's are no use, since we interpose them.

use std::arch::asm;
use std::os::fd::{AsFd, AsRawFd};

use libc::{c_long, sock_filter, sock_fprog};
use rustix::io::Errno;

/// `getsockopt`, for an option whose buffer holds first the question and then the answer.
pub(super) fn get_option(
    socket: impl AsFd,
    level: i32,
    option: i32,
    buffer: &mut [u8],
) -> Result<(), Errno> {
    let mut length = libc::socklen_t::try_from(buffer.len()).map_err(|_| Errno::TOOBIG)?;
    let arguments = [
        socket.as_fd().as_raw_fd() as usize,
        level as usize,
        option as usize,
        buffer.as_mut_ptr() as usize,
        &raw mut length as usize,
    ];
    // SAFETY: Linux writes at most `length` bytes to the buffer, and a new length.
    unsafe { call(libc::SYS_getsockopt, arguments) }
}

pub(super) fn attach_filter(socket: impl AsFd, program: &[sock_filter]) -> Result<(), Errno> {
    let program = sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::TOOBIG)?,
        filter: program.as_ptr().cast_mut(),
    };
    let arguments = [
        socket.as_fd().as_raw_fd() as usize,
        libc::SOL_SOCKET as usize,
        libc::SO_ATTACH_FILTER as usize,
        &raw const program as usize,
        size_of_val(&program),
    ];
    // SAFETY: Linux only reads the description and the instructions that it points to.
    unsafe { call(libc::SYS_setsockopt, arguments) }
}

/// How many BPF programs are on one of an interface's hooks.
pub(super) fn count_programs(interface: u32, hook: u32) -> Result<u32, Errno> {
    const BPF_PROG_QUERY: usize = 16;
    const COUNT: usize = 6;
    let mut query = [0; 16];
    (query[0], query[1]) = (interface, hook);
    let (address, size) = (query.as_mut_ptr() as usize, size_of_val(&query));
    // SAFETY: this is as long as the query in `union bpf_attr`. Its pointers are null, so Linux
    // writes nowhere else.
    unsafe { call(libc::SYS_bpf, [BPF_PROG_QUERY, address, size, 0, 0]) }?;
    Ok(query[COUNT])
}

/// # Safety
///
/// The arguments must be valid for the system call.
unsafe fn call(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Result<(), Errno> {
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is Linux's calling convention, and the caller vouches for the call.
    unsafe {
        asm!("syscall", inlateout("rax") number as isize => result, in("rdi") a, in("rsi") b,
            in("rdx") c, in("r10") d, in("r8") e, lateout("rcx") _, lateout("r11") _,
            options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: this is Linux's calling convention, and the caller vouches for the call.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, options(nostack));
    }
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(()),
    }
}
