//! The C library: other names for the same calls, descriptor numbers, and a process's two ends.

use crate::kit::*;
use std::ffi::CStr;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

cases! {
    FAMILIES: [fortified_names, generic_system_call],
    IPV4: [
        fortified_names_check_lengths, large_file_names, lowest_free_numbers, duplicating,
        replacing_a_socket, duplicating_errors, closing_every_descriptor, closing_ranges,
        covering_every_descriptor, number_closed_by_stdio, number_closed_unseen, many_descriptors,
        before_any_constructor, in_a_thread_local_destructor, in_an_exit_handler, formatted_output,
        sockets_outlive_their_thread, small_stack, free_number_stays_free,
    ],
}

unsafe extern "C" {
    fn __read_chk(fd: c_int, buffer: *mut c_void, length: usize, room: usize) -> isize;
    fn __recv_chk(
        fd: c_int,
        buffer: *mut c_void,
        length: usize,
        room: usize,
        flags: c_int,
    ) -> isize;
    fn __recvfrom_chk(
        fd: c_int,
        buffer: *mut c_void,
        length: usize,
        room: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_length: *mut socklen_t,
    ) -> isize;
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int;
    fn __ppoll_chk(
        entries: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
        room: usize,
    ) -> c_int;
    fn fcntl64(fd: c_int, command: c_int, ...) -> c_int;
    fn closefrom(first: c_int);
    fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
    fn __dprintf_chk(fd: c_int, level: c_int, format: *const c_char, ...) -> c_int;
}

fn fortified_names() {
    let (ours, peer) = connection();
    peer.write(b"abcdef").unwrap();
    let mut entry = poll_entry(ours.fd, POLLIN);
    see!((
        call!(__poll_chk(&mut entry, 1, -1, 8)),
        events(entry.revents)
    ));
    see!((
        call!(__ppoll_chk(&mut entry, 1, null(), null(), 8)),
        events(entry.revents)
    ));
    see!(filled(2, |buffer| call!(__read_chk(ours.fd, buffer, 2, 2))));
    see!(filled(2, |buffer| call!(__recv_chk(
        ours.fd, buffer, 2, 2, 0
    ))));
    see!(filled(2, |buffer| call!(__recvfrom_chk(
        ours.fd,
        buffer,
        2,
        2,
        0,
        null_mut(),
        null_mut()
    ))));
}

fn fortified_names_check_lengths() {
    expect_warning("buffer overflow detected");
    let _traffic = connection();
    // Each child makes its own socket, since the kernel gets an inherited one that it uses.
    carried_by(Carrier::Either);
    let accelerated = || udp().nonblocking().bound(our_address()).release();
    call!(prctl(PR_SET_DUMPABLE, 0)).unwrap();
    let overruns: [fn(c_int, *mut c_void) -> Outcome<i64>; 4] = [
        |fd, buffer| call!(__read_chk(fd, buffer, 2, 1)),
        |fd, buffer| call!(__recv_chk(fd, buffer, 2, 1, 0)),
        |fd, buffer| call!(__recvfrom_chk(fd, buffer, 2, 1, 0, null_mut(), null_mut())),
        |fd, _| call!(__poll_chk(&mut poll_entry(fd, POLLIN), 1, 0, 7)),
    ];
    for overrun in overruns {
        see!(forked(
            || see!(filled(2, |buffer| overrun(accelerated(), buffer))),
            || ()
        ));
    }
}

fn large_file_names() {
    let (ours, peer) = connection();
    see!((call!(fcntl64(ours.fd, F_SETFL, O_NONBLOCK)), ours.read(1)));
    let copy = Descriptor::own(call!(fcntl64(ours.fd, F_DUPFD, 20)).unwrap());
    let (message, room) = (Message::of(&[b"ab"]), Message::room(&[2]));
    see!((
        call!(pwritev64v2(copy.fd, message.vectors(), 1, -1, 0)),
        peer.read(2)
    ));
    peer.deliver(b"cd", &ours);
    see!((
        call!(preadv64v2(copy.fd, room.vectors(), 1, -1, 0)),
        room.parts()
    ));
}

