//! Looping datagrams back to one socket of several that have its port.
//!
//! An IPv6 datagram for a group goes without a checksum, which only a socket that asks for that takes.
//! Any other goes by the route to one of the host's addresses, whatever its header says. The kernel then
//! picks one socket, as for unicast, and prefers one whose `SO_INCOMING_CPU` is the present processor.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};

use libc::{SO_BINDTOIFINDEX, SO_INCOMING_CPU, SOL_SOCKET, SOL_UDP, c_int};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use sidewire_engine::RawSender;
use sidewire_stack::{Busy, Datagram, Path, Route, Wire};
use sidewire_sys::address::{Family, Name};
use sidewire_sys::kernel;

const UDP_NO_CHECK6_RX: c_int = 102;
const OPTIONS: [(c_int, c_int); 2] = [(SOL_SOCKET, SO_INCOMING_CPU), (SOL_UDP, UDP_NO_CHECK6_RX)];
const IPV6_CHECKSUM: std::ops::Range<usize> = 46..48;

/// The thread keeps to one processor until this is dropped, which puts the program's options back.
pub(super) struct Singling {
    fd: RawFd,
    programs: [c_int; OPTIONS.len()],
    processors: CpuSet,
    /// An IPv4 address of each interface.
    entrances: BTreeMap<u32, IpAddr>,
    /// The senders and destinations for which the kernel has been seen to pick our socket.
    confirmed: BTreeSet<(SocketAddr, IpAddr)>,
}

/// Otherwise the kernel would pick the socket on another processor.
fn is_loopback_unsteered() -> bool {
    ["rps_cpus", "rps_flow_cnt"].iter().all(|name| {
        let value = std::fs::read(format!("/sys/class/net/lo/queues/rx-0/{name}"));
        value.is_ok_and(|it| it.iter().all(|it| b"0,\n".contains(it)))
    })
}

fn address_of(interface: u32, group: IpAddr) -> Option<IpAddr> {
    let socket = kernel::own_socket(libc::AF_INET, libc::SOCK_DGRAM, 0).ok()?;
    let (fd, name) = (
        socket.as_raw_fd(),
        Name::new(Family::Ipv4, (group, 1).into()),
    );
    kernel::set_int_option(fd, SOL_SOCKET, SO_BINDTOIFINDEX, interface as c_int).ok()?;
    kernel::connect(fd, name.as_bytes()).ok()?;
    Some(kernel::local_address(fd).ok()?.ip())
}

impl Singling {
    pub(super) fn new(fd: RawFd) -> Option<Self> {
        let (processors, mut one) = (sched_getaffinity(None).ok()?, CpuSet::new());
        let processor = sched_getcpu();
        one.set(processor);
        sched_setaffinity(None, &one).ok()?;
        let programs = OPTIONS.map(|(level, name)| kernel::int_option(fd, level, name));
        let preferred = is_loopback_unsteered().then_some(processor as c_int);
        let singling = Self {
            fd,
            programs,
            processors,
            entrances: BTreeMap::new(),
            confirmed: BTreeSet::new(),
        };
        singling.set([preferred.unwrap_or(-1), 1]);
        Some(singling)
    }

    fn set(&self, values: [c_int; OPTIONS.len()]) {
        for ((level, name), value) in OPTIONS.into_iter().zip(values) {
            let _ = kernel::set_int_option(self.fd, level, name, value);
        }
    }

    /// Whether that one would come to our socket, and to no other.
    pub(super) fn reaches(&mut self, datagram: &Datagram, port: u16) -> bool {
        let (source, to, interface) = (datagram.source, datagram.destination, datagram.interface);
        if to.is_ipv6() && to.is_multicast() || self.confirmed.contains(&(source, to)) {
            return true;
        }
        if to.is_multicast() && !self.entrances.contains_key(&interface) {
            match address_of(interface, to) {
                Some(address) => _ = self.entrances.insert(interface, address),
                None => return false,
            }
        }
        let picked = sidewire_host::sockets::udp_receiver(source, (to, port).into(), interface);
        picked.is_ok_and(|it| Some(it.inode) == kernel::socket_inode(self.fd))
            && self.confirmed.insert((source, to))
    }

    pub(super) fn wire<'a>(&'a self, sender: &'a RawSender) -> impl Wire {
        Singled(self, sender)
    }
}

impl Drop for Singling {
    fn drop(&mut self) {
        self.set(self.programs);
        let _ = sched_setaffinity(None, &self.processors);
    }
}

struct Singled<'a>(&'a Singling, &'a RawSender);

impl Wire for Singled<'_> {
    fn path(&mut self, route: &mut Route) -> Path {
        self.1.reinjection().path(route)
    }

    fn send(
        &mut self,
        route: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let is_for_group = route.destination.is_multicast();
        if is_for_group && route.destination.is_ipv4() {
            let entrance = route.interface.and_then(|it| self.0.entrances.get(&it));
            (route.destination, route.interface) = (*entrance.ok_or(Busy)?, None);
        }
        let is_unchecked = is_for_group && route.destination.is_ipv6();
        self.1.reinjection().send(route, length, |packet| {
            write(packet);
            let checksum = packet.get_mut(IPV6_CHECKSUM).filter(|_| is_unchecked);
            checksum.into_iter().for_each(|it| it.fill(0));
        })
    }
}
