//! Socket addresses as C has them. Everywhere else in sidewire, an IPv4-mapped address is IPv4.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{AF_INET, AF_INET6, c_int, socklen_t};

const IPV4_LENGTH: usize = size_of::<libc::sockaddr_in>();
const IPV6_LENGTH: usize = size_of::<libc::sockaddr_in6>();

/// A socket's address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub fn from_raw(family: c_int) -> Option<Self> {
        match family {
            AF_INET => Some(Self::Ipv4),
            AF_INET6 => Some(Self::Ipv6),
            _ => None,
        }
    }

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::Ipv4
        } else {
            Self::Ipv6
        }
    }

    pub fn raw(self) -> c_int {
        match self {
            Self::Ipv4 => AF_INET,
            Self::Ipv6 => AF_INET6,
        }
    }
}

/// A `sockaddr_in` or `sockaddr_in6`.
#[derive(Clone, Copy, Debug)]
pub struct Name {
    pub bytes: [u8; IPV6_LENGTH],
    pub length: socklen_t,
}

impl Name {
    /// Room for the kernel to write one.
    pub const ROOM: Self = Self {
        bytes: [0; IPV6_LENGTH],
        length: IPV6_LENGTH as socklen_t,
    };

    /// `address` as a socket of `family` shows it.
    #[inline]
    pub fn new(family: Family, address: SocketAddr) -> Self {
        let mut name = Self::ROOM;
        name.bytes[..2].copy_from_slice(&(family.raw() as u16).to_ne_bytes());
        name.bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
        match (family, address.ip()) {
            (Family::Ipv4, IpAddr::V4(ip)) => {
                name.bytes[4..8].copy_from_slice(&ip.octets());
                name.length = IPV4_LENGTH as socklen_t;
            }
            (_, ip) => name.bytes[8..24].copy_from_slice(&as_ipv6(ip).octets()),
        }
        if let SocketAddr::V6(address) = address {
            name.bytes[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
        }
        name
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..(self.length as usize).min(IPV6_LENGTH)]
    }
}

pub fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

#[inline]
pub fn raw_family(name: &[u8]) -> Option<c_int> {
    Some(u16::from_ne_bytes(*name.first_chunk()?).into())
}

/// Like Linux, takes a `sockaddr_in6` that ends before its scope. Only link-local addresses have
/// a scope, and those stay with the kernel.
#[inline]
pub fn parse(name: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*name.get(2..)?.first_chunk()?);
    let ip = match Family::from_raw(raw_family(name)?)? {
        Family::Ipv4 => Ipv4Addr::from(*name.get(4..IPV4_LENGTH)?.first_chunk::<4>()?).into(),
        Family::Ipv6 => Ipv6Addr::from(*name.get(8..)?.first_chunk::<16>()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, port))
}

/// Whether the address is one host's, on the far side of some wire, and means the same on every
/// interface.
#[inline]
pub fn is_routable(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

/// `None` for the wildcard.
pub fn specified(address: IpAddr) -> Option<IpAddr> {
    (!address.is_unspecified()).then_some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_socket_shows_ipv4_peers_as_mapped() {
        let peer = "10.1.2.3:80".parse().unwrap();
        let name = Name::new(Family::Ipv6, peer);
        assert_eq!(name.as_bytes()[18..24], [0xff, 0xff, 10, 1, 2, 3]);
        assert_eq!(parse(name.as_bytes()), Some(peer));
    }

    #[test]
    fn names_parse_down_to_the_lengths_that_linux_takes() {
        for (text, shortest) in [("10.1.2.3:80", 16), ("[fd00::1]:80", 24)] {
            let address: SocketAddr = text.parse().unwrap();
            let name = Name::new(Family::of(address.ip()), address);
            for length in 0..=name.as_bytes().len() {
                let expected = (length >= shortest).then_some(address);
                assert_eq!(parse(&name.bytes[..length]), expected, "{text} in {length}");
            }
        }
    }
}
