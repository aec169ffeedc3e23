//! The socket options that change what a connection does.

use crate::config::Config;
use core::time::Duration;

/// Options of a connection, or of a listener, whose connections inherit them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TcpOptions {
    /// `TCP_NODELAY`
    pub no_delay: bool,
    /// `TCP_CORK`
    pub cork: bool,
    /// `TCP_QUICKACK` was cleared before the handshake.
    pub delays_acks: bool,
    /// `SO_KEEPALIVE`
    pub keep_alive: bool,
    /// `TCP_KEEPIDLE`
    pub keep_idle: Duration,
    /// `TCP_KEEPINTVL`
    pub keep_interval: Duration,
    /// `TCP_KEEPCNT`
    pub keep_count: u32,
    /// `TCP_USER_TIMEOUT`
    pub user_timeout: Option<Duration>,
    /// `SO_SNDBUF`, doubled as Linux reads it back. `None` grows with the congestion window.
    pub send_buffer: Option<usize>,
    /// `SO_RCVBUF`, doubled as Linux reads it back. `None` grows with the rate of reading.
    pub receive_buffer: Option<usize>,
    /// `IP_TOS`
    pub tos: u8,
    /// `IPV6_TCLASS`
    pub traffic_class: u8,
    /// `IP_TTL`
    pub ttl: Option<u8>,
    /// `IPV6_UNICAST_HOPS`
    pub hop_limit: Option<u8>,
    /// `TCP_MAXSEG`
    pub max_segment: Option<u16>,
    /// `SO_LINGER` with a time of 0.
    pub abort_on_close: bool,
    /// `SO_RCVLOWAT`
    pub receive_low_water: usize,
    /// `SO_OOBINLINE`
    pub urgent_inline: bool,
    /// `TCP_NOTSENT_LOWAT`
    pub unsent_low_water: Option<usize>,
    /// `TCP_SYNCNT`
    pub syn_retries: Option<u8>,
    /// `TCP_DEFER_ACCEPT`
    pub defer_accept: Option<Duration>,
    /// `SO_BINDTODEVICE`
    pub interface: Option<u32>,
}

impl TcpOptions {
    pub(crate) const DEFAULT: Self = Self {
        no_delay: false,
        cork: false,
        delays_acks: false,
        keep_alive: false,
        keep_idle: Duration::from_secs(7200),
        keep_interval: Duration::from_secs(75),
        keep_count: 9,
        user_timeout: None,
        send_buffer: None,
        receive_buffer: None,
        tos: 0,
        traffic_class: 0,
        ttl: None,
        hop_limit: None,
        max_segment: None,
        abort_on_close: false,
        receive_low_water: 1,
        urgent_inline: false,
        unsent_low_water: None,
        syn_retries: None,
        defer_accept: None,
        interface: None,
    };

    /// These options, with the host's setting for one that the program has left alone.
    pub(crate) fn under(&self, config: &Config) -> Self {
        Self {
            unsent_low_water: self.unsent_low_water.or(config.unsent_low_water),
            ..self.clone()
        }
    }
}

impl Default for TcpOptions {
    fn default() -> Self {
        Self::DEFAULT
    }
}
