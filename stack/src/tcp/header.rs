//! Writes a TCP segment to the wire.

use super::options::TcpOptions;
use super::segment::{
    Flags, HEADER, MIN_MSS, Offer, TIMESTAMPS_LENGTH, TIMESTAMPS_PREFIX, Timestamps, option,
};
use super::seq::{Block, Seq};
use crate::config::Config;
use crate::flow::Flow;
use crate::ip;
use crate::ring::{self, Pieces};
use crate::wire::{Busy, Path, Route, Wire};

/// The fields that differ from one segment of a connection to the next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) seq: Seq,
    pub(super) ack: Seq,
    pub(super) flags: Flags,
    pub(super) window: u16,
    pub(super) timestamps: Option<Timestamps>,
}

impl Header {
    #[inline]
    fn len(&self, options: &[u8]) -> usize {
        HEADER + self.timestamps.map_or(0, |_| TIMESTAMPS_LENGTH) + options.len()
    }

    #[inline(always)]
    pub(super) fn write(&self, ports: [u16; 2], options: &[u8], segment: &mut [u8]) {
        let words = (self.len(options) / 4) as u8;
        let (fixed, mut rest) = segment.split_at_mut(HEADER);
        fixed[..2].copy_from_slice(&ports[0].to_be_bytes());
        fixed[2..4].copy_from_slice(&ports[1].to_be_bytes());
        fixed[4..8].copy_from_slice(&self.seq.0.to_be_bytes());
        fixed[8..12].copy_from_slice(&self.ack.0.to_be_bytes());
        fixed[12..14].copy_from_slice(&[words << 4, self.flags.bits()]);
        fixed[14..16].copy_from_slice(&self.window.to_be_bytes());
        fixed[16..].fill(0);
        if let Some(Timestamps { value, echo }) = self.timestamps {
            let option;
            (option, rest) = rest.split_at_mut(TIMESTAMPS_LENGTH);
            option[..4].copy_from_slice(&TIMESTAMPS_PREFIX);
            option[4..8].copy_from_slice(&value.to_be_bytes());
            option[8..].copy_from_slice(&echo.to_be_bytes());
        }
        if !options.is_empty() {
            rest[..options.len()].copy_from_slice(options);
        }
    }
}

/// The options that follow the timestamps, padded to whole words.
#[derive(Default)]
pub(super) struct OptionBytes {
    bytes: [u8; 28],
    length: usize,
}

impl OptionBytes {
    /// How many SACK blocks fit beside the timestamps.
    pub(super) const MAX_BLOCKS: usize = 3;

    /// All the options of a SYN, in Linux's order.
    pub(super) fn of_syn(offer: &Offer, timestamps: Option<Timestamps>) -> Self {
        let mut options = Self::default();
        options.push(&[option::MSS, 4]);
        options.push(&offer.mss.to_be_bytes());
        if offer.sack != timestamps.is_some() {
            options.push(&[option::NOP; 2]);
        }
        if offer.sack {
            options.push(&[option::SACK_PERMITTED, 2]);
        }
        if let Some(Timestamps { value, echo }) = timestamps {
            options.push(&[option::TIMESTAMPS, 10]);
            options.push([value, echo].map(u32::to_be_bytes).as_flattened());
        }
        if let Some(shift) = offer.window_shift {
            options.push(&[option::NOP, option::WINDOW_SCALE, 3, shift]);
        }
        options
    }

    pub(super) fn of_sack(blocks: impl Iterator<Item = Block>) -> Self {
        let mut options = Self::default();
        for block in blocks.take(Self::MAX_BLOCKS) {
            if options.length == 0 {
                options.push(&[option::NOP, option::NOP, option::SACK, 2]);
            }
            options.push(&block.start.0.to_be_bytes());
            options.push(&block.end.0.to_be_bytes());
            options.bytes[3] += 8;
        }
        options
    }

    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    pub(super) fn as_slice(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// The fields that all segments of a connection share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub(super) route: Route,
    ports: [u16; 2],
    ttl: u8,
    /// The wire's hint at the time when a path was found on which `send_prepared` works, or 0.
    prepared_for: u64,
    has_checksum_offload: bool,
}

impl Envelope {
    /// `scope` is the interface on which a link-local peer is found.
    pub(super) fn new(flow: &Flow, scope: u32, options: &TcpOptions, config: &Config) -> Self {
        const ECN: u8 = 0b11;
        let (tos, ttl) = match flow.remote.is_ipv4() {
            true => (options.tos, options.ttl.unwrap_or(config.ttl)),
            false => (
                options.traffic_class,
                options.hop_limit.unwrap_or(config.hop_limit),
            ),
        };
        let scope = (ip::is_scoped(&flow.remote) && scope != 0).then_some(scope);
        Self {
            route: Route {
                source: flow.local,
                destination: flow.remote,
                interface: options.interface.or(scope),
                tos: tos & !ECN,
                ports: Some(crate::Ports::Tcp([flow.local_port, flow.remote_port])),
                hint: 0,
            },
            ports: [flow.local_port, flow.remote_port],
            ttl,
            prepared_for: 0,
            has_checksum_offload: false,
        }
    }

