//! Kernels that lack a recent option or call, as RHEL's do. A seccomp filter refuses it.

use super::queued::{accept_unseen, carries_on, hand_back};
use crate::causes;
use crate::kit::*;
use crate::proof::*;
use sidewire_tests::seccomp;

cases! {
    CONNECTIONS: [tuned_buffers_stay_tuned, fixed_buffers_stay_fixed],
    FAMILIES: [queued_with_a_tuned_buffer, queued_with_a_fixed_buffer],
    IPV4: [tuned_buffers_do_not_grow, a_long_queue_is_not_adopted, queued_before_the_buffer_was_fixed,
        queued_before_it_was_fixed_at_the_ceiling, queued_with_a_buffer_that_cannot_be_forced,
        queued_with_a_shift_out_of_reach, a_datagram_socket_keeps_its_size,
        a_listener_of_unknown_origin_keeps_its_size, a_socket_in_another_namespace,
        closing_without_close_range],
    SKIPPING: [a_socket_in_another_namespace_without_net_admin],
}

const SO_NETNS_COOKIE: c_int = 71;
const SO_BUF_LOCK: c_int = 72;

/// Which buffers the kernel has fixed, asked past the filter.
fn locks(socket: &Descriptor) -> c_int {
    let (mut locks, mut length) = (-1, size_of::<c_int>() as socklen_t);
    let (value, length) = (&raw mut locks, &raw mut length);
    raw::system_call!(
        SYS_getsockopt,
        socket.fd,
        SOL_SOCKET,
        SO_BUF_LOCK,
        value,
        length,
        1
    )
    .unwrap();
    locks
}

fn sizes(socket: &Descriptor) -> [Outcome<c_int>; 2] {
    [SO_SNDBUF, SO_RCVBUF].map(|name| socket.get(SOL_SOCKET, name))
}

/// Hands a connection back with both queues full, and once more after it has been adopted.
fn move_with_full_queues(ours: &Descriptor, peer: &Descriptor) {
    for _ in 0..2 {
        is_accelerated(|| {
            see!((transfer(ours, peer, 8 << 20), transfer(peer, ours, 8 << 20)));
        });
        let (sent, coming) = together(|| ours.fill(), || peer.fill());
        let shared = causes::fork(ours);
        see!(locks(ours));
        is_with_the_kernel(|| {
            see!(ours.read_exactly(coming.0.len()) == coming);
            see!(peer.read_exactly(sent.0.len()) == sent);
        });
        drop(shared);
        becomes_accelerated(|| exchange(ours, peer));
    }
}

fn tuned_buffers_stay_tuned() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    let (ours, peer) = connection();
    move_with_full_queues(&ours, &peer);
}

fn fixed_buffers_stay_fixed() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    let fixed = tcp().with(SOL_SOCKET, SO_SNDBUF, 100_000);
    let (ours, peer) = join(fixed.with(SOL_SOCKET, SO_RCVBUF, 90_000), peer_tcp());
    move_with_full_queues(&ours, &peer);
    see!(sizes(&ours));
}

fn tuned_buffers_do_not_grow() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    super::returning::buffers_do_not_grow();
}

/// It could not go back without fixing the buffer.
fn a_long_queue_is_not_adopted() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let shared = causes::fork(&ours);
    see!(transfer(&ours, &peer, 16 << 20));
    let sent = ours.fill();
    see!(ours.unacknowledged().unwrap() > 1 << 20);
    drop(shared);
    pause_ms(300);
    drop(causes::fork(&ours));
    see!((locks(&ours), peer.read_exactly(sent.0.len()) == sent));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn queue_and_hand_back(socket: Descriptor, meanwhile: fn(&Descriptor)) {
    let listener = socket.listening(wildcard(OUR_PORT));
    let (silent, talking) = (peer_client(), peer_client());
    let sent = talking.fill();
    meanwhile(&listener);
    hand_back(&listener);
    let (first, second) = (accept_unseen(&listener), accept_unseen(&listener));
    see!((locks(&listener), second.read_exactly(sent.0.len()) == sent));
    if locks(&listener) == 0 {
        see!([&first, &second].map(locks));
    } else {
        see!(sizes(&listener));
    }
    carries_on(&first, &silent);
    carries_on(&second, &talking);
}

fn queued_with_a_tuned_buffer() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    queue_and_hand_back(tcp(), |_| ());
}

fn queued_with_a_fixed_buffer() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    queue_and_hand_back(tcp().with(SOL_SOCKET, SO_RCVBUF, 70_000), |_| ());
}

fn queued_before_the_buffer_was_fixed() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    queue_and_hand_back(tcp(), |it| _ = it.set(SOL_SOCKET, SO_RCVBUF, 65_536));
}

