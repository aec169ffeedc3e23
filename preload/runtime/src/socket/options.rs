//! The socket options that change what our half does. The kernel socket checks, rounds and keeps
//! each one, and we read it back.

pub(super) mod foreign;
mod setting;

pub(crate) use setting::is_frequent_option;

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::*;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_host::RouteQuery;
use sidewire_stack::TcpOptions;
use sidewire_sys::address::{self, Family};
use sidewire_sys::kernel;

use super::timestamps::Request;

/// Linux's name for the stack's congestion control.
pub(super) const CONGESTION_CONTROL: &[u8] = b"cubic";

/// Whether the option joins or leaves a group, or says how to send to one.
pub(super) fn is_for_multicast(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (
            SOL_IP,
            libc::IP_MULTICAST_IF..=libc::MCAST_MSFILTER | libc::IP_MULTICAST_ALL
        ) | (
            SOL_IPV6,
            libc::IPV6_MULTICAST_IF..=libc::IPV6_DROP_MEMBERSHIP
        ) | (
            SOL_IPV6,
            libc::MCAST_JOIN_GROUP..=libc::MCAST_MSFILTER | libc::IPV6_MULTICAST_ALL
        )
    )
}

const SO_RCVTIMEO_NEW: c_int = 66;
const SO_SNDTIMEO_NEW: c_int = 67;
pub(super) const SO_BINDTOIFINDEX: c_int = 62;

/// What [`Options::read_all`] reads at each level. The buffer sizes and `TCP_MAXSEG` are apart.
const KEPT: [(c_int, &[c_int]); 4] = [
    (
        SOL_SOCKET,
        &[
            SO_RCVTIMEO,
            SO_SNDTIMEO,
            SO_RCVLOWAT,
            SO_OOBINLINE,
            SO_BINDTOIFINDEX,
            SO_LINGER,
            SO_RXQ_OVFL,
            SO_REUSEPORT,
        ],
    ),
    (
        SOL_IP,
        &[
            IP_TOS,
            IP_TTL,
            IP_MTU_DISCOVER,
            IP_PKTINFO,
            IP_RECVTTL,
            IP_RECVTOS,
        ],
    ),
    (
        SOL_IPV6,
        &[
            IPV6_TCLASS,
            IPV6_UNICAST_HOPS,
            IPV6_RECVPKTINFO,
            IPV6_RECVHOPLIMIT,
            IPV6_RECVTCLASS,
        ],
    ),
    (
        SOL_TCP,
        &[
            TCP_NODELAY,
            TCP_CORK,
            TCP_KEEPIDLE,
            TCP_USER_TIMEOUT,
            TCP_NOTSENT_LOWAT,
            TCP_SYNCNT,
            TCP_DEFER_ACCEPT,
            TCP_INQ,
        ],
    ),
];
/// What `TCP_MAXSEG` reads as on an unconnected socket when it is not set.
const UNSET_SEGMENT: c_int = 536;

bitflags::bitflags! {
    /// The ancillary data that comes with each datagram.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Reports: u8 {
        const DROPS = 1;
        const PACKET_INFO = 1 << 1;
        const TTL = 1 << 2;
        const TOS = 1 << 3;
        const IPV6_PACKET_INFO = 1 << 4;
        const HOP_LIMIT = 1 << 5;
        const TRAFFIC_CLASS = 1 << 6;
    }
}

#[derive(Clone)]
pub(crate) struct Options {
    /// UDP uses the buffer size and the IP fields too.
    tcp: TcpOptions,
    receive_timeout: Option<Duration>,
    send_timeout: Option<Duration>,
    /// How long `close` waits.
    linger: Option<Duration>,
    reports: Reports,
    timestamps: Request,
    /// `None` leaves it to the host's setting.
    dont_fragment: Option<bool>,
    /// `TCP_INQ`
    reports_queue: bool,
    reuse_port: bool,
    /// What has been set on a socket that listens, or may: the level, the name and the value.
    history: Vec<(c_int, c_int, Vec<u8>)>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tcp: TcpOptions::default(),
            receive_timeout: None,
            send_timeout: None,
            linger: None,
            reports: Reports::empty(),
            timestamps: Request::empty(),
            dont_fragment: None,
            reports_queue: false,
            reuse_port: false,
            history: Vec::new(),
        }
    }
}

fn seconds(count: c_int) -> Duration {
    Duration::from_secs(count as u32 as u64)
}

