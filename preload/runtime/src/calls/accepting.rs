//! `accept`. A connection that comes from a kernel listener is adopted if it can be.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{c_int, sockaddr, socklen_t};
use rustix::io::Errno;
use sidewire_control::{Reason, settings};
use sidewire_drivers::Protocol;
use sidewire_sys::address::{self, Family};
use sidewire_sys::kernel;

use super::finding::{at_home, end_kernel_call};
use super::passing::release;
use super::sockets::{give_name, is_standard_stream, may_track};
use super::{close, is_socket, opened};
use crate::outcome::{Outcome, Stop};
use crate::socket::{Accepted, Options, Socket, State, note_local, unreadable};
use crate::{identity, memory, section, table};

/// The process has given some socket an option that we cannot honour, and that cannot be read back
/// from an accepted connection.
static UNREADABLE_OPTIONS: AtomicBool = AtomicBool::new(false);

/// Sees every `setsockopt`, on any descriptor.
#[inline]
pub fn note_option(level: c_int, name: c_int) {
    if level == libc::SOL_TCP && unreadable::is_one(name) {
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
    // SAFETY: with a `name`, the program passes a `length` that holds its size.
    let room = (!name.is_null()).then(|| unsafe { memory::read(length) }.unwrap_or(0));
    let births = identity::births();
    let ours = match is_socket(fd) {
        true => at_home(fd, |section, key| match section.process().check_memory() {
            Err(reason) if matches!(section.sockets[key].state(), State::Listener(_)) => {
                (
                    section.process().leave_to_kernel(key, reason),
                    Err(Stop::Restart),
                )
                    .1
            }
            _ => section.accept(key, flags),
        }),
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
            offer_for_adoption(fd, new, flags, births);
            (new, Some(peer))
        }
        Err(stop @ (Stop::Kernel | Stop::KernelForNow(_) | Stop::KernelLocally(_))) => {
            let result = real();
            end_kernel_call(stop);
            let new = opened(result? as c_int);
            offer_for_adoption(fd, new, flags, births);
            (new, None)
        }
        Err(stop) => return Err(stop),
    };
    if let (Some(room), Some(peer)) = (room, peer) {
        // SAFETY: the program's `length` is writable, and `name` has the `room` that it gave.
        let given =
            unsafe { memory::write(length, room).and_then(|()| give_name(peer, name, length)) };
        given.inspect_err(|_| _ = close(new).or_else(|_| kernel::close(new)))?;
    }
    Ok(new)
}

/// The family of a connection from a listener that we do not follow, if it is TCP.
fn examine(fd: c_int) -> Option<Result<Family, Reason>> {
    let socket = Socket::of_kernel(fd)?;
    let (family, is_tcp) = (socket.family(), socket.protocol() == Protocol::Tcp);
    is_tcp.then(|| match UNREADABLE_OPTIONS.load(Relaxed) {
        _ if !sidewire_network::is_permitted() => Err(Reason::NotPermitted),
        true => Err(Reason::Unreadable),
        false => Ok(family),
    })
}

/// For a connection within the host. All else about it is found out if it becomes busy. False if
/// `--strict` has to judge it.
fn offer_as_local(fd: c_int, peer: std::net::SocketAddr, births: u64) -> bool {
    let settings = settings::current();
    let is_free = !settings.insists_on_sockets();
    if !is_free || !settings.same_host() || is_standard_stream(fd) || !table::has_room_for(fd) {
        return is_free;
    }
    if let (Ok(births), false) = (births.try_into(), settings.shares_memory_at_once()) {
        if identity::is_enabled() {
            note_local(fd, true, births);
        }
    } else if may_track(fd) {
        section::visit(|process| {
            // Another thread may have made a process meanwhile, which holds it too.
            let socket = match identity::births() == births {
                true => Some(Socket::new(Family::of(peer.ip()), Protocol::Tcp, false)),
                false => Socket::of_kernel(fd),
            };
            if let Some(socket) = socket.filter(|_| process.check_memory().is_ok()) {
                process.add_local(fd, socket.accepted(None));
            }
        });
    }
    is_free
}

fn offer_for_adoption(listener: c_int, fd: c_int, flags: c_int, births: u64) {
    let peer = kernel::peer_address(fd);
    if let Some(peer) = peer.filter(|it| it.ip().is_loopback())
        && offer_as_local(fd, peer, births)
    {
        return;
    }
    let is_remote = peer.is_some_and(|peer| address::is_routable(peer.ip()));
    let ends = peer.filter(|_| is_remote || settings::current().insists_on_sockets());
    let Some(ends) = ends.and_then(|peer| Some((kernel::local_address(fd).ok()?, peer))) else {
        return;
    };
    if is_standard_stream(fd) || !may_track(fd) {
        return;
    } else if !is_remote || ends.0.ip() == ends.1.ip() {
        if settings::current().insists_on_sockets() {
            section::visit(|process| process.leave_accepted(fd, Reason::Route(ends.1.ip())));
        }
        offer_as_local(fd, ends.1, births);
        return;
    }
    section::visit(|process| {
        let followed = table::socket(listener).filter(|&key| process.sockets.contains_key(key));
        let (family, options) = match followed.and_then(|key| process.manage(key).inheritance()) {
            Some((family, options)) => (family, Some(options)),
            None => match examine(fd) {
                Some(Ok(family)) => (family, None),
                Some(Err(reason)) => return process.leave_accepted(fd, reason),
                None => return,
            },
        };
        let socket = Socket::new(family, Protocol::Tcp, flags & libc::SOCK_NONBLOCK != 0);
        let is_known = options.is_some();
        let options = options.unwrap_or_else(|| Options::before_reading_accepted(listener));
        let socket = socket.accepted(Some(options));
        let is_inheritable = process.sharing().is_spawning() && flags & libc::SOCK_CLOEXEC == 0;
        if is_inheritable || identity::births() != births {
            // Another thread has meanwhile made a process, which may hold it too.
            let key = process.add_socket(fd, socket);
            return process.manage(key).share_unknown();
        }
        process.adopt_accepted(fd, socket, ends, is_known);
    });
}
