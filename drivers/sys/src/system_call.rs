//! The system calls that rustix lacks. The C library's `syscall` will not do, since it is one of
//! the functions that we interpose.

use std::arch::asm;
use std::ffi::c_long;

use rustix::io::Errno;

/// Makes a system call.
///
/// # Safety
/// The arguments must be valid for it.
#[inline]
pub unsafe fn system_call(number: c_long, arguments: [usize; 6]) -> Result<usize, Errno> {
    let [a, b, c, d, e, f] = arguments;
    let result: isize;
    // SAFETY: these are Linux's registers for a call, and any pointer in `arguments` is valid for it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number as isize => result, in("rdi") a, in("rsi") b,
            in("rdx") c, in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _,
            options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    match result {
        -4095..0 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as usize),
    }
}

/// [`system_call`] by name, with as many arguments as it takes.
#[macro_export]
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {
        $crate::system_call(libc::$name, $crate::padded([$($argument as usize),*]))
    };
}

/// A system call's arguments, with zeros for the rest.
#[inline(always)]
pub fn padded<const N: usize>(given: [usize; N]) -> [usize; 6] {
    std::array::from_fn(|index| given.get(index).copied().unwrap_or(0))
}
