//! Connections that wait in a listener's queue when it goes to the kernel are all still there,
//! whoever accepts them.

use super::states::queue_connections;
use crate::causes;
use crate::children::*;
use crate::kit::*;

cases! {
    FAMILIES: [accepted_without_the_library, with_a_full_buffer, with_a_small_full_buffer,
        half_closed_or_reset, bound_to_the_device_and_deferred],
    IPV4: [with_a_large_full_buffer, in_a_full_queue, accepted_with_the_last_descriptor,
        passed_by_a_process_that_has_gone, with_a_slow_loopback, twice_from_one_port,
        with_little_room_in_time_wait, after_the_hosts_limit_has_fallen, forked_with_no_descriptor_free],
}

/// Has the kernel hold the listener, and carry its connections, from here on.
pub(super) fn hand_back(listener: &Descriptor) {
    carried_by(Carrier::Kernel);
    causes::passing(listener);
}

/// A system call that the library does not see, as a static program makes it.
pub(super) fn accept_unseen(listener: &Descriptor) -> Descriptor {
    Descriptor::own(raw::system_call!(SYS_accept4, listener.fd).unwrap())
}

/// The shifts in `tcp_info`: the one for the windows that a socket reads, and for those it offers.
fn shifts(socket: &Descriptor) -> [u8; 2] {
    let both = socket.get_bytes(IPPROTO_TCP, TCP_INFO, 8).unwrap().0[6];
    [both & 0xf, both >> 4]
}

pub(super) fn carries_on(ours: &Descriptor, peer: &Descriptor) {
    let [reads, offers] = shifts(peer);
    see!(shifts(ours) == [offers, reads]);
    see!((transfer(ours, peer, 300_000), transfer(peer, ours, 300_000)));
    see!((ours.shutdown(SHUT_WR), peer.read_to_end()));
}

fn accepted_without_the_library() {
    let listener = listener().with(IPPROTO_TCP, TCP_NODELAY, 1);
    let (silent, [talking]) = (peer_client(), queue_connections());
    hand_back(&listener);
    for peer in [silent, talking] {
        let ours = accept_unseen(&listener);
        see!((
            ours.peer_name() == peer.name(),
            ours.name(),
            ours.recv_now()
        ));
        see!([TCP_NODELAY, TCP_NOTSENT_LOWAT].map(|name| ours.get(IPPROTO_TCP, name)));
        carries_on(&ours, &peer);
    }
}

fn filled(socket: Descriptor) {
    let listener = socket.listening(wildcard(OUR_PORT));
    let size = listener.get(SOL_SOCKET, SO_RCVBUF);
    let peer = peer_client();
    let sent = peer.fill();
    hand_back(&listener);
    see!(listener.get(SOL_SOCKET, SO_RCVBUF) == size);
    let ours = accept_unseen(&listener);
    see!(ours.read_exactly(sent.0.len()) == sent);
    carries_on(&ours, &peer);
}

fn with_a_full_buffer() {
    filled(tcp());
}

fn with_a_small_full_buffer() {
    filled(tcp().narrow());
}

fn with_a_large_full_buffer() {
    filled(tcp().with(SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20));
}

/// Linux would now offer a smaller shift than the peer has been told.
fn after_the_hosts_limit_has_fallen() {
    Host::Ours.sysctl("ipv4/tcp_rmem", "4096 131072 134217728");
    let listener = listener();
    let peer = peer_client();
    Host::Ours.sysctl("ipv4/tcp_rmem", "4096 131072 262144");
    hand_back(&listener);
    carries_on(&accept_unseen(&listener), &peer);
}

fn half_closed_or_reset() {
    let listener = listener();
    let [closing, resetting] = queue_connections();
    closing.shutdown(SHUT_WR).unwrap();
    eventually(|| closing.state() == FIN_WAIT_2);
    resetting.reset();
    flush_link();
    hand_back(&listener);
    let [first, second] = [(); 2].map(|()| accept_unseen(&listener));
    see!((first.state(), first.read_to_end(), first.write(b"reply")));
    see!((first.close(), closing.read_to_end()));
    see!((second.state(), second.read(9), second.read(9)));
}

