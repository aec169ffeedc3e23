//! `poll`, `select` and epoll.

use std::ptr;

use libc::{c_int, epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use sidewire_runtime::calls::{MASK_SIZE, SizedMask};

/// The system calls count their timeout down, so the C library gives them a copy.
///
/// # Safety
/// `timeout` is null or readable.
unsafe fn copy(timeout: *const timespec) -> Option<timespec> {
    // SAFETY: a timeout that is not null is readable.
    (!timeout.is_null()).then(|| unsafe { timeout.read_unaligned() })
}

fn address(timeout: &mut Option<timespec>) -> *mut timespec {
    timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut)
}

fn fits(count: nfds_t, room: usize) -> bool {
    count as usize <= room / size_of::<pollfd>()
}

hook! {
    fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int
        = Poll(entries, count, timeout);
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int
        = Poll(entries, count, timeout) if fits(count, room);
    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int
        = Ppoll(entries, count, address(&mut copy(timeout)), mask, MASK_SIZE);
    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize) -> c_int
        = Ppoll(entries, count, address(&mut copy(timeout)), mask, MASK_SIZE) if fits(count, room);

    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *const epoll_event) -> c_int
        = EpollCtl(set, operation, fd, event);
    fn epoll_wait(set: c_int, room: *mut epoll_event, count: c_int, timeout: c_int) -> c_int
        = EpollWait(set, room, count, timeout);
    fn epoll_pwait(set: c_int, room: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int
        = EpollPwait(set, room, count, timeout, mask, MASK_SIZE);
    fn epoll_pwait2(set: c_int, room: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int
        = EpollPwait2(set, room, count, timeout, mask, MASK_SIZE);
    fn epoll_create(size: c_int) -> c_int
        = EpollCreate();
    fn epoll_create1(flags: c_int) -> c_int
        = EpollCreate1();

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int
        = Select(count, read, write, except, timeout);
    fn __select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int
        = Select(count, read, write, except, timeout);
    fn __poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int
        = Poll(entries, count, timeout);
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int
        = Pselect6(count, read, write, except, address(&mut copy(timeout)), ptr::from_ref::<SizedMask>(&SizedMask(mask, MASK_SIZE)));
}
