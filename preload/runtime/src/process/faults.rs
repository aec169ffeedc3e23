//! The sockets of a device that has been lost for good.

use std::net::IpAddr;

use sidewire_control::Reason;
use sidewire_engine::SocketKey;

use crate::process::Process;
use crate::socket::State;

impl Process {
    /// For the service thread: sockets cannot change hands in the middle of the program's call.
    pub(crate) fn follow_lost_devices(&mut self) {
        let (severed, remaining, _retired) = self.network.take_losses();
        if !severed.is_empty() || !remaining.is_empty() {
            self.bring_all_home();
        }
        if !severed.is_empty() {
            self.fail_sockets_on(&severed);
        }
        if !remaining.is_empty() {
            self.rescue_connections_on(&remaining);
        }
    }

    fn fail_sockets_on(&mut self, addresses: &[IpAddr]) {
        for key in self.home_sockets() {
            self.manage(key).fail_if_on(addresses);
        }
        self.engine.transmit();
    }

    /// Listeners go too, for the connections in their queues.
    fn rescue_connections_on(&mut self, addresses: &[IpAddr]) {
        let mut keys = self.open_sockets();
        let is_affected = |key: &SocketKey| {
            let id = self.sockets[*key].connection();
            id.is_some_and(|id| addresses.contains(&self.engine.stack.endpoints(id).0.ip()))
        };
        let connections: Vec<_> = keys.iter().copied().filter(is_affected).collect();
        keys.retain(|&key| matches!(self.sockets[key].state(), State::Listener(_)));
        keys.extend(&connections);
        self.network.hand_back_orphans(&mut self.home.engine);
        let _ = self.hand_back_at_once(&keys);
        let mut is_stranded = false;
        for key in connections {
            is_stranded |= !self.leave_to_kernel(key, Reason::DeviceLost);
        }
        if is_stranded {
            self.fail_sockets_on(addresses);
        }
    }
}
