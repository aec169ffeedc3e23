//! What a process tells of itself. The fields' names are those of `sidewire stat --json`.
//!
//! A process may run for months, so the command may be of another version. Every field has a
//! default for that reason.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use sidewire_drivers::PortOverruns;

/// Counts, by name.
pub type Totals = BTreeMap<String, u64>;

pub fn totals<'a>(counts: impl IntoIterator<Item = (&'a str, u64)>) -> Totals {
    let named = counts.into_iter();
    named.map(|(name, count)| (name.into(), count)).collect()
}

/// All but the sockets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub devices: Vec<Device>,
    pub counters: Totals,
    /// Packets that the stack dropped, by reason.
    pub drops: Totals,
    /// How often each limit was reached.
    pub limits: Totals,
    /// The latest devices that were lost, oldest first.
    pub faults: Vec<Fault>,
    /// How many stacks the process has.
    pub stacks: u32,
    /// Why threads share one although `--stacks thread` is set.
    pub stacks_shared: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub interface: String,
    pub driver: String,
    /// Switched on, and with a carrier.
    pub up: bool,
    pub mtu: u32,
    pub frames_received: u64,
    pub frames_sent: u64,
    pub drops: Totals,
    /// A [`PortOverruns`] that the process leaves for the command to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unread_overruns: Option<(String, u8, u64)>,
}

impl Device {
    pub(super) fn read_overruns(&mut self) {
        if let Some((device, port, before)) = self.unread_overruns.take() {
            let count = PortOverruns {
                device,
                port,
                before,
            }
            .read();
            self.drops.insert("receive_overrun".into(), count);
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fault {
    pub interface: String,
    pub cause: String,
    /// Seconds since 1970.
    pub time: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Socket {
    /// None for a connection that the program has closed and that has not finished.
    pub fd: Option<i32>,
    pub inode: Option<u64>,
    pub protocol: Protocol,
    pub state: State,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub accelerated: bool,
    /// Which of the process's stacks carries it, counted from 0.
    pub stack: Option<u32>,
    /// Why it is not.
    pub reason: Option<String>,
    pub via: Vec<Via>,
    /// Bytes. For a listener, the connections that wait to be accepted.
    pub receive_queue: u64,
    /// Bytes. For a listener, its backlog.
    pub send_queue: u64,
    /// The datagrams that a UDP socket had no room for.
    pub drops: Option<u64>,
    /// The datagrams that a UDP socket has got from our devices.
    pub datagrams_received: Option<u64>,
    pub tcp: Option<Tcp>,
    pub groups: Vec<Group>,
    pub kernel_flows: Vec<KernelFlow>,
}

/// A flow of a UDP socket that the host's rules keep with the kernel, in one direction or both.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelFlow {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub reason: String,
}

impl KernelFlow {
    pub fn of(flow: &sidewire_host::firewall::Flow, reason: &crate::reason::Reason) -> Self {
        Self {
            local: Some(flow.local),
            peer: Some(flow.remote),
            reason: reason.to_string(),
        }
    }
}

/// A multicast group that a socket has joined on one interface.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    pub address: Option<IpAddr>,
    pub interface: String,
    pub accelerated: bool,
    /// Why it is not.
    pub reason: Option<String>,
}

/// A device that carries a socket's traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Via {
    pub interface: String,
    pub driver: String,
}

/// Of one connection, since it last moved between the kernel and us.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tcp {
    pub rtt_us: u64,
    pub min_rtt_us: u64,
    pub retransmissions: u64,
    /// In segments.
    pub congestion_window: u64,
    pub segments_received: u64,
    pub segments_sent: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
}

/// As in Linux, a UDP socket is `Established` or `Unconnected`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Established,
    SynSent,
    SynReceived,
    FinWait1,
    FinWait2,
    TimeWait,
    #[default]
    Unconnected,
    CloseWait,
    LastAck,
    Listen,
    Closing,
}

impl State {
    /// From Linux's number for it.
    pub fn numbered(number: u8) -> Self {
        match number {
            1 => Self::Established,
            2 => Self::SynSent,
            3 => Self::SynReceived,
            4 => Self::FinWait1,
            5 => Self::FinWait2,
            6 => Self::TimeWait,
            8 => Self::CloseWait,
            9 => Self::LastAck,
            10 => Self::Listen,
            11 => Self::Closing,
            _ => Self::Unconnected,
        }
    }
}

/// Some of the sockets.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Page {
    pub sockets: Vec<Socket>,
    /// Where the next page starts, if there may be one.
    pub next: Option<u32>,
    /// The descriptors that have more groups than the page had room for.
    pub unfinished: Vec<i32>,
}
