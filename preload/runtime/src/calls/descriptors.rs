//! Closing, duplicating and configuring descriptors, and keeping our own out of the way.

use libc::{c_int, c_uint};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_sys::{closing, kernel, private, syscall};

use super::cloning::must_unshare;
use super::finding::{is_owner, on_socket};
use crate::inline::strangers;
use crate::lifecycle::spawning;
use crate::outcome::{Outcome, Stop};
use crate::process::Process;
use crate::section::{self, Section};
use crate::table::{self, Key};
use crate::thread::checkers;
use crate::{memory, watch};

/// Changes the table. The child of a `vfork` has descriptors of its own, and must leave it alone.
fn in_table<T: Copy>(work: impl FnOnce(&mut Section) -> Outcome<T>) -> Outcome<T> {
    if is_owner() {
        section::run_at_home(work)
    } else {
        Err(Stop::Kernel)
    }
}

/// Whether closing or replacing `fd` concerns us. While shared sockets are being reviewed
/// any number does, since another thread may have a file of ours open there for a moment.
#[inline]
pub fn is_known(fd: c_int) -> bool {
    table::is_tracked(fd) || private::contains(fd) || watch::has(watch::REVIEW)
}

/// The same for a `dup2`, which closes `new`.
#[inline]
pub fn concerns_replacing(old: c_int, new: c_int) -> bool {
    is_known(old) || is_known(new)
}

/// Notes a new descriptor. If we still track its number, that was closed behind our back.
#[inline]
pub fn opened(fd: c_int) -> c_int {
    strangers::note_opened(fd);
    if table::is_tracked(fd) {
        let _ = in_table(|section| {
            section.process().detach(fd);
            Ok(())
        });
    }
    fd
}

pub fn close(fd: c_int) -> Outcome<()> {
    // If this is the child of a `vfork`, its parent's connection only loses its chance of a ring.
    if table::clear_note(fd) {
        return Err(Stop::Kernel);
    } else if private::contains(fd) && !is_owner() {
        return Err(Errno::BADF.into());
    }
    in_table(|section| match table::get(fd) {
        Some(key) => close_ours(section, fd, key),
        None if private::contains(fd) => Err(Errno::BADF.into()),
        None if kernel::is_open(fd) => (section.process().detach(fd), Err(Stop::Kernel)).1,
        None => Err(Errno::BADF.into()),
    })
}

fn close_ours(section: &mut Section, fd: c_int, key: Key) -> Outcome<()> {
    let process = section.process();
    process.before_closing(fd);
    checkers::note_closing(fd);
    if matches!(key, Key::Socket(key) if process.sockets[key].is_local()) {
        // Its options are not known, and it may linger.
        process.detach(fd);
        return Err(Stop::Kernel);
    }
    let is_last = process.file(key).descriptors().len() == 1 && !process.file(key).is_pinned();
    let lingering = match key {
        Key::Socket(key) if is_last => process.sockets[key]
            .options()
            .linger()
            .map(|time| (key, time)),
        _ => None,
    };
    let Some((key, time)) = lingering else {
        process.detach(fd);
        return Ok(kernel::close(fd)?);
    };
    section.pinning(key, |section| {
        section.process().detach(fd);
        // If the kernel has the connection, it lingers in this call.
        let closed = section.unlocked(|| kernel::close(fd));
        section.linger(key, time);
        Ok(closed?)
    })
}

fn before_duplicating(fd: c_int) {
    if !is_owner() {
        spawning::before_duplicating_in_vfork_child(fd);
    }
}

/// Follows a `dup` that the kernel has made.
fn follow_duplicate(process: &mut Process, old: c_int, new: c_int) -> Outcome<c_int> {
    process.detach(new);
    let Some(key) = process.key_at(old) else {
        return Ok(new);
    };
    if !table::has_room_for(new) {
        let _ = kernel::close(new);
        return Err(Errno::MFILE.into());
    }
    if let (Key::Socket(socket), ..=libc::STDERR_FILENO) = (key, new) {
        process.leave_ring_with(socket, new);
    }
    // The C library's streams use these numbers by calls that cannot be interposed.
    if let (Key::Socket(socket), ..=libc::STDERR_FILENO) = (key, new)
        && process.leave_to_other_readers(socket, Reason::Feature("a standard stream"))
    {
        return Ok(new);
    }
    process.attach(new, key);
    Ok(new)
}

pub fn dup(fd: c_int, real: impl FnOnce() -> Result<usize, Errno>) -> Outcome<c_int> {
    match table::is_tracked(fd) {
        true => duplicate(fd, libc::F_DUPFD, 0),
        false => Ok(opened(real()? as c_int)),
    }
}

fn duplicate(fd: c_int, command: c_int, lowest: usize) -> Outcome<c_int> {
    before_duplicating(fd);
    in_table(|section| {
        // SAFETY: these commands take no pointer.
        let new = unsafe { syscall!(SYS_fcntl, fd, command, lowest) }?;
        follow_duplicate(section.process(), fd, new as c_int)
    })
}

