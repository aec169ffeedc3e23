//! Socket addresses, in the family that the running variant asks for.

use super::host::{OURS, PEER};
use super::outcome::Plain;
use crate::conformance::case::{Family, Setting, variant};
use libc::{AF_INET, AF_INET6, c_int, sockaddr, sockaddr_storage, socklen_t};
use std::fmt::{self, Debug, Formatter};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// The port of the socket under test, where a case needs a fixed one.
pub const OUR_PORT: u16 = 7001;
pub const PEER_PORT: u16 = 7002;
/// Nothing is bound to this port on either host.
pub const CLOSED_PORT: u16 = 7009;
/// The firewall lets no flow start towards this port.
pub const GUARDED_PORT: u16 = *crate::GUARDED_PORTS.start();
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Clone, Copy, PartialEq)]
pub struct Address(pub SocketAddr);

impl Debug for Address {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        match self.0.port() {
            FIRST_EPHEMERAL_PORT.. => write!(formatter, "{} (ephemeral port)", self.0.ip()),
            _ => write!(formatter, "{}", self.0),
        }
    }
}

/// A host's address in both families.
#[derive(Clone, Copy, PartialEq)]
pub struct Place(pub Ipv4Addr, pub Ipv6Addr);

pub const LOOPBACK: Place = Place(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST);

impl Place {
    pub fn port(self, port: u16) -> Address {
        let Self(ipv4, ipv6) = match variant().setting {
            Setting::Rings if self == OURS || self == PEER => LOOPBACK,
            Setting::OwnAddressRings if self == PEER => OURS,
            _ => self,
        };
        let ip: IpAddr = match variant().family {
            Family::Ipv4 => ipv4.into(),
            Family::Ipv6 => ipv6.into(),
            Family::Mapped => ipv4.to_ipv6_mapped().into(),
        };
        Address((ip, port).into())
    }

    /// The address as it appears on the wire.
    pub fn ip(self) -> IpAddr {
        self.port(0).unmapped().0.ip()
    }

    pub fn ipv4(self, port: u16) -> Address {
        Address((self.0, port).into())
    }
}

pub fn wildcard(port: u16) -> Address {
    match domain() {
        AF_INET => Address((Ipv4Addr::UNSPECIFIED, port).into()),
        _ => Address((Ipv6Addr::UNSPECIFIED, port).into()),
    }
}

/// The domain of the sockets under test.
pub fn domain() -> c_int {
    match variant().family {
        Family::Ipv4 => AF_INET,
        Family::Ipv6 | Family::Mapped => AF_INET6,
    }
}

/// Chooses by the version of IP on the wire.
pub fn by_version<T>(ipv4: T, ipv6: T) -> T {
    match variant().family {
        Family::Ipv4 | Family::Mapped => ipv4,
        Family::Ipv6 => ipv6,
    }
}

impl Address {
    pub fn unmapped(self) -> Self {
        match self.0.ip().to_canonical() {
            IpAddr::V4(ip) => Self((ip, self.0.port()).into()),
            IpAddr::V6(_) => self,
        }
    }

    pub fn encode(self) -> RawAddress {
        let mut raw = RawAddress::empty();
        raw.bytes[2..4].copy_from_slice(&self.0.port().to_be_bytes());
        match self.0 {
            SocketAddr::V4(address) => {
                raw.bytes[4..8].copy_from_slice(&address.ip().octets());
                raw.with_family(AF_INET).with_length(16)
            }
            SocketAddr::V6(address) => {
                raw.bytes[8..24].copy_from_slice(&address.ip().octets());
                raw.bytes[24..28].copy_from_slice(&address.scope_id().to_ne_bytes());
                raw.with_family(AF_INET6).with_length(28)
            }
        }
    }
}

/// A `sockaddr` and its length, as C sees them.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct RawAddress {
    pub bytes: [u8; size_of::<sockaddr_storage>()],
    pub length: socklen_t,
}

impl Plain for RawAddress {}

impl RawAddress {
    pub fn empty() -> Self {
        Self::zeroed().with_length(size_of::<sockaddr_storage>() as socklen_t)
    }

    pub fn with_family(mut self, family: c_int) -> Self {
        self.bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        self
    }

    pub fn with_length(self, length: socklen_t) -> Self {
        Self { length, ..self }
    }

    pub fn as_ptr(&self) -> *const sockaddr {
        self.bytes.as_ptr().cast()
    }

    pub fn as_mut_ptr(&mut self) -> *mut sockaddr {
        self.bytes.as_mut_ptr().cast()
    }

    /// `None` for an address of length zero, which is what a stream reports as a sender.
    pub fn decode(&self) -> Option<Address> {
        let port = u16::from_be_bytes(self.field(2));
        match (c_int::from(u16::from_ne_bytes(self.field(0))), self.length) {
            (_, 0) => None,
            (AF_INET, 16) => Some(Address((self.field::<4>(4), port).into())),
            (AF_INET6, 28) => {
                let [flow, scope] = [4, 24].map(|offset| u32::from_ne_bytes(self.field(offset)));
                let ip = self.field::<16>(8).into();
                Some(Address(SocketAddrV6::new(ip, port, flow, scope).into()))
            }
            (family, length) => panic!("an address of family {family} and length {length}"),
        }
    }

    fn field<const LENGTH: usize>(&self, offset: usize) -> [u8; LENGTH] {
        self.bytes[offset..][..LENGTH].try_into().unwrap()
    }
}