impl Options {
    /// Brings every option up to date from a kernel socket that someone else may have configured.
    /// Fails if it has one that we cannot honour.
    pub(crate) fn read_all(
        &mut self,
        fd: RawFd,
        family: Family,
        protocol: Protocol,
    ) -> Result<(), Reason> {
        let tcp = protocol == Protocol::Tcp;
        let has_level = |level| match level {
            SOL_TCP => tcp,
            SOL_UDP => !tcp,
            SOL_IPV6 => family == Family::Ipv6,
            _ => true,
        };
        foreign::check(fd, has_level)?;
        self.timestamps = Request::adopt(fd)?;
        for (level, names) in KEPT {
            if has_level(level) {
                names
                    .iter()
                    .for_each(|&name| _ = self.read_back(fd, level, name, &[]));
            }
        }
        let known = [self.tcp.send_buffer, self.tcp.receive_buffer].map(|it| it.is_some());
        [self.tcp.send_buffer, self.tcp.receive_buffer] = sidewire_repair::fixed_sizes(fd, known);
        // A connection reads back the size in use instead.
        if tcp && kernel::peer_address(fd).is_none() {
            let segment = kernel::int_option(fd, SOL_TCP, TCP_MAXSEG);
            self.tcp.max_segment = (segment != UNSET_SEGMENT).then_some(segment as u16);
        }
        Ok(())
    }

    /// Copies the option from the kernel socket. False if it is not one that we keep.
    pub(super) fn read_back(&mut self, fd: RawFd, level: c_int, name: c_int, given: &[u8]) -> bool {
        let int = |name| kernel::int_option(fd, level, name);
        let positive = |name| Some(int(name)).filter(|&value| value > 0);
        let tcp = &mut self.tcp;
        match (level, name) {
            (SOL_SOCKET, SO_RCVTIMEO | SO_RCVTIMEO_NEW) => {
                self.receive_timeout = timeout(fd, SO_RCVTIMEO, given)
            }
            (SOL_SOCKET, SO_SNDTIMEO | SO_SNDTIMEO_NEW) => {
                self.send_timeout = timeout(fd, SO_SNDTIMEO, given)
            }
            (SOL_SOCKET, SO_RCVBUF | SO_RCVBUFFORCE) => {
                tcp.receive_buffer = Some(int(SO_RCVBUF) as usize)
            }
            (SOL_SOCKET, SO_SNDBUF | SO_SNDBUFFORCE) => {
                tcp.send_buffer = Some(int(SO_SNDBUF) as usize)
            }
            (SOL_SOCKET, SO_RCVLOWAT) => tcp.receive_low_water = int(name).max(1) as usize,
            (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX) => {
                tcp.interface = positive(SO_BINDTOIFINDEX).map(|index| index as u32)
            }
            (SOL_SOCKET, SO_OOBINLINE) => tcp.urgent_inline = int(name) != 0,
            (SOL_SOCKET, SO_REUSEPORT) => self.reuse_port = int(name) != 0,
            (SOL_SOCKET, SO_LINGER) => self.read_linger(fd),
            (SOL_SOCKET, SO_KEEPALIVE) | (SOL_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT) => {
                self.read_keep_alive(fd)
            }
            (SOL_TCP, TCP_NODELAY) => tcp.no_delay = int(name) != 0,
            (SOL_TCP, TCP_QUICKACK) => tcp.delays_acks = given.starts_with(&[0; 4]),
            (SOL_TCP, TCP_INQ) => self.reports_queue = int(name) != 0,
            (SOL_TCP, TCP_CORK) => tcp.cork = int(name) != 0,
            (SOL_TCP, TCP_USER_TIMEOUT) => {
                tcp.user_timeout = positive(name).map(|time| Duration::from_millis(time as u64))
            }

            (SOL_TCP, TCP_MAXSEG) => {
                tcp.max_segment = (!given.starts_with(&[0; 4])).then(|| int(name) as u16)
            }
            (SOL_TCP, TCP_NOTSENT_LOWAT) => {
                tcp.unsent_low_water = positive(name).map(|bytes| bytes as usize)
            }
            (SOL_TCP, TCP_SYNCNT) => tcp.syn_retries = Some(int(name) as u8),
            (SOL_TCP, TCP_DEFER_ACCEPT) => tcp.defer_accept = positive(name).map(seconds),
            (SOL_IP, IP_TOS) => tcp.tos = int(name) as u8,
            (SOL_IP, IP_TTL) => tcp.ttl = Some(int(name) as u8),
            (SOL_IP, IP_MTU_DISCOVER) => {
                self.dont_fragment = Some(matches!(int(name), IP_PMTUDISC_WANT..=IP_PMTUDISC_PROBE))
            }
            (SOL_IPV6, IPV6_TCLASS) => tcp.traffic_class = int(name) as u8,
            (SOL_IPV6, IPV6_UNICAST_HOPS) => tcp.hop_limit = Some(int(name) as u8),
            _ => {
                return report_of(level, name)
                    .map(|report| self.reports.set(report, int(name) != 0))
                    .is_some();
            }
        }
        true
    }

