//! Keeping clear of the process's limits on memory, since an allocation that fails ends it.

use sidewire_control::Reason;

use crate::heap;

/// A connection's two buffers may each grow to 32 KiB, however short memory is.
const PER_ENDPOINT: usize = 64 << 10;
const MARGIN: usize = 2 << 20;

/// Fails unless there is room for one more socket, and for every endpoint's buffers to grow. The
/// table of sockets, which takes `table` bytes, may have to double.
pub(crate) fn check(endpoints: usize, table: usize) -> Result<(), Reason> {
    match heap::has_headroom(endpoints * PER_ENDPOINT + 2 * table + MARGIN) {
        true => Ok(()),
        false => Err(Reason::System("reserving memory", rustix::io::Errno::NOMEM)),
    }
}
