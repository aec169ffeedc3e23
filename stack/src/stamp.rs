//! The values from which the caller makes `SO_TIMESTAMPING` reports.

/// A moment, in nanoseconds by clocks that only the caller knows. Zero means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub software: u64,
    pub hardware: u64,
    /// The earliest that an arrival can have been, by the clock of `software`, which may be only when
    /// it was noticed.
    pub earliest: u64,
}

/// Positions in a connection's outgoing stream, each just past a byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub written: u64,
    pub sent: u64,
    pub acknowledged: u64,
}
