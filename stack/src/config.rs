//! Settings of the whole stack. Each has the meaning and the default of the sysctl that it names.

use core::time::Duration;

/// Settings of a [`crate::Stack`].
#[derive(Clone, Debug)]
pub struct Config {
    /// Random bytes that key the flow hash, initial sequence numbers, timestamps and SYN cookies.
    pub secret: [u8; 16],
    /// `net.ipv4.ip_default_ttl`
    pub ttl: u8,
    /// `net.ipv6.conf.*.hop_limit`
    pub hop_limit: u8,
    /// `net.core.somaxconn`
    pub max_backlog: usize,
    /// `net.core.rmem_default`
    pub datagram_buffer: usize,
    /// The second value of `net.ipv4.tcp_rmem`.
    pub receive_buffer: usize,
    /// The third value of `net.ipv4.tcp_rmem`.
    pub max_receive_buffer: usize,
    /// `net.ipv4.tcp_moderate_rcvbuf`
    pub grows_receive_buffer: bool,
    /// The second value of `net.ipv4.tcp_wmem`.
    pub send_buffer: usize,
    /// The third value of `net.ipv4.tcp_wmem`.
    pub max_send_buffer: usize,
    /// `net.ipv4.tcp_syn_retries`
    pub syn_retries: u8,
    /// `net.ipv4.tcp_syn_linear_timeouts`
    pub syn_linear_timeouts: u8,
    /// `net.ipv4.tcp_synack_retries`
    pub syn_ack_retries: u8,
    /// `net.ipv4.tcp_retries2`
    pub retries: u8,
    /// `net.ipv4.tcp_orphan_retries`, where Linux reads 0 as 8.
    pub orphan_retries: u8,
    /// `net.ipv4.tcp_fin_timeout`
    pub fin_timeout: Duration,
    /// `net.ipv4.tcp_rto_min_us`
    pub min_retransmission_timeout: Duration,
    /// `net.ipv4.tcp_max_tw_buckets`
    pub max_time_wait: usize,
    /// `net.ipv4.tcp_slow_start_after_idle`
    pub slow_start_after_idle: bool,
    /// `net.ipv4.tcp_notsent_lowat`
    pub unsent_low_water: Option<usize>,
    /// `net.ipv4.tcp_timestamps`
    pub timestamps: bool,
    /// `net.ipv4.tcp_window_scaling`
    pub window_scaling: bool,
    /// `net.ipv4.tcp_sack`
    pub sack: bool,
    /// `net.ipv4.tcp_dsack`
    pub duplicate_sack: bool,
    /// `net.ipv4.tcp_early_retrans` is 3 or 4.
    pub tail_probes: bool,
    /// `net.ipv4.tcp_syncookies`
    pub syn_cookies: bool,
    /// `net.ipv4.tcp_abort_on_overflow`
    pub abort_on_overflow: bool,
    /// `net.ipv4.tcp_rfc1337`
    pub time_wait_ignores_resets: bool,
    /// `net.ipv4.tcp_min_snd_mss`
    pub min_mss: u16,
    /// Set if `net.ipv4.tcp_mtu_probing` is 1.
    pub black_holes: Option<BlackHoles>,
    /// Whether there is memory for this many more bytes of buffers, as under `net.ipv4.tcp_mem`.
    pub may_grow: fn(usize) -> bool,
    /// Is given `true` before allocations that never leave their connection, and `false` after them.
    pub set_apart: fn(bool),
    /// Probe for a lone segment without waiting out the peer's delayed ACK. Linux has no such setting.
    pub early_probes: bool,
}

/// How segments shrink on a path that may be dropping long ones without a word (RFC 4821).
#[derive(Clone, Copy, Debug)]
pub struct BlackHoles {
    /// `net.ipv4.tcp_retries1`: one is suspected after the time that so many retries nominally take.
    pub retries: u8,
    /// `net.ipv4.tcp_base_mss`
    pub base_mss: usize,
    /// `net.ipv4.tcp_mtu_probe_floor`
    pub min_mss: usize,
}

impl Default for BlackHoles {
    fn default() -> Self {
        Self {
            retries: 3,
            base_mss: 1024,
            min_mss: 48,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            secret: [0; 16],
            ttl: 64,
            hop_limit: 64,
            max_backlog: 4096,
            datagram_buffer: 212_992,
            receive_buffer: 131_072,
            max_receive_buffer: 32 << 20,
            grows_receive_buffer: true,
            send_buffer: 16_384,
            max_send_buffer: 4 << 20,
            syn_retries: 6,
            syn_linear_timeouts: 4,
            syn_ack_retries: 5,
            retries: 15,
            orphan_retries: 8,
            fin_timeout: Duration::from_secs(60),
            min_retransmission_timeout: Duration::from_millis(200),
            max_time_wait: 32_768,
            slow_start_after_idle: true,
            unsent_low_water: None,
            timestamps: true,
            window_scaling: true,
            sack: true,
            duplicate_sack: true,
            tail_probes: true,
            syn_cookies: true,
            abort_on_overflow: false,
            time_wait_ignores_resets: false,
            min_mss: 48,
            black_holes: None,
            may_grow: |_| true,
            set_apart: |_| (),
            early_probes: false,
        }
    }
}

pub(crate) fn apart<T>(set_apart: fn(bool), allocate: impl FnOnce() -> T) -> T {
    set_apart(true);
    (allocate(), set_apart(false)).0
}
