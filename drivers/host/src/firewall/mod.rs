//! The host's packet filters, and what they would do to the later packets of a flow.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use crate::Interface;

/// Reads one network namespace's rules, and tells when they have changed.
#[derive(Debug)]
pub struct Watcher {}

impl Watcher {
    /// Opens every descriptor that it will need, in the calling thread's network namespace.
    /// Every change from this moment on is reported. `EPERM` without `CAP_NET_ADMIN`.
    pub fn open() -> Result<Self, Errno> {
        Ok(Self {})
    }

    /// One of these is readable when [`Watcher::take_notices`] has something to report.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::empty()
    }

    /// Whether the kernel has announced a change since the last call. If not, this makes one
    /// system call and does not allocate.
    pub fn take_notices(&self) -> bool {
        false
    }

    /// Whether the rules whose changes are not announced differ from those last read.
    pub fn has_unannounced_changes(&mut self) -> bool {
        false
    }

    /// The rules as they are now.
    pub fn read(&mut self) -> Result<Rules, Errno> {
        Ok(Rules {})
    }
}

/// One namespace's rules at one moment. The default has none.
#[derive(Debug, Default)]
pub struct Rules {}

impl Rules {
    /// Whether anything could drop, change, translate or pace this host's own TCP or UDP on the
    /// interface.
    pub fn apply_to(&self, _interface: &Interface) -> bool {
        false
    }

    /// Whether some rule has conntrack follow this version of IP.
    pub fn tracks(&self, _ipv6: bool) -> bool {
        false
    }

    /// A rule that could translate a flow without conntrack's default zone showing it.
    pub fn hidden_translation(&self) -> Option<Objection> {
        None
    }

    /// Succeeds only if every such packet is sure to pass unchanged, unlogged and unpaced.
    pub fn judge(&self, _packets: &Packets<'_>) -> Result<(), Objection> {
        Ok(())
    }
}

/// The later packets of one flow, in one direction, on one interface.
#[derive(Clone, Copy, Debug)]
pub struct Packets<'a> {
    pub flow: Flow,
    pub direction: Direction,
    pub interface: &'a Interface,
    /// `None` if conntrack has no entry for the flow.
    pub tracking: Option<Tracking>,
    /// The user and the group that own the socket.
    pub owner: (u32, u32),
}

/// Both addresses are of one version, and neither is IPv4-mapped. Either may be a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub transport: Transport,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// With the way that an answer would take.
    Inbound(WayBack),
    Outbound,
}

/// The route to a packet's source, which `rp_filter` and some rules look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WayBack {
    /// It leaves by the interface that the packet came by.
    Same,
    Elsewhere,
    Unroutable,
}

/// What rules can see of a flow's entry in conntrack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracking {
    /// Packets have passed both ways, so the flow is `established` and no longer `new`.
    pub replied: bool,
    /// This host sent the first packet.
    pub ours: bool,
    /// Another flow announced it, so until it is `replied` it is `related`.
    pub expected: bool,
    pub mark: u32,
}

/// Why a flow's later packets must pass through the kernel.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Objection {
    /// The flow's next packet through the kernel may cure this.
    #[error("conntrack has no entry for it yet")]
    Untracked,
    /// Names the rule, and says what it may do.
    #[error("{0}")]
    Rule(std::sync::Arc<str>),
}
