//! Where every stub leads. To the site this looks like the instruction that it replaces: only
//! `rax`, `rcx` and `r11` change, and nothing within the red zone.

use std::arch::naked_asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::ffi::c_long;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::Handler;

/// The SSE, AVX and AVX-512 registers. Nothing of ours touches the others.
const VECTOR_STATE: u64 = 0xe6;
/// Of those, the upper parts of the first sixteen, which compilers leave clear between loops.
const UPPER_PARTS: u32 = 0x44;
const AVX512_STATE: u32 = 0xe0;
/// Where they end in the standard layout of `xsave`.
const AREA: u32 = 2688;

static COMPONENTS: AtomicU32 = AtomicU32::new(0);
/// Whether there is `xsavec`, which leaves out the registers that are not in use.
static IS_COMPACT: AtomicU32 = AtomicU32::new(0);
/// Whether plain moves may save the registers while the upper parts are clear. They are several
/// times as fast.
static MAY_MOVE: AtomicU32 = AtomicU32::new(0);

/// `None` if the processor cannot save its registers by `xsave`.
pub(crate) fn address<H: Handler>() -> Option<u64> {
    is_x86_feature_detected!("xsave").then(|| {
        // SAFETY: the processor has the instruction.
        let enabled = unsafe { _xgetbv(0) };
        COMPONENTS.store((enabled & VECTOR_STATE) as u32, Relaxed);
        let features = __cpuid_count(0xd, 1).eax;
        IS_COMPACT.store(features & 2, Relaxed);
        // Processors from before VBMI2 slow down at any instruction of 512 bits.
        let has_cheap_moves = match enabled as u32 & AVX512_STATE {
            0 => is_x86_feature_detected!("avx"),
            _ => is_x86_feature_detected!("avx512vbmi2"),
        };
        let tells_what_is_in_use = features & 4 != 0;
        MAY_MOVE.store((has_cheap_moves && tells_what_is_in_use).into(), Relaxed);
        entry::<H> as *const () as u64
    })
}

/// The call's registers, as [`entry`] pushes them.
#[repr(C)]
struct Registers {
    arguments: [usize; 6],
    /// The number, and then the result.
    rax: isize,
}

/// False if the stub must make the call, because it needs the site's own stack.
unsafe extern "C" fn dispatch<H: Handler>(registers: &mut Registers) -> bool {
    let number = c_long::from(registers.rax as i32);
    // SAFETY: these are the program's arguments for the call.
    let result = unsafe { H::handle(number, registers.arguments) };
    let [a, b, c, d, e, f] = registers.arguments;
    match (result, number) {
        (Some(Ok(value)), _) => registers.rax = value as isize,
        (Some(Err(errno)), _) => registers.rax = -errno.raw_os_error() as isize,
        (None, libc::SYS_clone | libc::SYS_clone3 | libc::SYS_vfork | libc::SYS_rt_sigreturn) => {
            return false;
        }
        // Made here, a call that blocks leaves a stack that debuggers can follow to the site.
        // SAFETY: this is the call that the site was about to make, in the registers that it used.
        (None, _) => unsafe {
            std::arch::asm!("syscall", inout("rax") registers.rax, in("rdi") a, in("rsi") b,
                in("rdx") c, in("r10") d, in("r8") e, in("r9") f, out("rcx") _, out("r11") _,
                options(nostack));
        },
    }
    true
}

/// `rcx` has the address after the site, and `r11` that of the stub's own `syscall`.
#[unsafe(naked)]
unsafe extern "C" fn entry<H: Handler>() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_def_cfa rsp, 0", ".cfi_register rip, rcx",
        "endbr64",
        "lea rsp, [rsp - 128]", ".cfi_def_cfa_offset 128",
        "push rcx", ".cfi_def_cfa_offset 136", ".cfi_offset rip, -136",
        "push rbp", ".cfi_def_cfa_offset 144", ".cfi_offset rbp, -144",
        "mov rbp, rsp", ".cfi_def_cfa_register rbp",
        "pushfq", "push r11",
        "push rax", "push r9", "push r8", "push r10", "push rdx", "push rsi", "push rdi",
        "cld",
        "mov rdi, rsp",
        "sub rsp, {area}", "and rsp, -64",
        "mov ecx, [rip + {may_move}]",
        "test ecx, ecx",
        "jz 4f",
        // With 1 in `ecx`, this tells which registers are in use.
        "xgetbv",
        "test al, {upper_parts}",
        "jnz 4f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps [rsp + \\n * 16], xmm\\n",
        ".endr",
        "stmxcsr [rsp + 256]",
        "test byte ptr [rip + {components}], {avx512}",
        "jz 5f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "kmovq [rsp + 512 + \\n * 8], k\\n", ".endr",
        ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
        "vmovdqa64 [rsp + \\n * 64], zmm\\n",
        ".endr",
        "5:", "call {dispatch}",
        "mov ecx, eax",
        "test byte ptr [rip + {components}], {avx512}",
        "jz 6f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "kmovq k\\n, [rsp + 512 + \\n * 8]", ".endr",
        ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
        "vmovdqa64 zmm\\n, [rsp + \\n * 64]",
        ".endr",
        "6:", "vzeroupper",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps xmm\\n, [rsp + \\n * 16]",
        ".endr",
        "ldmxcsr [rsp + 256]",
        "jmp 7f",
        // The header of the area must be clear.
        "4:", "xor edx, edx",
        ".irp offset, 512, 520, 528, 536, 544, 552, 560, 568",
        "mov [rsp + \\offset], rdx",
        ".endr",
        "mov eax, [rip + {components}]",
        "cmp dword ptr [rip + {is_compact}], edx",
        "je 2f",
        "xsavec64 [rsp]",
        "jmp 3f",
        "2:", "xsave64 [rsp]",
        "3:", "call {dispatch}",
        "mov ecx, eax",
        "xor edx, edx",
        "mov eax, [rip + {components}]",
        "xrstor64 [rsp]",
        "7:", "mov r11, [rbp - 16]",
        "test cl, cl",
        "cmovnz r11, [rbp + 8]",
        "lea rsp, [rbp - 72]",
        "pop rdi", "pop rsi", "pop rdx", "pop r10", "pop r8", "pop r9", "pop rax",
        "pop rcx", "popfq",
        "pop rbp", ".cfi_def_cfa rsp, 136", ".cfi_same_value rbp",
        "pop rcx", ".cfi_def_cfa_offset 128", ".cfi_register rip, rcx",
        "lea rsp, [rsp + 128]", ".cfi_def_cfa_offset 0",
        "jmp r11",
        ".cfi_endproc",
        area = const AREA,
        upper_parts = const UPPER_PARTS,
        avx512 = const AVX512_STATE,
        may_move = sym MAY_MOVE,
        components = sym COMPONENTS,
        is_compact = sym IS_COMPACT,
        dispatch = sym dispatch::<H>,
    )
}
