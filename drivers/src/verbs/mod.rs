//! Frames over a verbs queue pair. Every call goes through [`EntryPoints`], and
//! nothing here knows whether libibverbs or softnic is behind them.

mod burst;
mod clock;
mod completion;
mod context;
pub(crate) mod discovery;
mod entry_points;
mod events;
mod flow;
pub(crate) mod library;
mod mappings;
mod mlx5;
mod mlx5dv;
mod objects;
mod pool;
mod portable;
mod queue_pair;
mod queues;
mod raw_packet;
mod receiver;
mod rings;
mod sender;
mod sizing;

use rdma_sys::ibv_device_cap_flags;
use sidewire_host::Interface;

pub use entry_points::{AsyncEvent, EntryPoints, PortDrops};
pub(crate) use queues::{Queues, datagram};
pub(crate) use sizing::Depth;

use self::completion::Stamps;
use self::context::Context;
use crate::driver::Parts;
use crate::{DriverKind, OpenError, Tuning};

/// Opens a context to see what the device can do, but no queue pair.
pub(crate) fn probe(interface: &Interface) -> Result<Context, OpenError> {
    let port = discovery::find(interface).ok_or_else(|| OpenError::NoRdmaDevice {
        interface: interface.name.clone(),
    })?;
    let device = port.device.clone();
    let unsuitable = |lack| OpenError::UnsuitableDevice {
        device: device.clone(),
        lack,
    };
    if !discovery::may_have_raw_packet(&port) {
        return Err(OpenError::NoRawPacket { device });
    }
    if discovery::is_mlx4(&port) {
        return Err(unsuitable("flow rules for IPv6 or for shared multicast"));
    }
    if !sidewire_host::capabilities().net_raw {
        return Err(OpenError::MissingCapability {
            driver: DriverKind::Verbs,
            capabilities: "CAP_NET_RAW",
        });
    }
    let context = Context::open(&library::load()?, port)?;
    if completion::create(&context, 1, None, Stamps::None).is_err_and(|it| it.is_refusal()) {
        return Err(unsuitable("extended completion queues"));
    }
    match context.has(ibv_device_cap_flags::IBV_DEVICE_MANAGED_FLOW_STEERING)? {
        true => Ok(context),
        false => Err(unsuitable("flow rules")),
    }
}

pub(crate) fn open(interface: &Interface, tuning: Tuning) -> Result<Parts, OpenError> {
    let depth = tuning
        .receive_buffers
        .map_or(Depth::Deepest, Depth::Exactly);
    let plan = raw_packet::Plan {
        mac: Some(interface.mac),
        mtu: interface.mtu,
        depth,
        is_direct: !tuning.is_portable,
    };
    raw_packet::open(probe(interface)?, plan)
}

/// The same driver on other entry points. Its flow rules name the MAC address zero, which softnic
/// takes for whatever address the interface has at the time.
pub(crate) fn open_on(
    verbs: &EntryPoints,
    port: discovery::Port,
    mtu: u32,
    depth: Depth,
) -> Result<Parts, OpenError> {
    let plan = raw_packet::Plan {
        mac: None,
        mtu,
        depth,
        is_direct: false,
    };
    raw_packet::open(Context::open(verbs, port)?, plan)
}
