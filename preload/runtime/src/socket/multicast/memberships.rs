//! Asking the kernel what a socket has joined. It has checked each request, chosen the interface
//! and merged the source lists, so none of that is done again here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::RawFd;

use libc::{MCAST_JOIN_GROUP, MCAST_MSFILTER, SOL_IP, SOL_IPV6, c_int};
use sidewire_stack::{Channel, Sources};
use sidewire_sys::address::{self, Family, Name};
use sidewire_sys::kernel;

/// The offsets in a `struct group_filter`. The other `MCAST_*` requests start as it does.
const GROUP: usize = 8;
const MODE: usize = GROUP + ADDRESS;
const COUNT: usize = MODE + 4;
const SOURCES: usize = COUNT + 4;
const ADDRESS: usize = size_of::<libc::sockaddr_storage>();

/// The group whose membership an option changes.
pub(super) fn group_named(level: c_int, name: c_int, value: &[u8]) -> Option<IpAddr> {
    match (level, name) {
        (SOL_IP, libc::IP_ADD_MEMBERSHIP..=libc::IP_MSFILTER) => {
            Some(Ipv4Addr::from(*value.first_chunk::<4>()?).into())
        }
        (SOL_IPV6, libc::IPV6_ADD_MEMBERSHIP | libc::IPV6_DROP_MEMBERSHIP) => {
            Some(Ipv6Addr::from(*value.first_chunk::<16>()?).into())
        }
        (_, MCAST_JOIN_GROUP..=MCAST_MSFILTER) => Some(address::parse(value.get(GROUP..)?)?.ip()),
        _ => None,
    }
}

/// `None` unless the socket has joined the channel.
pub(super) fn sources(fd: RawFd, channel: Channel) -> Option<Sources> {
    let mut answer = ask(fd, channel, 0)?;
    if let count @ 1.. = word(&answer, COUNT)? {
        answer = ask(fd, channel, count)?;
    }
    let listed = answer[SOURCES..].chunks(ADDRESS).filter_map(address::parse);
    let listed = listed.map(|source| source.ip()).collect();
    Some(match word(&answer, MODE)? as c_int {
        libc::MCAST_INCLUDE => Sources::Only(listed),
        _ => Sources::Except(listed),
    })
}

/// The answer counts every source, and lists as many as there is `room` for.
fn ask(fd: RawFd, Channel { interface, group }: Channel, room: u32) -> Option<Vec<u8>> {
    let mut filter = vec![0; SOURCES + room as usize * ADDRESS];
    let name = Name::new(Family::of(group), (group, 0).into());
    filter[..4].copy_from_slice(&interface.to_ne_bytes());
    filter[GROUP..][..name.as_bytes().len()].copy_from_slice(name.as_bytes());
    filter[COUNT..SOURCES].copy_from_slice(&room.to_ne_bytes());
    let level = if group.is_ipv4() { SOL_IP } else { SOL_IPV6 };
    kernel::option(fd, level, MCAST_MSFILTER, &mut filter).ok()?;
    Some(filter)
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
