//! Before `main`, Rust ignores SIGPIPE and opens `/dev/null` on any closed
//! standard descriptor. The program must get what our parent gave us instead.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::{mem, ptr};

#[derive(Clone, Copy)]
struct Inherited {
    sigpipe: libc::sighandler_t,
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = record;

extern "C" fn record() {
    // SAFETY: all zeros is a valid `sigaction`, and both calls only query.
    INHERITED.get_or_init(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
        Inherited {
            sigpipe: action.sa_sigaction,
            closed: [0, 1, 2].map(|descriptor| libc::fcntl(descriptor, libc::F_GETFD) < 0),
        }
    });
}

pub(super) fn restore(command: &mut Command) {
    let Some(&Inherited { sigpipe, closed }) = INHERITED.get() else {
        return;
    };
    let restore = move || {
        // SAFETY: a disposition inherited through exec is never a function.
        unsafe { libc::signal(libc::SIGPIPE, sigpipe) };
        for (descriptor, _) in (0..).zip(closed).filter(|&(_, closed)| closed) {
            // SAFETY: this only sets a flag, on the `/dev/null` that Rust opened.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe calls.
    unsafe { command.pre_exec(restore) };
}
