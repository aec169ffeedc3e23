//! From a descriptor to its socket, in a section on the shard that has it.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_engine::{Engine, SocketKey};

use crate::local_calls::{self, Kind};
use crate::outcome::{Outcome, Stop};
use crate::section::{self, Section};
use crate::shard::Shard;
use crate::socket::{Socket, State};
use crate::table::{self, Key};
use crate::thread::Thread;
use crate::{identity, watch};

/// What kind of call it is.
#[derive(Clone, Copy, Default)]
pub(super) struct Call {
    /// It needs the process, so the socket is brought home.
    needs_home: bool,
    /// It starts or carries traffic, which `--strict` may refuse.
    has_traffic: bool,
    /// It also concerns what is left of a socket that has gone to the kernel.
    reads_error_queue: bool,
    kind: Kind,
}

impl Call {
    /// Counts it, if it can go straight to a local connection's kernel socket.
    #[inline(always)]
    fn pass(self, fd: RawFd, is_traffic: bool) -> Option<Stop> {
        local_calls::begin(fd, self.kind, is_traffic).map(Stop::KernelLocally)
    }
}

/// The child of a `vfork` that changes its descriptors can no longer go by the table.
#[cold]
pub(super) fn is_owner() -> bool {
    let owner = identity::is_owner();
    Thread::current().suspect_vfork_child(!owner);
    owner
}

/// For a call that needs only the socket and its engine.
pub(super) fn on_socket<T: Copy>(
    fd: RawFd,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    Call::default().pass(fd, false).map_or(Ok(()), Err)?;
    section::run(table::shard(fd), |section| {
        make(section, fd, Call::default(), || None, work)
    })
}

/// For a call that needs the process.
pub(super) fn at_home<T: Copy>(
    fd: RawFd,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    at_home_or_error_queue(fd, false, work)
}

pub(super) fn at_home_or_error_queue<T: Copy>(
    fd: RawFd,
    reads_error_queue: bool,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let call = Call {
        needs_home: true,
        reads_error_queue,
        ..Call::default()
    };
    call.pass(fd, false).map_or(Ok(()), Err)?;
    section::run_at_home(|section| make(section, fd, call, || None, work))
}

/// The same, for one that starts traffic.
pub(super) fn starting<T: Copy>(
    fd: RawFd,
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let call = Call {
        needs_home: true,
        has_traffic: true,
        ..Call::default()
    };
    call.pass(fd, false).map_or(Ok(()), Err)?;
    section::run_at_home(|section| make(section, fd, call, destination, work))
}

/// For a call that joins a socket to a file, in either direction.
pub(super) fn joining<T: Copy>(
    fd: RawFd,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let call = Call {
        has_traffic: true,
        ..Call::default()
    };
    let work = |section: &mut Section| make(section, fd, call, || None, work);
    section::run_hot_unless(|| call.pass(fd, true), table::shard(fd), work)
}

/// For a call that sends.
#[inline(always)]
pub(super) fn carrying<T: Copy>(
    fd: RawFd,
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    carrying_briefly(fd, destination, |_, _| None, work)
}

/// The same, if `short_way` may spare it the `work`.
#[inline(always)]
pub(super) fn carrying_briefly<T: Copy>(
    fd: RawFd,
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    short_way: impl FnOnce(&mut Socket, &mut Engine) -> Option<T>,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let call = Call {
        has_traffic: true,
        kind: Kind::Write,
        ..Call::default()
    };
    section::run_hot_unless(
        move || call.pass(fd, true),
        table::shard(fd),
        #[inline(always)]
        move |section| make_briefly(section, (fd, move || call), destination, short_way, work),
    )
}

/// For a call that receives, with these flags. Its `short_way` may spare it the `work`.
#[inline(always)]
pub(super) fn receiving<T: Copy>(
    fd: RawFd,
    flags: libc::c_int,
    short_way: impl FnOnce(&mut Socket, &mut Engine) -> Option<T>,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let call = move || Call {
        has_traffic: true,
        reads_error_queue: flags & libc::MSG_ERRQUEUE != 0,
        kind: Kind::Read,
        ..Call::default()
    };
    section::run_hot_unless(
        move || call().pass(fd, true),
        table::shard(fd),
        #[inline(always)]
        move |section| make_briefly(section, (fd, call), || None, short_way, work),
    )
}

#[inline(always)]
fn is_ordinary(socket: &Socket) -> bool {
    !matches!(
        socket.state(),
        State::Pending(_) | State::Local(_) | State::Kernel
    )
}

#[inline(always)]
fn make<T: Copy>(
    section: &mut Section,
    fd: RawFd,
    call: Call,
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    make_briefly(section, (fd, move || call), destination, |_, _| None, work)
}

