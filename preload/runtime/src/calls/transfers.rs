//! The `read` and `write` families.

use std::ptr;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, c_int, c_void, iovec, msghdr, off_t, sockaddr, socklen_t};
use rustix::io::Errno;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::kernel;

use super::finding::{carrying, carrying_briefly, receiving};
use super::passing::release_passed_sockets;
use super::sockets::destination;
use super::warm_up::{is_dummy, rehearse};
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::socket::Plain;
use crate::{memory, table};

const IPV4_NAME: usize = size_of::<libc::sockaddr_in>();

/// Raises `SIGPIPE` where Linux would. The caller's section must have ended.
#[inline]
pub(super) fn signal_broken_pipe(outcome: Outcome<usize>, flags: c_int) -> Outcome<usize> {
    if outcome == Err(Errno::PIPE.into()) && flags & MSG_NOSIGNAL == 0 {
        kernel::raise(libc::SIGPIPE);
    }
    outcome
}

#[inline]
fn header(
    buffers: *const iovec,
    count: usize,
    name: *const sockaddr,
    name_length: socklen_t,
) -> msghdr {
    msghdr {
        msg_name: name.cast_mut().cast(),
        msg_namelen: name_length,
        msg_iov: buffers.cast_mut(),
        msg_iovlen: count,
        msg_control: ptr::null_mut(),
        msg_controllen: 0,
        msg_flags: 0,
    }
}

/// Linux shortens a single buffer that is too long, where it would refuse a list.
#[inline]
fn buffer(start: *const c_void, length: usize) -> iovec {
    iovec {
        iov_base: start.cast_mut(),
        iov_len: length.min(c_int::MAX as usize),
    }
}

/// Updates the header's lengths and flags if it succeeds.
#[inline(always)]
unsafe fn receive(fd: c_int, header: &mut msghdr, flags: c_int) -> Outcome<usize> {
    receiving(
        fd,
        flags,
        |_, _| None,
        #[inline(always)]
        |section, key| {
            // SAFETY: the program lends what `header` points to, and the message ends with the call.
            let mut message = unsafe { Message::new(*header) }?;
            let length = section.receive(key, &mut message, flags)?;
            *header = *message.header();
            Ok(length)
        },
    )
}

#[inline(always)]
unsafe fn send(fd: c_int, header: &msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: the header's name is null, or the program's with that length.
    let to = || unsafe { destination(header.msg_name.cast(), header.msg_namelen) };
    let outcome = carrying(fd, to, |section, key| {
        // SAFETY: the program lends what `header` points to, and the message ends with the call.
        section.send(key, &unsafe { Message::new(*header) }?, flags)
    });
    signal_broken_pipe(outcome, flags)
}

/// A list that is wrong, or has no bytes, never reaches the socket: the kernel answers for it.
unsafe fn list(buffers: *const iovec, count: c_int) -> Outcome<msghdr> {
    let count = usize::try_from(count)
        .ok()
        .filter(|&count| count <= libc::UIO_MAXIOV as usize);
    // SAFETY: the program passes `count` entries at `buffers`.
    let list = count.and_then(|count| unsafe { memory::slice(buffers, count) }.ok());
    let list = list.filter(|list| list.iter().any(|buffer| buffer.iov_len > 0));
    Ok(header(
        buffers,
        list.ok_or(Stop::Kernel)?.len(),
        ptr::null(),
        0,
    ))
}

#[inline]
pub unsafe fn read(fd: c_int, start: *mut c_void, length: usize) -> Outcome<usize> {
    match length {
        0 => Err(Stop::Kernel),
        // SAFETY: the program lends `length` writable bytes at `start`, and no name is asked for.
        _ => unsafe { recvfrom(fd, start, length, 0, ptr::null_mut(), ptr::null_mut()) },
    }
}

