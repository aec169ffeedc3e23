//! How many receive buffers a queue gets.

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::objects::Shape;
use crate::OpenError;

/// At 10 million frames a second, these last while the program is busy for 0.8 ms.
const DEEPEST: usize = 8192;
const SHALLOWEST: usize = 1024;
/// One queue takes no more than this share of a limit, so that further queues find room.
const SHARE: u64 = 4;

#[derive(Clone, Copy)]
pub(crate) enum Depth {
    Exactly(usize),
    /// As far as the limit on locked memory allows.
    Deepest,
}

fn locking_limit() -> Option<u64> {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// Calls `open` with ever fewer buffers, until they can be locked.
pub(super) fn fit<T>(
    depth: Depth,
    mut shape: Shape,
    open: impl Fn(Shape) -> Result<T, OpenError>,
) -> Result<T, OpenError> {
    if let Depth::Exactly(depth) = depth {
        return open(Shape { depth, ..shape });
    }
    let limit = locking_limit();
    shape.depth = DEEPEST;
    loop {
        let is_last = shape.depth == SHALLOWEST;
        if is_last || limit.is_none_or(|limit| shape.frames() as u64 <= limit / SHARE) {
            let bytes = shape.frames();
            let opened = open(shape).map_err(|error| match error {
                // The rings are locked too.
                OpenError::Device(it) if it.errno == Errno::NOMEM && limit.is_some() => {
                    OpenError::LockedMemory { bytes }
                }
                error => error,
            });
            if is_last || !matches!(opened, Err(OpenError::LockedMemory { .. })) {
                return opened;
            }
        }
        shape.depth /= 2;
    }
}