/// libuv and older runtimes reach newer calls through `syscall`.
fn generic_system_call() {
    let listener = Descriptor::own(call!(syscall(SYS_socket, domain(), SOCK_STREAM, 0)).unwrap())
        .listening(our_address());
    let peer = peer_client();
    let ours = Descriptor::own(
        call!(syscall(
            SYS_accept4,
            listener.fd,
            0usize,
            0usize,
            SOCK_CLOEXEC
        ))
        .unwrap(),
    );
    ours.claim_ring();
    see!((
        call!(syscall(SYS_write, ours.fd, c"out".as_ptr(), 3usize)),
        peer.read(9)
    ));
    let epoll = Epoll::watching(&ours, EPOLLIN);
    peer.write(b"in").unwrap();
    see!(collect_events(|room| call!(syscall(
        SYS_epoll_pwait,
        epoll.0.fd,
        room,
        1,
        -1,
        0usize,
        8usize
    ))));
    see!(filled(9, |buffer| call!(syscall(
        SYS_read, ours.fd, buffer, 9usize
    ))));
    let copy = Descriptor::own(call!(syscall(SYS_dup3, ours.fd, 30, 0)).unwrap());
    see!(call!(syscall(SYS_close, ours.release())));
    exchange(&copy, &peer);
    see!((call!(syscall(SYS_close, copy.release())), peer.read(1)));
    see!(call!(syscall(9999)));
}

fn lowest_free_numbers() {
    let (first, (ours, peer), (datagrams, _datagram_peer), listener) =
        (new_pipe(), connection(), datagram_pair(), listener());
    let (epoll, _client) = (Epoll::watching(&ours, EPOLLIN), peer_client());
    let accepted = listener.accept().unwrap();
    see!(blocked_until(|| epoll.wait(), |_| peer.write(b"x")));
    see!([
        first.0.fd,
        ours.fd,
        datagrams.fd,
        listener.fd,
        epoll.0.fd,
        accepted.fd,
        new_pipe().1.fd
    ]);
    drop((datagrams, first));
    let _clients = [(); 4].map(|()| peer_client());
    see!(
        [(); 4]
            .map(|()| listener.accept().unwrap())
            .map(|accepted| accepted.fd)
    );
}

/// Our thread starts with the first socket, and must borrow no number while the program runs on.
fn free_number_stays_free() {
    let listener = listener();
    let lowest = || Descriptor::own(call!(dup(0)).unwrap()).fd;
    let first = lowest();
    see!((0..20_000).filter(|_| lowest() != first).count());
    let _client = peer_client();
    see!(listener.accept().unwrap().fd);
}

fn duplicating() {
    let (ours, peer) = connection();
    let copies = [
        call!(dup(ours.fd)),
        call!(dup2(ours.fd, 20)),
        call!(dup3(ours.fd, 21, O_CLOEXEC)),
        ours.fcntl(F_DUPFD, 20),
        ours.fcntl(F_DUPFD_CLOEXEC, 40),
    ];
    drop(ours);
    for copy in copies.map(|fd| Descriptor::own(fd.unwrap())) {
        see!((copy.fd, copy.fcntl(F_GETFD, 0), peer.events()));
        exchange(&copy, &peer);
    }
    see!(peer.read(1));
}

fn replacing_a_socket() {
    let ((first, first_peer), (second, second_peer)) = (connection(), connection());
    see!((call!(dup2(second.fd, first.fd)), first_peer.read(1)));
    exchange(&first, &second_peer);
    let (reader, writer) = new_pipe();
    see!((
        call!(dup2(writer.fd, first.fd)),
        first.write(b"to the pipe"),
        reader.read(99)
    ));
    see!((
        call!(dup2(second.fd, writer.fd)),
        call!(dup2(reader.fd, second.fd))
    ));
    exchange(&writer, &second_peer);
}

