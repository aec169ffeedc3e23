//! Signals that arrive in a call, asleep or spinning, and handlers that use sockets.

use crate::kit::*;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};

cases! {
    WAITS: [
        reads_are_interrupted, reads_restart, timeouts_prevent_restart, writes, partial_wait_all,
        accept_is_interrupted, connect_is_interrupted, waits_never_restart,
        ignored_signals_do_not_interrupt,
        handler_uses_the_same_socket, handler_closes_the_socket, handler_jumps_out,
        fault_signal_sent_by_kill, installed_by_signal, handler_installed_before_any_socket,
    ],
    IPV4: [
        actions_read_back, handler_gets_its_information, reset_on_delivery, storm,
        process_signal_finds_our_thread, signal_descriptor_gets_blocked_signals, alternate_stack,
        faults_are_handled_at_once,
    ],
}

fn reads_are_interrupted() {
    handle(SIGUSR1, count_signal, 0);
    let ((ours, peer), (datagrams, _datagram_peer)) = (connection(), datagram_pair());
    see!((interrupted(|| ours.read(1)), signals_handled()));
    see!(interrupted(
        || ours.recv_message(Message::room(&[1]), MSG_PEEK)
    ));
    see!(interrupted(|| datagrams.recv_from(1)));
    see!(interrupted(|| datagrams.recv_batch(2, 0, None)));
    see!(signals_handled());
    exchange(&ours, &peer);
}

fn reads_restart() {
    handle(SIGUSR1, count_signal, SA_RESTART);
    let ((ours, peer), (datagrams, datagram_peer)) = (connection(), datagram_pair());
    see!(interrupted_then(|| ours.read(1), || peer.write(b"x")));
    see!(interrupted_then(
        || datagrams.recv_from(1),
        || datagram_peer.write(b"y")
    ));
    let listener = listener();
    let client = peer_tcp();
    see!(interrupted_then(
        || listener.accept(),
        || client.connect(our_address())
    ));
    see!(signals_handled());
}

fn timeouts_prevent_restart() {
    handle(SIGUSR1, count_signal, SA_RESTART);
    let ((ours, _peer), listener) = (connection(), listener());
    for socket in [&ours, &listener] {
        socket
            .set(SOL_SOCKET, SO_RCVTIMEO, time_value(TIME_LIMIT_MS))
            .unwrap();
    }
    see!((
        interrupted(|| ours.read(1)),
        interrupted(|| listener.accept())
    ));
}

fn writes() {
    let ((ours, peer), data) = (narrow_connection(), pattern(1 << 20));
    handle(SIGUSR1, count_signal, SA_RESTART);
    ours.may_leave_ring();
    let count = interrupted(|| ours.write(&data)).unwrap() as usize;
    see!("what was written is reported", count < data.len());
    let rest = ours.fill();
    handle(SIGUSR1, count_signal, 0);
    see!(interrupted(|| ours.write(&data)));
    handle(SIGUSR1, count_signal, SA_RESTART);
    let expected = [&data[..count], &rest.0, &data].concat();
    see!(interrupted_then(
        || ours.write(&data),
        || assert!(peer.read_exactly(expected.len()).0 == expected)
    ));
}

fn partial_wait_all() {
    handle(SIGUSR1, count_signal, SA_RESTART);
    let (ours, peer) = connection();
    peer.deliver(b"part", &ours);
    see!(interrupted(|| ours.recv(99, MSG_WAITALL)));
}

fn accept_is_interrupted() {
    handle(SIGUSR1, count_signal, 0);
    let listener = listener();
    see!(interrupted(|| listener.accept()));
    let peer = peer_client();
    exchange(&listener.accept().unwrap(), &peer);
}

fn connect_is_interrupted() {
    handle(SIGUSR1, count_signal, 0);
    let (ours, listener, tap) = (tcp(), peer_listener(), Tap::new());
    listener.deafen();
    let interrupt = |waiter: Waiter| {
        tap.next();
        waiter.await_blocked();
        waiter.signal(SIGUSR1);
    };
    see!(blocked_until(|| ours.connect(peer_address()), interrupt));
    see!("the handshake goes on", ours.state());
    handle(SIGUSR1, count_signal, SA_RESTART);
    see!(interrupted_then(
        || ours.connect(peer_address()),
        || listener.hear_again()
    ));
    exchange(&ours, &listener.accept().unwrap());
}

