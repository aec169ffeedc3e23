//! Descriptors that pass out of our sight: to another process, or into the C library's streams.

use libc::{c_int, msghdr};
use rustix::io::Errno;
use sidewire_sys::{ancillary, kernel};

use super::sockets::{is_standard_stream, may_track};
use super::{opened, recvmsg};
use crate::holders::marks;
use crate::outcome::Outcome;
use crate::{identity, memory, section, table};

#[inline]
pub(super) fn has_any_to_pass() -> bool {
    !table::is_empty() || marks::has_passed()
}

/// Whether the message may be passing one of our sockets to another process.
#[inline]
pub unsafe fn has_control(header: *const msghdr) -> bool {
    // SAFETY: `header` is the one that the program is sending, and is read only if plausible.
    has_any_to_pass() && memory::is_plausible(header, 1) && unsafe { (*header).msg_controllen } > 0
}

/// `SCM_RIGHTS`: the receiver cannot reach our half of a socket.
pub(super) unsafe fn release_passed_sockets(header: &msghdr) -> Outcome<()> {
    // SAFETY: the header is the program's, which lends `msg_controllen` bytes at `msg_control`.
    let control = unsafe { memory::slice(header.msg_control.cast(), header.msg_controllen) };
    for fd in ancillary::passed(control.unwrap_or_default()).filter(|_| identity::is_owner()) {
        if kernel::socket_inode(fd).is_none() {
            note_if_set(fd);
            continue;
        }
        let left = section::with_process(|process| {
            let key = process.socket_at(fd)?;
            Ok(process.leave_to_receiver(key))
        });
        match left {
            Ok(true) => {}
            Ok(false) => return Err(Errno::OPNOTSUPP.into()),
            // Whoever got it first must not count on being the only one.
            Err(_) if marks::is_marked(fd) => marks::mark_kernel_only(fd),
            Err(_) => {}
        }
    }
    Ok(())
}

fn note_if_set(fd: c_int) {
    if kernel::may_be_epoll_set(fd) && may_track(fd) {
        section::visit(|process| process.share_set_out_of_sight(fd));
    }
}

/// `recvmsg` on any descriptor.
pub unsafe fn receive_message(
    fd: c_int,
    header: *mut msghdr,
    flags: c_int,
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    // SAFETY: the program lends `header` and its buffers, and the kernel only shortens their lengths.
    unsafe {
        if table::is_socket(fd) {
            return recvmsg(fd, header, flags);
        }
        let (length, header) = (real()?, memory::read(header)?);
        let control = memory::slice(header.msg_control.cast(), header.msg_controllen);
        for new in ancillary::passed(control.unwrap_or_default()).map(opened) {
            if kernel::socket_inode(new).is_none() {
                note_if_set(new);
            } else if !marks::is_marked(new) {
                continue;
            } else if flags & libc::MSG_PEEK != 0 {
                // The message will bring a second descriptor for it.
                marks::mark_kernel_only(new);
            } else if !is_standard_stream(new) && may_track(new) {
                section::visit(|process| process.add_received(new, fd));
            }
        }
        Ok(length)
    }
}

/// Gives a socket to the kernel, before a use that we cannot follow.
pub(super) fn release(fd: c_int, feature: &'static str) -> Result<(), Errno> {
    let released = section::with_process(|process| {
        let key = process.socket_or_error_queue_at(fd, true)?;
        Ok(process.leave_for_good(key, feature))
    });
    if released == Ok(false) {
        Err(Errno::OPNOTSUPP)
    } else {
        Ok(())
    }
}
