//! Has the kernel refuse one call on one TCP option.

use libc::*;

/// From here on, in every thread and across `exec`, `call` with `option` meets with `verdict`.
pub(crate) fn intercept(call: c_long, option: c_int, verdict: u32) {
    let statement = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |offset| statement(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let unless = |value, skip| statement(BPF_JMP | BPF_JEQ | BPF_K, value, skip);
    let argument = |index: u32| load(16 + 8 * index);
    let mut filter = [
        load(0),
        unless(call as u32, 5),
        argument(1),
        unless(IPPROTO_TCP as u32, 3),
        argument(2),
        unless(option as u32, 1),
        statement(BPF_RET | BPF_K, verdict, 0),
        statement(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    let (mode, flags) = (SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel reads the program, which has as many statements as it says.
    assert_eq!(unsafe { syscall(SYS_seccomp, mode, flags, &program) }, 0);
}
