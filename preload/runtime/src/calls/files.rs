//! Calls that join a socket to a file, a pipe or a C stream.

use std::os::fd::BorrowedFd;

use libc::{c_int, c_uint, off_t};
use rustix::fs::{FileType, OFlags, SeekFrom};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_engine::SocketKey;

use super::finding::joining;
use super::passing::release;
use super::transfers::signal_broken_pipe;
use crate::outcome::{Outcome, Stop};
use crate::process::Process;
use crate::section::Section;
use crate::socket::Pipe;
use crate::{memory, table};

/// `MAX_RW_COUNT`
const LONGEST_TRANSFER: usize = 0x7fff_f000;

/// Does `work` if `fd` is a connection. For a UDP socket the call is the kernel's, and so is the
/// socket from then on, by way of `leave`.
fn on_connection(
    fd: c_int,
    leave: fn(&mut Process, SocketKey, Reason) -> bool,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<usize>,
) -> Outcome<usize> {
    joining(fd, |section, key| {
        if section.sockets[key].protocol() == Protocol::Udp {
            leave(
                section.process_for(key)?,
                key,
                Reason::Feature("sendfile or splice"),
            );
            return Err(Stop::Kernel);
        }
        let socket = &section.sockets[key];
        (socket.is_connection() || socket.is_on_ring())
            .then_some(())
            .ok_or(Stop::Kernel)?;
        work(section, key)
    })
}

/// The kernel splices without a copy, which a ring cannot.
fn leave_ring(section: &mut Section, key: SocketKey) -> Outcome<()> {
    if section.sockets[key].is_on_ring() {
        section
            .process_for(key)?
            .leave_to_kernel(key, Reason::Feature("splice"));
        return Err(Stop::Kernel);
    }
    Ok(())
}

fn borrow<'a>(fd: c_int) -> Result<BorrowedFd<'a>, Errno> {
    // SAFETY: it is the program's descriptor, lent for the call; a closed one gives `EBADF`.
    (fd >= 0)
        .then(|| unsafe { BorrowedFd::borrow_raw(fd) })
        .ok_or(Errno::BADF)
}

/// `refused` is the access mode of the pipe's other end.
fn pipe<'a>(fd: c_int, refused: OFlags, nonblocking: bool) -> Result<Pipe<'a>, Errno> {
    let fd = borrow(fd)?;
    let (status, flags) = (rustix::fs::fstat(fd)?, rustix::fs::fcntl_getfl(fd)?);
    if flags & OFlags::RWMODE == refused {
        return Err(Errno::BADF);
    } else if FileType::from_raw_mode(status.st_mode) != FileType::Fifo {
        return Err(Errno::INVAL);
    }
    let nonblocking = nonblocking || flags.contains(OFlags::NONBLOCK);
    Ok(Pipe { fd, nonblocking })
}

pub unsafe fn sendfile(
    output: c_int,
    input: c_int,
    offset: *mut off_t,
    count: usize,
) -> Outcome<usize> {
    if !table::is_socket(output) {
        return splice(input, offset, output, std::ptr::null_mut(), count, 0);
    }
    // SAFETY: `offset` is null or points to the program's `off_t`.
    let given = unsafe { memory::read_optional(offset) }?;
    let outcome = on_connection(output, Process::leave_to_kernel, |section, key| {
        let file = borrow(input)?;
        if rustix::fs::fcntl_getfl(file)? & OFlags::RWMODE == OFlags::WRONLY {
            return Err(Errno::BADF.into());
        }
        let start = match given.map(u64::try_from) {
            Some(start) => rustix::fs::tell(file).and(start.map_err(|_| Errno::INVAL))?,
            None => rustix::fs::tell(file).map_err(|errno| {
                if errno == Errno::SPIPE {
                    Errno::INVAL
                } else {
                    errno
                }
            })?,
        };
        let sent = section.send_file(key, file, start, count.min(LONGEST_TRANSFER))?;
        let end = start + sent as u64;
        match given {
            // SAFETY: `offset` was read above, and `sendfile` is meant to update it.
            Some(_) => unsafe { memory::write(offset, end as off_t) }?,
            None => _ = rustix::fs::seek(file, SeekFrom::Start(end))?,
        }
        Ok(sent)
    });
    signal_broken_pipe(outcome, 0)
}

/// Neither a socket nor a pipe has offsets, and the kernel says so.
pub fn splice(
    input: c_int,
    input_offset: *mut off_t,
    output: c_int,
    output_offset: *mut off_t,
    count: usize,
    flags: c_uint,
) -> Outcome<usize> {
    const KNOWN: c_uint =
        libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK | libc::SPLICE_F_MORE | libc::SPLICE_F_GIFT;
    if !input_offset.is_null() || !output_offset.is_null() || count == 0 || flags & !KNOWN != 0 {
        return Err(Stop::Kernel);
    }
    let (nonblocking, more) = (
        flags & libc::SPLICE_F_NONBLOCK != 0,
        flags & libc::SPLICE_F_MORE != 0,
    );
    if table::is_socket(input) {
        return on_connection(input, Process::leave_to_other_readers, |section, key| {
            leave_ring(section, key)?;
            section.splice_to_pipe(key, pipe(output, OFlags::RDONLY, nonblocking)?, count)
        });
    }
    let outcome = on_connection(output, Process::leave_to_kernel, |section, key| {
        leave_ring(section, key)?;
        section.splice_from_pipe(key, pipe(input, OFlags::WRONLY, nonblocking)?, count, more)
    });
    signal_broken_pipe(outcome, 0)
}

/// A C stream reads, writes and closes by calls that cannot be interposed.
pub fn before_fdopen(fd: c_int) -> Result<(), Errno> {
    release(fd, "a C stream (fdopen)")
}
