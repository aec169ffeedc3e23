//! Datagram queue pairs that talk to each other on one RoCE port.

use std::mem::zeroed;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_port_attr, ud_t};
use rustix::rand::{GetRandomFlags, getrandom};

use super::Queues;
use crate::verbs::context::Context;
use crate::verbs::discovery::Port;
use crate::verbs::entry_points::{Owned, check, extended};
use crate::verbs::events::Source;
use crate::verbs::objects::{Objects, Shape};
use crate::verbs::queue_pair::Transport;
use crate::verbs::{library, portable};
use crate::{DeviceError, OpenError};

/// A key with its top bit set is the kernel's to give.
const UNPRIVILEGED_KEYS: u32 = u32::MAX >> 1;
const RECEIVE_BUFFERS: usize = 1024;

/// All that is needed to open a queue pair beside another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) port: Port,
    pub(crate) gid_index: u8,
    pub(crate) max_frame: usize,
}

/// What a sender must know of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) number: u32,
    pub(crate) key: u32,
}

/// A port that is held open, to learn about it and to notice its removal.
pub(crate) struct OpenPort(Context);

impl OpenPort {
    pub(crate) fn new(port: Port) -> Result<Self, OpenError> {
        Context::open(&library::load()?, port).map(Self)
    }

    /// The longest datagram. A longer one would complete and vanish.
    pub(crate) fn message_limit(&self) -> Result<usize, DeviceError> {
        let context = self.0.as_ptr();
        // SAFETY: the context is open, and the attributes are plain numbers of the size given.
        let attributes = unsafe {
            let mut attributes: ibv_port_attr = zeroed();
            let query = extended!(context, query_port)?;
            let code = query(
                context,
                self.0.port().number,
                &mut attributes,
                size_of::<ibv_port_attr>(),
            );
            check("ibv_query_port", code).map(|()| attributes)
        }?;
        // `IBV_MTU_256` is 1, and each next value doubles it.
        Ok(128 << attributes.active_mtu.min(5))
    }

    /// The GID of an address that the port's interface really has, IPv4 for
    /// choice. Of two for one address, the later is RoCE v2's.
    pub(crate) fn routable_gid(&self) -> Option<u8> {
        let gids = (0..=u8::MAX).map_while(|index| Some((index, gid(&self.0, index).ok()?)));
        let usable = gids.filter(|(_, gid)| !gid.is_unspecified() && !gid.is_unicast_link_local());
        usable
            .max_by_key(|(_, gid)| gid.to_ipv4_mapped().is_some())
            .map(|(index, _)| index)
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.0.check_events().is_ok() && self.0.is_present()
    }
}

impl Queues {
    /// Its key is random, so that nobody else on the network can send to it.
    pub(crate) fn open_datagram(place: &Place) -> Result<(Self, Address), OpenError> {
        let mut random = [0; 4];
        getrandom(&mut random, GetRandomFlags::INSECURE).map_err(DeviceError::of("getrandom"))?;
        let key = u32::from_ne_bytes(random) & UNPRIVILEGED_KEYS;
        let OpenPort(device) = OpenPort::new(place.port.clone())?;
        let shape = Shape {
            transport: Transport::Datagram { key },
            max_frame: place.max_frame,
            depth: RECEIVE_BUFFERS,
        };
        let stamps = portable::stamps(&device);
        let objects = Objects::new(&Arc::new(device), shape, stamps)?;
        let number = objects.number();
        // SAFETY: the objects are new, and the queues keep them.
        let queues = unsafe {
            let rings = portable::rings(&objects);
            Self::open(objects, rings)
        }?;
        Ok((queues, Address { number, key }))
    }

    /// Sends every frame to `peer`. Call it once, before the first.
    pub(crate) fn connect(&mut self, place: &Place, peer: Address) -> Result<(), DeviceError> {
        let device = self.objects.context();
        // SAFETY: the attributes are plain numbers.
        let mut attributes = ibv_ah_attr {
            is_global: 1,
            port_num: place.port.number,
            ..unsafe { zeroed() }
        };
        attributes.grh.dgid.raw = gid(device, place.gid_index)?.octets();
        attributes.grh.sgid_index = place.gid_index;
        attributes.grh.hop_limit = 1;
        // SAFETY: the domain is live, and outlives the handle.
        let route = unsafe {
            let route = (device.verbs().create_ah)(device.domain(), &mut attributes);
            Owned::new("ibv_create_ah", route, device.verbs().destroy_ah)
        }?;
        self.sender.ring().address_to(ud_t {
            ah: route.as_ptr(),
            remote_qpn: peer.number,
            remote_qkey: peer.key,
        });
        self.objects.keep_route(route);
        Ok(())
    }

    /// Makes the queues fail, and wake their sleeper, once the peer of `control` has closed it.
    pub(crate) fn watch_gateway(&self, control: BorrowedFd<'_>) -> Result<(), DeviceError> {
        self.events.watch(control, Source::Gateway)
    }

    /// How many receives have ever been posted: the peer may send that many frames in all.
    pub(crate) fn credit(&self) -> u64 {
        self.receiver.posted()
    }

    /// How many frames have ever been committed.
    pub(crate) fn committed(&self) -> u64 {
        self.sender.committed()
    }
}

fn gid(device: &Context, index: u8) -> Result<Ipv6Addr, DeviceError> {
    let mut gid = ibv_gid { raw: [0; 16] };
    // SAFETY: the context is open, and a GID is 16 plain bytes.
    unsafe {
        let code = (device.verbs().query_gid)(
            device.as_ptr(),
            device.port().number,
            index.into(),
            &mut gid,
        );
        check("ibv_query_gid", code).map(|()| gid.raw.into())
    }
}
