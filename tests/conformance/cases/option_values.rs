//! What options read back as, and what they refuse.

use crate::kit::*;

cases! {
    CONNECTIONS: [
        stream_defaults, set_on_a_connection, set_before_connecting, tcp_info, tcp_info_states,
    ],
    FAMILIES: [datagram_defaults, set_on_a_datagram_socket, path_mtu],
    IPV4: [
        buffer_sizes, timeouts_and_linger, lengths, unknown_options, congestion_control,
        segment_size, peer_name_option,
    ],
}

macro_rules! options {
    ($($level:ident: $($option:ident)*;)*) => {
        &[$($((stringify!($option), $level, $option),)*)*]
    };
}

type Options = &'static [(&'static str, c_int, c_int)];

const READ_ONLY: Options = options! {
    SOL_SOCKET: SO_TYPE SO_DOMAIN SO_PROTOCOL SO_ACCEPTCONN SO_ERROR SO_SNDLOWAT;
};
const EITHER_PROTOCOL: Options = options! {
    SOL_SOCKET: SO_KEEPALIVE SO_BROADCAST SO_OOBINLINE SO_RCVLOWAT SO_PRIORITY SO_BUSY_POLL;
    IPPROTO_IP: IP_TOS IP_TTL IP_PKTINFO IP_RECVTOS IP_RECVTTL IP_FREEBIND;
    IPPROTO_IPV6: IPV6_TCLASS IPV6_UNICAST_HOPS IPV6_RECVPKTINFO IPV6_RECVTCLASS IPV6_RECVHOPLIMIT;
};
/// It has the kernel receive for a UDP socket.
const REUSE: Options = options! {
    SOL_SOCKET: SO_REUSEADDR;
};
const MTU_DISCOVERY: Options = options! {
    IPPROTO_IP: IP_MTU_DISCOVER;
    IPPROTO_IPV6: IPV6_MTU_DISCOVER;
};
const TCP: Options = options! {
    IPPROTO_TCP: TCP_NODELAY TCP_CORK TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT TCP_SYNCNT
        TCP_USER_TIMEOUT TCP_NOTSENT_LOWAT TCP_INQ;
};

fn show(socket: &Descriptor, lists: &[Options]) {
    for &(name, level, option) in lists.concat().iter() {
        see!(name, socket.get(level, option));
    }
}

/// Tries values on both sides of the usual limits, and ends on one that any traffic bears.
fn try_values(socket: &Descriptor, lists: &[Options]) {
    for &(name, level, option) in lists.concat().iter() {
        let last = if name == "TCP_USER_TIMEOUT" { 0 } else { 1 };
        let outcomes = [0, -1, -2, 100, 256, 40_000, last]
            .map(|value| (socket.set(level, option, value), socket.get(level, option)));
        see!(name, outcomes);
    }
}

fn stream_defaults() {
    let (ours, _peer) = connection();
    show(
        &ours,
        &[READ_ONLY, EITHER_PROTOCOL, REUSE, MTU_DISCOVERY, TCP],
    );
    show(&listener(), &[READ_ONLY]);
    see!((
        ours.get(SOL_SOCKET, SO_RCVBUF),
        ours.get(SOL_SOCKET, SO_SNDBUF).map(|size| size >= 16384)
    ));
}

fn datagram_defaults() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    show(
        &ours,
        &[READ_ONLY, EITHER_PROTOCOL, REUSE, MTU_DISCOVERY, TCP],
    );
    see!((
        ours.get(SOL_SOCKET, SO_RCVBUF),
        ours.get(SOL_SOCKET, SO_SNDBUF)
    ));
}

fn set_on_a_connection() {
    let (ours, peer) = connection();
    try_values(&ours, &[READ_ONLY, EITHER_PROTOCOL, REUSE, TCP]);
    exchange(&ours.with(IPPROTO_TCP, TCP_CORK, 0), &peer);
}

