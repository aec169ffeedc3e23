//! The one call by which iptables-legacy is read, and which rustix lacks.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;

/// `getsockopt`, for an option whose buffer holds first the question and then the answer.
pub(super) fn get_option(
    socket: impl AsFd,
    level: i32,
    option: i32,
    buffer: &mut [u8],
) -> Result<(), Errno> {
    let mut length = libc::socklen_t::try_from(buffer.len()).map_err(|_| Errno::TOOBIG)?;
    let arguments = [
        socket.as_fd().as_raw_fd() as usize,
        level as usize,
        option as usize,
        buffer.as_mut_ptr() as usize,
        &raw mut length as usize,
        0,
    ];
    // SAFETY: Linux writes at most `length` bytes to the buffer, and a new length.
    unsafe { sidewire_sys::system_call(libc::SYS_getsockopt, arguments) }.map(drop)
}
