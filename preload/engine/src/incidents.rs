//! The limits that were reached and the devices that were lost, for `sidewire stat`.

use std::collections::VecDeque;
use std::fmt::Display;

use rustix::io::Errno;
use sidewire_control::view::Fault;
use sidewire_control::{Reason, Unavailable};
use sidewire_drivers::OpenError;

const MOST_FAULTS: usize = 16;

#[derive(Clone, Copy)]
pub enum Limit {
    Descriptors,
    Memory,
    FlowRules,
    PortPool,
    PathCache,
    SendQueue,
    UdpFlows,
}

impl Limit {
    fn of_errno(errno: Errno) -> Option<Self> {
        match errno {
            Errno::MFILE | Errno::NFILE => Some(Self::Descriptors),
            Errno::NOMEM | Errno::NOBUFS => Some(Self::Memory),
            _ => None,
        }
    }

    fn of_reason(reason: &Reason) -> Option<Self> {
        match reason {
            Reason::Steering(_) => Some(Self::FlowRules),
            Reason::System(_, errno) => Self::of_errno(*errno),
            Reason::Unavailable(cause) => match cause {
                Unavailable::Tables(errno) | Unavailable::RawSocket(errno) => {
                    Self::of_errno(*errno)
                }
                Unavailable::Driver(OpenError::Device(error)) => Self::of_errno(error.errno),
                Unavailable::Driver(OpenError::LockedMemory { .. }) => Some(Self::Memory),
                _ => None,
            },
            _ => None,
        }
    }

    /// Whether descriptors ran out. That ends unannounced, so the refusal is not worth keeping.
    pub fn is_descriptors(reason: &Reason) -> bool {
        matches!(Self::of_reason(reason), Some(Self::Descriptors))
    }
}

/// In the order of [`Limit`].
const NAMES: [&str; 7] = [
    "descriptors",
    "memory",
    "flow_rules",
    "port_pool",
    "path_cache",
    "send_queue",
    "udp_flows",
];

#[derive(Default)]
pub struct Incidents {
    reached: [u64; NAMES.len()],
    faults: VecDeque<Fault>,
    fault_count: u64,
}

impl Incidents {
    #[cold]
    pub fn reach(&mut self, limit: Limit) {
        self.reached[limit as usize] += 1;
    }

    /// Counts the limit that `errno` stands for, if it stands for one.
    #[cold]
    pub fn note_errno(&mut self, errno: Errno) {
        if let Some(limit) = Limit::of_errno(errno) {
            self.reach(limit);
        }
    }

    /// Counts the limit, if one kept a socket from being accelerated.
    pub fn note_reason(&mut self, reason: &Reason) {
        if let Some(limit) = Limit::of_reason(reason) {
            self.reach(limit);
        }
    }

    pub fn lose_device(&mut self, interface: &str, cause: impl Display) {
        self.fault_count += 1;
        if self.faults.len() == MOST_FAULTS {
            self.faults.pop_front();
        }
        self.faults.push_back(Fault {
            interface: interface.into(),
            cause: cause.to_string(),
            time: crate::clock::wall() / 1_000_000_000,
        });
    }

    /// How many there have been, and the latest.
    pub fn faults(&self) -> (u64, Vec<Fault>) {
        (self.fault_count, self.faults.iter().cloned().collect())
    }

    pub fn limits(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.reached)
    }
}
