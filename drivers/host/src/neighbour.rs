//! The kernel's ARP and NDP tables.

use std::net::IpAddr;

use libc::{
    NDA_DST, NDA_LLADDR, NTF_PROXY, NTF_USE, NUD_DELAY, NUD_NOARP, NUD_PERMANENT, NUD_PROBE,
    NUD_REACHABLE, NUD_STALE, RTM_DELNEIGH, RTM_GETNEIGH, RTM_NEWNEIGH,
};
use netlink_packet_core::NLM_F_CREATE;
use rustix::io::Errno;

use crate::netlink::{Message, Request, Socket, family};

/// The size of `struct ndmsg`.
const HEADER: usize = 12;
const NDA_FLAGS_EXT: u16 = 15;
const NTF_EXT_LEARNED: u8 = 1 << 4;
const NUD_FIXED: u16 = NUD_PERMANENT | NUD_NOARP;
const NUD_VALID: u16 = NUD_FIXED | NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: [u8; 6],
    /// Usable, but the kernel will not confirm it until somebody uses it.
    pub stale: bool,
}

pub(crate) struct Entry {
    pub(crate) interface: u32,
    pub(crate) address: IpAddr,
    pub(crate) neighbour: Option<Neighbour>,
    /// An administrator or a routing daemon made it. `NTF_USE` would turn it
    /// into an ordinary entry.
    configured: bool,
}

pub(crate) fn look_up(
    socket: &Socket,
    interface: u32,
    address: IpAddr,
) -> Result<Option<Entry>, Errno> {
    match socket.request_one(&request(RTM_GETNEIGH, interface, address, 0), parse) {
        Err(Errno::NOENT) => Ok(None),
        result => result.map(Some),
    }
}

pub(crate) fn mark_used(socket: &Socket, interface: u32, address: IpAddr) -> Result<(), Errno> {
    if look_up(socket, interface, address)?.is_some_and(|entry| entry.configured) {
        return Ok(());
    }
    let request = request(RTM_NEWNEIGH, interface, address, NTF_USE).flags(NLM_F_CREATE);
    socket.execute(&request)
}

fn request(kind: u16, interface: u32, address: IpAddr, flags: u8) -> Request {
    let address = address.to_canonical();
    let mut header = [0; HEADER];
    header[0] = family(address);
    header[4..8].copy_from_slice(&interface.to_ne_bytes());
    header[10] = flags;
    Request::new(kind, &header).address(NDA_DST, address)
}

/// Gives `None` for what shares these messages: proxy and bridge entries.
pub(crate) fn parse(message: Message<'_>) -> Option<Entry> {
    let (header, attributes) = message.split::<HEADER>()?;
    let address = attributes.address(NDA_DST)?;
    let state = u16::from_ne_bytes(*header[8..].first_chunk()?);
    let flags = header[10];
    if header[0] != family(address) || flags & NTF_PROXY != 0 {
        return None;
    }
    let valid = message.kind != RTM_DELNEIGH && state & NUD_VALID != 0;
    let mac = attributes
        .bytes(NDA_LLADDR)
        .and_then(|mac| mac.try_into().ok());
    Some(Entry {
        interface: u32::from_ne_bytes(*header[4..].first_chunk()?),
        address,
        neighbour: mac.filter(|_| valid).map(|mac| Neighbour {
            mac,
            stale: state & NUD_STALE != 0,
        }),
        configured: state & NUD_FIXED != 0
            || flags & NTF_EXT_LEARNED != 0
            || attributes
                .u32(NDA_FLAGS_EXT)
                .is_some_and(|flags| flags != 0),
    })
}
