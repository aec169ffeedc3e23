//! What the adapter makes of a frame: its headers, its checksums, and the frames of a long one.

use internet_checksum::{Checksum, checksum};

use crate::bytes::Fields;

pub(crate) const IPV4: u16 = 0x0800;
pub(crate) const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
const FIN_AND_PUSH: u8 = 0x09;
const CONGESTION_WINDOW_REDUCED: u8 = 0x80;

/// Where the headers of an IP frame lie.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) ether_type: u16,
    pub(crate) network: usize,
    pub(crate) protocol: u8,
    /// Of whole TCP and UDP packets only.
    pub(crate) transport: Option<usize>,
    pub(crate) end: usize,
}

/// The type after any VLAN tag, and where its header starts.
pub(crate) fn ether_type(frame: &[u8]) -> (u16, usize) {
    match frame.be16(12) {
        VLAN => (frame.be16(16), 18),
        plain => (plain, 14),
    }
}

impl Layout {
    pub(crate) fn of(frame: &[u8]) -> Option<Self> {
        let (ether_type, network) = ether_type(frame);
        let ip = frame.get(network..)?;
        let (header, length, protocol, is_whole) = match (ether_type, ip.u8(0)) {
            (IPV4, first @ 0x45..=0x4f) => {
                let header = usize::from(first & 15) * 4;
                (
                    header,
                    ip.be16(2).into(),
                    ip.u8(9),
                    ip.be16(6) & 0x3fff == 0,
                )
            }
            (IPV6, 0x60..=0x6f) => (40, 40 + usize::from(ip.be16(4)), ip.u8(6), true),
            _ => return None,
        };
        let has_ports = match protocol {
            TCP => ip.len() >= header + 20,
            UDP => ip.len() >= header + 8,
            _ => false,
        };
        (ip.len() >= header).then_some(Self {
            ether_type,
            network,
            protocol,
            transport: (is_whole && has_ports).then_some(network + header),
            end: network + length,
        })
    }

    /// The source address and the destination, side by side.
    pub(crate) fn addresses<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        match self.ether_type {
            IPV4 => &frame[self.network + 12..self.network + 20],
            _ => &frame[self.network + 8..self.network + 40],
        }
    }

    fn network_sum(&self, frame: &[u8]) -> [u8; 2] {
        let length = usize::from(frame[self.network] & 15) * 4;
        checksum(&frame[self.network..self.network + length])
    }

    fn transport_sum(&self, frame: &[u8]) -> Option<[u8; 2]> {
        let segment = frame.get(self.transport?..self.end)?;
        let mut sum = Checksum::new();
        sum.add_bytes(self.addresses(frame));
        sum.add_bytes(&[0, self.protocol]);
        sum.add_bytes(&(segment.len() as u16).to_be_bytes());
        sum.add_bytes(segment);
        Some(sum.checksum())
    }

    fn transport_sum_field(&self) -> Option<usize> {
        Some(self.transport? + if self.protocol == TCP { 16 } else { 6 })
    }

    pub(crate) fn has_good_network_sum(&self, frame: &[u8]) -> bool {
        self.ether_type == IPV6 || self.network_sum(frame) == [0; 2]
    }

    pub(crate) fn has_good_transport_sum(&self, frame: &[u8]) -> bool {
        let is_absent = |field| self.protocol == UDP && frame.u16(field) == 0;
        self.transport_sum(frame) == Some([0; 2])
            || self.transport_sum_field().is_some_and(is_absent)
    }
}

/// Fills in those that are asked for, whatever their fields hold.
pub(crate) fn fill_checksums(frame: &mut [u8], network: bool, transport: bool) {
    let Some(layout) = Layout::of(frame) else {
        return;
    };
    if network && layout.ether_type == IPV4 {
        frame.put(layout.network + 10, [0; 2]);
        frame.put(layout.network + 10, layout.network_sum(frame));
    }
    if let Some(field) = layout.transport_sum_field().filter(|_| transport) {
        frame.put(field, [0; 2]);
        match layout.transport_sum(frame) {
            Some([0, 0]) if layout.protocol == UDP => frame.put(field, [0xff; 2]),
            sum => frame.put(field, sum.unwrap_or_default()),
        }
    }
}

/// The frames of a TCP burst, or `None` unless `headers` ends just where TCP's does.
pub(crate) fn cut(headers: &[u8], payload: &[u8], segment: usize) -> Option<Vec<Vec<u8>>> {
    let layout = Layout::of(headers).filter(|it| it.protocol == TCP && segment > 0)?;
    let (ip, tcp) = (layout.network, layout.transport?);
    if tcp + usize::from(headers.u8(tcp + 12) >> 4) * 4 != headers.len() {
        return None;
    }
    let frame = |(index, piece): (usize, &[u8])| {
        let mut frame = [headers, piece].concat();
        let length = (frame.len() - ip) as u16;
        if layout.ether_type == IPV4 {
            let identification = headers.be16(ip + 4).wrapping_add(index as u16);
            frame.put(ip + 2, length.to_be_bytes());
            frame.put(ip + 4, identification.to_be_bytes());
        } else {
            frame.put(ip + 4, (length - 40).to_be_bytes());
        }
        let sequence = headers.be32(tcp + 4).wrapping_add((index * segment) as u32);
        frame.put(tcp + 4, sequence.to_be_bytes());
        if index > 0 {
            frame[tcp + 13] &= !CONGESTION_WINDOW_REDUCED;
        }
        if (index + 1) * segment < payload.len() {
            frame[tcp + 13] &= !FIN_AND_PUSH;
        }
        frame
    };
    Some(payload.chunks(segment).enumerate().map(frame).collect())
}
