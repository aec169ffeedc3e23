//! Choosing a TCP socket's port. The kernel does that, but it cannot know on which ports our closed
//! connections still linger.

use std::net::{IpAddr, SocketAddr};

use libc::{IP_BIND_ADDRESS_NO_PORT, SOL_IP};

use super::Role;
use crate::address::{self, Name};
use crate::kernel;
use crate::network::reserve_any_port;
use crate::outcome::{Outcome, Stop};
use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::table::SocketKey;

/// How many of the kernel's choices are turned down, at most, in search of one port.
const MOST_OFFERS: usize = 64;

impl Runtime {
    pub(crate) fn bind_stream(&self, key: SocketKey, name: &[u8]) -> Outcome<()> {
        let socket = &self.sockets[key];
        let local = address::parse(name).filter(|local| {
            local.port() == 0
                && matches!(socket.role, Role::Fresh)
                && address::raw_family(name) == Some(socket.family.raw())
                && kernel::int_option(socket.file.fd(), SOL_IP, IP_BIND_ADDRESS_NO_PORT) == 0
        });
        match local.is_some_and(|local| self.bind_to_clear_port(key, local)) {
            true => Ok(()),
            false => Err(Stop::Kernel),
        }
    }

    /// Chooses a port for `local`, and holds it with the program's own socket.
    pub(super) fn reserve_port(&self, key: SocketKey, local: SocketAddr) -> Result<u16, Reason> {
        let (fd, family) = (self.sockets[key].file.fd(), self.sockets[key].family);
        let bind_to_any = || {
            let without_port = kernel::int_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT);
            let set = |value: i32| {
                kernel::set_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT, &value.to_ne_bytes())
            };
            let bound = set(0).and_then(|()| kernel::bind(fd, Name::new(family, local).as_bytes()));
            let _ = set(without_port);
            bound
        };
        let bound = match self.bind_to_clear_port(key, local) {
            true => Ok(()),
            false => bind_to_any(),
        };
        let address = bound.and_then(|()| kernel::local_address(fd));
        Ok(address
            .map_err(|errno| Reason::System("reserving a port", errno))?
            .port())
    }

    /// False if the kernel's choice will do as it is, or has to.
    fn bind_to_clear_port(&self, key: SocketKey, mut local: SocketAddr) -> bool {
        let socket = &self.sockets[key];
        self.stack.has_lingering_ports()
            && self.find_clear_port(local.ip()).is_some_and(|port| {
                local.set_port(port);
                kernel::bind(socket.file.fd(), Name::new(socket.family, local).as_bytes()).is_ok()
            })
    }

    fn find_clear_port(&self, source: IpAddr) -> Option<u16> {
        // While they are held, the kernel does not offer them again.
        let mut refused = Vec::new();
        while refused.len() < MOST_OFFERS {
            let (reservation, address) = reserve_any_port(source).ok()?;
            if !self.stack.lingers_on(address.port()) {
                return Some(address.port());
            }
            refused.push(reservation);
        }
        None
    }
}
