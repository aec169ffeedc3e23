//! Applying `--only` and `--except` to a UDP socket, whose names only the kernel knows.

use std::net::SocketAddr;

use sidewire_control::Reason;
use sidewire_control::settings::Candidate;
use sidewire_sys::kernel;

use super::Role;
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::start;
use crate::table::SocketKey;

impl Runtime {
    /// Leaves the socket to the kernel unless the rules choose it. `destination` is that of a
    /// first datagram, which is about to give it a port.
    pub(super) fn choose_datagram_socket(
        &mut self,
        key: SocketKey,
        destination: Option<SocketAddr>,
    ) -> Outcome<()> {
        let selection = start::settings().selection();
        if selection.is_everything() {
            return Ok(());
        }
        let fd = self.sockets[key].file.fd();
        let local = kernel::local_address(fd)?;
        let remote = destination.or_else(|| kernel::peer_address(fd));
        if local.port() == 0 && remote.is_none() {
            return Ok(());
        }
        // A port that the kernel has chosen says nothing of the socket, so its peer decides.
        let socket = &self.sockets[key];
        let awaits_peer =
            remote.is_none() && !socket.has_named_port && matches!(socket.role, Role::Fresh);
        match selection.check(Candidate::Datagram { local, remote }) {
            Err(reason @ Reason::NotSelected) if awaits_peer => {
                self.reasons.record(fd, &reason);
                Err(Stop::Kernel)
            }
            verdict => verdict.map_err(|reason| self.decline(key, reason)),
        }
    }
}
