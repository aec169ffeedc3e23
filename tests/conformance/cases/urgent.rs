//! Urgent data from the peer.

use crate::kit::*;

cases! {
    CONNECTIONS: [out_of_band, inline, moves_to_the_kernel],
    IPV4: [
        alone, superseded, flags, peeking, waiting_for_all, edges, after_the_end, spliced, signal,
        behind_a_closed_window, bulk_moves_to_the_kernel, ended_moves_to_the_kernel,
        announced_moves_to_the_kernel, queued_at_fork,
    ],
}

unsafe extern "C" {
    fn sockatmark(fd: c_int) -> c_int;
}

/// Sends `abc`, `!` as urgent, and `def`.
fn send_marked(peer: &Descriptor) {
    peer.write(b"abc").unwrap();
    peer.send(b"!", MSG_OOB).unwrap();
    peer.write(b"def").unwrap();
    await_acknowledged(peer);
}

fn marked_connection() -> (Descriptor, Descriptor) {
    let (ours, peer) = connection();
    send_marked(&peer);
    (ours, peer)
}

fn look(ours: &Descriptor) {
    see!((ours.readiness(), ours.unread(), call!(sockatmark(ours.fd))));
    see!((
        ours.recv(1, MSG_OOB | MSG_PEEK),
        ours.recv(9, MSG_PEEK | MSG_DONTWAIT)
    ));
}

fn read_through(ours: &Descriptor) {
    for _ in 0..3 {
        look(ours);
        see!(ours.recv_now());
    }
}

fn out_of_band() {
    let (ours, peer) = marked_connection();
    look(&ours);
    see!((ours.recv(9, MSG_OOB), ours.recv(9, MSG_OOB)));
    read_through(&ours);
    send_marked(&peer);
    read_through(&ours);
}

fn inline() {
    let (ours, peer) = join(tcp().with(SOL_SOCKET, SO_OOBINLINE, 1), peer_tcp());
    send_marked(&peer);
    read_through(&ours);
    send_marked(&peer);
    see!((ours.read(9), ours.set(SOL_SOCKET, SO_OOBINLINE, 0)));
    read_through(&ours);
}

fn alone() {
    let (ours, peer) = connection();
    see!(blocked_until(
        || ours.poll(POLLIN | POLLPRI, -1),
        |_| peer.send(b"!", MSG_OOB)
    ));
    await_acknowledged(&peer);
    see!(ours.recv(0, MSG_DONTWAIT));
    read_through(&ours);
}

fn superseded() {
    let (ours, peer) = marked_connection();
    send_marked(&peer);
    see!(ours.read(99));
    send_marked(&peer);
    read_through(&ours);
}

fn flags() {
    let (ours, peer) = marked_connection();
    for (room, flags) in [(0, MSG_PEEK), (4, MSG_PEEK | MSG_TRUNC), (4, MSG_WAITALL)] {
        see!(ours.recv_message(Message::room(&[room]), MSG_OOB | flags));
    }
    for flags in [
        MSG_TRUNC | MSG_PEEK,
        MSG_TRUNC,
        MSG_TRUNC | MSG_PEEK,
        MSG_TRUNC,
    ] {
        see!(ours.recv(9, flags).map(|it| it.0.len()));
    }
    exchange(&ours, &peer);
}

fn peeking() {
    let (ours, peer) = marked_connection();
    see!((ours.recv(9, MSG_PEEK | MSG_WAITALL), ours.read(3)));
    see!(blocked_until(
        || ours.recv(5, MSG_PEEK | MSG_WAITALL),
        |_| peer.write(b"gh")
    ));
    read_through(&ours);
}

fn waiting_for_all() {
    let (ours, peer) = connection();
    for _ in 0..2 {
        see!(blocked_until(
            || ours.recv(9, MSG_WAITALL),
            |_| send_marked(&peer)
        ));
        see!(ours.read(9));
    }
}

fn edges() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLPRI | EPOLLET);
    peer.deliver(b"plain", &ours);
    see!(epoll.now());
    see!(blocked_until(|| epoll.wait(), |_| peer.send(b"!", MSG_OOB)));
    see!((ours.recv(1, MSG_OOB), epoll.now()));
}

fn after_the_end() {
    let (ours, peer) = marked_connection();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    read_through(&ours);
    let (ours, peer) = marked_connection();
    peer.reset();
    ours.await_event(POLLHUP);
    read_through(&ours);
}

