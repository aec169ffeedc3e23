//! The process that finishes our connections when this one has died.
//!
//! It reads the [`Store`] once our end of its lifeline has closed, and never before. Descriptors are
//! kept alive for it in the queues of two sockets, which we fill and empty without its help.
//!
//! The [`relay`] is a second such process, which is built and launched in the same way.

mod descriptor;
mod launch;
/// The library shares only this file with the guardian's program.
mod program {
    pub(crate) mod contract;
}
/// The root of that program, which the build script compiles. It is named here for `cargo fmt`.
#[cfg(false)]
mod program;
pub mod relay;
/// The root of the relay's program, likewise.
#[cfg(false)]
#[path = "program/relay/mod.rs"]
mod relay_program;
mod store;

use std::io::IoSlice;
use std::os::fd::{AsRawFd, RawFd};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL};
use program::contract;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use sidewire_sys::{PrivateFd, kernel};

pub use contract::{BUSY, NAME};
pub use store::{Store, large_bytes};

const PROGRAM: launch::Program = launch::Program {
    name: NAME,
    image: include_bytes!(concat!(env!("OUT_DIR"), "/guardian")),
    capabilities: contract::CAPABILITIES,
};
/// `SCM_MAX_FD`
const MOST_IN_A_MESSAGE: usize = 253;

/// Dropping it sends the guardian away.
pub struct Guardian {
    lifeline: PrivateFd,
    /// A pair of sockets, so each one's queue is filled through the other.
    rules: PrivateFd,
    transit: PrivateFd,
    /// How many messages the queue of `rules` has.
    messages: usize,
}

impl Guardian {
    pub fn start(store: &Store) -> Result<Self, Errno> {
        let pair = |kind| socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None);
        let (far_end, lifeline) = pair(SocketType::STREAM)?;
        let lifeline = PrivateFd::new(lifeline)?;
        let (rules, transit) = pair(SocketType::DGRAM)?;
        let (rules, transit) = (PrivateFd::new(rules)?, PrivateFd::new(transit)?);
        let mut given = [0; contract::TRANSIT + 1];
        given[contract::LIFELINE] = far_end.as_raw_fd();
        [given[contract::RECORDS], given[contract::BLOCKS]] = store.files();
        given[contract::RULES] = rules.as_raw_fd();
        given[contract::TRANSIT] = transit.as_raw_fd();
        launch::orphan(&PROGRAM, &given)?;
        Ok(Self {
            lifeline,
            rules,
            transit,
            messages: 0,
        })
    }

    /// False once somebody has killed it.
    pub fn is_alive(&self) -> bool {
        kernel::readiness(self.lifeline.as_raw_fd(), 0) == 0
    }

    /// Keeps these open, in place of the last ones, until the guardian has taken our connections over.
    /// The kernel would reset a connection whose flow rule went before that.
    pub fn hold_rules(&mut self, anchors: &[RawFd]) -> Result<(), Errno> {
        let old = std::mem::take(&mut self.messages);
        let held = (anchors.chunks(MOST_IN_A_MESSAGE))
            .try_for_each(|some| put(&self.transit, some).map(|()| self.messages += 1));
        (0..old).for_each(|_| take(&self.rules));
        held
    }

    /// For the kernel socket that a connection is moving into or out of, until [`Self::end_move`].
    /// Closed halfway by our death, it would end the stream early or drop what it holds.
    pub fn begin_move(&self, socket: RawFd) {
        if let Err(errno) = put(&self.rules, &[socket]) {
            tracing::debug!("the guardian cannot follow a move: {errno}");
        }
    }

    pub fn end_move(&self) {
        take(&self.transit);
    }

    /// For a process that is about to lose its capabilities, and can still write to the store.
    pub fn demote(&self) {
        self.order(contract::DEMOTE);
    }

    fn order(&self, order: u8) {
        let (lifeline, flags) = (self.lifeline.as_raw_fd(), MSG_DONTWAIT | MSG_NOSIGNAL);
        let _ = kernel::send(lifeline, &[IoSlice::new(&[order])], &[], &[], flags);
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let _ = self.hold_rules(&[]);
        self.order(contract::DISMISS);
    }
}

fn put(through: &PrivateFd, descriptors: &[RawFd]) -> Result<(), Errno> {
    kernel::send_descriptors(through.as_raw_fd(), &[], descriptors)
}

/// A message that is read with no room for its descriptors lets them go.
fn take(from: &PrivateFd) {
    let _ = kernel::receive_envelope(from.as_raw_fd(), &mut [], 0);
}
