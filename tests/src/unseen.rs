//! System calls that no preloaded library can see.

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use std::ffi::{c_long, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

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

type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, c_long) -> i64;

/// An instruction in this program's own code would be found and redirected.
static GENERATED: LazyLock<Function> = LazyLock::new(|| {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, has room for the code, and is never unmapped.
    unsafe {
        let page = mmap_anonymous(null_mut(), CODE.len(), access, MapFlags::PRIVATE).unwrap();
        page.cast::<u8>().copy_from(CODE.as_ptr(), CODE.len());
        mprotect(page, CODE.len(), MprotectFlags::READ | MprotectFlags::EXEC).unwrap();
        std::mem::transmute::<*mut c_void, Function>(page)
    }
});

/// Gives the kernel's result, which for an error is its negated number.
///
/// # Safety
/// The arguments must suit the system call.
pub unsafe fn unseen_call(number: c_long, given: &[usize]) -> i64 {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the generated code only makes call `number`, with the arguments given for it.
    unsafe { GENERATED(a, b, c, d, e, f, number) }
}
