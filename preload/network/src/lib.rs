//! A process's side of the host's network: the devices that it has open, the flows that it has taken
//! from the kernel, and what the firewall says of them. There is one [`Network`], which all engines
//! share. It is off the hot path, and knows of the program's sockets only their keys.

mod icmp;
mod loopback;
mod markers;
mod network;
mod reasons;

pub use loopback::await_delivery;
pub use markers::await_guardians;
pub use network::*;
pub use reasons::Reasons;
