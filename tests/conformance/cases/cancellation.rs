//! `pthread_cancel` in a blocked call.

use crate::kit::*;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

cases! {
    WAITS: [in_read, in_write, in_accept, in_connect, in_every_wait, pending_on_entry, disabled],
}

/// The cancelled thread unwinds, so its frames hold nothing and its calls are declared to unwind.
mod unwinding {
    use libc::*;

    unsafe extern "C-unwind" {
        pub(super) fn read(fd: c_int, buffer: *mut u8, length: usize) -> isize;
        pub(super) fn write(fd: c_int, buffer: *const u8, length: usize) -> isize;
        pub(super) fn accept(fd: c_int, address: usize, length: usize) -> c_int;
        pub(super) fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int;
        pub(super) fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
        pub(super) fn select(
            limit: c_int,
            read: *mut fd_set,
            write: usize,
            except: usize,
            timeout: usize,
        ) -> c_int;
        pub(super) fn epoll_wait(
            fd: c_int,
            events: *mut [u64; 2],
            room: c_int,
            timeout: c_int,
        ) -> c_int;
        pub(super) fn pthread_cancel(thread: pthread_t) -> c_int;
        pub(super) safe fn pthread_setcancelstate(state: c_int, old: usize) -> c_int;
        #[expect(improper_ctypes, reason = "C only hands the job on")]
        pub(super) fn pthread_create(
            thread: *mut pthread_t,
            attributes: usize,
            start: extern "C-unwind" fn(&super::Job) -> isize,
            job: &super::Job,
        ) -> c_int;
    }
}

const CANCEL_DISABLE: c_int = 1;

struct Job {
    call: fn(c_int) -> isize,
    fd: c_int,
    thread_id: AtomicI32,
}

extern "C-unwind" fn start(job: &Job) -> isize {
    // SAFETY: `gettid` has no preconditions.
    job.thread_id.store(unsafe { gettid() }, SeqCst);
    (job.call)(job.fd).max(0)
}

/// Runs `call` in a new thread and `meanwhile` here; says whether the thread ended by cancellation.
fn in_thread(
    call: fn(c_int) -> isize,
    socket: &Descriptor,
    meanwhile: impl FnOnce(pthread_t, Waiter),
) -> bool {
    let job = Job {
        call,
        fd: socket.fd,
        thread_id: AtomicI32::new(0),
    };
    let (mut thread, mut result) = (0, null_mut());
    // SAFETY: the job outlives the thread, which is joined below.
    let error = unsafe { unwinding::pthread_create(&mut thread, 0, start, &job) };
    assert_eq!(error, 0);
    eventually(|| job.thread_id.load(SeqCst) != 0);
    meanwhile(thread, Waiter(job.thread_id.load(SeqCst)));
    // SAFETY: the thread is joinable, and joined once.
    assert_eq!(unsafe { pthread_join(thread, &mut result) }, 0);
    result as isize == -1
}

fn cancel(thread: pthread_t, waiter: Waiter) {
    waiter.await_blocked();
    // SAFETY: the thread has not been joined, and has nothing to drop.
    unsafe { unwinding::pthread_cancel(thread) };
}

fn read_a_byte(fd: c_int) -> isize {
    // SAFETY: the buffer outlives the call.
    unsafe { unwinding::read(fd, &mut 0, 1) }
}

fn in_read() {
    let (ours, peer) = connection();
    see!(in_thread(read_a_byte, &ours, cancel));
    exchange(&ours, &peer);
    drop(ours);
    see!(
        "the cancelled call holds the socket no longer",
        peer.read(1)
    );
    let (ours, peer) = connected_datagram_pair();
    see!(in_thread(read_a_byte, &ours, cancel));
    exchange(&ours, &peer);
}

fn in_write() {
    static DATA: [u8; 1 << 16] = [0; 1 << 16];
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    // SAFETY: the buffer is static.
    let call = |fd| unsafe { unwinding::write(fd, DATA.as_ptr(), DATA.len()) };
    see!(in_thread(call, &ours, cancel));
    see!(peer.read_exactly(sent.0.len()) == sent);
    exchange(&ours, &peer);
}

fn in_accept() {
    let listener = listener();
    // SAFETY: no address is asked for.
    let call = |fd| unsafe { unwinding::accept(fd, 0, 0) as isize };
    see!(in_thread(call, &listener, cancel));
    let peer = peer_client();
    let ours = listener.accept().unwrap();
    see!(ours.fd);
    exchange(&ours, &peer);
}

fn in_connect() {
    let (ours, listener) = (tcp(), peer_listener());
    listener.deafen();
    let call = |fd| {
        let to = peer_address().encode();
        // SAFETY: the address outlives the call.
        unsafe { unwinding::connect(fd, to.as_ptr(), to.length) as isize }
    };
    let cancel_in_handshake = |thread, waiter| {
        eventually(|| ours.state() != CLOSED);
        cancel(thread, waiter);
    };
    see!((in_thread(call, &ours, cancel_in_handshake), ours.state()));
}

fn in_every_wait() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    // SAFETY: each buffer outlives its call.
    let [by_poll, by_select, by_epoll]: [fn(c_int) -> isize; 3] = unsafe {
        [
            |fd| unwinding::poll(&mut poll_entry(fd, POLLIN), 1, -1) as isize,
            |fd| unwinding::select(fd + 1, &mut descriptor_set(&[fd]), 0, 0, 0) as isize,
            |fd| unwinding::epoll_wait(fd, &mut [0; 2], 1, -1) as isize,
        ]
    };
    see!((
        in_thread(by_poll, &ours, cancel),
        in_thread(by_select, &ours, cancel)
    ));
    see!(in_thread(by_epoll, &epoll.0, cancel));
    see!((
        blocked_until(|| epoll.wait(), |_| peer.write(b"x")),
        ours.read(1)
    ));
    drop(ours);
    see!(peer.read(1));
}

/// A cancellation point acts even when it need not wait, and before it takes any data.
fn pending_on_entry() {
    let (ours, peer) = connection();
    peer.deliver(b"x", &ours);
    let call = |fd| {
        // SAFETY: cancellation is deferred, so it acts only in the read.
        unsafe { unwinding::pthread_cancel(pthread_self()) };
        read_a_byte(fd)
    };
    see!((in_thread(call, &ours, |_, _| ()), ours.recv_now()));
}

fn disabled() {
    let (ours, peer) = connection();
    let call = |fd| {
        unwinding::pthread_setcancelstate(CANCEL_DISABLE, 0);
        read_a_byte(fd)
    };
    let cancel_then_send = |thread, waiter: Waiter| {
        cancel(thread, waiter);
        waiter.await_blocked();
        peer.write(b"x").unwrap();
    };
    see!((in_thread(call, &ours, cancel_then_send), ours.recv_now()));
}
