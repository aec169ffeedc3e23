//! A socket that one process alone holds again is accelerated again, and not before.

use super::states::{queue_connections, see_options, set_options};
use crate::causes;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    CONNECTIONS: [after_fork_and_exec, after_the_child_exits, after_the_child_closes_it, with_full_queues,
        with_unacknowledged_bytes, with_options, with_registrations, connection_of_a_daemon],
    FAMILIES: [datagram_socket_after_fork_and_exec, datagram_socket_with_its_queue, listener_with_its_queue,
        datagram_socket_of_a_daemon, listener_of_a_daemon, idle_listener, again_and_again,
        listener_once_its_queue_is_empty],
    WAITS: [while_blocked_in_recv, while_blocked_in_send, while_blocked_in_epoll_wait,
        while_blocked_on_a_datagram, while_blocked_in_accept],
    IPV4: [buffers_do_not_grow, listener_with_a_local_client, after_a_cancelled_system,
        not_while_a_grandchild_holds_it, not_while_a_child_has_passed_it_on,
        not_past_the_memory_limit, a_crowd],
}

fn accelerated_then_shared(pair: (Descriptor, Descriptor)) -> (Descriptor, Descriptor) {
    exchange(&pair.0, &pair.1);
    carried_by(Carrier::Either);
    pair
}

fn fork_and_exec(pair: (Descriptor, Descriptor)) {
    let (ours, peer) = accelerated_then_shared(pair);
    let (ours, go) = (close_on_exec(ours), Cue::new());
    let child = Child::fork(|| {
        use_all([ours.fd]);
        go.take();
        panic!("{:?}", Arguments::of(&["/bin/sleep", "600"]).exec());
    });
    pause_ms(150);
    is_with_the_kernel(|| exchange(&ours, &peer));
    go.give();
    becomes_accelerated(|| exchange(&ours, &peer));
    see!((ours.name(), ours.peer_name(), ours.readiness()));
    child.kill();
}

fn after_fork_and_exec() {
    fork_and_exec(connection());
}

fn datagram_socket_after_fork_and_exec() {
    fork_and_exec(connected_datagram_pair());
}

fn after_the_child_exits() {
    let (ours, peer) = accelerated_then_shared(connection());
    see!(Child::fork(|| exchange(&ours, &peer)).wait());
    becomes_accelerated(|| exchange(&ours, &peer));
    is_accelerated(|| {
        see!(transfer(&ours, &peer, 1 << 20));
        see!(transfer(&peer, &ours, 1 << 20));
        see!((ours.close(), peer.read_to_end()));
    });
}

fn after_the_child_closes_it() {
    let (ours, peer) = accelerated_then_shared(connection());
    let closed = Cue::new();
    let child = Child::fork(|| {
        use_all([ours.fd]);
        call!(close(ours.fd)).unwrap();
        close_in_child(&peer);
        closed.give();
        call!(pause()).unwrap();
    });
    closed.take();
    becomes_accelerated(|| exchange(&ours, &peer));
    child.kill();
    is_accelerated(|| see!(transfer(&peer, &ours, 50_000)));
}

fn again_and_again() {
    let (ours, peer) = accelerated_then_shared(connection());
    for _ in 0..5 {
        let shared = causes::fork(&ours);
        is_with_the_kernel(|| see!(transfer(&ours, &peer, 100_000)));
        drop(shared);
        becomes_accelerated(|| exchange(&ours, &peer));
    }
}

/// So many are reviewed in another way than a few.
fn a_crowd() {
    let listener = listener();
    let pairs = [(); 150].map(|()| (peer_client(), listener.accept().unwrap()));
    let traffic = || pairs.iter().for_each(|(peer, ours)| exchange(ours, peer));
    carried_by(Carrier::Either);
    let shared = causes::fork(&listener);
    pause_ms(150);
    see!(pairs.iter().all(|(_, ours)| kernel_has_connection(ours.fd)));
    drop(shared);
    becomes_accelerated(traffic);
}

