//! Carries `SO_TIMESTAMPING` across a move: the kernel reports the transmit timestamps that are
//! still due, and goes on with the same ids.

use std::io::IoSlice;
use std::os::fd::RawFd;

use libc::{MSG_DONTWAIT, MSG_EOR, MSG_NOSIGNAL, SO_TIMESTAMPING, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_sys::ancillary::Writer;
use sidewire_sys::kernel;

#[derive(Default)]
pub struct Stamps {
    pub numbering: Option<Numbering>,
    /// In order, the ends of writes within the unacknowledged bytes, and the notices that each awaits.
    pub owed: Vec<(usize, u32)>,
}

/// `SOF_TIMESTAMPING_OPT_ID`
#[derive(Clone, Copy)]
pub struct Numbering {
    /// The option's name and value.
    pub option: (c_int, c_int),
    /// Of the first unacknowledged byte.
    pub number: u32,
}

impl Stamps {
    /// Queues the outgoing `bytes` that begin at `start`, with no notices but those that are owed.
    pub(crate) fn queue(&self, fd: RawFd, bytes: &[u8], start: usize) -> Result<(), Errno> {
        let mut queued = 0;
        for &(end, flags) in &self.owed {
            if let Some(write) = (end.checked_sub(start)).and_then(|end| bytes.get(queued..end)) {
                queue(fd, write, flags)?;
                queued += write.len();
            }
        }
        queue(fd, &bytes[queued..], 0)
    }
}

/// `stamps` takes the place of the socket's own transmit flags.
pub(crate) fn queue(fd: RawFd, mut bytes: &[u8], stamps: u32) -> Result<(), Errno> {
    let mut control = [0; 24];
    Writer::new(&mut control).put(SOL_SOCKET, SO_TIMESTAMPING, &stamps.to_ne_bytes());
    // Writes that share a buffer would share a notice.
    let flags = MSG_DONTWAIT | MSG_NOSIGNAL | if stamps == 0 { 0 } else { MSG_EOR };
    while !bytes.is_empty() {
        match kernel::send(fd, &[IoSlice::new(bytes)], &[], &control, flags) {
            Ok(0) | Err(Errno::AGAIN | Errno::NOMEM) => return Err(Errno::NOBUFS),
            Ok(taken) => bytes = &bytes[taken..],
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
