//! What a case's process says to the runner, one line at a time.

use std::fmt::{self, Display, Formatter};

pub enum Line {
    Observation(Observation),
    /// Sidewire must print this text on standard error.
    Warning(String),
    /// The kernel must carry no more for this connection.
    OnRing(Reading),
    /// From here on it may.
    OffRing(Reading),
    /// Who carries the traffic from here on. This and the rest wait for a reply.
    Carrier(Carrier),
    /// Run a command in the network namespace at this path.
    Command {
        namespace: String,
        words: String,
    },
    AddLink,
    /// Send the number at this JSON pointer in `sidewire stat`, or 0. `true` is 1.
    Stat(String),
    /// Wait until the connection is on a ring in the process with this ID.
    AwaitRing(u32, Ports),
    /// The same, but only in a stretch that is sidewire's.
    AwaitClaimedRing(u32, Ports),
}

/// Names a connection within one host, from either end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports(u32);

impl Ports {
    pub fn of(one: u16, other: u16) -> Self {
        Self(u32::from(one.min(other)) << 16 | u32::from(one.max(other)))
    }
}

/// How many bytes the kernel has carried for a connection so far, both ways.
pub struct Reading {
    pub ports: Ports,
    pub bytes: u64,
}

impl Reading {
    fn parse(ports: &str, bytes: &str) -> Option<Self> {
        Some(Self {
            ports: Ports(ports.parse().ok()?),
            bytes: bytes.parse().ok()?,
        })
    }
}

pub struct Observation {
    pub what: String,
    pub value: String,
    /// The value that sidewire is known to give instead of Linux's.
    pub known: Option<String>,
}

/// Who must carry a case's traffic when it runs under sidewire. On rings only `Sidewire` claims
/// anything, and that is about each connection's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Carrier {
    /// The kernel handles no TCP segment and no UDP datagram. Every case starts so.
    Sidewire,
    /// The kernel discards its copies of multicast, and handles nothing else.
    Sharing,
    /// The kernel handles some.
    Kernel,
    /// Nothing is claimed.
    Either,
}

impl Display for Line {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        match self {
            Self::Observation(Observation { what, value, known }) => {
                write!(formatter, "see\t{what}\t{value}")?;
                known
                    .iter()
                    .try_for_each(|known| write!(formatter, "\t{known}"))
            }
            Self::Warning(text) => write!(formatter, "warning\t{text}"),
            Self::Carrier(carrier) => write!(formatter, "carrier\t{carrier:?}"),
            Self::Command { namespace, words } => {
                write!(formatter, "command\t{namespace}\t{words}")
            }
            Self::Stat(pointer) => write!(formatter, "stat\t{pointer}"),
            Self::OnRing(it) => write!(formatter, "on\t{}\t{}", it.ports.0, it.bytes),
            Self::OffRing(it) => write!(formatter, "off\t{}\t{}", it.ports.0, it.bytes),
            Self::AwaitRing(pid, ports) => write!(formatter, "ring\t{pid}\t{}", ports.0),
            Self::AwaitClaimedRing(pid, ports) => write!(formatter, "claimed\t{pid}\t{}", ports.0),
            Self::AddLink => write!(formatter, "link"),
        }
    }
}

impl Line {
    pub fn parse(line: &str) -> Option<Self> {
        Some(match line.split('\t').collect::<Vec<_>>()[..] {
            ["see", what, value, ref known @ ..] => Self::Observation(Observation {
                what: what.into(),
                value: value.into(),
                known: known.first().map(|known| known.to_string()),
            }),
            ["warning", text] => Self::Warning(text.into()),
            ["carrier", "Sidewire"] => Self::Carrier(Carrier::Sidewire),
            ["carrier", "Sharing"] => Self::Carrier(Carrier::Sharing),
            ["carrier", "Kernel"] => Self::Carrier(Carrier::Kernel),
            ["carrier", "Either"] => Self::Carrier(Carrier::Either),
            ["command", namespace, words] => Self::Command {
                namespace: namespace.into(),
                words: words.into(),
            },
            ["stat", pointer] => Self::Stat(pointer.into()),
            ["on", ports, bytes] => Self::OnRing(Reading::parse(ports, bytes)?),
            ["off", ports, bytes] => Self::OffRing(Reading::parse(ports, bytes)?),
            ["ring", pid, ports] => Self::AwaitRing(pid.parse().ok()?, Ports(ports.parse().ok()?)),
            ["claimed", pid, ports] => {
                Self::AwaitClaimedRing(pid.parse().ok()?, Ports(ports.parse().ok()?))
            }
            ["link"] => Self::AddLink,
            _ => return None,
        })
    }
}
