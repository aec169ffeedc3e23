//! The ways to start a child process through the C library.

#![expect(
    clippy::macro_metavars_in_unsafe,
    reason = "it calls the C library as the kit does"
)]

use std::ffi::{CStr, CString};
use std::mem;

use crate::conformance::kit::*;

unsafe extern "C" {
    static environ: *const *mut c_char;
}

#[must_use]
pub struct Child(pub pid_t);

impl Child {
    pub fn fork(work: impl FnOnce()) -> Self {
        all_may_leave_rings();
        let pid = call!(fork()).unwrap() as pid_t;
        if pid == 0 {
            work();
            leave_at_once();
        }
        Self(pid)
    }

    /// Runs `work` as the child of a `vfork` runs: in our memory, and with no fork handler called.
    pub fn vfork(mut work: &dyn Fn()) -> Self {
        extern "C" fn enter(work: *mut c_void) -> c_int {
            // SAFETY: the parent is suspended, with the reference still on its stack.
            unsafe { (*work.cast::<&dyn Fn()>())() };
            leave_at_once()
        }
        all_may_leave_rings();
        let mut stack = vec![0u128; 1 << 16];
        let (top, work) = (stack.as_mut_ptr_range().end, &raw mut work);
        let flags = CLONE_VM | CLONE_VFORK | SIGCHLD;
        Self(call!(clone(enter, top.cast(), flags, work.cast())).unwrap() as pid_t)
    }

    /// `posix_spawn`, with a `dup2` action for each pair.
    pub fn spawn(program: &Arguments, duplications: &[(c_int, c_int)]) -> Self {
        all_may_leave_rings();
        let (mut pid, words) = (0, program.pointers.as_ptr());
        // SAFETY: the actions are initialised before use, and both lists end in a null pointer.
        let error = unsafe {
            let mut actions = mem::zeroed();
            posix_spawn_file_actions_init(&mut actions);
            for &(from, to) in duplications {
                posix_spawn_file_actions_adddup2(&mut actions, from, to);
            }
            let error = posix_spawn(&mut pid, *words, &actions, null(), words.cast(), environ);
            posix_spawn_file_actions_destroy(&mut actions);
            error
        };
        assert_eq!(Errno(error), Errno(0), "starting {:?}", program.words);
        Self(pid)
    }

    /// Its wait status.
    pub fn wait(self) -> c_int {
        let mut status = -1;
        call!(waitpid(self.0, &mut status, 0)).unwrap();
        status
    }

    pub fn kill(self) {
        call!(kill(self.0, SIGKILL)).unwrap();
        self.wait();
    }
}

pub fn leave_at_once() -> ! {
    // SAFETY: ending the process is always sound.
    unsafe { _exit(0) }
}

/// A program's path and arguments, as C takes them.
pub struct Arguments {
    words: Vec<CString>,
    pub pointers: Vec<*const c_char>,
}

impl Arguments {
    pub fn of(words: &[&str]) -> Self {
        let words = words.iter().map(|&word| CString::new(word).unwrap());
        let words: Vec<_> = words.collect();
        let pointers = words.iter().map(|word| word.as_ptr()).chain([null()]);
        Self {
            pointers: pointers.collect(),
            words,
        }
    }

    pub fn path(&self) -> &CStr {
        &self.words[0]
    }

    /// Returns only if it fails.
    pub fn exec(&self) -> Errno {
        call!(execv(self.pointers[0], self.pointers.as_ptr())).unwrap_err()
    }
}
