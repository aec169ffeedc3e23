//! `clone`, `unshare` and `pthread_cancel`. Our state belongs to one address space with one table
//! of descriptors, and to threads that the C library knows.

use libc::{CLONE_FILES, CLONE_SETTLS, CLONE_THREAD, CLONE_UNTRACED, CLONE_VFORK, CLONE_VM, c_int};
use rustix::io::Errno;
use sidewire_sys::kernel;

use crate::lifecycle::fork_unannounced;
use crate::outcome::{Outcome, Stop};
use crate::thread::cancel;
use crate::{identity, section, service};

/// Gives the whole process to the kernel, before it does what we cannot follow.
#[cold]
pub fn before_unfollowed(what: &'static str) {
    // Other libraries' constructors run before ours.
    super::starting::start();
    super::starting::note_unfollowed(what);
}

/// Says whether the call amounts to a `fork`, and prepares for any other.
pub fn before_clone(flags: c_int) -> bool {
    let has = |wanted| flags & wanted == wanted;
    if flags & (CLONE_VM | CLONE_FILES) == 0 {
        if has(CLONE_VFORK) {
            crate::lifecycle::expect_suspension();
        }
        return true;
    }
    // Sanitizers and crash reporters make an untraced helper, which only looks at the process.
    let is_followed = has(CLONE_THREAD | CLONE_FILES | CLONE_SETTLS)
        || has(CLONE_VM | CLONE_VFORK) && !has(CLONE_FILES)
        || has(CLONE_UNTRACED);
    if !is_followed {
        before_unfollowed("clone, for a process that shares its memory or descriptors");
    }
    false
}

/// The system calls. A child with a stack of its own does not return through us.
pub fn clone(
    flags: c_int,
    stack: usize,
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    match before_clone(flags) {
        true if stack == 0 => return Ok(fork_unannounced(real, |pid| *pid == Ok(0))?),
        true => before_unfollowed("clone with a new stack, without the C library"),
        false => {}
    }
    Err(Stop::Kernel)
}

pub unsafe fn clone3(
    arguments: *const [u64; 6],
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    // SAFETY: `arguments` is the program's `clone_args`, which has at least eight words.
    let [flags, .., stack] = unsafe { crate::memory::read(arguments) }.map_err(|_| Stop::Kernel)?;
    clone(flags as c_int, stack as usize, real)
}

/// Says whether the kernel has to give the calling thread a table of descriptors of its own. If
/// only our thread shares it, it is the program's own already, and must stay shared.
pub(super) fn must_unshare() -> bool {
    let is_alone = section::with_process(|_| {
        Ok(kernel::threads().len() == 1 + usize::from(service::is_running()))
    });
    if !identity::is_owner() {
        return true;
    } else if is_alone == Ok(false) {
        before_unfollowed("a thread with its own table of descriptors");
    }
    is_alone != Ok(true)
}

pub fn unshare(flags: c_int) -> Outcome<usize> {
    match must_unshare() {
        true => Err(Stop::Kernel),
        // SAFETY: the call takes no pointer.
        false => Ok(unsafe { sidewire_sys::syscall!(SYS_unshare, flags & !CLONE_FILES) }?),
    }
}

/// Wraps the C library's `pthread_cancel`, which does not wake a thread that waits in a section.
pub fn pthread_cancel(target: libc::pthread_t, real: impl FnOnce() -> c_int) -> c_int {
    // Whoever has a lock now is not shielded, and has to be out before the request is made.
    section::visit(|process| (cancel::note_use(), process.each_shard(|_, _| ())).1);
    let result = real();
    section::visit(|process| {
        cancel::note_request(target);
        process.each_shard(|shard, _| shard.engine.sleepers.wake(u64::MAX));
    });
    result
}
