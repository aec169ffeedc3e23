//! Closing, duplicating and configuring descriptors, and keeping our own out of the way.

use libc::{c_int, c_uint};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_sys::{kernel, private, syscall};

use super::cloning::must_unshare;
use super::on_socket;
use crate::inline::{strangers, unseen_sharing};
use crate::outcome::{Outcome, Stop};
use crate::section::{self, Section};
use crate::table::{self, Key};
use crate::thread::{Thread, checkers};
use crate::{hand_over, memory, process};

/// Changes the table. The child of a `vfork` has descriptors of its own, and must leave it alone.
fn in_table<T: Copy>(work: impl FnOnce(&mut Section) -> Outcome<T>) -> Outcome<T> {
    if is_owner() {
        section::run(work)
    } else {
        Err(Stop::Kernel)
    }
}

/// The child of a `vfork` that changes its descriptors can no longer go by the table.
#[cold]
pub(super) fn is_owner() -> bool {
    let owner = process::is_owner();
    Thread::current().may_be_vfork_child.set(!owner);
    owner
}

/// Whether closing or replacing `fd` concerns the runtime. While shared sockets are being reviewed
/// any number does, since another thread may have a file of ours open there for a moment.
#[inline]
pub fn is_known(fd: c_int) -> bool {
    table::is_tracked(fd) || private::contains(fd) || hand_over::is_reviewing()
}

/// The same for a `dup2`, which closes `new`.
#[inline]
pub fn concerns_replacing(old: c_int, new: c_int) -> bool {
    unseen_sharing::note_closing(new);
    is_known(old) || is_known(new)
}

/// Notes a new descriptor. If we still track its number, that was closed behind our back.
#[inline]
pub fn opened(fd: c_int) -> c_int {
    strangers::note_opened(fd);
    if table::is_tracked(fd) {
        let _ = in_table(|runtime| {
            runtime.detach(fd);
            Ok(())
        });
    }
    fd
}

pub fn close(fd: c_int) -> Outcome<()> {
    if private::contains(fd) && !is_owner() {
        return Err(Errno::BADF.into());
    }
    in_table(|section| match table::get(fd) {
        Some(key) => section.close(fd, key),
        None if private::contains(fd) => Err(Errno::BADF.into()),
        None if kernel::is_open(fd) => (section.detach(fd), Err(Stop::Kernel)).1,
        None => Err(Errno::BADF.into()),
    })
}

impl Section {
    fn close(&mut self, fd: c_int, key: Key) -> Outcome<()> {
        let file = self.file(key);
        let last = file.descriptors.len() == 1 && file.pins == 0;
        self.keep_shelter(fd);
        checkers::note_closing(fd);
        let lingering = match key {
            Key::Socket(socket) if last => self.sockets[socket]
                .options
                .linger
                .map(|time| (socket, time)),
            _ => None,
        };
        let Some((socket, time)) = lingering else {
            self.detach(fd);
            return Ok(kernel::close(fd)?);
        };
        self.pin(key);
        self.detach(fd);
        // If the kernel has the connection, it lingers in this call.
        let closed = self.unlocked(|| kernel::close(fd));
        self.linger(socket, time);
        self.unpin(key);
        Ok(closed?)
    }

    /// Follows a `dup` that the kernel has made.
    fn follow_duplicate(&mut self, old: c_int, new: c_int) -> Outcome<c_int> {
        self.detach(new);
        let Some(key) = table::get(old) else {
            return Ok(new);
        };
        if !table::has_room_for(new) {
            let _ = kernel::close(new);
            return Err(Errno::MFILE.into());
        }
        // The C library's streams use these numbers by calls that cannot be interposed.
        if let (Key::Socket(socket), ..=libc::STDERR_FILENO) = (key, new)
            && self.leave_to_other_readers(socket, Reason::Feature("a standard stream"))
        {
            return Ok(new);
        }
        self.attach(new, key);
        Ok(new)
    }
}

pub fn dup(fd: c_int, real: impl FnOnce() -> Result<usize, Errno>) -> Outcome<c_int> {
    match table::is_tracked(fd) {
        true => duplicate(fd, libc::F_DUPFD, 0),
        false => Ok(opened(real()? as c_int)),
    }
}

fn duplicate(fd: c_int, command: c_int, lowest: usize) -> Outcome<c_int> {
    in_table(|section| {
        // SAFETY: these commands take no pointer.
        let new = unsafe { syscall!(SYS_fcntl, fd, command, lowest) }?;
        section.follow_duplicate(fd, new as c_int)
    })
}

/// `dup3`, and `dup2`.
pub fn dup3(old: c_int, new: c_int, flags: c_int) -> Outcome<c_int> {
    if old == new {
        return Err(Stop::Kernel);
    }
    in_table(|section| {
        if private::contains(old) {
            return Err(Errno::BADF.into());
        } else if private::contains(new) {
            section.recall_sleepers();
            private::relocate(new)?;
        }
        if table::is_tracked(new) && kernel::is_open(old) {
            section.keep_shelter(new);
        }
        // SAFETY: the call takes no pointer.
        unsafe { syscall!(SYS_dup3, old, new, flags) }?;
        section.follow_duplicate(old, new)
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
        return Ok(close_between(first, last, flags)?);
    }
    unseen_sharing::note_closing_range();
    // The child of a `vfork` needs our descriptors until its `exec` closes them.
    section::run(|section| {
        let owner = is_owner();
        for fd in section.descriptors() {
            if owner && (first..=last).contains(&(fd as c_uint)) {
                section.keep_shelter(fd);
                section.detach(fd);
            }
        }
        Ok(close_all_but_ours(first, last, flags)?)
    })
}

pub(crate) fn close_all_but_ours(first: c_uint, last: c_uint, flags: c_int) -> Result<(), Errno> {
    let mut start = first;
    while let Some(ours) = c_int::try_from(start)
        .ok()
        .and_then(private::first_at_or_after)
    {
        let ours = ours as c_uint;
        if ours > last {
            break;
        } else if ours > start {
            close_between(start, ours - 1, flags)?;
        }
        start = ours + 1;
    }
    if start <= last {
        close_between(start, last, flags)?;
    }
    Ok(())
}

fn close_between(first: c_uint, last: c_uint, flags: c_int) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer, and closes none of our descriptors.
    unsafe { syscall!(SYS_close_range, first, last, flags) }.map(drop)
}

pub fn fcntl(fd: c_int, command: c_int, argument: usize) -> Outcome<c_int> {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, command, argument),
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
    // SAFETY: see the module.
    unsafe {
        if let libc::FIONBIO | libc::FIOASYNC = request {
            let on = memory::read(argument)? != 0;
            let nonblocking = (request == libc::FIONBIO).then_some(on);
            let call = || syscall!(SYS_ioctl, fd, request, argument);
            return set_mode(fd, nonblocking, on && request == libc::FIOASYNC, call);
        }
        let length = on_socket(fd, |runtime, key| runtime.queue_length(key, request))?;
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
    on_socket(fd, |runtime, key| {
        if signals {
            let left = runtime.leave_to_kernel(key, Reason::Feature("SIGIO"));
            return Err(if left {
                Stop::Kernel
            } else {
                Errno::OPNOTSUPP.into()
            });
        }
        call()?;
        let socket = &mut runtime.sockets[key];
        socket.nonblocking = nonblocking.unwrap_or(socket.nonblocking);
        Ok(0)
    })
}
