//! The work that the kernel leaves to a NIC, as a virtio header describes it:
//! finishing checksums, and cutting a long packet into frames.

use super::{Arrival, checksum};
use crate::headers::{ETHERNET_HEADER, Family, Headers, SHORTEST_FRAME, TCP, UDP, read_u16, write};

/// The size of `struct virtio_net_hdr`, whose numbers are in the host's byte order here.
pub(super) const VIRTIO_HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const GSO_NONE: u8 = 0;
const GSO_TCP_V4: u8 = 1;
const GSO_TCP_V6: u8 = 4;

const UDP_HEADER: usize = 8;
const TCP_FIN_AND_PSH: u8 = 0x09;
const TCP_CWR: u8 = 0x80;

/// Fills `packet` with a virtio header and `frame`. The transport checksum is
/// left to the kernel, which leaves it to the interface where it can.
#[inline]
pub(super) fn wrap(packet: &mut [u8], frame: &[u8], fill_checksums: bool) {
    let (header, copy) = packet.split_at_mut(VIRTIO_HEADER);
    header.fill(0);
    copy.copy_from_slice(frame);
    if fill_checksums {
        request_checksums(header, copy);
    }
}

#[inline]
fn request_checksums(header: &mut [u8], frame: &mut [u8]) -> Option<()> {
    let headers = Headers::parse(frame)?;
    checksum::fill_ipv4(frame, &headers)?;
    // The kernel would sum the padding too.
    if frame.get(headers.end..)?.iter().any(|&byte| byte != 0) {
        return checksum::fill_transport(frame, &headers);
    }
    request_transport_checksum(header, frame, &headers)
}

/// Fills `head` with a virtio header and the `headers` of a TCP packet that has `payload` bytes
/// more, to be cut into pieces of `segment` bytes.
pub(super) fn wrap_burst(
    head: &mut [u8],
    headers: &[u8],
    payload: usize,
    segment: u16,
) -> Option<()> {
    let (header, copy) = head.split_at_mut(VIRTIO_HEADER);
    copy.copy_from_slice(headers);
    let found = Headers::parse(copy)
        .filter(|found| found.protocol == TCP && found.end == headers.len() + payload)?;
    checksum::fill_ipv4(copy, &found)?;
    header[1] = match found.family {
        Family::V4 => GSO_TCP_V4,
        Family::V6 => GSO_TCP_V6,
    };
    write(header, 2, &(headers.len() as u16).to_ne_bytes())?;
    write(header, 4, &segment.to_ne_bytes())?;
    request_transport_checksum(header, copy, &found)
}

#[inline]
fn request_transport_checksum(
    header: &mut [u8],
    frame: &mut [u8],
    headers: &Headers,
) -> Option<()> {
    checksum::seed_transport(frame, headers)?;
    write(header, 0, &[NEEDS_CHECKSUM])?;
    write(header, 6, &(headers.transport as u16).to_ne_bytes())?;
    write(
        header,
        8,
        &(checksum::transport_offset(headers)? as u16).to_ne_bytes(),
    )
}

/// What the kernel has received as one packet.
pub(super) struct Packet<'a> {
    frame: &'a [u8],
    /// The payload of each frame, if there are several.
    segment_size: Option<usize>,
    unfinished: bool,
    verified: bool,
}

impl<'a> Packet<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8], verified: bool) -> Option<Self> {
        let (&[flags, kind, _, _, low, high, ..], frame) =
            bytes.split_first_chunk::<VIRTIO_HEADER>()?;
        Some(Self {
            frame,
            segment_size: (kind != GSO_NONE).then(|| u16::from_ne_bytes([low, high]).into()),
            unfinished: flags & NEEDS_CHECKSUM != 0,
            verified,
        })
    }

    /// Writes frame number `index` into `buffer`, and says whether it is the last.
    /// `None` if the packet is malformed.
    #[inline]
    pub(super) fn segment(&self, index: usize, buffer: &mut [u8]) -> Option<(Arrival, bool)> {
        let headers = Headers::parse(self.frame);
        let Some(size) = self.segment_size else {
            let copy = |frame: &mut [u8]| self.copy_whole(frame, headers);
            return Some((deliver(self.frame.len(), buffer, copy)?, true));
        };
        let cut = Cut::new(self.frame, headers?, size, index)?;
        let arrival = deliver(cut.length(), buffer, |frame| cut.copy(frame))?;
        Some((arrival, cut.last))
    }

    #[inline]
    fn copy_whole(&self, frame: &mut [u8], headers: Option<Headers>) -> Option<bool> {
        frame.copy_from_slice(self.frame);
        Some(headers.is_some_and(|headers| {
            let finished = self.unfinished && checksum::fill_transport(frame, &headers).is_some();
            checksum::is_good_ipv4(frame, &headers, finished || self.verified)
        }))
    }
}