    fn read_linger(&mut self, fd: RawFd) {
        let [on @ .., a, b, c, d] = kernel::option_bytes::<8>(fd, SOL_SOCKET, SO_LINGER);
        let time = (on != [0; 4]).then(|| seconds(c_int::from_ne_bytes([a, b, c, d])));
        self.tcp.abort_on_close = time == Some(Duration::ZERO);
        self.linger = time.filter(|time| !time.is_zero());
    }

    /// All four, since the times default to the host's settings.
    fn read_keep_alive(&mut self, fd: RawFd) {
        let int = |name| kernel::int_option(fd, SOL_TCP, name);
        self.tcp.keep_alive = kernel::int_option(fd, SOL_SOCKET, SO_KEEPALIVE) != 0;
        self.tcp.keep_idle = seconds(int(TCP_KEEPIDLE));
        self.tcp.keep_interval = seconds(int(TCP_KEEPINTVL));
        self.tcp.keep_count = int(TCP_KEEPCNT) as u32;
    }

    /// The options of an accepted connection, which are also set on its placeholder.
    pub(crate) fn inherit(&self, placeholder: RawFd) -> Self {
        for (level, name, value) in &self.history {
            let _ = kernel::set_option(placeholder, *level, *name, value);
        }
        self.of_accepted()
    }

    /// The options of a connection that the kernel socket accepts.
    pub(super) fn of_accepted(&self) -> Self {
        Self {
            tcp: self.tcp.clone(),
            history: Vec::new(),
            ..*self
        }
    }

    /// What [`Options::read_all`] must be told about a connection from a listener that we do not follow.
    pub(crate) fn before_reading_accepted(listener: RawFd) -> Self {
        let mut options = Self::default();
        options.tcp.send_buffer = sidewire_repair::hidden_send_buffer(listener);
        options
    }

    pub(super) fn remember(&mut self, level: c_int, name: c_int, value: &[u8]) {
        if !matches!(
            (level, name),
            (SOL_TCP, TCP_DEFER_ACCEPT | TCP_FASTOPEN | TCP_QUICKACK)
        ) {
            self.history.retain(|set| (set.0, set.1) != (level, name));
            self.history.push((level, name, value.to_vec()));
        }
        // An accepted socket starts at priority 0, and `IP_TOS` changes the priority too.
        if let (SOL_SOCKET, SO_PRIORITY) | (SOL_IP, IP_TOS) = (level, name) {
            self.history
                .retain(|set| (set.0, set.1) != (SOL_SOCKET, SO_PRIORITY));
            self.history
                .push((SOL_SOCKET, SO_PRIORITY, vec![0; size_of::<c_int>()]));
        }
    }

    /// What the kernel would route this socket's packets by.
    #[inline]
    pub(crate) fn route_query(
        &self,
        bound: IpAddr,
        destination: IpAddr,
    ) -> Result<RouteQuery, Reason> {
        let source = address::specified(bound);
        if bound.is_ipv4() != destination.is_ipv4() && (bound.is_ipv4() || source.is_some()) {
            return Err(Reason::MixedFamilies);
        }
        Ok(RouteQuery {
            destination,
            source: source.filter(|source| !source.is_multicast()),
            interface: self.tcp.interface,
            tos: if destination.is_ipv4() {
                self.tcp.tos
            } else {
                self.tcp.traffic_class
            },
            mark: 0,
            ports: None,
        })
    }

    #[inline]
    pub(crate) fn tcp(&self) -> &TcpOptions {
        &self.tcp
    }

    #[inline]
    pub(super) fn receive_timeout(&self) -> Option<Duration> {
        self.receive_timeout
    }

