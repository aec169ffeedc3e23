//! Applying `--only` and `--except` to a UDP socket, whose names only the kernel knows.

use std::net::SocketAddr;

use sidewire_control::Reason;
use sidewire_control::settings::{self, Candidate};
use sidewire_sys::kernel;

use super::{Manager, Refusal, State};
use crate::outcome::Stop;

impl Manager<'_> {
    /// Leaves the socket to the kernel unless the rules choose it. `destination` is that of a
    /// first datagram, which is about to give it a port.
    pub(super) fn choose_datagram_socket(
        &mut self,
        destination: Option<SocketAddr>,
    ) -> Result<(), Refusal> {
        let selection = settings::current().selection();
        if selection.is_everything() {
            return Ok(());
        }
        let fd = self.socket.file.fd();
        let local = kernel::local_address(fd)?;
        let remote = destination.or_else(|| kernel::peer_address(fd));
        if local.port() == 0 && remote.is_none() {
            return Ok(());
        }
        // A port that the kernel has chosen says nothing of the socket, so its peer decides.
        let awaits_peer = remote.is_none()
            && !self.socket.has_named_port
            && matches!(self.socket.state, State::Fresh);
        match selection.check(Candidate::Datagram { local, remote }) {
            Err(reason @ Reason::NotSelected) if awaits_peer => {
                self.network.reasons_mut().record(fd, &reason);
                Err(Stop::Kernel.into())
            }
            verdict => verdict.map_err(Refusal::Decline),
        }
    }
}
