//! `poll`, `select` and epoll.

use std::ptr::null;

use libc::{c_int, epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use sidewire_runtime::calls::Timeout::{At, Milliseconds};
use sidewire_runtime::calls::{self, is_tracked, may_list_ours, tracks_any};

use crate::hook::{checked, finish};

fn fits(count: nfds_t, room: usize) -> bool {
    count as usize <= room / size_of::<pollfd>()
}

hook! {
    fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int,
        if may_list_ours(entries, count) => calls::poll(entries, count, Milliseconds(timeout), null());
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int,
        if fits(count, room) && may_list_ours(entries, count) => calls::poll(entries, count, Milliseconds(timeout), null());
    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int,
        if may_list_ours(entries, count) => calls::poll(entries, count, At(timeout), mask);
    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize) -> c_int,
        if fits(count, room) && may_list_ours(entries, count) => calls::poll(entries, count, At(timeout), mask);

    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *const epoll_event) -> c_int,
        if is_tracked(fd) => calls::epoll_ctl(set, operation, fd, event);
    fn epoll_wait(set: c_int, room: *mut epoll_event, count: c_int, timeout: c_int) -> c_int,
        if is_tracked(set) => calls::epoll_wait(set, room, count, Milliseconds(timeout), null(), || checked(next(set, room, count, timeout)));
    fn epoll_pwait(set: c_int, room: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int,
        if is_tracked(set) => calls::epoll_wait(set, room, count, Milliseconds(timeout), mask, || checked(next(set, room, count, timeout, mask)));
    fn epoll_pwait2(set: c_int, room: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int,
        if is_tracked(set) => calls::epoll_wait(set, room, count, At(timeout), mask, || checked(next(set, room, count, timeout, mask)));
}

wrap! {
    fn epoll_create(size: c_int) -> c_int = |real| calls::opened_set(real!());
    fn epoll_create1(flags: c_int) -> c_int = |real| calls::opened_set(real!());

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int = |real| {
        count = calls::select_count(count);
        if tracks_any() { finish(|| calls::select(count, [read, write, except], timeout), || real!()) } else { real!() }
    };
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int = |real| {
        count = calls::select_count(count);
        if tracks_any() { finish(|| calls::pselect(count, [read, write, except], At(timeout), mask), || real!()) } else { real!() }
    };
}
