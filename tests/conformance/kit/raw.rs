//! System calls that no preloaded library can see.

use super::outcome::{Errno, Outcome};
use std::arch::asm;

/// Makes a system call by its number. Pointer arguments follow the rule of [`super::call`].
macro_rules! system_call {
    ($number:expr $(, $argument:expr)* $(,)?) => {{
        let given = [$($argument as usize),*];
        // SAFETY: callers pass buffers that outlive the call, or addresses that the kernel refuses.
        unsafe { $crate::kit::raw::enter_kernel($number, &given) }
    }};
}
pub(super) use system_call;

/// # Safety
/// The arguments must suit the system call.
pub(super) unsafe fn enter_kernel(number: libc::c_long, given: &[usize]) -> Outcome<i64> {
    let mut arguments = [0; 6];
    arguments[..given.len()].copy_from_slice(given);
    let result: i64;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is the kernel's calling convention; the caller vouches for the arguments.
    unsafe {
        asm!("syscall", inlateout("rax") number => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: this is the kernel's calling convention; the caller vouches for the arguments.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") arguments[0] => result,
            in("x1") arguments[1], in("x2") arguments[2], in("x3") arguments[3],
            in("x4") arguments[4], in("x5") arguments[5], options(nostack));
    }
    match result {
        -4095..0 => Err(Errno(-result as i32)),
        _ => Ok(result),
    }
}