fn set_before_connecting() {
    let ours = tcp();
    try_values(&ours, &[EITHER_PROTOCOL, REUSE, TCP]);
    let (ours, peer) = join(ours.with(IPPROTO_TCP, TCP_CORK, 0), peer_tcp());
    show(&ours, &[EITHER_PROTOCOL, REUSE, TCP]);
    exchange(&ours, &peer);
}

fn set_on_a_datagram_socket() {
    let (ours, peer) = connected_datagram_pair();
    try_values(&ours, &[READ_ONLY, EITHER_PROTOCOL, MTU_DISCOVERY, TCP]);
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    try_values(&ours, &[REUSE]);
    exchange(&ours, &peer);
}

fn buffer_sizes() {
    let ((stream, peer), (datagrams, _datagram_peer)) = (connection(), datagram_pair());
    for socket in [&stream, &datagrams] {
        for (option, forced) in [(SO_RCVBUF, SO_RCVBUFFORCE), (SO_SNDBUF, SO_SNDBUFFORCE)] {
            for size in [c_int::MAX, -1, 0, 5000, 100_000] {
                see!(
                    size,
                    (
                        socket.set(SOL_SOCKET, option, size),
                        socket.get(SOL_SOCKET, option)
                    )
                );
            }
            see!((
                socket.set(SOL_SOCKET, forced, 8 << 20),
                socket.get(SOL_SOCKET, option)
            ));
        }
    }
    see!((
        transfer(&stream, &peer, 200_000),
        transfer(&peer, &stream, 200_000)
    ));
}

fn timeouts_and_linger() {
    let (ours, _peer) = connection();
    for option in [SO_RCVTIMEO, SO_SNDTIMEO] {
        for (tv_sec, tv_usec) in [
            (1, 500_000),
            (0, 1),
            (0, 1_000_000),
            (0, -1),
            (time_t::MAX, 0),
            (0, 0),
        ] {
            see!((
                ours.set(SOL_SOCKET, option, timeval { tv_sec, tv_usec }),
                ours.get_bytes(SOL_SOCKET, option, 16)
            ));
        }
        see!(ours.set(SOL_SOCKET, option, 1));
    }
    for (l_onoff, l_linger) in [(1, 0), (7, 30), (0, 5)] {
        see!((
            ours.set(SOL_SOCKET, SO_LINGER, linger { l_onoff, l_linger }),
            ours.get_bytes(SOL_SOCKET, SO_LINGER, 8)
        ));
    }
}

fn lengths() {
    let (ours, _peer) = join(tcp().with(IPPROTO_TCP, TCP_NODELAY, 1), peer_tcp());
    for (level, option) in [
        (SOL_SOCKET, SO_ERROR),
        (SOL_SOCKET, SO_TYPE),
        (IPPROTO_TCP, TCP_NODELAY),
        (IPPROTO_IP, IP_TTL),
    ] {
        see!([0, 1, 2, 4, 16].map(|room| ours.get_bytes(level, option, room)));
        see!(
            [&[][..], &[1], &[1, 0, 0, 0, 9, 9]].map(|value| ours.set_bytes(level, option, value))
        );
        let (mut value, mut negative) = (0, socklen_t::MAX);
        see!(call!(getsockopt(
            ours.fd,
            level,
            option,
            (&raw mut value).cast::<c_void>(),
            &mut negative
        )));
    }
}

fn unknown_options() {
    let (ours, peer) = connection();
    for (level, option) in [
        (SOL_SOCKET, 9999),
        (IPPROTO_TCP, 9999),
        (IPPROTO_IP, 9999),
        (9999, 1),
        (IPPROTO_UDP, 1),
    ] {
        see!(
            (level, option),
            (ours.get(level, option), ours.set(level, option, 1))
        );
    }
    exchange(&ours, &peer);
}