    #[inline]
    pub(super) fn send_timeout(&self) -> Option<Duration> {
        self.send_timeout
    }

    #[inline]
    pub(crate) fn linger(&self) -> Option<Duration> {
        self.linger
    }

    #[inline]
    pub(super) fn reports(&self) -> Reports {
        self.reports
    }

    #[inline]
    pub(crate) fn timestamps(&self) -> Request {
        self.timestamps
    }

    #[inline]
    pub(super) fn dont_fragment(&self) -> Option<bool> {
        self.dont_fragment
    }

    #[inline]
    pub(crate) fn reports_queue(&self) -> bool {
        self.reports_queue
    }

    #[inline]
    pub(super) fn reuse_port(&self) -> bool {
        self.reuse_port
    }

    pub(super) fn set_timestamps(&mut self, request: Request) {
        self.timestamps = request;
    }

    /// [`Options::read_back`] for a frozen socket, whose segment size and keepalive are not the program's.
    pub(super) fn read_back_frozen(&mut self, fd: RawFd, level: c_int, name: c_int, value: &[u8]) {
        let (keep_alive, max_segment) = (self.tcp.keep_alive, self.tcp.max_segment);
        self.read_back(fd, level, name, value);
        self.tcp.max_segment = max_segment;
        if (level, name) != (libc::SOL_SOCKET, libc::SO_KEEPALIVE) {
            self.tcp.keep_alive = keep_alive;
        }
    }
}

fn report_of(level: c_int, name: c_int) -> Option<Reports> {
    Some(match (level, name) {
        (SOL_SOCKET, SO_RXQ_OVFL) => Reports::DROPS,
        (SOL_IP, IP_PKTINFO) => Reports::PACKET_INFO,
        (SOL_IP, IP_RECVTTL) => Reports::TTL,
        (SOL_IP, IP_RECVTOS) => Reports::TOS,
        (SOL_IPV6, IPV6_RECVPKTINFO) => Reports::IPV6_PACKET_INFO,
        (SOL_IPV6, IPV6_RECVHOPLIMIT) => Reports::HOP_LIMIT,
        (SOL_IPV6, IPV6_RECVTCLASS) => Reports::TRAFFIC_CLASS,
        _ => return None,
    })
}

/// Zero means for ever. A negative time means not at all, and reads back as zero.
fn timeout(fd: RawFd, name: c_int, given: &[u8]) -> Option<Duration> {
    let word = |bytes: &[u8]| {
        bytes
            .first_chunk()
            .map_or(0, |word| i64::from_ne_bytes(*word))
    };
    let kept = kernel::option_bytes::<16>(fd, SOL_SOCKET, name);
    let time =
        Duration::from_secs(word(&kept) as u64) + Duration::from_micros(word(&kept[8..]) as u64);
    (!time.is_zero() || word(given) < 0).then_some(time)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn reading_all_finds_what_was_set_one_by_one() {
        let socket = TcpListener::bind("[::ffff:127.0.0.1]:0").unwrap();
        let fd = socket.as_raw_fd();
        let mut followed = Options::default();
        followed.read_all(fd, Family::Ipv6, Protocol::Tcp).unwrap();
        assert_eq!(
            (followed.tcp.send_buffer, followed.tcp.max_segment),
            (None, None)
        );
        for (level, name, value) in [
            (SOL_SOCKET, SO_RCVBUF, 50_000),
            (SOL_SOCKET, SO_KEEPALIVE, 1),
            (SOL_SOCKET, SO_RCVLOWAT, 3),
            (SOL_TCP, TCP_NODELAY, 1),
            (SOL_TCP, TCP_MAXSEG, 700),
            (SOL_TCP, TCP_USER_TIMEOUT, 900),
            (SOL_IP, IP_TTL, 9),
            (SOL_IPV6, IPV6_TCLASS, 0x20),
        ] {
            let value = c_int::to_ne_bytes(value);
            kernel::set_option(fd, level, name, &value).unwrap();
            assert!(followed.read_back(fd, level, name, &value));
        }
        let mut read = Options::default();
        read.read_all(fd, Family::Ipv6, Protocol::Tcp).unwrap();
        assert_eq!(read.tcp, followed.tcp);
        assert_eq!(
            (read.tcp.send_buffer, read.tcp.receive_buffer),
            (None, Some(100_000))
        );
    }
}
