//! `recvmmsg` and `sendmmsg`.

use std::ptr;

use libc::{c_int, c_uint, mmsghdr, timespec};
use rustix::io::Errno;
use sidewire_engine::{SocketKey, clock};

use super::finding::{carrying, receiving};
use super::has_control;
use super::passing::{has_any_to_pass, release_passed_sockets};
use super::poll::{duration_of, timespec_of};
use super::sockets::destination;
use super::transfers::{copy_results, signal_broken_pipe};
use super::warm_up::{is_dummy, rehearse_each};
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::section::Section;
use crate::socket::Socket;
use crate::{memory, table};

unsafe fn batch<'a>(messages: *mut mmsghdr, count: c_uint) -> Outcome<&'a mut [mmsghdr]> {
    // SAFETY: the program lends `count` entries at `messages` for the call.
    unsafe { memory::slice_mut(messages, count as usize) }.map_err(|_| Stop::Kernel)
}

/// Does `each` for one message after another, until it says to stop. As on Linux, the call fails
/// only if the first does. A later failure is shown to `late`.
fn in_turn(
    (section, key): (&mut Section, SocketKey),
    messages: &mut [mmsghdr],
    mut each: impl FnMut(&mut Section, &mut mmsghdr) -> Outcome<bool>,
    late: impl FnOnce(&mut Socket, Errno),
) -> Outcome<usize> {
    section.pinning(key, |section| {
        let mut done = 0;
        while let Some(message) = messages.get_mut(done) {
            let place = |section: &Section| (section.number(), section.is_lent());
            let (start, outcome) = (place(section), each(section, message));
            // What one message has left for the process may bear on the next.
            if section.engine.links.has_news() {
                section.tidy();
            }
            section.follow(key);
            match outcome {
                Ok(more) if more && section.sockets[key].fd() >= 0 => done += 1,
                Ok(_) => return Ok(done + 1),
                // The socket has only been brought home, or has waited for a loan.
                Err(Stop::Restart) if start != place(section) => {}
                Err(stop) if done == 0 => return Err(stop),
                Err(Stop::Errno(errno)) => {
                    return (late(&mut section.sockets[key], errno), Ok(done)).1;
                }
                Err(_) => break,
            }
        }
        Ok(done)
    })
}

/// The timeout is looked at only after each datagram, as Linux does.
pub unsafe fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> Outcome<usize> {
    // SAFETY: the program lends `count` entries at `messages`, and `timeout` is null or its own.
    let (messages, limit) = unsafe { (batch(messages, count)?, memory::read_optional(timeout)?) };
    let deadline = limit
        .map(duration_of)
        .transpose()?
        .map(|limit| clock::now() + limit);
    let mut each_flags = flags & !libc::MSG_WAITFORONE;
    let received = receiving(
        fd,
        flags,
        |_, _| None,
        |section, key| {
            let each = |section: &mut Section, entry: &mut mmsghdr| {
                // SAFETY: the program lends what each entry's header points to until the call returns.
                let mut message = unsafe { Message::new(entry.msg_hdr) }?;
                entry.msg_len = section.receive(key, &mut message, each_flags)? as c_uint;
                copy_results(message.header(), &mut entry.msg_hdr, flags);
                if flags & libc::MSG_WAITFORONE != 0 {
                    each_flags |= libc::MSG_DONTWAIT;
                }
                Ok(deadline.is_none_or(|deadline| clock::now() < deadline))
            };
            in_turn((section, key), messages, each, |socket, errno| {
                socket.leave_error(
                    Some(errno).filter(|&it| !matches!(it, Errno::AGAIN | Errno::INTR)),
                );
            })
        },
    )?;
    if let Some(deadline) = deadline.filter(|_| received > 0) {
        // SAFETY: there is a deadline, so `timeout` is the program's, which this call updates.
        unsafe {
            memory::write(
                timeout,
                timespec_of(deadline.saturating_duration_since(clock::now())),
            )
        }?;
    }
    Ok(received)
}

/// Whether some message may be passing one of our sockets to another process.
#[inline]
pub unsafe fn any_has_control(messages: *mut mmsghdr, count: c_uint) -> bool {
    // SAFETY: the program lends `count` entries at `messages`, and each holds a header.
    unsafe {
        has_any_to_pass()
            && batch(messages, count)
                .is_ok_and(|all| all.iter().any(|one| has_control(&one.msg_hdr)))
    }
}

pub unsafe fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> Outcome<usize> {
    // SAFETY: the program lends at least this many entries at `messages` for the call.
    let messages = unsafe { batch(messages, count.min(libc::UIO_MAXIOV as c_uint)) }?;
    if is_dummy(fd, flags) {
        // SAFETY: the program lends the buffers that each entry's header lists.
        return unsafe { rehearse_each(fd, messages) };
    }
    if !table::is_socket(fd) {
        messages
            .iter()
            // SAFETY: the program lends the ancillary data that each header points to.
            .try_for_each(|entry| unsafe { release_passed_sockets(&entry.msg_hdr) })?;
        return Err(Stop::Kernel);
    }
    let first = messages.first().map(|it| it.msg_hdr);
    // SAFETY: the first header's name is null, or the program's with that length.
    let to = || first.and_then(|it| unsafe { destination(it.msg_name.cast(), it.msg_namelen) });
    let outcome = carrying(fd, to, |section, key| {
        let each = |section: &mut Section, entry: &mut mmsghdr| {
            let mut header = entry.msg_hdr;
            if header.msg_namelen == 0 {
                header.msg_name = ptr::null_mut();
            }
            // SAFETY: this copies the program's header, whose buffers it lends for the call.
            let message = unsafe { Message::new(header) }?;
            // Linux takes this one flag from each message.
            let flags = flags | header.msg_flags & libc::MSG_EOR;
            let sent = match section.send(key, &message, flags) {
                Err(Stop::Kernel) => section.unlocked_on(key, || {
                    message.send_by_kernel(fd, flags | libc::MSG_NOSIGNAL)
                })?,
                sent => sent?,
            };
            entry.msg_len = sent as c_uint;
            Ok(sent == message.length())
        };
        in_turn((section, key), messages, each, |_, _| {})
    });
    signal_broken_pipe(outcome, flags)
}
