//! `accept`. A connection that comes from a kernel listener is adopted if it can be.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SOL_SOCKET, c_int, sockaddr, socklen_t};
use rustix::io::Errno;
use sidewire_drivers::Protocol;

use super::passing::release;
use super::sockets::{give_name, is_standard_stream, may_track};
use super::{blocking_on_socket, close, is_socket, opened, take_back};
use crate::address::{self, Family};
use crate::hand_over::{self, spawning};
use crate::outcome::{Outcome, Stop};
use crate::reason::Reason;
use crate::socket::{Accepted, Socket};
use crate::{kernel, memory, section};

/// The process has given some socket an option that we cannot honour, and cannot tell from an
/// accepted connection.
static UNREADABLE_OPTIONS: AtomicBool = AtomicBool::new(false);

/// Sees every `setsockopt`, on any descriptor.
#[inline]
pub fn note_option(level: c_int, name: c_int) {
    const TCP_AO_ADD_KEY: c_int = 38;
    if level == libc::SOL_TCP
        && matches!(
            name,
            libc::TCP_MD5SIG
                | libc::TCP_MD5SIG_EXT
                | TCP_AO_ADD_KEY
                | libc::TCP_CONGESTION
                | libc::TCP_LINGER2
                | libc::TCP_WINDOW_CLAMP
        )
    {
        UNREADABLE_OPTIONS.store(true, Relaxed);
    }
}

/// `real` is the same call in the C library, or the kernel.
pub unsafe fn accept4(
    fd: c_int,
    name: *mut sockaddr,
    length: *mut socklen_t,
    flags: c_int,
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<c_int> {
    // SAFETY: see the module.
    let room = (!name.is_null()).then(|| unsafe { memory::read(length) }.unwrap_or(0));
    let births = spawning::births();
    let ours = match is_socket(fd) {
        true => blocking_on_socket(fd, |runtime, key| runtime.accept(key, flags)),
        false => Err(Stop::Kernel),
    };
    let (new, peer) = match ours {
        Ok(Accepted::Ours(new, peer)) => {
            if is_standard_stream(new) {
                let _ = release(new, "a standard stream");
            }
            (new, Some(peer))
        }
        Ok(Accepted::Kernels(new, peer)) => {
            offer_for_adoption(new, flags, births);
            (new, Some(peer))
        }
        Err(stop @ (Stop::Kernel | Stop::Lent(_))) => {
            let result = real();
            take_back(stop);
            let new = opened(result? as c_int);
            offer_for_adoption(new, flags, births);
            (new, None)
        }
        Err(stop) => return Err(stop),
    };
    if let (Some(room), Some(peer)) = (room, peer) {
        // SAFETY: see the module.
        let given =
            unsafe { memory::write(length, room).and_then(|()| give_name(peer, name, length)) };
        given.inspect_err(|_| _ = close(new).or_else(|_| kernel::close(new)))?;
    }
    Ok(new)
}

fn obstacle_to_adoption() -> Option<Reason> {
    if !hand_over::is_permitted() {
        return Some(Reason::NotPermitted);
    }
    UNREADABLE_OPTIONS
        .load(Relaxed)
        .then_some(Reason::Unreadable)
}

fn offer_for_adoption(fd: c_int, flags: c_int, births: u64) {
    let Some(peer) = kernel::peer_address(fd) else {
        return;
    };
    if kernel::local_address(fd).is_ok_and(|local| local.ip() == peer.ip()) {
        return;
    }
    let Some(family) = Family::from_raw(kernel::int_option(fd, SOL_SOCKET, libc::SO_DOMAIN)) else {
        return;
    };
    let is_tcp = || kernel::int_option(fd, SOL_SOCKET, libc::SO_PROTOCOL) == libc::IPPROTO_TCP;
    if address::is_routable(peer.ip()) && !is_standard_stream(fd) && is_tcp() && may_track(fd) {
        let obstacle = obstacle_to_adoption();
        let _ = section::run(|runtime| {
            if let Some(reason) = obstacle {
                runtime.record_reason(fd, reason);
                return Ok(());
            }
            let socket = Socket::new(family, Protocol::Tcp, flags & libc::SOCK_NONBLOCK != 0);
            let inheritable = runtime.sharing.spawning > 0 && flags & libc::SOCK_CLOEXEC == 0;
            runtime.adopt_accepted(fd, socket, inheritable || spawning::births() != births);
            Ok(())
        });
    }
}