fn waits_never_restart() {
    handle(SIGUSR1, count_signal, SA_RESTART);
    let (ours, _peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    see!(interrupted(|| ours.poll(POLLIN, -1)));
    see!(interrupted(|| select_all([&[ours.fd], &[], &[]], None)));
    see!(interrupted(|| epoll.wait()));
    see!(signals_handled());
}

fn ignored_signals_do_not_interrupt() {
    set_action(SIGUSR1, SIG_IGN, 0);
    let (ours, peer) = connection();
    let signal_then_send = |waiter: Waiter| {
        waiter.signal(SIGUSR1);
        waiter.signal(SIGWINCH);
        waiter.await_blocked();
        peer.write(b"x")
    };
    see!(blocked_until(|| ours.read(1), signal_then_send));
    see!(blocked_until(|| ours.poll(POLLIN, -1), signal_then_send));
}

/// The socket that the handlers below work on.
static SOCKET: AtomicI32 = AtomicI32::new(-1);

extern "C" fn write_a_byte(signal: c_int) {
    // SAFETY: the buffer is static, and `send` is async-signal-safe.
    if unsafe { send(SOCKET.load(SeqCst), c"!".as_ptr().cast(), 1, 0) } == 1 {
        count_signal(signal);
    }
}

fn handler_uses_the_same_socket() {
    handle(SIGUSR1, write_a_byte, SA_RESTART);
    let (ours, peer) = connection();
    SOCKET.store(ours.fd, SeqCst);
    see!(interrupted_then(
        || ours.read(1),
        || peer.write(&peer.read(1).unwrap().0)
    ));
}

/// Watchdogs send `SIGABRT`, whose handler may then say goodbye to a peer.
fn fault_signal_sent_by_kill() {
    handle(SIGABRT, write_a_byte, 0);
    let (ours, peer) = connection();
    SOCKET.store(ours.fd, SeqCst);
    see!((
        blocked_until(
            || ours.read(1),
            |_| Host::Ours.run(&format!("kill -ABRT {}", std::process::id()))
        ),
        peer.recv(1, 0)
    ));
}

fn handler_closes_the_socket() {
    extern "C" fn close_it(_: c_int) {
        // SAFETY: the case has given the descriptor up.
        unsafe { close(SOCKET.load(SeqCst)) };
    }
    handle(SIGUSR1, close_it, SA_RESTART);
    let (ours, peer) = connection();
    SOCKET.store(ours.release(), SeqCst);
    see!(interrupted(|| filled(1, |buffer| call!(read(
        SOCKET.load(SeqCst),
        buffer,
        1
    )))));
    see!(peer.read(1));
}

/// The old way to time a read out. Afterwards the socket must work, and close for real.
fn handler_jumps_out() {
    unsafe extern "C" {
        fn __sigsetjmp(target: *mut u64, save_mask: c_int) -> c_int;
        fn siglongjmp(target: *mut u64, value: c_int) -> !;
    }
    static mut TARGET: [u64; 64] = [0; 64];
    extern "C" fn jump(_: c_int) {
        // SAFETY: `read_or_jump` is still running, and nothing between has a destructor.
        unsafe { siglongjmp((&raw mut TARGET).cast(), 1) }
    }
    #[inline(never)]
    extern "C" fn read_or_jump() -> bool {
        // SAFETY: no local variable lives across the call that returns twice.
        unsafe {
            __sigsetjmp((&raw mut TARGET).cast(), 1) != 0
                || read(SOCKET.load(SeqCst), [0u8].as_mut_ptr().cast(), 1) == 9
        }
    }
    handle(SIGUSR1, jump, 0);
    let (ours, peer) = connection();
    SOCKET.store(ours.fd, SeqCst);
    for _ in 0..2 {
        see!((interrupted(|| read_or_jump()), is_masked(SIGUSR1)));
        exchange(&ours, &peer);
    }
    drop(ours);
    see!(peer.read(1));
}

fn installed_by_signal() {
    unsafe extern "C" {
        fn sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
        fn siginterrupt(signal: c_int, interrupts: c_int) -> c_int;
    }
    let ((ours, peer), handler) = (connection(), count_signal as *const () as sighandler_t);
    see!(call!(signal(SIGUSR1, handler)));
    see!(interrupted_then(|| ours.read(1), || peer.write(b"x")));
    see!(call!(siginterrupt(SIGUSR1, 1)));
    see!(interrupted(|| ours.read(1)));
    see!(call!(sysv_signal(SIGUSR1, handler)) == Ok(handler as i64));
    see!((
        interrupted(|| ours.read(1)),
        action_of(SIGUSR1).sa_sigaction,
        signals_handled()
    ));
}

fn handler_installed_before_any_socket() {
    handle(SIGALRM, count_signal, 0);
    let (ours, _peer) = connection();
    let repeating = itimerval {
        it_interval: time_value(30),
        it_value: time_value(30),
    };
    call!(setitimer(ITIMER_REAL, &repeating, null_mut())).unwrap();
    see!(ours.read(1));
    set_action(SIGALRM, SIG_IGN, 0);
}

fn actions_read_back() {
    let _traffic = connection();
    let handler = count_signal as *const () as sighandler_t;
    for flags in [
        0,
        SA_RESTART | SA_NODEFER,
        SA_SIGINFO | SA_ONSTACK,
        SA_RESETHAND,
    ] {
        let mut action = sigaction::zeroed();
        (action.sa_sigaction, action.sa_flags, action.sa_mask) =
            (handler, flags, signal_set(&[SIGHUP]));
        call!(sigaction(SIGUSR1, &action, null_mut())).unwrap();
        let read = action_of(SIGUSR1);
        see!((
            read.sa_sigaction == handler,
            read.sa_flags,
            call!(sigismember(&read.sa_mask, SIGHUP))
        ));
    }
    see!(call!(signal(SIGUSR1, SIG_IGN)) == Ok(handler as i64));
    see!(action_of(SIGUSR1).sa_sigaction);
    for number in [0, SIGKILL, 32, 65, -1] {
        see!(
            number,
            call!(sigaction(number, &action_of(SIGUSR1), null_mut()))
        );
    }
}

fn handler_gets_its_information() {
    static SEEN: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn note(_: c_int, information: &siginfo_t, context: *mut c_void) {
        if information.si_code == SI_QUEUE && !context.is_null() {
            // SAFETY: a queued signal carries a value.
            SEEN.store(unsafe { information.si_value() }.sival_ptr as usize, SeqCst);
        }
    }
    set_action(SIGRTMIN(), note as *const () as sighandler_t, SA_SIGINFO);
    // SAFETY: any thread may ask for its own handle.
    let ((ours, _peer), this) = (connection(), unsafe { pthread_self() });
    let queue = |_| {
        call!(pthread_sigqueue(
            this,
            SIGRTMIN(),
            sigval {
                sival_ptr: 1234 as *mut c_void
            }
        ))
    };
    see!((blocked_until(|| ours.read(1), queue), SEEN.load(SeqCst)));
}

fn reset_on_delivery() {
    handle(SIGUSR1, count_signal, SA_RESETHAND);
    let (ours, _peer) = connection();
    see!((
        interrupted(|| ours.read(1)),
        signals_handled(),
        action_of(SIGUSR1).sa_sigaction
    ));
}

/// Signals land anywhere in the calls, and their handler writes to the socket in use.
fn storm() {
    const SIGNALS: usize = 300;
    handle(SIGRTMIN(), write_a_byte, SA_RESTART);
    let (ours, peer) = join(tcp().with(IPPROTO_TCP, TCP_NODELAY, 1), peer_tcp());
    SOCKET.store(ours.fd, SeqCst);
    let (waiter, over) = (Waiter::current(), AtomicBool::new(false));
    let work = || {
        while !over.load(SeqCst) {
            assert_eq!(ours.recv_now(), Err(Errno(EAGAIN)));
            assert!(matches!(ours.poll(POLLOUT, 0), Ok(_) | Err(Errno(EINTR))));
        }
    };
    let pester = || {
        for _ in 0..SIGNALS {
            waiter.signal(SIGRTMIN());
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
        let received = peer.read_exactly(SIGNALS);
        over.store(true, SeqCst);
        received
    };
    see!((together(work, pester), signals_handled()));
}

/// sidewire's own thread must never take a signal that the program has blocked.
fn process_signal_finds_our_thread() {
    handle(SIGUSR1, count_signal, 0);
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    mask(SIG_BLOCK, SIGUSR1);
    call!(kill(getpid(), SIGUSR1)).unwrap();
    pause_ms(30);
    see!(signals_handled());
    mask(SIG_UNBLOCK, SIGUSR1);
    see!(signals_handled());
}

fn signal_descriptor_gets_blocked_signals() {
    let (ours, _peer) = connection();
    mask(SIG_BLOCK, SIGTERM);
    let signals = Descriptor::own(call!(signalfd(-1, &signal_set(&[SIGTERM]), 0)).unwrap());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    epoll.add(&signals, EPOLLIN, 1).unwrap();
    see!(blocked_until(
        || epoll.wait(),
        |_| call!(kill(getpid(), SIGTERM))
    ));
    see!(signals.read(128).map(|information| information.0[0]));
}

fn alternate_stack() {
    static FLAGS: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn note(_: c_int) {
        let mut current = stack_t {
            ss_sp: null_mut(),
            ss_flags: 0,
            ss_size: 0,
        };
        // SAFETY: the structure outlives the call.
        unsafe { sigaltstack(null(), &mut current) };
        FLAGS.store(current.ss_flags, SeqCst);
    }
    let stack = vec![0u8; 1 << 17].leak();
    call!(sigaltstack(
        &stack_t {
            ss_sp: stack.as_mut_ptr().cast(),
            ss_flags: 0,
            ss_size: stack.len()
        },
        null_mut()
    ))
    .unwrap();
    handle(SIGUSR1, note, SA_ONSTACK);
    let (ours, _peer) = connection();
    see!((interrupted(|| ours.read(1)), FLAGS.load(SeqCst)));
}

/// Virtual machines and collectors map pages in from a `SIGSEGV` handler, which cannot be put off.
fn faults_are_handled_at_once() {
    static PAGE: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn permit(signal: c_int) {
        // SAFETY: the page is this case's own mapping.
        unsafe { mprotect(PAGE.load(SeqCst) as *mut c_void, 1, PROT_READ | PROT_WRITE) };
        count_signal(signal);
    }
    let (ours, peer) = connection();
    handle(SIGSEGV, permit, 0);
    // SAFETY: a fresh mapping, which the handler makes writable on the first touch.
    unsafe {
        let page = mmap(null_mut(), 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        PAGE.store(page as usize, SeqCst);
        page.cast::<u8>().write_volatile(1);
    }
    see!(signals_handled());
    exchange(&ours, &peer);
}
