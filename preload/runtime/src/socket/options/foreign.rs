//! Socket options that only the kernel can honour.

use std::os::fd::RawFd;

use libc::*;
use sidewire_control::Reason;
use sidewire_sys::kernel;

const SO_TXTIME: c_int = 61;
pub(super) const SO_BUF_LOCK: c_int = 72;
const SO_RCVMARK: c_int = 75;
const SO_RCVPRIORITY: c_int = 82;
const IP_LOCAL_PORT_RANGE: c_int = 51;
const TCP_TX_DELAY: c_int = 37;
pub(in crate::socket) const TCP_RTO_MAX_MS: c_int = 44;
pub(in crate::socket) const TCP_RTO_MIN_US: c_int = 45;
pub(in crate::socket) const TCP_DELACK_MAX_US: c_int = 46;

/// Each option's level, number and name.
type Named = &'static [(c_int, c_int, &'static str)];

macro_rules! named {
    ($($level:ident: $($name:ident)*;)*) => { &[$($(($level, $name, stringify!($name)),)*)*] };
}

/// Those that read back as zero, or as nothing, while they are off.
const OFF_AT_ZERO: Named = named! {
    SOL_SOCKET: SO_MARK SO_DONTROUTE SO_ZEROCOPY SO_TXTIME SO_SELECT_ERR_QUEUE;
    SOL_IP: IP_OPTIONS IP_TRANSPARENT IP_MINTTL IP_UNICAST_IF IP_LOCAL_PORT_RANGE;
    SOL_IPV6: IPV6_HOPOPTS IPV6_DSTOPTS IPV6_RTHDR IPV6_FLOWINFO IPV6_FLOWINFO_SEND
        IPV6_TRANSPARENT IPV6_MINHOPCOUNT IPV6_UNICAST_IF;
};

/// The same, for TCP alone. `IP_RECVERR` makes an error of every ICMP message about a connection.
const STREAM_OFF_AT_ZERO: Named = named! {
    SOL_IP: IP_RECVERR;
    SOL_IPV6: IPV6_RECVERR;
    SOL_TCP: TCP_ULP TCP_FASTOPEN_CONNECT TCP_THIN_LINEAR_TIMEOUTS TCP_TX_DELAY TCP_SAVE_SYN;
};

/// The same, for UDP alone.
const DATAGRAM_OFF_AT_ZERO: Named = named! {
    SOL_SOCKET: SO_NO_CHECK SO_RCVMARK SO_RCVPRIORITY SO_WIFI_STATUS;
    SOL_IP: IP_RECVOPTS IP_RETOPTS IP_RECVORIGDSTADDR IP_PASSSEC IP_CHECKSUM IP_RECVFRAGSIZE;
    SOL_IPV6: IPV6_RECVORIGDSTADDR IPV6_RECVHOPOPTS IPV6_RECVDSTOPTS IPV6_RECVRTHDR
        IPV6_RECVPATHMTU IPV6_RECVFRAGSIZE IPV6_2292PKTINFO IPV6_2292HOPLIMIT IPV6_2292HOPOPTS
        IPV6_2292DSTOPTS IPV6_2292RTHDR;
    SOL_UDP: UDP_CORK UDP_SEGMENT UDP_GRO UDP_ENCAP UDP_NO_CHECK6_TX UDP_NO_CHECK6_RX;
};

const OFF_AT_MINUS_ONE: Named = named! {
    SOL_SOCKET: SO_PEEK_OFF SO_MAX_PACING_RATE;
};

const MTU_DISCOVERY: Named = named! {
    SOL_IP: IP_MTU_DISCOVER;
    SOL_IPV6: IPV6_MTU_DISCOVER;
};

/// Those whose value does not say whether a program has set them.
const OTHERS: Named = named! {
    SOL_SOCKET: SO_REUSEPORT SO_ATTACH_FILTER SO_ATTACH_BPF SO_TIMESTAMPING SO_BUF_LOCK;
    SOL_IP: IP_PKTOPTIONS;
    SOL_IPV6: IPV6_2292PKTOPTIONS IPV6_MTU IPV6_PATHMTU IPV6_ADDRFORM;
    SOL_TCP: TCP_CONGESTION TCP_LINGER2 TCP_WINDOW_CLAMP TCP_MD5SIG TCP_REPAIR TCP_RTO_MAX_MS
        TCP_RTO_MIN_US TCP_DELACK_MAX_US TCP_ZEROCOPY_RECEIVE;
};

