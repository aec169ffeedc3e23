//! Has the kernel refuse a system call from here on, in every thread and across `exec`.

use libc::*;

pub fn refuse(call: c_long, errno: c_int) {
    install(&[(0, call as u32)], SECCOMP_RET_ERRNO | errno as u32);
}

/// `call` with this TCP `option` meets with `verdict`.
pub fn intercept(call: c_long, option: c_int, verdict: u32) {
    let words = [
        (0, call as u32),
        argument(1, IPPROTO_TCP),
        argument(2, option),
    ];
    install(&words, verdict);
}

/// So does `call` with this `value` for the argument at `index`.
pub fn intercept_value(call: c_long, index: u32, value: c_int, verdict: u32) {
    install(&[(0, call as u32), argument(index, value)], verdict);
}

/// Imitates a kernel that lacks this option of `SOL_SOCKET`. A call with a sixth argument other than
/// zero still gets through, so that a test can see what the product cannot.
pub fn lack_socket_option(option: c_int) {
    for call in [SYS_getsockopt, SYS_setsockopt] {
        let words = [
            (0, call as u32),
            argument(1, SOL_SOCKET),
            argument(2, option),
            argument(5, 0),
        ];
        install(&words, SECCOMP_RET_ERRNO | ENOPROTOOPT as u32);
    }
}

fn argument(index: u32, value: c_int) -> (u32, u32) {
    (16 + 8 * index, value as u32)
}

/// Each of the `words` is an offset in `struct seccomp_data`, and the value that must be there.
fn install(words: &[(u32, u32)], verdict: u32) {
    let statement = |code: u32, k: u32, jf: usize| sock_filter {
        code: code as u16,
        jt: 0,
        jf: jf as u8,
        k,
    };
    let mut filter = Vec::new();
    for (&(offset, value), left) in words.iter().zip((0..words.len()).rev()) {
        filter.push(statement(BPF_LD | BPF_W | BPF_ABS, offset, 0));
        filter.push(statement(BPF_JMP | BPF_JEQ | BPF_K, value, 2 * left + 1));
    }
    filter.extend([verdict, SECCOMP_RET_ALLOW].map(|it| statement(BPF_RET | BPF_K, it, 0)));
    let program = sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    let (mode, flags) = (SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel reads the program, which has as many statements as it says.
    assert_eq!(unsafe { syscall(SYS_seccomp, mode, flags, &program) }, 0);
}
