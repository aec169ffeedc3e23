//! Calls that skip the exports: inline, or looked up in the C library.
//!
//! Sites are redirected at a case's first socket that could be accelerated, so what a case does
//! before that is unseen.

use crate::kit::*;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

cases! {
    CONNECTIONS: [on_a_connection],
    FAMILIES: [whole_life, set_up_before_the_scan],
    WAITS: [asleep_before_the_scan],
    IPV4: [
        high_epoll_set, kernels_option_before_the_scan, closed_before_the_scan,
        connected_before_the_scan, unnamed_socket_is_left_alone, waited_on_before_the_scan,
        forking_beside_look_ups, signal_during_a_call, timeouts_count_down, no_cancellation_point,
        looked_up_in_the_c_library, passing_a_batch, asynchronous_reads, deep_binding,
        in_a_child,
    ],
}

fn send(socket: &Descriptor, data: &[u8]) -> Outcome<i64> {
    inline_call!(
        SYS_sendto,
        socket.fd,
        data.as_ptr(),
        data.len(),
        MSG_NOSIGNAL
    )
}

fn read(socket: &Descriptor) -> Outcome<Bytes> {
    filled(99, |buffer| inline_call!(SYS_read, socket.fd, buffer, 99))
}

fn set(socket: &Descriptor, name: c_int, value: c_int) -> Outcome<i64> {
    inline_call!(
        SYS_setsockopt,
        socket.fd,
        SOL_SOCKET,
        name,
        &raw const value,
        4
    )
}

fn new_set() -> Descriptor {
    Descriptor::own(inline_call!(SYS_epoll_create1, 0).unwrap())
}

fn watch(set: &Descriptor, member: &Descriptor) -> Outcome<i64> {
    let event = epoll_event {
        events: EPOLLIN as u32,
        u64: 7,
    };
    inline_call!(
        SYS_epoll_ctl,
        set.fd,
        EPOLL_CTL_ADD,
        member.fd,
        &raw const event
    )
}

fn wait(set: &Descriptor, timeout: c_int) -> Outcome<Vec<(u64, Flags)>> {
    collect_events(|room| inline_call!(SYS_epoll_pwait, set.fd, room, 4, timeout))
}

fn new_socket(kind: c_int) -> Descriptor {
    Descriptor::own(inline_call!(SYS_socket, domain(), kind).unwrap())
}

fn connect(socket: &Descriptor) -> Outcome<i64> {
    let peer = peer_address().encode();
    inline_call!(SYS_connect, socket.fd, peer.as_ptr(), peer.length)
}

fn on_a_connection() {
    let (ours, peer) = connection();
    see!((send(&ours, b"order"), peer.read(99)));
    see!(blocked_until(|| read(&ours), |_| peer.write(b"fill")));
    peer.deliver(b"x", &ours);
    see!((set(&ours, SO_RCVLOWAT, 2), ours.poll(POLLIN, 0)));
    see!(inline_call!(SYS_read, ours.fd, 0, 1));
    see!((
        ours.read(1),
        inline_call!(SYS_close, ours.release()),
        peer.read(1)
    ));
}

fn whole_life() {
    let (_scan, listener, set) = (connection(), peer_listener(), new_set());
    let ours = new_socket(SOCK_STREAM);
    see!((
        connect(&ours),
        watch(&set, &ours),
        watch(&set, &ours),
        wait(&set, 0)
    ));
    let peer = listener.accept().unwrap();
    see!(blocked_until(|| wait(&set, -1), |_| peer.write(b"fill")));
    see!((read(&ours), send(&ours, b"order"), peer.read(99)));
}

fn set_up_before_the_scan() {
    let (ours, listener, set) = (tcp(), peer_listener(), new_set());
    let copy = Descriptor::own(inline_call!(SYS_dup, ours.fd).unwrap());
    see!((self::set(&ours, SO_RCVLOWAT, 3), watch(&set, &ours)));
    see!(inline_call!(SYS_fcntl, ours.fd, F_SETFL, O_NONBLOCK));
    see!(ours.connect(peer_address()));
    let peer = listener.accept().unwrap();
    ours.await_event(POLLOUT);
    see!((wait(&set, 0), ours.read(1)));
    peer.write(b"ab").unwrap();
    copy.await_unread(2);
    see!(wait(&set, 0));
    see!(blocked_until(|| wait(&set, -1), |_| peer.write(b"c")));
    see!(copy.read(9));
}

