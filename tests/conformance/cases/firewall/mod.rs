//! The host's packet filters, and what their cases are written with.

pub(super) mod filtering;
pub(super) mod later_packets;
pub(super) mod replaying;
pub(super) mod starting;
pub(super) mod tracking;
pub(super) mod translating;

use super::flows::*;
use crate::kit::*;
use crate::proof::*;

/// The ways in which a host can drop packets.
#[derive(Clone, Copy)]
pub(super) enum Filter {
    Nftables,
    Netdev,
    IptablesNft,
    IptablesLegacy,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    In,
    Out,
}

impl Filter {
    /// Drops TCP and UDP to `port`.
    pub(super) fn close(self, direction: Direction, port: u16) {
        let (hook, device_hook) = match direction {
            Direction::In => ("input", "ingress"),
            Direction::Out => ("output", "egress"),
        };
        for protocol in ["tcp", "udp"] {
            let rule = format!("{protocol} dport {port} drop");
            match self {
                Self::Nftables => add_rule("inet", &format!("filter hook {hook}"), &rule),
                Self::Netdev => {
                    add_rule(
                        "netdev",
                        &format!("filter hook {device_hook} device eth0"),
                        &rule,
                    );
                }
                Self::IptablesNft | Self::IptablesLegacy => {
                    let chain = hook.to_uppercase();
                    self.iptables(&format!("-A {chain} -p {protocol} --dport {port} -j DROP"));
                }
            }
        }
    }

    /// Removes the rules, and leaves their chains.
    pub(super) fn open(self) {
        match self {
            Self::Nftables => Host::Ours.run("nft flush table inet case"),
            Self::Netdev => Host::Ours.run("nft flush table netdev case"),
            Self::IptablesNft | Self::IptablesLegacy => self.iptables("-F"),
        }
    }

    fn iptables(self, arguments: &str) {
        let program = by_version("iptables", "ip6tables");
        let kind = match self {
            Self::IptablesLegacy => "legacy",
            _ => "nft",
        };
        Host::Ours.run(&format!("{program}-{kind} --wait {arguments}"));
    }
}

/// Appends a rule to the chain of this `kind`, such as `nat hook output`.
fn add_rule(family: &str, kind: &str, rule: &str) {
    let (table, chain) = (format!("{family} case"), kind.replace(' ', "_"));
    Host::Ours.run(&format!(
        "nft add table {table} ; add chain {table} {chain} {{ type {kind} priority 0 ; }} ; \
         add rule {table} {chain} {rule}"
    ));
}

/// Lets anything out, and in only what conntrack knows. All in one step.
const ADMIT_ONLY_ESTABLISHED: &str = "nft add table inet case ; \
         add chain inet case input { type filter hook input priority 0 ; policy drop ; } ; \
         add rule inet case input ct state established,related accept ; \
         add rule inet case input meta l4proto ipv6-icmp accept ; \
         add rule inet case input ct state invalid drop ; \
         add rule inet case input iif lo accept";

/// Waits as long as a change of rules may take to act, where the case is that nothing happens.
pub(super) fn outlast_a_change(mut traffic: impl FnMut()) {
    keep_up(1200, &mut traffic);
}

fn keep_up(milliseconds: u64, mut traffic: impl FnMut()) {
    for _ in 0..milliseconds / 100 {
        traffic();
        pause_ms(100);
    }
}

/// The kernel goes on carrying `traffic` after the few packets that a flow's start takes.
fn stays_with_the_kernel(mut traffic: impl FnMut()) {
    carried_by(Carrier::Either);
    keep_up(300, &mut traffic);
    is_with_the_kernel(traffic);
}

/// Neither flow is accelerated.
fn both_stay_with_the_kernel(flows: &Flows) {
    for (ours, peer) in &flows.0 {
        stays_with_the_kernel(|| exchange(ours, peer));
    }
}
