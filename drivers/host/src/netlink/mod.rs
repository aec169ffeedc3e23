//! Requests to the kernel over netlink, for any family.
//!
//! `netlink-packet-core` does the framing. Its siblings for rtnetlink and `sock_diag` do not suit
//! a preloaded library: they decode every attribute and fail the whole message on one that they
//! cannot, so a newer kernel could hide a link from us. As of `netlink-packet-route` 0.34 they also
//! need an older, second copy of the core crate. Here an attribute is read only when asked for.

mod message;
mod socket;

pub use message::{Attributes, Message, Request, family};
pub use socket::Socket;
