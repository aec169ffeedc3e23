//! The Internet checksum (RFC 1071), summed in the machine's byte order.

use core::net::IpAddr;

/// A sum that has not been folded to 16 bits yet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum(u64);

impl Sum {
    /// The sum of the pseudo-header of TCP or UDP.
    #[inline]
    pub(crate) fn pseudo_header(
        source: &IpAddr,
        destination: &IpAddr,
        protocol: u8,
        length: usize,
    ) -> Self {
        let rest = u64::from(u16::from(protocol).to_be()) + u64::from((length as u16).to_be());
        Self(rest).with_address(source).with_address(destination)
    }

    #[inline]
    fn with_address(self, address: &IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with(&address.octets()),
            IpAddr::V6(address) => self.with(&address.octets()),
        }
    }

    /// Adds `bytes`, which start at an even offset. The compiler vectorises the loop.
    #[inline]
    pub(crate) fn with(self, bytes: &[u8]) -> Self {
        let (words, rest) = bytes.as_chunks::<4>();
        let last = match *rest {
            [a] => [a, 0, 0, 0],
            [a, b] => [a, b, 0, 0],
            [a, b, c] => [a, b, c, 0],
            _ => [0; 4],
        };
        let value = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
        Self(self.0 + words.iter().map(value).sum::<u64>() + value(&last))
    }

    /// The bytes of the checksum field.
    #[inline]
    pub(crate) fn finish(self) -> [u8; 2] {
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        let quarter = (half.wrapping_add(half.rotate_left(16)) >> 16) as u16;
        (!quarter).to_ne_bytes()
    }

    /// Whether the bytes summed, checksum included, are intact.
    #[inline]
    pub(crate) fn is_valid(self) -> bool {
        self.finish() == [0, 0]
    }
}
