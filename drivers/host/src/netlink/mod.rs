//! Blocking requests to the kernel over netlink, for any family.
//!
//! Attributes are read only when asked for, so one that a newer kernel adds or
//! lengthens cannot spoil the message around it.

mod message;
mod socket;

pub use message::{Attributes, Message, Request};
pub use socket::Socket;
