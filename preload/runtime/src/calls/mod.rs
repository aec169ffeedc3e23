//! The C library's calls, with their own arguments. Here pointers become checked values.
//!
//! # Safety
//! Each `unsafe` function has the contract of the C function that it is named for.
#![expect(clippy::missing_safety_doc, reason = "stated once, above")]

mod accepting;
mod batches;
mod cloning;
mod descriptors;
mod epoll;
mod files;
pub mod numbered;
mod passing;
mod poll;
mod rings;
mod select;
mod sockets;
mod starting;
mod transfers;
mod warm_up;

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rustix::io::Errno;

pub use accepting::*;
pub use batches::*;
pub use cloning::*;
pub use descriptors::*;
pub use epoll::*;
pub use files::*;
pub use passing::{has_control, receive_message};
pub use poll::*;
pub use rings::*;
pub use select::*;
pub use sockets::*;
pub use starting::{note_unfollowed, start};
pub use transfers::*;
pub use warm_up::has_warm_up_flag;

pub use crate::hand_over::spawning::{offer_to_spawn, spawn, withdraw_from_spawn};
pub use crate::inline::{
    follow_loader, follow_opened_libraries, note_opening_library, with_objects_loaded,
};
pub use crate::privileges::{set_capabilities, set_user};
pub use crate::process::{
    before_exec_by_list, before_exit, exec, exiting, fork_unannounced, in_child,
};
pub use crate::service::before_thread_exit;
pub use crate::socket::SIOCATMARK;
pub use crate::table::{is_socket, is_tracked};
pub use crate::thread::cancel::{point as cancellation_point, pthread_cancel, set_cancel_type};
pub use crate::thread::checkers::has_thread_sanitizer;
pub use crate::thread::signals::{sigaction, signal};
pub use crate::thread::stacks::note_stack;

use crate::outcome::{Outcome, Stop};
use crate::section::{self, Section};
use crate::socket::Socket;
use crate::table::SocketKey;

#[inline(always)]
fn on_socket<T: Copy>(
    fd: RawFd,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    on_socket_or_error_queue(fd, false, work)
}

/// [`on_socket`], and if the call `concerns_it`, also on what is left of one that has gone to the kernel.
#[inline(always)]
fn on_socket_or_error_queue<T: Copy>(
    fd: RawFd,
    concerns_it: bool,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    section::run(|section| on_socket_checked(section, (fd, concerns_it), |_| Ok(()), work))
}

/// [`on_socket`], for a call that starts traffic, which `--strict` may refuse.
fn starting<T: Copy>(
    fd: RawFd,
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let check = |section: &mut Section| section.check_strictly(fd, destination);
    section::run(|section| on_socket_checked(section, (fd, false), check, work))
}

/// The same for one that carries traffic.
#[inline(always)]
fn carrying<T: Copy>(
    fd: RawFd,
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let check = move |section: &mut Section| section.check_strictly(fd, destination);
    section::run_hot(
        #[inline(always)]
        move |section| on_socket_checked(section, (fd, false), check, work),
    )
}

/// And for one that receives, with these flags.
#[inline(always)]
fn receiving<T: Copy>(
    fd: RawFd,
    flags: libc::c_int,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let check = move |section: &mut Section| section.check_strictly(fd, || None);
    section::run_hot(
        #[inline(always)]
        move |section| {
            on_socket_checked(section, (fd, flags & libc::MSG_ERRQUEUE != 0), check, work)
        },
    )
}

#[inline(always)]
fn on_socket_checked<T: Copy>(
    section: &mut Section,
    (fd, concerns_error_queue): (RawFd, bool),
    check: impl Fn(&mut Section) -> Result<(), Errno>,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    if section.thread().may_be_vfork_child.get() && !descriptors::is_owner() {
        return Err(Stop::Kernel);
    }
    section.review_if_due();
    if section.is_strict {
        check(section)?;
    }
    let key = section.socket_or_error_queue_at(fd, concerns_error_queue)?;
    match work(section, key) {
        Err(Stop::Kernel) if section.is_strict && check(section).is_err() => {
            Err(Errno::NODEV.into())
        }
        Err(Stop::Kernel)
            if section
                .sockets
                .get(key)
                .is_some_and(Socket::awaits_adoption) =>
        {
            section.lend(key);
            Err(Stop::Lent(key as u32))
        }
        outcome => outcome,
    }
}

/// Ends the loan, if `stop` made one, after the kernel has made the call.
#[cold]
pub fn take_back(stop: Stop) {
    if let Stop::Lent(key) = stop {
        section::visit(|runtime| runtime.take_back(key as SocketKey));
    }
}
