//! The gateway: a switch between the wire, the host's kernel and the drivers' links.
//! It has a process of its own, so it may use the C library.

mod link;
mod tap;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use self::link::Link;
use self::tap::Tap;
use super::control::Listener;
use crate::headers::{ETHERNET_HEADER, connection_of};
use crate::verbs::datagram::{OpenPort, Place};
use crate::verbs::discovery::{self, Port};
use crate::{Flow, OpenError};

const ETHERNET_MTU: usize = 1500;
/// The least that IPv4 allows.
const SMALLEST_MTU: usize = 68;
/// How often we look whether the device is still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How many frames a TAP device gives before the others have their turn.
const BURST: usize = 64;

#[derive(Clone, Debug)]
pub struct GatewayOptions {
    /// An RDMA device, or the first that there is.
    pub device: Option<String>,
    /// The name of the interface that programs and the kernel use.
    pub interface: String,
    /// The name of the TAP device at the far end of that interface's cable.
    pub wire: String,
    /// Ethernet's 1,500 by default, or what a datagram holds if that is less.
    pub mtu: Option<usize>,
}

/// Each frame that the gateway read has gone on, or is counted under one of the last three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GatewayCounters {
    pub from_links: u64,
    pub to_links: u64,
    pub from_kernel: u64,
    pub to_kernel: u64,
    /// The driver had no receive posted.
    pub overruns: u64,
    /// Longer than the links' MTU.
    pub too_long: u64,
    /// The TAP device was down.
    pub undeliverable: u64,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GatewayError {
    #[error(
        "this host has no RDMA device; make one with `rdma link add rxe0 type rxe netdev INTERFACE`"
    )]
    NoDevice,
    #[error("there is no RDMA device {name}; the devices are {}", known.join(", "))]
    UnknownDevice { name: String, known: Vec<String> },
    #[error("{device} has no address; bring up its Ethernet interface and give that an IP address")]
    NoAddress { device: String },
    #[error(
        "the MTU must be from {SMALLEST_MTU} to {most}, which is what a datagram on {device} holds; \
         for more, raise the MTU of that device's own interface"
    )]
    Mtu { device: String, most: usize },
    #[error(
        "cannot make the TAP device {name}: {cause}; it needs CAP_NET_ADMIN, /dev/net/tun and an unused name"
    )]
    Tap { name: String, cause: io::Error },
    #[error("cannot listen for drivers: {0}")]
    Listen(io::Error),
    #[error("{device} has failed or been removed")]
    DeviceGone { device: String },
    #[error("a TAP device has been deleted ({0})")]
    TapGone(io::Error),
    #[error("cannot wait for frames: {0}")]
    Wait(Errno),
    #[error(transparent)]
    Open(#[from] OpenError),
}

pub struct Gateway {
    links: Vec<Link>,
    listener: Option<Listener>,
    host: Tap,
    wire: Tap,
    port: OpenPort,
    place: Place,
    counters: GatewayCounters,
}

impl Gateway {
    /// Makes both TAP devices, which are down and have no address.
    pub fn open(options: &GatewayOptions) -> Result<Self, GatewayError> {
        let device = choose_device(options.device.as_deref())?;
        let first = Port::new(device.clone(), 1);
        let port = OpenPort::new(first.clone())?;
        let Some(gid_index) = port.routable_gid() else {
            return Err(GatewayError::NoAddress { device });
        };
        let most = port.message_limit().map_err(OpenError::from)? - ETHERNET_HEADER;
        let mtu = options.mtu.unwrap_or(most.min(ETHERNET_MTU));
        if !(SMALLEST_MTU..=most).contains(&mtu) {
            return Err(GatewayError::Mtu { device, most });
        }
        let tap = |name: &String| {
            Tap::create(name, mtu).map_err(|cause| GatewayError::Tap {
                name: name.clone(),
                cause,
            })
        };
        Ok(Self {
            links: Vec::new(),
            listener: None,
            host: tap(&options.interface)?,
            wire: tap(&options.wire)?,
            port,
            place: Place {
                port: first,
                gid_index,
                max_frame: ETHERNET_HEADER + mtu,
            },
            counters: GatewayCounters::default(),
        })
    }