pub(super) fn buffers_do_not_grow() {
    let (ours, peer) = accelerated_then_shared(connection());
    let sizes = [(); 12].map(|()| {
        let shared = causes::fork(&ours);
        is_with_the_kernel(|| assert!(transfer(&peer, &ours, 20_000)));
        let size = ours.get(SOL_SOCKET, SO_RCVBUF).unwrap();
        drop(shared);
        await_adoption(&ours);
        size
    });
    // So little traffic makes the kernel's own tuning stop far below this.
    see!(sizes.iter().all(|&size| size < 4 << 20));
}

fn with_full_queues() {
    let (ours, peer) = accelerated_then_shared(narrow_connection());
    let shared = causes::fork(&ours);
    let (sent, coming) = together(|| ours.fill(), || peer.fill());
    drop(shared);
    await_adoption(&ours);
    see!(ours.read_exactly(coming.0.len()) == coming);
    see!(peer.read_exactly(sent.0.len()) == sent);
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn not_past_the_memory_limit() {
    call!(setenv(c"SIDEWIRE_MEMORY_MB".as_ptr(), c"0".as_ptr(), 1)).unwrap();
    panic!("{:?}", as_sequel("short_of_memory").exec());
}

pub(super) fn short_of_memory() {
    let (ours, peer) = accelerated_then_shared(connection());
    let shared = causes::fork(&ours);
    peer.deliver(&pattern(50_000), &ours);
    drop(shared);
    pause_ms(150);
    see!(kernel_has_connection(ours.fd));
    see!(ours.read_exactly(50_000));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn with_unacknowledged_bytes() {
    let (ours, peer) = accelerated_then_shared(connection());
    let shared = causes::fork(&ours);
    peer.deafen();
    see!(ours.write(&pattern(20_000)));
    drop(shared);
    await_adoption(&ours);
    see!(ours.unacknowledged());
    peer.hear_again();
    is_accelerated(|| see!(peer.read_exactly(20_000)));
}

/// The child sets them, so the parent can know them only from the kernel.
fn with_options() {
    let (ours, peer) = accelerated_then_shared(connection());
    see!(Child::fork(|| set_options(&ours)).wait());
    becomes_accelerated(|| exchange(&ours, &peer));
    is_accelerated(|| see_options(&ours, &peer));
}

fn with_registrations() {
    let (ours, peer) = accelerated_then_shared(connection());
    let (early, removed) = (
        Epoll::watching(&ours, EPOLLIN),
        Epoll::watching(&ours, EPOLLIN),
    );
    let shared = causes::fork(&ours);
    let [edge, spent] = [EPOLLET, EPOLLONESHOT].map(|mode| Epoll::watching(&ours, EPOLLIN | mode));
    see!((early.modify(&ours, EPOLLIN, 42), removed.remove(&ours)));
    peer.deliver(b"early", &ours);
    see!((edge.now(), spent.now(), ours.read(9)));
    drop(shared);
    await_adoption(&ours);
    is_accelerated(|| {
        let sets = [&early, &removed, &edge, &spent];
        see!(sets.map(Epoll::now));
        peer.deliver(b"late", &ours);
        see!(sets.map(Epoll::now));
        see!(sets.map(Epoll::now));
        see!((
            spent.modify(&ours, EPOLLIN, 7),
            spent.now(),
            early.remove(&ours)
        ));
    });
}

fn datagram_socket_with_its_queue() {
    let (ours, peer) = accelerated_then_shared(connected_datagram_pair());
    let shared = causes::fork(&ours);
    see!((peer.write(b"first"), peer.write(b"second")));
    drop(shared);
    becomes_accelerated(|| assert_eq!(ours.write(b"out"), Ok(3)));
    see!(peer.write(b"third"));
    flush_link();
    see!([(); 4].map(|()| ours.recv_now()));
}

/// The handshakes may stay with the kernel, and the connections may not.
fn listener_with_its_queue() {
    let listener = listener();
    let [before] = queue_connections();
    carried_by(Carrier::Either);
    let shared = causes::fork(&listener);
    let [during] = queue_connections();
    drop(shared);
    pause_ms(150);
    let [after] = queue_connections();
    let connections = [before, during, after].map(|peer| (listener.accept().unwrap(), peer));
    see!(connections.each_ref().map(|(ours, _)| ours.read(9)));
    becomes_accelerated(|| {
        connections
            .iter()
            .for_each(|(ours, peer)| exchange(ours, peer));
    });
}

/// Makes `call` on a shared connection, which is adopted while it is blocked. `release` ends it.
fn adopted_meanwhile<T, Ignored>(
    ours: &Descriptor,
    call: impl FnOnce() -> T,
    release: impl FnOnce() -> Ignored + Send,
) -> T {
    let shared = causes::fork(ours);
    blocked_until(call, |_| {
        drop(shared);
        await_adoption(ours);
        // A ring leaves a direction to the kernel until the call that is there has returned.
        if !variant().is_on_rings() {
            carried_by(Carrier::Sidewire);
        }
        release();
    })
}

fn while_blocked_in_recv() {
    let (ours, peer) = accelerated_then_shared(connection());
    peer.deliver(b"half ", &ours);
    let receive = || ours.recv(9, MSG_WAITALL);
    see!(adopted_meanwhile(&ours, receive, || peer.write(b"more")));
}

fn while_blocked_in_send() {
    let (ours, peer) = accelerated_then_shared(narrow_connection());
    let data = pattern(500_000);
    let drain = || assert!(peer.read_exactly(data.len()).0 == data);
    see!(adopted_meanwhile(&ours, || ours.write(&data), drain));
}

fn while_blocked_in_epoll_wait() {
    let (ours, peer) = accelerated_then_shared(connection());
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLET);
    see!(adopted_meanwhile(
        &ours,
        || epoll.wait(),
        || peer.write(b"x")
    ));
    see!((ours.read(9), epoll.now()));
}

fn while_blocked_on_a_datagram() {
    let (ours, peer) = accelerated_then_shared(connected_datagram_pair());
    let shared = causes::fork(&ours);
    let adopt_and_send = |_| {
        drop(shared);
        becomes_accelerated(|| assert_eq!(ours.write(b"out"), Ok(3)));
        carried_by(Carrier::Sidewire);
        peer.write(b"in")
    };
    see!(blocked_until(|| ours.recv_from(9), adopt_and_send));
}

/// Forks twice, and goes on as the grandchild.
fn daemonise() {
    carried_by(Carrier::Either);
    call!(daemon(1, 1)).unwrap();
    if call!(fork()).unwrap() != 0 {
        // SAFETY: the process has no other thread of the case's.
        unsafe { exit(0) };
    }
    // It has left the process group that the runner kills, and must not outlive a failed case.
    call!(alarm(60)).unwrap();
}

fn connection_of_a_daemon() {
    let (child, peer) = subject(std::convert::identity, |ours| {
        ours.await_unread(6);
        daemonise();
        echo_to_the_end(&ours);
    });
    peer.write(b"unread").unwrap();
    see!((child.wait(), peer.read(9)));
    becomes_accelerated(|| ask_for_echo(&peer));
    see!((peer.shutdown(SHUT_WR), peer.read_to_end()));
}

fn datagram_socket_of_a_daemon() {
    let child = Child::fork(|| {
        let ours = udp().bound(wildcard(OUR_PORT)).connected(peer_address());
        daemonise();
        echo_to_the_end(&ours);
    });
    see!(child.wait());
    let peer = peer_udp().bound(peer_address()).connected(our_address());
    becomes_accelerated(|| ask_for_echo(&peer));
    see!(peer.write(b""));
}

fn listener_of_a_daemon() {
    let child = Child::fork(|| {
        let listener = listener();
        daemonise();
        echo_to_the_end(&listener.accept().unwrap());
    });
    see!(child.wait());
    let peer = peer_client();
    becomes_accelerated(|| ask_for_echo(&peer));
    see!((peer.shutdown(SHUT_WR), peer.read_to_end()));
}

/// Its handshakes are accelerated too.
fn idle_listener() {
    let listener = listener();
    carried_by(Carrier::Either);
    drop(causes::fork(&listener));
    steers_again(&listener);
}

fn steers_again(listener: &Descriptor) {
    await_steering(listener);
    is_accelerated(|| {
        let (peer, ours) = (peer_client(), listener.accept().unwrap());
        see!(transfer(&peer, &ours, 10_000));
    });
}

fn listener_once_its_queue_is_empty() {
    let listener = listener();
    let [peer] = queue_connections();
    carried_by(Carrier::Either);
    drop(causes::fork(&listener));
    pause_ms(150);
    let ours = listener.accept().unwrap();
    steers_again(&listener);
    is_accelerated(|| see!((ours.read(9), transfer(&ours, &peer, 10_000))));
}

fn listener_with_a_local_client() {
    let listener = listener();
    carried_by(Carrier::Either);
    let local = tcp().connected(our_address());
    let ours = listener.accept().unwrap();
    drop(causes::fork(&listener));
    steers_again(&listener);
    exchange(&ours, &local);
}

fn while_blocked_in_accept() {
    let (listener, peer) = (listener(), peer_tcp());
    carried_by(Carrier::Either);
    let shared = causes::fork(&listener);
    let adopt_and_connect = |_| {
        drop(shared);
        await_steering(&listener);
        carried_by(Carrier::Sidewire);
        peer.connect(our_address())
    };
    let ours = blocked_until(|| listener.accept(), adopt_and_connect);
    see!(transfer(&peer, &ours.unwrap(), 10_000));
}

fn after_a_cancelled_system() {
    // The cancelled thread unwinds, so its frame holds nothing and its call is declared to unwind.
    unsafe extern "C-unwind" {
        fn system(command: *const c_char) -> c_int;
        fn pthread_create(
            thread: *mut pthread_t,
            attributes: usize,
            start: extern "C-unwind" fn(*const c_char) -> isize,
            command: *const c_char,
        ) -> c_int;
    }
    extern "C-unwind" fn start(command: *const c_char) -> isize {
        // SAFETY: the command is a C string that outlives the thread.
        unsafe { system(command) as isize }
    }
    let (ours, peer) = accelerated_then_shared(connection());
    let script = format!("echo -n running >&{}; exec sleep 600\0", ours.fd);
    let (mut thread, mut result) = (0, null_mut());
    // SAFETY: the thread is joined once, while the script is still there.
    unsafe {
        assert_eq!(
            pthread_create(&mut thread, 0, start, script.as_ptr().cast()),
            0
        );
        see!(peer.read(9));
        pthread_cancel(thread);
        pthread_join(thread, &mut result);
    }
    see!(result as isize);
    becomes_accelerated(|| exchange(&ours, &peer));
}

/// Probes with resets: the kernel counts those that reach it, and they open no connection.
fn await_steering(listener: &Descriptor) {
    let stray = Host::Peer.socket(by_version(AF_INET, AF_INET6), SOCK_RAW, IPPROTO_TCP);
    let mut reset = [0; 20];
    reset[2..4].copy_from_slice(&OUR_PORT.to_be_bytes());
    reset[12..14].copy_from_slice(&[0x50, 0x04]);
    becomes_accelerated(|| {
        stray.send_to(&reset, OURS.port(0)).unwrap();
        listener.poll(POLLIN, 5).unwrap();
    });
}

fn not_while_a_grandchild_holds_it() {
    let (ours, peer) = accelerated_then_shared(connection());
    let go = Cue::new();
    let start_a_static_program = || {
        let _orphan = Child::fork(|| {
            use_all([ours.fd]);
            go.take();
            let script = format!("echo -n orphan >&{}", ours.fd);
            Arguments::of(&[STATIC_PROGRAM, "sh", "-c", &script]).exec();
        });
    };
    see!(Child::fork(start_a_static_program).wait());
    pause_ms(150);
    is_with_the_kernel(|| exchange(&ours, &peer));
    go.give();
    see!(peer.read(9));
    becomes_accelerated(|| exchange(&ours, &peer));
}

/// No process has a descriptor for the copy in the channel.
fn not_while_a_child_has_passed_it_on() {
    let (ours, peer) = accelerated_then_shared(connection());
    let (sender, receiver) = socket_pair();
    let pass = || see!(sender.send_descriptor(&ours));
    see!(Child::fork(pass).wait());
    pause_ms(150);
    let copy = receiver.recv_descriptor();
    exchange(&copy, &peer);
    exchange(&ours, &peer);
}
