//! The links as `sidewire stat` shows them. Nothing here asks for a route or opens a device.

use std::net::SocketAddr;

use sidewire_control::Reason;
use sidewire_control::view::{Device, Via, totals};
use sidewire_stack::TcpOptions;

use super::Network;
use super::links::Link;

impl Link {
    fn via(&self) -> Via {
        Via {
            interface: self.interface.name.clone(),
            driver: self.kind.name().into(),
        }
    }

    fn describe(&mut self) -> Device {
        let (counters, overruns) = self.driver.counters_at_once();
        let Via { interface, driver } = self.via();
        Device {
            interface,
            driver,
            up: self.interface.up && self.interface.carrier,
            mtu: self.interface.mtu,
            frames_received: counters.received,
            frames_sent: counters.transmitted,
            unread_overruns: overruns.map(|it| (it.device, it.port, it.before)),
            drops: totals([
                ("receive_overrun", counters.receive_overruns),
                ("receive_error", counters.receive_errors),
                ("transmit_error", counters.transmit_errors),
            ]),
        }
    }
}

impl Network {
    pub(crate) fn describe_devices(&mut self) -> Vec<Device> {
        self.links.iter_mut().map(Link::describe).collect()
    }

    /// The devices on which a claim is steered.
    pub(crate) fn devices_of_claim(&self, claim: usize) -> Vec<Via> {
        let steers = |link: &&Link| self.claims[claim].is_on(link.interface.index);
        self.links.iter().filter(steers).map(Link::via).collect()
    }

    /// The device by which a connection's packets leave. While the path cache does not have its
    /// route, that is taken to be the device with its address.
    pub(crate) fn device_between(
        &self,
        local: SocketAddr,
        remote: SocketAddr,
        options: &TcpOptions,
    ) -> Result<Via, Reason> {
        let query = super::connection_query(local, remote, options);
        let position = match self.paths.known(&query) {
            Some(path) => Some(path.way.as_ref().map_err(Reason::clone)?.link),
            None => (self.owner_of(local.ip())).and_then(|owner| self.position_of(owner.index)),
        };
        let link = position.and_then(|position| self.links.get(position));
        link.map(Link::via).ok_or(Reason::NoDevice)
    }
}
