//! Sockets that an inline `fork` or `SCM_RIGHTS` has shared before the first scan. Looking for them
//! takes a walk through `/proc`, which only a program with a site for such a call pays for.

use std::os::fd::RawFd;

use libc::c_long;

use crate::hand_over::holders::Holders;
use crate::hand_over::{in_flight, marks};
use crate::runtime::Runtime;
use crate::socket::{Origin, Role};
use crate::{process, section, table};

const PASSING: [c_long; 2] = [libc::SYS_sendmsg, libc::SYS_sendmmsg];

/// The calls by which another process can come to hold a socket.
pub(crate) const CALLS: &[c_long] = &[
    PASSING[0],
    PASSING[1],
    libc::SYS_clone,
    libc::SYS_clone3,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_fork,
];

/// Once a Unix socket is closed, nothing shows where it led. That may have been to a process that
/// `/proc` hides.
#[inline]
pub(crate) fn note_closing(fd: RawFd) {
    if has_suspects() && !table::is_tracked(fd) && in_flight::is_channel(fd) {
        lose_trace();
    }
}

/// The same for many descriptors, any of which may be a Unix socket.
pub(crate) fn note_closing_range() {
    if has_suspects() {
        lose_trace();
    }
}

#[inline]
fn has_suspects() -> bool {
    !super::has_scanned() && table::has_sockets()
}

#[cold]
fn lose_trace() {
    if process::is_owner() {
        section::visit(|runtime| {
            for (_, socket) in &mut runtime.sockets {
                socket.has_outlived_channel = true;
            }
        });
    }
}

impl Runtime {
    /// `possible` has those of [`CALLS`] that some site can make.
    pub(super) fn mark_shared_unseen(&self, possible: &[c_long], open: &[RawFd]) {
        let may_have_passed = PASSING.iter().any(|it| possible.contains(it));
        let (untraceable, others): (Vec<_>, Vec<_>) = (self.open_sockets().into_iter())
            .map(|key| &self.sockets[key])
            .filter(|socket| socket.origin != Origin::Received)
            // The review of a shared socket finds any child that holds it.
            .filter(|socket| may_have_passed || !matches!(socket.role, Role::Shared))
            .partition(|socket| may_have_passed && socket.has_outlived_channel);
        for socket in untraceable {
            marks::mark_kernel_only(socket.file.fd());
        }
        let suspects: Vec<RawFd> = others.iter().map(|socket| socket.file.fd()).collect();
        if possible.is_empty() || suspects.is_empty() {
            return;
        }
        let alone = match may_have_passed {
            true => in_flight::ours_alone(&suspects, open),
            false => Holders::default().alone(&suspects),
        };
        (suspects.into_iter())
            .filter(|fd| !alone.contains(fd))
            .for_each(marks::mark_kernel_only);
    }
}
