//! Valgrind's client requests: a sequence of instructions that does nothing on a real processor.

use std::arch::asm;
use std::ffi::c_long;
use std::ops::Range;

use rustix::io::Errno;

use crate::system_call;

/// Gives 0 outside valgrind.
fn request(code: usize, first: usize, second: usize) -> usize {
    let words = [code, first, second, 0, 0, 0];
    let mut answer = 0;
    // SAFETY: the rotations add up to none. Valgrind reads the words, and acts as our callers ask.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &raw const words, inout("rdx") answer, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10", in("x4") &raw const words, inout("x3") answer, options(nostack));
    }
    answer
}

pub fn is_running() -> bool {
    request(0x1001, 0, 0) != 0
}

/// Switches this thread's reports off, or on again. Calls nest.
pub fn hold_reports(hold: bool) {
    request(0x1801, if hold { 1 } else { usize::MAX }, 0);
}

/// Says that the memory is a stack. Gives the name by which to take that back.
pub fn register_stack(stack: Range<usize>) -> usize {
    request(0x1501, stack.start, stack.end)
}

pub fn deregister_stack(name: usize) {
    request(0x1502, name, 0);
}

/// [`system_call`], past valgrind, which warns of those that it does not know.
///
/// # Safety
/// The arguments must be valid for the call, which must not block, nor map or unmap memory.
pub unsafe fn unobserved_call(number: c_long, arguments: [usize; 6]) -> Result<usize, Errno> {
    extern "C" fn natively(_thread: usize, call: &(c_long, [usize; 6])) -> isize {
        // SAFETY: `call` is what `unobserved_call` was given, so its pointers are valid for it.
        let result = unsafe { system_call(call.0, call.1) };
        result.map_or_else(
            |errno| -errno.raw_os_error() as isize,
            |value| value as isize,
        )
    }
    let call = (number, arguments);
    let result = match is_running() {
        true => request(
            0x1102,
            natively as *const () as usize,
            (&raw const call).expose_provenance(),
        ) as isize,
        false => natively(0, &call),
    };
    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result as i32))
}