fn queued_before_it_was_fixed_at_the_ceiling() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    Host::Ours.sysctl("ipv4/tcp_rmem", "4096 131072 4194304");
    queue_and_hand_back(tcp(), |it| _ = it.set(SOL_SOCKET, SO_RCVBUFFORCE, 2 << 20));
}

/// As in a user namespace.
fn queued_with_a_buffer_that_cannot_be_forced() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    let refusal = SECCOMP_RET_ERRNO | EPERM as u32;
    seccomp::intercept_value(SYS_setsockopt, 2, SO_RCVBUFFORCE, refusal);
    queue_and_hand_back(tcp().with(SOL_SOCKET, SO_RCVBUF, c_int::MAX), |_| ());
}

/// The peer would misread every window, so it is reset.
fn queued_with_a_shift_out_of_reach() {
    expect_warning("reset connections that descriptor");
    seccomp::lack_socket_option(SO_BUF_LOCK);
    Host::Ours.sysctl("ipv4/tcp_rmem", "4096 131072 134217728");
    let listener = listener();
    let peer = peer_client();
    Host::Ours.sysctl("ipv4/tcp_rmem", "4096 131072 262144");
    carried_by(Carrier::Either);
    causes::passing(&listener);
    if under_sidewire() {
        assert_eq!(
            listener.duplicate().nonblocking().accept().err(),
            Some(Errno(EAGAIN))
        );
        assert_eq!(peer.read(1), Err(Errno(ECONNRESET)));
    }
    see!(locks(&listener));
}

fn a_datagram_socket_keeps_its_size() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    let (ours, peer) = connected_datagram_pair();
    ours.set(SOL_SOCKET, SO_RCVBUFFORCE, 2 << 20).unwrap();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    drop(causes::fork(&ours));
    becomes_accelerated(|| exchange(&ours, &peer));
    // More than a buffer of the default size takes, and less than a device's queue.
    is_accelerated(|| {
        (0..400).for_each(|_| _ = peer.write(&pattern(1400)).unwrap());
        see!((0..400).all(|_| ours.read(2000).is_ok()));
    });
}

fn a_listener_of_unknown_origin_keeps_its_size() {
    seccomp::lack_socket_option(SO_BUF_LOCK);
    carried_by(Carrier::Either);
    let unseen = Host::Ours.tcp().narrow().listening(wildcard(OUR_PORT));
    let listener = Descriptor::own(raw::system_call!(SYS_dup, unseen.fd).unwrap());
    drop(unseen);
    let peer = peer_client();
    let ours = listener.accept().unwrap();
    becomes_accelerated(|| exchange(&ours, &peer));
    see!(sizes(&ours));
}

fn a_socket_in_another_namespace() {
    seccomp::lack_socket_option(SO_NETNS_COOKIE);
    beside_an_accelerated_one(Host::Peer.visit(udp));
}

/// The kernel then names no socket's namespace.
fn a_socket_in_another_namespace_without_net_admin() {
    seccomp::lack_socket_option(SO_NETNS_COOKIE);
    seccomp::intercept_value(SYS_ioctl, 1, 0x894c, SECCOMP_RET_ERRNO | EPERM as u32);
    beside_an_accelerated_one(Host::Peer.visit(udp));
}

/// `foreign` is on the peer's host, and sends from there.
fn beside_an_accelerated_one(foreign: Descriptor) {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let (foreign, receiver) = (foreign.bound(wildcard(OUR_PORT)), Host::Ours.udp());
    let receiver = receiver.bound(OURS.port(PEER_PORT));
    receiver.send_to(b"there", PEER.port(OUR_PORT)).unwrap();
    see!((foreign.poll(POLLIN, 5000), foreign.recv_now()));
    let (local, sender) = (Host::Ours.udp(), peer_udp());
    see!(local.bind(wildcard(OUR_PORT)));
    sender.send_to(b"here", our_address()).unwrap();
    see!((
        local.poll(POLLIN, 5000),
        local.recv_now(),
        foreign.recv_now()
    ));
    is_accelerated(|| exchange(&ours, &peer));
}

fn closing_without_close_range() {
    unsafe extern "C" {
        fn closefrom(first: c_int);
    }
    seccomp::refuse(SYS_close_range, ENOSYS);
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    let first = HIDDEN.end + 10;
    let copies = [first, first + 7].map(|at| call!(fcntl(STDERR_FILENO, F_DUPFD, at)).unwrap());
    // SAFETY: nothing of the case's is so high, but for the copies.
    unsafe { closefrom(first) };
    see!(copies.map(|fd| call!(fcntl(fd as c_int, F_GETFD))));
    exchange(&ours, &peer);
}
