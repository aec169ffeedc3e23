//! Giving up root.

use libc::{c_int, c_void, uid_t};
use sidewire_runtime::calls;

use crate::hook::fail;

wrap! {
    fn setuid(user: uid_t) -> c_int = |real| calls::set_user(user, || real!());
    fn seteuid(user: uid_t) -> c_int = |real| calls::set_user(user, || real!());
    fn setreuid(owner: uid_t, user: uid_t) -> c_int = |real| calls::set_user(user, || real!());
    fn setresuid(owner: uid_t, user: uid_t, saved: uid_t) -> c_int = |real| calls::set_user(user, || real!());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn capset(header: *mut c_void, data: *const c_void) -> c_int {
    // SAFETY: the program keeps the system call's contract.
    unsafe { calls::set_capabilities(header.cast(), data.cast()) }.map_or_else(fail, |_| 0)
}
