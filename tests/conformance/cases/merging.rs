//! A UDP socket that gets some datagrams by each of its halves, and then moves to the kernel.

use crate::kit::*;
use crate::proof::*;

cases! {
    FAMILIES: [
        in_turn_with_loopback, in_order_through_a_fork, in_order_through_an_option, in_order_through_passing,
        in_order_through_a_shutdown, unread_through_a_connect_and_a_fork, error_comes_first,
        options_meet_the_queue,
    ],
    IPV4: [in_order_without_aio, peeked_before_a_fork, empty_one_before_a_fork, filter_spares_the_queue],
    WAITS: [in_order_while_descheduled],
    CLOCKS: [in_order_while_the_program_is_busy, in_order_after_a_duplicate_has_left, in_order_through_epoll],
}

fn in_turn_with_loopback() {
    let (ours, peer) = datagram_pair();
    let local = Host::Ours.udp().connected(our_address());
    see!((peer.write(b"first"), ours.read(9)));
    carried_by(Carrier::Kernel);
    let senders = [&local, &peer, &peer, &local, &peer, &local, &local, &peer];
    for (number, sender) in senders.iter().enumerate() {
        sender.write(number.to_string().as_bytes()).unwrap();
        flush_link();
    }
    see!(senders.map(|_| ours.read(9)));
    is_accelerated(|| see!((peer.write(b"last"), ours.read(9))));
}

/// Both senders are kernel sockets, so no call of the program looks at the device meanwhile.
fn send_unattended(ours: &Descriptor, peer: &Descriptor) {
    carried_by(Carrier::Either);
    becomes_accelerated(|| _ = (peer.write(b"first"), ours.read(9)));
    let local = Host::Ours.udp().connected(our_address());
    let senders = [&local, peer, &local, peer, peer, &local, &local, peer];
    for (number, sender) in senders.iter().enumerate() {
        sender.write(number.to_string().as_bytes()).unwrap();
        let_other_threads_finish();
    }
    see!(senders.map(|_| ours.read(9)));
}

fn let_other_threads_finish() {
    // Twice the longest tick of sidewire's thread.
    pause_ms(32);
    for thread in std::fs::read_dir("/proc/self/task").unwrap() {
        let id = thread.unwrap().file_name().to_str().unwrap().parse();
        let thread = Waiter(id.unwrap());
        if thread.0 != Waiter::current().0 {
            thread.await_blocked();
        }
    }
}

fn in_order_while_the_program_is_busy() {
    let (ours, peer) = datagram_pair();
    send_unattended(&ours, &peer);
}

fn in_order_after_a_duplicate_has_left() {
    let (ours, peer) = datagram_pair();
    let other = udp().bound(OURS.port(CLOSED_PORT)).duplicate();
    see!(other.set(SOL_SOCKET, SO_MARK, 7));
    send_unattended(&ours, &peer);
}

/// The wait takes the peer's datagram from the device, while an older one is in the kernel.
fn in_order_through_epoll() {
    let (ours, peer) = datagram_pair();
    carried_by(Carrier::Either);
    becomes_accelerated(|| _ = (peer.write(b"first"), ours.read(9)));
    let local = Host::Ours.udp().connected(our_address());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    let next = || (epoll.wait(), ours.read(9));
    for _ in 0..8 {
        see!((local.write(b"one"), next()));
        see!((local.write(b"two"), local.write(b"three"), next()));
        see!((peer.write(b"four"), next(), next()));
    }
}

/// Both datagrams come between any two of the reader's instructions. Each round has a new reader,
/// which has yet to get anything from the kernel.
fn in_order_while_descheduled() {
    carried_by(Carrier::Either);
    for _ in 0..16 {
        let (ready, says_ready) = new_pipe();
        let child = || {
            let (ours, peer) = datagram_pair();
            becomes_accelerated(|| _ = (peer.write(b"first"), ours.read(9)));
            drop(peer);
            says_ready.write(&std::process::id().to_ne_bytes()).unwrap();
            see!((ours.read(9), ours.read(9)));
        };
        let parent = || {
            let child = i32::from_ne_bytes(ready.read(4).unwrap().0.try_into().unwrap());
            pause_ms(2);
            call!(kill(child, SIGSTOP)).unwrap();
            call!(waitpid(child, &mut 0, WUNTRACED)).unwrap();
            let peer = peer_udp().bound(peer_address());
            peer.send_to(&pattern(3000), our_address()).unwrap();
            peer.send_to(b"small", our_address()).unwrap();
            flush_link();
            call!(kill(child, SIGCONT)).unwrap();
        };
        see!(forked(child, parent));
    }
}

