//! What a program without a C library needs: an entry point and system calls.

use core::arch::{asm, naked_asm};

const fn number(x86_64: usize, aarch64: usize) -> usize {
    if cfg!(target_arch = "x86_64") {
        x86_64
    } else {
        aarch64
    }
}

pub(crate) const READ: usize = number(0, 63);
pub(crate) const PREAD: usize = number(17, 67);
pub(crate) const NANOSLEEP: usize = number(35, 101);
pub(crate) const SENDTO: usize = number(44, 206);
pub(crate) const BIND: usize = number(49, 200);
pub(crate) const CAPSET: usize = number(126, 91);
pub(crate) const PRCTL: usize = number(157, 167);
const EXIT_GROUP: usize = number(231, 94);

/// Gives a negative errno on failure.
///
/// # Safety
/// The arguments must be valid for the call.
pub(crate) unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> isize {
    let word = |index: usize| given.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: these are the registers of Linux's calling convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number => result, in("rdi") word(0), in("rsi") word(1),
            in("rdx") word(2), in("r10") word(3), in("r8") word(4), in("r9") word(5),
            lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") word(0) => result, in("x1") word(1),
            in("x2") word(2), in("x3") word(3), in("x4") word(4), in("x5") word(5),
            options(nostack));
    }
    result
}

pub(crate) fn exit(status: usize) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        unsafe { call(EXIT_GROUP, [status]) };
    }
}

#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn _start() -> ! {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("call {}", sym crate::main);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("bl {}", sym crate::main);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}

// The compiler calls these two. Volatile writes keep it from turning their loops into such calls.

#[unsafe(no_mangle)]
unsafe extern "C" fn memset(to: *mut u8, byte: i32, length: usize) -> *mut u8 {
    // SAFETY: the caller gives `length` writable bytes.
    (0..length).for_each(|index| unsafe { to.add(index).write_volatile(byte as u8) });
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    // SAFETY: the caller gives `length` bytes to read, and as many to write.
    (0..length).for_each(|index| unsafe { to.add(index).write_volatile(*from.add(index)) });
    to
}
