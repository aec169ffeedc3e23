//! TCP between two programs on this host, through shared memory. `docs/same-host.md` has the behaviour.
//!
//! A *local* connection starts in the kernel. Its two ends find each other in a [`Meeting`], and each
//! then has a [`Ring`]. The kernel's connection stays open beside it, and takes the stream back.

mod channel;
mod firewall;
pub(crate) mod kernel_stream;
mod mapping;
mod meeting;
mod probes;
mod ring;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use sidewire_sys::address::{Family, Name};
use sidewire_sys::kernel;

pub(crate) use firewall::Firewall;

pub(crate) use meeting::{Ends, Meeting, Turn};
pub(crate) use ring::{Remains, Ring};

/// Whether a connection to `address` would stay on this host. A wrong yes costs one look for the peer.
pub(crate) fn is_on_this_host(address: IpAddr) -> bool {
    let family = Family::of(address);
    let name = Name::new(family, SocketAddr::new(address, 0));
    let can_bind = || {
        let trial = kernel::own_socket(family.raw(), libc::SOCK_DGRAM, 0)?;
        kernel::bind(trial.as_raw_fd(), name.as_bytes())
    };
    address.is_loopback() || !address.is_multicast() && can_bind().is_ok()
}
