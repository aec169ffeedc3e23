//! Threads that went to sleep in the kernel before we could see their call. They would never hear
//! of accelerated traffic.

use std::os::fd::RawFd;

use libc::c_long;
use sidewire_sys::{kernel, syscall};

use crate::memory;

/// The C library sends it to every thread at `setuid`, and lets none block it. Its handler restarts
/// calls, and does nothing unless the signal came by `tgkill`.
const SIGSETXID: usize = 33;

/// What a thread is doing, as `/proc/PID/syscall` has it.
enum Activity {
    Running,
    Asleep(Call),
    Unknown,
}

struct Call {
    number: c_long,
    arguments: [u64; 2],
    /// Of the instruction that made it.
    address: u64,
}

impl Call {
    /// The line has the number, six arguments, the stack, and the next instruction's address.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        Some(Self {
            number: words.next()?.parse().ok()?,
            arguments: [hex(words.next()?)?, hex(words.next()?)?],
            address: hex(words.last()?)?.wrapping_sub(2),
        })
    }

    /// `older` is the number of the call's first form, which only x86-64 has.
    fn is(&self, numbers: &[c_long], older: c_long) -> bool {
        numbers.contains(&self.number) || cfg!(target_arch = "x86_64") && self.number == older
    }
}

fn other_threads() -> impl Iterator<Item = (i32, Activity)> {
    let this = kernel::thread_id();
    let others = kernel::threads().into_iter().filter(move |&it| it != this);
    others.map(|thread| (thread, activity_of(thread)))
}

fn activity_of(thread: i32) -> Activity {
    match std::fs::read_to_string(format!("/proc/self/task/{thread}/syscall")) {
        Ok(line) => Call::parse(&line).map_or(Activity::Running, Activity::Asleep),
        Err(_) => Activity::Unknown,
    }
}

/// Whom a thread is waiting for.
pub(super) enum Blocker {
    Nobody,
    Holder(i32),
    Unknown,
}

/// For a thread that waits on no futex but a `pthread_mutex_t`, whose third word is its owner.
pub(super) fn blocker_of(thread: i32) -> Blocker {
    match activity_of(thread) {
        Activity::Asleep(call) if call.number == libc::SYS_futex => {
            let words = memory::copy_of::<i32>(call.arguments[0] as usize, 3);
            words
                .get(2)
                .map_or(Blocker::Unknown, |&it| Blocker::Holder(it))
        }
        Activity::Asleep(_) | Activity::Running => Blocker::Nobody,
        Activity::Unknown => Blocker::Unknown,
    }
}

/// Whether some thread may be asleep in the kernel on the descriptor.
pub(crate) fn may_wait_on(fd: RawFd) -> bool {
    other_threads().any(|(_, activity)| match activity {
        Activity::Running => false,
        Activity::Asleep(call) if call.is(&[libc::SYS_ppoll], 7) => {
            let [start, count] = call.arguments.map(|it| it as usize);
            (memory::copy_of::<[RawFd; 2]>(start, count).iter()).any(|entry| entry[0] == fd)
        }
        Activity::Asleep(call) if call.is(&[libc::SYS_pselect6], 23) => {
            call.arguments[0] > fd as u64
        }
        Activity::Asleep(call) => call.arguments[0] == fd as u64,
        Activity::Unknown => true,
    })
}

/// Makes each thread call again that may be asleep at one of the `sites`, or in one of the epoll
/// sets that we did not know of.
pub(crate) fn interrupt(sites: &[u64], new_sets: &[RawFd]) {
    let mut action = [0_usize; 4];
    // SAFETY: the kernel writes one of its own actions, which is this long.
    let _ = unsafe { syscall!(SYS_rt_sigaction, SIGSETXID, 0, &raw mut action, 8) };
    // The C library installs the handler when it starts the first thread.
    if action[0] <= libc::SIG_IGN {
        return;
    }
    let is_unseen = |call: &Call| match call.number {
        libc::SYS_io_uring_enter | libc::SYS_futex => false,
        _ if sites.contains(&call.address) => true,
        _ => {
            call.is(&[libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2], 232)
                && new_sets.contains(&(call.arguments[0] as RawFd))
        }
    };
    for (thread, activity) in other_threads() {
        if !matches!(activity, Activity::Asleep(call) if !is_unseen(&call)) {
            let mut info = [0; size_of::<libc::siginfo_t>() / 4];
            (info[0], info[2]) = (SIGSETXID as i32, libc::SI_QUEUE);
            let (process, info) = (kernel::process_id(), &raw const info);
            // SAFETY: the kernel reads the info.
            let _ = unsafe { syscall!(SYS_rt_tgsigqueueinfo, process, thread, SIGSETXID, info) };
        }
    }
}
