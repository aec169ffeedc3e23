//! Two hosts in anonymous network namespaces, joined by a veth pair.
//!
//! A lab has no name in the file system and runs no other program, so any
//! number can exist at once and none outlives its process.
//!
//! ```
//! use std::net::{TcpListener, TcpStream};
//!
//! let lab = sidewire_lab::Lab::new()?;
//! let listener = lab.far.run(|| TcpListener::bind((lab.far.ipv4(), 0)))?;
//! let address = listener.local_addr()?;
//! let _stream = lab.near.run(|| TcpStream::connect(address))?;
//! assert!(lab.near.counters()?.tcp_out > 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod card;
mod counters;
pub mod echo;
mod error;
mod host;
mod interface;
mod lab;
mod namespace;
mod netlink;
mod offloads;
mod ports;
mod process;
mod relay;
mod tap;

pub use card::Card;
pub use counters::Counters;
pub use error::Error;
pub use host::Host;
pub use interface::Interface;
pub use lab::{Lab, Link};
pub use namespace::become_privileged;
pub use process::Process;
pub use tap::Tap;
