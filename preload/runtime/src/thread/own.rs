//! Starting a thread of our own.

use std::mem::MaybeUninit;
use std::ptr;

use libc::c_void;
use rustix::io::Errno;

use super::checkers::{self, Start};

const STACK_SIZE: usize = 512 << 10;

/// It is detached, and has every signal blocked.
pub(crate) fn spawn(main: Start, argument: *mut c_void) -> Result<(), Errno> {
    let (mut all, mut own) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is initialised by the first call that names it. The C library's
    // functions leave its own signals unblocked, without which `setuid` would hang.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), own.as_mut_ptr());
        // The C library refuses a stack that the program's thread-locals would fill.
        let result =
            create(Some(STACK_SIZE), main, argument).or_else(|_| create(None, main, argument));
        libc::pthread_sigmask(libc::SIG_SETMASK, own.as_ptr(), ptr::null_mut());
        result
    }
}

fn create(stack_size: Option<usize>, main: Start, argument: *mut c_void) -> Result<(), Errno> {
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: the attributes are initialised first and destroyed last.
    let error = unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        if let Some(size) = stack_size {
            libc::pthread_attr_setstacksize(attributes, size);
        }
        let error = checkers::thread_creator()(thread.as_mut_ptr(), attributes, main, argument);
        libc::pthread_attr_destroy(attributes);
        error
    };
    match error {
        0 => Ok(()),
        _ => Err(Errno::from_raw_os_error(error)),
    }
}