fn spliced() {
    let ((ours, _peer), (output, input)) = (marked_connection(), new_pipe());
    let splice_in = || call!(splice(ours.fd, null_mut(), input.fd, null_mut(), 99, 0));
    see!((splice_in(), output.read(9), splice_in()));
    ours.fcntl(F_SETFL, O_NONBLOCK).unwrap();
    see!((splice_in(), ours.read(1), splice_in(), output.read(9)));
}

fn signal() {
    handle(SIGURG, count_signal, SA_RESTART);
    let (ours, peer) = marked_connection();
    see!("no owner", (ours.recv(1, MSG_OOB), signals_handled()));
    ours.fcntl(F_SETOWN, std::process::id() as c_int).unwrap();
    send_marked(&peer);
    eventually(|| signals_handled() > 0);
    carried_by(Carrier::Kernel);
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
    see!((ours.recv(1, MSG_OOB), signals_handled()));
    send_marked(&peer);
    eventually(|| signals_handled() > 1);
}

/// The pointer comes in a window probe, long before its byte.
fn announced_connection() -> (Descriptor, Descriptor, Vec<u8>) {
    handle(SIGURG, count_signal, SA_RESTART);
    let (ours, peer) = join(
        tcp().narrow(),
        peer_tcp().with(SOL_SOCKET, SO_SNDBUF, 1 << 17),
    );
    ours.fcntl(F_SETOWN, std::process::id() as c_int).unwrap();
    let data = pattern(60_000);
    peer.write(&data).unwrap();
    peer.send(b"!", MSG_OOB).unwrap();
    eventually(|| signals_handled() > 0);
    (ours, peer, data)
}

fn behind_a_closed_window() {
    let (ours, _peer, data) = announced_connection();
    read_up_to_the_mark(&ours, &data);
}

fn read_up_to_the_mark(ours: &Descriptor, data: &[u8]) {
    see!((ours.recv(1, MSG_OOB), ours.poll(POLLPRI, 0)));
    see!(ours.read_exactly(data.len()).0 == data);
    ours.await_event(POLLPRI);
    see!((ours.ioctl(SIOCATMARK, -1), ours.recv(1, MSG_OOB)));
}

fn moves_to_the_kernel() {
    let preparations: [fn(&Descriptor); 4] = [
        |_| {},
        |ours| see!(ours.recv(1, MSG_OOB)),
        |ours| see!(ours.read(9)),
        |ours| see!(ours.set(SOL_SOCKET, SO_OOBINLINE, 1)),
    ];
    let connections = preparations.map(|prepare| {
        let (ours, peer) = marked_connection();
        prepare(&ours);
        (ours, peer)
    });
    carried_by(Carrier::Kernel);
    for (ours, peer) in &connections {
        ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
        read_through(ours);
        exchange(ours, peer);
    }
}

fn bulk_moves_to_the_kernel() {
    let (ours, peer) = connection();
    let data = pattern(20_000);
    for flags in [MSG_OOB, 0] {
        peer.send(&data, flags).unwrap();
    }
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    carried_by(Carrier::Either);
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
    see!(ours.recv(1, MSG_OOB));
    see!(ours.read_to_end().unwrap().0 == [&data[..data.len() - 1], &data].concat());
}

fn ended_moves_to_the_kernel() {
    let ((half_closed, peer), (reset, other)) = (marked_connection(), marked_connection());
    half_closed.shutdown(SHUT_WR).unwrap();
    eventually(|| half_closed.state() == FIN_WAIT_2);
    other.reset();
    reset.await_event(POLLHUP);
    carried_by(Carrier::Either);
    for ours in [&half_closed, &reset] {
        see!(ours.set(SOL_SOCKET, SO_MARK, 7));
        read_through(ours);
    }
    see!((peer.write(b"more"), half_closed.read(9)));
}

fn announced_moves_to_the_kernel() {
    let (ours, _peer, data) = announced_connection();
    carried_by(Carrier::Kernel);
    see!(ours.set(SOL_SOCKET, SO_MARK, 7));
    read_up_to_the_mark(&ours, &data);
}

fn queued_at_fork() {
    let listener = listener();
    let (first, accepted) = (peer_client(), listener.accept().unwrap());
    exchange(&accepted, &first);
    carried_by(Carrier::Either);
    let peer = peer_client();
    send_marked(&peer);
    see!(forked(|| read_through(&listener.accept().unwrap()), || ()));
}
