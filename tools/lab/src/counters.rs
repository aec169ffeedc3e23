//! What a host's kernel has carried: the proof of bypass.

use std::fs;
use std::io;
use std::ops::Sub;
use std::path::Path;

/// Totals for one host, IPv4 and IPv6 together. Subtract two for an interval.
///
/// The `tcp_*` and `udp_*` figures count what the kernel's own stack handled,
/// on loopback too. The `frames_*` figures count what crossed the host's links,
/// whoever sent or took it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub tcp_in: u64,
    /// Resets included, retransmissions not.
    pub tcp_out: u64,
    pub tcp_resets_out: u64,
    /// Those of `tcp_out` that had data or a FIN.
    pub tcp_data_out: u64,
    pub tcp_retransmitted: u64,
    /// Those of `tcp_retransmitted` that belong to a handshake.
    pub tcp_syns_retransmitted: u64,
    /// Handshakes that the host began.
    pub tcp_active_opens: u64,
    /// Handshakes that a listener completed.
    pub tcp_passive_opens: u64,
    /// Segments that a listener turned away, as when its queue is full.
    pub tcp_listen_drops: u64,
    /// Datagrams read from a socket, dropped at one, or for no socket. One
    /// that is still waiting in a socket's queue is not counted yet.
    pub udp_in: u64,
    /// Those of `udp_in` that a socket's filter or full buffer dropped.
    pub udp_discarded: u64,
    pub udp_out: u64,
    pub frames_in: u64,
    pub frames_out: u64,
    /// Packets through loopback.
    pub looped: u64,
}

impl Counters {
    /// Every TCP segment and UDP datagram that the kernel's stack handled.
    pub fn kernel_packets(&self) -> u64 {
        self.tcp_in + self.tcp_out + self.tcp_retransmitted + self.udp_in + self.udp_out
    }

    /// The same, without the copies of multicast that accelerated sockets have it discard.
    pub fn kernel_carried(&self) -> u64 {
        self.kernel_packets() - self.udp_discarded
    }

    /// Every frame on the host's links.
    pub fn frames(&self) -> u64 {
        self.frames_in + self.frames_out
    }

    /// Without the ends of the connections that sidewire closed, and then left to the kernel with
    /// one segment through loopback. For each, the kernel counts a FIN that it never sends. It may
    /// then get the peer's FIN, and send one bare ACK.
    pub fn without_time_waits(self) -> Self {
        let tcp_data_out = self.tcp_data_out.saturating_sub(self.looped);
        let bare = (self.tcp_out).saturating_sub(tcp_data_out + self.tcp_resets_out);
        Self {
            tcp_data_out,
            tcp_in: self.tcp_in.saturating_sub(2 * self.looped),
            tcp_out: self.tcp_out - bare.min(self.looped),
            looped: 0,
            ..self
        }
    }

    /// Without the segments that found no connection, and the resets that answered them.
    pub fn without_resets(self) -> Self {
        Self {
            tcp_in: self.tcp_in.saturating_sub(self.tcp_resets_out),
            tcp_out: self.tcp_out.saturating_sub(self.tcp_resets_out),
            tcp_resets_out: 0,
            ..self
        }
    }

    /// Reads a thread's `net` folder in `/proc`. A packet through loopback must not be counted in
    /// one of its files and not yet in another.
    pub(crate) fn read(folder: &Path) -> io::Result<Self> {
        let before = looped(&fs::read_to_string(folder.join("dev"))?);
        match Self::read_once(folder)? {
            counters if counters.looped == before => Ok(counters),
            _ => Self::read_once(folder),
        }
    }

