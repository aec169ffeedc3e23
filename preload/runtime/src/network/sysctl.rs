//! The host's TCP and UDP settings, which our stack follows as the kernel's would.

use std::str::FromStr;
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use sidewire_stack::Config;

use crate::{kernel, start};

/// Sets `value` from a word of the file `/proc/sys/net/<name>`, if the kernel has it.
fn read<T: FromStr>(value: &mut T, name: &str, word: usize) {
    let text = std::fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_default();
    if let Some(Ok(read)) = text.split_whitespace().nth(word).map(str::parse) {
        *value = read;
    }
}

pub(super) fn stack_config() -> Config {
    let mut config = Config {
        may_grow: crate::heap::has_room,
        ..Config::default()
    };
    while getrandom(&mut config.secret, GetRandomFlags::empty()) == Err(rustix::io::Errno::INTR) {}
    read(&mut config.ttl, "ipv4/ip_default_ttl", 0);
    read(&mut config.hop_limit, "ipv6/conf/default/hop_limit", 0);
    read(&mut config.max_backlog, "core/somaxconn", 0);
    read(&mut config.datagram_buffer, "core/rmem_default", 0);
    read(&mut config.receive_buffer, "ipv4/tcp_rmem", 1);
    read(&mut config.max_receive_buffer, "ipv4/tcp_rmem", 2);
    read(&mut config.max_send_buffer, "ipv4/tcp_wmem", 2);
    // What we hold for a peer must fit a kernel socket's buffer at a hand-back.
    if !may_force_buffers() {
        let limit = number("core/wmem_max").map_or(usize::MAX, |limit| limit as usize);
        config.max_send_buffer = config.max_send_buffer.min(limit);
    }
    read(&mut config.syn_retries, "ipv4/tcp_syn_retries", 0);
    read(
        &mut config.syn_linear_timeouts,
        "ipv4/tcp_syn_linear_timeouts",
        0,
    );
    read(&mut config.syn_ack_retries, "ipv4/tcp_synack_retries", 0);
    read(&mut config.retries, "ipv4/tcp_retries2", 0);
    read(&mut config.max_time_wait, "ipv4/tcp_max_tw_buckets", 0);
    if let Some(retries @ 1..) = number("ipv4/tcp_orphan_retries") {
        config.orphan_retries = retries.try_into().unwrap_or(u8::MAX);
    }
    if let Some(seconds) = number("ipv4/tcp_fin_timeout") {
        config.fin_timeout = Duration::from_secs(seconds);
    }
    if let Some(microseconds) = number("ipv4/tcp_rto_min_us") {
        config.min_retransmission_timeout = Duration::from_micros(microseconds);
    }
    config.slow_start_after_idle = number("ipv4/tcp_slow_start_after_idle") != Some(0);
    config.early_probes = start::settings().early_probes();
    config
}

pub(super) fn number(name: &str) -> Option<u64> {
    let mut value = u64::MAX;
    read(&mut value, name, 0);
    (value != u64::MAX).then_some(value)
}

/// Not in a user namespace.
fn may_force_buffers() -> bool {
    kernel::socket(libc::AF_UNIX, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0).is_ok_and(|probe| {
        let forced = kernel::set_option(probe, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, &[0; 4]);
        kernel::close(probe).and(forced).is_ok()
    })
}
