//! The guardian's program: it sleeps until its process has gone, finishes the connections that were
//! still open, and exits. It is static and has no C library, so that it starts wherever the process
//! is, a `chroot` included.

#![no_std]
#![no_main]

mod connection;
mod contract;
mod linux;
mod privileges;
#[path = "../../../../stack/src/tcp/record.rs"]
mod record;
mod restored;
mod sender;
mod socket;
mod wire;

use core::mem::ManuallyDrop;

use connection::Connection;
use contract::{BUSY, CAPABILITIES, DEMOTE, DISMISS, LIFELINE, NAME, RULES, SENDING, TRANSIT};
use linux::{Awaited, Errno, call};
use restored::Restored;
use sender::Sender;
use socket::Socket;

/// How many milliseconds the process is given to close its sockets. One that has called `exec` may
/// never do so.
const LONGEST_EXIT: u64 = 500;
/// With bytes at stake, its children get this much more: a signal to the group kills them too.
const CHILDRENS_EXIT: u64 = 50;
const LONGEST_TICK: u64 = 20;

const RLIMIT_NOFILE: usize = 7;
const CLONE_FILES: usize = 0x400;
const SIGCHLD: usize = 17;

/// Who carries a connection.
enum Carrier {
    /// Nobody yet: another socket has its ends or its port, or there is no descriptor for it.
    Waiting(Errno),
    Kernel(Restored),
    Us(Sender),
    Finished,
}

impl Carrier {
    /// Says whether there is more to do.
    fn tend(&mut self, connection: &Connection, now: u64) -> bool {
        match self {
            Self::Kernel(restored) => restored.tend(connection, now),
            Self::Us(sender) => sender.tend(connection, now),
            Self::Waiting(_) => true,
            Self::Finished => false,
        }
    }
}

type Work = Option<(Connection, Carrier)>;

extern "C" fn main() -> ! {
    privileges::begin(NAME, CAPABILITIES);
    let process = wait_for_the_end();
    let busy = announce();
    let mut all = connection::all();
    if let Ok(Some(socket)) = ManuallyDrop::new(Socket(TRANSIT)).receive_descriptor(true) {
        restored::settle_move(socket, all.clone());
    }
    raise_limit_on_descriptors();
    let count = all.clone().count();
    let work = linux::allocate(count, || Some((all.next()?, Carrier::Waiting(0))));
    take_over(work, process);
    end_rules(busy);
    finish(work);
    // SAFETY: the call is given no pointer.
    let _ = unsafe { call(linux::WAIT4, [usize::MAX]) };
    linux::exit(0)
}

/// From here the kernel gets the peers' segments. A rule stops at once, but closing its anchor takes
/// many milliseconds more, so a child does that.
fn end_rules(busy: Result<Socket, Errno>) {
    // SAFETY: the call is given no pointer, and the child has a copy of our memory.
    let child = unsafe { call(linux::CLONE, [CLONE_FILES | SIGCHLD]) };
    if let Ok(1..) = child {
        core::mem::forget(busy);
        // A peer answers a FIN at once, and must be heard.
        let end = linux::now() + LONGEST_TICK;
        loop {
            linux::sleep(&mut [], 1);
            if !linux::sleep(&mut [Awaited::input(Some(RULES))], 0) || linux::now() > end {
                return;
            }
        }
    }
    let rules = ManuallyDrop::new(Socket(RULES));
    while rules.receive_descriptor(false).is_ok() {}
    drop(busy);
    if child.is_ok() {
        linux::exit(0);
    }
}

/// Gives a descriptor that has input once the process has closed its last file.
fn wait_for_the_end() -> Option<usize> {
    let lifeline = ManuallyDrop::new(Socket(LIFELINE));
    let process = lifeline.get(socket::PEER_CREDENTIALS) as usize;
    // SAFETY: the call takes no pointer.
    let process = unsafe { call(linux::PIDFD_OPEN, [process]) }.ok();
    loop {
        let mut order = [0];
        match (lifeline.read(&mut order), order) {
            (Ok(1), [DISMISS]) => linux::exit(0),
            (Ok(1), [DEMOTE]) => privileges::keep_only(SENDING),
            (Ok(1) | Err(linux::EINTR), _) => {}
            _ => return process,
        }
    }
}