/// An event loop's thread, which takes `EINTR` in its stride as they all do.
fn asleep_before_the_scan() {
    let (set, pair) = (new_set(), std::sync::OnceLock::new());
    let event_loop =
        || std::iter::repeat_with(|| wait(&set, -1)).find(|it| *it != Err(Errno(EINTR)));
    see!(blocked_until(event_loop, |_| {
        let (ours, peer) = pair.get_or_init(connection);
        (watch(&set, ours), peer.write(b"fill"))
    }));
    see!(read(&pair.get().unwrap().0));
}

fn high_epoll_set() {
    let (ours, peer) = connection();
    let low = new_set();
    let set = Descriptor::own(inline_call!(SYS_fcntl, low.fd, F_DUPFD, 100).unwrap());
    see!((watch(&set, &ours), wait(&set, 0)));
    see!(blocked_until(|| wait(&set, -1), |_| peer.write(b"x")));
    see!(ours.read(1));
}

fn kernels_option_before_the_scan() {
    carried_by(Carrier::Kernel);
    let (ours, seconds) = (tcp(), 5);
    see!(inline_call!(
        SYS_setsockopt,
        ours.fd,
        IPPROTO_TCP,
        TCP_LINGER2,
        &raw const seconds,
        4
    ));
    let (ours, peer) = join(ours, peer_tcp());
    exchange(&ours, &peer);
}

fn closed_before_the_scan() {
    let number = udp().release();
    inline_call!(SYS_close, number).unwrap();
    let file = Descriptor::own(inline_call!(SYS_openat, AT_FDCWD, c"/dev/zero".as_ptr()).unwrap());
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    see!((
        file.fd == number,
        file.read(2),
        file.connect(peer_address())
    ));
}

/// As smol connects: its first call in the C library asks for the socket's error.
fn connected_before_the_scan() {
    carried_by(Carrier::Either);
    let (listener, _low) = (peer_listener(), [(); 40].map(|()| new_pipe()));
    let ours = new_socket(SOCK_STREAM);
    see!((connect(&ours), ours.take_error()));
    let peer = listener.accept().unwrap();
    if variant().is_on_rings() {
        crate::proof::becomes_accelerated(|| exchange(&ours, &peer));
    }
    carried_by(Carrier::Sidewire);
    exchange(&ours, &peer);
}

/// It stands for the resolver's, which the C library makes and uses out of our sight.
fn unnamed_socket_is_left_alone() {
    carried_by(Carrier::Either);
    let (listener, unnamed) = (peer_listener(), new_socket(SOCK_STREAM));
    connect(&unnamed).unwrap();
    let (peer, (ours, other_peer)) = (listener.accept().unwrap(), connection());
    see!((ours.poll(POLLIN, SHORT_MS), peer.write(b"answer")));
    see!(Descriptor::hidden_copy(unnamed.fd).read(9));
    carried_by(Carrier::Sidewire);
    ours.await_ring();
    exchange(&ours, &other_peer);
    carried_by(Carrier::Either);
}

fn waited_on_before_the_scan() {
    carried_by(Carrier::Kernel);
    let (listener, ours) = (peer_listener(), new_socket(SOCK_STREAM));
    connect(&ours).unwrap();
    let peer = listener.accept().unwrap();
    see!(blocked_until(
        || ours.read(9),
        |_| (ours.take_error(), peer.write(b"answer"))
    ));
}

fn forking_beside_look_ups() {
    let (_scan, is_done) = (connection(), AtomicBool::new(false));
    carried_by(Carrier::Either);
    let look_up = || in_the_c_library(c"send").is_null();
    let forks = || {
        let failures = (0..50)
            .filter(|_| forked(|| drop(udp()), || ()).1 != 0)
            .count();
        (failures, is_done.store(true, SeqCst)).0
    };
    see!(together(forks, || {
        while !is_done.load(SeqCst) && !look_up() {
            std::hint::spin_loop()
        }
    }));
}

fn signal_during_a_call() {
    let (ours, peer) = connection();
    handle(SIGUSR1, count_signal, 0);
    see!(blocked_until(
        || read(&ours),
        |waiter| waiter.signal(SIGUSR1)
    ));
    handle(SIGUSR1, count_signal, SA_RESTART);
    see!(blocked_until(
        || read(&ours),
        |waiter| {
            waiter.signal(SIGUSR1);
            eventually(|| signals_handled() == 2);
            peer.write(b"late")
        }
    ));
}

