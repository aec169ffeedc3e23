//! Answers and numbers that may be only partly known.

/// Whether something holds for every later packet, for none, or perhaps for some.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Truth {
    #[default]
    No,
    Maybe,
    Yes,
}

impl Truth {
    pub(super) fn and(self, other: Self) -> Self {
        self.min(other)
    }

    pub(super) fn or(self, other: Self) -> Self {
        self.max(other)
    }

    pub(super) fn inverted_if(self, inverted: bool) -> Self {
        match self {
            Self::No if inverted => Self::Yes,
            Self::Yes if inverted => Self::No,
            same => same,
        }
    }
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

/// A number of up to 16 bytes, some of whose bits may differ from packet to packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bits {
    /// Zero wherever `unknown` is set.
    pub(super) value: u128,
    pub(super) unknown: u128,
}

impl Bits {
    pub(super) const UNKNOWN: Self = Self::partly(0, u128::MAX);

    pub(super) const fn partly(value: u128, unknown: u128) -> Self {
        Self {
            value: value & !unknown,
            unknown,
        }
    }

    pub(super) fn exactly(value: impl Into<u128>) -> Self {
        Self::partly(value.into(), 0)
    }

    pub(super) fn masked(self, mask: u128, xor: u128) -> Self {
        Self::partly(self.value & mask ^ xor, self.unknown & mask)
    }

    /// Applies a function that only moves or clears bits.
    pub(super) fn moved(self, by: impl Fn(u128) -> u128) -> Self {
        Self::partly(by(self.value), by(self.unknown))
    }

    pub(super) fn within(self, low: u128, high: u128) -> Truth {
        let (least, most) = (self.value, self.value | self.unknown);
        if most < low || least > high || (low == high && low & !self.unknown != least) {
            Truth::No
        } else if low <= least && most <= high {
            Truth::Yes
        } else {
            Truth::Maybe
        }
    }
}

/// The big-endian number in `bytes`, or in the last 16 of them.
pub(super) fn number(bytes: &[u8]) -> u128 {
    (bytes.iter()).fold(0, |number, &byte| number << 8 | u128::from(byte))
}

/// Converts a number of `length` bytes, from 1 to 16, between big-endian and the host's order.
pub(super) fn host_order(number: u128, length: usize) -> u128 {
    match cfg!(target_endian = "little") {
        true => number.swap_bytes() >> (128 - 8 * length),
        false => number,
    }
}

/// A run of bytes, such as a header or nftables' registers, with the bits that are not known.
#[derive(Clone, Debug)]
pub(super) struct Memory<const N: usize> {
    value: [u8; N],
    unknown: [u8; N],
}

impl<const N: usize> Memory<N> {
    pub(super) const UNKNOWN: Self = Self {
        value: [0; N],
        unknown: [0xff; N],
    };

    pub(super) fn read(&self, offset: usize, length: usize) -> Bits {
        match self.value.get(offset..offset + length) {
            Some(value) if length <= 16 => {
                Bits::partly(number(value), number(&self.unknown[offset..][..length]))
            }
            _ => Bits::UNKNOWN,
        }
    }

    /// `None` unless every bit is known.
    pub(super) fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        let unknown = self.unknown.get(offset..offset + length)?;
        (unknown.iter().all(|&bits| bits == 0)).then(|| &self.value[offset..][..length])
    }

    /// What does not fit is left out.
    pub(super) fn write(&mut self, offset: usize, length: usize, mut bits: Bits) {
        for index in (offset..offset + length).rev() {
            if index < N {
                (self.value[index], self.unknown[index]) = (bits.value as u8, bits.unknown as u8);
            }
            (bits.value, bits.unknown) = (bits.value >> 8, bits.unknown >> 8);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sure_answer_holds_for_every_value_of_the_unknown_bits() {
        for code in 0..1 << 16 {
            let [value, unknown, low, high] = [0, 4, 8, 12].map(|shift| code >> shift & 15);
            let bits = Bits::partly(value, unknown);
            let answer = bits.within(low, high);
            for real in (0..16).filter(|real| real & !unknown == bits.value) {
                let truth = Truth::from((low..=high).contains(&real));
                assert!(answer == truth || (answer == Truth::Maybe && unknown != 0));
            }
        }
    }
}