/// `dup3`, and `dup2`.
pub fn dup3(old: c_int, new: c_int, flags: c_int) -> Outcome<c_int> {
    if old == new {
        return Err(Stop::Kernel);
    }
    before_duplicating(old);
    in_table(|section| {
        if private::contains(old) {
            return Err(Errno::BADF.into());
        } else if private::contains(new) {
            section
                .process()
                .while_all_are_still(|| private::relocate(new))?;
        }
        if table::is_tracked(new) && kernel::is_open(old) {
            section.process().before_closing(new);
        }
        // SAFETY: the call takes no pointer.
        unsafe { syscall!(SYS_dup3, old, new, flags) }?;
        follow_duplicate(section.process(), old, new)
    })
}

pub fn close_range(first: c_uint, last: c_uint, flags: c_int) -> Outcome<()> {
    const UNSHARE: c_int = libc::CLOSE_RANGE_UNSHARE as c_int;
    const CLOEXEC: c_int = libc::CLOSE_RANGE_CLOEXEC as c_int;
    if flags & !(UNSHARE | CLOEXEC) != 0 || first > last {
        return Err(Stop::Kernel);
    }
    let flags = match flags & UNSHARE != 0 && must_unshare() {
        true => flags,
        false => flags & !UNSHARE,
    };
    if flags & CLOEXEC != 0 {
        return Ok(closing::close_between(first, last, flags)?);
    }
    // The child of a `vfork` needs our descriptors until its `exec` closes them.
    let close_all = |section: &mut Section| {
        let owner = is_owner();
        let borrowed: Vec<_> = table::all_borrowed().chain(table::all_noted()).collect();
        for fd in section.process().descriptors().into_iter().chain(borrowed) {
            if owner && (first..=last).contains(&(fd as c_uint)) {
                section.process().before_closing(fd);
                section.process().detach(fd);
            }
        }
        Ok(closing::close_others(first, last, flags)?)
    };
    section::run_unless_orphaned(close_all)
}

/// Leaves the call itself to the kernel.
fn set_close_on_exec(fd: c_int, is_on: bool) -> Stop {
    if is_on && table::socket(fd).is_some() && is_owner() {
        section::visit(|process| process.before_closing_on_exec(fd));
    }
    Stop::Kernel
}

pub fn fcntl(fd: c_int, command: c_int, argument: usize) -> Outcome<c_int> {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, command, argument),
        libc::F_SETFD => Err(set_close_on_exec(
            fd,
            argument as c_int & libc::FD_CLOEXEC != 0,
        )),
        libc::F_SETFL => {
            let flags = argument as c_int;
            set_mode(
                fd,
                Some(flags & libc::O_NONBLOCK != 0),
                flags & libc::O_ASYNC != 0,
                || {
                    // SAFETY: this command takes no pointer.
                    unsafe { syscall!(SYS_fcntl, fd, command, argument) }
                },
            )
        }
        _ => Err(Stop::Kernel),
    }
}

pub unsafe fn ioctl(fd: c_int, request: libc::Ioctl, argument: *mut c_int) -> Outcome<c_int> {
    // The kernel looks at 32 bits, and programs that pass an `int` set the others.
    let request = request as u32 as libc::Ioctl;
    if let libc::FIOCLEX | libc::FIONCLEX = request {
        return Err(set_close_on_exec(fd, request == libc::FIOCLEX));
    }
    // SAFETY: `argument` is used only for requests that take a pointer to the program's `int`.
    unsafe {
        if let libc::FIONBIO | libc::FIOASYNC = request {
            let on = memory::read(argument)? != 0;
            let nonblocking = (request == libc::FIONBIO).then_some(on);
            let call = || syscall!(SYS_ioctl, fd, request, argument);
            return set_mode(fd, nonblocking, on && request == libc::FIOASYNC, call);
        }
        let length = on_socket(fd, |section, key| {
            let (socket, engine) = section.socket(key);
            socket.queue_length(engine, request)
        })?;
        memory::write(argument, length.try_into().unwrap_or(c_int::MAX))?;
    }
    Ok(0)
}

fn set_mode(
    fd: c_int,
    nonblocking: Option<bool>,
    signals: bool,
    call: impl FnOnce() -> Result<usize, Errno>,
) -> Outcome<c_int> {
    on_socket(fd, |section, key| {
        if signals {
            let left = section
                .process_for(key)?
                .leave_to_kernel(key, Reason::Feature("SIGIO"));
            return Err(if left {
                Stop::Kernel
            } else {
                Errno::OPNOTSUPP.into()
            });
        }
        call()?;
        nonblocking
            .into_iter()
            .for_each(|it| section.sockets[key].set_nonblocking(it));
        Ok(0)
    })
}
