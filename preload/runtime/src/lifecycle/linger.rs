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
use sidewire_sys::{kernel, private};

use crate::process::Process;

/// What `ps` calls it.
const NAME: &CStr = c"sidewire-linger";
const STACK: usize = 1 << 20;
const PAUSE: Duration = Duration::from_micros(200);

struct Orders {
    process: *mut Process,
    parent: Pid,
    /// The new process holds nothing of the program's any more.
    is_ready: AtomicBool,
}

/// Has the rest delivered after this process has exited. False if no process can do that.
///
/// # Safety
/// On success, the caller must keep the home lock, leave the `Process` alone, and exit.
pub(super) unsafe fn start(process: &mut Process) -> bool {
    process.give_up_ports();
    // The death of a namespace's first process kills all the others.
    if kernel::process_id() == 1 {
        return false;
    }
    process.stop_other_shards();
    let orders: &Orders = Box::leak(Box::new(Orders {
        process,
        parent: process::getpid(),
        is_ready: AtomicBool::new(false),
    }));
    let stack = Box::leak(Box::<[u128]>::new_uninit_slice(STACK / size_of::<u128>()));
    let (top, argument) = (stack.as_mut_ptr_range().end, &raw const *orders);
    let mask = kernel::signal_mask(libc::SIG_SETMASK, u64::MAX);
    // SAFETY: the stack and the orders are never freed.
    let child = unsafe { libc::clone(main, top.cast(), libc::CLONE_VM, argument as _) };
    kernel::signal_mask(libc::SIG_SETMASK, mask);
    Pid::from_raw(child.max(0)).is_some_and(|child| await_ready(child, orders))
}

/// Whoever sees us exit must find the program's pipes closed and its ports free.
fn await_ready(child: Pid, orders: &Orders) -> bool {
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL as u32);
    while !orders.is_ready.load(Acquire) {
        if !matches!(process::waitpid(Some(child), options), Ok(None)) {
            return false;
        }
        pause();
    }
    true
}

extern "C" fn main(orders: *mut c_void) -> c_int {
    // SAFETY: `start` passed orders that are never freed.
    let orders = unsafe { &*orders.cast::<Orders>() };
    if private::close_others(0, u32::MAX, 0).is_err() {
        return 1;
    }
    let _ = process::setsid();
    let _ = process::chdir(c"/");
    let _ = rustix::thread::set_name(NAME);
    orders.is_ready.store(true, Release);
    while process::getppid() == Some(orders.parent) {
        pause();
    }
    // SAFETY: the `Process` is in a static, and the threads that could reach it have all exited.
    Process::deliver_the_rest(unsafe { &mut *orders.process });
    0
}

fn pause() {
    let _ = kernel::poll(&mut [], Some(PAUSE));
}
