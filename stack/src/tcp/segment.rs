//! Reads a TCP segment.

use super::seq::{Block, Seq};
use crate::config::Config;
use crate::counters::DropReason;
use crate::flow::Flow;
use crate::ip::{self, Packet};
use crate::predict::{field, number};
use smoltcp::wire::TcpPacket;

pub(super) const HEADER: usize = 20;
/// The least that `net.ipv4.tcp_min_snd_mss` can be.
pub(super) const MIN_MSS: u16 = 48;
pub(super) const MAX_WINDOW_SHIFT: u8 = 14;

/// The kinds of option.
pub(super) mod option {
    pub(crate) const END: u8 = 0;
    pub(crate) const NOP: u8 = 1;
    pub(crate) const MSS: u8 = 2;
    pub(crate) const WINDOW_SCALE: u8 = 3;
    pub(crate) const SACK_PERMITTED: u8 = 4;
    pub(crate) const SACK: u8 = 5;
    pub(crate) const TIMESTAMPS: u8 = 8;
}

/// How nearly every stack starts its options (RFC 7323, appendix A).
pub(super) const TIMESTAMPS_PREFIX: [u8; 4] = [option::NOP, option::NOP, option::TIMESTAMPS, 10];
pub(super) const TIMESTAMPS_LENGTH: usize = 12;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Flags: u8 {
        const FIN = 0x01;
        const SYN = 0x02;
        const RST = 0x04;
        const PSH = 0x08;
        const ACK = 0x10;
        const URG = 0x20;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timestamps {
    pub(crate) value: u32,
    pub(crate) echo: u32,
}

impl Timestamps {
    #[inline]
    fn from_bytes(bytes: [u8; 8]) -> Self {
        let both = u64::from_be_bytes(bytes);
        Self {
            value: (both >> 32) as u32,
            echo: both as u32,
        }
    }
}

/// What a SYN offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) mss: u16,
    pub(crate) window_shift: Option<u8>,
    pub(crate) sack: bool,
    /// The SYN's timestamp.
    pub(crate) timestamp: Option<u32>,
}

impl Offer {
    /// The part of the peer's offer that the host's settings let us take up.
    pub(crate) fn within(self, config: &Config) -> Self {
        Self {
            mss: self.mss,
            window_shift: self.window_shift.filter(|_| config.window_scaling),
            sack: self.sack && config.sack,
            timestamp: self.timestamp.filter(|_| config.timestamps),
        }
    }
}

pub(crate) struct Segment<'a> {
    pub(crate) flow: Flow,
    pub(crate) seq: Seq,
    pub(crate) ack: Seq,
    pub(crate) flags: Flags,
    pub(crate) window: u16,
    /// As on the wire, since it is seldom read.
    urgent_pointer: [u8; 2],
    pub(crate) timestamps: Option<Timestamps>,
    /// The options, less the timestamps if they came first.
    options: &'a [u8],
    pub(crate) payload: &'a [u8],
}

impl<'a> Segment<'a> {
    #[inline(always)]
    pub(crate) fn parse(packet: &Packet<'a>, verified: bool) -> Result<Self, DropReason> {
        let bytes = packet.payload;
        let fixed = bytes.first_chunk::<HEADER>();
        let header = TcpPacket::new_unchecked(fixed.ok_or(DropReason::Malformed)?);
        let length = usize::from(header.header_len());
        let options = bytes.get(HEADER..length).ok_or(DropReason::Malformed)?;
        if !verified && !packet.is_intact(bytes) {
            return Err(DropReason::Checksum);
        }
        if ip::is_group(&packet.destination) {
            return Err(DropReason::ImpossibleAddress);
        }
        let (timestamps, options) = split_timestamps(options);
        Ok(Self {
            flow: Flow {
                local_port: header.dst_port(),
                remote_port: header.src_port(),
                local: packet.destination,
                remote: packet.source,
            },
            seq: Seq(header.seq_number().0 as u32),
            ack: Seq(header.ack_number().0 as u32),
            flags: Flags::from_bits_truncate(bytes[13]),
            window: header.window_len(),
            urgent_pointer: [bytes[18], bytes[19]],
            timestamps,
            options,
            payload: &bytes[length..],
        })
    }

