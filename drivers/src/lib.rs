//! The devices that carry sidewire's frames.

mod bpf;
mod driver;
mod error;
mod headers;
mod kind;
mod mapping;
mod open;
mod overruns;
pub mod prefetch;
pub mod softnic;
mod steered;
mod sysfs;
mod tuning;
mod ud;
mod verbs;
mod xdp;

pub use driver::{
    Checksums, Clock, Counters, Cut, Device, DeviceError, Flow, FlowId, Frame, Gaps, NewQueue,
    Offloads, Protocol, Queue, QueueId, TransmitError,
};
pub use error::OpenError;
pub use headers::{
    IPV4_MORE_FRAGMENTS, IPV4_OFFSET, IPV6_EXTENSIONS, IPV6_FRAGMENT, IPV6_OFFSET, group_mac,
};
pub use kind::{DriverKind, UnknownDriver};
pub use open::{Opened, load_libraries, open, open_tuned, probe, survey};
pub use overruns::PortOverruns;
pub use softnic::FragmentMarker;
pub use tuning::Tuning;
pub use ud::{Gateway, GatewayCounters, GatewayError, GatewayOptions};
pub use verbs::{AsyncEvent, EntryPoints, PortDrops};