fn timeouts_count_down() {
    let (ours, _peer) = connection();
    let (mut entry, mut set) = (poll_entry(ours.fd, POLLIN), descriptor_set(&[ours.fd]));
    let [mut first, mut second, kept] = [time_spec(SHORT_MS.into()); 3];
    see!(inline_call!(SYS_ppoll, &raw mut entry, 1, &raw mut first));
    see!(inline_call!(
        SYS_pselect6,
        ours.fd + 1,
        &raw mut set,
        0,
        0,
        &raw mut second
    ));
    see!(call!(ppoll(&mut entry, 1, &kept, null())));
    see!([first, second, *std::hint::black_box(&kept)].map(|time| time.tv_nsec));
    see!(inline_call!(
        SYS_ppoll,
        &raw mut entry,
        1,
        &raw mut first,
        &raw const set,
        128
    ));
}

fn no_cancellation_point() {
    let (ours, peer) = connection();
    let work = || {
        let sent = (call!(pthread_cancel(pthread_self())), send(&ours, b"sent"));
        (sent, pthread_setcancelstate(1, 0))
    };
    see!((together(|| (), work).1, peer.read(9)));
}

unsafe extern "C-unwind" {
    safe fn pthread_setcancelstate(state: c_int, old: usize) -> c_int;
}

fn in_the_c_library(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings.
    unsafe { dlsym(dlopen(c"libc.so.6".as_ptr(), RTLD_LAZY), name.as_ptr()) }
}

fn looked_up_in_the_c_library() {
    type Send = unsafe extern "C" fn(c_int, *const c_char, usize, c_int) -> isize;
    let (ours, peer) = connection();
    // SAFETY: that is the function's type.
    let send = unsafe { std::mem::transmute::<*mut c_void, Send>(in_the_c_library(c"send")) };
    see!((
        call!(send(ours.fd, c"order".as_ptr(), 5, MSG_NOSIGNAL)),
        peer.read(9)
    ));
    // SAFETY: it is another name of `send`.
    let send = unsafe { std::mem::transmute::<*mut c_void, Send>(in_the_c_library(c"__send")) };
    see!((
        call!(send(ours.fd, c"again".as_ptr(), 5, MSG_NOSIGNAL)),
        peer.read(9)
    ));
    for name in [c"strlen", c"sendmsg", c"nothing"] {
        let found = in_the_c_library(name);
        // SAFETY: it has no precondition.
        let error = unsafe { dlerror() };
        see!(name, (found.is_null(), error.is_null()));
    }
}

fn deep_binding() {
    expect_warning("RTLD_DEEPBIND");
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    // SAFETY: the name is a C string.
    see!(unsafe { dlopen(c"libm.so.6".as_ptr(), RTLD_LAZY | RTLD_DEEPBIND) }.is_null());
    exchange(&Descriptor::hidden_copy(ours.fd), &peer);
}

fn passing_a_batch() {
    let ((ours, peer), (sender, receiver)) = (connection(), socket_pair());
    carried_by(Carrier::Kernel);
    let mut message = Message::of(&[b"x"]).with(rights(&ours));
    let mut batch = mmsghdr {
        msg_hdr: message.header(),
        msg_len: 0,
    };
    see!(call!(syscall(
        SYS_sendmmsg,
        sender.fd,
        &raw mut batch,
        1,
        0
    )));
    exchange(&receiver.recv_descriptor(), &peer);
}

fn asynchronous_reads() {
    let ((first, first_peer), (second, second_peer)) = (connection(), connection());
    first_peer.deliver(b"posix", &first);
    second_peer.deliver(b"linux", &second);
    carried_by(Carrier::Either);
    see!(filled(9, |buffer| {
        let mut block = aiocb::zeroed();
        (block.aio_fildes, block.aio_buf, block.aio_nbytes) = (first.fd, buffer, 9);
        call!(aio_read(&mut block))?;
        call!(aio_suspend(&(&raw const block), 1, null()))?;
        call!(aio_return(&mut block))
    }));
    see!(filled(9, |buffer| {
        let (mut context, mut event) = (0_usize, [0_i64; 4]);
        let block = [
            0,
            0,
            (second.fd as usize) << 32,
            buffer as usize,
            9,
            0,
            0,
            0,
        ];
        call!(syscall(SYS_io_setup, 1, &raw mut context))?;
        call!(syscall(
            SYS_io_submit,
            context,
            1_usize,
            &[&raw const block]
        ))?;
        call!(syscall(
            SYS_io_getevents,
            context,
            1_usize,
            1_usize,
            &raw mut event,
            0_usize
        ))?;
        Ok(event[2])
    }));
}

fn in_a_child() {
    let (ours, peer) = connection();
    see!(send(&ours, b"parent "));
    carried_by(Carrier::Kernel);
    see!(forked(
        || see!(send(&ours, b"child")),
        || peer.read_exactly(12)
    ));
}
