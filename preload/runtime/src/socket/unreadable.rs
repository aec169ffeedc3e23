//! TCP options that only the kernel can honour, and whose value does not say whether a program has
//! set them.

use std::os::fd::RawFd;

use libc::{SOL_TCP, TCP_WINDOW_CLAMP, c_int};
use sidewire_control::Reason;
use sidewire_repair::Info;
use sidewire_stack::TcpState;
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use super::options::foreign::{TCP_DELACK_MAX_US, TCP_RTO_MAX_MS, TCP_RTO_MIN_US};
use crate::socket::kernel_half::memory_info;

/// Signing keys, with `TCP_AO_ADD_KEY` last. They cannot be read at all.
const KEYS: [c_int; 3] = [libc::TCP_MD5SIG, libc::TCP_MD5SIG_EXT, 38];
const VALUES: [c_int; 6] = [
    libc::TCP_CONGESTION,
    libc::TCP_LINGER2,
    TCP_WINDOW_CLAMP,
    TCP_RTO_MAX_MS,
    TCP_RTO_MIN_US,
    TCP_DELACK_MAX_US,
];

#[inline]
pub(crate) fn is_one(name: c_int) -> bool {
    KEYS.contains(&name) || VALUES.contains(&name)
}

/// For a socket whose calls we have not all seen. Keys take memory for options, and a value that
/// was set differs from a new socket's. A handshake sets the clamp by itself.
pub(crate) fn check(fd: RawFd, family: Family) -> Result<(), Reason> {
    let has_keys = memory_info(fd, libc::SK_MEMINFO_OPTMEM) != 0;
    let new = kernel::socket(family.raw(), libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0)
        .map_err(|errno| Reason::System("socket", errno))?;
    let differs = |name| {
        kernel::option_bytes::<16>(fd, SOL_TCP, name) != kernel::option_bytes(new, SOL_TCP, name)
    };
    let is_closed = Info::get(fd).is(TcpState::Closed);
    let is_set = VALUES
        .into_iter()
        .any(|name| (name != TCP_WINDOW_CLAMP || is_closed) && differs(name));
    let _ = kernel::close(new);
    match has_keys || is_set {
        true => Err(Reason::Unreadable),
        false => Ok(()),
    }
}
