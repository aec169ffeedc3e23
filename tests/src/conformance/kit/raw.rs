//! System calls that skip the C library: inline ones, and ones that no preloaded library can see.

use super::outcome::{Errno, Outcome};
use crate::unseen_call;
use std::arch::asm;
use std::ffi::{c_char, c_int, c_long};

/// Hidden descriptors are kept here, clear of the numbers that cases look at.
pub const HIDDEN: std::ops::Range<c_int> = 200..500;

/// Makes a system call by its number. Pointer arguments follow the rule of [`super::call`].
#[macro_export]
macro_rules! system_call {
    ($number:expr $(, $argument:expr)* $(,)?) => {{
        let given = [$($argument as usize),*];
        // SAFETY: callers pass buffers that outlive the call, or addresses that the kernel refuses.
        unsafe { $crate::conformance::kit::raw::enter_kernel($number, &given) }
    }};
}
pub use system_call;

/// A duplicate that the preload does not know of.
pub(super) fn hidden_copy(fd: c_int) -> c_int {
    system_call!(libc::SYS_fcntl, fd, libc::F_DUPFD_CLOEXEC, HIDDEN.start).unwrap() as c_int
}

/// # Safety
/// The arguments must suit the system call.
pub unsafe fn enter_kernel(number: libc::c_long, given: &[usize]) -> Outcome<i64> {
    // SAFETY: `given` suits call `number`, so any pointer in it is live or one the kernel refuses.
    outcome(unsafe { unseen_call(number, given) })
}

/// The same by an instruction of this program's, as rustix and liburing have them.
#[macro_export]
macro_rules! inline_call {
    ($number:expr $(, $argument:expr)* $(,)?) => {{
        let given = [$($argument as usize),*];
        // SAFETY: callers pass buffers that outlive the call, or addresses that the kernel refuses.
        unsafe { $crate::conformance::kit::raw::enter_inline($number, &given) }
    }};
}
pub use inline_call;

/// # Safety
/// The arguments must suit the system call.
#[inline(always)]
pub unsafe fn enter_inline(number: libc::c_long, given: &[usize]) -> Outcome<i64> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    let result;
    // SAFETY: this is the kernel's calling convention; the caller vouches for the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _,
            options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack, preserves_flags));
    }
    outcome(result)
}

pub type Generated = extern "C" fn(c_int, *const c_char, usize, c_long) -> isize;

/// Maps one, by the C library.
pub fn page(rights: c_int, flags: c_int, fd: c_int) -> i64 {
    // SAFETY: the kernel chooses the address.
    let page = unsafe { libc::mmap(std::ptr::null_mut(), 4096, rights, flags, fd, 0) };
    assert_ne!(page, libc::MAP_FAILED);
    page as i64
}

/// Puts x86-64 instructions at the start of a page, as a JIT would.
pub fn generate(code: &[u8], page: i64) -> Generated {
    // SAFETY: the code fits in the page, and each caller's is a function of that type.
    unsafe {
        (page as *mut u8).copy_from_nonoverlapping(code.as_ptr(), code.len());
        std::mem::transmute(page)
    }
}

fn outcome(result: i64) -> Outcome<i64> {
    match result {
        -4095..0 => Err(Errno(-result as i32)),
        _ => Ok(result),
    }
}
