//! The settings under `/proc/sys/net`, and which of them only the kernel can honour.

use std::str::FromStr;

/// Settings under `net.ipv4` that only the kernel can honour, unless they have one of these values.
/// The first is Linux's default.
const FOREIGN: &[(&str, &[u64])] = &[
    ("ip_no_pmtu_disc", &[0]),
    // The others ask each peer for ECN. We may decline it when a peer asks.
    ("tcp_ecn", &[2, 0, 5]),
    ("tcp_fwmark_accept", &[0]),
    ("tcp_invalid_ratelimit", &[500]),
    ("tcp_mtu_probing", &[0, 1]),
    ("tcp_reflect_tos", &[0]),
    ("tcp_rto_max_ms", &[120_000]),
    ("tcp_stdurg", &[0]),
    ("tcp_syncookies", &[1, 0]),
    ("tcp_thin_linear_timeouts", &[0]),
    ("tcp_timestamps", &[1, 0]),
    ("tcp_workaround_signed_windows", &[0]),
];

/// Whether CUBIC may stand in for this as the host's default. These algorithms seek a fair share of
/// any path. Any other was chosen for what it does on a particular network, as DCTCP is.
fn is_general(algorithm: &str) -> bool {
    let without_version = algorithm.trim_end_matches(char::is_numeric);
    matches!(without_version, "bbr" | "bic" | "cubic" | "htcp" | "reno")
}

/// The bits of `tcp_fastopen`.
pub const FAST_OPEN_SERVER: u64 = 0x2;
pub const FAST_OPEN_UNASKED: u64 = 0x400;

/// A setting under `net.ipv4` whose present value keeps TCP sockets with the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignSysctl {
    pub name: &'static str,
    pub value: String,
    /// A value that would not.
    pub remedy: String,
    pub is_for_listeners_only: bool,
}

impl ForeignSysctl {
    /// Those of the calling thread's network namespace.
    pub fn all() -> Vec<Self> {
        let unasked = FAST_OPEN_SERVER | FAST_OPEN_UNASKED;
        let fast_open = number("ipv4/tcp_fastopen").filter(|it| it & unasked == unasked);
        let fast_open = fast_open.map(|value| Self {
            is_for_listeners_only: true,
            ..Self::new("tcp_fastopen", value, value & !FAST_OPEN_UNASKED)
        });
        Self::for_all_sockets().chain(fast_open).collect()
    }

    pub fn for_all_sockets() -> impl Iterator<Item = Self> {
        let numbers = FOREIGN.iter().filter_map(|&(name, ours)| {
            let value = number(&format!("ipv4/{name}")).filter(|it| !ours.contains(it))?;
            Some(Self::new(name, value, ours[0]))
        });
        let algorithm = word::<String>("ipv4/tcp_congestion_control", 0);
        let special = algorithm.filter(|it| !is_general(it));
        numbers.chain(special.map(|it| Self::new("tcp_congestion_control", it, "cubic")))
    }

    fn new(name: &'static str, value: impl ToString, remedy: impl ToString) -> Self {
        Self {
            name,
            value: value.to_string(),
            remedy: remedy.to_string(),
            is_for_listeners_only: false,
        }
    }
}

/// A word of the file `/proc/sys/net/<name>`, if the kernel has it.
pub fn word<T: FromStr>(name: &str, position: usize) -> Option<T> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?;
    text.split_whitespace().nth(position)?.parse().ok()
}

pub fn number(name: &str) -> Option<u64> {
    word(name, 0)
}

/// How many ports `connect` chooses from.
pub fn ephemeral_ports() -> u32 {
    let bound = |position| word::<u32>("ipv4/ip_local_port_range", position).unwrap_or(0);
    (bound(1) + 1).saturating_sub(bound(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cubic_stands_in_only_for_general_algorithms() {
        assert!(["reno", "cubic", "bbr", "bbr2"].into_iter().all(is_general));
        assert!(
            !["dctcp", "lp", "vegas", "bpf_cubic"]
                .into_iter()
                .any(is_general)
        );
    }
}
