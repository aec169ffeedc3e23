//! Timing round trips between an echo server on the near host and a plain
//! Linux peer on the far one.

mod cores;
mod latencies;
mod peer;
mod server;
mod session;

use std::fmt;
use std::str::FromStr;

pub use cores::{Core, Cores};
pub use latencies::{Latencies, median_ratio};
pub use server::{Waiting, announce, serve};
pub use session::{Session, Turn};

/// The bytes in each request and in each reply.
pub const MESSAGE_LENGTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        })
    }
}

impl FromStr for Protocol {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_uppercase().as_str() {
            "TCP" => Ok(Self::Tcp),
            "UDP" => Ok(Self::Udp),
            _ => Err("use tcp or udp"),
        }
    }
}
