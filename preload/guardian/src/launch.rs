//! Starting a program that is nobody's child.
//!
//! A `fork` would copy the page tables and make every page of the program fault on its next write,
//! so both steps share our memory, as `vfork` does. The first is a child that raises no signal
//! and that a plain `wait` does not see. It starts the second, which calls `exec`, and exits.
//! Neither shares more than `vfork` does, since valgrind ends a program that tries.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;

use libc::{CLONE_VFORK, CLONE_VM, c_int, c_void};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, child_subreaper, getrlimit, set_child_subreaper};
use rustix::thread::{self, CapabilitySet};
use sidewire_sys::{kernel, padded, syscall, valgrind};

use crate::program::contract::{CAPABILITIES, NAME};

pub(super) const DESCRIPTORS: usize = 5;
/// The executable's number until `exec` closes it.
const EXECUTABLE: usize = DESCRIPTORS;
const STACK: usize = 64 << 10;

struct Launch {
    /// By the number that each is to have.
    descriptors: [RawFd; DESCRIPTORS + 1],
    second_stack: *mut c_void,
    /// Written by the steps while we are suspended.
    result: Result<(), Errno>,
}

/// Runs `executable` with `given` as its only descriptors, and every signal blocked.
pub(super) fn orphan(executable: RawFd, given: [RawFd; DESCRIPTORS]) -> Result<(), Errno> {
    let mut stacks = Box::<[u128]>::new_uninit_slice(2 * STACK / size_of::<u128>());
    let (first, second) = stacks.split_at_mut(STACK / size_of::<u128>());
    let top = |stack: &mut [MaybeUninit<u128>]| stack.as_mut_ptr_range().end.cast();
    let mut launch = Launch {
        descriptors: std::array::from_fn(|fd| *given.get(fd).unwrap_or(&executable)),
        second_stack: top(second),
        // Under valgrind the steps have copies of this, and we do not learn how they fared.
        result: valgrind::is_running().then_some(()).ok_or(Errno::CHILD),
    };
    let mask = kernel::signal_mask(libc::SIG_SETMASK, u64::MAX);
    // A subreaper would get the orphan back.
    let subreaper = child_subreaper().ok().flatten();
    set_subreaper(subreaper.is_some(), None);
    // SAFETY: the stack is unused, and `launch` outlives the step.
    let started = unsafe { run(first_step, top(first), 0, &raw mut launch) }.map(reap);
    set_subreaper(subreaper.is_some(), subreaper);
    kernel::signal_mask(libc::SIG_SETMASK, mask);
    started.and(launch.result)
}

fn set_subreaper(needed: bool, value: Option<Pid>) {
    if needed {
        let _ = set_child_subreaper(value);
    }
}

unsafe extern "C" {
    /// The C library's other name for `clone`. ThreadSanitizer takes the first for a `fork`, and
    /// aborts the program.
    fn __clone(
        step: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
}

/// Returns when the new process has exited or called `exec`.
///
/// # Safety
/// `stack` must be the top of unused memory, and `launch` valid.
unsafe fn run(
    step: extern "C" fn(*mut c_void) -> c_int,
    stack: *mut c_void,
    flags: c_int,
    launch: *mut Launch,
) -> Result<c_int, Errno> {
    // SAFETY: the caller gives an unused stack and a valid `launch`. `CLONE_VFORK` suspends this
    // thread for as long as the step uses its memory.
    unsafe {
        let errno = libc::__errno_location();
        let programs = *errno;
        match __clone(step, stack, CLONE_VM | CLONE_VFORK | flags, launch.cast()) {
            -1 => Err(Errno::from_raw_os_error(errno.replace(programs))),
            pid => Ok(pid),
        }
    }
}

fn reap(pid: c_int) {
    // SAFETY: both pointers are null.
    while unsafe { syscall!(SYS_wait4, pid, 0, libc::__WALL, 0) } == Err(Errno::INTR) {}
}

extern "C" fn first_step(launch: *mut c_void) -> c_int {
    let launch = launch.cast::<Launch>();
    // SAFETY: `orphan` passed its `Launch`, and waits for us.
    unsafe {
        match run(second_step, (*launch).second_stack, libc::SIGCHLD, launch) {
            Ok(pid) if (*launch).result.is_err() => reap(pid),
            Ok(_) => {}
            Err(errno) => (*launch).result = Err(errno),
        }
        // Valgrind makes a `fork` of each step, and would write its closing report for this one.
        let _ = valgrind::unobserved_call(libc::SYS_exit_group, [0; 6]);
    }
    0
}

extern "C" fn second_step(launch: *mut c_void) -> c_int {
    let launch = launch.cast::<Launch>();
    let (arguments, environment) = ([NAME.as_ptr(), ptr::null()], [ptr::null()]);
    // Out of reach of the terminal and of signals to the process group, and off every mount.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = thread::set_no_new_privs(true);
    pass_on_capabilities();
    // SAFETY: `orphan` passed its `Launch`, and waits for us. Both lists end in a null pointer.
    unsafe {
        let result = &raw mut (*launch).result;
        result.write_volatile(Ok(()));
        let failure = arrange((*launch).descriptors).and_then(|()| {
            let (path, flags) = (c"".as_ptr() as usize, libc::AT_EMPTY_PATH as usize);
            let [arguments, environment] =
                [arguments.as_ptr(), environment.as_ptr()].map(|it| it as usize);
            let words = [EXECUTABLE, path, arguments, environment, flags, 0];
            valgrind::unobserved_call(libc::SYS_execveat, words)
        });
        result.write_volatile(failure.map(drop));
    }
    1
}

/// Unless the user is root, only ambient capabilities outlast the `exec`.
fn pass_on_capabilities() {
    let Ok(mut sets) = thread::capabilities(None) else {
        return;
    };
    sets.inheritable = sets.permitted & CapabilitySet::from_bits_retain(CAPABILITIES.into());
    let _ = thread::set_capabilities(None, sets);
    for capability in sets.inheritable.iter() {
        let _ = thread::configure_capability_in_ambient_set(capability, true);
    }
}

/// Gives each descriptor its number, and closes the rest. This process has a table of its own.
fn arrange(mut descriptors: [RawFd; DESCRIPTORS + 1]) -> Result<(), Errno> {
    let beyond = descriptors.len();
    // SAFETY: these calls take no pointer.
    unsafe {
        for fd in &mut descriptors {
            if (*fd as usize) < beyond {
                *fd = syscall!(SYS_fcntl, *fd, libc::F_DUPFD, beyond)? as RawFd;
            }
        }
        for (number, fd) in descriptors.into_iter().enumerate() {
            let flags = libc::O_CLOEXEC * c_int::from(number == EXECUTABLE);
            syscall!(SYS_dup3, fd, number, flags)?;
        }
        // Linux before 5.9 has no such call.
        let range = padded([beyond, u32::MAX as usize]);
        if valgrind::unobserved_call(libc::SYS_close_range, range).is_err() {
            let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(1 << 20);
            (beyond as u64..limit).for_each(|fd| _ = kernel::close(fd as RawFd));
        }
    }
    Ok(())
}