/// Why a socket with this option is the kernel's, by name where we know it.
pub(in crate::socket) fn reason(level: c_int, name: c_int) -> Reason {
    let lists = [
        OFF_AT_ZERO,
        STREAM_OFF_AT_ZERO,
        DATAGRAM_OFF_AT_ZERO,
        OFF_AT_MINUS_ONE,
        MTU_DISCOVERY,
        OTHERS,
    ];
    (lists.into_iter().flatten())
        .find(|known| (known.0, known.1) == (level, name))
        .map_or(Reason::Option { level, name }, |known| {
            Reason::Feature(known.2)
        })
}

/// Whether this mode of `IP_MTU_DISCOVER` or `IPV6_MTU_DISCOVER` is what our TCP does.
pub(super) fn follows_path_mtu(mode: c_int) -> bool {
    matches!(mode, IP_PMTUDISC_WANT | IP_PMTUDISC_DO)
}

/// Fails if one of them is on. An option that the socket does not have is off.
pub(super) fn check(fd: RawFd, has_level: impl Fn(c_int) -> bool) -> Result<(), Reason> {
    let (tcp, udp) = (has_level(SOL_TCP), has_level(SOL_UDP));
    let is_zero: fn(c_int) -> bool = |value| value == 0;
    let rules = [
        (true, OFF_AT_ZERO, 0, is_zero),
        (tcp, STREAM_OFF_AT_ZERO, 0, is_zero),
        (udp, DATAGRAM_OFF_AT_ZERO, 0, is_zero),
        (true, OFF_AT_MINUS_ONE, -1, |value| value == -1),
        (tcp, MTU_DISCOVERY, IP_PMTUDISC_WANT, follows_path_mtu),
    ];
    for (_, options, unset, is_off) in rules.into_iter().filter(|rule| rule.0) {
        for &(level, name, spelled) in options.iter().filter(|option| has_level(option.0)) {
            let mut value = c_int::to_ne_bytes(unset);
            if kernel::option(fd, level, name, &mut value).is_ok()
                && !is_off(c_int::from_ne_bytes(value))
            {
                return Err(Reason::Feature(spelled));
            }
        }
    }
    // Given no room, this tells the filter's length. An eBPF filter refuses to be read.
    match kernel::option(fd, SOL_SOCKET, SO_GET_FILTER, &mut []) {
        Ok(0) => Ok(()),
        _ => Err(Reason::Feature("a socket filter")),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn ordinary_sockets_have_none() {
        for address in ["127.0.0.1:0", "[::ffff:127.0.0.1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (server, datagrams) = (
                listener.accept().unwrap().0,
                UdpSocket::bind(address).unwrap(),
            );
            for fd in [
                listener.as_raw_fd(),
                client.as_raw_fd(),
                server.as_raw_fd(),
                datagrams.as_raw_fd(),
            ] {
                assert_eq!(check(fd, |_| true), Ok(()));
            }
        }
    }

    #[test]
    fn one_that_is_on_is_named() {
        for (level, name, spelled) in named! {
            SOL_SOCKET: SO_DONTROUTE SO_PEEK_OFF SO_MAX_PACING_RATE;
            SOL_IP: IP_RECVERR IP_CHECKSUM;
            SOL_UDP: UDP_GRO;
        } {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            kernel::set_option(socket.as_raw_fd(), *level, *name, &1i32.to_ne_bytes()).unwrap();
            assert_eq!(
                check(socket.as_raw_fd(), |_| true),
                Err(Reason::Feature(spelled))
            );
            assert_eq!(reason(*level, *name), Reason::Feature(spelled));
        }
    }

    #[test]
    fn a_filter_is_found() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let drop_all = [sock_filter {
            code: BPF_RET as u16,
            jt: 0,
            jf: 0,
            k: 0,
        }];
        let program = [1, drop_all.as_ptr() as usize].map(usize::to_ne_bytes);
        kernel::set_option(
            socket.as_raw_fd(),
            SOL_SOCKET,
            SO_ATTACH_FILTER,
            program.as_flattened(),
        )
        .unwrap();
        assert_eq!(
            check(socket.as_raw_fd(), |_| true),
            Err(Reason::Feature("a socket filter"))
        );
    }
}
