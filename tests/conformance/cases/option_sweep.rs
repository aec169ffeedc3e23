//! Every option by its number, so that none is missed, not even one that a later kernel adds.

use crate::kit::*;

cases! {
    CONNECTIONS: [read_on_a_connection, cleared_on_a_connection, written_back_on_a_connection],
}

const IP_PROTOCOL: c_int = 52;
const SO_INCOMING_NAPI_ID: c_int = 56;
const SO_COOKIE: c_int = 57;
const SO_NETNS_COOKIE: c_int = 71;

/// Beyond the last option of any level.
const NUMBERS: std::ops::Range<c_int> = 0..100;

/// Their values differ from one connection to the next, or with the congestion control. On an
/// accepted connection, Linux keeps traces of the SYN in those for multicast.
const VARYING: &[(c_int, &[c_int])] = &[
    (
        SOL_SOCKET,
        &[
            SO_SNDBUF,
            SO_PEERNAME,
            SO_INCOMING_CPU,
            SO_MEMINFO,
            SO_INCOMING_NAPI_ID,
            SO_COOKIE,
            SO_NETNS_COOKIE,
        ],
    ),
    (
        IPPROTO_TCP,
        &[
            TCP_WINDOW_CLAMP,
            TCP_INFO,
            TCP_CONGESTION,
            TCP_TIMESTAMP,
            TCP_CC_INFO,
            TCP_QUICKACK,
        ],
    ),
    (IPPROTO_IP, &[IP_PROTOCOL, IP_MULTICAST_TTL]),
    (
        IPPROTO_IPV6,
        &[IPV6_PATHMTU, IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS],
    ),
];

/// Runs `probe` for each option on a connection of its own, which must then still work.
fn sweep(probe: impl Fn(&Descriptor, c_int, c_int)) {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    for level in [SOL_SOCKET, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP] {
        // The numbers from here on are those of netfilter's tables, and of multicast routing.
        let is_socket_option = |option: &c_int| level != IPPROTO_IP || *option < 64;
        for option in NUMBERS.filter(is_socket_option) {
            let (ours, peer) = connection();
            ours.await_ring();
            probe(&ours, level, option);
            see!((level, option), (peer.write(b"x"), ours.read(1)));
        }
    }
}

fn read_on_a_connection() {
    sweep(|ours, level, option| {
        let value = ours.get_bytes(level, option, 64);
        match VARYING
            .iter()
            .any(|it| it.0 == level && it.1.contains(&option))
        {
            true => see!((level, option), value.map(drop)),
            false => see!((level, option), value),
        }
    });
}

fn cleared_on_a_connection() {
    sweep(|ours, level, option| see!((level, option), ours.set(level, option, 0)));
}

fn written_back_on_a_connection() {
    sweep(|ours, level, option| {
        if let Ok(value) = ours.get_bytes(level, option, 16) {
            see!((level, option), ours.set_bytes(level, option, &value.0));
        }
    });
}