fn congestion_control() {
    let (ours, peer) = connection();
    see!(ours.set_bytes(IPPROTO_TCP, TCP_CONGESTION, b"no such"));
    see!(ours.set_bytes(IPPROTO_TCP, TCP_CONGESTION, b"cubic"));
    see!(ours.get_bytes(IPPROTO_TCP, TCP_CONGESTION, 16));
    exchange(&ours, &peer);
}

fn segment_size() {
    let (ours, _peer) = connection();
    see!(ours.get(IPPROTO_TCP, TCP_MAXSEG));
    let (ours, peer) = join(tcp().with(IPPROTO_TCP, TCP_MAXSEG, 600), peer_tcp());
    see!((
        ours.get(IPPROTO_TCP, TCP_MAXSEG),
        peer.get(IPPROTO_TCP, TCP_MAXSEG)
    ));
    let (ours, peer) = join(tcp(), peer_tcp().with(IPPROTO_TCP, TCP_MAXSEG, 700));
    see!((
        ours.get(IPPROTO_TCP, TCP_MAXSEG),
        transfer(&ours, &peer, 50_000)
    ));
}

fn peer_name_option() {
    let _listener = peer_listener();
    see!(
        tcp()
            .connected(peer_address())
            .get_bytes(SOL_SOCKET, SO_PEERNAME, 16)
    );
}

fn path_mtu() {
    let (level, option) = if domain() == AF_INET {
        (IPPROTO_IP, IP_MTU)
    } else {
        (IPPROTO_IPV6, IPV6_MTU)
    };
    see!(connection().0.get(level, option));
    see!(connected_datagram_pair().0.get(level, option));
    see!(listener().get(level, option));
}

/// A 32-bit field of `struct tcp_info`, or the low half of a wider one, by its offset.
fn info(socket: &Descriptor, offset: usize) -> u32 {
    let info = socket.get_bytes(IPPROTO_TCP, TCP_INFO, offset + 4).unwrap();
    u32::from_ne_bytes(info.0[offset..].try_into().unwrap())
}

fn tcp_info() {
    const RTO: usize = 8;
    const SEND_MSS: usize = 16;
    const UNACKED: usize = 24;
    const PATH_MTU: usize = 60;
    const RTT: usize = 68;
    const WINDOW: usize = 80;
    const RETRANSMITTED: usize = 100;
    const BYTES_ACKED: usize = 120;
    const BYTES_RECEIVED: usize = 128;
    let (ours, peer) = connection();
    // On loopback it grows with the peer's window, once the kernel has carried data.
    see!(info(&ours, SEND_MSS));
    let before = [BYTES_ACKED, BYTES_RECEIVED].map(|field| info(&ours, field));
    exchange(&ours, &peer);
    await_acknowledged(&ours);
    see!([0, 8, 104].map(|room| {
        ours.get_bytes(IPPROTO_TCP, TCP_INFO, room)
            .map(|info| info.0.len())
    }));
    see!([UNACKED, PATH_MTU].map(|field| info(&ours, field)));
    see!((
        info(&ours, RTT) > 0,
        info(&ours, RTO) >= 200_000,
        info(&ours, WINDOW) >= 4
    ));
    see!((
        info(&ours, BYTES_ACKED) - before[0],
        info(&ours, BYTES_RECEIVED) - before[1]
    ));
    peer.deafen();
    ours.write(b"lost").unwrap();
    see!(info(&ours, UNACKED));
    eventually(|| info(&ours, RETRANSMITTED) > 0);
    peer.hear_again();
    see!(peer.read(9));
}

fn tcp_info_states() {
    see!((tcp().state(), listener().state()));
    let (ours, peer) = connection();
    see!(ours.state());
    peer.deafen();
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.state());
    peer.hear_again();
    eventually(|| ours.state() == FIN_WAIT_2);
    let (ours, peer) = connection();
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    see!(ours.state());
    peer.deafen();
    ours.shutdown(SHUT_WR).unwrap();
    see!(ours.state());
    peer.hear_again();
    eventually(|| ours.state() == CLOSED);
}