    fn read_once(folder: &Path) -> io::Result<Self> {
        let snmp = fs::read_to_string(folder.join("snmp"))?;
        let snmp6 = fs::read_to_string(folder.join("snmp6")).unwrap_or_default();
        let devices = fs::read_to_string(folder.join("dev"))?;
        let netstat = fs::read_to_string(folder.join("netstat"))?;
        let extended = |name| column(&netstat, "TcpExt:", name);
        let tcp = |name| column(&snmp, "Tcp:", name);
        let udp = |name| Ok::<_, io::Error>(column(&snmp, "Udp:", name)? + udp6(&snmp6, name));
        Ok(Self {
            tcp_in: tcp("InSegs")?,
            tcp_out: tcp("OutSegs")?,
            tcp_resets_out: tcp("OutRsts")?,
            tcp_data_out: extended("TCPOrigDataSent")?,
            tcp_retransmitted: tcp("RetransSegs")?,
            tcp_syns_retransmitted: extended("TCPSynRetrans")?,
            tcp_active_opens: tcp("ActiveOpens")?,
            tcp_passive_opens: tcp("PassiveOpens")?,
            tcp_listen_drops: extended("ListenDrops")?,
            udp_in: udp("InDatagrams")? + udp("NoPorts")? + udp("InErrors")?,
            udp_discarded: udp("InErrors")?,
            udp_out: udp("OutDatagrams")?,
            frames_in: sum_over_links(&devices, 1),
            frames_out: sum_over_links(&devices, 9),
            looped: looped(&devices),
        })
    }
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            tcp_in: self.tcp_in - earlier.tcp_in,
            tcp_out: self.tcp_out - earlier.tcp_out,
            tcp_resets_out: self.tcp_resets_out - earlier.tcp_resets_out,
            tcp_retransmitted: self.tcp_retransmitted - earlier.tcp_retransmitted,
            tcp_data_out: self.tcp_data_out - earlier.tcp_data_out,
            tcp_syns_retransmitted: self.tcp_syns_retransmitted - earlier.tcp_syns_retransmitted,
            tcp_active_opens: self.tcp_active_opens - earlier.tcp_active_opens,
            tcp_passive_opens: self.tcp_passive_opens - earlier.tcp_passive_opens,
            tcp_listen_drops: self.tcp_listen_drops - earlier.tcp_listen_drops,
            udp_in: self.udp_in - earlier.udp_in,
            udp_discarded: self.udp_discarded - earlier.udp_discarded,
            udp_out: self.udp_out - earlier.udp_out,
            // A link that is deleted takes its counts with it.
            frames_in: self.frames_in.saturating_sub(earlier.frames_in),
            frames_out: self.frames_out.saturating_sub(earlier.frames_out),
            looped: self.looped - earlier.looped,
        }
    }
}

/// In `snmp` and `netstat`, each protocol has a line of names and then a line of values.
fn column(snmp: &str, protocol: &str, name: &str) -> io::Result<u64> {
    let mut lines = snmp.lines().filter(|line| line.starts_with(protocol));
    let mut words = || lines.next().unwrap_or_default().split(' ');
    let pair = words().zip(words()).find(|(heading, _)| *heading == name);
    pair.and_then(|(_, value)| value.parse().ok())
        .ok_or_else(|| io::Error::other(format!("no counter {protocol} {name}")))
}

/// In `snmp6`, each line is a name and a value. It is absent without IPv6.
fn udp6(snmp6: &str, name: &str) -> u64 {
    let value = |line: &str| {
        line.strip_prefix("Udp6")?
            .strip_prefix(name)?
            .trim()
            .parse()
            .ok()
    };
    snmp6.lines().find_map(value).unwrap_or(0)
}

fn sum_over_links(devices: &str, column: usize) -> u64 {
    sum_over(devices, column, |name| name != "lo")
}

fn looped(devices: &str) -> u64 {
    sum_over(devices, 1, |name| name == "lo")
}

fn sum_over(devices: &str, column: usize, is_wanted: impl Fn(&str) -> bool) -> u64 {
    devices
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(name, _)| is_wanted(name.trim()))
        .filter_map(|(_, values)| values.split_whitespace().nth(column)?.parse::<u64>().ok())
        .sum()
}
