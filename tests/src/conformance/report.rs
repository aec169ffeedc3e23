//! What a case's process says to the runner, one line at a time.

use std::fmt::{self, Display, Formatter};

pub enum Line {
    Observation(Observation),
    /// Sidewire must print this text on standard error.
    Warning(String),
    /// Who carries the traffic from here on. This and the rest wait for a reply.
    Carrier(Carrier),
    /// Run a command in the network namespace at this path.
    Command {
        namespace: String,
        words: String,
    },
    AddLink,
    /// Send the number at this JSON pointer in `sidewire stat`, or 0.
    Stat(String),
}

pub struct Observation {
    pub what: String,
    pub value: String,
    /// The value that sidewire is known to give instead of Linux's.
    pub known: Option<String>,
}

/// Who must carry a case's traffic when it runs under sidewire.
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
            ["link"] => Self::AddLink,
            _ => return None,
        })
    }
}