fn duplicating_errors() {
    let (ours, peer) = connection();
    see!((
        call!(dup2(ours.fd, ours.fd)),
        call!(dup3(ours.fd, ours.fd, 0)),
        call!(dup3(ours.fd, 20, 1))
    ));
    see!((
        call!(dup2(555, ours.fd)),
        call!(dup2(ours.fd, -1)),
        call!(dup2(ours.fd, c_int::MAX))
    ));
    see!(ours.fcntl(F_DUPFD, -1));
    exchange(&ours, &peer);
}

/// The numbers that the case does not use itself, as far as the limit.
fn other_numbers(ours: &Descriptor) -> impl Iterator<Item = c_int> {
    let limit = call!(sysconf(_SC_OPEN_MAX)).unwrap().min(30_000) as c_int;
    (ours.fd + 1..limit).filter(|fd| !HIDDEN.contains(fd))
}

fn still_accelerates(ours: &Descriptor, peer: &Descriptor) {
    see!(blocked_until(|| ours.read(1), |_| peer.write(b"x")));
    let (ours, peer) = connection();
    exchange(&ours, &peer);
}

/// Daemons close every number. sidewire's own must look closed, and stay open.
fn closing_every_descriptor() {
    let (ours, peer) = connection();
    see!(
        other_numbers(&ours)
            .filter(|&fd| call!(close(fd)) != Err(Errno(EBADF)))
            .count()
    );
    still_accelerates(&ours, &peer);
}

fn closing_ranges() {
    let ((ours, peer), (closed, closed_peer)) = (connection(), connection());
    see!((
        call!(close_range(
            closed.fd as c_uint,
            100,
            CLOSE_RANGE_CLOEXEC as c_int
        )),
        closed.fcntl(F_GETFD, 0)
    ));
    exchange(&closed, &closed_peer);
    see!((
        call!(close_range(closed.release() as c_uint, 100, 0)),
        closed_peer.read(1)
    ));
    see!(call!(close_range(9, 8, 0)));
    see!(call!(close_range(HIDDEN.end as c_uint, c_uint::MAX, 0)));
    let (high, high_peer) = connection();
    call!(dup2(high.fd, HIDDEN.end)).unwrap();
    drop(high);
    // SAFETY: nothing in the case owns a descriptor from here up.
    unsafe { closefrom(HIDDEN.end) };
    see!(high_peer.read(1));
    still_accelerates(&ours, &peer);
}

fn covering_every_descriptor() {
    let (reader, _writer) = new_pipe();
    let (ours, peer) = connection();
    let cover = |fd| call!(dup2(reader.fd, fd)) == Ok(fd.into()) && call!(close(fd)) == Ok(0);
    see!(other_numbers(&ours).find(|&fd| !cover(fd)));
    still_accelerates(&ours, &peer);
}

/// Takes the socket's old number for a file, which must then behave as one.
fn number_becomes_a_file(number: c_int) {
    let file = Descriptor::own(call!(open(c"/dev/zero".as_ptr(), O_RDWR)).unwrap());
    see!((
        file.fd == number,
        file.read(2),
        file.write(b"x"),
        file.name(),
        file.events()
    ));
}

fn number_closed_by_stdio() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    let number = ours.release();
    see!(call!(fclose(fdopen(number, c"r".as_ptr()))));
    number_becomes_a_file(number);
}

/// Code that makes its own system calls closes a socket, and a new socket takes its number.
fn number_closed_unseen() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    let number = ours.close_unseen();
    let (ours, peer) = connection();
    see!(ours.fd == number);
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    number_becomes_a_file(ours.close_unseen());
}

