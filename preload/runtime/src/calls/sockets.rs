//! Making, naming and configuring sockets.

use std::net::{Shutdown, SocketAddr};

use libc::{SOCK_CLOEXEC, SOCK_NONBLOCK, c_int, c_void, sockaddr, socklen_t};
use rustix::io::Errno;
use sidewire_drivers::Protocol;
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::kernel;

use super::finding::{at_home, at_home_or_error_queue, on_socket, starting};
use super::{follow_opened_libraries, opened};
use crate::outcome::{Outcome, Stop};
use crate::socket::{Refusal, Socket, is_frequent_option, is_timestamp_option};
use crate::{identity, inline, memory, section, table, watch};

/// Starts following a socket that the kernel has made, if it is TCP or UDP.
pub fn opened_socket(fd: c_int, family: c_int, kind: c_int, protocol: c_int) -> c_int {
    opened(fd);
    let protocol = match (kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK), protocol) {
        (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Protocol::Tcp,
        (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Protocol::Udp,
        _ => return fd,
    };
    if let Some(family) =
        Family::from_raw(family).filter(|_| !is_standard_stream(fd) && may_track(fd))
    {
        follow_opened_libraries();
        let socket = || Socket::new(family, protocol, kind & SOCK_NONBLOCK != 0);
        section::visit(|process| match process.check_memory() {
            Err(reason) if !watch::has(watch::STRICT) => {
                process.network().0.record_reason(fd, &reason)
            }
            _ => {
                if inline::should_scan_early() {
                    process.scan_ahead_of(fd);
                }
                process.add_socket(fd, socket());
            }
        });
    }
    fd
}

/// The C library's streams use these numbers by calls that cannot be interposed.
pub(super) fn is_standard_stream(fd: c_int) -> bool {
    fd <= libc::STDERR_FILENO
}

/// Another library's constructor may get here before ours has run.
pub(super) fn may_track(fd: c_int) -> bool {
    super::starting::start();
    identity::is_enabled() && table::has_room_for(fd) && identity::is_owner()
}

/// Anything that is wrong with a name is for the kernel to say.
unsafe fn name_at<'a>(name: *const sockaddr, length: socklen_t) -> Outcome<&'a [u8]> {
    if length as usize > size_of::<libc::sockaddr_storage>() {
        return Err(Stop::Kernel);
    }
    // SAFETY: the program lends `length` bytes at `name` for the call.
    unsafe { memory::slice(name.cast(), length as usize) }.map_err(|_| Stop::Kernel)
}

pub(super) unsafe fn destination(name: *const sockaddr, length: socklen_t) -> Option<SocketAddr> {
    // SAFETY: `name` is null or the program's destination, of `length` bytes.
    address::parse(unsafe { name_at(name, length) }.ok()?)
}

pub(super) unsafe fn give_name(
    name: Name,
    to: *mut sockaddr,
    length: *mut socklen_t,
) -> Result<(), Errno> {
    // SAFETY: `length` is the program's, and says how many bytes may be written at `to`.
    unsafe {
        memory::fill(to.cast(), memory::room(length)?, name.as_bytes())?;
        memory::write(length, name.length)
    }
}

pub unsafe fn bind(fd: c_int, name: *const sockaddr, length: socklen_t) -> Outcome<()> {
    // SAFETY: `name` is the program's address of `length` bytes, used only during this call.
    let name = unsafe { name_at(name, length) }?;
    starting(
        fd,
        || None,
        |section, key| match &section.sockets[key] {
            socket if socket.is_connection() => Err(Errno::INVAL.into()),
            socket if socket.protocol() == Protocol::Tcp => {
                section.process().manage(key).bind_stream(name)
            }
            socket => {
                kernel::bind(socket.fd(), name)?;
                let names_port = address::parse(name).is_some_and(|it| it.port() != 0);
                section.sockets[key].note_named_port(names_port);
                section.drive();
                section.process().attempt(key, |it| it.follow_naming(true))
            }
        },
    )
}

pub unsafe fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> Outcome<()> {
    // SAFETY: `name` is the program's destination of `length` bytes, used only during this call.
    let name = unsafe { name_at(name, length) }?;
    starting(
        fd,
        || address::parse(name),
        |section, key| match section.sockets[key].protocol() {
            Protocol::Tcp => section.connect_stream(key, name),
            Protocol::Udp => {
                section.drive();
                let result = kernel::connect(section.sockets[key].fd(), name);
                section
                    .process()
                    .attempt(key, |it| it.follow_naming(result.is_ok()))?;
                Ok(result?)
            }
        },
    )
}

pub fn listen(fd: c_int, backlog: c_int) -> Outcome<()> {
    at_home(fd, |section, key| {
        section.process().attempt(key, |it| it.listen(backlog))
    })
}

pub fn shutdown(fd: c_int, how: c_int) -> Outcome<()> {
    let how = match how {
        libc::SHUT_RD => Shutdown::Read,
        libc::SHUT_WR => Shutdown::Write,
        libc::SHUT_RDWR => Shutdown::Both,
        _ => return Err(Stop::Kernel),
    };
    on_socket(fd, |section, key| section.shut_down(key, how))
}

pub unsafe fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> Outcome<()> {
    let local = on_socket(fd, |section, key| {
        let (socket, engine) = section.socket(key);
        socket.local_name(engine)
    })?;
    // SAFETY: the program's `length` is writable, and gives the room at `name`.
    Ok(unsafe { give_name(local, name, length) }?)
}

pub unsafe fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> Outcome<()> {
    let peer = on_socket(fd, |section, key| {
        let (socket, engine) = section.socket(key);
        socket.peer_name(engine)
    })?;
    // SAFETY: the program's `length` is writable, and gives the room at `name`.
    Ok(unsafe { give_name(peer, name, length) }?)
}

/// A local connection's meeting borrows this option.
fn hide_tag(fd: c_int, level: c_int, name: c_int) {
    if (level, name) == (libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE) {
        section::visit(|process| {
            table::socket(fd)
                .into_iter()
                .for_each(|it| process.abandon_meeting(it))
        });
    }
}

pub unsafe fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> Outcome<()> {
    let length = usize::try_from(length as c_int).map_err(|_| Stop::Kernel)?;
    // SAFETY: the program lends `length` bytes at `value` for the call.
    let value = unsafe { memory::slice(value.cast(), length) }.map_err(|_| Stop::Kernel)?;
    hide_tag(fd, level, name);
    let set = |section: &mut section::Section, key| {
        let (socket, engine) = section.socket(key);
        if socket.is_on_ring() {
            return socket
                .set_ring_option(engine, (level, name), value)
                .unwrap_or_else(|| {
                    section
                        .process_for(key)?
                        .leave_rings(&[key], "it was given an option");
                    Err(Stop::Restart)
                });
        }
        (socket.set_frequent_option(engine, level, name, value)).unwrap_or_else(|| {
            section
                .process_for(key)?
                .attempt(key, |it| it.set_option(level, name, value))
        })
    };
    // The others queue for the process, or a thread that keeps joining groups would overtake its waiters.
    match is_frequent_option(level, name) {
        true => on_socket(fd, set),
        false => at_home_or_error_queue(fd, is_timestamp_option(level, name), set),
    }
}

pub unsafe fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut socklen_t,
) -> Outcome<()> {
    // SAFETY: `length` points to the program's `socklen_t`.
    let room = unsafe { memory::room(length) }.map_err(|_| Stop::Kernel)?;
    hide_tag(fd, level, name);
    on_socket(fd, |section, key| {
        let (socket, engine) = section.socket(key);
        let ours = match socket.option(engine, level, name) {
            Ok(value) => value,
            Err(Refusal::Stop(stop)) => return Err(stop),
            Err(refusal) => return section.process_for(key)?.follow_refusal(key, refusal),
        };
        if (level, name) == (libc::SOL_SOCKET, libc::SO_PEERNAME) && room > ours.len() {
            return Err(Errno::INVAL.into());
        }
        // SAFETY: `value` has the `room` that was read from `length`, which is writable.
        Ok(unsafe { memory::write(length, memory::fill(value, room, &ours)? as socklen_t) }?)
    })
}