/// As when a busy kernel leaves loopback's packets to `ksoftirqd`.
fn with_a_slow_loopback() {
    let shaping = "/sbin/tc qdisc add dev lo root tbf rate 100kbit burst 100 limit 10000";
    let shaping = Arguments::of(&shaping.split(' ').collect::<Vec<_>>());
    assert_eq!(Child::spawn(&shaping, &[]).wait(), 0);
    half_closed_or_reset();
}

fn bound_to_the_device_and_deferred() {
    let socket = tcp().with(IPPROTO_TCP, TCP_DEFER_ACCEPT, 3);
    socket
        .set_bytes(SOL_SOCKET, SO_BINDTODEVICE, b"eth0")
        .unwrap();
    let listener = socket.listening(wildcard(OUR_PORT));
    let [peer] = queue_connections();
    hand_back(&listener);
    see!(listener.get(IPPROTO_TCP, TCP_DEFER_ACCEPT));
    let ours = accept_unseen(&listener);
    see!(ours.read(9));
    carries_on(&ours, &peer);
}

fn in_a_full_queue() {
    let listener = listener();
    let peers = queue_connections::<5>();
    listener.listen(1).unwrap();
    hand_back(&listener);
    see!(peers.each_ref().map(|_| accept_unseen(&listener).read(9)));
    let backlog = listener.get_bytes(IPPROTO_TCP, TCP_INFO, 32).unwrap().0;
    see!(&backlog[28..]);
}

/// That leaves none for a device, so the connection stays with the kernel.
fn accepted_with_the_last_descriptor() {
    expect_warning("Too many open files");
    let listener = listener();
    let [peer] = queue_connections();
    carried_by(Carrier::Kernel);
    let serve = || {
        let room = listener.duplicate().fd as rlim_t + 1;
        let limit = rlimit {
            rlim_cur: room,
            rlim_max: room,
        };
        call!(setrlimit(RLIMIT_NOFILE, &limit)).unwrap();
        see!(echo_once(&listener.accept().unwrap()));
    };
    see!((Child::fork(serve).wait(), peer.read_to_end()));
}

fn forked_with_no_descriptor_free() {
    let (listener, go) = (listener(), Cue::new());
    let [peer] = queue_connections();
    let limit = rlimit {
        rlim_cur: 4400,
        rlim_max: 4400,
    };
    carried_by(Carrier::Kernel);
    call!(setrlimit(RLIMIT_NOFILE, &limit)).unwrap();
    let fillers: Vec<_> = std::iter::from_fn(|| call!(dup(STDERR_FILENO)).ok()).collect();
    let child = Child::fork(|| go.take());
    fillers.into_iter().for_each(|it| drop(Descriptor::own(it)));
    see!((go.give(), child.wait()));
    see!(echo_once(&listener.accept().unwrap()));
    see!(peer.read_to_end());
}

fn passed_by_a_process_that_has_gone() {
    let (sender, receiver) = socket_pair();
    let (listening, queued) = (Cue::new(), Cue::new());
    let child = Child::fork(|| {
        let listener = listener();
        listening.give();
        queued.take();
        carried_by(Carrier::Kernel);
        see!(sender.send_descriptor(&listener));
    });
    listening.take();
    let [peer] = queue_connections();
    queued.give();
    see!(child.wait());
    let listener = receiver.recv_descriptor();
    let ours = listener.accept().unwrap();
    see!(ours.read(9));
    carries_on(&ours, &peer);
}

fn twice_from_one_port() {
    let listener = listener();
    let client = || {
        peer_tcp()
            .with(SOL_SOCKET, SO_REUSEADDR, 1)
            .bound(peer_address())
            .connected(our_address())
    };
    client().reset();
    flush_link();
    let peer = client();
    hand_back(&listener);
    let _reset = listener.accept().unwrap();
    carries_on(&listener.accept().unwrap(), &peer);
}

fn with_little_room_in_time_wait() {
    Host::Ours.sysctl("ipv4/tcp_max_tw_buckets", "2");
    let listener = listener();
    let peers = [(); 5].map(|()| peer_client());
    hand_back(&listener);
    let accepted = peers.each_ref().map(|_| listener.accept().unwrap());
    (accepted.iter().zip(&peers)).for_each(|(ours, peer)| see!((ours.write(b"x"), peer.read(1))));
}