fn in_order_without_aio() {
    sidewire_tests::seccomp::refuse(SYS_io_setup, ENOSYS);
    in_turn_with_loopback();
}

fn in_order_through(cause: impl FnOnce(&Descriptor)) {
    let (ours, peer) = datagram_pair();
    see!((peer.write(b"first"), ours.read(9)));
    carried_by(Carrier::Kernel);
    let local = Host::Ours.udp().connected(our_address());
    let senders = [&peer, &peer, &local, &local, &peer, &local];
    for (number, sender) in senders.iter().enumerate() {
        sender.write(number.to_string().as_bytes()).unwrap();
        flush_link();
        // Where frames have no times, a look tells which came first.
        ours.events();
    }
    cause(&ours);
    peer.write(b"last").unwrap();
    see!((senders.map(|_| (ours.unread(), ours.read(9))), ours.read(9)));
}

fn in_order_through_a_fork() {
    in_order_through(|_| see!(forked(use_inherited, || ())));
}

fn in_order_through_an_option() {
    in_order_through(|ours| see!(ours.set(SOL_SOCKET, SO_MARK, 7)));
}

fn in_order_through_passing() {
    in_order_through(|ours| see!(passed_to_ourselves(ours).is_ok()));
}

fn unread_through_a_connect_and_a_fork() {
    let (ours, peer) = datagram_pair();
    see!((peer.write(b"first"), ours.read(9)));
    peer.deliver(b"unread", &ours);
    carried_by(Carrier::Either);
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    see!((forked(use_inherited, || ()), ours.recv_now()));
}

fn in_order_through_a_shutdown() {
    in_order_through(|ours| see!(ours.shutdown(SHUT_WR)));
}

/// An accelerated socket with these queued. A capital letter comes by loopback, as does nothing.
fn queued(datagrams: &[&str]) -> Descriptor {
    carried_by(Carrier::Either);
    let (ours, peer) = datagram_pair();
    becomes_accelerated(|| _ = (peer.write(b"first"), ours.read(9)));
    carried_by(Carrier::Either);
    let local = Host::Ours.udp().connected(our_address());
    for text in datagrams {
        let sender = [&local, &peer][usize::from(text.starts_with(char::is_lowercase))];
        sender.write(text.as_bytes()).unwrap();
        flush_link();
        ours.events();
    }
    ours
}

fn peeked_before_a_fork() {
    for datagrams in [["a", "B", "c"], ["A", "b", "C"]] {
        let ours = queued(&datagrams);
        see!((ours.recv(9, MSG_PEEK), forked(use_inherited, || ())));
        see!(datagrams.map(|_| ours.recv_now()));
    }
}

fn empty_one_before_a_fork() {
    let ours = queued(&["a", "", "c", "D", "e"]);
    see!((ours.read(9), forked(use_inherited, || ())));
    see!([(); 5].map(|()| ours.recv_now()));
}

fn error_comes_first() {
    for (datagrams, is_sent_to) in [(["a", "B"], false), (["A", "b"], false), (["A", "b"], true)] {
        let ours = queued(&datagrams).connected(PEER.port(CLOSED_PORT));
        see!((forked(use_inherited, || ()), ours.write(b"refused")));
        eventually(|| ours.poll(0, 0) == Ok(events(POLLERR)));
        see!((ours.unread(), is_sent_to.then(|| ours.write(b"again"))));
        see!([(); 4].map(|()| ours.recv_now()));
    }
}

fn options_meet_the_queue() {
    let ours = queued(&["ABCD", "efgh"]).with(SOL_SOCKET, SO_PEEK_OFF, 0);
    see!([(); 4].map(|()| ours.recv(2, MSG_PEEK)));
    drop(ours);
    let (level, name) = by_version(
        (IPPROTO_IP, IP_RECVORIGDSTADDR),
        (IPPROTO_IPV6, IPV6_RECVORIGDSTADDR),
    );
    let ours = queued(&["a", "B"]).with(level, name, 1);
    see!([(); 2].map(|()| ours.recv_message(Message::room(&[9]), 0)));
}

fn filter_spares_the_queue() {
    let ours = queued(&["a", "b"]);
    ours.deafen();
    see!([(); 3].map(|()| ours.recv_now()));
}
