//! Variadic exports, which stable Rust cannot define. Each starts with a few instructions that
//! save the argument registers as the processor's ABI lays them out.

/// Defines `$name`, which calls `$target` with its named arguments and then a `va_list`.
macro_rules! with_list {
    ($name:ident => $target:ident, named: $named:literal, list in $x86:literal or $arm:literal) => {
        saving_arguments!($name, named = const $named, target = sym $target;
            x86: [
                "mov dword ptr [rsp], {named} * 8", "mov dword ptr [rsp + 4], 48",
                "lea rax, [rsp + 224]", "mov [rsp + 8], rax",
                "lea rax, [rsp + 32]", "mov [rsp + 16], rax",
                concat!("mov ", $x86, ", rsp"),
                "call {target}@PLT"
            ] then "ret";
            arm: [
                "add x9, sp, 240", "stp x9, x9, [sp, 16]",
                "add x9, sp, 176", "str x9, [sp, 32]",
                "mov w9, ({named} - 8) * 8", "mov w10, -128", "stp w9, w10, [sp, 40]",
                concat!("add ", $arm, ", sp, 16"),
                "bl {target}"
            ] then "ret"
        );
    };
}

/// Defines `$name`, whose arguments are all words. It calls `$target` with the first, and with an array
/// of the others: those from registers are stored just below those that came on the stack.
macro_rules! with_array {
    ($name:ident => $target:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc", "mov r11, [rsp]", "sub rsp, 40", ".cfi_adjust_cfa_offset 40",
                "mov [rsp], r11", ".cfi_offset rip, -48",
                "mov [rsp + 8], rsi", "mov [rsp + 16], rdx", "mov [rsp + 24], rcx",
                "mov [rsp + 32], r8", "mov [rsp + 40], r9", "lea rsi, [rsp + 8]",
                "call {target}",
                "mov r11, [rsp]", "mov [rsp + 40], r11", ".cfi_offset rip, -8",
                "add rsp, 40", ".cfi_adjust_cfa_offset -40", "ret", ".cfi_endproc",
                target = sym $target
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                ".cfi_startproc", "stp x29, x30, [sp, -80]!",
                ".cfi_def_cfa_offset 80", ".cfi_offset x29, -80", ".cfi_offset x30, -72",
                "stp x0, x1, [sp, 16]", "stp x2, x3, [sp, 32]",
                "stp x4, x5, [sp, 48]", "stp x6, x7, [sp, 64]", "add x1, sp, 24",
                "bl {target}",
                "ldp x29, x30, [sp], 80", "ret", ".cfi_endproc",
                target = sym $target
            );
        }
    };
}

/// Defines `$name`, whose arguments are all words. It shows `$before` the first two, then jumps to
/// the next library.
macro_rules! after {
    ($before:expr => $name:ident) => {
        const _: () = {
            next_symbol!($name);
            jump!($name, |[first, second, _], _caller| {
                let before: fn(usize, usize) = $before;
                before(first, second);
                Some(NEXT.get())
                    .filter(|next| !next.is_null())
                    .unwrap_or_else(|| NEXT.resolve())
            });
        };
    };
}

/// Defines `$name`, whose arguments are all words. It jumps to the function that `$choose` picks
/// by the first three, and by the address to which it will return.
macro_rules! jump {
    ($name:ident, $choose:expr) => {
        const _: () = {
            type Address = *mut std::ffi::c_void;
            extern "C" fn prepare(a: usize, b: usize, c: usize, caller: Address) -> Address {
                let choose: fn([usize; 3], Address) -> Address = $choose;
                choose([a, b, c], caller)
            }
            saving_arguments!($name, prepare = sym prepare;
                x86: [
                    "mov rcx, [rsp + 216]", "call {prepare}", "mov r11, rax", "xor eax, eax",
                    "mov rdi, [rsp + 32]", "mov rsi, [rsp + 40]", "mov rdx, [rsp + 48]",
                    "mov rcx, [rsp + 56]", "mov r8, [rsp + 64]", "mov r9, [rsp + 72]"
                ] then "jmp r11";
                arm: [
                    "mov x3, x30", "bl {prepare}", "mov x16, x0",
                    "ldp x0, x1, [sp, 176]", "ldp x2, x3, [sp, 192]",
                    "ldp x4, x5, [sp, 208]", "ldp x6, x7, [sp, 224]"
                ] then "br x16"
            );
        };
    };
}

macro_rules! saving_arguments {
    ($name:ident, $($operand:ident = $kind:tt $value:tt),*;
     x86: [$($x86:expr),*] then $x86_end:literal; arm: [$($arm:expr),*] then $arm_end:literal) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc", "sub rsp, 216", ".cfi_adjust_cfa_offset 216",
                "mov [rsp + 32], rdi", "mov [rsp + 40], rsi", "mov [rsp + 48], rdx",
                "mov [rsp + 56], rcx", "mov [rsp + 64], r8", "mov [rsp + 72], r9",
                "movaps [rsp + 80], xmm0", "movaps [rsp + 96], xmm1", "movaps [rsp + 112], xmm2",
                "movaps [rsp + 128], xmm3", "movaps [rsp + 144], xmm4", "movaps [rsp + 160], xmm5",
                "movaps [rsp + 176], xmm6", "movaps [rsp + 192], xmm7",
                $($x86,)*
                "add rsp, 216", ".cfi_adjust_cfa_offset -216", $x86_end, ".cfi_endproc",
                $($operand = $kind $value),*
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                ".cfi_startproc", "stp x29, x30, [sp, -240]!",
                ".cfi_def_cfa_offset 240", ".cfi_offset x29, -240", ".cfi_offset x30, -232",
                "stp q0, q1, [sp, 48]", "stp q2, q3, [sp, 80]",
                "stp q4, q5, [sp, 112]", "stp q6, q7, [sp, 144]",
                "stp x0, x1, [sp, 176]", "stp x2, x3, [sp, 192]",
                "stp x4, x5, [sp, 208]", "stp x6, x7, [sp, 224]",
                $($arm,)*
                "ldp x29, x30, [sp], 240", $arm_end, ".cfi_endproc",
                $($operand = $kind $value),*
            );
        }
    };
}
