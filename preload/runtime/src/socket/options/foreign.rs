//! Socket options that only the kernel can honour.

use std::os::fd::RawFd;

use libc::*;

use crate::kernel;
use crate::reason::Reason;

const SO_TXTIME: c_int = 61;
const TCP_TX_DELAY: c_int = 37;

macro_rules! named {
    ($($level:ident: $($name:ident)*;)*) => { &[$($(($level, $name, stringify!($name)),)*)*] };
}

/// Those that read back as zero, or as nothing, while they are off.
const OFF_AT_ZERO: &[(c_int, c_int, &str)] = named! {
    SOL_SOCKET: SO_MARK SO_DONTROUTE SO_NO_CHECK SO_ZEROCOPY SO_TXTIME SO_SELECT_ERR_QUEUE;
    SOL_IP: IP_OPTIONS IP_RECVOPTS IP_RECVORIGDSTADDR IP_TRANSPARENT IP_MINTTL IP_UNICAST_IF;
    SOL_IPV6: IPV6_HOPOPTS IPV6_DSTOPTS IPV6_RTHDR IPV6_FLOWINFO IPV6_FLOWINFO_SEND
        IPV6_RECVORIGDSTADDR IPV6_TRANSPARENT IPV6_MINHOPCOUNT IPV6_UNICAST_IF;
    SOL_TCP: TCP_ULP TCP_INQ TCP_FASTOPEN_CONNECT TCP_THIN_LINEAR_TIMEOUTS TCP_TX_DELAY;
    SOL_UDP: UDP_CORK UDP_SEGMENT UDP_GRO UDP_NO_CHECK6_TX UDP_NO_CHECK6_RX;
};

const OFF_AT_MINUS_ONE: &[(c_int, c_int, &str)] = named! {
    SOL_SOCKET: SO_PEEK_OFF SO_MAX_PACING_RATE;
};

/// Those whose value does not say whether a program has set them.
const OTHERS: &[(c_int, c_int, &str)] = named! {
    SOL_SOCKET: SO_REUSEPORT SO_ATTACH_FILTER SO_ATTACH_BPF SO_TIMESTAMPING;
    SOL_TCP: TCP_CONGESTION TCP_LINGER2 TCP_WINDOW_CLAMP TCP_MD5SIG TCP_REPAIR;
};

/// Why a socket with this option is the kernel's, by name where we know it.
pub(super) fn reason(level: c_int, name: c_int) -> Reason {
    let mut all = [OFF_AT_ZERO, OFF_AT_MINUS_ONE, OTHERS]
        .into_iter()
        .flatten();
    all.find(|known| (known.0, known.1) == (level, name))
        .map_or(Reason::Option { level, name }, |known| {
            Reason::Feature(known.2)
        })
}

/// Fails if one of them is on. An option that the socket does not have is off.
pub(super) fn check(fd: RawFd, has_level: impl Fn(c_int) -> bool) -> Result<(), Reason> {
    for (options, off) in [(OFF_AT_ZERO, 0), (OFF_AT_MINUS_ONE, 0xff)] {
        for &(level, name, spelled) in options.iter().filter(|option| has_level(option.0)) {
            let mut value = [off; size_of::<c_int>()];
            if kernel::option(fd, level, name, &mut value).is_ok() && value != [off; 4] {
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
