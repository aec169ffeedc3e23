//! Losing TCP segments at random, with nftables.

use sidewire_lab::Host;

use crate::run;

/// Loses IPv4 segments at one host until it is ended.
pub struct Loss<'a>(&'a Host);

impl<'a> Loss<'a> {
    /// Loses these percentages on the way into and out of `host`.
    ///
    /// A kernel learns of a segment dropped on the way out, and does not count it as sent. So those
    /// go to an address that nobody has instead, one at a time rather than in batches.
    pub fn start(host: &'a Host, inbound: u32, outbound: u32) -> Self {
        let device = &host.interface().name;
        run(host, &format!("ip link set {device} gso_max_segs 1"));
        let chain = |hook: &str, percent: u32, fate: &str| match percent {
            0 => String::new(),
            _ => format!(
                "chain {hook}_loss {{ type filter hook {hook} device {device} priority 0; \
                 ip protocol tcp numgen random mod 100 < {percent} counter {fate}; }}; "
            ),
        };
        let chains = chain("ingress", inbound, "drop")
            + &chain("egress", outbound, "ip daddr set 192.0.2.99");
        run(host, &format!("nft table netdev loss {{ {chains}}}"));
        Self(host)
    }

    /// Says whether some segment was lost in each direction that loses any.
    pub fn has_struck(&self) -> bool {
        !run(self.0, "nft list table netdev loss").contains("packets 0 ")
    }

    pub fn end(self) {
        run(self.0, "nft delete table netdev loss");
    }
}
