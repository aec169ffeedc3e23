//! Ancillary data, laid out and cut short as Linux does it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{IP_PKTINFO, IPV6_PKTINFO, SOL_IP, SOL_IPV6, c_int};

/// A `cmsghdr`: the length, the level and the type.
const HEADER: usize = 16;
const ALIGNMENT: usize = 8;

/// The local end of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacketInfo {
    pub address: IpAddr,
    pub interface: u32,
}

impl PacketInfo {
    pub fn from_ipv4(data: &[u8]) -> Option<Self> {
        let data: &[u8; 12] = data.try_into().ok()?;
        Some(Self {
            address: Ipv4Addr::from(*data[4..].first_chunk::<4>()?).into(),
            interface: u32::from_ne_bytes(*data.first_chunk()?),
        })
    }

    /// Finds it among what the kernel has given with a packet. Its address is the destination.
    pub fn received(control: &[u8]) -> Option<Self> {
        read(control).flatten().find_map(|item| match item {
            (SOL_IP, IP_PKTINFO, data) => Some(Self {
                address: Ipv4Addr::from(*data.last_chunk::<4>()?).into(),
                ..Self::from_ipv4(data)?
            }),
            (SOL_IPV6, IPV6_PKTINFO, data) => Self::from_ipv6(data),
            _ => None,
        })
    }

    pub fn from_ipv6(data: &[u8]) -> Option<Self> {
        Some(Self {
            address: Ipv6Addr::from(*data.first_chunk::<16>()?).to_canonical(),
            interface: u32::from_ne_bytes(*data[16..].first_chunk()?),
        })
    }
}

/// The descriptors in a message's `SCM_RIGHTS`.
pub fn passed(control: &[u8]) -> impl Iterator<Item = c_int> {
    let items = read(control).flatten();
    let lists =
        items.filter(|&(level, kind, _)| (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS));
    (lists.flat_map(|(_, _, data)| data.as_chunks().0)).map(|&fd| c_int::from_ne_bytes(fd))
}

pub struct Writer<'a> {
    room: &'a mut [u8],
    used: usize,
    truncated: bool,
}

impl<'a> Writer<'a> {
    pub fn new(room: &'a mut [u8]) -> Self {
        Self {
            room,
            used: 0,
            truncated: false,
        }
    }

    pub fn put(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let room = &mut self.room[self.used..];
        let length = (HEADER + data.len()).min(room.len());
        self.truncated |= length < HEADER + data.len();
        if length >= HEADER {
            room[..8].copy_from_slice(&length.to_ne_bytes());
            room[8..12].copy_from_slice(&level.to_ne_bytes());
            room[12..HEADER].copy_from_slice(&kind.to_ne_bytes());
            room[HEADER..length].copy_from_slice(&data[..length - HEADER]);
            self.used += length.next_multiple_of(ALIGNMENT).min(room.len());
        }
    }

    pub fn packet_info(&mut self, info: PacketInfo) {
        self.packet_info_from(info, None);
    }

    /// IPv4's also has a `local` address to answer from, where that is another.
    pub fn packet_info_from(&mut self, info: PacketInfo, local: Option<Ipv4Addr>) {
        let interface = info.interface.to_ne_bytes();
        match info.address {
            IpAddr::V4(address) => {
                let data = [
                    interface,
                    local.unwrap_or(address).octets(),
                    address.octets(),
                ];
                self.put(SOL_IP, IP_PKTINFO, data.as_flattened());
            }
            IpAddr::V6(address) => {
                let mut data = [0; 20];
                data[..16].copy_from_slice(&address.octets());
                data[16..].copy_from_slice(&interface);
                self.put(SOL_IPV6, IPV6_PKTINFO, &data);
            }
        }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn is_truncated(&self) -> bool {
        self.truncated
    }
}

/// The level, type and data of each message, or `None` for one that Linux refuses.
pub fn read(mut rest: &[u8]) -> impl Iterator<Item = Option<(c_int, c_int, &[u8])>> {
    std::iter::from_fn(move || {
        let header: &[u8; HEADER] = rest.first_chunk()?;
        let length = usize::from_ne_bytes(*header.first_chunk()?);
        let level = c_int::from_ne_bytes(*header[8..].first_chunk()?);
        let kind = c_int::from_ne_bytes(*header.last_chunk()?);
        let data = rest.get(HEADER..length);
        let next = data.and_then(|_| rest.get(length.next_multiple_of(ALIGNMENT)..));
        rest = next.unwrap_or_default();
        Some(data.map(|data| (level, kind, data)))
    })
}

/// Shows `change` the level, type and data of each message.
pub fn edit(mut rest: &mut [u8], mut change: impl FnMut(c_int, c_int, &mut [u8])) {
    loop {
        let Some(Some((level, kind, data))) = read(rest).next() else {
            return;
        };
        let end = HEADER + data.len();
        change(level, kind, &mut rest[HEADER..end]);
        rest = (rest.get_mut(end.next_multiple_of(ALIGNMENT)..)).unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_does_not_fit_is_cut_and_flagged() {
        let mut room = [0; 42];
        let mut writer = Writer::new(&mut room);
        writer.put(1, 2, &[7]);
        assert_eq!((writer.used(), writer.is_truncated()), (24, false));
        writer.put(3, 4, &[8, 9, 10, 11]);
        assert_eq!((writer.used(), writer.is_truncated()), (42, true));
        let messages: Vec<_> = read(&room).collect();
        assert_eq!(
            messages,
            [Some((1, 2, &[7][..])), Some((3, 4, &[8, 9][..]))]
        );
    }

    #[test]
    fn a_length_outside_the_buffer_ends_the_reading() {
        for length in [0_usize, 15, 33, usize::MAX] {
            let mut bytes = [0; 32];
            bytes[..8].copy_from_slice(&length.to_ne_bytes());
            assert_eq!(read(&bytes).collect::<Vec<_>>(), [None]);
        }
    }
}