    /// From an IPv4 packet without options. `None` unless it has data, no flag but ACK and
    /// PSH, and no option but timestamps in their usual form. Its checksum is not looked at.
    #[inline(always)]
    pub(crate) fn parse_plain(packet: &'a [u8]) -> Option<Self> {
        const BARE: usize = ip::V4_HEADER + HEADER;
        const STAMPED: usize = BARE + TIMESTAMPS_LENGTH;
        let fixed = packet.first_chunk::<BARE>()?;
        let word = |offset| u32::from_be_bytes(field(fixed, ip::V4_HEADER + offset));
        let kind =
            |length: usize| ((length - ip::V4_HEADER) << 10) | usize::from(Flags::ACK.bits());
        let (timestamps, start) =
            match number(fixed, ip::V4_HEADER + 12) & !usize::from(Flags::PSH.bits()) {
                found if found == kind(STAMPED) => {
                    let all = packet.first_chunk::<STAMPED>()?;
                    (field(all, BARE) == TIMESTAMPS_PREFIX).then_some(())?;
                    (Some(Timestamps::from_bytes(field(all, BARE + 4))), STAMPED)
                }
                found if found == kind(BARE) => (None, BARE),
                _ => return None,
            };
        let payload = packet
            .get(start..number(fixed, 2))
            .filter(|it| !it.is_empty())?;
        Some(Self {
            flow: Flow {
                local_port: word(0) as u16,
                remote_port: (word(0) >> 16) as u16,
                local: field::<4, _>(fixed, 16).into(),
                remote: field::<4, _>(fixed, 12).into(),
            },
            seq: Seq(word(4)),
            ack: Seq(word(8)),
            flags: Flags::ACK,
            window: word(12) as u16,
            urgent_pointer: [0; 2],
            timestamps,
            options: &[],
            payload,
        })
    }

    #[inline]
    pub(crate) fn has(&self, flags: Flags) -> bool {
        self.flags.intersects(flags)
    }

    /// Whether this asks for a new connection.
    pub(crate) fn is_opening(&self) -> bool {
        self.flags - Flags::PSH - Flags::URG == Flags::SYN
    }

    /// The sequence number of the urgent byte, which is the one before where the pointer points.
    pub(crate) fn urgent_mark(&self) -> Option<Seq> {
        let offset = u16::from_be_bytes(self.urgent_pointer).saturating_sub(1);
        self.has(Flags::URG).then(|| self.seq + usize::from(offset))
    }

    /// The sequence number after this segment's data and flags.
    #[inline]
    pub(crate) fn end(&self) -> Seq {
        let flags = usize::from(self.has(Flags::SYN)) + usize::from(self.has(Flags::FIN));
        self.seq + self.payload.len() + flags
    }

    pub(crate) fn offer(&self) -> Offer {
        let mut offer = Offer {
            // RFC 9293, section 3.7.1
            mss: if self.flow.remote.is_ipv4() {
                536
            } else {
                1220
            },
            window_shift: None,
            sack: false,
            timestamp: self.timestamps.map(|timestamps| timestamps.value),
        };
        for option in Options(self.options) {
            match option {
                (option::MSS, &[high, low]) if [high, low] != [0, 0] => {
                    offer.mss = u16::from_be_bytes([high, low]).max(MIN_MSS);
                }
                (option::WINDOW_SCALE, &[shift]) => {
                    offer.window_shift = Some(shift.min(MAX_WINDOW_SHIFT));
                }
                (option::SACK_PERMITTED, []) => offer.sack = true,
                _ => {}
            }
        }
        offer
    }

    #[inline]
    pub(crate) fn sack_blocks(&self) -> SackBlocks<'a> {
        match self.options {
            [] => SackBlocks(&[]),
            options => SackBlocks::find(options),
        }
    }
}

#[inline(always)]
fn split_timestamps(options: &[u8]) -> (Option<Timestamps>, &[u8]) {
    match options.split_first_chunk::<TIMESTAMPS_LENGTH>() {
        Some((option @ &[_, _, _, _, values @ ..], rest))
            if option.starts_with(&TIMESTAMPS_PREFIX) =>
        {
            (Some(Timestamps::from_bytes(values)), rest)
        }
        Some(_) => (find_timestamps(options), options),
        None => (None, options),
    }
}

fn find_timestamps(options: &[u8]) -> Option<Timestamps> {
    let (_, values) = Options(options).find(|(kind, _)| *kind == option::TIMESTAMPS)?;
    values.try_into().ok().map(Timestamps::from_bytes)
}

/// The blocks of a SACK option, in the peer's order.
#[derive(Clone, Copy)]
pub(crate) struct SackBlocks<'a>(&'a [[u8; 8]]);

impl<'a> SackBlocks<'a> {
    pub(super) fn find(options: &'a [u8]) -> Self {
        let sack = Options(options).find(|(kind, _)| *kind == option::SACK);
        Self(sack.map_or(&[], |(_, blocks)| blocks.as_chunks().0))
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Block> {
        self.0.iter().map(|bytes| {
            let both = u64::from_be_bytes(*bytes);
            Block {
                start: Seq((both >> 32) as u32),
                end: Seq(both as u32),
            }
        })
    }
}

/// Each option's kind and value. As on Linux, a broken option ends the list but spares the segment.
struct Options<'a>(&'a [u8]);

impl<'a> Iterator for Options<'a> {
    type Item = (u8, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match *self.0 {
                [option::NOP, ref rest @ ..] => self.0 = rest,
                [kind, length, ..] if kind != option::END => {
                    let value = self.0.get(2..length.into())?;
                    self.0 = &self.0[length.into()..];
                    return Some((kind, value));
                }
                _ => return None,
            }
        }
    }
}
