//! Sending to a group. Our device carries the datagram unless the host itself needs a copy.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::RawFd;

use libc::{IP_MULTICAST_IF, SOL_IP, SOL_IPV6, c_int};
use sidewire_engine::Engine;
use sidewire_host::RouteQuery;
use sidewire_stack::Route;
use sidewire_sys::{address, kernel};

use crate::socket::Socket;

/// The options for one family.
#[derive(Clone, Copy, Default)]
struct Options {
    interface: Option<u32>,
    source: Option<IpAddr>,
    ttl: u8,
}

#[derive(Default)]
pub(super) struct Sending {
    ipv4: Options,
    ipv6: Options,
    loops: bool,
}

impl Sending {
    /// Reads all that the kernel will tell, which is not the index in `IP_MULTICAST_IF`.
    pub(super) fn read(&mut self, fd: RawFd) {
        let int = |level, name| kernel::int_option(fd, level, name);
        let source = Ipv4Addr::from(kernel::option_bytes::<4>(fd, SOL_IP, IP_MULTICAST_IF));
        let source = address::specified(source.into());
        self.ipv4 = Options {
            interface: self.ipv4.interface.filter(|_| source == self.ipv4.source),
            source,
            ttl: int(SOL_IP, libc::IP_MULTICAST_TTL) as u8,
        };
        self.ipv6 = Options {
            interface: index(int(SOL_IPV6, libc::IPV6_MULTICAST_IF)),
            source: None,
            ttl: int(SOL_IPV6, libc::IPV6_MULTICAST_HOPS) as u8,
        };
        // Linux goes by the socket's family, whatever the group's.
        self.loops = 0
            != match int(libc::SOL_SOCKET, libc::SO_DOMAIN) {
                libc::AF_INET => int(SOL_IP, libc::IP_MULTICAST_LOOP),
                _ => int(SOL_IPV6, libc::IPV6_MULTICAST_LOOP),
            };
    }

    /// For an option that the kernel has accepted.
    pub(super) fn follow(&mut self, fd: RawFd, level: c_int, name: c_int, value: &[u8]) {
        self.read(fd);
        if (level, name) == (SOL_IP, IP_MULTICAST_IF) {
            // Only a `struct ip_mreqn` is long enough to have one.
            let given = value.get(8..).and_then(<[u8]>::first_chunk);
            self.ipv4.interface = given.and_then(|&given| index(c_int::from_ne_bytes(given)));
        }
    }
}

fn index(given: c_int) -> Option<u32> {
    (given > 0).then_some(given as u32)
}

impl Socket {
    #[inline]
    fn options_for(&self, group: IpAddr) -> Option<&Options> {
        let sending = &self.multicast.as_ref()?.sending;
        Some(match group {
            IpAddr::V4(_) => &sending.ipv4,
            IpAddr::V6(_) => &sending.ipv6,
        })
    }

    /// Adds the socket's choice of interface to a query for a group, and gives the time to live.
    /// `None` leaves the datagram to the kernel.
    #[inline]
    pub(crate) fn aim_at_group(&self, query: &mut RouteQuery) -> Option<u8> {
        let options = self.options_for(query.destination)?;
        query.interface = query.interface.or(options.interface);
        query.source = query.source.or(options.source);
        // Given no interface, Linux takes that of the source, which must then be the chosen one.
        let is_clear =
            query.interface.is_some() || options.source.is_none_or(|it| query.source == Some(it));
        // Groups of the link or less have a scope in their address, which we do not read.
        let is_scoped = matches!(query.destination, IpAddr::V6(it) if it.octets()[1] & 0xf <= 2);
        (is_clear && !is_scoped && options.ttl > 0).then_some(options.ttl)
    }

    /// Whether the kernel would loop a datagram on this route to a group back to the host.
    #[inline]
    pub(crate) fn must_loop(&mut self, engine: &mut Engine, route: &Route) -> bool {
        let group = route.destination;
        let multicast = self.multicast.as_ref();
        let loops = multicast.is_none_or(|it| it.sending.loops);
        loops
            && route
                .interface
                .is_none_or(|interface| engine.links.has_subscriber(interface, group))
    }
}