/// A restarted program must not steer a port before the kernel has its old connections.
fn announce() -> Result<Socket, Errno> {
    let mut name = [0; 3 + BUSY.len() + 7];
    name[..2].copy_from_slice(&socket::AF_UNIX.to_ne_bytes());
    name[3..][..BUSY.len()].copy_from_slice(BUSY.as_bytes());
    // SAFETY: the call takes no pointer.
    let mut number = unsafe { call(linux::GETPID, []) }?;
    for digit in name[3 + BUSY.len()..].iter_mut().rev() {
        (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
    }
    let socket = Socket::new(socket::AF_UNIX, socket::STREAM, 0)?;
    socket.bind(&name).map(|()| socket)
}

fn raise_limit_on_descriptors() {
    let mut limits = [0_u64; 2];
    // SAFETY: the kernel writes one pair of limits, and then reads one.
    unsafe {
        let _ = call(linux::PRLIMIT, [0, RLIMIT_NOFILE, 0, &raw mut limits as _]);
        limits[0] = limits[1];
        let _ = call(linux::PRLIMIT, [0, RLIMIT_NOFILE, &raw mut limits as _]);
    }
}

/// Gives each connection a socket, so that the kernel will not reset it. The process may still be
/// closing its own.
fn take_over(work: &mut [Work], process: Option<usize>) {
    let (mut deadline, mut has_exited) = (linux::now() + LONGEST_EXIT, false);
    loop {
        let (is_last_try, mut is_any_taken) = (linux::now() > deadline, false);
        for (connection, carrier) in work.iter_mut().flatten() {
            if let Carrier::Waiting(_) = carrier {
                let is_idle = has_exited && connection.length == 0;
                *carrier = take(connection, is_last_try || is_idle);
                // With no shelter, its first flight is safe only while the rules last.
                if let Carrier::Us(sender) = carrier {
                    sender.tend(connection, linux::now());
                }
                is_any_taken |= matches!(*carrier, Carrier::Waiting(it) if it != linux::EMFILE);
            }
        }
        if !is_any_taken {
            return;
        }
        if linux::sleep(&mut [Awaited::input(process.filter(|_| !has_exited))], 1) {
            (has_exited, deadline) = (true, deadline.min(linux::now() + CHILDRENS_EXIT));
        }
    }
}

fn take(connection: &Connection, is_last_try: bool) -> Carrier {
    let must_wait = |errno| {
        errno == linux::EMFILE
            || !is_last_try && matches!(errno, linux::EADDRNOTAVAIL | linux::EADDRINUSE)
    };
    // One descriptor stays free, for probes.
    let _spare = Socket::new(socket::AF_UNIX, socket::STREAM, 0);
    match connection.is_whole().then(|| Restored::new(connection)) {
        Some(Ok(restored)) => Carrier::Kernel(restored),
        Some(Err(errno)) if must_wait(errno) => Carrier::Waiting(errno),
        _ => match sender::shelter(connection) {
            Err(errno) if must_wait(errno) => Carrier::Waiting(errno),
            shelter => send_ourselves(connection, shelter.ok()),
        },
    }
}

fn send_ourselves(connection: &Connection, shelter: Option<Socket>) -> Carrier {
    match Sender::new(connection, shelter) {
        Ok(sender) => Carrier::Us(sender),
        Err(linux::EMFILE) => Carrier::Waiting(linux::EMFILE),
        Err(_) => Carrier::Finished,
    }
}

fn finish(work: &mut [Work]) {
    let (list, mut tick) = (linux::allocate(work.len(), || Awaited::input(None)), 1);
    loop {
        let (now, mut left, mut count) = (linux::now(), 0, 0);
        for (connection, carrier) in work.iter_mut().flatten() {
            // It has had to wait for a descriptor, which only those before it can free.
            if let Carrier::Waiting(_) = carrier {
                *carrier = take(connection, true);
            }
            let goes_on = match carrier {
                Carrier::Waiting(_) => left > 0,
                _ => carrier.tend(connection, now),
            };
            if !goes_on {
                *carrier = Carrier::Finished;
            } else if let (Carrier::Us(sender), Some(entry)) = (&*carrier, list.get_mut(count)) {
                (*entry, count) = (Awaited::input(Some(sender.fd())), count + 1);
                // Whoever has its ends may let go at any moment.
                tick = if sender.is_sheltered() { tick } else { 1 };
            }
            left += usize::from(goes_on);
        }
        if left == 0 {
            return;
        }
        if !linux::sleep(&mut list[..count], tick) {
            tick = (tick + 1).min(LONGEST_TICK);
        }
    }
}
