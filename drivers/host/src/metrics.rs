//! A route's metrics, and which of them ask for something that only the kernel does.

use crate::netlink::Attributes;
use crate::transport::Transport;

const LOCK: u16 = 1;
pub(crate) const MTU: u16 = 2;
const HOPLIMIT: u16 = 10;
const CC_ALGO: u16 = 16;
/// It matters only to Fast Open, which is the kernel's in any case.
const FASTOPEN_NO_COOKIE: u16 = 17;

/// Those that only TCP reads, as `ip route` spells them.
const OF_TCP: [(u16, &str); 13] = [
    (3, "window"),
    (4, "rtt"),
    (5, "rttvar"),
    (6, "ssthresh"),
    (7, "cwnd"),
    (8, "advmss"),
    (9, "reordering"),
    (11, "initcwnd"),
    (12, "features"),
    (13, "rto_min"),
    (14, "initrwnd"),
    (15, "quickack"),
    (CC_ALGO, "congctl"),
];

/// The default is that of a route with none but `mtu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Metrics {
    /// For IPv4 and for IPv6.
    hop_limits: [Option<u32>; 2],
    of_tcp: Option<&'static str>,
    of_all: Option<&'static str>,
}

impl Metrics {
    pub(crate) fn parse(attributes: Attributes<'_>, ipv6: bool) -> Self {
        let mut metrics = Self::default();
        for (kind, value) in attributes.all() {
            match (kind, attributes.u32(kind)) {
                (LOCK, Some(locks)) => (0..32)
                    .filter(|kind| locks >> kind & 1 != 0)
                    .for_each(|kind| metrics.note_lock(kind, ipv6)),
                (HOPLIMIT, limit) => metrics.hop_limits[usize::from(ipv6)] = limit,
                (CC_ALGO, _) if value == b"cubic\0" => {}
                (MTU | FASTOPEN_NO_COOKIE, _) => {}
                _ => metrics.note(kind),
            }
        }
        metrics
    }

    fn note_lock(&mut self, kind: u16, ipv6: bool) {
        match kind {
            // IPv4 then lets routers fragment. IPv6 heeds the lock only when it forwards.
            MTU if !ipv6 => self.of_all = Some("mtu lock"),
            MTU | HOPLIMIT | FASTOPEN_NO_COOKIE => {}
            _ => self.note(kind),
        }
    }

    fn note(&mut self, kind: u16) {
        match OF_TCP.iter().find(|known| known.0 == kind) {
            Some(known) => self.of_tcp = Some(known.1),
            None => self.of_all = Some("a metric that sidewire does not know"),
        }
    }

    /// Names one that we do not honour. `hop_limits` are the host's own for IPv4 and for IPv6,
    /// which a router's advertisement usually repeats.
    pub fn foreign(&self, transport: Transport, hop_limits: [u8; 2]) -> Option<&'static str> {
        let mut limits = self.hop_limits.into_iter().zip(hop_limits);
        let differs = limits.any(|(routes, hosts)| routes.is_some_and(|it| it != hosts.into()));
        (self.of_all.or(differs.then_some("hoplimit")))
            .or(self.of_tcp.filter(|_| transport == Transport::Tcp))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_metric_or_its_lock_is_foreign_to_both_transports() {
        for (kind, value) in [(18_u16, 1_u32), (LOCK, 1 << 18)] {
            let header = [8, kind].map(u16::to_ne_bytes);
            let bytes = [header.as_flattened(), &value.to_ne_bytes()].concat();
            let metrics = Metrics::parse(Attributes::new(&bytes).unwrap(), false);
            for transport in [Transport::Tcp, Transport::Udp] {
                let name = metrics.foreign(transport, [64; 2]);
                assert_eq!(name, Some("a metric that sidewire does not know"));
            }
        }
    }
}
