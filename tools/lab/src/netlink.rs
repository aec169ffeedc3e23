//! The few rtnetlink requests that build a lab.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice};

use crate::Interface;

const HEADER_LENGTH: usize = 16;
const LINK_LENGTH: usize = 16;
const VETH_INFO_PEER: u16 = 1;
const CREATE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// A route socket. It speaks to the namespace in which it was opened,
/// whichever thread uses it.
pub(crate) struct Netlink(OwnedFd);

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(net::socket_with(
            family,
            kind,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub(crate) fn index(&self, name: &str) -> io::Result<u32> {
        Ok(netdevice::name_to_index(&self.0, name)?)
    }

    /// Makes a veth pair, with one end here and one in `peer_namespace`.
    pub(crate) fn add_veth(
        &self,
        [here, there]: [&Interface; 2],
        peer_namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let end = |Interface { name, mac, .. }: &Interface| {
            Payload::link(0, 0, 0)
                .with(libc::IFLA_IFNAME, format!("{name}\0"))
                .with(libc::IFLA_ADDRESS, mac)
        };
        let namespace = peer_namespace.as_raw_fd().to_ne_bytes();
        let peer = end(there).with(libc::IFLA_NET_NS_FD, namespace);
        let data = Payload::default().with(VETH_INFO_PEER, peer.0);
        let kind = Payload::default()
            .with(libc::IFLA_INFO_KIND, "veth")
            .with(libc::IFLA_INFO_DATA, data.0);
        let link = end(here).with(libc::IFLA_LINKINFO, kind.0);
        self.request(libc::RTM_NEWLINK, CREATE, link).map(drop)
    }

    pub(crate) fn set_up(&self, index: u32, up: bool) -> io::Result<()> {
        let flags = if up { libc::IFF_UP } else { 0 };
        let link = Payload::link(index, flags, libc::IFF_UP);
        self.request(libc::RTM_SETLINK, libc::NLM_F_ACK, link)
            .map(drop)
    }

    pub(crate) fn move_link(&self, index: u32, namespace: BorrowedFd<'_>) -> io::Result<()> {
        let namespace = namespace.as_raw_fd().to_ne_bytes();
        let link = Payload::link(index, 0, 0).with(libc::IFLA_NET_NS_FD, namespace);
        self.request(libc::RTM_SETLINK, libc::NLM_F_ACK, link)
            .map(drop)
    }

    pub(crate) fn mac(&self, index: u32) -> io::Result<[u8; 6]> {
        let reply = self.request(libc::RTM_GETLINK, 0, Payload::link(index, 0, 0))?;
        let mut offset = LINK_LENGTH;
        while u16::from_ne_bytes(field(&reply, offset + 2)?) != libc::IFLA_ADDRESS {
            let length = u16::from_ne_bytes(field(&reply, offset)?);
            offset += usize::from(length).next_multiple_of(4);
        }
        field(&reply, offset + 4)
    }

    /// The interface's `IFF_*` flags.
    pub(crate) fn flags(&self, index: u32) -> io::Result<i32> {
        let reply = self.request(libc::RTM_GETLINK, 0, Payload::link(index, 0, 0))?;
        field(&reply, 8).map(i32::from_ne_bytes)
    }

    /// Adds an address, with no duplicate address detection.
    pub(crate) fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> io::Result<()> {
        let (family, octets) = family_and_octets(address);
        let head = [family, prefix, libc::IFA_F_NODAD as u8, 0];
        let mut message =
            Payload([head, index.to_ne_bytes()].concat()).with(libc::IFA_LOCAL, octets);
        if let IpAddr::V4(address) = address {
            let broadcast = address.to_bits() | (u32::MAX >> prefix);
            message = message.with(libc::IFA_BROADCAST, broadcast.to_be_bytes());
        }
        self.request(libc::RTM_NEWADDR, CREATE, message).map(drop)
    }

    /// Whether packets to `address` are delivered to this host.
    pub(crate) fn is_local(&self, address: IpAddr) -> bool {
        let (family, octets) = family_and_octets(address);
        let mut route = vec![0; 12];
        route[0] = family;
        let query = Payload(route).with(libc::RTA_DST, octets);
        self.request(libc::RTM_GETROUTE, 0, query)
            .is_ok_and(|route| route.get(7) == Some(&libc::RTN_LOCAL))
    }

    /// Sends one request and returns the payload of its one reply.
    fn request(&self, kind: u16, flags: i32, Payload(payload): Payload) -> io::Result<Vec<u8>> {
        let length = (HEADER_LENGTH + payload.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST) as u16;
        let message = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &payload,
        ];
        net::send(&self.0, &message.concat(), SendFlags::empty())?;

        let mut reply = vec![0; 16 * 1024];
        let (length, _) = net::recv(&self.0, &mut reply[..], RecvFlags::empty())?;
        reply.truncate(length);
        let code = i32::from_ne_bytes(field(&reply, HEADER_LENGTH)?);
        if i32::from(u16::from_ne_bytes(field(&reply, 4)?)) == libc::NLMSG_ERROR && code != 0 {
            return Err(io::Error::from_raw_os_error(-code));
        }
        Ok(reply.split_off(HEADER_LENGTH))
    }
}

/// A fixed structure followed by attributes.
#[derive(Default)]
struct Payload(Vec<u8>);

impl Payload {
    /// A `struct ifinfomsg`.
    fn link(index: u32, flags: i32, change: i32) -> Self {
        let fields = [
            [0; 4],
            index.to_ne_bytes(),
            flags.to_ne_bytes(),
            change.to_ne_bytes(),
        ];
        Self(fields.concat())
    }

    fn with(mut self, attribute: u16, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        self.0.extend((value.len() as u16 + 4).to_ne_bytes());
        self.0.extend(attribute.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

fn field<const N: usize>(message: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let bytes = message.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or(io::ErrorKind::UnexpectedEof.into())
}

fn family_and_octets(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().into()),
    }
}