    /// Takes the wire's latest answer. A connection whose own `mtu` is less has to keep asking, since
    /// that may expire.
    #[inline]
    pub(super) fn prepare(&mut self, path: Path, mtu: usize) {
        self.prepared_for = if mtu == path.mtu { self.route.hint } else { 0 };
        self.has_checksum_offload = path.checksum_offload;
    }

    pub(super) fn forget_path(&mut self) {
        (self.route.hint, self.prepared_for) = (0, 0);
    }

    #[inline(always)]
    pub(super) fn is_prepared(&self) -> bool {
        self.prepared_for != 0 && self.prepared_for == self.route.hint
    }

    /// Sends and flushes a segment with `data`, unless the path that was prepared no longer holds.
    #[inline(always)]
    pub(super) fn send_prepared(
        &self,
        wire: &mut impl Wire,
        header: Header,
        data: Pieces<'_>,
    ) -> bool {
        let path = Path {
            mtu: 0,
            checksum_offload: self.has_checksum_offload,
        };
        let ip = ip::Header::new(&self.route, path, ip::TCP, self.ttl);
        let length = ip.len() + header.len(&[]) + data[0].len() + data[1].len();
        wire.send_prepared(
            &self.route,
            length,
            #[inline(always)]
            |packet| {
                write(&ip, (header, self.ports), &[], data, packet);
            },
        )
    }

    pub(super) fn ttl(&self) -> u8 {
        self.ttl
    }

    pub(super) fn flow(&self) -> Flow {
        Flow {
            local_port: self.ports[0],
            remote_port: self.ports[1],
            local: self.route.source,
            remote: self.route.destination,
        }
    }

    /// The most payload and options that a packet of `mtu` bytes holds.
    pub(super) fn mss(&self, mtu: usize) -> u16 {
        let headers = ip::header_length(&self.route.destination) + HEADER;
        mtu.min(ip::MAX_PACKET)
            .saturating_sub(headers)
            .max(MIN_MSS as usize) as u16
    }

    pub(super) fn send_syn(
        &mut self,
        wire: &mut impl Wire,
        path: Path,
        mut header: Header,
        offer: &Offer,
    ) -> Result<(), Busy> {
        let options = OptionBytes::of_syn(offer, header.timestamps.take());
        self.send_bare(wire, path, header, options.as_slice())
    }

    /// Sends a segment without data.
    pub(super) fn send_bare(
        &mut self,
        wire: &mut impl Wire,
        path: Path,
        header: Header,
        options: &[u8],
    ) -> Result<(), Busy> {
        self.send(wire, path, header, options, [&[], &[]])
    }

    /// Sends a segment with `data`.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        wire: &mut impl Wire,
        path: Path,
        header: Header,
        options: &[u8],
        data: Pieces<'_>,
    ) -> Result<(), Busy> {
        let ip = ip::Header::new(&self.route, path, ip::TCP, self.ttl);
        let ports = self.ports;
        let length = ip.len() + header.len(options) + data[0].len() + data[1].len();
        wire.send(&mut self.route, length, |packet| {
            write(&ip, (header, ports), options, data, packet);
        })
    }
}

#[inline(always)]
fn write(
    ip: &ip::Header,
    (header, ports): (Header, [u16; 2]),
    options: &[u8],
    data: Pieces<'_>,
    packet: &mut [u8],
) {
    ip.write(packet);
    let segment = &mut packet[ip.len()..];
    header.write(ports, options, segment);
    ring::copy(data, &mut segment[header.len(options)..]);
    if let Some(checksum) = ip.checksum(segment) {
        segment[16..18].copy_from_slice(&checksum);
    }
}
