//! The few rtnetlink requests that build a lab.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use libc::{IFF_UP, IFLA_ADDRESS, IFLA_NET_NS_FD, RTM_GETLINK, RTM_NEWLINK, RTM_SETLINK};
use rustix::io::Result;
use rustix::net::netdevice::name_to_index;
use sidewire_host::netlink::{Request, Socket, family};

const VETH_INFO_PEER: u16 = 1;
const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;

/// Speaks to the namespace in which it was opened, whichever thread uses it. Its descriptor has a
/// low number, or every program in the lab would inherit an enlarged descriptor table.
pub(crate) struct Netlink(Mutex<Socket<OwnedFd>>);

impl Netlink {
    pub(crate) fn open() -> Result<Self> {
        Socket::open_ordinary(None).map(Mutex::new).map(Self)
    }

    pub(crate) fn index(&self, name: &str) -> Result<u32> {
        name_to_index(&*self.socket(), name)
    }

    /// Makes a veth pair, with one end here and one in `peer`. Each has a name and a MAC address.
    pub(crate) fn add_veth(&self, ends: [(&str, [u8; 6]); 2], peer: BorrowedFd<'_>) -> Result<()> {
        let [here, there] = ends.map(|(name, mac)| {
            link(RTM_NEWLINK, 0, [0, 0])
                .attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())
                .attribute(IFLA_ADDRESS, &mac)
        });
        let there = there.attribute(IFLA_NET_NS_FD, &peer.as_raw_fd().to_ne_bytes());
        let request = here.flags(CREATE).nested(libc::IFLA_LINKINFO, |info| {
            let info = info.attribute(libc::IFLA_INFO_KIND, b"veth");
            info.nested(libc::IFLA_INFO_DATA, |data| {
                data.embed(VETH_INFO_PEER, there)
            })
        });
        self.socket().execute(&request)
    }

    pub(crate) fn set_up(&self, index: u32) -> Result<()> {
        let request = link(RTM_SETLINK, index, [IFF_UP as u32; 2]);
        self.socket().execute(&request)
    }

    pub(crate) fn move_link(&self, index: u32, namespace: BorrowedFd<'_>) -> Result<()> {
        let namespace = namespace.as_raw_fd().to_ne_bytes();
        let request = link(RTM_SETLINK, index, [0, 0]).attribute(IFLA_NET_NS_FD, &namespace);
        self.socket().execute(&request)
    }

    /// The interface's `IFF_*` flags and its MAC address.
    pub(crate) fn describe(&self, index: u32) -> Result<(i32, [u8; 6])> {
        let request = link(RTM_GETLINK, index, [0, 0]);
        self.socket().request_one(&request, |reply| {
            let (header, attributes) = reply.split::<16>()?;
            let flags = i32::from_ne_bytes(header.as_chunks().0[2]);
            Some((flags, attributes.array(IFLA_ADDRESS)?))
        })
    }

    /// Adds an address, with no duplicate address detection.
    pub(crate) fn add_address(&self, index: u32, address: IpAddr, prefix: u8) -> Result<()> {
        let start = [family(address), prefix, libc::IFA_F_NODAD as u8, 0];
        let request = Request::new(libc::RTM_NEWADDR, &[start, index.to_ne_bytes()].concat());
        let mut request = request.flags(CREATE).address(libc::IFA_LOCAL, address);
        if let IpAddr::V4(address) = address {
            let broadcast = address.to_bits() | (u32::MAX >> prefix);
            request = request.attribute(libc::IFA_BROADCAST, &broadcast.to_be_bytes());
        }
        self.socket().execute(&request)
    }

    /// Whether packets to `address` are delivered to this host.
    pub(crate) fn is_local(&self, address: IpAddr) -> bool {
        let mut header = [0; 12];
        header[0] = family(address);
        let request = Request::new(libc::RTM_GETROUTE, &header).address(libc::RTA_DST, address);
        let kind = (self.socket()).request_one(&request, |route| Some(route.split::<12>()?.0[7]));
        kind == Ok(libc::RTN_LOCAL)
    }

    fn socket(&self) -> MutexGuard<'_, Socket<OwnedFd>> {
        self.0.lock().expect("no request panics")
    }
}

/// A request that starts with a `struct ifinfomsg`. It sets the flags in `mask` as in `flags`.
fn link(kind: u16, index: u32, [flags, mask]: [u32; 2]) -> Request {
    let header = [0, index, flags, mask].map(u32::to_ne_bytes);
    Request::new(kind, header.as_flattened())
}
