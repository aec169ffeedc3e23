//! Signals, cancellation, stacks, and calls by number.

use libc::{c_int, c_long, c_void, pthread_t, sighandler_t};
use sidewire_runtime::calls;

use crate::hook::fail;

wrap! {
    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| calls::signal(number, || real!());
    fn bsd_signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| calls::signal(number, || real!());
    fn sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| calls::signal(number, || real!());
    fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| calls::signal(number, || real!());
    fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t = |real| calls::signal(number, || real!());

    fn pthread_exit(result: *mut c_void) -> () = |real| (calls::before_thread_exit(), real!()).1;
    fn pthread_cancel(thread: pthread_t) -> c_int = |real| calls::pthread_cancel(thread, || real!());
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int = |real| (calls::set_cancel_type(kind), real!()).1;
    fn pthread_attr_setstacksize(attributes: *mut c_void, size: usize) -> c_int = |real| (calls::note_stack(size), real!()).1;
    fn pthread_attr_setstack(attributes: *mut c_void, start: *mut c_void, size: usize) -> c_int = |real| (calls::note_stack(size), real!()).1;
}

after!(|context, _| {
    // SAFETY: the program has given the context its stack.
    calls::note_stack(unsafe { (*(context as *const libc::ucontext_t)).uc_stack.ss_size });
} => makecontext);

wrap! {
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int = |real| {
        if !calls::has_thread_sanitizer() {
            return calls::sigaction(number, new, old);
        }
        // It installs a handler of its own, which has to come between ours and the program's.
        let mut result = 0;
        calls::signal(number, || (result = real!(), libc::SIG_DFL).1);
        result
    };
}

/// Never uses the next library: allocators and std's locks call this before anything is resolved.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: these are the program's arguments for call `number`, which ignores any beyond its own.
    unsafe { calls::numbered::syscall(number, [a, b, c, d, e, f]) }
        .map_or_else(fail, |result| result as c_long)
}
