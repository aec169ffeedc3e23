//! A stateful firewall that drops by default, as a careful host has.

use std::ops::RangeInclusive;

use sidewire_lab::Host;

use crate::{Allowance, counters, run};

/// No rule accepts a new flow to these ports, in either direction.
pub const GUARDED_PORTS: RangeInclusive<u16> = 7900..=7999;

/// The rules in one host. They stay until [`Firewall::remove`], or the host's end.
pub struct Firewall<'a>(&'a Host);

impl<'a> Firewall<'a> {
    pub fn load(host: &'a Host) -> Self {
        let (below, above) = (GUARDED_PORTS.start() - 1, GUARDED_PORTS.end() + 1);
        let open = format!("{{ 0-{below}, {above}-65535 }}");
        // Only a flow's first packet finds its entry unconfirmed. `ct state new` would count every
        // datagram of a flow that is never answered.
        let chain = |hook: &str, interface: &str| {
            format!(
                "chain {hook} {{ type filter hook {hook} priority filter; policy drop; \
                 ct state established,related accept; \
                 {interface} lo accept; \
                 meta l4proto {{ icmp, ipv6-icmp, igmp }} accept; \
                 ct state invalid drop; \
                 tcp dport {open} ct state new accept; \
                 udp dport {open} ct status ! confirmed counter name udp_flows; \
                 udp dport {open} accept; }}; "
            )
        };
        let chains = chain("input", "iif") + &chain("output", "oif");
        let table = format!("table inet host {{ counter udp_flows {{ }}; {chains}}}");
        run(host, &format!("nft {table}"));
        // Conntrack must not pick up a connection whose handshake it has not seen.
        host.run(|| std::fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_loose", "0"))
            .expect("the host tracks connections");
        Self(host)
    }

    /// For a host in which it is loaded already.
    pub fn of(host: &'a Host) -> Self {
        Self(host)
    }

    pub fn remove(self) {
        run(self.0, "nft delete table inet host");
    }

    /// How many UDP flows have started across the host's links since the rules were loaded.
    pub fn udp_flows(&self) -> u64 {
        let listing = run(self.0, "nft list counter inet host udp_flows");
        let mut words = listing.split_whitespace().skip_while(|it| *it != "packets");
        words.nth(1).and_then(|it| it.parse().ok()).expect(&listing)
    }

    /// Asserts that at least `frames` frames have crossed the host's links, and that its kernel has
    /// carried only the start of each flow.
    #[track_caller]
    pub fn assert_bypassed(&self, frames: u64) {
        let seen = counters(self.0);
        let mut allowance = Allowance::default();
        allowance.add_starts(&seen, self.udp_flows());
        allowance.add_early_segments(&seen);
        allowance.add_early_datagrams(self.udp_flows());
        crate::bypass::assert_only_strays(allowance.spend(seen), frames);
    }
}