    pub fn device(&self) -> &str {
        &self.place.port.device
    }

    pub fn mtu(&self) -> usize {
        self.place.max_frame - ETHERNET_HEADER
    }

    pub fn counters(&self) -> GatewayCounters {
        self.counters
    }

    /// Lets drivers find us. The interface must be in the calling thread's network namespace.
    pub fn listen(&mut self) -> Result<(), GatewayError> {
        let listener = self
            .host
            .index()
            .and_then(|index| Ok(Listener::bind(index)?));
        self.listener = Some(listener.map_err(GatewayError::Listen)?);
        Ok(())
    }

    /// Carries frames until `interruption` is readable. It can be called again.
    pub fn serve(&mut self, interruption: BorrowedFd<'_>) -> Result<(), GatewayError> {
        let mut buffer = vec![0; 1 << 16];
        let mut checked = Instant::now();
        loop {
            self.serve_links();
            self.forward_from_kernel(&mut buffer)
                .map_err(GatewayError::TapGone)?;
            self.forward_from_wire(&mut buffer)
                .map_err(GatewayError::TapGone)?;
            if checked.elapsed() >= CHECK_INTERVAL {
                checked = Instant::now();
                self.check_device()?;
            }
            if self.wait(interruption).map_err(GatewayError::Wait)? {
                return Ok(());
            }
        }
    }

    fn serve_links(&mut self) {
        if let Some(Ok(control)) = self.listener.as_ref().map(Listener::accept) {
            self.links.push(Link::new(control));
        }
        self.links.retain_mut(|link| {
            link.serve(&self.place, &self.wire, &mut self.counters)
                .is_ok()
        });
    }

    fn forward_from_kernel(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        for _ in 0..BURST {
            let Some(frame) = self.host.read(buffer)? else {
                break;
            };
            self.counters.from_kernel += 1;
            self.counters.undeliverable += u64::from(!self.wire.write(frame));
        }
        Ok(())
    }

    fn forward_from_wire(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        for _ in 0..BURST {
            let Some(frame) = self.wire.read(buffer)? else {
                break;
            };
            if self.steer(frame) {
                continue;
            }
            match self.host.write(frame) {
                true => self.counters.to_kernel += 1,
                false => self.counters.undeliverable += 1,
            }
        }
        self.links.iter_mut().for_each(Link::flush);
        Ok(())
    }

    /// Says whether the frame is taken from the kernel, which a multicast one never is.
    fn steer(&mut self, frame: &[u8]) -> bool {
        let Some(connection) = connection_of(frame) else {
            return false;
        };
        let (port, shared) = (
            Flow {
                remote: None,
                ..connection
            },
            connection.local_address.is_multicast(),
        );
        let exact = !shared
            && self
                .links
                .iter()
                .any(|link| link.steers(&connection, frame));
        let mut taken = false;
        for link in &mut self.links {
            if link.steers(&connection, frame) || (!exact && link.steers(&port, frame)) {
                link.deliver(frame, &mut self.counters);
                taken = !shared;
            }
        }
        taken
    }

    fn check_device(&self) -> Result<(), GatewayError> {
        match self.port.is_usable() {
            true => Ok(()),
            false => Err(GatewayError::DeviceGone {
                device: self.device().to_owned(),
            }),
        }
    }

    /// Says whether it was interrupted.
    fn wait(&self, interruption: BorrowedFd<'_>) -> Result<bool, Errno> {
        let ours = [interruption, self.host.as_fd(), self.wire.as_fd()].into_iter();
        let all = ours
            .chain(self.listener.as_ref().map(AsFd::as_fd))
            .chain(self.links.iter().flat_map(Link::descriptors));
        let mut set: Vec<_> = all
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        match poll(&mut set, Timespec::try_from(CHECK_INTERVAL).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(!set[0].revents().is_empty()),
            Err(errno) => Err(errno),
        }
    }
}

fn choose_device(name: Option<&str>) -> Result<String, GatewayError> {
    let known = discovery::devices();
    let first = known.first().ok_or(GatewayError::NoDevice)?;
    let name = name.unwrap_or(first).to_owned();
    match known.contains(&name) {
        true => Ok(name),
        false => Err(GatewayError::UnknownDevice { name, known }),
    }
}
