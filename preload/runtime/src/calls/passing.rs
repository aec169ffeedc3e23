//! Descriptors that pass out of our sight: to another process, or into the C library's streams.

use libc::{c_int, msghdr};
use rustix::io::Errno;

use crate::hand_over::holders;
use crate::outcome::Outcome;
use crate::reason::Reason;
use crate::{control, memory, process, section, table};

/// Whether the message may be passing one of our sockets to another process.
#[inline]
pub unsafe fn has_control(header: *const msghdr) -> bool {
    // SAFETY: see the module.
    !table::is_empty() && memory::is_plausible(header, 1) && unsafe { (*header).msg_controllen } > 0
}

/// `SCM_RIGHTS`: the receiver cannot reach our half of a socket.
pub(super) unsafe fn release_passed_sockets(header: &msghdr) -> Outcome<()> {
    // SAFETY: see the module.
    let control = unsafe { memory::slice(header.msg_control.cast(), header.msg_controllen) };
    let rights = control::read(control.unwrap_or_default()).flatten();
    let lists =
        rights.filter(|&(level, kind, _)| (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS));
    let passed = lists
        .flat_map(|(_, _, data)| data.as_chunks().0)
        .map(|&fd| c_int::from_ne_bytes(fd));
    for fd in passed.filter(|&fd| table::is_socket(fd) && process::is_owner()) {
        release(fd, "descriptor passing")?;
        holders::mark_kernel_only(fd);
    }
    Ok(())
}

/// Gives a socket to the kernel, before a use that we cannot follow.
pub(super) fn release(fd: c_int, feature: &'static str) -> Result<(), Errno> {
    let released = section::run(|runtime| {
        let key = runtime.socket_at(fd)?;
        Ok(runtime.leave_to_kernel(key, Reason::Feature(feature)))
    });
    if released == Ok(false) {
        Err(Errno::OPNOTSUPP)
    } else {
        Ok(())
    }
}
