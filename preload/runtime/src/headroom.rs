//! Keeping clear of the process's limits on memory, since an allocation that fails ends it.

use sidewire_control::{Reason, Unavailable};

use crate::heap;
use crate::runtime::Runtime;
use crate::socket::Socket;

/// A connection's two buffers may each grow to 32 KiB, however short memory is.
const PER_ENDPOINT: usize = 64 << 10;
const MARGIN: usize = 2 << 20;

impl Runtime {
    /// Fails unless there is room for one more socket, and for all to do what they may.
    pub(crate) fn check_memory(&self) -> Result<(), Reason> {
        let doubled_table = 2 * self.sockets.capacity() * size_of::<Socket>();
        match heap::has_headroom(self.endpoints.len() * PER_ENDPOINT + doubled_table + MARGIN) {
            true => Ok(()),
            false => Err(Reason::System("reserving memory", rustix::io::Errno::NOMEM)),
        }
    }

    /// The program has taken what we counted on. The heap's reserve lasts for the hand-back.
    #[inline]
    pub(crate) fn leave_if_out_of_memory(&mut self) {
        if heap::is_exhausted() && self.sharing.ruled_out.is_none() {
            self.rule_out(Unavailable::Memory);
        }
    }
}
