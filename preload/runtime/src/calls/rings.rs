//! io_uring and Linux's older asynchronous calls, by which the kernel uses a socket later.

use libc::{c_int, c_uint};
use rustix::io::Errno;
use rustix::io_uring::io_uring_params;
use sidewire_control::Unavailable;

use super::passing::release;
use super::sockets::may_track;
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Key};
use crate::{memory, section};

pub unsafe fn opened_ring(fd: c_int, parameters: *const io_uring_params) -> c_int {
    // SAFETY: the kernel has just written them.
    if let Ok(parameters) = unsafe { memory::read(parameters) }
        && may_track(0)
    {
        section::visit(|process| process.add_ring(fd, &parameters));
    }
    fd
}

pub fn io_uring_enter(
    fd: c_int,
    count: c_uint,
    flags: c_uint,
    real: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<usize> {
    const REGISTERED_RING: c_uint = 1 << 4;
    let ring = (flags & REGISTERED_RING == 0).then_some(fd);
    if !section::with_process(|process| Ok(process.before_submitting(ring, count)))? {
        return Err(Stop::Kernel);
    }
    let result = real();
    section::visit(|process| process.restore_entries(fd));
    Ok(result?)
}

pub fn io_uring_register(
    fd: c_int,
    opcode: c_uint,
    argument: usize,
    count: c_uint,
) -> Outcome<usize> {
    const BY_INDEX: c_uint = 1 << 31;
    const FILES: c_uint = 2;
    const FILES_UPDATE: c_uint = 6;
    const FILES2: c_uint = 13;
    const FILES_UPDATE2: c_uint = 14;
    const RING_FDS: c_uint = 20;
    const RESIZE_RINGS: c_uint = 33;
    section::with_process(|process| {
        let words = |length| memory::copy_of::<usize>(argument, length);
        let (list, count) = match opcode & !BY_INDEX {
            FILES => (argument, count),
            FILES_UPDATE if let [_, list] = words(2)[..] => (list, count),
            FILES2 if let [count, _, list] = words(3)[..] => (list, count as c_uint),
            FILES_UPDATE2 if let [_, list, _, count] = words(4)[..] => (list, count as c_uint),
            _ => (0, 0),
        };
        match opcode & !BY_INDEX {
            RING_FDS => process.note_ring_index(),
            RESIZE_RINGS if opcode & BY_INDEX == 0 => process.detach(fd),
            RESIZE_RINGS => {
                process.rule_out(Unavailable::Unfollowed("an io_uring that is resized"))
            }
            _ => {}
        }
        for fd in memory::copy_of::<c_int>(list, count as usize) {
            match process.key_at(fd) {
                Some(Key::Socket(key)) => _ = process.leave_out_of_sight(key, "io_uring"),
                Some(Key::Set(_)) => {
                    process.rule_out(Unavailable::Unfollowed("io_uring to hold an epoll set"))
                }
                None => {}
            }
        }
        Err(Stop::Kernel)
    })
}

/// `iocb`, as far as its descriptor.
#[repr(C)]
pub struct ControlBlock([u32; 5], c_int);

pub unsafe fn io_submit(count: isize, blocks: *const *const ControlBlock) -> Outcome<usize> {
    // SAFETY: the program passes `count` pointers at `blocks`.
    let blocks = unsafe { memory::slice(blocks, count.max(0) as usize) };
    for &block in blocks.unwrap_or_default() {
        // SAFETY: each points to an `iocb` of the program's, which starts with a `ControlBlock`.
        if let Ok(ControlBlock(_, fd)) = unsafe { memory::read(block) } {
            before_asynchronous_call(fd)?;
        }
    }
    Err(Stop::Kernel)
}

pub fn before_asynchronous_call(fd: c_int) -> Result<(), Errno> {
    match table::is_socket(fd) {
        true => release(fd, "asynchronous I/O"),
        false => Ok(()),
    }
}
