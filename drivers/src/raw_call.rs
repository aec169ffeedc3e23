//! The system calls that rustix lacks. The C library's `syscall` will not do,
//! since it is one of the functions that we interpose.

use std::ffi::c_long;

use rustix::io::Errno;

/// Makes a call of up to five arguments.
///
/// # Safety
/// The arguments suit the call, and each address among them is valid for it.
pub(crate) unsafe fn five(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Result<usize, Errno> {
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: Linux's calling convention, with the caller's promise.
    unsafe {
        std::arch::asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux's calling convention, with the caller's promise.
    unsafe {
        std::arch::asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d, in("x4") e,
            options(nostack),
        );
    }
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}
