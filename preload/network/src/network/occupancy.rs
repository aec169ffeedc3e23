//! Whether the kernel or another process is serving connections on a port that we could bind, as
//! when an old server's workers are still finishing. Steering the port would cut them off.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::RawFd;

use sidewire_engine::Holder;
use sidewire_host::sockets::{self, KernelSocket};
use sidewire_stack::TcpState;
use sidewire_sys::kernel;

use super::Network;
use super::claims::Claim;
use crate::markers::await_guardians;

impl Network {
    /// A connection that is changing hands shows in both places for a moment, so looking at the
    /// markers before and after the kernel's table cannot miss it. In doubt, the port is in use.
    pub fn is_in_use(
        &self,
        engine: &mut dyn Holder,
        claim: &Claim,
        kernel_may_have_some: bool,
    ) -> bool {
        let port = claim.binding.address.port();
        if self.markers.is_marked_elsewhere(port) || !engine.lend(await_guardians) {
            return true;
        } else if !kernel_may_have_some {
            return false;
        }
        let Ok(mut theirs) = engine.lend(|| sockets::tcp(port)) else {
            return true;
        };
        // A connection to the same address goes through loopback, which no flow rule touches.
        theirs.retain(|it| it.remote.ip() != it.local.ip() && it.state != TcpState::Listen as u8);
        if !theirs.iter().all(can_lose_data) {
            engine.stack.divert_for_predecessors();
        }
        theirs.retain(|it| can_lose_data(it) && claim.covers(it.local.ip()));
        if !theirs.is_empty() {
            // The table lists the frozen sockets of our own connections.
            let ours = self
                .endpoints
                .values()
                .filter_map(|it| Some(it.connection?.ends));
            let ours: HashSet<_> = ours.collect();
            theirs.retain(|it| !ours.contains(&(it.local, it.remote)));
        }
        !theirs.is_empty() || self.markers.is_marked_elsewhere(port)
    }
}

/// Whether a reset could cost it data. A socket's inode is 0 once it has been closed.
fn can_lose_data(socket: &KernelSocket) -> bool {
    let is = |state: TcpState| socket.state == state as u8;
    !(is(TcpState::TimeWait) || is(TcpState::FinWait2) && socket.inode == 0)
}

/// Whether a UDP socket other than `ours` may have the port, on every address or on one that
/// `concerns` us.
pub fn has_other_udp_socket(port: u16, ours: RawFd, concerns: impl Fn(IpAddr) -> bool) -> bool {
    let ours = kernel::socket_inode(ours);
    let overlaps = |it: &KernelSocket| it.local.ip().is_unspecified() || concerns(it.local.ip());
    sockets::udp(port).map_or(true, |all| {
        all.iter().any(|it| overlaps(it) && ours != Some(it.inode))
    })
}
