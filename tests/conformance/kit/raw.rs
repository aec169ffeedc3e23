//! System calls that skip the C library: inline ones, and ones that no preloaded library can see.

use super::outcome::{Errno, Outcome};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use std::arch::asm;
use std::ptr::null_mut;
use std::sync::LazyLock;

/// Makes a system call by its number. Pointer arguments follow the rule of [`super::call`].
macro_rules! system_call {
    ($number:expr $(, $argument:expr)* $(,)?) => {{
        let given = [$($argument as usize),*];
        // SAFETY: callers pass buffers that outlive the call, or addresses that the kernel refuses.
        unsafe { $crate::kit::raw::enter_kernel($number, &given) }
    }};
}
pub(crate) use system_call;

/// Takes six arguments and then the number, as the C calling convention passes them.
#[cfg(target_arch = "x86_64")]
const CODE: &[u8] = &[
    0x48, 0x8b, 0x44, 0x24, 0x08, // mov rax, [rsp + 8]
    0x49, 0x89, 0xca, // mov r10, rcx
    0x0f, 0x05, // syscall
    0xc3, // ret
];
#[cfg(target_arch = "aarch64")]
const CODE: &[u8] = &[
    0xe8, 0x03, 0x06, 0xaa, // mov x8, x6
    0x01, 0x00, 0x00, 0xd4, // svc 0
    0xc0, 0x03, 0x5f, 0xd6, // ret
];

type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, libc::c_long) -> i64;

/// An instruction in this program's own code would be found and redirected.
static GENERATED: LazyLock<Function> = LazyLock::new(|| {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, has room for the code, and is never unmapped.
    unsafe {
        let page = mmap_anonymous(null_mut(), CODE.len(), access, MapFlags::PRIVATE).unwrap();
        page.cast::<u8>().copy_from(CODE.as_ptr(), CODE.len());
        mprotect(page, CODE.len(), MprotectFlags::READ | MprotectFlags::EXEC).unwrap();
        std::mem::transmute::<*mut libc::c_void, Function>(page)
    }
});

/// # Safety
/// The arguments must suit the system call.
pub(crate) unsafe fn enter_kernel(number: libc::c_long, given: &[usize]) -> Outcome<i64> {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's contract.
    outcome(unsafe { GENERATED(a, b, c, d, e, f, number) })
}

/// The same by an instruction of this program's, as rustix and liburing have them.
macro_rules! inline_call {
    ($number:expr $(, $argument:expr)* $(,)?) => {{
        let given = [$($argument as usize),*];
        // SAFETY: as for `system_call`.
        unsafe { $crate::kit::raw::enter_inline($number, &given) }
    }};
}
pub(crate) use inline_call;

/// # Safety
/// The arguments must suit the system call.
#[inline(always)]
pub(crate) unsafe fn enter_inline(number: libc::c_long, given: &[usize]) -> Outcome<i64> {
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

fn outcome(result: i64) -> Outcome<i64> {
    match result {
        -4095..0 => Err(Errno(-result as i32)),
        _ => Ok(result),
    }
}
