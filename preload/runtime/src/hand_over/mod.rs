//! Moving live sockets between our stack and the kernel, in both directions.
//!
//! Before anything that we cannot follow uses a socket, it is handed back and becomes *shared*.
//! Once this process alone holds it again, it is adopted.

mod adoption;
mod back;
pub(crate) mod heir;
pub(crate) mod holders;
pub(crate) mod in_flight;
mod leaving;
mod loopback;
pub(crate) mod marks;
mod processes;
mod sharing;
pub(crate) mod spawning;
mod time_wait;

use std::fmt;

use rustix::io::Errno;

pub(crate) use adoption::{Newcomer, is_permitted};
pub(crate) use sharing::{Sharing, is_reviewing};

/// Why a connection could not be handed back, and the fix.
pub(crate) struct Impossible(pub(crate) Errno);

impl fmt::Display for Impossible {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Errno::PERM => formatter.write_str(
                "moving a connection to the kernel needs CAP_NET_ADMIN; \
                 grant it, and use --keep-caps if the program drops root",
            ),
            errno => write!(
                formatter,
                "the kernel would not take the connection ({errno}); run this program without sidewire"
            ),
        }
    }
}
