//! What the user may choose of a driver.

use std::ops::RangeInclusive;

/// A driver ignores what does not apply to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// For each queue of verbs and softnic: a power of two in [`Tuning::RECEIVE_BUFFERS`].
    pub receive_buffers: Option<usize>,
    /// Keeps to the calls of verbs where the provider has a direct path.
    pub is_portable: bool,
}

impl Tuning {
    /// An mlx5 counts its receives in 16 bits.
    pub const RECEIVE_BUFFERS: RangeInclusive<usize> = 256..=32768;
}
