//! Source ports that are reserved in the kernel and steered already, so that `connect` waits for
//! no flow rule.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use rustix::io::Errno;
use sidewire_engine::Holder;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::{PrivateFd, filter, kernel};

use super::Network;
use super::claims::Claim;
use crate::icmp::private_socket;

const FIRST_PORTS: usize = 8;
/// Each takes a descriptor. Further connections reserve their port with their own socket.
const MOST_PORTS: usize = 64;

/// The ports of one source address. The one that has rested longest goes first.
#[derive(Default)]
pub(super) struct Pool {
    free: VecDeque<Port>,
    size: usize,
}

pub struct Port {
    address: SocketAddr,
    claim: usize,
    reservation: PrivateFd,
    is_deaf: bool,
}

impl Port {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn claim_id(&self) -> usize {
        self.claim
    }

    /// Has the kernel drop what it gets for the port, which it would answer with a reset. Only a
    /// listener takes the segments of every peer.
    pub fn deafen(&mut self) {
        let fd = self.reservation.as_raw_fd();
        self.is_deaf = self.is_deaf
            || filter::attach(fd, &[filter::DISCARD])
                .and_then(|()| kernel::listen(fd, 0))
                .is_ok();
    }
}

/// A socket that holds a port of the kernel's choosing.
pub fn reserve_any_port(source: IpAddr) -> Result<(PrivateFd, SocketAddr), Errno> {
    let family = Family::of(source);
    let socket = private_socket(family, libc::SOCK_STREAM, 0)?;
    let name = Name::new(family, SocketAddr::new(source, 0));
    kernel::bind(socket.as_raw_fd(), name.as_bytes())?;
    let address = kernel::local_address(socket.as_raw_fd())?;
    Ok((socket, address))
}

impl Network {
    pub fn take_port(&mut self, engine: &mut dyn Holder, source: IpAddr) -> Option<Port> {
        let wanted = match self.pools.entry(source).or_default() {
            Pool { size: 0, .. } => FIRST_PORTS,
            Pool { free, size } => usize::from(free.is_empty() && *size < MOST_PORTS),
        };
        (0..wanted).try_for_each(|_| self.add_port(engine, source));
        self.pools.get_mut(&source)?.free.pop_front()
    }

    pub(super) fn return_port(&mut self, port: Port) {
        self.pools
            .entry(port.address.ip())
            .or_default()
            .free
            .push_back(port);
    }

    pub fn retire_free_ports(&mut self, engine: &mut dyn Holder) {
        let free: Vec<Port> = self
            .pools
            .values_mut()
            .flat_map(|pool| pool.free.drain(..))
            .collect();
        free.into_iter()
            .for_each(|port| self.retire_port(engine, port));
    }

    pub(super) fn retire_port(&mut self, engine: &mut dyn Holder, port: Port) {
        self.release(engine, port.claim);
        self.pools
            .entry(port.address.ip())
            .and_modify(|pool| pool.size -= 1);
    }

    fn add_port(&mut self, engine: &mut dyn Holder, source: IpAddr) -> Option<()> {
        let (reservation, address) = reserve_any_port(source).ok()?;
        let claim = self.claim(engine, Claim::tcp(address, None)).ok()?;
        let port = Port {
            address,
            claim,
            reservation,
            is_deaf: false,
        };
        self.pools.get_mut(&source)?.size += 1;
        self.return_port(port);
        Some(())
    }
}
