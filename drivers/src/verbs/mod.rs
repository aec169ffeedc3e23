//! Frames over a verbs queue pair. Every call goes through [`EntryPoints`], and
//! nothing here knows whether libibverbs or softnic is behind them.

mod burst;
mod completion;
mod context;
pub(crate) mod discovery;
mod entry_points;
mod events;
mod flow;
pub(crate) mod library;
mod pool;
mod queue_pair;
mod queues;
mod raw_packet;
mod receiver;
mod sender;

use sidewire_host::Interface;

pub use entry_points::{AsyncEvent, EntryPoints, PortDrops};
pub(crate) use queues::{Queues, datagram};
pub(crate) use raw_packet::open as open_raw_packet;

use crate::driver::Parts;
use crate::{DriverKind, OpenError};

/// Finds the interface's hardware without opening it.
pub(crate) fn probe(interface: &Interface) -> Result<(EntryPoints, discovery::Port), OpenError> {
    let port = discovery::find(interface).ok_or_else(|| OpenError::NoRdmaDevice {
        interface: interface.name.clone(),
    })?;
    if !discovery::may_have_raw_packet(&port) {
        return Err(OpenError::NoRawPacket {
            device: port.device,
        });
    }
    if !sidewire_host::capabilities().net_raw {
        return Err(OpenError::MissingCapability {
            driver: DriverKind::Verbs,
            capabilities: "CAP_NET_RAW",
        });
    }
    Ok((library::load()?, port))
}

pub(crate) fn open(interface: &Interface) -> Result<Parts, OpenError> {
    let (verbs, port) = probe(interface)?;
    open_raw_packet(&verbs, port, interface, Some(interface.mac))
}
