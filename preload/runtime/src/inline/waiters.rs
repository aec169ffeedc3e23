//! A thread that went to sleep at a site before it was redirected would never hear of accelerated
//! traffic. A signal makes it call again.

use std::os::fd::RawFd;

use libc::c_long;

use crate::kernel::{self, syscall};

/// The C library sends it to every thread at `setuid`, and lets none block it. Its handler restarts
/// calls, and does nothing unless the signal came by `tgkill`.
const SIGSETXID: usize = 33;

fn is_epoll_wait(number: c_long) -> bool {
    matches!(number, libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2)
        || cfg!(target_arch = "x86_64") && number == 232
}

/// Goes by the line of `/proc/PID/syscall`: the number, six arguments, the stack and the address.
fn is_elsewhere(line: &str, sites: &[u64], new_sets: &[RawFd]) -> Option<bool> {
    let mut words = line.split_whitespace();
    let number: c_long = words.next()?.parse().ok()?;
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let (first, address) = (hex(words.next()?)?, hex(words.last()?)?);
    let is_at_a_site = sites.contains(&address.wrapping_sub(2));
    let is_harmless = matches!(number, libc::SYS_io_uring_enter | libc::SYS_futex);
    Some(
        !(is_at_a_site && !is_harmless
            || is_epoll_wait(number) && new_sets.contains(&(first as RawFd))),
    )
}

/// Interrupts each thread that is not known to be asleep elsewhere than at one of the `sites`, or
/// in one of the epoll sets that we did not know of.
pub(super) fn interrupt(sites: &[u64], new_sets: &[RawFd]) {
    let mut action = [0_usize; 4];
    // SAFETY: the kernel writes one of its own actions, which is this long.
    let _ = unsafe { syscall!(SYS_rt_sigaction, SIGSETXID, 0, &raw mut action, 8) };
    // The C library installs the handler when it starts the first thread.
    if action[0] <= libc::SIG_IGN {
        return;
    }
    let (process, this) = (kernel::process_id(), kernel::thread_id());
    for thread in kernel::threads()
        .into_iter()
        .filter(|&thread| thread != this)
    {
        let line = std::fs::read_to_string(format!("/proc/self/task/{thread}/syscall"));
        if is_elsewhere(&line.unwrap_or_default(), sites, new_sets) != Some(true) {
            let mut info = [0; size_of::<libc::siginfo_t>() / 4];
            (info[0], info[2]) = (SIGSETXID as i32, libc::SI_QUEUE);
            // SAFETY: the kernel reads the info.
            let _ = unsafe {
                syscall!(
                    SYS_rt_tgsigqueueinfo,
                    process,
                    thread,
                    SIGSETXID,
                    &raw const info
                )
            };
        }
    }
}
