//! Sequence numbers, which wrap. Unlike smoltcp's, no operation on them panics.

use core::cmp::Ordering;
use core::ops::{Add, AddAssign, Sub};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seq(pub(crate) u32);

impl Seq {
    /// How far this lies past `earlier`, or zero if it does not.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> usize {
        self.distance(earlier).max(0) as usize
    }

    #[inline]
    pub(crate) fn later(self, other: Self) -> Self {
        if self > other { self } else { other }
    }

    #[inline]
    pub(crate) fn earlier(self, other: Self) -> Self {
        if self < other { self } else { other }
    }

    /// Whether this lies in `first..=last`. Two comparisons would not do: each holds for half of
    /// all numbers, and at the far side of the circle both can.
    #[inline]
    pub(crate) fn is_within(self, first: Self, last: Self) -> bool {
        self.0.wrapping_sub(first.0) <= last.0.wrapping_sub(first.0)
    }

    #[inline]
    fn distance(self, other: Self) -> i32 {
        self.0.wrapping_sub(other.0) as i32
    }
}

impl PartialOrd for Seq {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.distance(*other).cmp(&0))
    }
}

impl Add<usize> for Seq {
    type Output = Self;

    #[inline]
    fn add(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u32))
    }
}

impl AddAssign<usize> for Seq {
    #[inline]
    fn add_assign(&mut self, count: usize) {
        *self = *self + count;
    }
}

impl Sub<usize> for Seq {
    type Output = Self;

    #[inline]
    fn sub(self, count: usize) -> Self {
        Self(self.0.wrapping_sub(count as u32))
    }
}

/// The sequence numbers from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) start: Seq,
    pub(crate) end: Seq,
}

impl Block {
    pub(crate) fn len(self) -> usize {
        self.end.since(self.start)
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        other.start.is_within(self.start, self.end) && other.end.is_within(other.start, self.end)
    }

    pub(crate) fn touches(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }
}