/// `readv`, and `preadv2` at the current offset.
pub unsafe fn readv(
    fd: c_int,
    buffers: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> Outcome<usize> {
    // SAFETY: the program lends `count` entries at `buffers`, and the writable memory they list.
    unsafe { receive(fd, &mut list(buffers, count)?, socket_flags(offset, flags)?) }
}

/// `writev`, and `pwritev2` at the current offset.
pub unsafe fn writev(
    fd: c_int,
    buffers: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> Outcome<usize> {
    // SAFETY: the program lends `count` entries at `buffers`, and the memory they list.
    unsafe { send(fd, &list(buffers, count)?, socket_flags(offset, flags)?) }
}

fn socket_flags(offset: off_t, flags: c_int) -> Outcome<c_int> {
    const IGNORED: c_int = libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_APPEND;
    match (offset, flags & !IGNORED) {
        (-1, 0) => Ok(0),
        (-1, libc::RWF_NOWAIT) => Ok(MSG_DONTWAIT),
        (-1, _) => Err(Errno::OPNOTSUPP.into()),
        _ => Err(Stop::Kernel),
    }
}

#[inline(always)]
pub unsafe fn recvfrom(
    fd: c_int,
    start: *mut c_void,
    length: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_length: *mut socklen_t,
) -> Outcome<usize> {
    // SAFETY: `start` has room for `length` bytes, and `name` is null or has `*name_length`.
    unsafe {
        let room = if name.is_null() {
            0
        } else {
            memory::read(name_length)?
        };
        // The closure makes the header, or `run_hot`'s cold path would force it into memory.
        let (length, name_filled) = receiving(
            fd,
            flags,
            #[inline(always)]
            move |socket, engine| {
                let buffer = memory::short_slice_mut(start.cast::<u8>(), length)?;
                let mut place = None;
                if !name.is_null() {
                    (room as i32 >= IPV4_NAME as i32).then_some(())?;
                    place = Some(memory::short_slice_mut(name.cast::<u8>(), IPV4_NAME)?);
                }
                let mut filled = 0;
                let length = socket.receive_at_once(
                    engine,
                    buffer,
                    flags,
                    #[inline(always)]
                    |source| {
                        if let Some(place) = place {
                            let source = Name::new(Family::Ipv4, source.into());
                            place.copy_from_slice(&source.as_bytes()[..IPV4_NAME]);
                            filled = IPV4_NAME as socklen_t;
                        }
                    },
                )?;
                Some((length, filled))
            },
            #[inline(always)]
            move |section, key| {
                let buffer = buffer(start, length);
                let mut message = Message::new(header(&buffer, 1, name, room))?;
                let length = section.receive(key, &mut message, flags)?;
                Ok((length, message.header().msg_namelen))
            },
        )?;
        if !name.is_null() {
            name_length.write_unaligned(name_filled);
        }
        Ok(length)
    }
}

#[inline(always)]
unsafe fn plain<'a>(
    start: *const c_void,
    length: usize,
    name: *const sockaddr,
    name_length: socklen_t,
) -> Option<Plain<'a>> {
    // SAFETY: it gets only the program's payload and name, each with its own length.
    let bytes = |start: *const u8, length| unsafe { memory::short_slice(start, length) };
    let name = match name.is_null() {
        true => None,
        false if name_length as usize == IPV4_NAME => Some(bytes(name.cast(), IPV4_NAME)?),
        false => return None,
    };
    Plain::new(bytes(start.cast(), length)?, name)
}

#[inline(always)]
pub unsafe fn sendto(
    fd: c_int,
    start: *const c_void,
    length: usize,
    flags: c_int,
    name: *const sockaddr,
    name_length: socklen_t,
) -> Outcome<usize> {
    // `sendto` refuses a name that is too long, where `sendmsg` would cut it.
    let header = move |buffer: &iovec| {
        let is_too_long = name_length as usize > size_of::<libc::sockaddr_storage>();
        match !name.is_null() && is_too_long {
            true => Err(Stop::Kernel),
            false => Ok(header(buffer, 1, name, name_length)),
        }
    };
    if is_dummy(fd, flags) {
        // SAFETY: the header lists the program's payload and name, and its `iovec` outlives the call.
        return unsafe { rehearse(fd, &header(&buffer(start, length))?) };
    }
    let outcome = carrying_briefly(
        fd,
        // SAFETY: `name` is null or the program's destination, of `name_length` bytes.
        move || unsafe { destination(name, name_length) },
        #[inline(always)]
        move |socket, engine| {
            // SAFETY: the program lends `length` bytes at `start`, and `name_length` at any `name`.
            socket.send_like_last(
                engine,
                flags,
                #[inline(always)]
                || unsafe { plain(start, length, name, name_length) },
            )
        },
        #[inline(always)]
        move |section, key| {
            // SAFETY: as for the short way.
            let call = unsafe { plain(start, length, name, name_length) };
            if let Some(sent) = call.and_then(|it| section.send_at_once(key, it, flags)) {
                return Ok(sent);
            }
            let buffer = buffer(start, length);
            // SAFETY: `buffer` outlives the message, and the payload and name are the program's.
            section.send_afresh(key, &unsafe { Message::new(header(&buffer)?) }?, flags)
        },
    );
    signal_broken_pipe(outcome, flags)
}

pub unsafe fn recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: the program lends `header` and what it points to, and the read has found it plausible.
    unsafe {
        let mut copy = memory::read(header)?;
        let length = receive(fd, &mut copy, flags)?;
        copy_results(&copy, &mut *header, flags);
        Ok(length)
    }
}

pub(super) fn copy_results(from: &msghdr, to: &mut msghdr, flags: c_int) {
    if !to.msg_name.is_null() {
        to.msg_namelen = from.msg_namelen;
    }
    to.msg_controllen = from.msg_controllen;
    to.msg_flags = from.msg_flags | flags & libc::MSG_CMSG_CLOEXEC;
}

pub unsafe fn sendmsg(fd: c_int, header: *const msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: the program lends `header` and what it points to; only our copy is changed.
    unsafe {
        let mut header = memory::read(header)?;
        if is_dummy(fd, flags) {
            return rehearse(fd, &header);
        }
        if !table::is_socket(fd) {
            return release_passed_sockets(&header).and(Err(Stop::Kernel));
        }
        if header.msg_namelen == 0 {
            header.msg_name = ptr::null_mut();
        }
        send(fd, &header, flags)
    }
}
