//! A queue pair's two rings, each with its completions. `portable` reaches them through verbs, and
//! `mlx5` reads and writes them itself.

use std::num::NonZeroU64;

use crate::{Checksums, Cut, DeviceError};

pub(super) const SEND_DEPTH: usize = 512;
/// The most frames that wait for one doorbell.
pub(super) const SEND_BATCH: usize = 32;
/// Buffers go back to the device this many at a time.
pub(super) const RECEIVE_BATCH: usize = 64;

/// A receive that succeeded.
pub(crate) struct Arrival {
    pub(super) length: usize,
    pub(super) checksums_verified: bool,
    pub(super) timestamp: Option<NonZeroU64>,
}

/// A signalled send that succeeded.
pub(crate) struct Departure {
    /// How many sends have completed with it.
    pub(super) count: u64,
    pub(super) timestamp: Option<NonZeroU64>,
}

/// A long TCP packet, in a registered buffer that stays put until its completion.
pub(crate) struct Burst {
    pub(super) start: *mut u8,
    pub(super) length: usize,
    pub(super) cut: Cut,
}

/// Receives are numbered from zero since the last restart. Each has the slot of its number, modulo
/// the depth, and they complete in order. A failed one has put the queue pair in the error state.
pub(crate) trait ReceiveRing: Send + 'static {
    fn poll(&mut self) -> Result<Option<Arrival>, DeviceError>;

    /// Posts `RECEIVE_BATCH` receives, from number `first` on.
    fn post(&mut self, first: u64) -> Result<(), DeviceError>;

    /// Asks for one event, at the next completion. The channel has given so many `events`.
    fn arm(&mut self, events: u32) -> Result<(), DeviceError>;

    /// Says whether completions will have timestamps.
    fn start_timestamps(&mut self) -> bool;

    /// For after a reset of the queue pair.
    fn restart(&mut self) {}
}

/// Sends are numbered from zero. The caller keeps at most `SEND_DEPTH` from completing, and at
/// most `SEND_BATCH` from being posted.
pub(crate) trait SendRing: Send + 'static {
    /// Room for the `length` bytes of the next send, which fit a slot.
    fn reserve(&mut self, number: u64, length: usize) -> *mut u8;

    /// Queues the send that was last reserved.
    fn commit(&mut self, number: u64, is_signalled: bool, checksums: Checksums);

    /// Has the send that was last committed, and is not yet posted, give a completion.
    fn signal(&mut self, number: u64);

    /// Gives the device the `count` sends that are queued, at least one.
    fn post(&mut self, first: u64, count: usize) -> Result<(), DeviceError>;

    /// `commit` without a signal, and `post`. No other send is queued.
    #[inline(always)]
    fn send_alone(&mut self, number: u64, checksums: Checksums) -> Result<(), DeviceError> {
        self.commit(number, false, checksums);
        self.post(number, 1)
    }

    /// Whether a burst could follow the `queued` sends that are not yet posted.
    fn takes_burst(&self, _queued: usize) -> bool {
        true
    }

    /// Posts a signalled send. No other is queued.
    fn post_burst(&mut self, number: u64, burst: Burst) -> Result<(), DeviceError>;

    fn poll(&mut self) -> Result<Option<Departure>, DeviceError>;

    /// Says whether completions will have timestamps.
    fn start_timestamps(&mut self) -> bool;

    /// For after a reset of the queue pair, which has dropped every send.
    fn restart(&mut self) {}
}
