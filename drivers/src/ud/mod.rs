//! Ethernet frames in datagram queue pairs, for RDMA devices without raw-packet ones.
//!
//! ```text
//! driver ══ queue pairs ══╗
//!                      gateway ── wire TAP ── Ethernet
//! kernel ── host TAP ─────╝
//! ```
//!
//! The gateway plays the NIC: it steers the wire's frames to a driver or to the
//! kernel. A queue pair drops a datagram that finds no receive, and counts nothing,
//! so each end sends only as many frames as the other has posted receives.

mod control;
mod driver;
mod gateway;

pub(crate) use driver::{open, probe};
pub use gateway::{Gateway, GatewayCounters, GatewayError, GatewayOptions};
