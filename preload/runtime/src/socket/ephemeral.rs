//! Choosing a TCP socket's port. The kernel does that, but it cannot know on which ports our closed
//! connections still linger.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use libc::{IP_BIND_ADDRESS_NO_PORT, SO_REUSEADDR, SOL_IP, SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_network::reserve_any_port;
use sidewire_stack::Binding;
use sidewire_sys::address::{self, Name};
use sidewire_sys::kernel;

use super::{Manager, State};
use crate::outcome::{Outcome, Stop};

/// How many of the kernel's choices are turned down, at most, in search of one port.
const MOST_OFFERS: usize = 64;

/// What port 0 means to `bind`: the values of `IP_BIND_ADDRESS_NO_PORT`.
enum Port {
    Any = 0,
    None = 1,
}

/// Binds to a `name` with port 0, whatever the program has made that mean.
fn bind_address(fd: RawFd, name: Name, port: Port) -> Result<(), Errno> {
    let programs = kernel::int_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT);
    let set = |value: c_int| {
        kernel::set_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT, &value.to_ne_bytes())
    };
    let bound = set(port as c_int).and_then(|()| kernel::bind(fd, name.as_bytes()));
    let _ = set(programs);
    bound
}

impl Manager<'_> {
    pub(crate) fn bind_stream(&mut self, name: &[u8]) -> Outcome<()> {
        if address::parse(name).is_some_and(|local| local.port() != 0) {
            return Ok(self.past_guardians(|fd| kernel::bind(fd, name))?);
        }
        let local = address::parse(name).filter(|_| {
            matches!(self.socket.state, State::Fresh)
                && address::raw_family(name) == Some(self.socket.family.raw())
                && kernel::int_option(self.socket.file.fd(), SOL_IP, IP_BIND_ADDRESS_NO_PORT) == 0
        });
        match local.is_some_and(|local| self.bind_to_clear_port(local)) {
            true => Ok(()),
            false => Err(Stop::Kernel),
        }
    }

    /// Makes a `bind` or a `listen`, and tries again if a guardian may have been in its way: a socket
    /// that it restores lacks `SO_REUSEADDR` for a moment.
    pub(super) fn past_guardians(
        &mut self,
        call: impl Fn(RawFd) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let fd = self.socket.fd();
        call(fd).or_else(|errno| {
            if errno != Errno::ADDRINUSE || kernel::int_option(fd, SOL_SOCKET, SO_REUSEADDR) == 0 {
                return Err(errno);
            }
            self.slowly(|_, engine| engine.lend(sidewire_network::await_guardians));
            call(fd)
        })
    }

    /// Chooses a port for `local`, and holds it with the program's own socket.
    pub(super) fn reserve_port(&self, local: SocketAddr) -> Result<u16, Reason> {
        let (fd, family) = (self.socket.file.fd(), self.socket.family);
        let bound = match self.bind_to_clear_port(local) {
            true => Ok(()),
            false => bind_address(fd, Name::new(family, local), Port::Any),
        };
        let address = bound.and_then(|()| kernel::local_address(fd));
        Ok(address
            .map_err(|errno| Reason::System("reserving a port", errno))?
            .port())
    }

    /// What a TCP socket is bound to. Linux frees a port of its own choosing when the socket stops
    /// listening or fails to connect, but goes on showing it. Only then can it be bound again.
    pub(super) fn tcp_binding_of(&self) -> Result<Binding, Reason> {
        let mut binding = self.socket.binding_of()?;
        let name = Name::new(self.socket.family, SocketAddr::new(binding.address.ip(), 0));
        if binding.address.port() != 0
            && bind_address(self.socket.file.fd(), name, Port::None).is_ok()
        {
            binding.address.set_port(0);
        }
        Ok(binding)
    }

    /// False if the kernel's choice will do as it is, or has to.
    pub(super) fn bind_to_clear_port(&self, mut local: SocketAddr) -> bool {
        self.engine.stack.has_lingering_ports()
            && self.find_clear_port(local.ip()).is_some_and(|port| {
                local.set_port(port);
                kernel::bind(
                    self.socket.file.fd(),
                    Name::new(self.socket.family, local).as_bytes(),
                )
                .is_ok()
            })
    }

    fn find_clear_port(&self, source: IpAddr) -> Option<u16> {
        // While they are held, the kernel does not offer them again.
        let mut refused = Vec::new();
        while refused.len() < MOST_OFFERS {
            let (reservation, address) = reserve_any_port(source).ok()?;
            if !self.engine.stack.lingers_on(address.port()) {
                return Some(address.port());
            }
            refused.push(reservation);
        }
        None
    }
}
