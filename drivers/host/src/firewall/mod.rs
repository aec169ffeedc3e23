//! The host's packet filters, and what they would do to the later packets of a flow.
//!
//! A [`Watcher`] reduces nftables and iptables-legacy to one form of ruleset. [`Rules::judge`]
//! runs a flow through it, with "maybe" for whatever differs from one packet to the next.

mod bpf;
mod cgroup;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod judge;
mod legacy;
mod links;
mod nftables;
mod packet;
mod priority;
mod ruleset;
mod set;
mod tcx;
mod truth;
mod verdict;
mod watcher;
mod xtables;

use std::net::SocketAddr;

pub use crate::transport::Transport;
pub use tcx::{PROGRAM_NAME, note_own_program};
pub use watcher::Watcher;

use crate::Interface;
use links::Links;
use ruleset::{Field, Ruleset};
use verdict::Effect;

/// The most bytes that are read of nftables, and again of iptables-legacy. That is about
/// 20,000 rules, or half a million addresses in sets.
pub const LARGEST_RULESET: usize = 8 << 20;

/// One namespace's rules at one moment. The default has none.
#[derive(Debug, Default)]
pub struct Rules {
    ruleset: Ruleset,
    links: Links,
    cgroup: cgroup::Programs,
    /// The process's `net_prio` cgroup gives its packets one.
    has_priority: bool,
    hidden_translation: Option<Objection>,
}

impl Rules {
    fn new(mut ruleset: Ruleset) -> Self {
        ruleset.arrange();
        let cause = ruleset.find(&[Effect::Zone, Effect::Rewrite]);
        Self {
            ruleset,
            links: Links::default(),
            cgroup: cgroup::Programs::default(),
            has_priority: false,
            hidden_translation: cause.map(|cause| Objection::Rule(cause.into())),
        }
    }

    /// Whether anything could drop, change, translate or pace this host's own TCP or UDP on the
    /// interface.
    pub fn apply_to(&self, interface: &Interface) -> bool {
        let mut bases = self.ruleset.bases.iter();
        self.links.apply_to(interface)
            || self.cgroup_objection(interface).is_some()
            || bases.any(|base| base.is_on(interface.index, &interface.name))
    }

    /// Whether some rule has conntrack follow this version of IP.
    pub fn tracks(&self, ipv6: bool) -> bool {
        self.ruleset.tracks[usize::from(ipv6)]
    }

    /// Whether a change of an entry's mark in conntrack could change a verdict.
    pub fn reads_marks(&self) -> bool {
        self.ruleset.reads(Field::ConntrackMark)
    }

    /// A rule that could translate a flow without conntrack's default zone showing it.
    pub fn hidden_translation(&self) -> Option<Objection> {
        self.hidden_translation
            .clone()
            .or_else(|| self.cgroup.translation())
    }

    /// A qdisc, tc filter or BPF program that keeps all of an interface's flows, in one direction
    /// or in both, with the kernel.
    pub fn obstacle_on(&self, interface: &Interface) -> Option<Objection> {
        (self.cgroup_objection(interface)).or_else(|| self.links.obstacle_on(interface))
    }

    fn cgroup_objection(&self, interface: &Interface) -> Option<Objection> {
        self.cgroup.objection().or_else(|| {
            let effect = (self.effect_of_priority(interface)).filter(|_| self.has_priority)?;
            let cause = format!("the process's net_prio cgroup gives it a priority, and {effect}");
            Some(Objection::Rule(cause.into()))
        })
    }

    /// How a socket's priority may choose a frame's hardware queue or tag on the interface. A rule
    /// that reads the priority is judged as one that may or may not match.
    pub fn effect_of_priority(&self, interface: &Interface) -> Option<Objection> {
        self.links.effect_of_priority(interface)
    }

    /// Succeeds only if every such packet is sure to pass unchanged, unlogged and unpaced.
    pub fn judge(&self, packets: &Packets<'_>) -> Result<(), Objection> {
        self.walk(packets, false)
    }

    /// The same for a flow's first packet too, which also meets the NAT chains.
    pub fn judge_first(&self, packets: &Packets<'_>) -> Result<(), Objection> {
        self.walk(packets, true)
    }

    fn walk(&self, packets: &Packets<'_>, is_first: bool) -> Result<(), Objection> {
        // No packet comes from a group, so a multicast flow has only one direction.
        if packets.source_and_destination().0.ip().is_multicast() {
            return Ok(());
        }
        (self.cgroup_objection(packets.interface)).map_or(Ok(()), Err)?;
        self.links.judge(packets)?;
        judge::judge(&self.ruleset, packets, is_first)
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

impl Packets<'_> {
    /// No group has this number.
    pub const UNKNOWN_GROUP: u32 = u32::MAX;
}

impl Packets<'_> {
    fn source_and_destination(&self) -> (SocketAddr, SocketAddr) {
        match self.direction {
            Direction::Inbound(_) => (self.flow.remote, self.flow.local),
            Direction::Outbound => (self.flow.local, self.flow.remote),
        }
    }
}

/// Both addresses are of one version, and neither is IPv4-mapped. Either may be a multicast group.
/// The remote one is neither this host's nor a subnet's broadcast address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub transport: Transport,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Flow {
    pub fn new(transport: Transport, (local, remote): (SocketAddr, SocketAddr)) -> Self {
        Self {
            transport,
            local,
            remote,
        }
    }
}

/// The bits of an entry's status in conntrack.
pub(crate) mod status {
    pub(crate) const EXPECTED: u32 = 1;
    pub(crate) const SEEN_REPLY: u32 = 2;
    pub(crate) const ASSURED: u32 = 4;
    pub(crate) const CONFIRMED: u32 = 8;
    /// Source NAT, destination NAT and sequence adjustment.
    pub(crate) const TRANSLATED: u32 = 0x70;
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

/// What rules can see of a flow's entry in conntrack. The default is that of a peer's new flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
