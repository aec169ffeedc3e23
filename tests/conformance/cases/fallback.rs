//! Sockets that sidewire cannot serve stay with the kernel, or go back to it, and work.

use crate::kit::*;

cases! {
    FAMILIES: [
        reuse_port, options_on_a_connection, options_before_connecting,
        tcp_options_before_connecting, options_on_a_datagram_socket, listener_at_fork,
        datagram_socket_at_fork, datagram_socket_passed,
    ],
    IPV4: [
        filter, segmentation, signal_driven, fast_open, option_on_a_listener,
        queued_datagrams_survive, registration_survives, fresh_socket_at_fork, sending_urgent_data,
        datagram_socket_under_stdio, datagram_socket_as_standard_output,
        spawning_leaves_sockets_alone,
        end_of_record, stream_that_allows_fragments, stream_that_reports_errors,
        port_shared_with_another_process,
    ],
}

fn reuse_port() {
    carried_by(Carrier::Kernel);
    let sharing = |socket: Descriptor| socket.with(SOL_SOCKET, SO_REUSEPORT, 1);
    let listeners = [(); 2].map(|()| sharing(tcp()).listening(our_address()));
    let receivers = [(); 2].map(|()| sharing(udp()).bound(our_address()));
    see!(tcp().bind(our_address()));
    let peers = [(); 40].map(|()| (peer_client(), peer_udp().send_to(b"x", our_address())));
    for socket in listeners.iter().chain(&receivers) {
        see!("each gets a share", socket.poll(POLLIN, -1));
    }
    drop(peers);
}

fn options_before_connecting() {
    for option in [SO_MARK, SO_ZEROCOPY, SO_MAX_PACING_RATE, SO_TIMESTAMPING] {
        carried_by(Carrier::Kernel);
        let value = match option {
            SO_MAX_PACING_RATE => 1 << 30,
            SO_TIMESTAMPING => SOF_TIMESTAMPING_OPT_CMSG as c_int,
            _ => 1,
        };
        let (ours, peer) = join(tcp().with(SOL_SOCKET, option, value), peer_tcp());
        see!(option, ours.get(SOL_SOCKET, option));
        exchange(&ours, &peer);
    }
}

fn tcp_options_before_connecting() {
    let options = [
        (TCP_CONGESTION, b"reno"),
        (TCP_LINGER2, &5i32.to_ne_bytes()),
        (TCP_WINDOW_CLAMP, &9000i32.to_ne_bytes()),
    ];
    for (option, value) in options {
        carried_by(Carrier::Kernel);
        let ours = tcp();
        see!(
            option,
            (
                ours.set_bytes(IPPROTO_TCP, option, value),
                ours.get_bytes(IPPROTO_TCP, option, 4)
            )
        );
        let (ours, peer) = join(ours, peer_tcp());
        exchange(&ours, &peer);
    }
}

/// Runs `event` on an accelerated UDP socket, which must then work through the kernel.
fn goes_back(event: impl FnOnce(&Descriptor, &Descriptor)) {
    let (ours, peer) = connected_datagram_pair();
    carried_by(Carrier::Sidewire);
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    event(&ours, &peer);
    exchange(&ours, &peer);
}

fn options_on_a_datagram_socket() {
    goes_back(|ours, _| see!(ours.set(SOL_SOCKET, SO_MARK, 7)));
    goes_back(|ours, _| see!(ours.set(IPPROTO_UDP, UDP_GRO, 1)));
    goes_back(|ours, peer| {
        see!((
            ours.set(IPPROTO_UDP, UDP_CORK, 1),
            ours.write(b"one "),
            ours.write(b"datagram")
        ));
        see!((ours.set(IPPROTO_UDP, UDP_CORK, 0), peer.read(99)));
    });
}

fn filter() {
    goes_back(|ours, peer| {
        ours.deafen();
        peer.write(b"filtered").unwrap();
        flush_link();
        see!(ours.recv_now());
        ours.hear_again();
    });
}

fn segmentation() {
    goes_back(|ours, peer| {
        see!((
            ours.set(IPPROTO_UDP, UDP_SEGMENT, 5),
            ours.write(b"firstnext")
        ));
        see!((peer.read(99), peer.read(99)));
    });
    let (ours, peer) = connected_datagram_pair();
    let message =
        Message::of(&[b"firstnext"]).with(control(IPPROTO_UDP, UDP_SEGMENT, &5u16.to_ne_bytes()));
    see!((ours.send_message(message, 0), peer.read(99), peer.read(99)));
}

fn signal_driven() {
    handle(SIGIO, count_signal, SA_RESTART);
    goes_back(|ours, peer| {
        see!((
            ours.fcntl(F_SETOWN, std::process::id() as c_int),
            ours.fcntl(F_SETFL, O_ASYNC)
        ));
        peer.write(b"x").unwrap();
        eventually(|| signals_handled() > 0);
        see!((ours.read(1), ours.fcntl(F_SETFL, 0)));
    });
}

fn fast_open() {
    carried_by(Carrier::Kernel);
    let (ours, listener) = (tcp(), peer_listener());
    see!(ours.send_to_raw(b"hello", MSG_FASTOPEN, peer_address().encode()));
    see!(listener.accept().unwrap().read(9));
}

