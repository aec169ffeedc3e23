//! The host's network tables and packet filters.
//!
//! This crate runs inside someone else's process. It makes raw system calls,
//! starts no thread, and opens everything close-on-exec.

mod capabilities;
mod changes;
pub mod conntrack;
pub mod firewall;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod host;
mod interface;
mod metrics;
mod neighbour;
pub mod netlink;
mod route;
pub mod sockets;
mod subscribers;
pub mod sysctl;
mod transport;
mod watch;

pub use capabilities::{Capabilities, capabilities};
pub use changes::Change;
pub use host::Host;
pub use interface::{Ineligible, Interface, InterfaceKind};
pub use metrics::Metrics;
pub use neighbour::Neighbour;
pub use route::{Ports, Route, RouteKind, RouteQuery, Selectors, TunedRoute};
pub use subscribers::Subscribers;
pub use watch::LinkWatch;
