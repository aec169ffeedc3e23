//! Giving up root.

use libc::{c_int, c_void, uid_t};

hook! {
    fn setuid(user: uid_t) -> c_int = Setuid(user);
    fn seteuid(user: uid_t) -> c_int = Setresuid(uid_t::MAX, user);
    fn setreuid(owner: uid_t, user: uid_t) -> c_int = Setreuid(owner, user);
    fn setresuid(owner: uid_t, user: uid_t, saved: uid_t) -> c_int = Setresuid(owner, user);
    fn capset(header: *mut c_void, data: *const c_void) -> c_int [SYS_capset] = Capset(header, data);
}
