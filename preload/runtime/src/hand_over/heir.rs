//! A process that finishes delivering when this one exits, where the kernel cannot take over.
//!
//! It shares our memory rather than copying it, because a device's queues do not survive a `fork`.
//! It stands in for the exiting thread, with that thread's lock and thread-locals, and so starts
//! its work only when the rest of the process has gone.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use libc::{c_int, c_void};
use rustix::process::{self, Pid, WaitOptions};
use sidewire_sys::kernel;

use crate::calls;
use crate::runtime::Runtime;

/// What `ps` calls it.
const NAME: &CStr = c"sidewire-linger";
const STACK: usize = 1 << 20;
const PAUSE: Duration = Duration::from_micros(200);

struct Bequest {
    runtime: *mut Runtime,
    work: fn(&mut Runtime),
    parent: Pid,
    /// The heir holds nothing of the program's any more.
    settled: AtomicBool,
}

/// Has `work` done after this process has exited. False if no process can do that.
///
/// # Safety
/// On success, the caller must keep the lock, leave the runtime alone, and exit.
pub(crate) unsafe fn appoint(runtime: &mut Runtime, work: fn(&mut Runtime)) -> bool {
    // The death of a namespace's first process kills all the others.
    if kernel::process_id() == 1 {
        return false;
    }
    // It must keep no port steered that the program's successor may want.
    let _ = runtime.hand_back(&runtime.open_sockets());
    let bequest: &Bequest = Box::leak(Box::new(Bequest {
        runtime,
        work,
        parent: process::getpid(),
        settled: AtomicBool::new(false),
    }));
    let stack = Box::leak(Box::<[u128]>::new_uninit_slice(STACK / size_of::<u128>()));
    let (top, argument) = (stack.as_mut_ptr_range().end, &raw const *bequest);
    let mask = kernel::signal_mask(libc::SIG_SETMASK, u64::MAX);
    // SAFETY: the stack and the bequest are never freed.
    let heir = unsafe { libc::clone(main, top.cast(), libc::CLONE_VM, argument as _) };
    kernel::signal_mask(libc::SIG_SETMASK, mask);
    Pid::from_raw(heir.max(0)).is_some_and(|heir| settles(heir, bequest))
}

/// Whoever sees us exit must find the program's pipes closed and its ports free.
fn settles(heir: Pid, bequest: &Bequest) -> bool {
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL as u32);
    while !bequest.settled.load(Acquire) {
        if !matches!(process::waitpid(Some(heir), options), Ok(None)) {
            return false;
        }
        pause();
    }
    true
}

extern "C" fn main(bequest: *mut c_void) -> c_int {
    // SAFETY: `appoint` passed a bequest that is never freed.
    let bequest = unsafe { &*bequest.cast::<Bequest>() };
    if calls::close_all_but_ours(0, u32::MAX, 0).is_err() {
        return 1;
    }
    let _ = process::setsid();
    let _ = process::chdir(c"/");
    let _ = rustix::thread::set_name(NAME);
    bequest.settled.store(true, Release);
    while process::getppid() == Some(bequest.parent) {
        pause();
    }
    // SAFETY: the caller of `appoint` had the runtime to itself, and its process has gone.
    (bequest.work)(unsafe { &mut *bequest.runtime });
    0
}

fn pause() {
    let _ = kernel::poll(&mut [], Some(PAUSE));
}