/// Has `fill` write a frame of `length` bytes, and pads it as its sender's NIC would have.
#[inline]
fn deliver(
    length: usize,
    buffer: &mut [u8],
    fill: impl FnOnce(&mut [u8]) -> Option<bool>,
) -> Option<Arrival> {
    let mut arrival = Arrival {
        length: length.max(SHORTEST_FRAME),
        good_ipv4: false,
    };
    if let Some(padded) = buffer.get_mut(..arrival.length) {
        let (frame, padding) = padded.split_at_mut(length);
        padding.fill(0);
        arrival.good_ipv4 = fill(frame)?;
    }
    Some(arrival)
}

/// One frame of a longer TCP or UDP packet.
struct Cut<'a> {
    headers: Headers,
    /// Every header, up to the payload.
    head: &'a [u8],
    payload: &'a [u8],
    index: usize,
    offset: usize,
    last: bool,
}

impl<'a> Cut<'a> {
    fn new(packet: &'a [u8], headers: Headers, size: usize, index: usize) -> Option<Self> {
        let transport_header = match headers.protocol {
            TCP => usize::from(packet.get(headers.transport + 12)? >> 4) * 4,
            UDP => UDP_HEADER,
            _ => return None,
        };
        let (head, all) = packet.split_at_checked(headers.transport + transport_header)?;
        let offset = index * size;
        let rest = all.get(offset..).filter(|_| size > 0)?;
        let payload = rest.get(..size).unwrap_or(rest);
        let headers = Headers {
            end: head.len() + payload.len(),
            ..headers
        };
        Some(Self {
            headers,
            head,
            payload,
            index,
            offset,
            last: rest.len() <= size,
        })
    }

    fn length(&self) -> usize {
        self.headers.end
    }

    fn copy(&self, frame: &mut [u8]) -> Option<bool> {
        write(frame, 0, self.head)?;
        write(frame, self.head.len(), self.payload)?;
        self.adjust_network(frame)?;
        self.adjust_transport(frame)?;
        checksum::fill_ipv4(frame, &self.headers)?;
        checksum::fill_transport(frame, &self.headers)?;
        Some(self.headers.family == Family::V4)
    }

    fn adjust_network(&self, frame: &mut [u8]) -> Option<()> {
        match self.headers.family {
            Family::V4 => {
                let identification = read_u16(frame, 18)?.wrapping_add(self.index as u16);
                write(frame, 18, &identification.to_be_bytes())?;
                write(frame, 16, &self.length_from(ETHERNET_HEADER)?)
            }
            Family::V6 => write(frame, 18, &self.length_from(self.headers.transport)?),
        }
    }

    fn adjust_transport(&self, frame: &mut [u8]) -> Option<()> {
        let start = self.headers.transport;
        if self.headers.protocol == UDP {
            return write(frame, start + 4, &self.length_from(start)?);
        }
        let sequence = frame.get_mut(start + 4..)?.first_chunk_mut()?;
        *sequence = u32::from_be_bytes(*sequence)
            .wrapping_add(self.offset as u32)
            .to_be_bytes();
        let flags = frame.get_mut(start + 13)?;
        if !self.last {
            *flags &= !TCP_FIN_AND_PSH;
        }
        if self.index > 0 {
            *flags &= !TCP_CWR;
        }
        Some(())
    }

    fn length_from(&self, start: usize) -> Option<[u8; 2]> {
        u16::try_from(self.length() - start)
            .ok()
            .map(u16::to_be_bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Noise, but past the first checks often enough to reach the rest.
    fn hostile_packet() -> impl Strategy<Value = Vec<u8>> {
        let bytes = vec(prop_oneof![Just(0), any::<u8>()], 40..200);
        (
            bytes,
            any::<bool>(),
            0x45..0x50_u8,
            prop_oneof![Just(TCP), Just(UDP)],
        )
            .prop_map(|(mut bytes, v6, first, protocol)| {
                let (family, first) = if v6 {
                    (Family::V6, 0x60)
                } else {
                    (Family::V4, first)
                };
                let frame = &mut bytes[VIRTIO_HEADER..];
                write(frame, 12, &family.ether_type().to_be_bytes());
                (frame[ETHERNET_HEADER], frame[family.protocol()]) = (first, protocol);
                bytes
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn any_packet_ends_after_frames_no_longer_than_itself(bytes in hostile_packet()) {
            let packet = Packet::new(&bytes, false).unwrap();
            let mut index = 0;
            while let Some((arrival, last)) = packet.segment(index, &mut [0; 128]) {
                prop_assert!((SHORTEST_FRAME..=bytes.len().max(SHORTEST_FRAME)).contains(&arrival.length) && index < bytes.len());
                if last {
                    break;
                }
                index += 1;
            }
        }

        #[test]
        fn wrapping_keeps_a_frames_addresses(bytes in hostile_packet()) {
            let mut packet = vec![0xee; bytes.len()];
            wrap(&mut packet, &bytes[VIRTIO_HEADER..], true);
            prop_assert_eq!(&packet[VIRTIO_HEADER..][..24], &bytes[VIRTIO_HEADER..][..24]);
        }
    }
}
