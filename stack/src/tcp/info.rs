//! What a program can learn about a connection.

use core::time::Duration;

/// The states of a connection, with Linux's numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum TcpState {
    Established = 1,
    SynSent = 2,
    SynReceived = 3,
    FinWait1 = 4,
    FinWait2 = 5,
    /// As on Linux, a socket never shows this: it is `Closed` while its endpoints wait.
    TimeWait = 6,
    #[default]
    Closed = 7,
    CloseWait = 8,
    LastAck = 9,
    Listen = 10,
    Closing = 11,
}

/// The phases of loss recovery, with the numbers of Linux's `tcpi_ca_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum CongestionState {
    #[default]
    Open = 0,
    /// Repairing losses that acknowledgments revealed.
    Recovery = 3,
    /// Starting again after a retransmission timeout.
    Loss = 4,
}

/// What `TCP_INFO` reports. Windows and thresholds count segments unless they say bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TcpInfo {
    pub state: TcpState,
    pub congestion_state: CongestionState,
    /// Timeouts since the last progress.
    pub retransmits: u8,
    /// Unanswered window or keep-alive probes.
    pub probes: u8,
    pub backoff: u8,
    pub timestamps: bool,
    pub sack: bool,
    /// The peer's shift and ours, if windows are scaled.
    pub window_scale: Option<(u8, u8)>,
    pub retransmission_timeout: Duration,
    pub ack_timeout: Duration,
    pub send_mss: u32,
    pub receive_mss: u32,
    pub advertised_mss: u32,
    pub path_mtu: u32,
    pub unacknowledged_segments: u32,
    pub sacked_segments: u32,
    pub lost_segments: u32,
    pub retransmitted_segments: u32,
    pub since_data_sent: Duration,
    pub since_data_received: Duration,
    pub since_ack_received: Duration,
    pub rtt: Duration,
    pub rtt_variance: Duration,
    pub min_rtt: Duration,
    pub slow_start_threshold: u32,
    pub congestion_window: u32,
    /// The peer's window, in bytes.
    pub send_window: u32,
    /// Our window, in bytes.
    pub receive_window: u32,
    /// The largest that our window could be now, in bytes.
    pub window_clamp: usize,
    /// What `SO_SNDBUF` reads now, in bytes.
    pub send_buffer: usize,
    /// What `SO_RCVBUF` reads now, in bytes.
    pub receive_buffer: usize,
    pub unsent_bytes: usize,
    pub total_retransmissions: u32,
    pub bytes_sent: u64,
    pub bytes_retransmitted: u64,
    pub bytes_acknowledged: u64,
    pub bytes_received: u64,
    pub segments_sent: u32,
    pub segments_received: u32,
}
