//! Sends with the warm-up flag that Onload and VMA share. Linux ignores the flag and would send
//! the dummy for real, so it is swallowed on every TCP and UDP socket, whoever carries that.

use libc::{SOL_SOCKET, c_int, mmsghdr, msghdr};
use sidewire_sys::kernel;

use super::finding::on_socket;
use crate::message::Message;
use crate::outcome::Outcome;
use crate::table;

/// `ONLOAD_MSG_WARM` and `VMA_SND_FLAGS_DUMMY`. To Linux it is the unused `MSG_SYN`.
const WARM_UP: c_int = 0x400;

/// Whether a send with these flags may be a dummy.
#[inline]
pub fn has_warm_up_flag(flags: c_int) -> bool {
    flags & WARM_UP != 0
}

#[cold]
fn is_tcp_or_udp(fd: c_int) -> bool {
    let option = |name| kernel::int_option(fd, SOL_SOCKET, name);
    table::is_socket(fd)
        || matches!(option(libc::SO_DOMAIN), libc::AF_INET | libc::AF_INET6)
            && matches!(
                (option(libc::SO_TYPE), option(libc::SO_PROTOCOL)),
                (libc::SOCK_STREAM, libc::IPPROTO_TCP | libc::IPPROTO_MPTCP)
                    | (libc::SOCK_DGRAM, libc::IPPROTO_UDP)
            )
}

/// Whether the send is to be swallowed. On any other kind of descriptor the flag is the kernel's.
#[inline]
pub(super) fn is_dummy(fd: c_int, flags: c_int) -> bool {
    has_warm_up_flag(flags) && is_tcp_or_udp(fd)
}

/// Warms the socket's path, and answers as if the whole message had been sent.
#[cold]
pub(super) unsafe fn rehearse(fd: c_int, header: &msghdr) -> Outcome<usize> {
    // SAFETY: the program lends what `header` points to, as for a real send.
    let message = unsafe { Message::new(*header) }?;
    message.data()?;
    if table::is_socket(fd) {
        let warmed = on_socket(fd, |section, key| {
            section.warm_socket(key);
            Ok(())
        });
        warmed.unwrap_or_else(super::end_kernel_call);
    }
    Ok(message.length().min(c_int::MAX as usize))
}

#[cold]
pub(super) unsafe fn rehearse_each(fd: c_int, messages: &mut [mmsghdr]) -> Outcome<usize> {
    for (done, entry) in messages.iter_mut().enumerate() {
        // SAFETY: each entry is the program's, which lends what its header points to.
        match unsafe { rehearse(fd, &entry.msg_hdr) } {
            Ok(length) => entry.msg_len = length as u32,
            Err(stop) if done == 0 => return Err(stop),
            Err(_) => return Ok(done),
        }
    }
    Ok(messages.len())
}
