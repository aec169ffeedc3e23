# Sites in the shapes that compilers and people give them. Each function makes the call `number`,
# unless it says otherwise, and returns its result.

.intel_syntax noprefix
.section .note.GNU-stack, "", @progbits
.text

.macro function name
    .p2align 4
    # Nothing of the function before is within a short jump.
    .fill 160, 1, 0xc3
    .globl \name
    \name: .cfi_startproc
.endm

.macro end
    ret
    .cfi_endproc
.endm

.macro end_without_padding
    ret
    .fill 16, 1, 0xc3
    .p2align 4, 0xc3
    .cfi_endproc
.endm

function padded
    mov eax, edi
    syscall
end

# The instruction that has to move counts from its own address.
function relative
    lea rdx, [rip + marker]
    mov eax, edi
    syscall
    cmp byte ptr [rdx], 42
    cmovne rax, rdx
end_without_padding

function branching
    mov eax, edi
    test edi, edi
    {disp32} jnz 1f
    ud2
1:  syscall
end_without_padding

# The site borrows the start of an instruction that is jumped to.
function crowded
    mov eax, edi
    mov dl, 2
    syscall
1:  xor esi, 0x70
    dec dl
    jnz 1b
end_without_padding

# The instruction that has to move borrows a byte from the site.
function short_neighbour
    mov eax, edi
    mov edx, 1
    syscall
    nop
    nop
end_without_padding

function across_pages
    mov eax, edi
    jmp 1f
    .p2align 12, 0x90
    .fill 4095, 1, 0x90
1:  syscall
    mov r8d, 1
end

# Returns -1 if a flag, a register or the red zone has changed.
function preserving
    movq xmm7, rdi
    mov qword ptr [rsp - 128], 7
    mov qword ptr [rsp - 8], 7
    mov r8d, 8
    mov r9d, 9
    mov r10d, 10
    mov eax, edi
    stc
    syscall
    jnc 1f
    movq rcx, xmm7
    sub rcx, rdi
    add rcx, [rsp - 128]
    add rcx, [rsp - 8]
    add rcx, r8
    add rcx, r9
    add rcx, r10
    cmp rcx, 41
    je 2f
1:  mov rax, -1
2:
end

# getpid twice, by a number that waits in another register.
function harmless_loop
    mov r8d, 39
    mov edx, 2
1:  mov eax, r8d
    syscall
    dec edx
    jnz 1b
end

# getpid, or getppid if `number` is not 0.
function either
    mov eax, 39
    test edi, edi
    jz 1f
    mov eax, 110
1:  syscall
end

# No call: the bytes are part of a constant.
function constant
    mov eax, 0x050f
end

.section .rodata
marker: .byte 42
.text
    # A table among the code.
    .byte 0x00, 0x00, 0x0f, 0x05, 0x0e, 0x06, 0x0f, 0x05, 0x07, 0x00

# What follows the last function is no padding, though the code ends short of an alignment.
function last
    mov eax, edi
    syscall
    mov rax, rax
    mov rdx, rax
    mov rax, rdx
    mov rdx, rax
end
.globl unlisted
unlisted:
    mov eax, 7
    ret
