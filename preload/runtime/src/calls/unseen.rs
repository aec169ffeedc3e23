//! The calls that bear on what the program does without the C library.

use std::os::fd::RawFd;

use sidewire_control::settings;
use sidewire_sys::{kernel, private};

use crate::inline::{self, strangers};
use crate::thread::Thread;
use crate::{identity, section, table};

/// [`table::is_socket`], for a call that only sockets take.
#[inline]
pub(crate) fn is_or_becomes_socket(fd: RawFd) -> bool {
    table::is_socket(fd) || strangers::is_unexplained(fd) && meet(fd)
}

#[cold]
fn meet(fd: RawFd) -> bool {
    let may_get_ring = || {
        settings::current().same_host()
            && kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_TYPE) == libc::SOCK_STREAM
    };
    let may_gain = !private::contains(fd)
        && kernel::local_address(fd).is_ok_and(|local| !local.ip().is_loopback() || may_get_ring());
    if may_gain && identity::is_enabled() && identity::is_owner() {
        section::visit(|process| process.take_in(fd));
    }
    strangers::note_opened(fd);
    table::is_socket(fd)
}

/// For an object that is about to run its constructors. Takes the home lock only if that object
/// keeps the process with the kernel, since its holder may be waiting for the loader's.
pub fn follow_loader() {
    // The first objects start before a preloaded sanitizer can serve a thread-local.
    if (inline::is_following() || inline::may_have_new_objects())
        && let Err(cause) = inline::scan_new_objects()
    {
        section::visit(|process| process.rule_out(cause));
    }
}

/// Before `dlclose`. The first scan will not see what this library's inline calls can do.
pub fn before_unloading() {
    if inline::has_scanned() || Thread::current().is_inside() {
        return;
    }
    strangers::suspect_passing();
    if !table::is_empty() && identity::is_owner() {
        section::visit(|process| {
            if !inline::has_scanned() {
                process.give_up_untraceable();
            }
        });
    }
}

/// For a call that may come between such an object's loading and its use of a socket.
#[inline]
pub fn follow_opened_libraries() {
    if inline::may_have_new_objects() {
        follow_loader();
    }
}
