//! `listen` and `accept`.

use crate::kit::*;

cases! {
    FAMILIES: [
        names, flags_are_not_inherited, options_are_inherited, order, data_before_accept,
        fin_before_accept, reset_before_accept, close_resets_the_queue,
        connections_outlive_the_listener, without_bind, timeout, also_serves_loopback,
        bound_address_only, listen_again_after_shutdown, closed_port_refuses,
        shutdown_gives_up_a_chosen_port, connect_after_shutdown,
    ],
    IPV4: [
        backlog, calls_on_a_listener, accept_errors, out_of_descriptors, burst, deferred_accept,
        peer_reuses_its_port,
    ],
}

fn names() {
    let listener = listener();
    see!((
        listener.name(),
        listener.peer_name(),
        listener.get(SOL_SOCKET, SO_ACCEPTCONN)
    ));
    let peer = peer_tcp().bound(peer_address()).connected(our_address());
    let (ours, from) = listener.accept_with(0).unwrap();
    see!((
        from,
        ours.name(),
        ours.peer_name(),
        ours.get(SOL_SOCKET, SO_ACCEPTCONN)
    ));
    see!((
        ours.connect(peer_address()),
        ours.listen(1),
        ours.bind(OURS.port(0)),
        ours.accept()
    ));
    exchange(&ours, &peer);
}

fn flags_are_not_inherited() {
    let listener = listener().nonblocking();
    listener.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
    see!(listener.accept());
    for flags in [0, SOCK_NONBLOCK, SOCK_CLOEXEC, SOCK_NONBLOCK | SOCK_CLOEXEC] {
        let peer = peer_client();
        listener.await_event(POLLIN);
        let (ours, _) = listener.accept_with(flags).unwrap();
        see!((ours.fcntl(F_GETFL, 0), ours.fcntl(F_GETFD, 0)));
        match flags & SOCK_NONBLOCK {
            0 => see!(blocked_until(|| ours.read(1), |_| peer.write(b"x"))),
            _ => see!(ours.read(1)),
        }
    }
}

fn options_are_inherited() {
    let options = [
        (SOL_SOCKET, SO_KEEPALIVE, 1),
        (SOL_SOCKET, SO_REUSEADDR, 1),
        (SOL_SOCKET, SO_RCVBUF, 50_000),
        (SOL_SOCKET, SO_SNDBUF, 60_000),
        (SOL_SOCKET, SO_RCVLOWAT, 2),
        (SOL_SOCKET, SO_OOBINLINE, 1),
        (IPPROTO_TCP, TCP_NODELAY, 1),
        (IPPROTO_TCP, TCP_KEEPIDLE, 77),
        (IPPROTO_TCP, TCP_KEEPCNT, 3),
        (IPPROTO_TCP, TCP_USER_TIMEOUT, 9000),
        (IPPROTO_IP, IP_TOS, 0x20),
        (IPPROTO_IP, IP_TTL, 9),
    ];
    let listener = listener();
    for (level, option, value) in options {
        listener.set(level, option, value).unwrap();
    }
    listener.set_linger(3);
    listener
        .set(SOL_SOCKET, SO_RCVTIMEO, time_value(8000))
        .unwrap();
    let (_peer, ours) = (peer_client(), listener.accept().unwrap());
    for (level, option, _) in options {
        see!((level, option), ours.get(level, option));
    }
    see!((
        ours.get_bytes(SOL_SOCKET, SO_LINGER, 8),
        ours.get_bytes(SOL_SOCKET, SO_RCVTIMEO, 16)
    ));
}

fn order() {
    let listener = listener();
    let _peers = [1, 2, 3, 4].map(|offset| {
        let peer = peer_tcp()
            .bound(PEER.port(PEER_PORT + offset))
            .connected(our_address());
        peer.write(b"x").unwrap();
        await_acknowledged(&peer);
        peer
    });
    see!([(); 4].map(|()| listener.accept_with(0).unwrap().1));
}

fn data_before_accept() {
    let (listener, peer) = (listener(), peer_client());
    peer.write(&pattern(20_000)).unwrap();
    await_acknowledged(&peer);
    let ours = listener.accept().unwrap();
    see!((
        ours.unread(),
        Epoll::watching(&ours, EPOLLIN | EPOLLET).now()
    ));
    see!(ours.read(30_000));
}