#[inline(always)]
fn make_briefly<T: Copy>(
    section: &mut Section,
    (fd, call): (RawFd, impl Fn() -> Call),
    destination: impl Fn() -> Option<SocketAddr> + Copy,
    short_way: impl FnOnce(&mut Socket, &mut Engine) -> Option<T>,
    work: impl FnOnce(&mut Section, SocketKey) -> Outcome<T>,
) -> Outcome<T> {
    let is_plain = !call().needs_home && !watch::has(!0) && !section.thread().may_be_vfork_child();
    let shard: &mut Shard = section;
    // Each branch has the socket in hand, so that the short way need not look it up again.
    let (key, result) = if is_plain
        && let Some(key) = table::socket(fd)
        && let Some(socket) = shard.sockets.get_mut(key)
        && is_ordinary(socket)
    {
        // Taking a datagram from its queue concerns nobody else.
        let is_quiet = call().kind == Kind::Read && matches!(socket.state(), State::Datagram(_));
        let result = short_way(socket, &mut shard.engine);
        if is_quiet && let Some(result) = result {
            section.skip_tidying();
            return Ok(result);
        }
        (key, result)
    } else {
        std::hint::cold_path();
        let key = find(section, fd, call(), destination)?;
        let (socket, engine) = section.socket(key);
        (key, short_way(socket, engine))
    };
    if let Some(result) = result {
        return Ok(result);
    }
    match work(section, key) {
        Err(Stop::Kernel) => Err(leave_to_kernel(section, (fd, key), call(), destination)),
        outcome => outcome,
    }
}

fn is_suspect(section: &Section, key: SocketKey, call: Call) -> bool {
    let is_in_order = |it: &Socket| it.is_in_order(section.engine.now);
    call.has_traffic
        && watch::has(watch::STRICT)
        && !section.sockets.get(key).is_some_and(is_in_order)
}

#[cold]
#[inline(never)]
fn find(
    section: &mut Section,
    fd: RawFd,
    call: Call,
    destination: impl Fn() -> Option<SocketAddr>,
) -> Outcome<SocketKey> {
    if table::borrowed(fd).is_some() || table::note(fd).is_some() {
        section.process().claim(fd);
    }
    if section.thread().may_be_vfork_child() && !is_owner() {
        return Err(Stop::Kernel);
    }
    section.review_if_due();
    loop {
        let key = table::socket(fd).ok_or(Stop::Kernel)?;
        match section.sockets.get(key) {
            None if !call.needs_home => section.switch(table::shard(fd)),
            Some(socket)
                if !call.needs_home
                    && is_ordinary(socket)
                    && !section.withholds(key)
                    && !is_suspect(section, key, call) =>
            {
                if call.has_traffic && watch::has(watch::FOLLOW) && socket.is_ours() {
                    section.note_use(Key::Socket(key), !section.is_on_own_shard());
                }
                return Ok(key);
            }
            _ => break,
        }
    }
    if let Some(Key::Socket(key)) = section.process().key_at(fd) {
        let_pass(section, (fd, key), call)?;
    }
    if table::socket(fd).is_some_and(|key| is_suspect(section, key, call)) {
        section.process().check_strictly(fd, destination())?;
    }
    section
        .process()
        .socket_or_error_queue_at(fd, call.reads_error_queue)
}

/// Stops a call on a local connection, which is the kernel's, after any step that is due towards a ring.
fn let_pass(section: &mut Section, (fd, key): (RawFd, SocketKey), call: Call) -> Outcome<()> {
    if !section.sockets[key].is_local() || section.sockets[key].has_error() {
        return Ok(());
    }
    match call.has_traffic && !call.needs_home && local_calls::is_due(fd) {
        true => section.process().meet_in_a_call(key),
        false => section.sockets[key].let_calls_pass(),
    }
    Err(
        match section.sockets.get(key).is_some_and(Socket::is_local) {
            true => call.pass(fd, false).unwrap_or(Stop::Kernel),
            false => Stop::Restart,
        },
    )
}

/// Says how a call ends that has turned out to be the kernel's.
#[cold]
#[inline(never)]
fn leave_to_kernel(
    section: &mut Section,
    (fd, key): (RawFd, SocketKey),
    call: Call,
    destination: impl Fn() -> Option<SocketAddr>,
) -> Stop {
    if is_suspect(section, key, call)
        && section.process().check_strictly(fd, destination()).is_err()
    {
        return Errno::NODEV.into();
    }
    // It has left its ring during the call, and may get another.
    if let Some(socket) = section.sockets.get(key).filter(|it| it.is_local()) {
        socket.let_calls_pass();
        return call.pass(fd, false).unwrap_or(Stop::Kernel);
    }
    match section
        .sockets
        .get_mut(key)
        .filter(|it| it.awaits_adoption())
    {
        Some(socket) => (socket.begin_kernel_call(), Stop::KernelForNow(key)).1,
        None => Stop::Kernel,
    }
}

/// For after the kernel has made the call, if `stop` has counted it.
#[inline(never)]
pub fn end_kernel_call(stop: Stop) {
    if let Stop::KernelLocally(call) = stop {
        local_calls::end(call);
    } else if let Stop::KernelForNow(key) = stop {
        let _ = section::run(table::HOME, |section| {
            if let Some(socket) = section.sockets.get_mut(key) {
                socket.end_kernel_call();
                if section.is_unused(Key::Socket(key)) {
                    section.leave_to_end(Key::Socket(key));
                }
            }
            Ok(())
        });
    }
}
