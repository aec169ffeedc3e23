//! The clock of snapshots.

use sidewire_stack::Instant;

pub(crate) fn now() -> Instant {
    Instant::from_nanos(sidewire_sys::clock::monotonic())
}