fn many_descriptors() {
    let (ours, peer) = connection();
    let limit = call!(sysconf(_SC_OPEN_MAX)).unwrap().min(1 << 20) as c_int;
    let highest = Descriptor::own(call!(dup2(ours.fd, limit - 1)).unwrap());
    drop(ours);
    exchange(&highest, &peer);
    see!(Epoll::watching(&highest, EPOLLOUT).now());
}

static EARLY_SOCKET: AtomicI32 = AtomicI32::new(-1);

/// The loader calls this before the constructor of any library, libc's included.
#[used]
#[unsafe(link_section = ".preinit_array")]
static EARLY: extern "C" fn(c_int, *const *const c_char) = {
    extern "C" fn early(count: c_int, arguments: *const *const c_char) {
        // SAFETY: the loader passes `main`'s arguments; the calls take no pointer but a static one.
        unsafe {
            if count > 2 && CStr::from_ptr(*arguments.add(2)) == c"library::before_any_constructor"
            {
                close(dup(STDERR_FILENO));
                write(STDERR_FILENO, c"".as_ptr().cast(), 0);
                EARLY_SOCKET.store(socket(AF_INET, SOCK_STREAM, 0), SeqCst);
            }
        }
    }
    early
};

fn before_any_constructor() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let (early, peer) = join(
        Descriptor::own(EARLY_SOCKET.load(SeqCst).into()),
        peer_tcp(),
    );
    see!((early.fd, forked(|| (), || ())));
    exchange(&early, &peer);
}

/// Destructors of `pthread` keys run after those of Rust's and C++'s thread-local variables.
fn in_a_thread_local_destructor() {
    unsafe extern "C" fn say_goodbye(socket: *mut c_void) {
        let socket = Descriptor::own(socket as i64);
        see!((
            socket.write(b"bye"),
            socket.poll(POLLIN, -1),
            socket.read(9)
        ));
    }
    let ((ours, peer), mut key) = (connection(), 0);
    call!(pthread_key_create(&mut key, Some(say_goodbye))).unwrap();
    let thread = std::thread::spawn(move || {
        ours.poll(POLLIN, 1).unwrap();
        call!(pthread_setspecific(
            key,
            ours.release() as usize as *const c_void
        ))
    });
    let answered = (peer.read(9), peer.write(b"farewell"));
    see!((answered, thread.join().unwrap(), peer.read(1)));
}

fn in_an_exit_handler() {
    static PAIR: std::sync::OnceLock<(Descriptor, Descriptor)> = std::sync::OnceLock::new();
    extern "C" fn last_words() {
        let (ours, peer) = PAIR.get().unwrap();
        carried_by(Carrier::Sidewire);
        see!((
            ours.write(b"bye"),
            peer.read(9),
            peer.write(b"farewell"),
            ours.read(9)
        ));
        carried_by(Carrier::Either);
    }
    call!(atexit(last_words)).unwrap();
    PAIR.get_or_init(connection);
}

/// `dprintf` writes from inside the C library.
fn formatted_output() {
    let (ours, peer) = connection();
    see!(call!(dprintf(
        ours.fd,
        c"%s %d %.1f %d %d %d %d %d|".as_ptr(),
        c"text".as_ptr(),
        1,
        2.5,
        3,
        4,
        5,
        6,
        7
    )));
    see!(call!(__dprintf_chk(ours.fd, 1, c"%05d".as_ptr(), 42)));
    drop(ours);
    see!(peer.read_to_end());
}

fn sockets_outlive_their_thread() {
    let (ours, peer) = std::thread::spawn(connection).join().unwrap();
    see!(blocked_until(|| ours.read(1), |_| peer.write(b"x")));
}

/// The first socket, which opens the device, may be made on a thread with little stack.
fn small_stack() {
    let work = || {
        let (ours, peer) = connection();
        exchange(&ours, &peer);
        ours.readiness()
    };
    see!(
        std::thread::Builder::new()
            .stack_size(64 << 10)
            .spawn(work)
            .unwrap()
            .join()
            .unwrap()
    );
}
