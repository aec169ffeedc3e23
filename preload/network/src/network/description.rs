//! The links as `sidewire stat` shows them. Nothing here asks for a route or opens a device.

use sidewire_control::Reason;
use sidewire_control::view::{Device, Via};
use sidewire_engine::Links;
use sidewire_host::RouteQuery;

use super::Network;
use super::leases::Lease;
use super::link::Link;

fn via(link: &Link) -> Via {
    Via {
        interface: link.interface().name.clone(),
        driver: link.kind().name().into(),
    }
}

impl Network {
    /// Their counters are zero until [`Network::count_frames`] adds to them.
    pub fn describe_devices(&self) -> Vec<Device> {
        let describe = |link: &Link| Device {
            interface: link.interface().name.clone(),
            driver: link.kind().name().into(),
            up: link.interface().up && link.interface().carrier,
            mtu: link.interface().mtu,
            ..Device::default()
        };
        self.links.iter().map(describe).collect()
    }

    /// Adds what one engine's queues have counted.
    pub fn count_frames(&self, queues: &mut Links, devices: &mut [Device]) {
        for (link, device) in self.links.iter().zip(devices) {
            let (counters, overruns) = queues.counters(link.interface().index).unwrap_or_default();
            device.frames_received += counters.received;
            device.frames_sent += counters.transmitted;
            if device.unread_overruns.is_none() {
                device.unread_overruns = overruns.map(|it| (it.device, it.port, it.before));
            }
            for (name, count) in [
                ("receive_overrun", counters.receive_overruns),
                ("receive_error", counters.receive_errors),
                ("transmit_error", counters.transmit_errors),
            ] {
                *device.drops.entry(name.into()).or_default() += count;
            }
        }
    }

    pub fn device_of(&self, index: u32) -> Option<Via> {
        Some(via(&self.links[self.position_of(index)?]))
    }

    /// The devices on which a lease's claim is steered.
    pub fn devices_of(&self, lease: &Lease) -> Option<Vec<Via>> {
        let claim = &self.claims[lease.claim_id()?];
        let links = self
            .links
            .iter()
            .filter(|it| claim.is_on(it.interface().index));
        Some(links.map(via).collect())
    }

    /// The device by which a connection's packets leave. While the path cache does not have its
    /// route, that is taken to be the device with its address.
    pub fn device_between(&self, paths: &Links, query: &RouteQuery) -> Result<Via, Reason> {
        if let Some(index) = paths.missing_link(query) {
            self.usable_interface(index)?;
            return Err(self
                .refused
                .get(&index)
                .cloned()
                .unwrap_or(Reason::NoDevice));
        }
        let owner = || Some(self.owner_of(query.source?)?.index);
        let index = paths.known_way(query).transpose()?.or_else(owner);
        index
            .and_then(|it| self.device_of(it))
            .ok_or(Reason::NoDevice)
    }
}
