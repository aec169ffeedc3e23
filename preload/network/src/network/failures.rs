//! A device that fails is opened again. If it cannot be, its connections carry on in the kernel.
//! Those whose address has left the host wait for it to return, as they do on Linux.

use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use sidewire_drivers::DeviceError;
use sidewire_engine::Engine;
use sidewire_host::Interface;
use sidewire_stack::Instant;

use super::Network;
use super::link::Link;

/// A device is given up if it fails more often than this without a [`CALM`] between.
const MOST_REOPENINGS: u32 = 3;
const CALM: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Failures {
    in_a_row: u32,
    last: Instant,
    /// Devices given up, whose rules keep the kernel from resetting connections that it has yet to get.
    retired: Vec<Link>,
    /// The addresses of interfaces that have lost their device for good.
    lost: Vec<IpAddr>,
    /// The same, where the kernel's way to the peers went with the device.
    severed: Vec<IpAddr>,
}

impl Failures {
    fn allows_reopening(&mut self, now: Instant) -> bool {
        if mem::replace(&mut self.last, now) + CALM < now {
            self.in_a_row = 0;
        }
        self.in_a_row += 1;
        self.in_a_row <= MOST_REOPENINGS
    }
}

impl Network {
    pub(super) fn replace_failed_link(
        &mut self,
        engine: &mut Engine,
        index: u32,
        error: DeviceError,
    ) {
        let Some(position) = self.position_of(index) else {
            return;
        };
        let interface = self.links[position].interface().clone();
        if self.links[position].device().can_reopen() && self.failures.allows_reopening(engine.now)
        {
            self.reopen_link(engine, position, &interface);
        } else {
            let link = self.remove_link(engine, position);
            self.give_up(link.device().kernel_needs_it(), &interface, error.into());
            self.failures.retired.push(link);
        }
        if self.position_of(index).is_some() {
            let cause = format_args!("{error}, and the device was opened again");
            tracing::warn!("{}: {cause}", interface.name);
            self.incidents.lose_device(&interface.name, cause);
        }
    }

    pub(super) fn note_loss(&mut self, is_severed: bool, interface: &Interface) {
        match is_severed {
            true => self.failures.severed.extend(&interface.addresses),
            false => self.failures.lost.extend(&interface.addresses),
        }
    }

    /// The addresses whose sockets have to fail, those whose connections have to go to the kernel,
    /// and what to keep until they have.
    pub fn take_losses(&mut self) -> (Vec<IpAddr>, Vec<IpAddr>, impl Sized + use<>) {
        let lost = mem::take(&mut self.failures.lost);
        let remaining = if lost.is_empty() {
            lost
        } else {
            self.still_has(&lost)
        };
        let failures = &mut self.failures;
        (
            mem::take(&mut failures.severed),
            remaining,
            mem::take(&mut failures.retired),
        )
    }

    /// Asks the kernel, since a device may fail before its interface's end is announced.
    pub(super) fn still_has(&self, addresses: &[IpAddr]) -> Vec<IpAddr> {
        let interfaces = self.host.iter().flat_map(|host| host.interfaces());
        let present = interfaces.flatten().flat_map(|it| it.addresses);
        present.filter(|it| addresses.contains(it)).collect()
    }
}
