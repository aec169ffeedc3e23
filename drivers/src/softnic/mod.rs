//! A software device with raw-packet queue pairs, on any Ethernet interface.
//!
//! It holds its caller to the rules of an mlx5 and answers with the same errors,
//! so the verbs driver meets here what it will meet on hardware. It has no thread:
//! frames leave inside `post_send`, and arrive inside the polling calls.
//!
//! It offers less than an mlx5 in these ways:
//! - Calls on one context must not overlap, except that flows may be made and destroyed at any time.
//! - A work request has one buffer.
//! - A flow masks whole fields, and cannot name a VLAN.
//! - Priorities count only between contexts that were opened from one `ibv_device`.
//! - A device has at most 29 queue pairs.
//! - Taking flows from the kernel also needs `CAP_NET_ADMIN`.
//!
//! It offers one thing more: a flow to the MAC address zero follows the interface's own.

mod abi;
mod completion;
#[cfg(feature = "inject-faults")]
pub mod faults;
mod flow_table;
mod nic;
mod pattern;
mod queue_pair;
mod regions;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use sidewire_host::Interface;

pub use abi::ENTRY_POINTS;
pub use wire::FragmentMarker;

use crate::driver::Parts;
use crate::verbs::Depth;
use crate::verbs::discovery::Port;
use crate::{DeviceError, DriverKind, OpenError, Tuning, verbs};

/// Each device has one port.
const PORT: u8 = 1;
const RECEIVE_BUFFERS: usize = 1024;

/// A panic cannot unwind through verbs' C functions, so poison means nothing here.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The name of the device on an interface.
pub fn device_name(interface: &str) -> String {
    format!("softnic_{interface}")
}

pub(crate) fn probe() -> Result<(), OpenError> {
    let held = sidewire_host::capabilities();
    if !(held.net_raw && held.net_admin) {
        return Err(OpenError::MissingCapability {
            driver: DriverKind::Softnic,
            capabilities: "CAP_NET_RAW and CAP_NET_ADMIN",
        });
    }
    wire::probe_nftables().map_err(nftables_error)
}

pub(crate) fn open(interface: &Interface, tuning: Tuning) -> Result<Parts, OpenError> {
    let port = Port::new(device_name(&interface.name), PORT);
    let depth = Depth::Exactly(tuning.receive_buffers.unwrap_or(RECEIVE_BUFFERS));
    verbs::open_on(&ENTRY_POINTS, port, interface.mtu, depth)
        .map_err(|error| explain(interface, error))
}

/// Verbs reports only an errno, so find out what was missing.
fn explain(interface: &Interface, error: OpenError) -> OpenError {
    match error {
        OpenError::Device(failure) if failure.is_exhaustion() => error,
        OpenError::DeviceUnreachable { .. } => {
            DeviceError::of("ibv_open_device")(Errno::NODEV).into()
        }
        _ => {
            let table = || wire::Table::new(&interface.name).map_err(nftables_error);
            probe().and_then(|()| table()).err().unwrap_or(error)
        }
    }
}

fn nftables_error(errno: Errno) -> OpenError {
    match DeviceError::of("nftables")(errno) {
        failure if failure.is_exhaustion() => failure.into(),
        _ => OpenError::NoNftables { errno },
    }
}
