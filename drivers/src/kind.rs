//! The drivers by name.

use std::fmt;
use std::str::FromStr;

use rustix::thread::CapabilitySet;

/// A value of `--driver`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum DriverKind {
    /// The best one that the interface has.
    #[default]
    Auto,
    /// A raw-packet queue pair on a RoCE NIC.
    Verbs,
    /// The verbs driver on a software device.
    Softnic,
    /// A datagram queue pair to `sidewire gateway`.
    Ud,
    /// AF_XDP.
    Xdp,
}

impl DriverKind {
    pub const ALL: [Self; 5] = [Self::Auto, Self::Verbs, Self::Softnic, Self::Ud, Self::Xdp];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Verbs => "verbs",
            Self::Softnic => "softnic",
            Self::Ud => "ud",
            Self::Xdp => "xdp",
        }
    }

    /// What opening it may take beyond `CAP_NET_RAW` and `CAP_NET_ADMIN`.
    pub fn extra_capabilities(self) -> CapabilitySet {
        match self {
            Self::Softnic => CapabilitySet::empty(),
            Self::Verbs | Self::Ud => CapabilitySet::IPC_LOCK,
            Self::Auto | Self::Xdp => CapabilitySet::IPC_LOCK | CapabilitySet::BPF,
        }
    }
}

impl fmt::Display for DriverKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A name that is none of `DriverKind::ALL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the drivers are {}", DriverKind::ALL.map(DriverKind::name).join(", "))]
pub struct UnknownDriver;

impl FromStr for DriverKind {
    type Err = UnknownDriver;

    fn from_str(name: &str) -> Result<Self, UnknownDriver> {
        let mut kinds = Self::ALL.into_iter();
        kinds.find(|kind| kind.name() == name).ok_or(UnknownDriver)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_parses_back() {
        for kind in DriverKind::ALL {
            assert_eq!(kind.to_string().parse(), Ok(kind));
        }
    }

    #[test]
    fn an_unknown_name_gets_the_accepted_ones() {
        let error = "dpdk".parse::<DriverKind>().unwrap_err();
        assert_eq!(
            error.to_string(),
            "the drivers are auto, verbs, softnic, ud, xdp"
        );
    }
}
