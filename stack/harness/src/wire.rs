//! A wire that keeps what it is given.

use super::packet;
use sidewire_stack::{Busy, Cut, Path, Route, Wire};

pub struct Capture {
    pub path: Path,
    /// How many more packets it takes before it is busy.
    pub room: usize,
    /// It drops packets without having them written, as when there is no route.
    pub is_down: bool,
    pub packets: Vec<Vec<u8>>,
    pub last_route: Option<Route>,
    /// What it notes in each route, unless it is 0. A prepared packet must have this note.
    pub hint: u64,
    pub longest_burst: usize,
    /// How many of the packets each burst became.
    pub bursts: Vec<usize>,
}

impl Capture {
    pub fn new() -> Self {
        Self {
            path: Path {
                mtu: 1500,
                checksum_offload: false,
            },
            room: usize::MAX,
            is_down: false,
            packets: Vec::new(),
            last_route: None,
            hint: 0,
            longest_burst: 0,
            bursts: Vec::new(),
        }
    }
}

impl Wire for Capture {
    fn send_prepared(
        &mut self,
        route: &Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> bool {
        route.hint == self.hint && self.send(&mut { *route }, length, write).is_ok()
    }

    fn path(&mut self, route: &mut Route) -> Path {
        if self.hint != 0 {
            route.hint = self.hint;
        }
        self.path
    }

    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        assert!(length <= self.path.mtu, "{length} bytes exceed the MTU");
        self.room = self.room.checked_sub(1).ok_or(Busy)?;
        if self.is_down {
            return Ok(());
        }
        // A driver's frames hold whatever was sent before.
        let mut packet = vec![0xa5; length];
        write(&mut packet);
        self.packets.push(packet);
        self.last_route = Some(*route);
        Ok(())
    }

    fn longest_burst(&mut self, _: &mut Route) -> usize {
        self.longest_burst
    }

    fn send_burst(
        &mut self,
        _: &mut Route,
        length: usize,
        cut: Cut,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        assert!(length <= self.longest_burst && cut.headers + cut.segment <= self.path.mtu);
        self.room = self.room.checked_sub(1).ok_or(Busy)?;
        if !self.is_down {
            let mut burst = vec![0xa5; length];
            write(&mut burst);
            let count = (length - cut.headers).div_ceil(cut.segment);
            let packets = (0..count).map(|index| piece(&burst, cut, index));
            self.packets.extend(packets);
            self.bursts.push(count);
        }
        Ok(())
    }
}

/// A packet of a burst, as a NIC makes it.
fn piece(burst: &[u8], cut: Cut, index: usize) -> Vec<u8> {
    const PUSH: u8 = 0x08;
    let (headers, payload) = burst.split_at(cut.headers);
    let rest = &payload[index * cut.segment..];
    let mut packet = [headers, &rest[..cut.segment.min(rest.len())]].concat();
    let (tcp, field, length) = match packet[0] >> 4 {
        4 => (20, 2, packet.len()),
        _ => (40, 4, packet.len() - 40),
    };
    packet[field..][..2].copy_from_slice(&(length as u16).to_be_bytes());
    let seq = packet[tcp + 4..].first_chunk_mut().unwrap();
    let offset = (index * cut.segment) as u32;
    *seq = u32::from_be_bytes(*seq).wrapping_add(offset).to_be_bytes();
    if rest.len() > cut.segment {
        packet[tcp + 13] &= !PUSH;
    }
    packet::seal(&mut packet);
    packet
}
