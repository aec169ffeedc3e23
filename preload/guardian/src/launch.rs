//! Starting a program that is nobody's child.
//!
//! A `fork` would copy the page tables and make every page of the program fault on its next write,
//! so both steps share our memory, as `vfork` does. The first is a child that raises no signal
//! and that a plain `wait` does not see. It starts the second, which calls `exec`, and exits.
//! Neither shares more than `vfork` does, since valgrind ends a program that tries.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use libc::{CLONE_VFORK, CLONE_VM, c_int, c_void};
use rustix::fs::{MemfdFlags, Mode};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, child_subreaper, getrlimit, set_child_subreaper};
use rustix::thread::{self, CapabilitySet};
use sidewire_sys::{kernel, padded, syscall, valgrind};

use crate::descriptor::Descriptor;

const STACK: usize = 64 << 10;

/// One that the build script has compiled.
pub(super) struct Program {
    pub(super) name: &'static CStr,
    pub(super) image: &'static [u8],
    /// Those of ours that it is given.
    pub(super) capabilities: u32,
}

struct Launch<'a> {
    program: &'a Program,
    /// By the number that each is to have. The last is the executable, which `exec` closes.
    descriptors: Vec<RawFd>,
    second_stack: *mut c_void,
    /// Written by the steps while we are suspended.
    result: Result<(), Errno>,
}

struct Stack(Box<[MaybeUninit<u128>]>);

impl Stack {
    fn new() -> Self {
        Self(Box::new_uninit_slice(STACK / size_of::<u128>()))
    }

    fn top(&mut self) -> *mut c_void {
        self.0.as_mut_ptr_range().end.cast()
    }
}

/// Runs `program` with `given` as its only descriptors, and every signal blocked.
pub(super) fn orphan(program: &Program, given: &[RawFd]) -> Result<(), Errno> {
    let executable = Descriptor::file(program.name, MemfdFlags::EXEC, &[program.image])?;
    // Linux lets no other process of the user's trace a program that the user cannot read.
    rustix::fs::fchmod(&executable, Mode::XUSR)?;
    let (mut first, mut second) = (Stack::new(), Stack::new());
    let mut launch = Launch {
        program,
        descriptors: [given, &[executable.as_raw_fd()]].concat(),
        second_stack: second.top(),
        // Under valgrind the steps have copies of this, and we do not learn how they fared.
        result: valgrind::is_running().then_some(()).ok_or(Errno::CHILD),
    };
    let mask = kernel::signal_mask(libc::SIG_SETMASK, u64::MAX);
    // A subreaper would get the orphan back.
    let subreaper = child_subreaper().ok().flatten();
    set_subreaper(subreaper.is_some(), None);
    // SAFETY: the stack is unused, and `launch` outlives the step.
    let started = unsafe { run(first_step, first.top(), 0, &raw mut launch) }.map(reap);
    set_subreaper(subreaper.is_some(), subreaper);
    kernel::signal_mask(libc::SIG_SETMASK, mask);
    started.and(launch.result)
}

/// Does `work` in a short-lived child that has our memory and descriptors, and new `namespaces`.
pub(super) fn in_namespaces<T, F: FnMut() -> Result<T, Errno>>(
    namespaces: c_int,
    work: F,
) -> Result<T, Errno> {
    extern "C" fn step<T, F: FnMut() -> Result<T, Errno>>(job: *mut c_void) -> c_int {
        // SAFETY: `in_namespaces` passed such a pair, and waits for us.
        let (work, result) = unsafe { &mut *job.cast::<(F, Result<T, Errno>)>() };
        *result = work();
        0
    }
    if valgrind::is_running() {
        return Err(Errno::NOSYS);
    }
    let (mut stack, mut job) = (Stack::new(), (work, Err::<T, _>(Errno::CHILD)));
    let flags = libc::CLONE_FILES | namespaces;
    let mask = kernel::signal_mask(libc::SIG_SETMASK, u64::MAX);
    // SAFETY: the stack is unused, and `job` is what the step takes and outlives it.
    let started = unsafe { run(step::<T, F>, stack.top(), flags, &raw mut job) }.map(reap);
    kernel::signal_mask(libc::SIG_SETMASK, mask);
    started.and(job.1)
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
/// `stack` must be the top of unused memory, and `argument` valid for `step`.
unsafe fn run<T>(
    step: extern "C" fn(*mut c_void) -> c_int,
    stack: *mut c_void,
    flags: c_int,
    argument: *mut T,
) -> Result<c_int, Errno> {
    // SAFETY: the caller gives an unused stack and a valid `argument`. `CLONE_VFORK` suspends this
    // thread for as long as the step uses its memory.
    unsafe {
        let errno = libc::__errno_location();
        let programs = *errno;
        match __clone(step, stack, CLONE_VM | CLONE_VFORK | flags, argument.cast()) {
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
    // SAFETY: `orphan` passed its `Launch`, and waits for us.
    let (program, descriptors) = unsafe { ((*launch).program, &mut (*launch).descriptors) };
    let executable = descriptors.len() - 1;
    let (arguments, environment) = ([program.name.as_ptr(), ptr::null()], [ptr::null()]);
    // Out of reach of the terminal and of signals to the process group, and off every mount.
    let _ = rustix::process::setsid();
    let _ = rustix::process::chdir(c"/");
    let _ = thread::set_no_new_privs(true);
    pass_on_capabilities(program.capabilities);
    // SAFETY: `orphan` passed its `Launch`, and waits for us. Both lists end in a null pointer.
    unsafe {
        let result = &raw mut (*launch).result;
        result.write_volatile(Ok(()));
        let failure = arrange(descriptors).and_then(|()| {
            let (path, flags) = (c"".as_ptr() as usize, libc::AT_EMPTY_PATH as usize);
            let [arguments, environment] =
                [arguments.as_ptr(), environment.as_ptr()].map(|it| it as usize);
            let words = [executable, path, arguments, environment, flags, 0];
            valgrind::unobserved_call(libc::SYS_execveat, words)
        });
        result.write_volatile(failure.map(drop));
    }
    1
}

/// Unless the user is root, only ambient capabilities outlast the `exec`.
fn pass_on_capabilities(wanted: u32) {
    let Ok(mut sets) = thread::capabilities(None) else {
        return;
    };
    sets.inheritable = sets.permitted & CapabilitySet::from_bits_retain(wanted.into());
    let _ = thread::set_capabilities(None, sets);
    for capability in sets.inheritable.iter() {
        let _ = thread::configure_capability_in_ambient_set(capability, true);
    }
}

/// Gives each descriptor its number, and closes the rest. This process has a table of its own.
fn arrange(descriptors: &mut [RawFd]) -> Result<(), Errno> {
    let beyond = descriptors.len();
    // SAFETY: these calls take no pointer.
    unsafe {
        for fd in descriptors.iter_mut() {
            if (*fd as usize) < beyond {
                *fd = syscall!(SYS_fcntl, *fd, libc::F_DUPFD, beyond)? as RawFd;
            }
        }
        for (number, &fd) in descriptors.iter().enumerate() {
            let flags = libc::O_CLOEXEC * c_int::from(number + 1 == beyond);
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