fn option_on_a_listener() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!(listener.set(SOL_SOCKET, SO_MARK, 7));
    let second = peer_client();
    exchange(&listener.accept().unwrap(), &second);
    see!(
        "an earlier connection lives on",
        transfer(&peer, &ours, 50_000)
    );
}

fn queued_datagrams_survive() {
    goes_back(|ours, peer| {
        peer.write(b"before").unwrap();
        ours.await_event(POLLIN);
        see!((ours.set(SOL_SOCKET, SO_MARK, 7), peer.write(b"after")));
        see!((ours.events(), ours.recv_from(9), ours.recv_from(9)));
    });
}

fn registration_survives() {
    goes_back(|ours, peer| {
        let epoll = Epoll::new();
        epoll.add(ours, EPOLLIN, 42).unwrap();
        ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
        see!(blocked_until(|| epoll.wait(), |_| peer.write(b"x")));
        see!((ours.read(1), epoll.remove(ours)));
    });
}

fn listener_at_fork() {
    let listener = listener();
    carried_by(Carrier::Kernel);
    let serve = || see!(listener.accept().unwrap().write(b"from the child"));
    see!(forked(serve, || peer_client().read_to_end()));
    let peer = peer_client();
    exchange(&listener.accept().unwrap(), &peer);
}

fn datagram_socket_at_fork() {
    goes_back(|ours, peer| {
        let echo = || see!(ours.write(&ours.read(9).unwrap().0));
        see!(forked(echo, || (peer.write(b"echo"), peer.read(9))));
    });
}

fn fresh_socket_at_fork() {
    carried_by(Carrier::Kernel);
    let (ours, listener) = (tcp(), peer_listener());
    see!(forked(|| see!(ours.connect(peer_address())), || ()));
    exchange(&ours, &listener.accept().unwrap());
}

fn options_on_a_connection() {
    for (level, option, value) in [
        (SOL_SOCKET, SO_MARK, 7),
        (SOL_SOCKET, SO_ZEROCOPY, 1),
        (IPPROTO_TCP, TCP_LINGER2, 5),
    ] {
        carried_by(Carrier::Sidewire);
        let (ours, peer) = connection();
        peer.deliver(b"unread", &ours);
        carried_by(Carrier::Kernel);
        see!((
            ours.set(level, option, value),
            ours.get(level, option),
            ours.read(9)
        ));
        exchange(&ours, &peer);
        ours.reset();
        peer.await_event(POLLHUP);
    }
}

fn sending_urgent_data() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!(ours.send(b"ab!", MSG_OOB));
    peer.await_event(POLLPRI);
    see!((peer.recv(1, MSG_OOB), peer.read(9)));
}

fn end_of_record() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    let (ours, tap) = (ours.with(IPPROTO_TCP, TCP_CORK, 1), Tap::new());
    see!((ours.send(b"record", MSG_EOR), ours.write(b"next")));
    see!((tap.next_with_data().payload, peer.read_exactly(10)));
}

fn stream_that_allows_fragments() {
    let (ours, peer) = connection();
    let ours = ours.with(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    let (ours, tap) = (
        ours.with(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT),
        Tap::new(),
    );
    exchange(&ours, &peer);
    see!(tap.next_with_data().dont_fragment);
}

fn stream_that_reports_errors() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    let ours = ours.with(IPPROTO_IP, IP_RECVERR, 1);
    Host::Peer.firewall(
        "input",
        "ip protocol tcp reject with icmp type host-unreachable",
    );
    see!((ours.write(b"x"), ours.read(1), ours.state()));
}

fn datagram_socket_passed() {
    goes_back(|ours, peer| {
        let passed = passed_to_ourselves(ours).unwrap();
        exchange(&passed, peer);
        see!(passed.name());
    });
}

fn datagram_socket_under_stdio() {
    goes_back(|ours, peer| see!((print_through_stdio(ours, c"by stdio"), peer.read(99))));
}

fn datagram_socket_as_standard_output() {
    goes_back(|ours, peer| {
        see!(call!(dup2(ours.fd, STDOUT_FILENO)));
        see!((
            call!(puts(c"by puts".as_ptr())).is_ok(),
            call!(fflush(null_mut())),
            peer.read(99)
        ));
    });
}

fn spawning_leaves_sockets_alone() {
    let ((ours, peer), listener) = (connection(), listener());
    for socket in [&ours, &listener] {
        socket.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
    }
    see!(std::process::Command::new("/bin/true").status());
    // SAFETY: the command is a C string.
    see!(unsafe { system(c"exit 3".as_ptr()) });
    exchange(&ours, &peer);
    let second = peer_client();
    exchange(&listener.accept().unwrap(), &second);
}

fn port_shared_with_another_process() {
    carried_by(Carrier::Kernel);
    let other = Host::Ours
        .udp()
        .with(SOL_SOCKET, SO_REUSEADDR, 1)
        .bound(our_address());
    let ours = udp()
        .with(SOL_SOCKET, SO_REUSEADDR, 1)
        .bound(wildcard(OUR_PORT));
    peer_udp().send_to(b"the other's", our_address()).unwrap();
    see!((other.read(99), ours.recv_now()));
}