fn fin_before_accept() {
    let (listener, peer) = (listener(), peer_client());
    peer.write(b"all").unwrap();
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == FIN_WAIT_2);
    let (ours, from) = listener.accept_with(0).unwrap();
    see!((from, ours.events(), ours.read_to_end()));
}

fn reset_before_accept() {
    let (listener, peer) = (listener(), peer_client());
    listener.await_event(POLLIN);
    peer.reset();
    flush_link();
    see!(listener.events());
    let (ours, from) = listener.nonblocking().accept_with(0).unwrap();
    see!((
        from,
        ours.peer_name(),
        ours.events(),
        ours.read(1),
        ours.read(1)
    ));
}

fn close_resets_the_queue() {
    let (listener, peer) = (listener(), peer_client());
    listener.await_event(POLLIN);
    drop(listener);
    see!(peer.read(1));
}

fn connections_outlive_the_listener() {
    let (listener, peer) = (listener(), peer_client());
    let ours = listener.accept().unwrap();
    drop(listener);
    see!(transfer(&ours, &peer, 100_000));
    see!(transfer(&peer, &ours, 100_000));
    carried_by(Carrier::Either);
    see!(peer_tcp().connect(our_address()));
}

fn closed_port_refuses() {
    let (listener, peer) = (listener(), peer_client());
    listener.accept().unwrap().reset();
    see!(peer.read(1));
    drop(listener);
    carried_by(Carrier::Either);
    see!(peer_tcp().connect(our_address()));
    let _bound_only = tcp().bound(our_address());
    see!(peer_tcp().connect(our_address()));
}

fn without_bind() {
    let listener = tcp();
    see!((listener.listen(1), listener.name()));
    let peer = peer_tcp().connected(OURS.port(listener.port()));
    exchange(&listener.accept().unwrap(), &peer);
}

fn timeout() {
    let listener = listener();
    listener
        .set(SOL_SOCKET, SO_RCVTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    see!(waited(|| listener.accept()));
    let _peer = peer_client();
    listener.await_event(POLLIN);
    see!(waited(|| listener.accept().unwrap().read(1)));
}

fn also_serves_loopback() {
    let listener = listener();
    let epoll = Epoll::watching(&listener, EPOLLIN);
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    for place in [LOOPBACK, OURS] {
        let local = Host::Ours.tcp();
        see!(blocked_until(
            || epoll.wait(),
            |_| local.connect(place.port(OUR_PORT))
        ));
        see!(listener.readiness());
        let (accepted, from) = listener.accept_with(SOCK_NONBLOCK).unwrap();
        see!((from, accepted.name(), accepted.read(1), epoll.now()));
        exchange(&accepted, &local);
    }
    let local = Host::Ours.tcp();
    see!(blocked_until(
        || listener.accept(),
        |_| local.connect(LOOPBACK.port(OUR_PORT))
    ));
}

fn bound_address_only() {
    Host::Ours.add_address(VACANT, "eth0");
    let listener = tcp().listening(VACANT.port(OUR_PORT));
    let peer = peer_tcp().connected(VACANT.port(OUR_PORT));
    let ours = listener.accept().unwrap();
    see!(ours.name());
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    see!(peer_tcp().connect(our_address()));
    let other = Host::Ours.tcp().listening(our_address());
    let second = peer_client();
    exchange(&other.accept().unwrap(), &second);
}

fn listen_again_after_shutdown() {
    let (listener, waiting) = (listener(), peer_client());
    listener.await_event(POLLIN);
    see!(listener.shutdown(SHUT_RD));
    see!((
        waiting.read(1),
        listener.get(SOL_SOCKET, SO_ACCEPTCONN),
        listener.accept()
    ));
    see!(listener.listen(4));
    let peer = peer_client();
    exchange(&listener.accept().unwrap(), &peer);
}

/// `getsockname` goes on showing that port, though another socket may have it.
fn shutdown_gives_up_a_chosen_port() {
    let listener = tcp().listening(OURS.port(0));
    see!((listener.shutdown(SHUT_RD), listener.name()));
    let successor = Host::Ours.tcp().bound(OURS.port(listener.port()));
    see!((listener.listen(4), listener.name()));
    let peer = peer_tcp().connected(OURS.port(listener.port()));
    exchange(&listener.accept().unwrap(), &peer);
    carried_by(Carrier::Kernel);
    see!(peer_tcp().connect(OURS.port(successor.port())));
}

/// Only some kernels allow it.
fn connect_after_shutdown() {
    let _traffic = connection();
    let (ours, _listener) = (tcp().listening(OURS.port(0)), peer_listener());
    see!(ours.shutdown(SHUT_RD));
    carried_by(Carrier::Either);
    see!((ours.connect(peer_address()), ours.name()));
}

/// Linux queues one connection more than the backlog, and ignores the next SYN.
fn backlog() {
    let listener = tcp().bound(our_address());
    listener.listen(1).unwrap();
    let settled = || {
        let peer = peer_client();
        peer.write(b"x").unwrap();
        await_acknowledged(&peer);
        peer
    };
    let _queued = [settled(), settled()];
    let late = peer_tcp().nonblocking();
    see!(late.connect(our_address()));
    see!(late.poll(POLLOUT, 200));
    see!(listener.listen(2));
    late.await_event(POLLOUT);
    see!(late.take_error());
    see!([(); 3].map(|()| listener.accept()));
}

fn calls_on_a_listener() {
    let (listener, _peer) = (listener(), peer_client());
    listener.await_event(POLLIN);
    see!((listener.read(1), listener.recv_now(), listener.write(b"x")));
    see!((
        listener.connect(peer_address()),
        listener.bind(OURS.port(0))
    ));
    see!((
        listener.listen(0),
        listener.listen(-1),
        listener.state(),
        listener.take_error()
    ));
    see!(listener.duplicate().accept());
}

fn accept_errors() {
    let (listener, _peers) = (listener(), [peer_client(), peer_client()]);
    see!(listener.accept_with(0x4321));
    see!((udp().accept(), udp().listen(1), new_pipe().0.accept()));
    let mut name = RawAddress {
        bytes: [0xee; 128],
        length: 2,
    };
    let accepted =
        call!(accept(listener.fd, name.as_mut_ptr(), &mut name.length)).map(Descriptor::own);
    see!((&accepted, name.length, Bytes(name.bytes[..4].into())));
    name.length = socklen_t::MAX;
    see!(call!(accept(
        listener.fd,
        name.as_mut_ptr(),
        &mut name.length
    )));
}

fn out_of_descriptors() {
    let (listener, peer) = (listener(), peer_client());
    listener.await_event(POLLIN);
    let mut limit = rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    call!(getrlimit(RLIMIT_NOFILE, &mut limit)).unwrap();
    call!(setrlimit(
        RLIMIT_NOFILE,
        &rlimit {
            rlim_cur: listener.fd as rlim_t + 1,
            ..limit
        }
    ))
    .unwrap();
    see!(listener.accept());
    see!(Descriptor::socket(AF_INET, SOCK_STREAM, 0));
    call!(setrlimit(RLIMIT_NOFILE, &limit)).unwrap();
    see!(listener.events());
    exchange(&listener.accept().unwrap(), &peer);
}

fn burst() {
    let listener = listener();
    let peers: Vec<_> = (0..120).map(|_| peer_tcp().nonblocking()).collect();
    see!(
        peers
            .iter()
            .all(|peer| peer.connect(our_address()) == Err(Errno(EINPROGRESS)))
    );
    let accepted: Vec<_> = peers.iter().map(|_| listener.accept().unwrap()).collect();
    let ports = |sockets: &[Descriptor],
                 name: fn(&Descriptor) -> Outcome<Address>|
     -> std::collections::BTreeSet<_> {
        sockets
            .iter()
            .map(|socket| name(socket).unwrap().0)
            .collect()
    };
    see!(ports(&accepted, Descriptor::peer_name) == ports(&peers, Descriptor::name));
}

/// Apache and nginx ask not to hear of a connection until it has data.
fn deferred_accept() {
    let listener = tcp()
        .with(IPPROTO_TCP, TCP_DEFER_ACCEPT, 30)
        .listening(our_address());
    let peer = peer_client();
    see!(listener.poll(POLLIN, SHORT_MS));
    peer.write(b"request").unwrap();
    see!(listener.accept().unwrap().read(16));
}

/// A new SYN may take over a pair of ports that we hold in TIME-WAIT.
fn peer_reuses_its_port() {
    let listener = listener();
    for _ in 0..3 {
        let peer = peer_tcp()
            .with(SOL_SOCKET, SO_REUSEADDR, 1)
            .bound(peer_address())
            .connected(our_address());
        listener.accept().unwrap().write(b"bye").unwrap();
        see!(peer.read_to_end());
        peer.shutdown(SHUT_WR).unwrap();
        eventually(|| peer.state() == CLOSED);
    }
}
